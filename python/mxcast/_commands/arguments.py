"""The commands' arguments, and the checks that can be made before PyTorch is imported."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .console import Failure, say
from .text_file import read_text

#: Fewer tokens than this tell too little of a model.
FEWEST_TOKENS = 128

#: Ordinary text has about four characters for each token, so this many are enough to read.
_CHARACTERS_PER_TOKEN = 32

_OLDEST_TRANSFORMERS = (5, 17)


def add_commands(commands: Any) -> None:
    """Adds the parsers to the result of `add_subparsers`. The `mxcast` program has their help."""
    calibrate, evaluate = parsers = [
        commands.add_parser(name, prog=f"mxcast {name}", help=f"see `mxcast {name} --help`")
        for name in ("calibrate", "evaluate")
    ]
    calibrate.add_argument("source", metavar="SRC", type=Path)
    calibrate.add_argument("-o", "--output", metavar="FILE", type=Path, required=True)
    calibrate.add_argument("--force", action="store_true")
    evaluate.add_argument("checkpoint", metavar="DIR", type=Path)
    evaluate.add_argument("--against", dest="source", metavar="SRC", type=Path, required=True)
    for parser in parsers:
        parser.add_argument("--text", metavar="FILE", type=Path)
        parser.add_argument("--tokens", metavar="N", type=_at_least(FEWEST_TOKENS), default=4096)
        parser.add_argument("--window", metavar="N", type=_at_least(8), default=256)
        parser.add_argument("--device")
        parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
        parser.add_argument("--json", action="store_true")


def _at_least(smallest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < smallest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {smallest} up")
        return int(text)

    return number


def run(args: argparse.Namespace) -> int:
    """Runs a command, and returns its exit status."""
    try:
        for folder in (args.source, getattr(args, "checkpoint", args.source)):
            _check_folder(folder)
        text = args.text and read_text(args.text, _CHARACTERS_PER_TOKEN * args.tokens)
        _check_packages(args.command)
        importlib.import_module(f".{args.command}", __package__).run(args, text)
    except Failure as failure:
        say("error", str(failure))
        return 1
    except KeyboardInterrupt:
        say("error", "interrupted; nothing was changed")
        return 130
    return 0


def _check_folder(folder: Path) -> None:
    if not folder.exists():
        raise Failure(
            f"{folder} does not exist: pass a model's folder (for a model on the Hugging Face Hub, "
            "`hf download NAME` fetches it and prints the folder)"
        )
    if not (folder / "config.json").is_file():
        raise Failure(f"{folder} has no config.json: pass the folder of a Hugging Face model")


def _check_packages(command: str) -> None:
    wanted = [] if importlib.util.find_spec("torch") else ["torch"]
    if not importlib.util.find_spec("transformers") or _is_too_old():
        wanted.append("transformers>={}.{}".format(*_OLDEST_TRANSFORMERS))
    if wanted:
        install = shlex.join([sys.executable, "-m", "pip", "install", *wanted])
        raise Failure(
            f"mxcast {command} runs the model with PyTorch and transformers. "
            f"Install what is missing: {install}"
        )


def _is_too_old() -> bool:
    numbers = re.findall(r"\d+", importlib.metadata.version("transformers"))
    return tuple(map(int, numbers[:2])) < _OLDEST_TRANSFORMERS
