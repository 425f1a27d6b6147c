"""The operators of `quantize_norm`: one that returns the sum, and one that writes it in place."""

from typing import Any

import torch
from torch import Tensor

import mxcast

from ._operators import CAST, as_bytes, fake_cast, returns, split

_NORM = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str norm, float eps, "
    f"bool zero_centered, {CAST}"
)


def _compute(
    residual_out: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: str,
    eps: float,
    zero_centered: bool,
    format: str,
    *tensors: Tensor,
    **keywords: Any,
) -> tuple[Tensor | None, ...]:
    """The six buffers, rstd, the mean and the sum."""
    operands, options = split(tensors, keywords)
    q, total, rstd, mean = mxcast.quantize_norm(
        x,
        weight.contiguous(),
        format,
        norm=norm,
        eps=eps,
        bias=None if bias is None else bias.contiguous(),
        zero_centered=zero_centered,
        residual=residual_out if residual is None else residual,
        residual_out=residual_out,
        **{name: value for name, value in operands.items() if value is not None},
        **options,
    )
    return *map(as_bytes, q._buffers), rstd, mean, total


@torch.library.custom_op(
    "mxcast::quantize_norm", mutates_args=(), schema=f"({_NORM}) -> {returns(9)}"
)
def quantize_norm(*arguments: Any, **keywords: Any) -> tuple[Tensor | None, ...]:
    """The six buffers, rstd, the mean and the sum."""
    return _compute(None, *arguments, **keywords)


@quantize_norm.register_fake
def _fake(x: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor | None, ...]:
    _, _, residual, norm, _, _, *cast = arguments
    buffers = fake_cast(x, None, False, *cast, **keywords)[:6]
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    mean = torch.empty_like(rstd) if norm == "layer" else None
    return *buffers, rstd, mean, None if residual is None else x.new_empty(x.shape)


@torch.library.custom_op(
    "mxcast::quantize_norm_into",
    mutates_args=("residual_out",),
    schema=f"(Tensor(a!) residual_out, {_NORM}) -> {returns(8, 'Tensor')}",
)
def quantize_norm_into(
    residual_out: Tensor, x: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Tensor, ...]:
    """The same, but the sum goes to `residual_out`, which also stands in for no `residual`."""
    return _without_none(x, _compute(residual_out, x, *arguments, **keywords))


@quantize_norm_into.register_fake
def _(residual_out: Tensor, x: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    return _without_none(x, _fake(x, *arguments, **keywords))


def _without_none(x: Tensor, results: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
    """All but the sum. PyTorch traces an operator that writes only if it never returns None."""
    return tuple(x.new_empty(0) if each is None else each for each in results[:-1])
