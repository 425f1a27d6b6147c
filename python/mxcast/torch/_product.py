"""`mxcast.linear` as a PyTorch operator, with gradients for the input and the bias."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import mxcast

from .._groups import matrix
from .._quantized import Quantized, layout_of
from ._casts import _checked
from ._operators import as_bytes
from ._shapes import TILE_LINES, buffer_shapes

#: The backward pass dequantizes about this many weights at a time.
CHUNK_ELEMENTS = 1 << 24

#: A weight crosses an operator as these arguments, which `_weight` puts together again.
_WEIGHT = (
    "Tensor data, Tensor scale, Tensor? amax, str format, SymInt[] shape, SymInt? expert_rows, "
    "bool swizzle, str? scale_type, SymInt? scale_bound, bool row_scaled"
)


def linear(
    x: Tensor,
    w: Quantized,
    bias: Tensor | None = None,
    group_sizes: Tensor | Sequence[int] | None = None,
) -> Tensor:
    """`mxcast.linear` as a PyTorch operator. Gradients flow to `x` and `bias`.

    It follows autocast, as `torch.nn.functional.linear` does. `x` is a tensor of floats.
    """
    layout_of(w, "w")
    if not w.rowwise:
        raise ValueError("w is only columnwise: the product needs a rowwise copy")
    if w._groups.rows is not None or w._groups.columns is not None:
        raise ValueError("w is a group whose sizes vary: cast experts with group_sizes=N")
    buffers = as_bytes(w.data), as_bytes(w.scale), w.amax
    options = w.swizzle, w.scale_type, w.scale_bound, w.row_scaled
    if group_sizes is not None and not isinstance(group_sizes, Tensor):
        group_sizes = torch.tensor(group_sizes, device=w.data.device)
    return multiply(x, bias, group_sizes, *buffers, w.format, w.shape, w.group_sizes, *options)


def multiply(x: Tensor, bias: Tensor | None, group_sizes: Tensor | None, *weight: Any) -> Tensor:
    """`linear` for a weight that is already in parts."""
    device = _checked("x", x).device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    # The operator costs the host several times what the call does, and decoding waits for the host.
    return (_operator if _is_recorded(x, bias) else _compute)(x, bias, group_sizes, *weight)


def _is_recorded(x: Tensor, bias: Tensor | None) -> bool:
    """Whether autograd or a tracer must see the product."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return True
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing())


def _weight(
    data: Tensor,
    scale: Tensor,
    amax: Tensor | None,
    format: str,
    shape: Sequence[int],
    expert_rows: int | None,
    swizzle: bool,
    scale_type: str | None,
    scale_bound: int | None,
    row_scaled: bool,
) -> Quantized:
    return Quantized(
        format,
        shape,
        data=data.contiguous(),
        scale=scale.contiguous(),
        amax=None if amax is None else amax.contiguous(),
        group_sizes=expert_rows,
        swizzle=swizzle,
        scale_type=scale_type,
        scale_bound=scale_bound,
        row_scaled=row_scaled,
    )


def _compute(x: Tensor, bias: Tensor | None, group_sizes: Tensor | None, *weight: Any) -> Tensor:
    bias, group_sizes = (t if t is None else t.contiguous() for t in (bias, group_sizes))
    return mxcast.linear(x, _weight(*weight), bias, group_sizes)


_operator = torch.library.custom_op(
    "mxcast::linear",
    _compute,
    mutates_args=(),
    schema=f"(Tensor x, Tensor? bias, Tensor? group_sizes, {_WEIGHT}) -> Tensor",
)


@_operator.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    shape, expert_rows = arguments[6:8]
    return x.new_empty(*x.shape[:-1], shape[0] if expert_rows is None else expert_rows)


@torch.library.custom_op(
    "mxcast::linear_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor? group_sizes, {_WEIGHT}) -> Tensor",
    # A CUDA graph cannot hold the host's reading of the experts' counts.
    **{"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {},
)
def _input_gradient(grad: Tensor, group_sizes: Tensor | None, *weight: Any) -> Tensor:
    """`grad @ w`. The blocks of `w` run the wrong way for this product, so it is dequantized."""
    w, rows = _weight(*weight), grad.reshape(matrix(grad.shape))
    dtype = torch.float32 if grad.is_cpu else grad.dtype
    total = grad.new_zeros(len(rows), w.shape[-1], dtype=torch.float32)
    counts, first = [len(rows)] if group_sizes is None else group_sizes.flatten().tolist(), 0
    with torch.autocast(grad.device.type, enabled=False):
        for expert, count in enumerate(counts):
            tokens, first = slice(first, first + count), first + count
            for outputs, chunk in _chunks(w, expert) if count else ():
                total[tokens] += rows[tokens, outputs].to(dtype) @ mxcast.dequantize(chunk, dtype)
    return total.to(grad.dtype).view(*grad.shape[:-1], w.shape[-1])


@_input_gradient.register_fake
def _(grad: Tensor, *arguments: Any) -> Tensor:
    shape = arguments[5]
    return grad.new_empty(*grad.shape[:-1], shape[-1])


def _chunks(w: Quantized, expert: int) -> Iterator[tuple[slice, Quantized]]:
    """Runs of one expert's rows, as views. They begin at tiles, so swizzled scales divide too."""
    experts, (rows, k) = w._groups.members or 1, matrix(w.shape)
    if not (n := rows // experts) * k:
        return
    data_shape, scale_shape, *_ = buffer_shapes(w._layout.storage, (n, k), None)
    data, scale = _member(w.data, expert, data_shape), w.scale
    if w.swizzle or w.group_sizes is not None or scale.ndim != 2:
        scale = _member(scale, expert, scale_shape)
    step = max(CHUNK_ELEMENTS // (TILE_LINES * k), 1) * TILE_LINES
    for start in range(0, n, step):
        run, amax = slice(start, start + step), None
        if w.amax is not None:
            amax = w.amax.flatten()
            amax = amax[expert * n :][:n][run] if w.row_scaled else amax[expert : expert + 1]
        options = w.swizzle, w.scale_type, w.scale_bound, w.row_scaled
        shape = (min(step, n - start), k)
        yield run, _weight(data[run], scale[run], amax, w.format, shape, None, *options)


def _member(buffer: Tensor, index: int, shape: Sequence[int]) -> Tensor:
    """One of the matrices that lie back to back in `buffer`."""
    size = shape[0] * shape[1]
    return buffer.flatten()[index * size : (index + 1) * size].view(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, bias, *tensors = inputs[:6]
    ctx.save_for_backward(*tensors)
    ctx.options, ctx.bias_shape = inputs[6:], None if bias is None else bias.shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    group_sizes, *buffers = ctx.saved_tensors
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = _input_gradient(grad, group_sizes, *buffers, *ctx.options)
    if ctx.needs_input_grad[1]:
        bias_grad = _sum_by_expert(grad.reshape(matrix(grad.shape)), group_sizes)
        bias_grad = bias_grad.view(ctx.bias_shape)
    return x_grad, bias_grad, *[None] * (len(ctx.needs_input_grad) - 2)


def _sum_by_expert(rows: Tensor, group_sizes: Tensor | None) -> Tensor:
    if group_sizes is None:
        return rows.sum(0)
    counts, index = group_sizes.reshape(-1, 1), torch.arange(rows.shape[0], device=rows.device)
    ends = counts.cumsum(0)
    return ((ends - counts <= index) & (index < ends)).to(rows.dtype) @ rows


_operator.register_autograd(_backward, setup_context=_save)
