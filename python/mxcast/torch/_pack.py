"""Packs the weights of a model that is already in memory."""

import math
import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

import mxcast

from ._declared import FORMATS
from ._layers import default_layers, scale_groups
from ._packed import PackedExperts, holds_experts, pack_linear, projections, replace
from ._shapes import is_fp4

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def quantize_linears(
    model: nn.Module, format: str, filter: Callable[[str, nn.Module], bool] | None = None
) -> list[str]:
    """Packs the weights of the model's linear layers, in place, and returns the layers' names.

    It takes `nn.Linear`, but not its subclasses, and transformers' stacks of experts. The packed
    weights are frozen; gradients still reach the inputs and the biases. In NVFP4, layers that an
    engine could fuse share a global scale, as they do in a checkpoint.

    Args:
        format: "nvfp4", "mxfp4" or "mxfp8".
        filter: Given a layer's name and the layer, says whether to pack it. The default takes
            what `mxcast convert` would, except for weights that another module shares. In a
            transformers model, it warns of layers that it leaves since no checkpoint holds them.

    Raises:
        ValueError: An argument is wrong or a layer does not fit. Nothing has changed.
    """
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}: it must be one of {', '.join(FORMATS)}")
    accepts = filter or _default_filter(model, format)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if (type(layer) is nn.Linear or (name and holds_experts(layer))) and accepts(name, layer)
    }
    if unknown := [name for name, layer in layers.items() if not _weights(layer)]:
        kind = type(layers[unknown[0]]).__name__
        message = f"the experts of {len(unknown)} layers stay as they are: mxcast cannot run {kind}"
        warnings.warn(message, stacklevel=2)
    layers = {name: layer for name, layer in layers.items() if name not in unknown}
    if not layers:
        raise ValueError(
            f"model has no nn.Linear that {'the default ' * (not filter)}filter accepts"
        )
    amaxes = {name: _checked_amax(name, layer, format) for name, layer in layers.items()}

    shared = _shared_amaxes(model, layers, amaxes) if format == "nvfp4" else {}
    for name, layer in layers.items():
        weights = {key: _cast(w, format, shared.get(name)) for key, w in _weights(layer).items()}
        if isinstance(layer, nn.Linear):
            pack_linear(layer, weights["weight"])
        else:
            replace(model, layer, PackedExperts(layer, weights))
    return list(layers)


def _default_filter(model: nn.Module, format: str) -> Callable[[str, nn.Module], bool]:
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    # Only a model of transformers can become a checkpoint. Any other is packed at any width.
    defaults = default_layers(model, format if hasattr(model, "save_pretrained") else None)
    if left := default_layers(model) - defaults:
        warnings.warn(
            f"{len(left)} layers stay as they are, such as {min(left)!r}: no checkpoint of this "
            f"model holds them in {format}. Pass a filter to pack them all the same",
            stacklevel=3,
        )

    def accepts(name: str, layer: nn.Module) -> bool:
        shared = any(owners[id(weight)] > 1 for weight in layer.parameters(recurse=False))
        return not shared and name in defaults

    return accepts


def _weights(layer: nn.Module) -> dict[str, Tensor]:
    """The weights to pack, as views whose rows run along K."""
    if isinstance(layer, nn.Linear):
        return {"weight": layer.weight}
    stacks = {name: getattr(layer, name) for name in projections(layer) or ()}
    return {name: stack.mT if layer.is_transposed else stack for name, stack in stacks.items()}


def _shared_amaxes(
    model: nn.Module, layers: dict[str, nn.Module], own: dict[str, float]
) -> dict[str, float]:
    """The amax of its whole group, for each linear layer. Each expert's is found by the cast."""
    linears = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Linear)}
    amaxes: dict[str, float] = {}
    for group in scale_groups(model, linears):
        amaxes |= dict.fromkeys(group, max(own[name] for name in group))
    return amaxes


def _cast(weight: Tensor, format: str, amax: float | None) -> mxcast.Quantized:
    rows = weight.shape[1] if weight.ndim == 3 else None
    return mxcast.quantize(weight.detach(), format, group_sizes=rows, amax=amax)


def _checked_amax(name: str, layer: nn.Module, format: str) -> float:
    """The largest magnitude of the layer's weights, if the layer can be packed."""
    weights = _weights(layer).values()
    faults = [_fault(weight, format) for weight in weights]
    if "forward" in vars(layer):
        faults.append("has had its forward replaced, as offloading does")
    if isinstance(layer, nn.Linear) and "weight" not in layer._parameters:
        faults.append("computes its weight, as pruning and weight normalisation make it do")
    if not any(faults):
        extremes = [abs(end.item()) for weight in weights for end in weight.detach().aminmax()]
        if all(map(math.isfinite, extremes)):
            return float(max(extremes))
        # FP4 has no NaN, so the cast would hide one.
        faults.append("has a weight that is NaN or infinite")
    raise ValueError(f"layer {name!r} {next(filter(None, faults))}: leave it out with filter")


def _fault(weight: Tensor, format: str) -> str | None:
    if type(weight) not in (Tensor, nn.Parameter):
        return f"has a {type(weight).__name__} for its weight, and not a plain tensor"
    if weight.device.type not in ("cpu", "cuda"):
        return f"is on the device {weight.device}, and not on the CPU or a CUDA device"
    if weight.dtype not in DTYPES:
        return f"has dtype {weight.dtype}, and not bfloat16, float16 or float32"
    if weight.numel() == 0:
        return "has no weights"
    if is_fp4(format) and weight.shape[-1] % 2:
        return f"has {weight.shape[-1]} inputs, and {format} needs an even number"
    return None
