"""The cast kernel, its launch, and the arguments that it is compiled for."""

from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, Uint64, cute

from . import _ptx as ptx
from ._floats import FLOAT_TYPES
from ._formats import FORMATS
from ._stages import Tensors, TileCast, store_sums
from ._tensors import scales_stand_in, stand_in
from ._tiles import Tiling
from ._variant import CastVariant


class Cast:
    """A variant's kernel, for `cute.compile`."""

    def __init__(self, variant: CastVariant) -> None:
        self.variant = variant
        if variant.dbias:
            self.tiling = Tiling.across_rows(64 if variant.backward else 128)
        elif variant.columnwise:
            self.tiling = Tiling.across_rows(32)
        else:
            # A lane reads at most 64 bytes.
            cols = 8 if variant.gated and variant.dtype == "float32" else 16
            self.tiling = Tiling.along_rows(FORMATS[variant.format].block, cols)
        # Left to itself, ptxas saves registers by loading the gates only after the curve, which
        # makes a thread wait for memory twice. Any stated occupancy stops that; 0 states none.
        self.min_blocks = int(variant.gated and not variant.columnwise)

    def __repr__(self) -> str:
        """CuTeDSL puts this in the kernel's name, which profilers show."""
        return str(self.variant).replace("-", "_")

    def stand_ins(self) -> list[Any]:
        """The arguments to compile for, with None for those that are passed but not used."""
        variant, format = self.variant, FORMATS[self.variant.format]
        dtype = FLOAT_TYPES[variant.dtype].dtype
        rows, cols = cute.sym_int64(), cute.sym_int64(divisibility=16)
        source_cols = cute.sym_int64(divisibility=32) if variant.gated else cols

        def matrix(dtype: Any) -> cute.Tensor:
            return stand_in(dtype, (rows, cols), 16)

        known = {
            "x": stand_in(dtype, (rows, source_cols), 16),
            "data": matrix(format.element) if variant.rowwise else None,
            "scale": scales_stand_in(format.scale_type) if variant.rowwise else None,
            "columnwise_data": matrix(format.element) if variant.columnwise else None,
            "columnwise_scale": scales_stand_in(format.scale_type) if variant.columnwise else None,
            "amax": stand_in(Float32, (1,), 4) if variant.amax else None,
            "noop": cute.runtime.nullptr(Float32, cute.AddressSpace.gmem),
            "activation_input": matrix(dtype) if variant.backward else None,
            "workspace": stand_in(Float32, (cute.sym_int64(), cols), 4) if variant.dbias else None,
            "stream": cute.runtime.make_fake_stream(),
        }
        return [known[name] for name in variant.arguments]

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        given = dict(zip(self.variant.arguments, arguments, strict=True))
        tensors = Tensors(*map(given.get, Tensors._fields))
        blocks = self.tiling.thread_blocks(*tensors.extents())
        self.kernel(tensors, given.get("noop")).launch(
            grid=(Int32(blocks), 1, 1),
            block=(self.tiling.threads, 1, 1),
            stream=given["stream"],
            min_blocks_per_mp=self.min_blocks,
        )

    @cute.kernel
    def kernel(self, tensors: Tensors, noop: cute.Pointer | None) -> None:
        variant, tiling = self.variant, self.tiling
        if cutlass.const_expr(variant.dbias):
            sums = [Float32(0.0)] * tiling.cols
            for tile in cutlass.range(tiling.tiles, unroll=1):
                sums = _cast_tile(variant, tiling, tensors, Uint32(tile), sums)
            store_sums(tiling.locate(*tensors.extents()), tensors.workspace, sums)
        elif cutlass.const_expr(variant.fused) or _is_wanted(noop):
            _cast_tile(variant, tiling, tensors, 0, [])


def _cast_tile(
    variant: CastVariant, tiling: Tiling, tensors: Tensors, tile: Uint32 | int, sums: list[Float32]
) -> list[Float32]:
    return TileCast(variant, tensors, tiling.locate(*tensors.extents(), tile)).run(sums)


def _is_wanted(noop: cute.Pointer) -> Boolean:
    address = Uint64(noop.toint())
    (flag,) = ptx.load(address, 1, address != 0)
    return flag != Float32(1.0).bitcast(Uint32)
