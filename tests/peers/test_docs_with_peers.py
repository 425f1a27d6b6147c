"""The examples that need PyTorch run as they stand, and the manual's charts can be drawn."""

import json
import shutil
import sys

import pytest

from support import doc_examples, native


@pytest.mark.parametrize("page", doc_examples.pages("peers"))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doc_examples.run(page)


def test_the_charts_take_in_a_new_run(tmp_path):
    data = shutil.copytree(native.ROOT / "docs/data", tmp_path / "data")
    (tmp_path / "images").mkdir()
    old = json.loads((data / "linear.json").read_text())
    first, *others = old["cells"]
    (tmp_path / "new.json").write_text(json.dumps(old | {"cells": [first | {"result": 1 / 3}]}))

    runs = ["--linear", data / "linear.json", tmp_path / "new.json"]
    native.run(sys.executable, native.ROOT / "benches/charts.py", "--docs", tmp_path, *runs)
    cells = json.loads((data / "linear.json").read_text())["cells"]
    assert cells == [first | {"result": 0.33333}, *others]
    for image, peer in [("cast", "torchao"), ("compute", "Humming"), ("convert", "llm-compressor")]:
        assert peer in (tmp_path / f"images/{image}.svg").read_text()
