"""Builds and runs C and C++ programs against the installed package."""

import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WARNINGS = ["-Wall", "-Wextra", "-Werror"]

#: The programs of tests/cpp that run on any kind of memory.
PORTABLE = ["handles", "casts", "activations", "nvfp4", "groups", "linear", "errors"]
PORTABLE += ["serving", "experts"]

_programs = tempfile.TemporaryDirectory(prefix="mxcast-programs-")


def run(*command, **variables):
    """The output of a command that must succeed. This environment's scripts come first on PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, **{k: str(v) for k, v in variables.items()}}
    command = [str(word) for word in command]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


@functools.cache
def config(*options):
    """What `mxcast config` prints, as the words of a command line."""
    return tuple(shlex.split(run("mxcast", "config", *options)))


@functools.cache
def folder(option):
    """A folder that `mxcast config` names."""
    return Path(run("mxcast", "config", option).strip())


def compiler(source):
    """The compiler for a source file, with its standard and warnings."""
    if Path(source).suffix == ".c":
        return [os.environ.get("CC", "cc"), "-std=c11", "-pedantic", *WARNINGS]
    return [os.environ.get("CXX", "c++"), "-std=c++17", *WARNINGS]


@functools.cache
def build(source, *flags):
    """Compiles a file of the checkout, once. The flags default to those of `mxcast config`."""
    program = Path(tempfile.mkdtemp(dir=_programs.name), Path(source).stem)
    flags = flags or config("--cflags", "--libs")
    run(*compiler(source), ROOT / source, "-o", program, *flags, "-lm", "-ldl", "-pthread")
    return program


def cases(*programs):
    """The source file and the name of each `TEST` in these programs of tests/cpp."""
    found = []
    for source in (f"tests/cpp/{program}.cc" for program in programs):
        names = re.findall(r"^TEST\((\w+)\)", (ROOT / source).read_text(), re.MULTILINE)
        assert names, f"{source} has no cases"
        found += [(source, name) for name in names]
    return found


def declared_functions():
    """The functions that the installed headers declare."""
    code = run(*compiler("any.c"), "-E", "-P", folder("--includedir") / "mxcast/mxcast.h")
    return set(re.findall(r"\b((?:nvte|mxcast)_\w+)\(", code))


def exported_functions(library=None):
    """The symbols that a shared library defines; by default, the installed one."""
    library = library or folder("--libdir") / "libmxcast.so"
    lines = run("nm", "--dynamic", "--defined-only", library).splitlines()
    return {line.split()[-1] for line in lines}
