"""Takes a quantized tensor apart into plain matrices of bytes, and builds one from such pieces.

Nothing is decoded or rounded here. The library says which values each byte belongs to and how
buffers are padded, and the framework of the tensor moves the bytes.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ._frameworks import Array, Spec, framework_of
from ._groups import NO_GROUPING, NO_GROUPS, Grouping, Groups, check_sizes, matrix
from ._options import Storage, bind
from ._plan import Plan, fit_scales, make_plan
from ._quantized import Quantized, assemble
from ._stored import check_stored, swizzle, unswizzle

# The axes of a matrix. A copy is numbered like the axis that counts its lines, so the rowwise copy
# is ROWS, and its blocks run along COLUMNS.
ROWS, COLUMNS = 0, 1
_AXES, _COPIES = ("rows", "columns"), ("rowwise", "columnwise")


class Coverage(NamedTuple):
    """Which values each byte of a buffer belongs to."""

    per_byte: tuple[int, int]
    transposed: bool

    def axis(self, axis: int) -> int:
        """The axis of the buffer that follows this axis of the values."""
        return axis ^ self.transposed

    def cut(self, buffer: Array, axis: int, span: range) -> Array:
        """A view of the bytes that belong to `span` along this axis of the values."""
        step = self.per_byte[axis]
        part = slice(span.start // step, -(-span.stop // step)) if span else slice(0)
        return buffer[:, part] if self.axis(axis) else buffer[part]


class Piece(NamedTuple):
    """One matrix of values. Buffers and amaxes that the tensor lacks are None."""

    shape: tuple[int, int]
    buffers: Sequence[Array | None]
    """The data and scales of both copies: uint8 matrices, compact and with no padding."""
    amaxes: Sequence[Array | None]
    """The vector of each copy."""
    per_line: bool
    """Whether those have an amax for each line, and not just one."""


@lru_cache(maxsize=256)
def _facts(storage: Storage) -> tuple[float, list[Coverage]]:
    neutral_amax, *buffers = bind("coverage", **storage._asdict())()
    return neutral_amax, [Coverage((rows, cols), transposed) for rows, cols, transposed in buffers]


def _resized(shape: tuple[int, int], axis: int, size: int) -> tuple[int, int]:
    return (size, shape[COLUMNS]) if axis == ROWS else (shape[ROWS], size)


class Cutter:
    """Cuts and joins pieces of tensors that have the format, options and device of `model`."""

    def __init__(self, model: Quantized) -> None:
        self.layout, self.like = model._layout, model._like()
        self.framework, storage = self.layout[:2]
        self.neutral_amax, self.coverages = _facts(storage)
        self.copies = [copy for copy in (ROWS, COLUMNS) if getattr(storage, _COPIES[copy])]
        self.block = self.coverages[1].per_byte[COLUMNS]

    def members(self, q: Quantized) -> list[Piece]:
        """The members of `q`, or `q` itself if it has no groups. They are views where possible."""
        if q.group_columns is not None:
            raise ValueError(
                "a tensor with group_columns cannot be sliced or joined: its members differ in "
                "width, so they share no rows or columns"
            )
        if q._wrapped:
            check_stored(q)
        q, (rows, cols), (count, sizes, _) = unswizzle(q), matrix(q.shape), q._groups
        if sizes is None:
            heights = [rows // (count or 1)] * (count or 1)
        else:
            heights = framework_of(sizes, "group_sizes").to_numpy(sizes).ravel().tolist()
            check_sizes(min(sum(heights), rows), cols, heights, align=q.group_align)
        shapes = [(height, cols) for height in heights]
        buffers = zip(*(self._matrices(q, index, shapes) for index in range(4)), strict=True)
        amaxes = zip(*(self._amaxes(q, copy, shapes) for copy in (ROWS, COLUMNS)), strict=True)
        return [Piece(*each, q.row_scaled) for each in zip(shapes, buffers, amaxes, strict=True)]

    def cut(self, piece: Piece, axis: int, span: range) -> Piece:
        """A view of the rows or columns in `span`."""
        if span and 1 - axis in self.copies:
            for edge in (span.start, span.stop):
                if edge % self.block and edge != piece.shape[axis]:
                    raise ValueError(
                        f"a cut after {edge} of {piece.shape[axis]} {_AXES[axis]} would split a "
                        f"block: {self.block} {_AXES[axis]} share a scale in the "
                        f"{_COPIES[1 - axis]} copy"
                    )
        buffers = [
            None if buffer is None else coverage.cut(buffer, axis, span)
            for buffer, coverage in zip(piece.buffers, self.coverages, strict=True)
        ]
        amaxes = list(piece.amaxes)
        if piece.per_line and (amax := amaxes[axis]) is not None:
            amaxes[axis] = amax[span.start : span.start + len(span)]
        return Piece(_resized(piece.shape, axis, len(span)), buffers, amaxes, piece.per_line)

    def join(self, pieces: Sequence[Piece], axis: int) -> Piece:
        """One piece of several. It has an amax per line if theirs differ."""
        pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
        if len(pieces) == 1:
            return pieces[0]
        for piece in pieces[:-1]:
            if 1 - axis in self.copies and piece.shape[axis] % self.block:
                raise ValueError(
                    f"a part of {piece.shape[axis]} {_AXES[axis]} would share a block with the "
                    f"next: {self.block} {_AXES[axis]} share a scale in the {_COPIES[1 - axis]} "
                    "copy, so only the last part can have another length than a multiple of that"
                )
        per_line = any(piece.per_line for piece in pieces) or not self._agree(pieces, axis)
        if per_line:
            pieces = [self._per_line(piece) for piece in pieces]
        if not self._agree(pieces, 1 - axis):
            raise ValueError(
                f"the parts differ in the amax of their {_COPIES[1 - axis]} copies, where each of "
                f"the {_AXES[1 - axis]} can have only one: cast them with the same amax"
            )
        amaxes = list(pieces[0].amaxes)
        if per_line:
            amaxes[axis] = self._concatenate([piece.amaxes[axis] for piece in pieces])
        buffers = [
            self._concatenate([piece.buffers[index] for piece in pieces], coverage.axis(axis))
            for index, coverage in enumerate(self.coverages)
        ]
        length = sum(piece.shape[axis] for piece in pieces)
        return Piece(_resized(pieces[0].shape, axis, length), buffers, amaxes, per_line)

    def build(
        self,
        members: Sequence[Piece],
        shape: tuple[int, ...],
        groups: Groups,
        align: int | None = None,
    ) -> Quantized:
        """A tensor of these members, in new buffers that are laid out like those of a cast."""
        is_padded = self.layout.storage.pad_scales or groups.members is not None
        per_line = any(member.per_line for member in members)
        contents = []
        for member in members:
            padded = zip(
                member.buffers, self._plan(member.shape, pad_scales=is_padded).buffers, strict=False
            )
            buffers = [spec and self._pad(buffer, spec[0]) for buffer, spec in padded]
            contents.append([*buffers, *(self._per_line(member) if per_line else member).amaxes])
        options = {"row_scaled": per_line, "pad_scales": is_padded, "group_align": align}
        plan = self._plan(shape, groups.grouping, **options)
        if plan.is_ragged:
            plan = fit_scales(plan, [member.shape[ROWS] for member in members])
        buffers = [
            spec and self._fill(spec, parts)
            for spec, parts in zip(plan.buffers, zip(*contents, strict=True), strict=True)
        ]
        q = assemble(plan.layout, buffers, groups if groups.members else NO_GROUPS)
        return swizzle(q) if self.layout.storage.swizzle else q

    def _plan(
        self, shape: tuple[int, ...], grouping: Grouping = NO_GROUPING, **changes: Any
    ) -> Plan:
        """That of a tensor with compact scales, and otherwise the model's options or `changes`."""
        options = self.layout.storage._replace(swizzle=False, **changes)._asdict()
        key = (self.framework, (shape, self.layout.dtype), grouping, False, options.pop("format"))
        return make_plan("dequantize", *key, **options)

    def _matrices(self, q: Quantized, index: int, shapes: list[tuple[int, int]]) -> list[Any]:
        """Each member's share of a buffer of data or scales, without its padding."""
        specs = [self._plan(shape, pad_scales=True).buffers[index] for shape in shapes]
        coverage = self.coverages[index]
        if specs[0] is None:
            return [None] * len(shapes)
        buffer = self.framework.as_bytes(q._buffers[index])
        padded = [spec[0] for spec in specs if spec]
        if index % 2 and buffer.ndim == 2 and q._groups.members is None and 0 not in shapes[0]:
            # The scales of a lone matrix may have any padding.
            padded = [buffer.shape]
        runs = _runs(buffer, [math.prod(shape) for shape in padded])
        matrices = []
        for run, stored, (rows, cols) in zip(runs, padded, shapes, strict=True):
            unpadded = coverage.cut(run.reshape(stored), ROWS, range(rows))
            matrices.append(coverage.cut(unpadded, COLUMNS, range(cols)))
        return matrices

    def _amaxes(self, q: Quantized, copy: int, shapes: list[tuple[int, int]]) -> list[Any]:
        """The amaxes that each member of a copy is decoded with. That of `track_amax` is none."""
        if q.scale_bound is None or copy not in self.copies:
            return [None] * len(shapes)
        lengths = [shape[copy] if q.row_scaled else 1 for shape in shapes]
        amax = q.amax if copy == ROWS or q.columnwise_amax is None else q.columnwise_amax
        if amax is None:
            zeros = self.framework.zeros(self.like, [sum(lengths)], self.framework.dtype("float32"))
            amax = zeros + self.neutral_amax
        return _runs(amax, lengths)

    def _per_line(self, piece: Piece) -> Piece:
        if piece.per_line:
            return piece
        amaxes = [
            None if amax is None else self.framework.module.broadcast_to(amax, (lines,))
            for amax, lines in zip(piece.amaxes, piece.shape, strict=True)
        ]
        return piece._replace(amaxes=amaxes, per_line=True)

    def _agree(self, pieces: Sequence[Piece], copy: int) -> bool:
        """Whether the amaxes of a copy are known to be the same in all pieces."""
        amaxes = self._concatenate([piece.amaxes[copy] for piece in pieces])
        if amaxes is None:
            return True
        if self.framework.is_traced(amaxes):
            return False
        bits = self.framework.to_numpy(amaxes).view("uint32").reshape(len(pieces), -1)
        return bool((bits == bits[0]).all())

    def _concatenate(self, buffers: Sequence[Array | None], axis: int = 0) -> Array:
        return None if buffers[0] is None else self.framework.module.concatenate(buffers, axis)

    def _pad(self, buffer: Array, shape: Sequence[int]) -> Array:
        for axis, (size, padded) in enumerate(zip(buffer.shape, shape, strict=True)):
            if size < padded:
                missing = (*buffer.shape[:axis], padded - size, *buffer.shape[axis + 1 :])
                zeros = self.framework.zeros(buffer, missing, buffer.dtype)
                buffer = self._concatenate([buffer, zeros], axis)
        return buffer

    def _fill(self, spec: Spec, parts: Sequence[Array]) -> Array:
        """A new buffer that holds `parts` back to back, and zeros after them."""
        flat = self._concatenate([part.reshape(-1) for part in parts])
        return self._pad(flat, [math.prod(spec[0])]).reshape(spec[0]).view(spec[-1])


def _runs(buffer: Array, lengths: Sequence[int]) -> list[Array]:
    """Flat views that follow each other in `buffer`."""
    flat, edges = buffer.reshape(-1), itertools.accumulate(lengths, initial=0)
    return [flat[start:stop] for start, stop in itertools.pairwise(edges)]
