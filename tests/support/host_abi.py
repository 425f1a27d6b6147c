"""Calls of the C ABI on NumPy arrays, as a C++ program would make them."""

import ctypes

from mxcast._library import PATH

# TransformerEngine's numbers for types, and for a tensor's parameters.
FLOAT32, E4M3, E8M0 = 4, 7, 9
PARAMETERS = {"data": 0, "scale": 4}


def call(function, *tensors, loader=ctypes.CDLL):
    """Calls `function` on the default stream. A tensor maps parameters to an array and its type."""
    library, handles = loader(str(PATH)), []
    library.nvte_create_tensor.restype = ctypes.c_void_p
    for tensor in tensors:
        is_mxfp8 = "scale" in tensor
        handles.append(ctypes.c_void_p(library.nvte_create_tensor(int(is_mxfp8))))
        for name, (array, dtype) in tensor.items():
            basic = (ctypes.c_size_t * 18)(array.ctypes.data, dtype, *array.shape, *13 * [0], 2)
            library.nvte_set_tensor_param(ctypes.byref(handles[-1]), PARAMETERS[name], basic)
    getattr(library, function)(*handles, None)
    for handle in handles:
        library.nvte_destroy_tensor(handle)
