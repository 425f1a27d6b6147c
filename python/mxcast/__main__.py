"""`python -m mxcast`: the parts of the `mxcast` command that need Python."""

import argparse
import sys

from . import _doctor
from ._commands import arguments


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mxcast")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check tvm-ffi, CuTeDSL and the cutedsl backend")
    arguments.add_commands(commands)
    args = parser.parse_args(argv)
    return _doctor.main() if args.command == "doctor" else arguments.run(args)


if __name__ == "__main__":
    sys.exit(main())
