"""NumPy, with the types of ml_dtypes if it is installed."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._base import Array, Framework, Spec, dtype_name, parse_device

try:
    import ml_dtypes
except ImportError:
    ml_dtypes = None


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The type called `name` in NumPy or ml_dtypes, or uint8 for a quantized type in neither."""
    if name.startswith(("float8", "float4")):
        return np.dtype(getattr(ml_dtypes, name, np.uint8))
    if name == "bfloat16" and ml_dtypes is None:
        raise TypeError("dtype is bfloat16, which NumPy lacks: pip install ml_dtypes")
    return np.dtype(name if name.startswith(("float", "int", "bfloat")) else np.uint8)


def bits_and_name(array: Array) -> tuple[Array, str | None]:
    """An array that DLPack can carry, and the name of its true dtype if that is ml_dtypes'."""
    dtype = array.dtype
    if dtype.isbuiltin == 2 and dtype.itemsize <= 2:
        # The bits keep their byte order, so that DLPack refuses a foreign one.
        bits = np.dtype(np.int16).newbyteorder(dtype.byteorder) if dtype.itemsize == 2 else np.uint8
        return array.view(bits), dtype_name(dtype)
    return array, None


def _export(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    array, name = bits_and_name(value)
    if not array.flags.writeable:
        array = _seemingly_writable(array)
    return array if name is None else (array, name)


def _seemingly_writable(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A view of a read-only input. The DLPack version that TVM-FFI asks for cannot mark one."""
    interface = array.__array_interface__
    interface = {**interface, "data": (interface["data"][0], False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


class NumPy(Framework):
    name = "NumPy"
    module = np

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def allocate(self, like: Array, specs: Sequence[Spec | None]) -> Sequence[Array]:
        return [spec and np.empty(*spec) for spec in specs]

    def write(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        outputs: tuple[Array, ...],
    ) -> None:
        if any(isinstance(each, np.ndarray) and not each.flags.writeable for each in outputs):
            raise ValueError("out is read-only: an output must be writable")
        arguments = (*inputs, *outputs)
        try:
            function(*map(_export, arguments))
        except BufferError as error:
            arrays = (each for each in arguments if isinstance(each, np.ndarray))
            culprit = next(filter(_is_unexportable, arrays), None)
            if culprit is None:
                raise
            raise TypeError(
                f"an array has dtype {culprit.dtype} and strides {culprit.strides}, which DLPack "
                "cannot describe: pass numpy.ascontiguousarray(array, dtype='float32')"
            ) from error

    def device(self, tensor: Array) -> Any:
        return "cpu"

    def move(self, tensor: Array, device: Any, non_blocking: bool) -> Array:
        is_cupys = type(device).__module__.startswith("cupy")
        if not is_cupys and parse_device(device)[0] == "cpu":
            return tensor
        try:
            cupy = importlib.import_module("._cupy", __package__).FRAMEWORK
        except ImportError as error:
            raise ValueError(
                f"device is {device!r}: NumPy's arrays move to a GPU as CuPy's, so install CuPy"
            ) from error
        return cupy.move(tensor, device, non_blocking)

    def to_numpy(self, tensor: Array) -> Array:
        return tensor if isinstance(tensor, np.ndarray) else np.from_dlpack(tensor)

    def as_bytes(self, tensor: Array) -> Array:
        return self.to_numpy(tensor).view(np.uint8)


def _is_unexportable(array: np.ndarray[Any, Any]) -> bool:
    try:
        _seemingly_writable(bits_and_name(array)[0]).__dlpack__()
    except BufferError:
        return True
    return False


FRAMEWORK = NumPy()
