"""Layers whose weights stay packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._quantized import Quantized
from ._casts import fake_quantize
from ._placeholder import Placeholder
from ._product import multiply


class PackedWeight(nn.Module):
    """A frozen `[N, K]` or `[E, N, K]` weight in three buffers, and an ordinary bias.

    The elements and scales are uint8, which no change of the model's dtype touches.
    """

    format: str
    shape: tuple[int, ...]
    bias: nn.Parameter | None
    weight_data: Tensor
    weight_scale: Tensor
    weight_amax: Tensor | None
    input_format: str | None = None
    """The format that the input is rounded to, if any. Then there is a buffer `input_amax` too."""

    def __init__(self, q: Quantized, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", bias)
        self._hold(q)

    def _hold(self, q: Quantized) -> None:
        """Keeps the buffers of `q`, whose scales are compact and of the format's default type."""
        self.format, self.shape, self._row_scaled = q.format, q.shape, q.row_scaled
        self.register_buffer("weight_data", q.data.view(torch.uint8).view(*q.shape[:-1], -1))
        self.register_buffer("weight_scale", q.scale.view(torch.uint8))
        self.register_buffer("weight_amax", q.amax)

    def quantize_inputs(self, format: str, amax: float | None) -> None:
        """Rounds each input to `format` from now on. NVFP4 clips what is larger than `amax`."""
        self.input_format = format
        stored = None if amax is None else self.weight_data.new_tensor([amax], dtype=torch.float32)
        self.register_buffer("input_amax", stored)

    @property
    def quantized(self) -> Quantized:
        """The weight, with no copy made."""
        return Quantized(
            self.format,
            self.shape,
            data=self.weight_data,
            scale=self.weight_scale,
            amax=self.weight_amax,
            row_scaled=self._row_scaled,
            group_sizes=self._expert_rows(),
        )

    def forward(self, input: Tensor, group_sizes: Tensor | None = None) -> Tensor:
        if self.input_format is not None:
            input = fake_quantize(input, self.input_format, amax=self.input_amax)
        buffers = self.weight_data, self.weight_scale, self.weight_amax
        options = self.format, self.shape, self._expert_rows(), False, None, None, self._row_scaled
        return multiply(input, self.bias, group_sizes, *buffers, *options)

    def extra_repr(self) -> str:
        text = f"shape={self.shape}, bias={self.bias is not None}, format={self.format!r}"
        return f"{text}, input_format={self.input_format!r}" if self.input_format else text

    def _expert_rows(self) -> int | None:
        return self.shape[1] if len(self.shape) == 3 else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Serves `to`, `half` and the like, which would round an amax if they saw a float."""
        self._view_amaxes(torch.int32)
        try:
            return super()._apply(fn, recurse)
        finally:
            self._view_amaxes(torch.float32)

    def _view_amaxes(self, dtype: torch.dtype) -> None:
        for name in ("weight_amax", "input_amax"):
            if (amax := self._buffers.get(name)) is not None:
                self._buffers[name] = amax.view(dtype)


class PackedLinear(PackedWeight, nn.Linear):
    """What `quantize_linears` and `load_model` turn an `nn.Linear` into."""

    @property
    def weight(self) -> Tensor:
        """A tensor with the shape, dtype and device that the weight would have, but no values."""
        return Placeholder(self.shape, self._like.dtype, self._like.device, self)


def pack_linear(layer: nn.Linear, q: Quantized) -> None:
    """Puts `q` in the place of the layer's weight. The layer keeps its identity and its hooks."""
    like = torch.empty(0, dtype=layer.weight.dtype, device=q.data.device)
    del layer.weight
    layer.__class__ = PackedLinear
    layer.register_buffer("_like", like, persistent=False)
    layer._hold(q)


def holds_experts(module: nn.Module) -> bool:
    """Whether `module` stacks the weights of experts in 3-D parameters, as transformers does."""
    weight = getattr(module, "down_proj", None)
    return isinstance(weight, Tensor) and weight.ndim == 3


def projections(experts: nn.Module) -> tuple[str, str] | None:
    """The names of the two stacks, or None if the module has a way of computing all its own.

    The attributes are those of transformers' `use_experts_implementation`. By that decorator a
    model declares that its experts compute what `PackedExperts.forward` does.
    """
    needed = ("has_gate", "is_transposed", "is_concatenated", "_apply_gate")
    if not all(hasattr(experts, name) for name in needed):
        return None
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class PackedExperts(nn.Module):
    """The experts of one layer. The host never reads the routing, so a CUDA graph can hold a call.

    Args:
        experts: transformers' module, which gives up its weights and keeps its activation.
        weights: Its `projections`, each `[E, N, K]`.
    """

    def __init__(self, experts: nn.Module, weights: dict[str, Quantized]) -> None:
        super().__init__()
        stacks = []
        for name, q in weights.items():
            stacks.append(PackedWeight(q, experts._parameters.pop(f"{name}_bias", None)))
            delattr(experts, name)
        self.up_proj, self.down_proj = stacks
        self.activation = experts
        self.num_experts = self.down_proj.shape[0]
        self.train(experts.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each of the `[tokens, hidden]` goes to the experts in its row of `top_k_index`."""
        (tokens, top_k), family = top_k_index.shape, self.activation
        chosen = top_k_index.flatten().long()
        counts = chosen.new_zeros(self.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        order = chosen.argsort(stable=True)
        y = self.up_proj(hidden_states[order // top_k], counts)
        y = self.down_proj(family._apply_gate(y) if family.has_gate else family.act_fn(y), counts)
        if getattr(family, "has_post_expert_norm", False):
            y = family.post_expert_norm(y)
        y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, (tokens, top_k))
        return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    """Puts `new` wherever `model` has `old`."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is old:
                parent._modules[name] = new
