"""The cast, forward and backward.

A warm `quantize` is one cache look-up and one native call, and it is timed against PyTorch's own
operators. That is why it spells out what `plan_call` does for the other functions.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ._frameworks import FRAMEWORKS, Array, check_tensor, framework_of, is_dtensor
from ._groups import NO_GROUPING, NO_GROUPS, Groups, Sizes, divide
from ._options import Options, as_number, check_keywords, checked
from ._plan import NOOP_NEEDS_OUT, dbias_specs, make_plan, plan_call
from ._quantized import BUFFERS, Quantized, assemble, check_buffers, check_out

if TYPE_CHECKING:
    from typing_extensions import Unpack


def quantize(
    x: Array,
    format: str,
    *,
    out: Quantized | None = None,
    amax: float | Array | None = None,
    columnwise_amax: float | Array | None = None,
    rng: tuple[int, int] | Array | None = None,
    noop: Array | None = None,
    group_sizes: Sizes = None,
    group_columns: Sizes = None,
    process_group: Any = None,
    **options: Unpack[Options],
) -> Quantized:
    """Casts `x` to a block-scaled format, in its framework and on its device and stream.

    Args:
        x: A float32, float16 or bfloat16 tensor of PyTorch, JAX, CuPy or NumPy, of any rank and
            strides. Every dimension but the last counts as rows.
        format: "mxfp8" (E4M3), "mxfp8_e5m2", "nvfp4" or "mxfp4".
        out: An earlier result with the same shape and options. It is overwritten and returned.
        rowwise: Make a copy whose blocks run along rows. The default is True.
        columnwise: Make a copy whose blocks run down columns, from the same read of `x`.
        swizzle: Store the scales in the order that GEMMs read.
        block_2d: Share each scale across a square, so that both copies hold the same values.
        activation: Cast this function of `x`: "gelu", "swiglu", ... (TransformerEngine's names).
        limit, alpha, offset: The constants of "clamped_swiglu".
        beta1, beta2: The constants of "situglu".
        group_sizes: Cast runs of rows as separate members. A list or an integer tensor holds each
            member's rows, in multiples of 128; an int is the rows of every member.
        group_columns: The columns of each member, if they vary. Each is then contiguous by itself.
        noop: One float32 on the device. If it is 1 when the cast runs, `out` stays as it is.
        scale_rounding: MX formats: "up", "floor" or "even".
        track_amax: MX formats: also find the largest magnitude, as the result's `amax`.
        amax: NVFP4: the largest magnitude, as a number or a float32 tensor. By default it is
            computed.
        columnwise_amax: NVFP4: the same for the columnwise copy, if it differs.
        row_scaled: NVFP4: one amax per row, and per column for the columnwise copy.
        four_over_six: NVFP4: choose the better of two scales per block, by "mae" or "mse".
        four_over_six_fast: NVFP4: measure that error without a division.
        hadamard: NVFP4: rotate the columnwise copy. True, or a 16-bit sign mask.
        rng: NVFP4: round stochastically from this seed and offset, a pair or two int64 in a tensor.
        scale_type: NVFP4: "e4m3" or "ue5m3".
        scale_bound: NVFP4: the scale of a block that holds the amax; 4over6 also takes 256.
        process_group: Reduce NVFP4's amax across the ranks of this torch.distributed group.

    Raises:
        TypeError, ValueError: An argument is wrong. Nothing has been written.
        RuntimeError: The CUDA driver or NVRTC is missing, or reported a failure.
    """
    framework = FRAMEWORKS.get(type(x))
    if framework is None or process_group is not None:
        if process_group is not None or is_dtensor(x):
            tensors = {"out": out, "amax": amax, "columnwise_amax": columnwise_amax, "rng": rng}
            tensors |= {"noop": noop, "group_sizes": group_sizes, "group_columns": group_columns}
            return _quantize_across_ranks(x, format, process_group, tensors, options)
        framework = framework_of(x, "x")
    signature, groups, grouping = framework.signature(x), NO_GROUPS, NO_GROUPING
    members = rows = columns = None
    if group_sizes is not None or group_columns is not None:
        groups = divide(framework, x, signature[0], group_sizes, group_columns)
        (members, rows, columns), grouping = groups, groups.grouping
    try:
        plan = make_plan("quantize", framework, signature, grouping, False, format, **options)
    except TypeError:
        check_keywords(quantize, Options, options)
        checked({"format": format, **options})  # Names an option that cannot be hashed.
        raise
    if amax is not None and type(amax) is not float:
        amax = _amax(amax, "amax")
    if columnwise_amax is not None:
        columnwise_amax = _amax(columnwise_amax, "columnwise_amax")
    if rng is not None:
        rng = _rng_state(rng)
    inputs = (x, None, members, rows, columns, amax, columnwise_amax, rng, noop)

    if out is None:
        if noop is not None:
            raise ValueError(NOOP_NEEDS_OUT)
        buffers = framework.create(plan.function, x, inputs, plan.buffers)
        return assemble(plan.layout, buffers, groups)
    if type(out) is not Quantized or out._layout is not plan.layout:
        check_out(out, plan)
    if out._wrapped:
        check_buffers(out, BUFFERS)
    if noop is not None:
        _check_noop(noop, out, groups)
    framework.write(plan.function, x, inputs, out._buffers)
    framework.mark_overwritten(plan.written(out._buffers))
    out._layout, out._groups = plan.layout, groups
    return out


def quantize_backward(
    grad: Array,
    x: Array | None,
    format: str,
    *,
    dbias: bool = True,
    out: Quantized | None = None,
    amax: float | Array | None = None,
    columnwise_amax: float | Array | None = None,
    rng: tuple[int, int] | Array | None = None,
    noop: Array | None = None,
    group_sizes: Sizes = None,
    group_columns: Sizes = None,
    **options: Unpack[Options],
) -> tuple[Quantized, Array]:
    """Casts the gradient of an activation's input and sums its columns, in one pass.

    Args:
        grad: The gradient of the activation's output.
        x: The activation's input. Without an `activation` it is None, and `grad` itself is cast.
        dbias: Whether to sum the columns.

    The other arguments are those of `quantize`.

    Returns:
        The quantized gradient, and its column sums in the dtype of `grad`: one row per member of a
        group, or None if `dbias` is False.
    """
    check_keywords(quantize_backward, Options, options)
    framework = framework_of(grad, "grad")
    x, grad = backward_inputs(grad, x, options.get("activation"))
    plan, groups = plan_call("quantize", x, grad, group_sizes, group_columns, format, options)
    amax = None if amax is None else _amax(amax, "amax")
    columnwise_amax = None if columnwise_amax is None else _amax(columnwise_amax, "columnwise_amax")
    rng = None if rng is None else _rng_state(rng)
    inputs = (x, grad, *groups, amax, columnwise_amax, rng, noop)
    specs = dbias_specs(plan) if dbias else (None, None)

    if out is None:
        if noop is not None:
            raise ValueError(NOOP_NEEDS_OUT)
        *buffers, sums, _ = framework.create(plan.function, x, inputs, plan.buffers + specs)
        return assemble(plan.layout, buffers, groups), sums
    if type(out) is not Quantized or out._layout is not plan.layout:
        check_out(out, plan)
    if out._wrapped:
        check_buffers(out, BUFFERS)
    if noop is not None:
        _check_noop(noop, out, groups)
    sums, workspace = framework.allocate(x, specs)
    framework.write(plan.function, x, inputs, (*out._buffers, sums, workspace))
    framework.mark_overwritten(plan.written(out._buffers))
    out._layout, out._groups = plan.layout, groups
    return out, sums


def backward_inputs(grad: Array, x: Array | None, activation: object) -> tuple[Array, Array | None]:
    """The `x` and `grad` of a native function, which takes a plain gradient as its `x`."""
    if activation is None:
        if x is not None:
            raise ValueError("x cannot be combined with activation=None: name one, or pass x=None")
        return grad, None
    if framework_of(x, "x") is not framework_of(grad, "grad"):
        raise TypeError(f"x is a {type(x).__name__}: it must be of the same framework as grad")
    return x, grad


def _amax(value: Any, name: str) -> Any:
    """A given amax as it crosses the FFI."""
    check_tensor(value, name)
    return as_number(value)


def _check_noop(noop: Array, out: Quantized, groups: Groups) -> None:
    check_tensor(noop, "noop")
    # Only the device knows whether a cast was skipped, so both outcomes need the same sizes.
    if groups.rows is not out._groups.rows or groups.columns is not out._groups.columns:
        raise ValueError(
            "noop cannot be combined with new group sizes: a cast that is skipped keeps the old "
            "bytes; pass out.group_sizes and out.group_columns"
        )


def _rng_state(rng: Any) -> Any:
    """A seed and an offset as the signed integers that cross the FFI. Tensors pass through."""
    if type(rng) in FRAMEWORKS or not isinstance(rng, Sequence | Integral):
        check_tensor(rng, "rng")
        return rng
    words = () if isinstance(rng, Integral) else rng
    if len(words) != 2 or not all(isinstance(word, int | Integral) for word in words):
        raise TypeError(f"rng is {rng!r}: it must be (seed, offset), or a tensor of two int64")
    if not all(-(2**63) <= word < 2**64 for word in words):
        raise ValueError(f"rng is {rng!r}: the seed and the offset must each fit 64 bits")
    return tuple((int(word) + 2**63) % 2**64 - 2**63 for word in words)


def _quantize_across_ranks(
    x: Array, format: str, process_group: Any, tensors: dict[str, Any], options: Options
) -> Quantized:
    given = {name: value for name, value in tensors.items() if value is not None}
    distributed = importlib.import_module("mxcast.torch._distributed")
    q: Quantized = distributed.quantize(x, format, process_group=process_group, **given, **options)
    return q
