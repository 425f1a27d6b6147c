"""The `torch.ops.mxcast` operators. `_casts` gives them the signatures of the eager functions.

Elements and scales cross an operator as uint8: PyTorch can do too little with its narrow types.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import mxcast

from .._groups import matrix
from .._options import Options
from ._shapes import buffer_shapes, traits, value_shape

OPERANDS = {
    "amax": "float",
    "columnwise_amax": "float",
    "rng": "int[]",
    "group_sizes": "int[]",
    "global_scale": "float",
    "row_factors": None,
    "importance": None,
}
"""Each of these comes as a tensor or, if it has a type here, as the keyword `<name>_value`."""

_SCHEMA_TYPES = {
    bool: "bool?",
    int | None: "int?",
    float | None: "float?",
    str | None: "str?",
    bool | int | None: "Scalar?",
}
CAST = ", ".join(
    [
        "str format",
        *(f"Tensor? {name}=None" for name in OPERANDS),
        "*",
        *(f"{kind}? {name}_value=None" for name, kind in OPERANDS.items() if kind),
        *(f"{_SCHEMA_TYPES[kind]} {name}=None" for name, kind in Options.__annotations__.items()),
    ]
)


def split(tensors: Sequence[Tensor | None], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """The operands and the options that were given, as keywords of `mxcast.quantize`."""
    options = {name: value for name, value in keywords.items() if value is not None}
    operands = {name: options.pop(f"{name}_value", None) for name in OPERANDS}
    for name, tensor in zip(OPERANDS, tensors, strict=False):
        if tensor is not None:
            operands[name] = tensor.contiguous()
    return operands, options


def as_bytes(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None or buffer.itemsize > 1 else buffer.view(torch.uint8)


def returns(count: int, kind: str = "Tensor?") -> str:
    return f"({', '.join([kind] * count)})"


def _listed_sizes(q: mxcast.Quantized, operands: dict[str, Any]) -> Tensor | None:
    """The tensor that a list of sizes became."""
    sizes: Tensor | None = None if isinstance(operands["group_sizes"], Tensor) else q.group_sizes
    return sizes


@torch.library.custom_op(
    "mxcast::quantize",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? grad, bool dbias, {CAST}) -> {returns(8)}",
)
def quantize(
    x: Tensor, grad: Tensor | None, dbias: bool, format: str, *tensors: Tensor, **keywords: Any
) -> tuple[Tensor | None, ...]:
    """The six buffers, the column sums, and the sizes of a group that came as a list."""
    operands, options = split(tensors, keywords)
    if grad is None and not dbias:
        q, sums = mxcast.quantize(x, format, **operands, **options), None
    else:
        first, second = (x, None) if grad is None else (grad, x)
        q, sums = mxcast.quantize_backward(
            first, second, format, dbias=dbias, **operands, **options
        )
    return *map(as_bytes, q._buffers), sums, _listed_sizes(q, operands)


@quantize.register_fake
def fake_cast(
    x: Tensor, grad: Tensor | None, dbias: bool, format: str, *tensors: Tensor, **keywords: Any
) -> tuple[Tensor | None, ...]:
    operands, options = split(tensors, keywords)
    storage, dtypes, gated = traits(format, options)
    shape, sizes = value_shape(x, gated and grad is None), operands["group_sizes"]
    listed = isinstance(sizes, Sequence)
    members = None if sizes is None else len(sizes) if listed else sizes.numel()
    shapes = buffer_shapes(storage, shape, members, sizes if listed else None)
    buffers = [
        dtype and x.new_empty(size, dtype=torch.uint8 if dtype.itemsize == 1 else dtype)
        for size, dtype in zip(shapes, dtypes, strict=True)
    ]
    _, cols = matrix(shape)
    sums = x.new_empty([cols] if members is None else [members, cols]) if dbias else None
    return *buffers, sums, x.new_empty(members, dtype=torch.int64) if listed else None


@torch.library.custom_op(
    "mxcast::quantize_with_factors_grad",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? grad, bool dbias, {CAST}) -> {returns(9)}",
)
def quantize_with_factors_grad(
    x: Tensor, grad: Tensor | None, dbias: bool, format: str, *tensors: Tensor, **keywords: Any
) -> tuple[Tensor | None, ...]:
    """The results of `quantize`, and then the gradient of `row_factors`."""
    operands, options = split(tensors, keywords)
    first, second = (x, None) if grad is None else (grad, x)
    q, sums, factors = mxcast.quantize_backward(
        first, second, format, dbias=dbias, row_factors_grad=True, **operands, **options
    )
    return *map(as_bytes, q._buffers), sums, _listed_sizes(q, operands), factors


@quantize_with_factors_grad.register_fake
def _(*arguments: Any, **keywords: Any) -> tuple[Tensor | None, ...]:
    factors = split(arguments[4:], keywords)[0]["row_factors"]
    return *fake_cast(*arguments, **keywords), factors.new_empty(factors.shape)


@torch.library.custom_op(
    "mxcast::dequantize",
    mutates_args=(),
    # PyTorch 2.6 cannot infer this from the annotations.
    schema="(Tensor data, Tensor scale, Tensor? amax, Tensor? group_sizes, str format, "
    "SymInt[] shape, ScalarType dtype, *, bool columnwise=False, bool swizzle=False, "
    "str? scale_type=None, SymInt? scale_bound=None, bool row_scaled=False, "
    "SymInt? hadamard=None, bool transpose=False, SymInt? group_align=None) -> Tensor",
)
def dequantize(
    data: Tensor,
    scale: Tensor,
    amax: Tensor | None,
    group_sizes: Tensor | None,
    format: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    columnwise: bool = False,
    swizzle: bool = False,
    scale_type: str | None = None,
    scale_bound: int | None = None,
    row_scaled: bool = False,
    hadamard: int | None = None,
    transpose: bool = False,
    group_align: int | None = None,
) -> Tensor:
    """The values of one copy, rowwise or columnwise."""
    prefix = "columnwise_" if columnwise else ""
    parts = {"data": data, "scale": scale, "amax": amax}
    copy: dict[str, Any] = {prefix + k: t.contiguous() for k, t in parts.items() if t is not None}
    q = mxcast.Quantized(
        format,
        shape,
        dtype,
        swizzle=swizzle,
        scale_type=scale_type,
        scale_bound=scale_bound,
        row_scaled=row_scaled,
        hadamard=hadamard,
        transpose=transpose,
        group_sizes=group_sizes,
        group_align=group_align,
        **copy,
    )
    return _values(q)


@dequantize.register_fake
def _(data: Tensor, *arguments: Any, **_: Any) -> Tensor:
    *_others, shape, dtype = arguments
    return data.new_empty(shape, dtype=dtype)


def _values(q: mxcast.Quantized) -> Tensor:
    """Dequantizes. Rows that belong to no member of a group become zeros."""
    if q.group_sizes is None:
        return mxcast.dequantize(q)
    out = q._like().new_zeros(q.shape, dtype=getattr(torch, q.dtype))
    return mxcast.dequantize(q, out=out)


@torch.library.custom_op(
    "mxcast::fake_quantize", mutates_args=(), schema=f"(Tensor x, {CAST}) -> Tensor"
)
def fake_quantize(x: Tensor, format: str, *tensors: Tensor, **keywords: Any) -> Tensor:
    """`x` after a round trip through one copy."""
    operands, options = split(tensors, keywords)
    for name in ("rowwise", "activation"):
        if name in options:
            raise TypeError(f"{name} is {options[name]!r}: fake_quantize has no such option")
    if operands["row_factors"] is not None:
        raise TypeError(
            "row_factors is given: fake_quantize has no gradient for it; multiply first"
        )
    q = mxcast.quantize(x, format, rowwise=not options.get("columnwise"), **operands, **options)
    return _values(q)


@fake_quantize.register_fake
def _(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


def _straight_through(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grad, *[None] * (len(context.needs_input_grad) - 1)


fake_quantize.register_autograd(_straight_through)
