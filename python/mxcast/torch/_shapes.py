"""The shapes of a cast's results, for sizes that may be symbolic.

The library works these out for plain integers only, so the arithmetic is repeated here, and
`torch.library.opcheck` holds the two together. Its constants, and which results exist, come from
the library.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._frameworks._torch import FRAMEWORK
from .._groups import NO_GROUPING, matrix
from .._options import Storage, bind, checked, resolve_storage
from .._plan import make_plan

TILE_LINES: int
TILE_BLOCKS: int
TILE_LINES, TILE_BLOCKS, *_FORMATS = bind("geometry")()
# Plain dictionaries with plain keys, which torch.compile can trace.
_BLOCK_SIZES: dict[str, int] = {"".join(name): block for name, block, _ in _FORMATS}
_ELEMENT_BITS: dict[str, int] = {"".join(name): bits for name, _, bits in _FORMATS}


class Traits(NamedTuple):
    """What the options of a cast decide, whatever the shape."""

    storage: Storage
    dtypes: tuple[torch.dtype | None, ...]
    """That of each buffer, or None if the cast leaves it out."""
    gated: bool

    @property
    def has_tensor_scale(self) -> bool:
        return self.storage.scale_bound is not None


def traits(format: str, options: dict[str, Any]) -> Traits:
    """Checks the options and resolves them, by planning the cast of some matrix."""
    shape = (TILE_LINES, TILE_LINES)
    storage, data, scale = resolve_storage(**checked({"format": format, **options}))
    signature = (shape, torch.bfloat16)
    plan = make_plan("quantize", FRAMEWORK, signature, NO_GROUPING, False, format, **options)
    names = (data, scale, data, scale, "float32", "float32")
    dtypes = tuple(s and FRAMEWORK.dtype(name) for s, name in zip(plan.buffers, names, strict=True))
    return Traits(storage, dtypes, gated=plan.layout.shape != shape)


def block_size(format: str) -> int:
    return _BLOCK_SIZES[format]


def is_fp4(format: str) -> bool:
    """Whether two elements share a byte. A name that is no format is refused by the cast."""
    return _ELEMENT_BITS.get(format) == 4


def value_shape(x: torch.Tensor, halved: bool) -> tuple[int, ...]:
    """The shape of what is cast. A gated activation halves the last dimension."""
    return (*x.shape[:-1], x.shape[-1] // 2) if halved else tuple(x.shape)


def buffer_shapes(
    storage: Storage, shape: Sequence[int], members: int | None, sizes: Sequence[int] | None = None
) -> list[list[int]]:
    """The shapes of all six buffers, for values of `shape` in `members` runs of rows.

    `sizes` are the rows of those members, if a list gave them.
    """
    (rows, cols), block = matrix(shape), block_size(storage.format)
    is_ragged = members is not None and storage.group_align % TILE_LINES != 0

    def padded_rows(multiple: int) -> int:
        """The rows, once those of each member are padded to `multiple`. For a tensor, the most."""
        if members is None or not is_ragged:
            return _up(rows, multiple)
        if sizes is not None:
            return sum(_up(size, multiple) for size in sizes)
        most_padding = multiple - math.gcd(multiple, storage.group_align)
        filled: int = torch.sym_min(members, rows // storage.group_align)
        return (rows + filled * most_padding) // multiple * multiple

    # Both in values: the lines of a tile of scales, and the length of those lines.
    lines, length = TILE_LINES, TILE_BLOCKS * block
    if not storage.pad_scales and members is None:
        lines, length = 1, block
    scale = [padded_rows(lines), _up(cols, length) // block]
    column_scale = [_up(cols, lines), padded_rows(length) // block]

    per_byte = 2 if is_fp4(storage.format) else 1
    data = [*shape[:-1], cols // 2] if per_byte == 2 else list(shape)
    if per_byte == 1 and not storage.transpose:
        column_data, column_scale = list(shape), column_scale[::-1]
    elif members is None:
        column_data = [cols, rows // per_byte]
    else:
        column_data, column_scale = [rows * cols // per_byte], [math.prod(column_scale)]
    count = 1 if members is None else members
    amaxes = [[rows], [count * cols]] if storage.row_scaled else [[count], [count]]
    return [data, scale, column_data, column_scale, *amaxes]


def _up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
