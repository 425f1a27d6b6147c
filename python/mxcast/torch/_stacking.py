"""Joins a checkpoint's matrices into the weights of a model. Experts are read one by one."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._quantized import Quantized
from ._checkpoint import Checkpoint, InputCast, StoredMatrix
from ._declared import Refusal
from ._packed import projections
from ._shapes import buffer_shapes

#: The stored layers that make up each stack of experts, in their usual spelling and in Mixtral's.
_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",), ("w1",)),
    "down_proj": (("down_proj",), ("w2",)),
}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)")


@dataclass(frozen=True)
class Stack:
    """The matrices of one weight: a single one, or for each expert those that are fused."""

    name: str
    members: list[list[StoredMatrix]]
    of_experts: bool = False
    interleaved: bool = False
    """Whether fused matrices alternate row by row, instead of following one another."""

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> tuple[int, ...]:
        rows, cols = self.members[0][0].shape
        return (len(self.members),) * self.of_experts + (len(self.members[0]) * rows, cols)

    @property
    def input_cast(self) -> InputCast | None:
        """One cast serves all the matrices, as in engines. It takes the largest amax."""
        casts = [matrix.input_cast for matrices in self.members for matrix in matrices]
        return max(filter(None, casts), key=lambda cast: cast.amax or 0) if all(casts) else None

    def rows(self, part: int) -> slice:
        """Where one of the fused matrices lies in its expert."""
        parts, rows = len(self.members[0]), self.members[0][0].shape[0]
        return (
            slice(part, None, parts) if self.interleaved else slice(part * rows, (part + 1) * rows)
        )

    def read(self, device: torch.device) -> Quantized:
        """Reads one matrix at a time into the buffers that `mxcast.quantize` would have made."""
        count, (n, _) = len(self.members), self.shape[-2:]
        buffers: list[Tensor] = []
        amax = torch.empty(count, n, dtype=torch.float32, device="cpu")
        for expert, matrices in enumerate(self.members):
            for part, q in enumerate(matrix.read() for matrix in matrices):
                if not buffers:
                    shapes = buffer_shapes(q._layout.storage, self.shape[-2:], None)[:2]
                    buffers = [q.data.new_zeros(count, *shape, device=device) for shape in shapes]
                for buffer, stored in zip(buffers, (q.data, q.scale), strict=True):
                    buffer[expert, :n][self.rows(part), : stored.shape[1]] = stored
                if q.amax is not None:
                    amax[expert, self.rows(part)] = q.amax
        options: dict[str, Any] = {"group_sizes": n} if self.of_experts else {}
        if q.amax is not None:
            # Some writers give the gate and the up projection a global scale each.
            row_scaled = bool((amax != amax[:, :1]).any())
            amax = amax.flatten() if row_scaled else amax[:, 0].clone()
            options |= {"amax": amax.to(device), "row_scaled": row_scaled}
        data, scale = buffers[0], buffers[1].flatten() if self.of_experts else buffers[1][0]
        return Quantized(q.format, self.shape, data=data, scale=scale, **options)


def has_experts(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.stacks) or any(map(_EXPERT.fullmatch, checkpoint.matrices))


def take_experts(checkpoint: Checkpoint, family: nn.Module) -> dict[str, Stack | Tensor]:
    """Removes the quantized experts from `checkpoint`. Returns their stacks and stacked biases.

    `family` is one of the model's modules of experts, and shows how they are laid out.
    """
    if (names := projections(family)) is None:
        raise Refusal(f"its experts are a {type(family).__name__}, which mxcast cannot run")
    banks: dict[str, tuple[int, bool]] = {}
    for match in filter(None, map(_EXPERT.fullmatch, checkpoint.matrices)):
        count = max(banks.get(match[1], (0,))[0], int(match[2]) + 1)
        banks[match[1]] = count, match[3] in ("w1", "w2", "w3")
    taken: dict[str, Stack | Tensor] = {}
    while checkpoint.stacks:
        name, matrices = checkpoint.stacks.popitem()
        taken[name] = Stack(name, [[matrix] for matrix in matrices], of_experts=True)
    for bank, (count, as_mixtral) in banks.items():
        for name in names:
            members = [
                [_take(checkpoint, f"{bank}.{expert}.{leaf}") for leaf in _PARTS[name][as_mixtral]]
                for expert in range(count)
            ]
            stack = Stack(f"{bank}.{name}", members, True, not family.is_concatenated)
            _check_alike(stack)
            taken[stack.name] = stack
            if hasattr(family, f"{name}_bias"):
                taken[f"{stack.name}_bias"] = _take_biases(checkpoint, stack)
    return taken


def _take(checkpoint: Checkpoint, module: str) -> StoredMatrix:
    if module in checkpoint.matrices:
        return checkpoint.matrices.pop(module)
    state = "is not quantized" if f"{module}.weight" in checkpoint.plain else "is missing"
    raise Refusal(f"{module} {state}: all the experts of a layer must be quantized, or none")


def _check_alike(stack: Stack) -> None:
    first = stack.members[0][0]
    for matrix in (matrix for matrices in stack.members for matrix in matrices):
        if (matrix.format, matrix.shape) != (first.format, first.shape):
            raise Refusal(
                f"{matrix.module} is {matrix.format} {matrix.shape}, and {first.module} is "
                f"{first.format} {first.shape}: they are multiplied together, so they must agree"
            )


def _take_biases(checkpoint: Checkpoint, stack: Stack) -> Tensor:
    biases = torch.empty(stack.shape[:2], dtype=torch.float32)
    for expert, matrices in enumerate(stack.members):
        for part, matrix in enumerate(matrices):
            read = checkpoint.plain.pop(f"{matrix.module}.bias", None)
            if read is None or (bias := read()).shape != matrix.shape[:1]:
                raise Refusal(f"{matrix.module} needs a bias of shape {list(matrix.shape[:1])}")
            biases[expert, stack.rows(part)] = bias
    return biases
