"""What a model computes with, gathered on the host: its weights' codes, and all other tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mxcast

from .._frameworks import is_dtensor
from .._quantized import Quantized
from ._declared import FORMATS
from ._emulated_experts import EmulatedExperts, matrices, stack_names
from ._linear import EmulatedLinear
from ._packed import PackedExperts, PackedLinear, PackedWeight, holds_experts
from ._shapes import block_size
from ._wrappers import is_fully_sharded, plain_name

#: The largest FP4 element. Times the scale bound, it is what NVFP4 maps the amax to.
_LARGEST_ELEMENT = 6


class Codes(NamedTuple):
    """One matrix as a checkpoint holds it: bytes with no padding, and NVFP4's global scale."""

    format: str
    data: Tensor
    scale: Tensor
    global_scale: Tensor | None
    input_format: str | None = None
    """The format that a packed layer rounds its input to, if any."""
    input_scale: Tensor | None = None
    """The global scale of an input in NVFP4."""


@dataclass
class Snapshot:
    """Both dictionaries go by the names in the state dict of an ordinary model."""

    format: str
    quantizes_inputs: bool
    quantized: dict[str, list[Codes]]
    """One matrix for the weight of a linear layer, and one for each expert of a stack."""
    plain: dict[str, Tensor]


@torch.no_grad()
def take_snapshot(model: nn.Module) -> Snapshot:
    """If the model is sharded, every rank must call this, and each gets all of it."""
    state = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
    quantized = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = plain_name(name)
        if isinstance(layer, PackedLinear):
            quantized[f"{prefix}.weight"] = _packed_codes(prefix, layer)
            _remove_buffers(state, prefix, layer)
        elif isinstance(layer, PackedExperts):
            quantized |= _take_packed_experts(state, prefix, layer)
        elif isinstance(layer, EmulatedLinear):
            weight = _take_weight(state, f"{prefix}.weight", _forward_dtype(model, name))
            q = _cast(weight, layer.format, layer._options_for(weight))
            quantized[f"{prefix}.weight"] = [_codes(prefix, q)]
        elif isinstance(layer, EmulatedExperts) and holds_experts(layer):
            for key in (f"{prefix}.{stack}" for stack in stack_names(layer)):
                weights = matrices(layer, _take_weight(state, key, _forward_dtype(model, name)))
                casts = (_cast(weight, layer.format, layer.weight_options) for weight in weights)
                quantized[key] = [_codes(prefix, q) for q in casts]
    plain = {key: _whole(key, tensor).cpu() for key, tensor in state.items()}
    return Snapshot(*_only_scheme(quantized), quantized, plain)


def _cast(weight: Tensor, format: str, options: dict[str, Any]) -> Quantized:
    """The cast that the layer's forward pass makes, with its scales in a checkpoint's order."""
    options = {**options, "swizzle": False}
    return mxcast.quantize(weight, format, **options)


def _only_scheme(quantized: dict[str, list[Codes]]) -> tuple[str, bool]:
    """The format of all the weights, and whether all their inputs are in it too."""
    examples = {(codes[0].format, codes[0].input_format): key for key, codes in quantized.items()}
    if not examples:
        raise ValueError("model has no quantized layer: call emulate_linears or quantize_linears")
    (format, input_format), *others = examples
    if others or input_format not in (None, format):
        found = " and ".join(
            f"{key} is {weights}" + (f" with {inputs} inputs" if inputs else "")
            for (weights, inputs), key in examples.items()
        )
        raise ValueError(f"{found}: a checkpoint is written in one format")
    return format, input_format is not None


def _whole(key: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        raise ValueError(f"{key} is on the meta device, as offloading leaves it: it has no values")
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_dtensor(tensor) else tensor


def _forward_dtype(model: nn.Module, name: str) -> torch.dtype | None:
    """The type to which FSDP narrows the weights of the named layer before that sees them."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1):
        if is_fully_sharded(owner := model.get_submodule(".".join(parts[:length]))):
            return owner._get_fsdp_state()._mp_policy.param_dtype
    return None


def _take_weight(state: dict[str, Tensor], key: str, dtype: torch.dtype | None) -> Tensor:
    if key not in state:
        raise ValueError(f"{key} is computed, as pruning makes it: make it a parameter again")
    weight = _whole(key, state.pop(key)).to(dtype)
    # FP4 has no NaN, so the cast would hide one.
    if not weight.isfinite().all():
        raise ValueError(f"{key} holds NaN or infinity: go back to an earlier state of the model")
    return weight


def _remove_buffers(state: dict[str, Tensor], prefix: str, packed: nn.Module) -> None:
    for name, _ in packed.named_buffers(recurse=False):
        state.pop(f"{prefix}.{name}", None)


def _take_packed_experts(
    state: dict[str, Tensor], prefix: str, experts: PackedExperts
) -> dict[str, list[Codes]]:
    """Also gives the experts' other tensors in `state` the names that transformers has for them."""
    quantized = {}
    for child, name in zip(("up_proj", "down_proj"), stack_names(experts.activation), strict=True):
        packed = getattr(experts, child)
        quantized[f"{prefix}.{name}"] = _packed_codes(prefix, packed)
        _remove_buffers(state, f"{prefix}.{child}", packed)
        if packed.bias is not None:
            state[f"{prefix}.{name}_bias"] = state.pop(f"{prefix}.{child}.bias")
    for key in experts.activation.state_dict():
        state[f"{prefix}.{key}"] = state.pop(f"{prefix}.activation.{key}")
    return quantized


def _packed_codes(layer: str, packed: PackedWeight) -> list[Codes]:
    q, amax = packed.quantized, getattr(packed, "input_amax", None)
    scale = None if amax is None else _global_scale(amax, q.scale_bound)
    members = [q[expert] for expert in range(q.shape[0])] if len(q.shape) == 3 else [q]
    inputs: dict[str, Any] = {"input_format": packed.input_format, "input_scale": scale}
    return [_codes(layer, member)._replace(**inputs) for member in members]


def _codes(layer: str, q: Quantized) -> Codes:
    if (fault := _fault(q)) is not None:
        raise ValueError(f"layer {layer!r} has {fault}")
    rows, cols = q.shape
    global_scale = _global_scale(q.amax, q.scale_bound)
    scale = q.scale.view(torch.uint8)[:rows, : cols // block_size(q.format)]
    return Codes(q.format, q.data.view(torch.uint8).cpu(), scale.cpu(), global_scale)


def _global_scale(amax: Tensor, scale_bound: int | None) -> Tensor | None:
    """The very factor that an NVFP4 cast multiplies by. The MX formats have no bound, and none."""
    if scale_bound is None:
        return None
    amax = amax.cpu().reshape(1)
    # PyTorch divides a plain number by way of a reciprocal, which rounds twice.
    gain = torch.full_like(amax, _LARGEST_ELEMENT * scale_bound) / amax
    return gain.clamp(max=torch.finfo(gain.dtype).max).where(amax != 0, 1)


def _fault(q: Quantized) -> str | None:
    """What `q` has that no checkpoint can hold."""
    if q.format not in FORMATS:
        return f"the format {q.format}: a checkpoint holds {', '.join(FORMATS)}"
    if q.shape[1] % (block := block_size(q.format)):
        return f"{q.shape[1]} inputs: a checkpoint in {q.format} holds multiples of {block}"
    if q.scale_type == "ue5m3":
        return "scale_type='ue5m3': a checkpoint holds NVFP4's scales as E4M3"
    if q.row_scaled or q.group_sizes is not None:
        option = "row_scaled=True" if q.row_scaled else "group_sizes"
        return f"{option}: a checkpoint holds a weight as one matrix, under one global scale"
    return None
