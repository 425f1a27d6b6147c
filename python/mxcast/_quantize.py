"""The cast, forward and backward.

A warm `quantize` is one cache look-up and one native call, and it is timed against PyTorch's own
operators. That is why it spells out, for the commonest arguments, what `prepare_cast` does.
"""

from __future__ import annotations

import importlib
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ._frameworks import FRAMEWORKS, Array, Framework, framework_of, is_dtensor
from ._groups import NO_GROUPING, NO_GROUPS, Sizes
from ._operands import backward_inputs, number_or_tensor, prepare_cast, rng_state
from ._options import CastKeywords, check_keywords, checked
from ._plan import Plan, gradient_specs, make_plan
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
    **options: Unpack[CastKeywords],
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
        transpose: Store the columnwise copy as the rowwise cast of the transpose, as FP4 always is.
        pad_scales: Pad the scales to whole tiles of 128 x 4. The default is True.
        block_2d: Share each scale across a square, so that both copies hold the same values.
        activation: Cast this function of `x`: "gelu", "swiglu", ... (TransformerEngine's names).
        limit, alpha, offset: The constants of "clamped_swiglu".
        beta1, beta2: The constants of "situglu".
        gate_interleave: The inputs of a gate take turns along a row, this many columns at a time.
        row_factors: One float for each row, which multiplies it after the activation.
        group_sizes: Cast runs of rows as separate members. A list or an integer tensor holds each
            member's rows, in multiples of `group_align`; an int is the rows of every member.
        group_align: What those sizes are multiples of. The default is 128, and 1 allows any.
        group_columns: The columns of each member, if they vary. Each is then contiguous by itself.
        noop: One float32 on the device. If it is 1 when the cast runs, `out` stays as it is.
        scale_rounding: MX formats: "up", "floor" or "even".
        track_amax: MX formats: also find the largest magnitude, as the result's `amax`.
        search: FP4: give each block the nearby scale that leaves the least squared error.
        importance: One float32 for each column, by which the search weights its errors.
        amax: NVFP4: the largest magnitude, as a number or a float32 tensor. By default it is
            computed.
        columnwise_amax: NVFP4: the same for the columnwise copy, if it differs.
        global_scale: NVFP4: instead of `amax`, the gain 2688 / amax, which is used exactly.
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
            return _quantize_across_ranks(x, format, process_group, {**tensors, **options})
        framework = framework_of(x, "x")
    inputs: tuple[Any, ...]
    try:
        if (
            columnwise_amax is None
            and noop is None
            and group_sizes is None
            and group_columns is None
            and not (
                options
                and (
                    "global_scale" in options or "row_factors" in options or "importance" in options
                )
            )
        ):
            signature, groups = framework.signature(x), NO_GROUPS
            if options:
                plan = _plain_plan(framework, signature, format, **options)
            else:
                plan = _plain_plan(framework, signature, format)
            if amax is not None and type(amax) is not float:
                amax = number_or_tensor(amax, "amax")
            inputs = (x, amax) if rng is None else (x, amax, None, None, rng_state(rng))
            if out is not None:
                if type(out) is not Quantized or out._layout is not plan.layout:
                    check_out(out, plan)
                if out._wrapped:
                    check_buffers(out, BUFFERS)
        else:
            plan, groups, inputs = prepare_cast(
                "quantize",
                x,
                format,
                options,
                out,
                amax,
                columnwise_amax,
                rng,
                noop,
                group_sizes,
                group_columns,
            )
    except TypeError:
        check_keywords(quantize, CastKeywords, options)
        checked({"format": format, **options})  # Names an option that cannot be hashed.
        raise

    if out is None:
        buffers = framework.create(plan.function, x, inputs, plan.buffers)
        return assemble(plan.layout, buffers, groups)
    framework.write(plan.function, x, inputs, out._buffers)
    framework.mark_overwritten(plan.written(out._buffers))
    out._layout, out._groups = plan.layout, groups
    return out


@lru_cache(maxsize=4096, typed=True)
def _plain_plan(
    framework: Framework, signature: tuple[Any, Any], format: str, /, **options: object
) -> Plan:
    """The plan of a cast without groups, behind a shorter key than that of `make_plan`."""
    return make_plan("quantize", framework, signature, NO_GROUPING, False, format, **options)


def quantize_backward(
    grad: Array,
    x: Array | None,
    format: str,
    *,
    dbias: bool = True,
    row_factors_grad: bool = False,
    out: Quantized | None = None,
    amax: float | Array | None = None,
    columnwise_amax: float | Array | None = None,
    rng: tuple[int, int] | Array | None = None,
    noop: Array | None = None,
    group_sizes: Sizes = None,
    group_columns: Sizes = None,
    **options: Unpack[CastKeywords],
) -> tuple[Quantized, Unpack[tuple[Array, ...]]]:
    """Casts the gradient of an activation's input and sums its columns, in one pass.

    Args:
        grad: The gradient of the activation's output.
        x: The activation's input. Without an `activation` it is None, and `grad` itself is cast.
        dbias: Whether to sum the columns.
        row_factors_grad: Whether to find the gradient of `row_factors` too.

    The other arguments are those of `quantize`.

    Returns:
        The quantized gradient, and its column sums in the dtype of `grad`: one row per member of a
        group, or None if `dbias` is False. With `row_factors_grad`, that gradient comes third, in
        the shape and dtype of the factors.
    """
    check_keywords(quantize_backward, CastKeywords, options)
    x, grad = backward_inputs(grad, x, options.get("activation"))
    row_factors = options.get("row_factors")
    operands = (out, amax, columnwise_amax, rng, noop, group_sizes, group_columns, grad)
    plan, groups, inputs = prepare_cast("quantize_backward", x, format, options, *operands)
    framework = plan.layout.framework
    specs = gradient_specs(plan, dbias, row_factors_grad, row_factors)

    if out is None:
        *buffers, sums, _, factors = framework.create(
            plan.function, x, inputs, plan.buffers + specs
        )
        out = assemble(plan.layout, buffers, groups)
    else:
        sums, workspace, factors = framework.allocate(x, specs)
        framework.write(plan.function, x, inputs, (*out._buffers, sums, workspace, factors))
        framework.mark_overwritten(plan.written(out._buffers))
        out._layout, out._groups = plan.layout, groups
    return (out, sums, factors) if row_factors_grad else (out, sums)


def _quantize_across_ranks(
    x: Array, format: str, process_group: Any, keywords: dict[str, Any]
) -> Quantized:
    given = {name: value for name, value in keywords.items() if value is not None}
    distributed = importlib.import_module("mxcast.torch._distributed")
    q: Quantized = distributed.quantize(x, format, process_group=process_group, **given)
    return q
