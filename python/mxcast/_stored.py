"""Calls that read a quantized tensor."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ._frameworks import Array, Spec, float_name, write_values
from ._groups import NO_GROUPS, matrix
from ._options import bind
from ._plan import Layout, make_plan
from ._quantized import BUFFERS, Quantized, assemble, check_buffers, layout_of

# The attributes that each call reads.
_SIZES = ("group_sizes", "group_columns")
_ROWWISE = ("data", "scale", "amax", *_SIZES)
_COLUMNWISE = ("columnwise_data", "columnwise_scale", "columnwise_amax", "amax", *_SIZES)
_SCALES = ("scale", "columnwise_scale", *_SIZES)


def dequantize(
    q: Quantized, dtype: Any = None, *, columnwise: bool = False, out: Array | None = None
) -> Array:
    """The values that `q` stands for, in its framework and on its device.

    Args:
        q: The quantized tensor.
        dtype: float32, float16 or bfloat16, by name or as the framework's type. The default is the
            type of `out`, or else that of the cast's input.
        columnwise: Read the columnwise copy even though there is a rowwise one. A copy that
            `hadamard` rotated is rotated back.
        out: A contiguous tensor of shape `q.shape`. It is overwritten and returned.
    """
    layout = layout_of(q, "q")
    name = None if dtype is None else float_name(dtype)
    function = _decoder(layout, columnwise)
    if q._wrapped or q._groups is not NO_GROUPS:
        check_buffers(q, _COLUMNWISE if columnwise or not q.rowwise else _ROWWISE)
    inputs = (*q._buffers, *q._groups)
    if out is not None:
        return write_values(layout.framework, function, inputs, out, layout.shape, name)
    spec = layout.framework.spec(layout.shape, name or layout.dtype)
    return layout.framework.create(function, q._like(), inputs, (spec,))[0]


def swizzle(q: Quantized) -> Quantized:
    """`q` with new scales in the order that GEMMs read, or `q` itself if they already are.

    The result shares its data and amaxes with `q`.
    """
    return _with_order(q, swizzled=True)


def unswizzle(q: Quantized) -> Quantized:
    """`q` with new scales in compact order, or `q` itself if they already are.

    The result shares its data and amaxes with `q`.
    """
    return _with_order(q, swizzled=False)


def check_stored(q: Quantized) -> None:
    """Refuses `q` unless each of its copies could be dequantized."""
    check_buffers(q, (*BUFFERS, *_SIZES))
    function = bind("check_stored", **q._layout.storage._asdict())
    inputs = (*q._buffers, *q._groups, *matrix(q.shape))
    q._layout.framework.create(function, q._like(), inputs, ())


@lru_cache(maxsize=1024)
def _decoder(layout: Layout, columnwise: bool) -> Callable[..., None]:
    storage = layout.storage
    if columnwise:
        if not storage.columnwise:
            raise ValueError("columnwise is True: q has no columnwise copy")
        storage = storage._replace(rowwise=False)
    return bind("dequantize", **storage._asdict())


def _with_order(q: Quantized, *, swizzled: bool) -> Quantized:
    layout = layout_of(q, "q")
    framework, storage, shape, dtype, grouping = layout
    if storage.swizzle == swizzled:
        return q
    if q._wrapped or q._groups is not NO_GROUPS:
        check_buffers(q, _SCALES)
    storage = storage._replace(pad_scales=True)
    options = storage._asdict()
    format = options.pop("format")
    plan = make_plan("swizzle", framework, (shape, dtype), grouping, False, format, **options)
    inputs = (q.scale, q.columnwise_scale, *matrix(shape), *q._groups)
    specs: tuple[Spec | None, ...] = plan.buffers[1:4:2]
    if plan.is_ragged:
        # The sizes are not known here, but both orders need the same room.
        specs = tuple(
            framework.spec(tuple(scale.shape), spec[-1]) if spec and scale is not None else spec
            for spec, scale in zip(specs, (q.scale, q.columnwise_scale), strict=True)
        )
    scale, columnwise_scale = framework.create(plan.function, q._like(), inputs, specs)
    buffers = (q.data, scale, q.columnwise_data, columnwise_scale, q.amax, q.columnwise_amax)
    layout = layout._replace(storage=storage._replace(swizzle=swizzled))
    return assemble(layout, buffers, q._groups, q._wrapped)
