"""A norm and the cast of its result, in one pass."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ._frameworks import Array, Spec, check_tensor, check_values
from ._operands import prepare_cast
from ._options import CastKeywords, as_builtin, check_keywords
from ._plan import Layout
from ._quantized import Quantized, assemble

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OUTPUTS = ("residual_out", "out.rstd", "out.mean")


class NormResult(NamedTuple):
    """What `quantize_norm` returns. The statistics are float32 of shape `x.shape[:-1]`."""

    q: Quantized
    """The normalised values."""
    residual: Array
    """`x + residual`, or None if there was no residual."""
    rstd: Array
    """`1 / sqrt(variance + eps)`, where RMSNorm has the mean square for the variance."""
    mean: Array
    """LayerNorm's mean, or None."""


def quantize_norm(
    x: Array,
    weight: Array,
    format: str,
    *,
    norm: str = "rms",
    eps: float = 1e-6,
    bias: Array | None = None,
    zero_centered: bool = False,
    residual: Array | None = None,
    residual_out: Array | None = None,
    out: NormResult | Quantized | None = None,
    amax: float | Array | None = None,
    columnwise_amax: float | Array | None = None,
    rng: tuple[int, int] | Array | None = None,
    **options: Unpack[CastKeywords],
) -> NormResult:
    """Casts `(s - mean) * rstd * weight + bias`, where `s` is `x + residual`.

    The sum, and then the normalised value, are each rounded to the dtype of `x`, as if they had
    been stored. No gradient is recorded.

    Args:
        weight: One float32, float16 or bfloat16 for each column.
        norm: "rms", which subtracts no mean, or "layer".
        eps: Added to the variance.
        bias: One for each column, in the dtype of `weight`.
        zero_centered: Multiply by `1 + weight` instead.
        residual: A tensor of the shape and dtype of `x`.
        residual_out: A contiguous tensor that receives the sum. It may be `residual` itself.
        out: An earlier result, whose tensors are overwritten and returned, or only its `q`.

    The other arguments are those of `quantize`, without groups, `noop` or an activation.
    """
    check_keywords(quantize_norm, CastKeywords, options)
    q: Quantized | None
    if isinstance(out, NormResult):
        q, earlier_sum, rstd, mean = out
        if residual is not None and residual_out is None:
            residual_out = earlier_sum
    else:
        q, rstd, mean = out, None, None
    plan, groups, inputs = prepare_cast(
        "quantize_norm", x, format, options, q, amax, columnwise_amax, rng
    )
    framework = plan.layout.framework
    constants = _constants(norm, eps, zero_centered)
    for name, tensor in (("weight", weight), ("bias", bias), ("residual", residual)):
        if tensor is not None:
            check_tensor(tensor, name)
    inputs = (*constants, weight, bias, residual, *inputs)
    specs = _specs(plan.layout, residual is not None, norm == "layer")

    if q is None and residual_out is None:
        *buffers, total, rstd, mean = framework.create(
            plan.function, x, inputs, plan.buffers + specs
        )
        return NormResult(assemble(plan.layout, buffers, groups), total, rstd, mean)
    written = [] if q is None else list(plan.written(q._buffers))
    others = [residual_out, rstd, mean]
    for index, (name, tensor) in enumerate(zip(_OUTPUTS, others, strict=True)):
        if tensor is not None:
            shape = plan.layout.shape[:-1] if index else plan.layout.shape
            check_values(framework, tensor, shape, None, name)
            written.append(tensor)
        elif specs[index]:
            (others[index],) = framework.allocate(x, specs[index : index + 1])
    if q is None:
        q = assemble(plan.layout, framework.allocate(x, plan.buffers), groups)
    framework.write(plan.function, x, inputs, (*q._buffers, *others))
    framework.mark_overwritten(written)
    q._layout = plan.layout
    return NormResult(q, *others)


def _constants(norm: object, eps: object, zero_centered: object) -> tuple[Any, ...]:
    """These three in built-in types."""
    if type(norm) is str and type(eps) is float and type(zero_centered) is bool:
        return norm, eps, zero_centered
    return (
        as_builtin("norm", norm, str),
        as_builtin("eps", eps, float),
        as_builtin("zero_centered", zero_centered, bool),
    )


@lru_cache(maxsize=4096)
def _specs(layout: Layout, has_residual: bool, has_mean: bool) -> tuple[Spec | None, ...]:
    """The sum, rstd and the mean."""
    framework, _, shape, dtype, _ = layout
    total, statistic = framework.spec(shape, dtype), framework.spec(shape[:-1], "float32")
    return total if has_residual else None, statistic, statistic if has_mean else None
