"""A linear layer's products on quantized values, for hardware that has no such products."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ._casts import fake_quantize

Mode = Literal["weights", "activations", "training"]


def fake_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, format: str, mode: Mode, options: dict[str, Any]
) -> Tensor:
    """`F.linear` with the operands that `mode` names in `format`. `options` apply to the weight.

    Autocast narrows the weight only after it is quantized, so its codes are those of a checkpoint.
    """
    if mode != "weights" and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if mode == "training":
        y = _TrainingProducts.apply(x, weight, format, options)
        return y if bias is None else y + bias.to(y.dtype)
    x = round_trip(x, format) if mode == "activations" else x
    return F.linear(x, round_trip(weight, format, **options), bias)


def round_trip(x: Tensor, format: str, **options: Any) -> Tensor:
    """`fake_quantize`, except that NaN and infinity stay, so that a loss scaler can see them."""
    return torch.where(x.isfinite(), fake_quantize(x, format, **options), x)


class _TrainingProducts(torch.autograd.Function):
    """The three products of a linear layer, each with blocks along the dimension that it sums.

    This is TransformerEngine's recipe. For NVFP4 it rounds gradients stochastically, and rotates
    both operands of the weight's gradient.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, format: str, options: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.format, context.options = format, options
        return F.linear(round_trip(x, format), round_trip(weight, format, **options).to(x.dtype))

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), format = context.saved_tensors, context.format
        rng = torch.randint(2**62, (2,), device=grad.device) if format == "nvfp4" else None
        x_grad = weight_grad = None
        if context.needs_input_grad[0]:
            columns = round_trip(weight, format, columnwise=True, **context.options)
            x_grad = round_trip(grad, format, rng=rng) @ columns.to(grad.dtype)
        if context.needs_input_grad[1]:
            weight_grad = _along_tokens(grad, format, rng).T @ _along_tokens(x, format, None)
        return x_grad, weight_grad, None, None


def _along_tokens(x: Tensor, format: str, rng: Tensor | None) -> Tensor:
    """An operand of the weight's gradient. The rows of zeros that it gains add nothing to that."""
    rows = x.reshape(-1, x.shape[-1])
    rows = F.pad(rows, (0, 0, 0, -rows.shape[0] % 16))
    if format != "nvfp4":
        return round_trip(rows, format, columnwise=True)
    rotated = round_trip(rows.bfloat16(), format, columnwise=True, hadamard=True, rng=rng)
    return rotated.to(x.dtype)
