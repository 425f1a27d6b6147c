"""What differs between array libraries: their types, allocation, export and streams.

A framework's module is imported when its first tensor is seen, so none is a dependency.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ._base import Array, Framework, Spec, dtype_name, float_name

__all__ = [
    "FRAMEWORKS",
    "Array",
    "Framework",
    "Spec",
    "check_tensor",
    "check_values",
    "dtype_name",
    "float_name",
    "framework_of",
    "is_dtensor",
    "write_values",
]

FRAMEWORKS: dict[type, Framework] = {}
"""The framework of each type of tensor that has been seen."""

_BASE_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


def framework_of(tensor: object, name: str) -> Framework:
    """The framework that owns `tensor`, which errors call `name`."""
    kind = type(tensor)
    if kind not in FRAMEWORKS:
        module = importlib.import_module(f"{__name__}._{_library_of(tensor, name)}")
        FRAMEWORKS[kind] = module.FRAMEWORK
    return FRAMEWORKS[kind]


def _library_of(tensor: object, name: str) -> str:
    if is_dtensor(tensor):
        raise TypeError(f"{name} is a DTensor: only quantize takes one; pass {name}.to_local()")
    if isinstance(tensor, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a MaskedArray: a cast has no mask; pass {name}.filled(0)")
    if getattr(tensor, "is_nested", False):
        raise TypeError(f"{name} is a nested tensor: pass a dense one, such as {name}.values()")
    for library, base_class in _BASE_CLASSES.items():
        if isinstance(tensor, getattr(sys.modules.get(library), base_class, ())):
            return library
    if hasattr(tensor, "__dlpack__"):
        return "foreign"
    found = "None" if tensor is None else f"a {type(tensor).__name__}"
    raise TypeError(
        f"{name} is {found}: it must be a dense tensor of PyTorch, JAX, CuPy or NumPy, "
        f"such as numpy.asarray({name}, dtype='float32')"
    )


def is_dtensor(tensor: object) -> bool:
    """Whether `tensor` is sharded across the ranks of torch.distributed."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def check_tensor(value: object, name: str) -> None:
    """Gives a tensor the checks of `x`. The native function judges any other value."""
    framework = FRAMEWORKS.get(type(value))
    if framework is None and hasattr(value, "__dlpack__"):
        framework = framework_of(value, name)
    if framework is not None:
        framework.check(value, name)


def check_values(
    framework: Framework, out: Array, shape: tuple[int, ...], dtype: str | None, name: str = "out"
) -> None:
    """Refuses an `out` that does not have this shape, and this dtype if there is one."""
    owner = framework_of(out, name)
    if owner.name != framework.name:
        raise TypeError(f"{name} is a {type(out).__name__}: it must be a tensor of {framework}")
    found_shape, found_dtype = owner.signature(out)
    if found_shape != shape:
        raise ValueError(f"{name} has shape {tuple(found_shape)}: it must be {shape}")
    if dtype is not None and dtype_name(found_dtype) != dtype:
        raise TypeError(f"{name} has dtype {dtype_name(found_dtype)}: dtype asks for {dtype}")


def write_values(
    framework: Framework,
    function: Callable[..., None],
    inputs: tuple[Any, ...],
    out: Array,
    shape: tuple[int, ...],
    dtype: str | None,
) -> Array:
    """Checks `out`, has `function` write it, and returns it."""
    check_values(framework, out, shape, dtype)
    framework.write(function, out, inputs, (out,))
    framework.mark_overwritten((out,))
    return out
