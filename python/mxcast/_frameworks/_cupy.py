"""CuPy. It has no FP8, so data and scales are uint8."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
import tvm_ffi

from ._base import Array, Framework, Spec, parse_device
from ._numpy import bits_and_name, numpy_dtype


def _export(value: Any) -> Any:
    if not isinstance(value, cupy.ndarray):
        FRAMEWORK.refuse_stranger(value)
        return value
    array, name = bits_and_name(value)
    # The cast joins CuPy's current stream, so -1 asks the export not to order it with another.
    tensor = tvm_ffi.from_dlpack(array.__dlpack__(stream=-1))
    return tensor if name is None else (tensor, name)


class CuPy(Framework):
    name = "CuPy"
    module = cupy

    def dtype(self, name: str) -> Any:
        return np.dtype(np.uint8) if name.startswith("float8") else numpy_dtype(name)

    def allocate(self, like: Array, specs: Sequence[Spec | None]) -> Sequence[Array]:
        with like.device:
            return [spec and cupy.empty(*spec) for spec in specs]

    def write(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        outputs: tuple[Array, ...],
    ) -> None:
        with like.device as device:
            stream = cupy.cuda.get_current_stream().ptr
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", device.id), stream):
                function(*map(_export, (*inputs, *outputs)))

    def device(self, tensor: Array) -> Any:
        return tensor.device

    def move(self, tensor: Array, device: Any, non_blocking: bool) -> Array:
        if not isinstance(device, cupy.cuda.Device):
            kind, ordinal = parse_device(device)
            if kind == "cpu":
                return self.to_numpy(tensor)
            device = cupy.cuda.Device(ordinal)
        if isinstance(tensor, cupy.ndarray) and tensor.device == device:
            return tensor
        with device:
            return cupy.array(self.as_bytes(tensor) if tensor.itemsize == 1 else tensor)

    def to_numpy(self, tensor: Array) -> Array:
        with tensor.device:
            return tensor.get()

    def using_device_of(self, like: Array) -> AbstractContextManager[object]:
        device: AbstractContextManager[object] = like.device
        return device


FRAMEWORK = CuPy()
