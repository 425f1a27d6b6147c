"""The work of a variant, written with torchao."""

from collections.abc import Callable
from typing import Any

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import (
    NVFP4Tensor,
    nvfp4_quantize,
    per_tensor_amax_to_scale,
)

from .variants import Variant

# MXFP4 uses torchao's default rounding, which is its cheapest.
MX_FORMATS = {
    "mxfp8": (torch.float8_e4m3fn, ScaleCalculationMode.RCEIL),
    "mxfp4": (torch.float4_e2m1fn_x2, ScaleCalculationMode.FLOOR),
}


def quantizer(variant: Variant) -> Callable[..., Any]:
    """A function of `(x, amax)` that returns (scale, data) for each direction."""
    format, swizzle = variant.format, variant.has("swizzle")
    swiglu = variant.options.get("activation") == "swiglu"
    transposes = [False] * variant.has("rowwise") + [True] * variant.has("columnwise")

    def quantize(x: torch.Tensor, amax: torch.Tensor | None) -> Any:
        if swiglu:
            x, gate = x.chunk(2, dim=-1)
            x = torch.nn.functional.silu(x) * gate
        sides = [x.t().contiguous() if transpose else x for transpose in transposes]
        if variant.has("row_scaled"):
            scales = per_tensor_amax_to_scale(x.abs().amax(-1, keepdim=True))
            return [scales, nvfp4_quantize(x, 16, scales)]
        if format == "nvfp4":
            scale = per_tensor_amax_to_scale(x.abs().max() if amax is None else amax)
            return [nvfp4_quantize(side, 16, scale) for side in sides]
        element, rounding = MX_FORMATS[format]
        return [to_mx(side, element, 32, rounding, swizzle) for side in sides]

    return quantize


def norm_quantizer(variant: Variant) -> Callable[..., Any]:
    """A function of `(amax, x, weight[, residual])`: PyTorch's RMSNorm, then the cast."""
    quantize = quantizer(variant)

    def quantize_norm(
        amax: torch.Tensor | None, x: torch.Tensor, weight: torch.Tensor, *residual: torch.Tensor
    ) -> Any:
        x = x + residual[0] if residual else x
        normalised = torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)
        return quantize(normalised, amax), x if residual else None

    return quantize_norm


def dequantizer(variant: Variant) -> Callable[..., torch.Tensor]:
    """A function of `(scale, data, amax)` that returns bf16."""
    format = variant.format

    def dequantize(scale: torch.Tensor, data: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        if format == "nvfp4":
            tensor_scale = per_tensor_amax_to_scale(amax)
            return NVFP4Tensor(data, scale, 16, torch.bfloat16, tensor_scale).dequantize()
        return to_dtype(data, scale, MX_FORMATS[format][0], 32, torch.bfloat16)

    return dequantize
