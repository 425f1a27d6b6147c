"""Runs this backend on every GPU, and compares with the CPU. It needs no GPU framework."""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import mxcast
from mxcast._quantized import BUFFERS

# A format, the input's columns, and options. The activations are those that give exact bytes, and
# the last result is also dequantized.
_CASTS: list[tuple[str, int, dict[str, Any]]] = [
    ("mxfp8", 208, {}),
    ("mxfp8_e5m2", 208, {"columnwise": True, "swizzle": True}),
    ("mxfp8", 208, {"activation": "srelu"}),
    ("nvfp4", 208, {}),
    ("mxfp8", 416, {"activation": "sreglu"}),
]
_DLPACK_CUDA = 2


class Outcome(NamedTuple):
    where: str
    text: str
    failed: bool = False


class _DeclinedError(Exception):
    """The backend has no kernels for this GPU, which is no fault."""


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int), ("ordinal", ctypes.c_int))


class _Gpu:
    """One device, made current through the driver."""

    def __init__(self, driver: ctypes.CDLL, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self.call("cuDeviceGet", ctypes.byref(device), ordinal)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} returned CUDA error {status}")


class _Pinned:
    """A zeroed array that both processors can reach, and that DLPack presents as the GPU's.

    It lives as long as the process.
    """

    def __init__(self, gpu: _Gpu, like: Any) -> None:
        address = ctypes.c_void_p()
        gpu.call("cuMemAllocHost_v2", ctypes.byref(address), ctypes.c_size_t(like.nbytes))
        memory = (ctypes.c_char * like.nbytes).from_address(address.value or 0)
        dtype = np.uint8 if like.itemsize == 1 else like.dtype
        self.array, self.ordinal = np.ndarray(like.shape, dtype, memory), gpu.ordinal
        self.shape = like.shape
        self.array.fill(0)

    def __dlpack__(self, **_: object) -> object:
        capsule = self.array.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0]
        tensor.type, tensor.ordinal = self.__dlpack_device__()
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.ordinal


def run() -> Iterator[Outcome]:
    """One outcome for each GPU. It leaves the JIT switch on."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        pass
    else:
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(count))
    if count.value == 0:
        yield Outcome("", "not tested, since there is no GPU")
    for ordinal in range(count.value):
        where = f" on cuda:{ordinal}"
        try:
            yield Outcome(where, _test(_Gpu(driver, ordinal)))
        except _DeclinedError as reason:
            yield Outcome(where, f"not used: {reason}")
        except RuntimeError as error:
            yield Outcome(where, str(error), failed=True)


def _test(gpu: _Gpu) -> str:
    for format, cols, options in _CASTS:
        values = np.random.default_rng(0).normal(size=(161, cols)).astype(np.float16)
        cpu, ours = _test_cast(gpu, values, format, options)
    _test_dequantize(gpu, cpu, ours)
    return f"{len(_CASTS) + 1} kernels give the CPU's bytes"


def _test_cast(
    gpu: _Gpu, values: Any, format: str, options: dict[str, Any]
) -> tuple[mxcast.Quantized, mxcast.Quantized]:
    """Returns the CPU's result and the GPU's."""
    x = _Pinned(gpu, values)
    x.array[...] = values
    mxcast.set_jit_enabled(False)
    cpu = mxcast.quantize(values, format, **options)
    parts = {name: getattr(cpu, name) for name in BUFFERS if getattr(cpu, name) is not None}
    buffers: dict[str, Any] = {name: _Pinned(gpu, part) for name, part in parts.items()}
    out = mxcast.Quantized(format, cpu.shape, cpu.dtype, swizzle=cpu.swizzle, **buffers)
    mxcast.set_jit_enabled(True)
    mxcast.quantize(x, format, out=out, **options)
    _wait_for_our_kernel(gpu)
    for name, part in parts.items():
        if buffers[name].array.tobytes() != part.tobytes():
            raise RuntimeError(f"{name} of {format} with {options} differs from the CPU's")
    return cpu, out


def _test_dequantize(gpu: _Gpu, cpu: mxcast.Quantized, ours: mxcast.Quantized) -> None:
    mxcast.set_jit_enabled(False)
    expected = mxcast.dequantize(cpu)
    out = _Pinned(gpu, expected)
    mxcast.set_jit_enabled(True)
    mxcast.dequantize(ours, out=out)
    _wait_for_our_kernel(gpu)
    if out.array.tobytes() != expected.tobytes():
        raise RuntimeError(f"dequantized {cpu.format} differs from the CPU's")


def _wait_for_our_kernel(gpu: _Gpu) -> None:
    """Waits for the last call, and raises unless this backend served it."""
    gpu.call("cuCtxSynchronize")
    dispatch = mxcast.last_dispatch()
    assert dispatch is not None
    if dispatch.backend != "cutedsl":
        error = _DeclinedError if "cutedsl: declined" in dispatch.reason else RuntimeError
        raise error(dispatch.reason)
