"""The arguments of a cast that change from call to call, as its native function takes them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ._frameworks import FRAMEWORKS, Array, check_tensor, framework_of
from ._groups import NO_GROUPS, Groups, Sizes
from ._options import as_number
from ._plan import NOOP_NEEDS_OUT, Plan, plan_call
from ._quantized import BUFFERS, Quantized, check_buffers, check_out, check_room


def prepare_cast(
    operation: str,
    x: Array,
    format: str,
    keywords: Any,
    out: Quantized | None,
    amax: Any,
    columnwise_amax: Any,
    rng: Any,
    noop: Array | None = None,
    group_sizes: Sizes = None,
    group_columns: Sizes = None,
    grad: Array | None = None,
) -> tuple[Plan, Groups, tuple[Any, ...]]:
    """Checks a cast and its `out`. Returns the plan, the groups and the native function's inputs.

    `keywords` are the `CastKeywords`. Their tensors are taken out, which leaves the options.
    """
    global_scale = row_factors = importance = None
    if keywords:
        global_scale = keywords.pop("global_scale", None)
        row_factors = keywords.pop("row_factors", None)
        importance = keywords.pop("importance", None)
    plan, groups = plan_call(operation, x, grad, group_sizes, group_columns, format, keywords)
    if amax is not None:
        amax = number_or_tensor(amax, "amax")
    if global_scale is not None:
        global_scale = number_or_tensor(global_scale, "global_scale")
    if columnwise_amax is not None:
        columnwise_amax = number_or_tensor(columnwise_amax, "columnwise_amax")
    if rng is not None:
        rng = rng_state(rng)
    if importance is not None:
        check_tensor(importance, "importance")
    if row_factors is not None:
        check_tensor(row_factors, "row_factors")

    if out is not None:
        if type(out) is not Quantized or out._layout is not plan.layout:
            check_out(out, plan)
        if out._wrapped:
            check_buffers(out, BUFFERS)
        if plan.scales_fit:
            check_room(out, plan)
    if noop is not None:
        _check_noop(noop, out, groups)
    inputs: tuple[Any, ...] = (x, amax, global_scale, columnwise_amax, rng, noop, importance)
    if groups is not NO_GROUPS:
        inputs += (row_factors, grad, *groups, plan.scales_fit)
    elif row_factors is not None or grad is not None:
        inputs += (row_factors, grad)
    return plan, groups, inputs


def backward_inputs(grad: Array, x: Array | None, activation: object) -> tuple[Array, Array | None]:
    """The `x` and `grad` of a native function, which takes a plain gradient as its `x`."""
    framework = framework_of(grad, "grad")
    if activation is None:
        if x is not None:
            raise ValueError("x cannot be combined with activation=None: name one, or pass x=None")
        return grad, None
    if framework_of(x, "x") is not framework:
        raise TypeError(f"x is a {type(x).__name__}: it must be of the same framework as grad")
    return x, grad


def number_or_tensor(value: Any, name: str) -> Any:
    """A given amax or global scale as it crosses the FFI."""
    if type(value) is float:
        return value
    check_tensor(value, name)
    return as_number(value)


def _check_noop(noop: Array, out: Quantized | None, groups: Groups) -> None:
    if out is None:
        raise ValueError(NOOP_NEEDS_OUT)
    check_tensor(noop, "noop")
    # Only the device knows whether a cast was skipped, so both outcomes need the same sizes.
    if groups.rows is not out._groups.rows or groups.columns is not out._groups.columns:
        raise ValueError(
            "noop cannot be combined with new group sizes: a cast that is skipped keeps the old "
            "bytes; pass out.group_sizes and out.group_columns"
        )


def rng_state(rng: Any) -> Any:
    """A seed and an offset as the signed integers that cross the FFI. Tensors pass through."""
    if type(rng) is tuple and len(rng) == 2:
        seed, offset = rng
        if type(seed) is int and type(offset) is int and 0 <= seed | offset < 2**63:
            return rng
    if type(rng) in FRAMEWORKS or not isinstance(rng, Sequence | Integral):
        check_tensor(rng, "rng")
        return rng
    words = () if isinstance(rng, Integral) else rng
    if len(words) != 2 or not all(isinstance(word, int | Integral) for word in words):
        raise TypeError(f"rng is {rng!r}: it must be (seed, offset), or a tensor of two int64")
    if not all(-(2**63) <= word < 2**64 for word in words):
        raise ValueError(f"rng is {rng!r}: the seed and the offset must each fit 64 bits")
    return tuple((int(word) + 2**63) % 2**64 - 2**63 for word in words)
