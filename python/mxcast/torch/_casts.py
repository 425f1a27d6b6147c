"""The casts, written so that `torch.compile` can trace them: each is one operator."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._frameworks._torch import FRAMEWORK
from .._groups import NO_GROUPS, Groups
from .._norm import NormResult
from .._options import Options, Storage
from .._plan import Layout
from .._quantized import Quantized, assemble
from . import _norm_operators, _operators
from ._operators import OPERANDS, as_bytes
from ._shapes import traits, value_shape

_DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_OPTIONS = tuple(Options.__annotations__)
_KEYWORDS = (*OPERANDS, *_OPTIONS)
_NORM_KEYWORDS = ("norm", "eps", "bias", "zero_centered", "residual", "residual_out")


def quantize(x: Tensor, format: str, **options: Any) -> Quantized:
    """`mxcast.quantize` as a PyTorch operator.

    It takes the same keywords, but for `out`, `noop`, `group_columns` and `process_group`.
    `group_sizes` is a list or a tensor. No gradient flows through it; see `fake_quantize`.
    """
    _check_keywords("quantize", options, _KEYWORDS)
    q: Quantized = _cast(_checked("x", x), None, False, format, options)[0]
    return q


def quantize_backward(
    grad: Tensor,
    x: Tensor | None,
    format: str,
    *,
    dbias: bool = True,
    row_factors_grad: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """`mxcast.quantize_backward` as a PyTorch operator, with the keywords of `quantize`."""
    _check_keywords("quantize_backward", options, ("dbias", "row_factors_grad", *_KEYWORDS))
    if (x is None) != (options.get("activation") is None):
        raise ValueError("x and activation go together: pass both, or None for both")
    if row_factors_grad:
        _checked("row_factors", options.get("row_factors"))
    grad = _checked("grad", grad).detach()
    if x is None:
        return _cast(grad, None, dbias, format, options, row_factors_grad)
    return _cast(_checked("x", x), grad, dbias, format, options, row_factors_grad)


def quantize_norm(
    x: Tensor,
    weight: Tensor,
    format: str,
    *,
    norm: str = "rms",
    eps: float = 1e-6,
    bias: Tensor | None = None,
    zero_centered: bool = False,
    residual: Tensor | None = None,
    residual_out: Tensor | None = None,
    **options: Any,
) -> NormResult:
    """`mxcast.quantize_norm` as a PyTorch operator, without `out`. No gradient flows through it."""
    _check_keywords("quantize_norm", options, (*_NORM_KEYWORDS, *_KEYWORDS))
    if residual_out is not None and residual is None:
        raise ValueError("residual is missing: residual_out needs it")
    x, weight = _checked("x", x).detach(), _checked("weight", weight).detach()
    bias = None if bias is None else _checked("bias", bias).detach()
    if residual is not None:
        residual = None if residual is residual_out else _checked("residual", residual).detach()
    keywords = _operator_keywords(options)
    arguments = (x, weight, bias, residual, norm, eps, zero_centered, format)
    if residual_out is None:
        *buffers, rstd, mean, residual_out = _norm_operators.quantize_norm(*arguments, **keywords)
    else:
        target = _checked("residual_out", residual_out).detach()
        *buffers, rstd, mean = _norm_operators.quantize_norm_into(target, *arguments, **keywords)
    q = _assemble(x, False, format, keywords, buffers, None)
    return NormResult(q, residual_out, rstd, mean if norm == "layer" else None)


def dequantize(q: Quantized, dtype: Any = None, *, columnwise: bool = False) -> Tensor:
    """`mxcast.dequantize` as a PyTorch operator."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q is a {type(q).__name__}: it must be an mxcast.Quantized")
    if q._groups.members is not None and (q._groups.rows is None or q.group_columns is not None):
        raise ValueError("q is grouped by an int or by group_columns: use mxcast.dequantize")
    if columnwise and not q.columnwise:
        raise ValueError("columnwise is True: q has no columnwise copy")
    copy = (q.data, q.scale, q.amax)
    if columnwise := columnwise or not q.rowwise:
        amax = q.amax if q.columnwise_amax is None else q.columnwise_amax
        copy = (q.columnwise_data, q.columnwise_scale, amax)
    dtype = q.dtype if dtype is None else dtype
    return _operators.dequantize(
        *map(as_bytes, copy),
        q._groups.rows,
        q.format,
        q.shape,
        _DTYPES.get(dtype, dtype),
        columnwise=columnwise,
        swizzle=q.swizzle,
        scale_type=q.scale_type,
        scale_bound=q.scale_bound,
        row_scaled=q.row_scaled,
        hadamard=q.hadamard if columnwise else None,
        transpose=q.transpose,
        group_align=q.group_align,
    )


def fake_quantize(x: Tensor, format: str, **options: Any) -> Tensor:
    """`x` quantized and dequantized again. Its gradient passes straight through.

    Blocks run along the last dimension, or with `columnwise=True` down the columns. With
    `hadamard` the values are rotated, quantized and rotated back. The other keywords are those of
    `quantize`, but for `rowwise`, `activation` and `row_factors`.
    """
    _check_keywords("fake_quantize", options, _KEYWORDS)
    return _operators.fake_quantize(_checked("x", x), format, **_operator_keywords(options))


def _checked(name: str, x: object) -> Tensor:
    """Refuses what PyTorch would refuse less clearly, or while tracing, not at all."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}: it must be a torch.Tensor")
    if x.dtype not in _DTYPE_NAMES:
        raise TypeError(f"{name} has dtype {x.dtype}: it must be float32, float16 or bfloat16")
    return x


def _check_keywords(function: str, options: dict[str, Any], known: Sequence[str]) -> None:
    for name in options:
        if name not in known:
            raise TypeError(f"there is no keyword {name!r}: {function} takes {', '.join(known)}")


def _operator_keywords(options: dict[str, Any]) -> dict[str, Any]:
    keywords = {}
    for name, value in options.items():
        if name not in OPERANDS:
            # `index` makes a constant of an int that the compiler took for a dynamic size.
            keywords[name] = operator.index(value) if type(value) is int else value
        elif isinstance(value, Tensor):
            keywords[name] = value.detach()
        elif name == "rng" and isinstance(value, Sequence):
            keywords["rng_value"] = [word - 2**64 if word >= 2**63 else word for word in value]
        elif name == "group_sizes" and isinstance(value, int):
            raise TypeError(f"group_sizes is {value}: here it must be a list or a tensor")
        elif OPERANDS[name]:
            keywords[f"{name}_value"] = value
        elif value is not None:
            raise TypeError(f"{name} is a {type(value).__name__}: it must be a torch.Tensor")
    return keywords


@torch.compiler.assume_constant_result
def _constants(format: str, **options: Any) -> tuple[Any, ...]:
    storage, dtypes, gated = traits(format, options)
    return tuple(storage), dtypes, gated


def _cast(
    x: Tensor,
    grad: Tensor | None,
    dbias: bool,
    format: str,
    options: dict[str, Any],
    row_factors_grad: bool = False,
) -> tuple[Any, ...]:
    """The quantized tensor, the column sums and, if it is asked for, the factors' gradient."""
    keywords = _operator_keywords(options)
    cast = _operators.quantize_with_factors_grad if row_factors_grad else _operators.quantize
    results = cast(x.detach(), grad, dbias, format, **keywords)
    sizes = keywords.get("group_sizes", results[7])
    q = _assemble(x, grad is not None, format, keywords, results[:6], sizes)
    return q, results[6], *results[8:]


def _assemble(
    x: Tensor,
    backward: bool,
    format: str,
    keywords: dict[str, Any],
    buffers: Sequence[Tensor],
    sizes: Tensor | None,
) -> Quantized:
    """The tensor whose buffers an operator returned for these keywords."""
    # The constants of an activation change no layout, and may be symbolic.
    fixed = {k: v for k, v in keywords.items() if k in _OPTIONS and type(v) is not float}
    if sizes is None:
        fixed.pop("group_align", None)  # As `make_layout` does, which PyTorch cannot trace.
    storage, dtypes, gated = _constants(format, **fixed)
    groups = NO_GROUPS if sizes is None else Groups(sizes.numel(), sizes, None)
    shape, dtype = value_shape(x, gated and not backward), _DTYPE_NAMES[x.dtype]
    layout = Layout(FRAMEWORK, Storage(*storage), shape, dtype, groups.grouping)
    typed = [None if t is None else b.view(t) for b, t in zip(buffers, dtypes, strict=True)]
    return assemble(layout, typed, groups)
