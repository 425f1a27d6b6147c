"""mxcast inside PyTorch: traceable operators, packed models, and quantization-aware training.

An eager cast needs none of this, since `mxcast.quantize` takes PyTorch's tensors as they are.
"""

from ._casts import dequantize, fake_quantize, quantize, quantize_backward, quantize_norm
from ._emulate import emulate_linears, restore_linears
from ._export import export
from ._linear import EmulatedLinear
from ._load import load_model
from ._pack import quantize_linears
from ._packed import PackedLinear
from ._product import linear
from ._pytree import register_pytree
from ._torchao import to_torchao

__all__ = [
    "EmulatedLinear",
    "PackedLinear",
    "dequantize",
    "emulate_linears",
    "export",
    "fake_quantize",
    "linear",
    "load_model",
    "quantize",
    "quantize_backward",
    "quantize_linears",
    "quantize_norm",
    "register_pytree",
    "restore_linears",
    "to_torchao",
]
