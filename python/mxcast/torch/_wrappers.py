"""Sees through what PyTorch puts around a module: FSDP's classes, and wrappers' names."""

import re
from typing import Any

from torch import nn

#: The children in which torch.compile, activation checkpointing and FSDP 1 keep a module.
_WRAPPER = re.compile(r"_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module")


def plain_name(name: str) -> str:
    """The dotted name that a module or a tensor had before anything was wrapped."""
    return ".".join(part for part in name.split(".") if not _WRAPPER.fullmatch(part))


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` has given the module a class that derives from its own and FSDP's."""
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def plain_class(module: nn.Module) -> Any:
    """The class that the module would have without `fully_shard`."""
    return type(module).__bases__[-1] if is_fully_sharded(module) else type(module)


def set_class(module: nn.Module, kind: type) -> None:
    """Makes `kind` the module's `plain_class`. A sharded module stays sharded."""
    if is_fully_sharded(module):
        old = type(module)
        name = old.__name__.removesuffix(plain_class(module).__name__) + kind.__name__
        kind = type(name, (*old.__bases__[:-1], kind), dict(vars(old)))
    module.__class__ = kind
