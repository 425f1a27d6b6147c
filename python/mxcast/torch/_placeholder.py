"""A tensor that stands where a model expects a weight, when the real one is packed."""

from collections.abc import Sequence
from typing import Any

import torch

_aten = torch.ops.aten


class NoValues(RuntimeError):
    """Code tried to read or write a packed weight as if it were an ordinary tensor."""


class Placeholder(torch.Tensor):
    """It has a shape, a dtype and a device, which much model code asks for, but no values.

    Computing with it or writing to it raises `NoValues`, so neither can go wrong unnoticed.
    """

    source: Any
    """Says where the values are."""

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: Any, source: Any) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.source = source
        return self

    def __repr__(self) -> str:
        return f"Placeholder(shape={tuple(self.shape)}, dtype={self.dtype}, of {self.source})"

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Merely having this method keeps PyTorch's fused transformer layers from taking the weight.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator in (_aten.alias.default, _aten.detach.default, _aten._to_copy.default):
            (self,) = args
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            return cls(self.shape, dtype, device, self.source)
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        source = next(leaf.source for leaf in leaves if isinstance(leaf, cls))
        raise NoValues(
            f"the weight of {source} is packed, and {operator} needs its values: "
            "only the layer itself can multiply by it"
        )
