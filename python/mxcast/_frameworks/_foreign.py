"""DLPack tensors of any other library. They are read in place, and results are NumPy's."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi

from ._base import DLPACK_CPU, Array, Spec
from ._numpy import NumPy


def _signature(tensor: Array) -> tuple[Any, Any]:
    view = tvm_ffi.from_dlpack(tensor)
    return view.shape, str(view.dtype)


class Foreign(NumPy):
    signature = staticmethod(_signature)

    def allocate(self, like: Array, specs: Sequence[Spec | None]) -> Sequence[Array]:
        device = tvm_ffi.from_dlpack(like).device
        if device.type != "cpu":
            raise TypeError(
                f"a {type(like).__name__} is on {device}, where mxcast cannot allocate its like: "
                "pass torch.from_dlpack(x) or cupy.from_dlpack(x), which copy nothing"
            )
        return super().allocate(like, specs)

    def device(self, tensor: Array) -> Any:
        kind, ordinal = tensor.__dlpack_device__()
        return "cpu" if kind == DLPACK_CPU else str(tvm_ffi.device(kind, ordinal))

    def move(self, tensor: Array, device: Any, non_blocking: bool) -> Array:
        return super().move(self.to_numpy(tensor), device, non_blocking)


FRAMEWORK = Foreign()
