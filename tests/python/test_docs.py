"""The examples of the README and the manual run as they stand, and their links lead somewhere."""

import re

import pytest

from support import doc_examples, native
from support.doc_examples import PAGES, ROOT

SUFFIXES = {"c": "c", "cpp": "cc"}
PROGRAMS = [
    pytest.param(example, id=f"{page}:{example.line}")
    for page in sorted(PAGES)
    for example in doc_examples.examples(page)
    if example.language in SUFFIXES
]


@pytest.mark.parametrize("page", doc_examples.pages("python"))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doc_examples.run(page)


@pytest.mark.parametrize("example", PROGRAMS)
def test_the_programs_print_what_they_say(example, tmp_path):
    source = tmp_path / f"app.{SUFFIXES[example.language]}"
    source.write_text(example.code)
    promised = re.findall(r"// prints: (.*)", example.code)
    assert promised and native.run(native.build(source)).splitlines() == promised


def test_no_example_escapes_the_tests():
    """Rust's are doctests of the crate, and test_c_packaging.py builds the CMake project."""
    crate = (ROOT / "crates/mxcast/src/lib.rs").read_text()
    for page in PAGES:
        allowed = {"python", "python gpu", "sh", "text", *SUFFIXES}
        allowed |= {"rust"} if f"/{page}" in crate else set()
        allowed |= {"cmake"} if page == "docs/c.md" else set()
        assert {example.language for example in doc_examples.examples(page)} <= allowed, page


def prose(path):
    return doc_examples.FENCE.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    """The file and the anchor of each link within the checkout."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path))
    return [((path.parent / file).resolve() if file else path, anchor) for file, anchor in found]


def test_every_link_leads_somewhere():
    broken = [
        f"{page}: {target}#{anchor}"
        for page in [*PAGES, "CONTRIBUTING.md"]
        for target, anchor in links(ROOT / page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_index_has_every_page():
    index = (ROOT / "docs/README.md").resolve()
    assert {index, *(target for target, _ in links(index))} == set(index.parent.glob("*.md"))
