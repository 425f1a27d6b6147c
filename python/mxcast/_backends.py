"""Registered kernels: Python factories behind the dispatcher."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import tvm_ffi

from ._config import Config
from ._library import library

Factory = Callable[[Config], object]


def jit_enabled() -> bool:
    """Whether casts may run registered kernels."""
    return bool(library.jit_enabled())


def set_jit_enabled(enabled: bool) -> None:
    """Lets casts in all threads run registered kernels, or stops them.

    It overrides `NVTE_ENABLE_CUTEDSL_QUANT_BACKEND`. Kernels that were built stay ready.
    """
    library.set_jit_enabled(_flag("enabled", enabled))


def register_backend(name: str, factory: Factory, verify: bool = True) -> None:
    """Adds a backend, which is asked before all earlier ones and replaces any of that name.

    While `jit_enabled()`, `factory(config)` is called once per configuration and device. It returns
    None to decline, or a kernel: a `tvm_ffi.Function`, an object with `__tvm_ffi_object__()`, or
    any callable. A kernel takes `(x, data, scale, columnwise_data, columnwise_scale, amax, noop,
    activation_input, workspace, stream)`, and must not keep them.

    With `verify`, a new kernel is used only if it matches the built-in one on a few small tensors.
    If a factory or a kernel raises, the built-in kernel runs, and `last_dispatch()` says why.
    """
    if not callable(factory):
        raise TypeError(f"factory is {factory!r}: it must be callable")
    library.register_backend(_name(name), _adapt(factory), _flag("verify", verify))


def unregister_backend(name: str) -> bool:
    """Removes a backend with its kernels and refusals, and says whether there was one."""
    return bool(library.unregister_backend(_name(name)))


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}: it must be a str")
    return name


def _flag(argument: str, value: object) -> bool:
    if value not in (False, True):
        raise TypeError(f"{argument} is {value!r}: it must be True or False")
    return bool(value)


def _adapt(factory: Factory) -> tvm_ffi.Function:
    """`factory` as the dispatcher calls it."""
    return _callback(lambda *fields: _native(factory(Config(*fields))))


def _native(kernel: Any) -> tvm_ffi.Function | None:
    """What a factory returned, as the dispatcher calls it."""
    if hasattr(kernel, "__tvm_ffi_object__"):
        # Compilers wrap their native function in Python, which would cost the GIL on every call.
        kernel = kernel.__tvm_ffi_object__() or kernel
    if kernel is None or isinstance(kernel, tvm_ffi.Function):
        return kernel
    if not callable(kernel):
        raise TypeError(f"the factory returned {kernel!r}: it must return a kernel or None")

    def launch(*arguments: object) -> None:
        kernel(*arguments)  # Its result may be something that TVM-FFI cannot carry.

    native: tvm_ffi.Function = library.with_tensor_objects(_callback(launch))
    return native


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


def _callback(function: Callable[..., object]) -> tvm_ffi.Function:
    """`function` for the dispatcher, which falls back on an error but passes an interruption on."""

    def call(*arguments: object) -> object:
        try:
            return function(*arguments)
        except Exception as error:
            raise _Failure(_describe(error)) from None
        except BaseException as error:
            _Interrupted.pending.error = error
            raise KeyboardInterrupt from None

    callback: tvm_ffi.Function = tvm_ffi.convert(call)
    return callback


def _describe(error: Exception) -> str:
    """The error, and the version of each kernel compiler in use: a new one is the usual culprit."""
    text = f"{type(error).__name__}: {str(error).strip() or '(no message)'}"
    for module, compiler in (("cutlass", "CuTeDSL"), ("triton", "Triton")):
        version = getattr(sys.modules.get(module), "__version__", None)
        if version and str(version) not in text:
            text += f" [{compiler} {version}]"
    return text.encode(errors="backslashreplace").decode()


def _bundled(config: Config) -> object:
    from . import cutedsl

    return cutedsl.factory(config)


@atexit.register
def _close_gate() -> None:
    """Sends later casts to the built-in kernels, and waits for threads that are in a backend."""
    while not library.close_gate():
        time.sleep(0.001)


os.register_at_fork(after_in_child=library.forget_other_threads)
library.install_backends("cutedsl", _adapt(_bundled))
