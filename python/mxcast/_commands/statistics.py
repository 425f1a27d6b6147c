"""Watches the inputs of a model's linear layers and experts while it runs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..torch._packed import PackedExperts, holds_experts, projections

#: The weight of an expert that is an ordinary module: its bank, its number and the rest.
_SEPARATE_EXPERT = re.compile(r"(.+\.experts)\.(?:expert_)?(\d+)\.(.+)")


class Inputs:
    """What one weight has been multiplied by. Each row is an expert; a linear layer has one row."""

    def __init__(self, experts: int, columns: int, device: torch.device) -> None:
        self.tokens = torch.zeros(experts, dtype=torch.int64)
        self._squares = torch.zeros(experts, columns, dtype=torch.float64, device=device)
        self._amax = torch.zeros(experts, dtype=torch.float32, device=device)

    def add(self, x: Tensor, expert: int = 0) -> None:
        if len(rows := x.reshape(-1, x.shape[-1])):
            self.tokens[expert] += len(rows)
            self._squares[expert] += rows.double().square().sum(0)
            self._amax[expert] = self._amax[expert].maximum(rows.abs().max().float())

    def take_largest_amax(self, others: "list[Inputs]") -> None:
        self._amax.fill_(max(other._amax.max().item() for other in others))

    def summary(self) -> tuple[Tensor, Tensor]:
        """The mean square of each column, and the amax. None of them is zero.

        The search would round a column of no importance at will, and an amax of zero would clip
        every input. So a column that stayed zero counts like its row's least important one. An
        expert that saw nothing has all its columns count alike, and takes the others' largest amax.
        """
        squares = (self._squares.cpu() / self.tokens.clamp(min=1)[:, None]).float()
        least = squares.where(squares != 0, torch.inf).amin(1, keepdim=True)
        squares = squares.where(squares != 0, least.nan_to_num(posinf=1))
        amax = self._amax.cpu()
        return squares, amax.where(amax != 0, amax.max().item() or 1)


def watch(model: nn.Module) -> dict[str, Inputs]:
    """Hooks the model for good. The result fills as it runs, under the names of the weights."""
    found: dict[str, Inputs] = {}
    for name, module in model.named_modules():
        found |= {f"{name}.{weight}": inputs for weight, inputs in _hook(module)}
    return found


def settle(watched: dict[str, Inputs]) -> tuple[dict[str, Inputs], dict[str, list[int]]]:
    """What is worth keeping, and the numbers of the experts that saw no token, by their module.

    What text never reaches, such as a vision tower, is left out. An expert is kept if any expert
    beside it ran.
    """
    kept = {name: inputs for name, inputs in watched.items() if inputs.tokens.any()}
    unseen, ran = defaultdict(set), defaultdict(list)
    for name, inputs in kept.items():
        if match := _SEPARATE_EXPERT.fullmatch(name):
            ran[match[1], match[3]].append(inputs)
        for expert in (inputs.tokens == 0).nonzero().flatten().tolist():
            unseen[name.rpartition(".")[0]].add(expert)
    for name, inputs in watched.items():
        match = _SEPARATE_EXPERT.fullmatch(name)
        if match and name not in kept and (others := ran[match[1], match[3]]):
            inputs.take_largest_amax(others)
            kept[name] = inputs
            unseen[match[1]].add(int(match[2]))
    return kept, {bank: sorted(experts) for bank, experts in unseen.items()}


def _hook(module: nn.Module) -> Iterator[tuple[str, Inputs]]:
    if isinstance(module, nn.Linear):
        inputs = Inputs(1, module.in_features, module.weight.device)
        _before(module, inputs.add)
        yield "weight", inputs
    elif isinstance(module, PackedExperts):
        stacks = module.up_proj, module.down_proj
        for name, stack in zip(projections(module.activation) or (), stacks, strict=True):
            inputs = Inputs(stack.shape[0], stack.shape[2], stack.weight_data.device)
            _before(stack, partial(_add_sorted, inputs))
            yield name, inputs
    elif holds_experts(module) and (names := projections(module)):
        weights = [_as_linear(module, name) for name in names]
        pair = [Inputs(len(weight), weight.shape[2], weight.device) for weight in weights]
        _before(module, partial(_add_routed, module, names[0], *pair))
        yield from zip(names, pair, strict=True)


def _before(module: nn.Module, function: Any) -> None:
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        function(*args, *kwargs.values())

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _as_linear(experts: Any, name: str) -> Tensor:
    """A stack as `[experts, outputs, inputs]`."""
    return getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)


def _add_sorted(inputs: Inputs, x: Tensor, counts: Tensor) -> None:
    for expert, rows in enumerate(x.split(counts.tolist())):
        inputs.add(rows, expert)


def _add_routed(
    experts: Any, name: str, up: Inputs, down: Inputs, x: Tensor, chosen: Tensor, _: Tensor
) -> None:
    """The second projection's input never leaves transformers' module, so it is computed again."""
    weights, biases = _as_linear(experts, name), getattr(experts, f"{name}_bias", None)
    for expert in chosen.unique().tolist():
        rows = x[(chosen == expert).any(-1)]
        y = F.linear(rows, weights[expert], None if biases is None else biases[expert])
        up.add(rows, expert)
        down.add(experts._apply_gate(y) if experts.has_gate else experts.act_fn(y), expert)
