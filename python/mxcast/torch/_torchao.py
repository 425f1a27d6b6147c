"""torchao's tensors over mxcast's buffers."""

import math

import torch

from .._frameworks._torch import FRAMEWORK
from .._groups import matrix
from .._quantized import Quantized
from ._shapes import TILE_LINES, block_size, is_fp4

_MX_ELEMENTS = {
    "mxfp8": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp4": "float4_e2m1fn_x2",
}


def to_torchao(q: Quantized, *, columnwise: bool = False) -> torch.Tensor:
    """torchao's `MXTensor` or `NVFP4Tensor` for the rowwise copy of `q`, sharing its memory.

    With `columnwise` it holds the transpose of `q`, `[columns, rows]`, from the columnwise copy.
    MXFP8 must have been cast with `transpose=True`.

    Raises:
        ValueError: torchao has no way to express `q`.
    """
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization.quantize_.common import KernelPreference

    if not isinstance(q, Quantized) or q._layout.framework is not FRAMEWORK:
        raise TypeError(f"q is {q!r}: it must be an mxcast.Quantized of PyTorch's tensors")
    q = _transposed(q) if columnwise else q
    _check(q)
    dtype, block, data = getattr(torch, q.dtype), block_size(q.format), q.data.view(torch.uint8)
    data = data.view(*q.shape[:-1], -1)
    if q.swizzle:
        # torchao sees a tile of 128 x 4 scales as 32 x 16.
        tiles = math.ceil(q.shape[-2] / TILE_LINES)
        scale = q.scale.view(*q.shape[:-2], 32 * tiles, -1)
    else:
        rows, cols = matrix(q.shape)
        scale = q.scale[:rows, : cols // block].unflatten(0, q.shape[:-1])

    if q.scale_bound is not None:
        tensor_scale = None if q.amax is None else q.amax.reshape(()) / (6 * q.scale_bound)
        scale = scale.view(torch.float8_e4m3fn)
        return NVFP4Tensor(data, scale, block, dtype, tensor_scale, is_swizzled_scales=q.swizzle)
    element = getattr(torch, _MX_ELEMENTS[q.format])
    data = data if is_fp4(q.format) else data.view(element)
    scale = scale.view(torch.float8_e8m0fnu)
    return MXTensor(data, scale, element, block, dtype, KernelPreference.AUTO, None, q.swizzle)


def _transposed(q: Quantized) -> Quantized:
    """The columnwise copy of `q`, as the rowwise copy of its transpose."""
    if not q.columnwise:
        raise ValueError("columnwise is True: q has no columnwise copy")
    _refuse(
        q,
        {
            "columnwise MXFP8 without transpose=True": not (q.transpose or is_fp4(q.format)),
            "rotated copies": q.hadamard is not None,
            "groups": q._groups.members is not None,
        },
    )
    return Quantized(
        q.format,
        matrix(q.shape)[::-1],
        q.dtype,
        data=q.columnwise_data,
        scale=q.columnwise_scale,
        amax=q.amax if q.columnwise_amax is None else q.columnwise_amax,
        swizzle=q.swizzle,
        scale_type=q.scale_type,
        scale_bound=q.scale_bound,
        row_scaled=q.row_scaled,
    )


def _check(q: Quantized) -> None:
    block = block_size(q.format)
    batched = len(q.shape) > 2 and q.shape[-2] % TILE_LINES != 0
    lacks = {
        "columnwise copies, unless columnwise=True asks for their transpose": not q.rowwise,
        "groups": q._groups.members is not None,
        "row_scaled tensors": q.row_scaled,
        "ue5m3 scales": q.scale_type == "ue5m3",
        "empty tensors or fewer than two dimensions": len(q.shape) < 2 or 0 in q.shape,
        f"rows that are not whole blocks of {block}": matrix(q.shape)[1] % block != 0,
        f"swizzled batches whose rows are no multiple of {TILE_LINES}": q.swizzle and batched,
    }
    _refuse(q, lacks)


def _refuse(q: Quantized, lacks: dict[str, bool]) -> None:
    for what, found in lacks.items():
        if found:
            raise ValueError(f"q is {q!r}: torchao cannot hold {what}")
