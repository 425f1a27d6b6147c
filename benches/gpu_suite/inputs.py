"""The tensors that calls read."""

import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .variants import Shape, Variant


class Inputs:
    """Normally distributed matrices, cut from one buffer per dtype that all variants share."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._buffers: dict[str, torch.Tensor] = {}

    def matrices(self, dtype: str, shapes: list[Shape]) -> list[torch.Tensor]:
        """Matrices that do not overlap, each aligned as a fresh allocation is."""
        sizes = [-(-rows * cols // 256) * 256 for rows, cols in shapes]
        if len(self._buffers.get(dtype, ())) < sum(sizes):
            self._buffers[dtype] = torch.randn(
                sum(sizes), dtype=getattr(torch, dtype), device=self.device
            )
        pieces = self._buffers[dtype][: sum(sizes)].split(sizes)
        return [
            piece[: rows * cols].view(rows, cols)
            for piece, (rows, cols) in zip(pieces, shapes, strict=True)
        ]

    def operands(self, variant: Variant, shape: Shape, copies: int) -> list[list[Any]]:
        """Distinct sets of `[x]`, of `[grad, x]` for a backward pass, or of `[x, residual]`."""
        shapes = [variant.x_shape(shape)] * (1 + variant.has("residual"))
        if variant.backward and variant.has("activation"):
            shapes.insert(0, variant.activated_shape(shape))
        absent = [None] * (variant.backward and len(shapes) == 1)
        matrices = iter(self.matrices(variant.dtype, shapes * copies))
        return [[next(matrices) for _ in shapes] + absent for _ in range(copies)]

    def options(self, variant: Variant, shape: Shape) -> dict[str, Any]:
        """The variant's keywords, with tensors in the places that stand for them."""
        rows, cols = variant.x_shape(shape)

        def tensor(values: list[Any]) -> torch.Tensor:
            return torch.tensor(values, device=self.device)

        makers: dict[str, Callable[[], torch.Tensor]] = {
            "amax": lambda: tensor([6.0] * variant.members),
            "rng": lambda: tensor([1234, 0]),
            "group_sizes": lambda: tensor(_uneven_sizes(variant, rows)),
            "row_factors": lambda: torch.rand(rows, device=self.device),
            "importance": lambda: torch.rand(cols, device=self.device),
            "bias": lambda: self.weight(variant, shape) - 1,
        }
        return {
            name: makers[name]() if name in makers else value
            for name, value in variant.options.items()
        }

    def weight(self, variant: Variant, shape: Shape) -> torch.Tensor:
        """That of a norm."""
        values = 0.5 + torch.rand(variant.x_shape(shape)[1], device=self.device)
        return values.to(getattr(torch, variant.dtype))


def _uneven_sizes(variant: Variant, rows: int) -> list[int]:
    """Rows per expert, as an unbalanced router deals them: the first gets none, the last most."""
    experts, align = range(variant.members), variant.options.get("group_align", 128)
    dealt = Counter(random.Random(0).choices(experts, weights=experts, k=rows // align))
    return [align * dealt[expert] for expert in experts]
