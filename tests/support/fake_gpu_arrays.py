"""NumPy arrays that claim to be on a GPU, for a process under tests/fake-cuda/run."""

import contextlib
import ctypes

import numpy as np
import tvm_ffi

from mxcast._frameworks import FRAMEWORKS, Framework

DLPACK_CUDA = 2
STREAM = 0x5EED0

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GpuArray(np.ndarray):
    def __array_finalize__(self, source):
        self.ordinal = getattr(source, "ordinal", 0)


def on_gpu(array, ordinal=0):
    array = array.view(GpuArray)
    array.ordinal = ordinal
    return array


def export(value):
    if not isinstance(value, GpuArray):
        return value
    capsule = value.__dlpack__()
    # The device follows the data pointer in a DLTensor.
    device = (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)
    device[:] = DLPACK_CUDA, value.ordinal
    return tvm_ffi.from_dlpack(capsule)


class FakeGpu(Framework):
    name = "fake GPU"

    def dtype(self, name):
        return np.dtype(name if name in ("float32", "float16") else np.uint8)

    def allocate(self, like, specs):
        return [spec and on_gpu(np.full(spec[0], 77, spec[1]), like.ordinal) for spec in specs]

    def write(self, function, like, inputs, outputs):
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", like.ordinal), STREAM):
            function(*map(export, (*inputs, *outputs)))

    def device(self, tensor):
        return f"cuda:{tensor.ordinal}"

    def move(self, tensor, device, non_blocking):
        return on_gpu(tensor.copy(), int(device.removeprefix("cuda:")))

    def to_numpy(self, tensor):
        return np.asarray(tensor)


FRAMEWORKS[GpuArray] = FakeGpu()


def current_device():
    ordinal = ctypes.c_int()
    return (
        None if ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(ordinal)) else ordinal.value
    )


@contextlib.contextmanager
def capture(stream=STREAM):
    """Captures a stream of device 0, which must end well. Gives a function that replays it."""
    cuda, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream)
    context, graph = ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    try:
        yield lambda: cuda.cuGraphLaunch(graph, stream)
    finally:
        assert cuda.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
