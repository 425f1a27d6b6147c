"""The bundled backend, `"cutedsl"`: MXFP8 and NVFP4 kernels written in NVIDIA's CuTeDSL.

The dispatcher asks `factory` by itself while the JIT switch is on. The compiler is imported only
when there is a kernel to compile.
"""

from __future__ import annotations

import importlib.util
import threading
from typing import TYPE_CHECKING

from ._variant import variant_of

if TYPE_CHECKING:
    from tvm_ffi import Function

    from mxcast._config import Config, OperationConfig

__all__ = ["factory"]

# The compiler is not thread-safe. A thread that waits here does not hold the GIL.
_compiling = threading.Lock()


def factory(config: Config | OperationConfig) -> Function | None:
    """The native kernel for `config`, or None if this backend has none.

    `config` may be of either protocol, and the kernel takes that protocol's arguments.
    Raises `ImportError` if CuTeDSL is not installed, and `RuntimeError` if it cannot compile.
    """
    variant = variant_of(config)
    if variant is None:
        return None
    if importlib.util.find_spec("cutlass") is None:
        raise ImportError("CuTeDSL is not installed: pip install 'mxcast[cutedsl]'")
    with _compiling:
        from . import _compile

        return _compile.kernel(variant) if variant.arch == _compile.process_arch() else None
