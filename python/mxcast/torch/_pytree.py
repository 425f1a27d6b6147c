"""Makes `Quantized` a node of PyTorch's pytree.

The leaves are integer views of the buffers. PyTorch can do too little with its narrow types, and
code that casts every floating-point leaf, as mixed precision does, must pass these by.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree

from .._groups import NO_GROUPS, Groups
from .._plan import Layout
from .._quantized import BUFFERS, Quantized, assemble

_NAMES = (*BUFFERS, "group_sizes", "group_columns")
_INTEGERS = {1: torch.uint8, 4: torch.int32}

Context = tuple[Layout, tuple[tuple[str, Any], ...]]
"""The layout, and for each leaf its attribute and the dtype that it was viewed from, or None."""


def _flatten(q: Quantized) -> tuple[list[Any], Context]:
    leaves, sources = [], []
    for name, each in zip(_NAMES, (*q._buffers, q._groups.rows, q._groups.columns), strict=True):
        if each is not None:
            is_float = isinstance(each, torch.Tensor) and each.is_floating_point()
            integer = _INTEGERS.get(each.element_size()) if is_float else None
            leaves.append(each if integer is None else each.view(integer))
            sources.append((name, None if integer is None else each.dtype))
    return leaves, (q._layout, tuple(sources))


def _flatten_with_keys(q: Quantized) -> tuple[list[Any], Context]:
    leaves, context = _flatten(q)
    keys = (_pytree.GetAttrKey(name) for name, _ in context[1])
    return list(zip(keys, leaves, strict=True)), context


def _unflatten(leaves: Iterable[Any], context: Context) -> Quantized:
    layout, sources = context
    found = {}
    # A leaf may have been replaced by anything, such as its shape.
    for (name, dtype), leaf in zip(sources, leaves, strict=True):
        is_view = isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.uint8, torch.int32)
        found[name] = leaf.view(dtype) if is_view and dtype is not None else leaf
    *buffers, rows, columns = [found.get(name) for name in _NAMES]
    members = layout.grouping[0]
    groups = NO_GROUPS if members is None else Groups(members, rows, columns)
    return assemble(layout, tuple(buffers), groups, wrapped=True)


def register_pytree() -> None:
    """Has PyTorch's pytree, and so `torch.export`, see the buffers of every `Quantized`.

    Until then a `Quantized` is one leaf, which programs can depend on: DTensor's `local_map` takes
    a placement for each leaf. A second call does nothing.
    """
    if Quantized not in _pytree.SUPPORTED_NODES:
        _pytree.register_pytree_node(
            Quantized, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys
        )
