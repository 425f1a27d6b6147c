"""The interface of a framework."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from .._options import bind

Array: TypeAlias = Any
"""A tensor of any framework."""

Spec: TypeAlias = tuple[Any, ...]
"""A tensor to allocate: its shape first and its dtype last, as the framework spells them."""

FLOATS = ("float32", "float16", "bfloat16")
DLPACK_CPU = 1


@lru_cache(maxsize=256)
def dtype_name(dtype: Any) -> str:
    """The name of any framework's dtype, without its module."""
    if isinstance(dtype, type | np.dtype):
        return str(np.dtype(dtype).name)
    return str(dtype).rpartition(".")[2]


def float_name(dtype: Any) -> str:
    """The name of the `dtype` argument."""
    name = dtype_name(dtype) if dtype.__hash__ else None
    if name is None or name not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}: it must be one of {', '.join(FLOATS)}")
    return name


def parse_device(device: Any) -> tuple[str, int | None]:
    """The kind and the ordinal of a device that is given by name."""
    if not (match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device))):
        raise ValueError(f"device is {device!r}: it must be 'cpu', 'cuda' or such as 'cuda:1'")
    return match[1], None if match[2] is None else int(match[2])


class Framework(ABC):
    """Runs native functions on one library's tensors.

    A native function takes its inputs, then its outputs. `like` is a tensor on their device.
    """

    name: str

    module: Any
    """The module that has the library's `concatenate` and `broadcast_to`."""

    signature: Callable[[Array], tuple[Any, Any]] = attrgetter("shape", "dtype")
    """The shape and dtype of a tensor, both hashable. It refuses one that would be misread."""

    check: Callable[[Array, str], object] = staticmethod(lambda tensor, name: None)
    """Refuses a tensor that would be misread, as `signature` does. Errors call it `name`."""

    mark_overwritten: Callable[[Sequence[Array]], None] = staticmethod(lambda tensors: None)
    """Tells the library that a call has written these tensors of the caller's."""

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def dtype(self, name: str) -> Any:
        """The type called `name`, or uint8 for a quantized type that the library lacks."""

    @abstractmethod
    def allocate(self, like: Array, specs: Sequence[Spec | None]) -> Sequence[Array]:
        """An uninitialised tensor for each spec, and None for each None."""

    @abstractmethod
    def write(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        outputs: tuple[Array, ...],
    ) -> None:
        """Calls `function` in the order of the library's current stream."""

    def create(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        specs: Sequence[Spec | None],
    ) -> Sequence[Array]:
        """As `write`, into new outputs, which it returns."""
        outputs = tuple(self.allocate(like, specs))
        self.write(function, like, inputs, outputs)
        return outputs

    def picklable(self, tensor: Array) -> Array:
        """`tensor`, or a view of its bytes if the library cannot pickle its dtype."""
        return tensor

    def refuse_stranger(self, value: object) -> None:
        """Refuses `value`, which is not this library's, if it is a tensor on a GPU.

        It would be ordered on a stream of its own, and PyTorch's would move the whole call there.
        """
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != DLPACK_CPU:
            raise TypeError(
                f"an argument is a {type(value).__module__}.{type(value).__name__}: "
                f"the GPU tensors of this call must all be of {self}"
            )

    def spec(self, shape: tuple[int, ...], dtype: Any) -> Spec:
        """The spec of a tensor with this shape and dtype."""
        return shape, self.dtype(dtype_name(dtype))

    def integers(self, values: list[int], like: Array) -> Array:
        """A tensor of `values`. Kernel arguments carry them, so a CUDA graph can record this."""
        spec = self.spec((len(values),), "int64")
        return self.create(bind("store_sizes"), like, (values,), (spec,))[0]

    @abstractmethod
    def device(self, tensor: Array) -> Any:
        """Where `tensor` is, as the library spells it."""

    @abstractmethod
    def move(self, tensor: Array, device: Any, non_blocking: bool) -> Array:
        """`tensor` on `device`. CuPy and NumPy stand in for each other where one cannot go."""

    @abstractmethod
    def to_numpy(self, tensor: Array) -> Array:
        """`tensor`, whose dtype NumPy has, on the host. This waits for its device."""

    def from_numpy(self, array: Array) -> Array:
        """`array` as the library's tensor on the CPU, if it has such tensors."""
        return array

    def as_bytes(self, tensor: Array) -> Array:
        """A view of data or scales as uint8, on which every operation works."""
        return tensor.view(self.dtype("uint8"))

    def zeros(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        """Zeros on the device of `like`."""
        return self.module.zeros_like(like, dtype=dtype, shape=tuple(shape))

    def using_device_of(self, like: Array) -> AbstractContextManager[object]:
        """The context in which the functions of `module` work on the device of `like`."""
        return nullcontext()

    def is_traced(self, tensor: Array) -> bool:
        """Whether `tensor` stands for values that do not exist yet."""
        return False
