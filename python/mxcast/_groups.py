"""The division of a tensor into members that are cast separately."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from ._frameworks import Array, Framework, framework_of
from ._options import bind, checked

Sizes: TypeAlias = int | Sequence[int] | Array | None

Grouping: TypeAlias = tuple[int | None, bool, bool]
"""The number of members, and whether their rows and their columns vary."""

NO_GROUPING: Grouping = (None, False, False)


class Groups(NamedTuple):
    """The three arguments that describe a group to a native function."""

    members: int | None = None
    rows: Array | None = None
    columns: Array | None = None

    @property
    def grouping(self) -> Grouping:
        return self.members, self.rows is not None, self.columns is not None


NO_GROUPS = Groups()


def matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of a tensor: every dimension but the last counts as rows."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def divide(
    framework: Framework,
    like: Array,
    shape: Sequence[int],
    sizes: Sizes,
    columns: Sizes,
    align: object,
) -> Groups:
    """The groups that `group_sizes` and `group_columns` describe, on the device of `like`."""
    if sizes is None and columns is None:
        return NO_GROUPS
    rows, cols = matrix(shape)
    if isinstance(sizes, Integral) and columns is None:
        if int(sizes) <= 0 or rows % int(sizes):
            raise ValueError(f"group_sizes is {sizes}: it must divide the tensor's {rows} rows")
        return Groups(rows // int(sizes))

    given = [list_or_tensor("group_sizes", sizes), list_or_tensor("group_columns", columns)]
    if all(each is None or isinstance(each, list) for each in given):
        check_sizes(rows, cols, *given, align=align)
    first = given[sizes is None]
    members = len(first) if isinstance(first, list) else math.prod(first.shape)
    arrays = (framework.integers(each, like) if isinstance(each, list) else each for each in given)
    return Groups(members, *arrays)


def check_sizes(rows: int, cols: int, *lists: list[int] | None, align: object) -> None:
    """Refuses lists of rows, and maybe of columns, that do not divide a matrix of this shape."""
    options = {} if align is None else checked({"group_align": align})
    bind("check_sizes", **options)(rows, cols, *lists)


def list_or_tensor(name: str, sizes: Sizes) -> Any:
    """A list of plain integers, a tensor or None."""
    if sizes is None:
        return None
    if not isinstance(sizes, Sequence | Integral):
        framework_of(sizes, name).check(sizes, name)
        return sizes
    if isinstance(sizes, Integral) or not all(map(_is_int64, sizes)):
        raise TypeError(f"{name} is {sizes!r}: it must be a list of integers or an integer tensor")
    return [int(size) for size in sizes]


def _is_int64(value: object) -> bool:
    return isinstance(value, int | Integral) and int(value).bit_length() < 64
