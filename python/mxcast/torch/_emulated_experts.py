"""transformers' stacks of experts, emulating a format. Each expert is cast as a layer by itself."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ._fake_product import Mode, fake_linear, round_trip
from ._packed import projections


class EmulatedExperts(nn.Module):
    """Comes before a family's own class of experts, in the class that `emulating` makes of it."""

    format: str
    mode: Mode
    weight_options: dict[str, Any]
    _family: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Each of the `[tokens, hidden]` goes to the experts in its row of `top_k_index`."""
        up, down = stack_names(self)
        if self.mode == "weights":
            # The family's own products are grouped, and so faster than those below.
            stacks = {name: self._round_trip(getattr(self, name)) for name in (up, down)}
            stand_in = _WithStacks(self, stacks)
            return self._family.forward(stand_in, hidden_states, top_k_index, top_k_weights)
        tokens, top_k = top_k_index.shape
        chosen = top_k_index.flatten()
        order, counts = chosen.argsort(stable=True), chosen.bincount().tolist()
        y = self._products(up, hidden_states[order // top_k], counts)
        y = self._products(down, self._apply_gate(y) if self.has_gate else self.act_fn(y), counts)
        if getattr(self, "has_post_expert_norm", False):
            y = self.post_expert_norm(y)
        y = y[order.argsort()].unflatten(0, (tokens, top_k))
        return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"format={self.format!r}, mode={self.mode!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A class that was made while running cannot be pickled by its name."""
        return _new, (self._family,), self.__getstate__()

    def _round_trip(self, stack: Tensor) -> Tensor:
        weights = [round_trip(w, self.format, **self.weight_options) for w in matrices(self, stack)]
        return torch.stack([w.T for w in weights] if self.is_transposed else weights)

    def _products(self, name: str, rows: Tensor, counts: list[int]) -> Tensor:
        """Multiplies rows that are sorted by expert, each by its expert's matrix in a stack."""
        weights, biases = matrices(self, getattr(self, name)), getattr(self, f"{name}_bias", None)
        recipe = self.format, self.mode, self.weight_options
        products = [
            fake_linear(x, weights[expert], None if biases is None else biases[expert], *recipe)
            for expert, x in enumerate(rows.split(counts or [0]))
            if len(x) or not counts
        ]
        return torch.cat(products)


class _WithStacks:
    """Has the attributes of a module of experts, except for its stacks of weights."""

    def __init__(self, experts: nn.Module, stacks: dict[str, Tensor]) -> None:
        self._experts, self._stacks = experts, stacks

    def __getattr__(self, name: str) -> Any:
        return self._stacks[name] if name in self._stacks else getattr(self._experts, name)


@functools.cache
def emulating(family: type) -> type:
    """The class that a family's experts have while they emulate."""
    return type(f"Emulated{family.__name__}", (EmulatedExperts, family), {"_family": family})


def _new(family: type) -> Any:
    return object.__new__(emulating(family))


def stack_names(experts: nn.Module) -> tuple[str, ...]:
    """The names of the up and the down projection, or none if mxcast cannot run the experts."""
    return projections(experts) or ()


def matrices(experts: nn.Module, stack: Tensor) -> tuple[Tensor, ...]:
    """Each expert's weight in one of the stacks, as a view whose rows run along the inputs."""
    views: tuple[Tensor, ...] = (stack.mT if experts.is_transposed else stack).unbind()
    return views
