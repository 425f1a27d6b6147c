"""Turns a variant into a native TVM-FFI function, or says why that failed."""

import functools
import os
import traceback
from pathlib import Path

import cutlass
from cutlass import cute
from cutlass.cutlass_dsl import CuTeDSL
from tvm_ffi import Function

from ._cast import Cast
from ._dequantize import Dequantize
from ._variant import CastVariant, Variant

_QUOTED_LINES = 20

_REPLAY = """\
# Repeats a compile that failed with CuTeDSL {version}. It needs no GPU.
import os

os.environ["CUTE_DSL_ARCH"] = "{target}"
os.environ.setdefault("CUTE_DSL_KEEP", "ir-debug,ptx")
os.environ.setdefault("CUTE_DSL_DUMP_DIR", os.path.dirname(os.path.abspath(__file__)))

from mxcast.cutedsl._compile import build
from mxcast.cutedsl._variant import CastVariant, DequantizeVariant

build({variant!r})
"""


def _target() -> str:
    """`CUTE_DSL_ARCH`, or else the first device's architecture, as in `sm_90a`."""
    return str(CuTeDSL._get_dsl().envar.arch)


def process_arch() -> int:
    """The one architecture for which CuTeDSL makes callable functions in this process."""
    return int("".join(filter(str.isdigit, _target())))


def build(variant: Variant) -> Function:
    program = Cast(variant) if isinstance(variant, CastVariant) else Dequantize(variant)
    compiled = cute.compile(program, *program.stand_ins(), options="--enable-tvm-ffi")
    # `compiled` itself is a Python wrapper, which would need the GIL.
    function = compiled.__tvm_ffi_object__()
    if not isinstance(function, Function):
        raise RuntimeError(f"the compiler returned {function!r} in place of a function")
    return function


@functools.cache
def kernel(variant: Variant) -> Function:
    """A variant's kernel. Devices of one architecture share it."""
    try:
        return build(variant)
    except Exception as error:
        log = "\n".join(str(error).strip().splitlines()[:_QUOTED_LINES]) or "(no message)"
        raise RuntimeError(
            f"CuTeDSL {cutlass.__version__} cannot compile {variant}. {_dump(variant, error)}.\n"
            f"{type(error).__name__}: {log}"
        ) from error


def _dump(variant: Variant, error: Exception) -> str:
    """Keeps what is needed to replay a failure, if that is asked for, and says where."""
    parent = os.environ.get("MXCAST_DUMP_DIR")
    if not parent:
        return "Set MXCAST_DUMP_DIR to keep the log and a script that replays the compile"
    directory = Path(parent, f"cutedsl-{variant}")
    replay = _REPLAY.format(version=cutlass.__version__, target=_target(), variant=variant)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "replay.py").write_text(replay)
        (directory / "log.txt").write_text("".join(traceback.format_exception(error)), "utf-8")
    except OSError as problem:
        return f"MXCAST_DUMP_DIR cannot be written: {problem}"
    return f"The log and a script that replays the compile are in {directory}"
