"""The stages of a cast.

This is plain Python that runs while the kernel is traced: its loops unroll, its lists are
registers, and its `if`s choose what is compiled.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Uint32, Uint64, cute

from . import _ptx as ptx
from ._activations import CURVES
from ._floats import FLOAT_TYPES
from ._formats import FORMATS, Scale
from ._tensors import address, columnwise_scale_address, rowwise_scale_address, shape
from ._tiles import ThreadTile
from ._variant import GATED_CURVES, CastVariant

Row = list[Uint32]  # A thread's elements of one row, packed as in the input.


class Tensors(NamedTuple):
    """The kernel's tensors. Those that a variant does not use are None."""

    x: cute.Tensor  # The input, or the gradient in a backward pass.
    data: cute.Tensor
    scale: cute.Tensor
    columnwise_data: cute.Tensor
    columnwise_scale: cute.Tensor
    amax: cute.Tensor
    activation_input: cute.Tensor
    workspace: cute.Tensor

    def extents(self) -> tuple[Uint64, Uint64]:
        """The rows and columns of the values that are cast."""
        return shape(self.columnwise_data if self.data is None else self.data)


@dataclasses.dataclass
class TileCast:
    """One thread's work on one tile."""

    variant: CastVariant
    tensors: Tensors
    thread_tile: ThreadTile

    def __post_init__(self) -> None:
        self.input_type = FLOAT_TYPES[self.variant.dtype]
        self.format = FORMATS[self.variant.format]

    def run(self, sums: list[Float32]) -> list[Float32]:
        """Casts the tile, and returns `sums` plus the thread's columns if dbias is wanted."""
        variant, tensors = self.variant, self.tensors
        if variant.gated:
            rows = self.gate(*(self.load(tensors.x, half, parts=2) for half in (0, 1)))
        elif variant.fused:
            rows, sums = self.fuse(self.load(tensors.x), sums)
        else:
            rows = self.load(tensors.x)

        rule = self.format.scale_rule(self.given_amax())
        row_scales = column_scales = None
        # Columns first: they need every row, so all the loads are under way before any wait.
        if variant.columnwise:
            amaxes = self.column_amaxes(rows)
            column_scales = [rule(amax) for amax in amaxes]
            self.store_column_scales(column_scales)
        if variant.rowwise:
            amaxes = [self.row_amax(row) for row in rows]
            row_scales = [rule(amax) for amax in amaxes]
            self.store_row_scales(row_scales)

        for index, row in enumerate(rows):
            values = self.input_type.widen(row)
            if row_scales:
                self.store_data(tensors.data, index, values, [row_scales[index]] * len(values))
            if column_scales:
                self.store_data(tensors.columnwise_data, index, values, column_scales)
        if variant.tracks_amax:
            self.raise_amax(amaxes)
        return sums

    def load(self, matrix: cute.Tensor, part: int = 0, parts: int = 1) -> list[Row]:
        """Reads the thread's rows, 16 bytes at a time, with zeros outside the matrix."""
        thread_tile, rows = self.thread_tile, []
        offsets = range(0, thread_tile.tiling.cols * self.input_type.size, 16)
        for index in range(thread_tile.tiling.rows):
            start, inside = (
                thread_tile.address(matrix, index, part, parts),
                thread_tile.is_inside(index),
            )
            rows.append([word for at in offsets for word in ptx.load(start + at, 4, inside)])
        return rows

    def gate(self, inputs: list[Row], gates: list[Row]) -> list[Row]:
        """Multiplies the curve of each input by its gate, and rounds to the input's type."""
        curve, widen = CURVES[GATED_CURVES[str(self.variant.activation)]], self.input_type.widen
        results = []
        for input_row, gate_row in zip(inputs, gates, strict=True):
            pairs = zip(widen(input_row), widen(gate_row), strict=True)
            products = [ptx.f32("mul.rn", curve(x)[0], gate) for x, gate in pairs]
            results.append(self.input_type.narrow(products))
        return results

    def fuse(self, rows: list[Row], sums: list[Float32]) -> tuple[list[Row], list[Float32]]:
        """Applies the activation, adds to the sums, and only then rounds to the input's type."""
        variant, widen = self.variant, self.input_type.widen
        inputs = self.load(self.tensors.activation_input) if variant.backward else rows
        results = []
        for row, input_row in zip(rows, inputs, strict=True):
            values = widen(row)
            if variant.activation:
                outputs, slopes = zip(
                    *map(CURVES[variant.activation], widen(input_row)), strict=True
                )
                values = list(map(operator.mul, values, slopes) if variant.backward else outputs)
                row = self.input_type.narrow(values)
            if variant.dbias:
                sums = list(map(operator.add, sums, values))
            results.append(row)
        return results, sums

    def given_amax(self) -> Float32 | None:
        if not self.variant.amax or self.variant.tracks_amax:
            return None
        return ptx.load(address(self.tensors.amax), 1, True)[0].bitcast(Float32)

    def row_amax(self, row: Row) -> Float32:
        larger = self.input_type.larger
        word = self.thread_tile.block_peers(self.format.block).reduce(
            functools.reduce(larger, row), larger
        )
        return _largest(self.input_type.magnitudes(word))

    def column_amaxes(self, rows: list[Row]) -> list[Float32]:
        larger, peers = self.input_type.larger, self.thread_tile.column_peers
        columns = zip(*rows, strict=True)
        words = [peers.reduce(functools.reduce(larger, column), larger) for column in columns]
        return [amax for word in words for amax in self.input_type.magnitudes(word)]

    def store_data(
        self, matrix: cute.Tensor, index: int, values: list[Float32], scales: list[Scale]
    ) -> None:
        thread_tile = self.thread_tile
        products = [ptx.f32("mul.rn", x, s.multiplier) for x, s in zip(values, scales, strict=True)]
        words = self.format.encode(products, self.variant.arch)
        ptx.store(thread_tile.address(matrix, index), words, thread_tile.is_inside(index))

    def store_row_scales(self, scales: list[Scale]) -> None:
        thread_tile, tensor = self.thread_tile, self.tensors.scale
        peers = thread_tile.block_peers(self.format.block)
        block = thread_tile.col // self.format.block
        # A ragged block can end before this lane's columns, and still be this lane's to store.
        exists = block * self.format.block < thread_tile.matrix_cols
        for index, code, dealt in peers.deal([scale.code for scale in scales]):
            target = rowwise_scale_address(
                tensor, thread_tile.row(index), block, self.variant.swizzle
            )
            ptx.store_byte(target, code, dealt & exists & thread_tile.has_row(index))

    def store_column_scales(self, scales: list[Scale]) -> None:
        thread_tile, tensor = self.thread_tile, self.tensors.columnwise_scale
        block = thread_tile.top // self.format.block
        for index, code, dealt in thread_tile.column_peers.deal([scale.code for scale in scales]):
            col = thread_tile.col + Uint64(index)
            target = columnwise_scale_address(tensor, col, block, self.variant.swizzle)
            ptx.store_byte(target, code, dealt & thread_tile.has_columns)

    def raise_amax(self, amaxes: list[Float32]) -> None:
        """Raises the tensor's amax. Few warps can, so the rest are spared the atomic."""
        target = address(self.tensors.amax)
        bits = ptx.warp_max(_largest(amaxes).bitcast(Uint32))
        leads = self.thread_tile.thread % 32 == 0
        # A stale value is only ever too low.
        (seen,) = ptx.load(target, 1, leads)
        ptx.atomic_max(target, bits, leads & (Int32(bits) > Int32(seen)))


def store_sums(thread_tile: ThreadTile, workspace: cute.Tensor, sums: list[Float32]) -> None:
    """Writes a team's column sums to its row of the dbias workspace."""
    peers = thread_tile.column_peers
    totals = [peers.reduce(value, operator.add).bitcast(Uint32) for value in sums]
    first = thread_tile.band * thread_tile.matrix_cols + thread_tile.col
    for index, total, dealt in peers.deal(totals):
        ptx.store(
            address(workspace, first + Uint64(index)), [total], dealt & thread_tile.has_columns
        )


def _largest(values: Sequence[Float32]) -> Float32:
    return functools.reduce(functools.partial(ptx.f32, "max"), values)
