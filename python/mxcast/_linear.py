"""The product with a quantized weight."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ._frameworks import Array, Framework, Spec, check_tensor, framework_of, write_values
from ._groups import list_or_tensor, matrix
from ._library import library
from ._plan import Layout
from ._quantized import Quantized, check_buffers, layout_of

_ROWWISE = ("data", "scale", "amax")


class _Product(NamedTuple):
    """All that follows from the layouts of a call's operands."""

    function: Callable[..., None]
    shape: tuple[int, ...]
    """That of the result."""


def linear(
    x: Array | Quantized,
    w: Quantized,
    bias: Array | None = None,
    group_sizes: Sequence[int] | Array | None = None,
    out: Array | None = None,
) -> Array:
    """`x @ w.T + bias`, with the weight read where it is and never widened.

    Products are added up in float32, and the result is rounded once. It records no gradient.

    Args:
        x: `[..., K]` of bfloat16 or float16, or of float32 on the CPU. The result is `[..., N]` in
            that type. A `Quantized` gives what a block-scaled GEMM would, in the type of `out` or
            else in its own `dtype`.
        w: The weight, `[N, K]`. Experts are `[E, N, K]`, cast with `group_sizes=N`.
        bias: `[N]`, or `[E, N]` for experts, in the type of the result.
        group_sizes: For experts, how many rows of `x` each has; the rows are sorted by expert. A
            list must add up to all rows. An integer tensor on the device may stop short: the other
            rows of a new result are zeros, and those of `out` are left alone.
        out: A contiguous tensor of shape `[..., N]`. It is overwritten and returned.
    """
    w_layout = layout_of(w, "w")
    framework, w_parts = w_layout.framework, _parts(w)
    if isinstance(x, Quantized):
        owner, like, dtype, x_parts = x._layout.framework, x._like(), x.dtype, _parts(x)
        function, shape = _plan(w_layout, x.shape, x._layout)
    else:
        owner, like, x_parts = framework_of(x, "x"), x, (x,)
        x_shape, dtype = owner.signature(x)
        function, shape = _plan(w_layout, x_shape, None)
    if owner.name != framework.name:
        raise TypeError(f"x is of {owner}: it must be of {framework}, as w is")
    if bias is not None:
        check_tensor(bias, "bias")

    counts = list_or_tensor("group_sizes", group_sizes)
    may_stop_short = counts is not None and not isinstance(counts, list)
    if isinstance(counts, list):
        library.check_counts(counts, matrix(shape)[0])
        counts = framework.integers(counts, like)

    inputs = (*x_parts, *w_parts, bias, counts, may_stop_short and out is None)
    if out is not None:
        return write_values(framework, function, inputs, out, shape, None)
    return owner.create(function, like, inputs, (_result(owner, shape, dtype),))[0]


def _parts(q: Quantized) -> tuple[Any, ...]:
    """The arguments that stand for the rowwise copy of `q`."""
    if q._wrapped:
        check_buffers(q, _ROWWISE)
    buffers = q._buffers
    return buffers[0], buffers[1], buffers[4], *q._groups


@lru_cache(maxsize=4096)
def _plan(w: Layout, x_shape: Sequence[int], x: Layout | None) -> _Product:
    function = _bind(w, x)
    members = w.grouping[0] or 1
    return _Product(function, (*x_shape[:-1], matrix(w.shape)[0] // members))


@lru_cache(maxsize=1024)
def _bind(w: Layout, x: Layout | None) -> Callable[..., None]:
    x_layout = (None, ()) if x is None else (x.storage._asdict(), x.shape)
    function: Callable[..., None] = library.bind_linear(w.storage._asdict(), w.shape, *x_layout)
    return function


@lru_cache(maxsize=4096)
def _result(framework: Framework, shape: tuple[int, ...], dtype: Any) -> Spec:
    return framework.spec(shape, dtype)
