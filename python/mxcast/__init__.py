"""Casts tensors to MXFP8, NVFP4 and MXFP4, with TransformerEngine's bytes.

>>> q = mxcast.quantize(x, "nvfp4")
>>> y = mxcast.dequantize(q)
"""

from ._backends import (
    backends,
    jit_enabled,
    register_backend,
    set_jit_enabled,
    unregister_backend,
    use_backend,
)
from ._config import Config, OperationConfig
from ._dispatch import Dispatch, last_dispatch
from ._files import load, save
from ._library import __version__
from ._linear import linear
from ._norm import NormResult, quantize_norm
from ._quantize import quantize, quantize_backward
from ._quantized import Quantized
from ._slicing import concatenate
from ._stored import dequantize, swizzle, unswizzle
from ._unquantized import activate, activate_backward, amax, hadamard_transform

__all__ = [
    "Config",
    "Dispatch",
    "NormResult",
    "OperationConfig",
    "Quantized",
    "__version__",
    "activate",
    "activate_backward",
    "amax",
    "backends",
    "concatenate",
    "dequantize",
    "hadamard_transform",
    "jit_enabled",
    "last_dispatch",
    "linear",
    "load",
    "quantize",
    "quantize_backward",
    "quantize_norm",
    "register_backend",
    "save",
    "set_jit_enabled",
    "swizzle",
    "unregister_backend",
    "unswizzle",
    "use_backend",
]
