"""Makes the layers of a model emulate a format, and turns them back."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import nn

from ._casts import fake_quantize
from ._emulated_experts import EmulatedExperts, emulating, stack_names
from ._fake_product import Mode
from ._layers import default_layers, scale_groups
from ._linear import EmulatedLinear, shares_its_scale
from ._packed import holds_experts
from ._shapes import is_fp4
from ._wrappers import plain_class, set_class

Filter = Callable[[str, nn.Linear], bool]


def emulate_linears(
    model: nn.Module,
    format: str,
    *,
    mode: Mode = "weights",
    filter: Filter | Literal["convert"] | None = None,
    **weight_options: Any,
) -> list[str]:
    """Makes the model's linear layers emulate `format`, in place, and returns their names.

    It takes `nn.Linear`, but not its subclasses, and transformers' stacks of experts. Parameters
    and hooks stay as they are, and so do state dicts, tied weights and optimizers. In NVFP4, layers
    that an engine could fuse share a global scale, as they do in a checkpoint.

    Args:
        mode: "weights" quantizes the weights, and "activations" the inputs too; both have a
            straight-through gradient in full precision. "training" quantizes weights, activations
            and gradients by TransformerEngine's recipe.
        filter: "convert" takes the layers that `mxcast convert` would, and None takes all. A
            function is given a layer's name and the layer, and says whether to change it. For a
            stack of experts it is given each projection, as an `nn.Linear` with no values.
        weight_options: Keywords of `fake_quantize` for the weights. When training in NVFP4,
            `block_2d` is True by default, unless `search` is, which judges each block by itself.

    Raises:
        TypeError, ValueError: An argument is wrong or a layer does not fit. Nothing has changed.
    """
    if mode not in get_args(Mode):
        raise ValueError(f"mode is {mode!r}: it must be 'weights', 'activations' or 'training'")
    if isinstance(filter, str) and filter != "convert":
        raise ValueError(f"filter is {filter!r}: it must be 'convert', a function or None")
    if mode == "training" and format == "nvfp4" and not weight_options.get("search"):
        weight_options = {"block_2d": True, **weight_options}
    if weight_options.get("importance") is not None:
        raise TypeError(
            "importance is given: it fits one matrix, so emulate_linears cannot take it"
        )
    fake_quantize(torch.zeros(2, 2, device="cpu"), format, columnwise=False, **weight_options)

    layers, obstacles = {}, {}
    for name, layer in _chosen(model, format, filter).items():
        if (obstacle := _obstacle(layer, format, mode)) is None:
            layers[name] = layer
        elif plain_class(layer) in (nn.Linear, EmulatedLinear):
            raise ValueError(f"layer {name!r} {obstacle}, or leave the layer out with filter")
        else:
            obstacles[name] = obstacle
    if obstacles:
        name, obstacle = next(iter(obstacles.items()))
        message = f"{len(obstacles)} layers are not emulated, such as {name!r}, which {obstacle}"
        warnings.warn(message, stacklevel=2)
    if not layers:
        raise ValueError("model has no nn.Linear" + " that filter accepts" * (filter is not None))

    for layer in layers.values():
        _restore(layer)
        is_linear = isinstance(layer, nn.Linear)
        set_class(layer, EmulatedLinear if is_linear else emulating(plain_class(layer)))
        layer.format, layer.mode, layer.weight_options = format, mode, dict(weight_options)
    _share_scales(model)
    return list(layers)


def restore_linears(model: nn.Module) -> None:
    """Gives the model's emulating layers their own classes back."""
    for layer in model.modules():
        _restore(layer)


def _restore(layer: nn.Module) -> None:
    if plain_class(layer) is EmulatedLinear or isinstance(layer, EmulatedExperts):
        del layer.format, layer.mode, layer.weight_options
        vars(layer).pop("_siblings", None)
        set_class(layer, layer._family if isinstance(layer, EmulatedExperts) else nn.Linear)


def _chosen(model: nn.Module, format: str, filter: Filter | str | None) -> dict[str, nn.Module]:
    if isinstance(filter, str):
        defaults = default_layers(model, format)
        return {name: layer for name, layer in model.named_modules() if name in defaults}
    return {
        name: layer
        for name, layer in model.named_modules()
        if plain_class(layer) in (nn.Linear, EmulatedLinear) or holds_experts(layer)
        if filter is None or _accepts(filter, name, layer)
    }


def _accepts(filter: Filter, name: str, layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear):
        return filter(name, layer)
    linears = _as_linears(layer)
    try:
        return all(filter(name, linear) for linear in linears)
    except Exception as error:
        # A filter for linear layers may read their values, or look their names up.
        kind = type(error).__name__
        warnings.warn(f"filter raises {kind} for stacks of experts, so they stay", stacklevel=1)
        return False


def _as_linears(layer: nn.Module) -> list[nn.Linear]:
    """A linear layer itself, or layers with no values that stand for an expert's projections."""
    if isinstance(layer, nn.Linear):
        return [layer]
    linears = []
    for name in stack_names(layer) or ["down_proj"]:
        stack, bias = getattr(layer, name), hasattr(layer, f"{name}_bias")
        sizes = stack.shape[1:] if getattr(layer, "is_transposed", False) else stack.shape[:0:-1]
        linears.append(nn.Linear(*sizes, bias, "meta").requires_grad_(stack.requires_grad))
        if stack.is_floating_point():
            linears[-1].to(stack.dtype)
    return linears


def _obstacle(layer: nn.Module, format: str, mode: Mode) -> str | None:
    """Why a layer cannot emulate, if it cannot."""
    if plain_class(layer) not in (nn.Linear, EmulatedLinear):
        if not stack_names(layer):
            return f"is a {plain_class(layer).__name__}, and computes in its own way"
        if getattr(layer, "_is_expert_parallel", False):
            return "is divided among ranks"
    if "forward" in vars(layer):
        return (
            "has had its forward replaced, as offloading does, and would go on using that: "
            "call emulate_linears first"
        )
    for linear in _as_linears(layer) if is_fp4(format) else ():
        for size in ("in_features", "out_features") if mode == "training" else ("in_features",):
            if getattr(linear, size) % 2:
                return f"has {size} {getattr(linear, size)}: give {format} an even number"
    return None


def _share_scales(model: nn.Module) -> None:
    """Tells each layer its siblings, among all that emulate since this call or an earlier one."""
    layers = {name: layer for name, layer in model.named_modules() if shares_its_scale(layer)}
    for group in scale_groups(model, layers) if layers else ():
        for name in group:
            layers[name]._siblings = tuple(layers[other] for other in group if other != name)
