"""The casts, written so that `torch.compile` can trace them: each is one operator."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._frameworks._torch import FRAMEWORK
from .._groups import NO_GROUPS, Groups
from .._options import Options, Storage
from .._plan import Layout
from .._quantized import Quantized, assemble
from . import _operators
from ._operators import OPERANDS, as_bytes
from ._shapes import traits, value_shape

_DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_KEYWORDS = (*OPERANDS, *Options.__annotations__)


def quantize(x: Tensor, format: str, **options: Any) -> Quantized:
    """`mxcast.quantize` as a PyTorch operator.

    It takes the same keywords, but for `out`, `noop`, `group_columns` and `process_group`.
    `group_sizes` is a list or a tensor. No gradient flows through it; see `fake_quantize`.
    """
    _check_keywords("quantize", options, _KEYWORDS)
    return _cast(_checked("x", x), None, False, format, options)[0]


def quantize_backward(
    grad: Tensor, x: Tensor | None, format: str, *, dbias: bool = True, **options: Any
) -> tuple[Quantized, Tensor]:
    """`mxcast.quantize_backward` as a PyTorch operator, with the keywords of `quantize`."""
    _check_keywords("quantize_backward", options, ("dbias", *_KEYWORDS))
    if (x is None) != (options.get("activation") is None):
        raise ValueError("x and activation go together: pass both, or None for both")
    if x is None:
        return _cast(_checked("grad", grad), None, dbias, format, options)
    return _cast(_checked("x", x), _checked("grad", grad).detach(), dbias, format, options)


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
    )


def fake_quantize(x: Tensor, format: str, **options: Any) -> Tensor:
    """`x` quantized and dequantized again. Its gradient passes straight through.

    Blocks run along the last dimension, or with `columnwise=True` down the columns. With
    `hadamard` the values are rotated, quantized and rotated back. The other keywords are those of
    `quantize`, but for `rowwise` and `activation`.
    """
    _check_keywords("fake_quantize", options, _KEYWORDS)
    return _operators.fake_quantize(_checked("x", x), format, **_operator_keywords(options))


def _checked(name: str, x: Tensor) -> Tensor:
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
        else:
            keywords[f"{name}_value"] = value
    return keywords


@torch.compiler.assume_constant_result
def _constants(format: str, **options: Any) -> tuple[Any, ...]:
    storage, dtypes, gated = traits(format, options)
    return tuple(storage), dtypes, gated


def _cast(
    x: Tensor, grad: Tensor | None, dbias: bool, format: str, options: dict[str, Any]
) -> tuple[Quantized, Tensor]:
    keywords = _operator_keywords(options)
    # The constants of an activation change no layout, and may be symbolic.
    fixed = {
        k: keywords[k] for k in options if k not in OPERANDS and type(keywords[k]) is not float
    }
    storage, dtypes, gated = _constants(format, **fixed)
    *buffers, sums, sizes = _operators.quantize(x.detach(), grad, dbias, format, **keywords)

    sizes = keywords.get("group_sizes", sizes)
    groups = NO_GROUPS if sizes is None else Groups(sizes.numel(), sizes, None)
    shape = value_shape(x, gated and grad is None)
    layout = Layout(FRAMEWORK, Storage(*storage), shape, _DTYPE_NAMES[x.dtype], groups.grouping)
    typed = [b if b is None else b.view(t) for b, t in zip(buffers, dtypes, strict=True)]
    return assemble(layout, typed, groups), sums
