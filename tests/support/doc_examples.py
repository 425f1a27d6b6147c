"""Finds the examples of the README and the manual, and runs those in Python and the shell.

A page's examples run in order and share their names. They run in this process, because importing
PyTorch takes longer than any of them. A block marked `python gpu` cannot run without a GPU.
"""

import contextlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import mxcast

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)
PEER = re.compile(r"\b(?:import|from) (?:mxcast\.)?(?:torch|jax|cutlass|cutedsl|transformers)")

#: These commands build and install. The Makefile and the tests of packaging run them.
BUILDERS = {"make", "pip", "cargo", "cc", "cmake"}
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


class Example(NamedTuple):
    language: str
    line: int
    code: str


def examples(page):
    text = (ROOT / page).read_text()
    return [
        Example(block[1], text.count("\n", 0, block.start(2)), block[2])
        for block in FENCE.finditer(text)
    ]


def blocks(page, *languages):
    """The code of a page's examples in these languages."""
    return [example.code for example in examples(page) if example.language in languages]


def suites(page):
    """The folders of tests/ that run a page. One that takes a GPU if it can runs both ways."""
    code = "".join(blocks(page, "python", "sh"))
    if blocks(page, "python gpu"):
        return {"gpu"}
    if "torch.cuda.is_available()" in code:
        return {"peers", "gpu"}
    return {"peers"} if PEER.search(code) else {"python"} if code else set()


def pages(suite):
    return sorted(page for page in PAGES if suite in suites(page))


def generate_model(folder):
    """Stands in for the download of a chat model."""
    from . import commands, models

    commands.save(models.generated("llama"), folder)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def run_command(words):
    match words:
        case ["hf", "download", *_, "--local-dir", folder]:
            assert Path(folder, "config.json").exists(), f"the tests generate no model in {folder}"
        case ["mxcast", "calibrate" | "evaluate", *_]:
            from . import commands

            print(*commands.printed(*words[1:]))
        case ["mxcast", *_]:
            subprocess.run(words, check=True)
        case ["python", script, *arguments]:
            with mock.patch.object(sys, "argv", [script, *arguments]):
                runpy.run_path(str(ROOT / script), run_name="__main__")
        case _:
            assert words[0] in BUILDERS, f"no test runs {shlex.join(words)}"


@contextlib.contextmanager
def backends_restored():
    before, was_enabled = mxcast.backends(), mxcast.jit_enabled()
    try:
        yield
    finally:
        mxcast.set_jit_enabled(was_enabled)
        for name in set(mxcast.backends()) - set(before):
            mxcast.unregister_backend(name)


def run(page):
    """Runs a page's examples in the current folder."""
    if re.search(r"\bsmol\b", "".join(blocks(page, "python", "sh"))):
        generate_model(Path("smol"))
    names = {"__name__": "example"}
    with backends_restored():
        for language, line, code in examples(page):
            if language == "sh":
                for command in code.splitlines():
                    run_command(shlex.split(command, comments=True))
            elif language.startswith("python"):
                # The blank lines give a traceback the page's line numbers.
                exec(compile("\n" * line + code, ROOT / page, "exec"), names)
