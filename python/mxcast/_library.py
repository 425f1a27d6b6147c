"""Loads libmxcast.so, which C and C++ code in this process shares."""

from importlib import metadata
from pathlib import Path

import numpy as np
import tvm_ffi


def _find_library() -> Path:
    path = Path(__file__).parent / "lib" / "libmxcast.so"
    if not path.exists():
        # An editable install leaves the sources where they are, and the library in site-packages.
        path = Path(str(metadata.distribution("mxcast").locate_file("mxcast/lib/libmxcast.so")))
    return path


PATH = _find_library()

library = tvm_ffi.load_module(PATH)
"""Each `__tvm_ffi_<name>` export is the attribute `<name>`."""

__version__: str = library.version()


def _provide_data_ptr() -> None:
    """Registered kernels need `Tensor.data_ptr`, which the TVM-FFI that vLLM pins does not have.

    Its `Tensor` cannot be changed, but it can be told to make tensors of a subclass. Another
    library may have done so already, so ours extends the class that is in use.
    """
    current = type(tvm_ffi.from_dlpack(np.empty(0)))
    if not hasattr(current, "data_ptr"):
        members = {"__slots__": (), "data_ptr": lambda self: library.address(self)}
        tvm_ffi.core._set_class_tensor(type(current.__name__, (current,), members))


_provide_data_ptr()
