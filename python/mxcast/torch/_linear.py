"""The linear layer that emulates a format, and the amax that it shares with its siblings."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._frameworks import is_dtensor
from ._fake_product import Mode, fake_linear

#: With any of these options a weight's global scale does not follow from the amax of all of it.
_OWN_SCALE = ("amax", "global_scale", "row_scaled", "group_sizes")


class EmulatedLinear(nn.Linear):
    """What `emulate_linears` turns an `nn.Linear` into. It has no state of its own."""

    format: str
    mode: Mode
    weight_options: dict[str, Any]
    #: The other layers under the same global scale. In a tuple they do not become submodules.
    _siblings: tuple[nn.Linear, ...] = ()

    def forward(self, input: Tensor | None = None, *, x: Tensor | None = None) -> Tensor:
        """`x` is another name for `input`."""
        if (input is None) == (x is None):
            raise TypeError("a linear layer takes one input")
        weight = self.weight
        options = self._options_for(weight)
        return fake_linear(
            x if input is None else input, weight, self.bias, self.format, self.mode, options
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}, mode={self.mode!r}"

    def _options_for(self, weight: Tensor) -> dict[str, Any]:
        """The keywords that cast `weight`, which is this layer's, whole."""
        siblings = [layer for layer in self._siblings if shares_its_scale(layer)]
        if not siblings:
            return self.weight_options
        amaxes = [_amax(weight), *(_amax_beside(layer, weight) for layer in siblings)]
        return {**self.weight_options, "amax": torch.stack(amaxes).max().reshape(1)}


def shares_its_scale(layer: nn.Module) -> bool:
    """Whether a layer emulates a global scale that an engine would share among fused layers."""
    if not isinstance(layer, EmulatedLinear) or layer.format != "nvfp4":
        return False
    options = [layer.weight_options.get(name) for name in _OWN_SCALE]
    return all(option is None or option is False for option in options)


def _amax(weight: Tensor) -> Tensor:
    if weight.numel() == 0:
        return weight.new_zeros((), dtype=torch.float32)
    low, high = weight.detach().aminmax()
    return torch.maximum(low.abs(), high.abs()).float()


def _amax_beside(sibling: nn.Linear, weight: Tensor) -> Tensor:
    """The amax of a sibling's weight, on the device of `weight`."""
    theirs = getattr(sibling, "weight", None)
    if theirs is not None and type(theirs) is not nn.Parameter and is_dtensor(theirs):
        # FSDP gathers a layer only while it runs, and may narrow it then, as it has `weight`.
        amax = _amax(theirs.to_local()).to(weight.device)
        for group in theirs.device_mesh.get_all_groups():
            dist.all_reduce(amax, dist.ReduceOp.MAX, group)
        return amax.to(weight.dtype).float()
    shape = (sibling.out_features, sibling.in_features)
    if theirs is None or theirs.shape != shape or (theirs.is_meta and not weight.is_meta):
        warnings.warn(
            "the weights of fused layers are offloaded or partitioned one by one, so the layers "
            "cannot share NVFP4's global scale as they do in a checkpoint",
            stacklevel=1,
        )
        return weight.new_zeros((), dtype=torch.float32)
    return _amax(theirs).to(weight.device)
