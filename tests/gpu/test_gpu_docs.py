"""The manual's examples that use a GPU run on one."""

import pytest

import mxcast
from support import doc_examples


@pytest.mark.parametrize("page", doc_examples.pages("gpu"))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doc_examples.run(page)
    assert mxcast.last_dispatch().backend in ("cuda", "cutedsl")
