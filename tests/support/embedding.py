"""Builds and runs programs that embed Python, also where there is no python3-config."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import native

EXAMPLES = Path(__file__).parents[2] / "examples"


def _python_library():
    """Linker arguments for this Python: its shared library, or else its static one."""
    variable = sysconfig.get_config_var
    library_folder = Path(variable("LIBDIR"))
    folders = [library_folder, library_folder / (variable("MULTIARCH") or ""), variable("LIBPL")]
    folders.append(Path(sys.base_prefix, "lib"))
    stem = f"libpython{variable('LDVERSION')}"
    paths = [Path(folder, stem + end) for end in (".so.1.0", ".so", ".a") for folder in folders]
    path = next(filter(Path.exists, paths), None)
    assert path, f"Python's library is none of {paths}"
    if path.suffix != ".a":
        return [path, f"-Wl,-rpath,{path.parent}"]
    needs = " ".join(variable(name) or "" for name in ("LIBS", "SYSLIBS", "MODLIBS")).split()
    return [path, "-rdynamic", "-no-pie", *(flag for flag in needs if flag.startswith("-"))]


def _flags():
    """What a program that embeds this Python and calls mxcast is built with."""
    include = f"-I{sysconfig.get_path('include')}"
    return [include, *native.config("--cflags", "--libs"), *_python_library()]


def _backends(output):
    return re.findall(r"^backend: (\w+)", output, re.MULTILINE)


def run_swiglu_and_dequantize(device):
    """The backends that ran the four calls of tests/cpp/cutedsl.cc, and all that it printed."""
    program = native.build("tests/cpp/cutedsl.cc", *_flags())
    variables = {"MXCAST_TEST_PYTHON": sys.executable, "MXCAST_TEST_DEVICE": device}
    output = native.run(program, "swiglu_then_dequantize", **variables)
    return _backends(output), output


def run_host(folder, cuda_flags):
    """The backends that ran the host's two casts, and all that it printed."""
    program = folder / "embed_python"
    variables = {"NVTE_ENABLE_CUTEDSL_QUANT_BACKEND": "1"}
    build = ["g++", "-std=c++17", "-Wall", EXAMPLES / "embed_python.cc", "-o", program]
    build += [*_flags(), *cuda_flags]
    for command in build, [program, sys.executable]:
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        output = done.stdout + done.stderr
        assert done.returncode == 0, f"{command} returned {done.returncode}:\n{output}"
    assert "the bytes are the same" in output, output
    return _backends(output), output
