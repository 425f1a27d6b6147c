"""JAX. Its arrays are immutable, and it shows its stream only to traced code.

An eager call therefore waits for its inputs, and for its own work. A traced call becomes a
callback, which runs on XLA's buffers and stream.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tvm_ffi

from .._groups import Groups
from .._library import library
from .._quantized import Quantized, assemble
from ._base import Array, Framework, Spec, parse_device
from ._numpy import numpy_dtype


class Jax(Framework):
    name = "JAX"
    module = jnp

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def allocate(self, like: Array, specs: Sequence[Spec | None]) -> Sequence[Array]:
        device = None if isinstance(like, jax.core.Tracer) else _device_of(like)
        return [spec and jnp.zeros(*spec, device=device) for spec in specs]

    def write(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        outputs: tuple[Array, ...],
    ) -> None:
        raise TypeError(
            "out cannot be combined with JAX arrays: they are immutable, so all results are new"
        )

    def create(
        self,
        function: Callable[..., None],
        like: Array,
        inputs: tuple[Any, ...],
        specs: Sequence[Spec | None],
    ) -> Sequence[Array]:
        for each in inputs:
            if not isinstance(each, jax.Array | jax.core.Tracer):
                self.refuse_stranger(each)
        if not any(map(_is_traced, inputs)):
            outputs = self.allocate(like, specs)
            # Inside a trace, even the results of constants are tracers.
            if not any(map(_is_traced, outputs)):
                _run_eagerly(function, _device_of(like), (*inputs, *outputs))
                return outputs
        return _trace(function, inputs, specs)

    def integers(self, values: list[int], like: Array) -> Array:
        return jnp.asarray(values, device=None if _is_traced(like) else _device_of(like))

    def device(self, tensor: Array) -> Any:
        return tensor.device

    def move(self, tensor: Array, device: Any, non_blocking: bool) -> Array:
        if not isinstance(device, jax.Device):
            kind, ordinal = parse_device(device)
            devices = jax.local_devices(backend=kind)
            if (ordinal or 0) >= len(devices):
                raise ValueError(f"device is {device!r}: JAX has {len(devices)} of that kind")
            device = devices[ordinal or 0]
        return jax.device_put(tensor, device)

    def to_numpy(self, tensor: Array) -> Array:
        return np.asarray(tensor)

    def from_numpy(self, array: Array) -> Array:
        return self.move(array, "cpu", non_blocking=False)

    def is_traced(self, tensor: Array) -> bool:
        return _is_traced(tensor)


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _device_of(array: Array) -> Any:
    devices = array.devices()
    if len(devices) != 1:
        raise ValueError(
            f"an array is on {len(devices)} devices: cast each shard, under jax.shard_map"
        )
    return next(iter(devices))


def _run_eagerly(function: Callable[..., None], device: Any, arguments: Sequence[Any]) -> None:
    jax.block_until_ready([each for each in arguments if isinstance(each, jax.Array)])
    if device.platform == "cpu":
        function(*arguments)
        return
    ordinal = device.local_hardware_id
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", ordinal), 0):
        function(*arguments)
    library.synchronize(ordinal)


def _trace(
    function: Callable[..., None], inputs: Sequence[Any], specs: Sequence[Spec | None]
) -> Sequence[Array]:
    from jax.experimental.buffer_callback import buffer_callback

    kinds = (jax.core.Tracer, jax.Array, np.ndarray)
    arrays = {index: each for index, each in enumerate(inputs) if isinstance(each, kinds)}
    constants = [None if index in arrays else each for index, each in enumerate(inputs)]

    def callback(context: Any, outputs: Sequence[Any], buffers: dict[int, Any]) -> None:
        arguments = [buffers.get(index, each) for index, each in enumerate(constants)]
        device = tvm_ffi.device(*next(iter(buffers.values())).__dlpack_device__())
        stream = context.stream if device.type == "cuda" else 0
        with tvm_ffi.use_raw_stream(device, stream):
            function(*arguments, *outputs)

    results = [spec and jax.ShapeDtypeStruct(*spec) for spec in specs]
    outputs: Sequence[Array] = buffer_callback(callback, results, vmap_method="sequential")(arrays)
    return outputs


def _flatten(q: Quantized) -> tuple[tuple[Any, ...], Any]:
    return (*q._buffers, q._groups.rows, q._groups.columns), q._layout


def _unflatten(layout: Any, leaves: Sequence[Any]) -> Quantized:
    *buffers, rows, columns = leaves
    return assemble(layout, buffers, Groups(layout.grouping[0], rows, columns))


jax.tree_util.register_pytree_node(Quantized, _flatten, _unflatten)

FRAMEWORK = Jax()
