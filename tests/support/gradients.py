"""Checks of `mxcast.torch.linear` that the CPU and the GPU share."""

import torch

import mxcast
import mxcast.torch

from .torch_bytes import normal

#: The weight's shape, its format, and the options of its cast.
WEIGHTS = [
    ((300, 72), "nvfp4", {}),
    ((300, 72), "nvfp4", {"swizzle": True, "row_scaled": True}),
    ((300, 72), "nvfp4", {"scale_bound": 256, "four_over_six": "mse"}),
    ((300, 71), "mxfp8", {"swizzle": True}),
    ((4, 140, 72), "nvfp4", {"group_sizes": 140}),
    ((4, 140, 72), "nvfp4", {"group_sizes": 140, "row_scaled": True}),
    ((4, 140, 72), "mxfp4", {"group_sizes": 140, "swizzle": True}),
]
COUNTS = [3, 0, 2, 5]


def operands(shape, format, options, dtype, device):
    """The arguments of `linear`. The rows of the weight differ in size."""
    weight = normal(*shape) * normal(*shape[:-1], 1, seed=1).exp()
    w = mxcast.quantize(weight.to(device), format, **options)
    x = normal(2, sum(COUNTS) // 2, shape[-1], dtype=dtype, seed=2).to(device).requires_grad_()
    bias = normal(*shape[:-1], dtype=dtype, seed=3).to(device).requires_grad_()
    return x, w, bias, torch.tensor(COUNTS, device=device) if len(shape) == 3 else None


def check_with_gradients(linear, x, w, bias, counts):
    """Compares the result and its gradients with autograd's, in float64."""
    y = linear(x, w, bias, counts)
    grad = normal(*y.shape, dtype=y.dtype, seed=4).to(y.device)
    found = y, *torch.autograd.grad(y, (x, bias), grad)

    x, bias = (each.detach().double().requires_grad_() for each in (x, bias))
    weights, biases = mxcast.dequantize(w, "float32").double(), bias
    if counts is not None:
        weights, biases = (
            each.repeat_interleave(counts, 0).unflatten(0, x.shape[:-1]) for each in (weights, bias)
        )
    exact = (weights @ x[..., None])[..., 0] + biases
    expected = exact, *torch.autograd.grad(exact, (x, bias), grad.double())
    tolerance = max(2 * torch.finfo(y.dtype).eps, 2**-15)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (y.dtype, theirs.shape)
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
