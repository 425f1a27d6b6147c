"""A kernel's tensors: their stand-ins at compile time, and where their elements are."""

from typing import Any

from cutlass import Uint64, cute


def stand_in(dtype: Any, extents: tuple[Any, ...], alignment: int) -> cute.Tensor:
    """A contiguous tensor to compile for. The compiled function checks each call against it."""
    return cute.runtime.make_fake_tensor(dtype, extents, (*extents[1:], 1), assumed_align=alignment)


def scales_stand_in(dtype: Any) -> cute.Tensor:
    """The same for a matrix of scales, whose padded shape is its own."""
    return stand_in(dtype, (cute.sym_int64(), cute.sym_int64()), 1)


def shape(matrix: cute.Tensor) -> tuple[Uint64, Uint64]:
    # `matrix.shape` would cut the extents to 32 bits, and without the bitcast they would keep the
    # signed arithmetic of layouts.
    rows, cols = (cute.size(matrix, mode=[mode]).bitcast(Uint64) for mode in (0, 1))
    return rows, cols


def address(tensor: cute.Tensor, element: Uint64 | int = 0) -> Uint64:
    bits = tensor.element_type.width
    offset = element * (bits // 8) if bits >= 8 else element // (8 // bits)
    return Uint64(tensor.iterator.toint()) + offset


def rowwise_scale_address(scales: cute.Tensor, row: Uint64, block: Uint64, swizzle: bool) -> Uint64:
    _, blocks = shape(scales)
    return address(scales, _swizzled(row, block, blocks) if swizzle else row * blocks + block)


def columnwise_scale_address(
    scales: cute.Tensor, col: Uint64, block: Uint64, swizzle: bool
) -> Uint64:
    blocks, cols = shape(scales)
    return address(scales, _swizzled(col, block, blocks) if swizzle else block * cols + col)


def _swizzled(line: Uint64, block: Uint64, blocks: Uint64) -> Uint64:
    """The offset of a scale in the layout that GEMMs read: tiles of 128 lines by 4 blocks."""
    tile = line // 128 * (blocks // 4) + block // 4
    return tile * 512 + line % 32 * 16 + line % 128 // 32 * 4 + block % 4
