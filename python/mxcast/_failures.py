"""The exceptions of Python backends, on their way through the dispatcher and back."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm_ffi


@tvm_ffi.register_error("mxcast.Failure")
class _Failure(Exception):
    """Carries the description of an exception, whose class would not survive TVM-FFI."""


# An interruption leaves Python as a `KeyboardInterrupt`, and comes back as the class below.
tvm_ffi.register_error("mxcast.Interrupted", KeyboardInterrupt)


@tvm_ffi.register_error("mxcast.Interrupted")
class _Interrupted(BaseException):
    """Stands for the `KeyboardInterrupt` or `SystemExit` that stopped a backend on this thread."""

    pending = threading.local()

    def __new__(cls, *_: object) -> Any:
        return vars(cls.pending).pop("error", None) or KeyboardInterrupt()


def callback(function: Callable[..., object]) -> tvm_ffi.Function:
    """`function` for the dispatcher, which falls back on an error but passes an interruption on."""

    def call(*arguments: object) -> object:
        try:
            return function(*arguments)
        except Exception as error:
            raise _Failure(_note(error)) from None
        except BaseException as error:
            _Interrupted.pending.error = error
            raise KeyboardInterrupt from None

    native: tvm_ffi.Function = tvm_ffi.convert(call)
    return native


_tracebacks: dict[str, str] = {}
"""By the description that the dispatcher remembers. They are text, which keeps no frame alive."""

_kept = threading.local()


@contextmanager
def keeping_errors() -> Iterator[None]:
    """Keeps the exceptions of this thread's backends whole, to be the causes of what is raised."""
    outer, _kept.errors = getattr(_kept, "errors", None), {}
    try:
        yield
    finally:
        _kept.errors = outer


def _note(error: Exception) -> str:
    """Describes `error` for the dispatcher, and keeps its traceback."""
    description = _describe(error)
    _tracebacks[description] = "".join(traceback.format_exception(error))
    if getattr(_kept, "errors", None) is not None:
        _kept.errors[description] = error
    return description


@tvm_ffi.register_error("mxcast.Unavailable")
class _Unavailable(Exception):
    """Stands for a `RuntimeError`, with the traceback of any backend's error that it quotes."""

    def __new__(cls, message: str) -> Any:
        quoted = max((each for each in list(_tracebacks) if each in message), key=len, default=None)
        if quoted is None:
            return RuntimeError(message)
        cause = (getattr(_kept, "errors", None) or {}).get(quoted)
        error = RuntimeError(message if cause else f"{message}\n\n{_tracebacks[quoted]}")
        error.__cause__ = cause
        return error


def _describe(error: Exception) -> str:
    """The error, and the version of each kernel compiler in use: a new one is the usual culprit."""
    text = f"{type(error).__name__}: {str(error).strip() or '(no message)'}"
    for module, compiler in (("cutlass", "CuTeDSL"), ("triton", "Triton")):
        version = getattr(sys.modules.get(module), "__version__", None)
        if version and str(version) not in text:
            text += f" [{compiler} {version}]"
    return text.encode(errors="backslashreplace").decode()
