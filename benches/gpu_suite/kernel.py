"""Compiles and launches the small CUDA kernels that measure a GPU's limits."""

import ctypes
import functools
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

THREADS_PER_BLOCK = 256


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"the kernel that measures the limit failed: {status!r}")
    return values[0] if values else None


def cubin(source: bytes, major: int, minor: int) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source, b"limit.cu", 0, [], []))
    _checked(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_%d%d" % (major, minor)]))
    image = b" " * _checked(nvrtc.nvrtcGetCUBINSize(program))
    _checked(nvrtc.nvrtcGetCUBIN(program, image))
    return image


@functools.cache
def _function(source: bytes) -> Any:
    image = ctypes.create_string_buffer(cubin(source, *torch.cuda.get_device_capability()))
    module = _checked(driver.cuModuleLoadData(ctypes.addressof(image)))
    return _checked(driver.cuModuleGetFunction(module, b"limit"))


def launch(source: bytes, blocks: int, *arguments: torch.Tensor | int) -> None:
    """Queues the function `limit` of `source` on the current stream. An int is a `size_t`."""
    values = tuple(each if isinstance(each, int) else each.data_ptr() for each in arguments)
    types = tuple(ctypes.c_size_t if isinstance(a, int) else ctypes.c_void_p for a in arguments)
    grid, block = (blocks, 1, 1), (THREADS_PER_BLOCK, 1, 1)
    queue = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    _checked(driver.cuLaunchKernel(_function(source), *grid, *block, 0, queue, (values, types), 0))
