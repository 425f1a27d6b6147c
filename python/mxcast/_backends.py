"""Registered kernels: Python factories behind the dispatcher."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Literal, overload

import numpy as np
import tvm_ffi

from ._config import Config, OperationConfig
from ._failures import callback, keeping_errors
from ._library import library

Factory = Callable[[Config], object]
OperationFactory = Callable[[OperationConfig], object]


def jit_enabled() -> bool:
    """Whether casts may run registered kernels."""
    return bool(library.jit_enabled())


def set_jit_enabled(enabled: bool) -> None:
    """Lets casts in all threads run registered kernels, or stops them.

    It overrides `NVTE_ENABLE_CUTEDSL_QUANT_BACKEND`. Kernels that were built stay ready.
    """
    library.set_jit_enabled(_flag("enabled", enabled))


@overload
def register_backend(
    name: str, factory: Factory, verify: bool = True, *, protocol: Literal[1] = 1
) -> None: ...
@overload
def register_backend(
    name: str, factory: OperationFactory, verify: bool = True, *, protocol: Literal[2]
) -> None: ...
def register_backend(
    name: str, factory: Callable[[Any], object], verify: bool = True, *, protocol: int = 1
) -> None:
    """Adds a backend, which is asked before all earlier ones and replaces any of that name.

    While `jit_enabled()`, `factory(config)` is called once per configuration and device. It returns
    None to decline, or a kernel: a `tvm_ffi.Function`, an object with `__tvm_ffi_object__()`, or
    any callable. A kernel must not keep its arguments.

    With `protocol=2` the factory gets an `OperationConfig` for any operation. Its kernel takes
    `config.arguments`, and may decline a call by returning False before it writes anything.

    With `protocol=1` the factory gets a `Config` for the common casts. Its kernel takes `(x, data,
    scale, columnwise_data, columnwise_scale, amax, noop, activation_input, workspace, stream)`.

    With `verify`, a new kernel is used only if it matches the built-in one on a few tensors.
    If a factory or a kernel raises, the built-in kernel runs, and `last_dispatch()` says why.
    """
    if not callable(factory):
        raise TypeError(f"factory is {factory!r}: it must be callable")
    if protocol not in (1, 2):
        raise ValueError(f"protocol is {protocol!r}: it must be 1 or 2")
    library.register_backend(_name(name), _adapt(factory), _flag("verify", verify), int(protocol))


def backends() -> list[str]:
    """The names of the backends, in the order in which they are asked."""
    return [_plain(name) for name in library.backends()]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Sends this thread's calls to one backend, or with `"builtin"` to the built-in kernels.

    It needs no `set_jit_enabled`. A test or a benchmark cannot fall back unnoticed: a call that the
    backend does not serve raises `RuntimeError`, with the reason and the backend's own traceback.
    """
    outer = library.use_backend(_name(name))
    try:
        with keeping_errors():
            yield
    finally:
        library.restore_backend(outer)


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


def _plain(value: Any) -> Any:
    """A long name arrives as TVM-FFI's subclass of str."""
    return "".join(value) if isinstance(value, str) else value


def _config(protocol: int, *fields: Any) -> Config | OperationConfig:
    if protocol == 1:
        return Config(*fields)
    operation, format, dtype, pairs, names, device, arch, key = map(_plain, fields)
    options = MappingProxyType({_plain(name): _plain(value) for name, value in pairs})
    arguments = tuple(map(_plain, names))
    return OperationConfig(operation, format, dtype, options, arguments, device, arch, key)


def _adapt(factory: Callable[[Any], object]) -> tvm_ffi.Function:
    """`factory` as the dispatcher calls it."""
    return callback(lambda *fields: _native(factory(_config(*fields))))


def _native(kernel: Any) -> tvm_ffi.Function | None:
    """What a factory returned, as the dispatcher calls it."""
    if hasattr(kernel, "__tvm_ffi_object__"):
        # Compilers wrap their native function in Python, which would cost the GIL on every call.
        kernel = kernel.__tvm_ffi_object__() or kernel
    if kernel is None or isinstance(kernel, tvm_ffi.Function):
        return kernel
    if not callable(kernel):
        raise TypeError(f"the factory returned {kernel!r}: it must return a kernel or None")

    def launch(*arguments: object) -> bool:
        result = kernel(*arguments)  # It may be something that TVM-FFI cannot carry.
        return result is not False and result is not np.False_

    native: tvm_ffi.Function = library.with_tensor_objects(callback(launch))
    return native


def _bundled(config: Any) -> object:
    from . import cutedsl

    return cutedsl.factory(config)


@atexit.register
def _close_gate() -> None:
    """Sends later casts to the built-in kernels, and waits for threads that are in a backend."""
    if library.close_gate():
        return
    while not library.close_gate():
        time.sleep(0.001)
    # Their calls need a moment more. TVM-FFI aborts the process if one returns after finalization.
    time.sleep(0.1)


os.register_at_fork(after_in_child=library.forget_other_threads)
library.install_backends("cutedsl", _adapt(_bundled))
