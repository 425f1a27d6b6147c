"""Which elements a thread holds, and how threads share what they know.

A team of lanes, at most a warp, holds a tile in its registers and reduces it by shuffles. Tiles
are numbered row by row along a grid of one dimension, and all indices have 64 bits, so no shape is
too tall, too wide or too large.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, Uint64, cute

from ._tensors import address


@dataclasses.dataclass(frozen=True)
class Tiling:
    lanes_down: int
    lanes_across: int
    rows: int  # Of one lane, `lanes_down` apart.
    cols: int  # Of one lane, adjacent. Divides 16, so the matrix holds all of them or none.
    tiles: int  # That a team casts in turn, one below the other.
    threads: int  # In a thread block.

    @classmethod
    def along_rows(cls, block: int, cols: int) -> Tiling:
        """A tile is one block, `cols` elements to a lane."""
        return cls(
            lanes_down=1, lanes_across=block // cols, rows=1, cols=cols, tiles=1, threads=256
        )

    @classmethod
    def across_rows(cls, height: int) -> Tiling:
        """A tile is 32 x 64, and a warp covers `height` rows."""
        return cls(lanes_down=4, lanes_across=8, rows=8, cols=8, tiles=height // 32, threads=128)

    @property
    def team(self) -> int:
        return self.lanes_down * self.lanes_across

    @property
    def height(self) -> int:
        return self.lanes_down * self.rows

    @property
    def width(self) -> int:
        return self.lanes_across * self.cols

    def thread_blocks(self, rows: Uint64, cols: Uint64) -> Uint64:
        teams = _ceil_div(rows, self.height * self.tiles) * _ceil_div(cols, self.width)
        return _ceil_div(teams * self.team, self.threads)

    def locate(self, rows: Uint64, cols: Uint64, tile: Uint32 | int = 0) -> ThreadTile:
        """This thread's part of its team's tile number `tile`."""
        thread = Uint32(cute.arch.thread_idx()[0])
        teams_before = Uint64(Uint32(cute.arch.block_idx()[0])) * (self.threads // self.team)
        team = teams_before + Uint64(thread // self.team)
        teams_across = _ceil_div(cols, self.width)
        band = team // teams_across
        down = Peers(thread // self.lanes_across, self.lanes_down, self.lanes_across)
        top = (band * self.tiles + Uint64(tile)) * self.height
        left = (team - band * teams_across) * self.width
        col = left + Uint64(thread % self.lanes_across * self.cols)
        return ThreadTile(
            self, rows, cols, band, top, top + Uint64(down.position), col, thread, down
        )


@dataclasses.dataclass(frozen=True)
class Peers:
    """The `count` lanes, `stride` apart, that hold parts of the same block or column."""

    index: Uint32
    count: int
    stride: int

    @property
    def position(self) -> Uint32:
        return self.index % self.count

    def reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Gives every peer the combination of all their values, in a fixed order."""
        for step in range(self.count.bit_length() - 1):
            value = combine(value, cute.arch.shuffle_sync_bfly(value, self.stride << step))
        return value

    def deal(self, values: Sequence[Uint32]) -> Iterator[tuple[Uint32, Uint32, Boolean]]:
        """Splits values that all peers know, so that each is stored once and in few instructions.

        Yields the index of a value, the value, and whether this lane got one.
        """
        position = self.position
        for first in range(0, len(values), self.count):
            mine, *others = values[first : first + self.count]
            for peer, value in enumerate(others, start=1):
                mine = Uint32(cutlass.select_(position == peer, value, mine))
            yield position + first, mine, position <= len(others)


@dataclasses.dataclass(frozen=True)
class ThreadTile:
    """The elements of a tile that one thread holds. Any of them may lie outside the matrix."""

    tiling: Tiling
    matrix_rows: Uint64
    matrix_cols: Uint64
    band: Uint64  # Counts teams down the matrix.
    top: Uint64  # The tile's first row.
    first_row: Uint64
    col: Uint64
    thread: Uint32
    column_peers: Peers

    def block_peers(self, block: int) -> Peers:
        """The lanes that share this one's rowwise blocks."""
        return Peers(self.thread, block // self.tiling.cols, 1)

    @functools.cached_property
    def rows_left(self) -> Int32:
        """The rows from `first_row` on, as far as they matter: narrow numbers compare faster."""
        left = Int64(self.matrix_rows - self.first_row)
        return Int32(cutlass.max(cutlass.min(left, self.tiling.height), 0))

    @property
    def has_columns(self) -> Boolean:
        """Whether this thread's columns cross the matrix within the tile."""
        return (self.top < self.matrix_rows) & (self.col < self.matrix_cols)

    def row(self, index: Uint32) -> Uint64:
        return self.first_row + Uint64(index * self.tiling.lanes_down)

    def has_row(self, index: Uint32 | int) -> Boolean:
        """Whether this thread's row number `index` lies in the matrix, whatever its columns."""
        return Int32(index * self.tiling.lanes_down) < self.rows_left

    def is_inside(self, index: int) -> Boolean:
        return self.has_columns & self.has_row(index)

    def address(self, matrix: cute.Tensor, index: int, part: int = 0, parts: int = 1) -> Uint64:
        """Where this thread's row number `index` starts in `matrix`.

        The input of a gated activation has two `parts` side by side, each of the tiled shape.
        """
        stride = self.matrix_cols * parts
        first = self.first_row * stride + self.matrix_cols * part + self.col
        return address(matrix, first + stride * (index * self.tiling.lanes_down))


def _ceil_div(value: Uint64, divisor: int) -> Uint64:
    return (value + (divisor - 1)) // divisor
