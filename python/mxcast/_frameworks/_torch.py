"""PyTorch. TVM-FFI reads its tensors and its current stream natively."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import tvm_ffi

from ._base import Array, Framework, Spec, dtype_name

# The allocators of Inductor's generated code. They skip the dispatcher, and cost far less than
# `torch.empty`. They are private, so a release may lack them.
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_empty_on_cpu = getattr(_guards, "_empty_strided_cpu", None)
_empty_on_current_gpu = getattr(_guards, "_empty_strided_cuda", None)
_current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


def _version_bumper() -> Callable[[Sequence[torch.Tensor]], None]:
    """What tells autograd that tensors were overwritten. The private function costs least."""
    try:
        bump: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version
        bump(())
    except (AttributeError, TypeError):
        return _bump_each
    return bump


def _bump_each(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


def _is_exportable(dtype: torch.dtype) -> bool:
    try:
        tvm_ffi.from_dlpack(torch.zeros(1, dtype=torch.uint8, device="cpu").view(dtype))
    except (BufferError, RuntimeError):
        return False
    return True


# Old releases have FP8 but no DLPack code for it, unless TVM-FFI could compile its own exporter.
_NARROW = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2")
_NARROW_DTYPES = {getattr(torch, name) for name in _NARROW if hasattr(torch, name)}
_UNEXPORTABLE = {dtype for dtype in _NARROW_DTYPES if not _is_exportable(dtype)}


def _export(value: Any) -> Any:
    """A tensor that DLPack cannot carry as its bytes, with the name of its dtype if that is FP8.

    The bytes are still PyTorch's tensor, from which TVM-FFI learns the current stream.
    """
    if not isinstance(value, torch.Tensor) or value.dtype not in _UNEXPORTABLE:
        return value
    bits, name = value.view(torch.uint8), dtype_name(value.dtype)
    return (bits, name) if name.startswith("float8") else bits


def _signature(tensor: torch.Tensor, name: str = "a tensor") -> tuple[Any, Any]:
    if tensor.is_neg():
        # Its memory holds the opposite values, and DLPack has no way to say so.
        raise TypeError(f"{name} is negated lazily, as z.conj().imag is: pass its resolve_neg()")
    offset = tensor.storage_offset()
    if offset and tensor.data_ptr() == offset * tensor.itemsize:
        # Its storage is null, which the core cannot see once the offset is added.
        _check_dense(tensor)
        raise TypeError(
            f"{name} of shape {tuple(tensor.shape)} has no memory of its own: "
            "it is fake, freed or a wrapper; pass the plain tensor that holds its values"
        )
    return tensor.shape, tensor.dtype


class PyTorch(Framework):
    name = "PyTorch"
    module = torch
    signature = staticmethod(_signature)
    check = staticmethod(_signature)
    mark_overwritten = staticmethod(_version_bumper())

    def dtype(self, name: str) -> Any:
        return getattr(torch, name, torch.uint8)

    def spec(self, shape: tuple[int, ...], dtype: Any) -> Spec:
        return shape, _row_major_strides(shape), self.dtype(dtype_name(dtype))

    def allocate(self, like: Array, specs: Sequence[Spec | None]) -> Sequence[Array]:
        if like.is_cuda:
            empty = _empty_on_current_gpu if like.get_device() == _current_gpu() else None
        else:
            empty = _empty_on_cpu if like.is_cpu else None
        if empty is None:
            return [spec and _empty(like.device, *spec) for spec in specs]
        return [spec and empty(*spec) for spec in specs]

    def write(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        outputs: tuple[Array, ...],
    ) -> None:
        arguments = inputs + outputs  # Unpacking both would go through a list.
        try:
            function(*(map(_export, arguments) if _UNEXPORTABLE else arguments))
        except (BufferError, RuntimeError):
            for each in arguments:
                if isinstance(each, torch.Tensor):
                    _check_dense(each)
            raise

    def picklable(self, tensor: Array) -> Array:
        return tensor.view(torch.uint8) if tensor.dtype in _NARROW_DTYPES else tensor

    def device(self, tensor: Array) -> Any:
        return tensor.device

    def move(self, tensor: Array, device: Any, non_blocking: bool) -> Array:
        if not isinstance(device, str | int | torch.device):
            raise TypeError(f"device is {device!r}: it must be a torch.device or the name of one")
        # PyTorch cannot copy all of its narrow types.
        bits = self.picklable(tensor)
        moved = bits.to(torch.device(device), non_blocking=non_blocking)
        return tensor if moved is bits else moved.view(tensor.dtype)

    def to_numpy(self, tensor: Array) -> Array:
        _check_dense(tensor)
        return tensor.numpy(force=True)

    def from_numpy(self, array: Array) -> Array:
        return torch.from_numpy(array)

    def zeros(self, like: Array, shape: Sequence[int], dtype: Any) -> Array:
        return like.new_zeros(tuple(shape), dtype=dtype)


@lru_cache(maxsize=4096)
def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _empty(device: torch.device, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    # The deterministic mode fills new tensors, and has no value to fill FP4 with.
    stand_in = torch.uint8 if dtype.itemsize == 1 else dtype
    return torch.empty_strided(shape, strides, dtype=stand_in, device=device).view(dtype)


def _check_dense(tensor: torch.Tensor) -> None:
    """Explains why PyTorch would not export `tensor`."""
    if tensor.is_meta:
        found, cure = "is on the meta device and has no values", "one on the CPU or a CUDA device"
    elif tensor.layout != torch.strided:
        found, cure = f"has layout {tensor.layout}", "a dense one, such as tensor.to_dense()"
    elif tensor.is_quantized:
        found, cure = f"has dtype {tensor.dtype}", "tensor.dequantize()"
    else:
        return
    raise TypeError(f"a tensor of shape {tuple(tensor.shape)} {found}: pass {cure}") from None


FRAMEWORK = PyTorch()
