"""The keywords that stay the same from call to call, and the native functions bound to them."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple, TypedDict, get_args, get_type_hints

import numpy as np

from ._library import library


class ActivationConstants(TypedDict, total=False):
    """Those of `clamped_swiglu` (limit, alpha, offset), `situglu` (beta1, beta2) and any gate."""

    limit: float | None
    alpha: float | None
    offset: float | None
    beta1: float | None
    beta2: float | None
    gate_interleave: int | None


class AmaxOptions(ActivationConstants, total=False):
    """The options that change what an amax is taken of."""

    activation: str | None
    row_scaled: bool
    hadamard: bool | int | None
    group_align: int | None


class Options(AmaxOptions, total=False):
    """The options of a cast, which `quantize` describes."""

    rowwise: bool
    columnwise: bool
    swizzle: bool
    block_2d: bool
    scale_rounding: str | None
    scale_type: str | None
    scale_bound: int | None
    four_over_six: str | None
    four_over_six_fast: bool
    track_amax: bool
    transpose: bool
    pad_scales: bool
    search: bool


class CastKeywords(Options, total=False):
    """With them, tensors that few casts have. As parameters, each would slow down every call."""

    global_scale: Any
    row_factors: Any
    importance: Any


class Storage(NamedTuple):
    """The options that say how stored bytes are read, after defaults."""

    format: str
    rowwise: bool
    columnwise: bool
    swizzle: bool
    scale_type: str
    scale_bound: int | None
    row_scaled: bool
    hadamard: int | None
    transpose: bool
    pad_scales: bool
    group_align: int


_TYPES: dict[str, tuple[type, ...]] = {
    name: tuple(kind for kind in get_args(hint) or [hint] if kind is not type(None))
    for name, hint in {"format": str, **get_type_hints(Options)}.items()
}
_ACCEPTS: dict[type, Any] = {bool: (bool, np.bool_), int: Integral, float: Real, str: str}


def as_number(value: Any) -> Any:
    """A scalar of ml_dtypes, which does not count as `Real`, as a float. Others pass through."""
    return float(value) if isinstance(value, np.generic) and value.dtype.isbuiltin == 2 else value


def _plain(name: str, value: object) -> object:
    """`value` as the built-in type that the keyword `name` takes."""
    if name not in _TYPES:
        raise TypeError(f"there is no keyword {name!r}: the options are {', '.join(_TYPES)}")
    if value is None and name != "format":
        return None
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError(f"{name} is {value}: it is too large")
    return as_builtin(name, value, *_TYPES[name])


def as_builtin(name: str, value: object, *kinds: type) -> object:
    """The argument `name` as the first of these built-in types that it stands for."""
    value = as_number(value)
    for kind in kinds:
        if isinstance(value, _ACCEPTS[kind]):
            return value if isinstance(value, str) else kind(value)
    expected = " or ".join(kind.__name__ for kind in kinds)
    raise TypeError(f"{name} is {value!r}: it must be of type {expected}")


def check_keywords(
    function: Callable[..., Any], allowed: Any, options: Mapping[str, object]
) -> None:
    """Refuses a name in the `**options` of `function` that the TypedDict `allowed` lacks."""
    for name in options:
        if name not in allowed.__optional_keys__:
            known = sorted([*inspect.getfullargspec(function).kwonlyargs, *allowed.__annotations__])
            raise TypeError(
                f"there is no keyword {name!r}: {function.__name__} takes {', '.join(known)}"
            ) from None


def checked(options: Mapping[str, object]) -> dict[str, object]:
    """`options` in built-in types."""
    return {name: _plain(name, value) for name, value in options.items()}


# Caches of options are typed, since hadamard=True and hadamard=1 are different masks.
@lru_cache(maxsize=1024, typed=True)
def bind(operation: str, /, **options: object) -> Callable[..., Any]:
    """The native function that runs `operation` with these options."""
    function: Callable[..., Any] = library.bind(operation, checked(options))
    return function


@lru_cache(maxsize=1024, typed=True)
def resolve_storage(**options: object) -> tuple[Storage, str, str]:
    """How a cast with these options is stored, and the dtypes of its data and scales."""
    *fields, data_dtype, scale_dtype = bind("storage", **options)()
    # A long name arrives as TVM-FFI's subclass of str, which torch.compile cannot trace.
    fields = ["".join(field) if isinstance(field, str) else field for field in fields]
    return Storage(*fields), data_dtype, scale_dtype


GROUP_ALIGN = resolve_storage()[0].group_align
"""The default of `group_align`."""
