"""The MXFP8 dequantize kernel: each element times its block's scale, rounded once."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Uint32, cute

from . import _ptx as ptx
from ._floats import FLOAT_TYPES
from ._formats import MXFP8_FORMATS
from ._tensors import (
    columnwise_scale_address,
    rowwise_scale_address,
    scales_stand_in,
    shape,
    stand_in,
)
from ._tiles import ThreadTile, Tiling
from ._variant import DequantizeVariant


class Dequantize:
    """A variant's kernel, for `cute.compile`."""

    def __init__(self, variant: DequantizeVariant) -> None:
        self.variant = variant
        self.format, self.output_type = MXFP8_FORMATS[variant.format], FLOAT_TYPES[variant.dtype]
        # Most of the bytes are output, so a lane takes the columns that make one 16-byte store. Its
        # rows divide 32, and so lie within one columnwise block.
        cols = 16 // self.output_type.size
        rows = (32 if variant.columnwise else 16) // cols
        self.tiling = Tiling(
            lanes_down=1, lanes_across=1, rows=rows, cols=cols, tiles=1, threads=256
        )

    def __repr__(self) -> str:
        """CuTeDSL puts this in the kernel's name, which profilers show."""
        return str(self.variant).replace("-", "_")

    def stand_ins(self) -> list[Any]:
        extents = cute.sym_int64(), cute.sym_int64(divisibility=16)
        return [
            stand_in(self.format.element, extents, 16),
            scales_stand_in(self.format.scale_type),
            stand_in(self.output_type.dtype, extents, 16),
            cute.runtime.make_fake_stream(),
        ]

    @cute.jit
    def __call__(
        self, data: cute.Tensor, scale: cute.Tensor, out: cute.Tensor, stream: CUstream
    ) -> None:
        blocks = self.tiling.thread_blocks(*shape(out))
        self.kernel(data, scale, out).launch(
            grid=(Int32(blocks), 1, 1), block=(self.tiling.threads, 1, 1), stream=stream
        )

    @cute.kernel
    def kernel(self, data: cute.Tensor, scale: cute.Tensor, out: cute.Tensor) -> None:
        self.decode(self.tiling.locate(*shape(out)), data, scale, out)

    def decode(
        self, thread_tile: ThreadTile, data: cute.Tensor, scale: cute.Tensor, out: cute.Tensor
    ) -> None:
        """One thread's work. All its loads are under way before its first store."""
        indices, words = range(self.tiling.rows), self.tiling.cols // 4
        rows = [
            ptx.load(thread_tile.address(data, i), words, thread_tile.is_inside(i)) for i in indices
        ]
        load_scales = self.column_scales if self.variant.columnwise else self.row_scales
        for index, row, scales in zip(indices, rows, load_scales(thread_tile, scale), strict=True):
            # A product is exact in float32 unless it overflows, so only `narrow` rounds.
            pairs = zip(self.format.decode(row), scales, strict=True)
            values = self.output_type.narrow([ptx.f32("mul.rn", *pair) for pair in pairs])
            ptx.store(thread_tile.address(out, index), values, thread_tile.is_inside(index))

    def row_scales(self, thread_tile: ThreadTile, tensor: cute.Tensor) -> list[list[Float32]]:
        """The scale of each of the thread's elements, row by row."""
        block, codes = thread_tile.col // self.format.block, []
        for index in range(self.tiling.rows):
            at = rowwise_scale_address(
                tensor, thread_tile.row(Uint32(index)), block, self.variant.swizzle
            )
            codes.append(ptx.load_byte(at, thread_tile.is_inside(index)))
        return [[self.format.decode_scale(code)] * self.tiling.cols for code in codes]

    def column_scales(self, thread_tile: ThreadTile, tensor: cute.Tensor) -> list[list[Float32]]:
        """The same where blocks run down columns."""
        block, codes = thread_tile.top // self.format.block, []
        for index in range(self.tiling.cols):
            at = columnwise_scale_address(
                tensor, thread_tile.col + index, block, self.variant.swizzle
            )
            codes.append(ptx.load_byte(at, thread_tile.has_columns))
        return [[self.format.decode_scale(code) for code in codes]] * self.tiling.rows
