"""The activations, each as a value and a slope. The compiler drops the one that is not used.

Zeros stand for the elements outside the matrix, and must stay zeros. Every curve maps zero to zero
except the sigmoid, which is only ever multiplied by a gate.
"""

import math
from collections.abc import Callable

import cutlass
from cutlass import Float32

from . import _ptx as ptx

Curve = Callable[[Float32], tuple[Float32, Float32]]


def _relu(x: Float32) -> tuple[Float32, Float32]:
    return ptx.f32("max", x, 0.0), Float32(cutlass.select_(x > 0, Float32(1.0), Float32(0.0)))


def _squared_relu(x: Float32) -> tuple[Float32, Float32]:
    positive = ptx.f32("max", x, 0.0)
    return positive * positive, positive * 2.0


def _sigmoid(x: Float32) -> tuple[Float32, Float32]:
    value = ptx.f32("rcp.approx.ftz", ptx.f32("ex2.approx.ftz", x * -math.log2(math.e)) + 1.0)
    return value, value * (1.0 - value)


def _self_gated(x: Float32, z: Float32, dz: Float32 | float) -> tuple[Float32, Float32]:
    """`x * sigmoid(z)`, where `z` is a function of `x` with the slope `dz`."""
    sigmoid, slope = _sigmoid(z)
    return x * sigmoid, x * (slope * dz) + sigmoid


def _gelu(x: Float32) -> tuple[Float32, Float32]:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel when x is negative.
    linear, cubic = 2 * 0.79788456, 2 * 0.03567741
    return _self_gated(x, x * (linear + cubic * x * x), linear + 3 * cubic * x * x)


CURVES: dict[str, Curve] = {
    "relu": _relu,
    "srelu": _squared_relu,
    "sigmoid": _sigmoid,
    "silu": lambda x: _self_gated(x, x, 1.0),
    "qgelu": lambda x: _self_gated(x, x * 1.702, 1.702),
    "gelu": _gelu,
}
