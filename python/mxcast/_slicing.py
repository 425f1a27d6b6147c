"""Slicing and joining: which rows and columns of which members make up the result."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from ._groups import NO_GROUPS, Groups, check_sizes, matrix
from ._pieces import COLUMNS, ROWS, Cutter, Piece
from ._quantized import Quantized, layout_of

# What decides how a part is decoded, and cannot differ within one tensor.
_SHARED = (
    "format",
    "dtype",
    "rowwise",
    "columnwise",
    "scale_type",
    "scale_bound",
    "hadamard",
    "transpose",
)


def take(q: Quantized, key: Any) -> Quantized:
    """`q[key]`."""
    spans, shape = _spans(key, q.shape)
    runs, cutter = _runs_of_rows(spans[:-1], q.shape[:-1]), Cutter(q)
    with cutter.framework.using_device_of(cutter.like):
        members = [cutter.cut(member, COLUMNS, spans[-1]) for member in cutter.members(q)]
        rows = matrix(q.shape)[0]
        if matrix(shape)[0] != rows:
            _check_filled("the slice", members, runs[-1].stop if runs else 0)
            members = _rows_of(cutter, members, runs, rows)
        # An index that picks one member, as `experts[3]` does, gives a plain matrix.
        is_picked = len(shape) < len(q.shape) and [m.shape for m in members] == [matrix(shape)]
        return _build(cutter, members, shape, [] if is_picked else [q])


def concatenate(parts: Iterable[Quantized], axis: int = 0) -> Quantized:
    """Joins quantized tensors into a new one, whose values are exactly theirs.

    NVFP4 parts with different amaxes join as row-scaled, which waits for their device to compare
    them. Along the first axis, the members of grouped parts follow each other; along any other,
    each member is joined with its counterparts. Scales are in the order of the first part.

    Args:
        parts: Tensors of one format and device, whose shapes differ only along `axis`.
        axis: The dimension to join along.
    """
    if not isinstance(parts, Iterable):
        raise TypeError(f"parts is a {type(parts).__name__}: it must be a list of mxcast.Quantized")
    parts = list(parts)
    axis = _check_parts(parts, axis)
    first, cutter = parts[0], Cutter(parts[0])
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in parts), *first.shape[axis + 1 :])
    with cutter.framework.using_device_of(cutter.like):
        each = [cutter.members(q) for q in parts]
        if axis == len(shape) - 1:
            _check_counterparts([[member.shape[ROWS] for member in members] for members in each])
            members = [cutter.join(row, COLUMNS) for row in zip(*each, strict=True)]
            return _build(cutter, members, shape, parts)
        for index, (q, members) in enumerate(zip(parts, each, strict=True)):
            _check_filled(f"parts[{index}]", members, matrix(q.shape)[0])
        if axis == 0 or 0 in shape[:-1]:
            return _build(cutter, list(itertools.chain(*each)), shape, parts)
        return _build(cutter, _interleave(cutter, parts, each, axis), shape, parts)


def _spans(key: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[int, ...]]:
    """What `key` selects of each dimension, and the shape of the result."""
    keys = list(key) if isinstance(key, tuple) else [key]
    at = next((index for index, each in enumerate(keys) if each is ...), len(keys))
    keys[at : at + 1] = []
    if len(keys) > len(shape) or not shape:
        raise IndexError(f"the index is {key!r}: the tensor has {len(shape)} dimensions")
    keys[at:at] = [slice(None)] * (len(shape) - len(keys))
    spans, kept = [], []
    for axis, (each, size) in enumerate(zip(keys, shape, strict=True)):
        if isinstance(each, slice):
            span = range(size)[each]
            if span.step != 1:
                raise ValueError(f"the index is {key!r}: a slice must have a step of 1")
            kept.append(len(span))
        elif isinstance(each, Integral) and not isinstance(each, bool) and axis < len(shape) - 1:
            if not -size <= int(each) < size:
                raise IndexError(f"the index is {key!r}: dimension {axis} has size {size}")
            span = range(int(each) % size, int(each) % size + 1)
        else:
            raise TypeError(
                f"the index is {key!r}: columns take a slice, and other dimensions a slice or an "
                "integer"
            )
        spans.append(span)
    return spans, tuple(kept)


def _runs_of_rows(spans: Sequence[range], shape: Sequence[int]) -> list[range]:
    """The selected rows in order, as runs that are as long as they can be."""
    runs = [range(1)]
    for span, size in zip(spans, shape, strict=True):
        if len(span) == size:
            runs = [range(run.start * size, run.stop * size) for run in runs]
        else:
            firsts = (index * size for run in runs for index in run)
            runs = [range(first + span.start, first + span.stop) for first in firsts]
    return [run for run in runs if run]


def _rows_of(cutter: Cutter, members: list[Piece], runs: list[range], rows: int) -> list[Piece]:
    """What `runs` leave of the members. An empty member goes with the row that follows it."""
    left, first = [], 0
    for member in members:
        end = first + member.shape[ROWS]
        spans = (range(max(run.start, first) - first, min(run.stop, end) - first) for run in runs)
        if pieces := [cutter.cut(member, ROWS, span) for span in spans if span]:
            left.append(cutter.join(pieces, ROWS))
        elif first == end and any(min(first, rows - 1) in run for run in runs):
            left.append(member)
        first = end
    return left or [cutter.cut(members[0], ROWS, range(0))]


def _interleave(
    cutter: Cutter, parts: list[Quantized], each: list[list[Piece]], axis: int
) -> list[Piece]:
    """Joins along an inner dimension: each outer index takes one run of rows from every part."""
    each = [members for q, members in zip(parts, each, strict=True) if q.shape[axis]]
    lengths = [math.prod(q.shape[axis:-1]) for q in parts if q.shape[axis]]
    counts = []
    for members, length in zip(each, lengths, strict=True):
        if any(member.shape[ROWS] % length for member in members):
            raise ValueError(f"axis is {axis}: a member ends inside that dimension")
        counts.append([member.shape[ROWS] // length for member in members])
    _check_counterparts(counts)
    joined = []
    for count, counterparts in zip(counts[0], zip(*each, strict=True), strict=True):
        pieces = [
            cutter.cut(member, ROWS, range(index * length, (index + 1) * length))
            for index in range(count)
            for member, length in zip(counterparts, lengths, strict=True)
        ]
        joined.append(cutter.join(pieces or counterparts, ROWS))
    return joined


def _build(
    cutter: Cutter, members: list[Piece], shape: tuple[int, ...], sources: list[Quantized]
) -> Quantized:
    """A group if one of `sources` is and a group can have these members, else one matrix."""
    if any(q._groups.members for q in sources):
        sizes = [member.shape[ROWS] for member in members]
        may_vary = any(q._groups.rows is not None for q in sources)
        filled = [member for member in members if member.shape[ROWS]]
        if not may_vary and len({member.shape for member in filled}) == 1:
            return cutter.build(filled, shape, Groups(len(filled)))
        align = math.gcd(*(q.group_align for q in sources))
        if (may_vary or filled) and _can_vary(sizes, shape[-1], align):
            groups = Groups(len(sizes), cutter.framework.integers(sizes, cutter.like))
            return cutter.build(members, shape, groups, align)
    return cutter.build([cutter.join(members, ROWS)], shape, NO_GROUPS)


def _can_vary(sizes: list[int], cols: int, align: int) -> bool:
    try:
        check_sizes(sum(sizes), cols, sizes, align=align)
    except ValueError:
        return False
    return True


def _check_filled(name: str, members: list[Piece], rows: int) -> None:
    if (filled := sum(member.shape[ROWS] for member in members)) < rows:
        raise ValueError(
            f"{name} reaches row {rows}: group_sizes adds up to {filled}, and later rows have no "
            "values"
        )


def _check_counterparts(sizes: list[list[int]]) -> None:
    if any(each != sizes[0] for each in sizes):
        raise ValueError(
            "the parts differ in their group_sizes: along any axis but the first, each member "
            "needs a counterpart in every part"
        )


def _check_parts(parts: list[Quantized], axis: int) -> int:
    """Refuses parts that cannot be one tensor, and returns `axis` counted from the front."""
    if not parts:
        raise ValueError("parts is empty: there must be at least one tensor to join")
    found = [_traits(q, f"parts[{index}]") for index, q in enumerate(parts)]
    shape = parts[0].shape
    if not isinstance(axis, Integral):
        raise TypeError(f"axis is {axis!r}: it must be an integer")
    if not -len(shape) <= operator.index(axis) < len(shape):
        raise ValueError(f"axis is {axis}: parts[0] has {len(shape)} dimensions")
    axis = operator.index(axis) % len(shape)
    for index, (q, traits) in enumerate(zip(parts, found, strict=True)):
        for name, value in traits.items():
            if value != (first := found[0].get(name, value)):
                raise ValueError(f"parts[{index}] has {name} {value}: parts[0] has {first}")
        others = [each[:axis] + each[axis + 1 :] for each in (q.shape, shape)]
        if len(q.shape) != len(shape) or others[0] != others[1]:
            raise ValueError(
                f"parts[{index}] has shape {q.shape}: parts[0] has {shape}, and only axis {axis} "
                "may differ"
            )
    return axis


def _traits(q: Quantized, name: str) -> dict[str, object]:
    framework = layout_of(q, name).framework
    place = {} if framework.is_traced(q._like()) else {"device": q.device}
    return {"framework": framework.name, **place, **{each: getattr(q, each) for each in _SHARED}}
