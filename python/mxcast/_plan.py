"""Everything about a call that its options and the input's shape decide, worked out once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ._frameworks import Array, Framework, Spec, dtype_name, framework_of
from ._groups import Grouping, Groups, Sizes, divide
from ._options import Storage, bind, checked, resolve_storage

NOOP_NEEDS_OUT = "noop cannot be combined with out=None: a call that is skipped has no result"


class Layout(NamedTuple):
    """What the buffers of a quantized tensor hold."""

    framework: Framework
    storage: Storage
    shape: tuple[int, ...]
    dtype: str
    grouping: Grouping


@dataclass(frozen=True, slots=True)
class Plan:
    """A native function, and the results that it needs allocated."""

    function: Callable[..., None]
    layout: Layout
    buffers: tuple[Spec | None, ...]
    dbias_shape: tuple[int, ...]
    workspace: Spec
    written: Callable[[Sequence[Array | None]], Sequence[Array]]
    """Picks, from all six buffers, those that are not None."""


@lru_cache(maxsize=4096, typed=True)
def make_plan(
    operation: str,
    framework: Framework,
    signature: tuple[Any, Any],
    grouping: Grouping,
    backward: bool,
    format: str,
    /,
    **options: object,
) -> Plan:
    """The plan of `operation` on an input whose shape and dtype are `signature`."""
    options["format"] = format
    shape, dtype = signature
    storage, data_dtype, scale_dtype = resolve_storage(**options)
    values, *buffers, dbias, workspace = (
        None if dimensions is None else tuple(dimensions)
        for dimensions in bind("shapes", **options)(tuple(shape), backward, *grouping)
    )
    assert values is not None and dbias is not None and workspace is not None
    dtypes = (data_dtype, scale_dtype, data_dtype, scale_dtype, "float32", "float32")
    return Plan(
        function=bind(operation, **options),
        layout=Layout(framework, storage, values, dtype_name(dtype), grouping),
        buffers=tuple(
            None if dimensions is None else framework.spec(dimensions, name)
            for dimensions, name in zip(buffers, dtypes, strict=True)
        ),
        dbias_shape=dbias,
        workspace=framework.spec(workspace, "float32"),
        written=itemgetter(*(index for index, each in enumerate(buffers) if each is not None)),
    )


def plan_call(
    operation: str,
    x: Array,
    grad: Array | None,
    group_sizes: Sizes,
    group_columns: Sizes,
    format: str,
    options: Mapping[str, object],
) -> tuple[Plan, Groups]:
    """The plan of `operation` on these arguments, and their groups."""
    framework = framework_of(x, "x")
    signature = framework.signature(x)
    if grad is not None:
        framework_of(grad, "grad").check(grad, "grad")
    groups = divide(framework, x, signature[0], group_sizes, group_columns)
    key = (operation, framework, signature, groups.grouping, grad is not None, format)
    try:
        return make_plan(*key, **options), groups
    except TypeError:
        checked({"format": format, **options})  # Names an option that cannot be hashed.
        raise


def dbias_specs(plan: Plan) -> tuple[Spec, Spec]:
    """The column sums, which have the input's dtype, and their workspace."""
    return plan.layout.framework.spec(plan.dbias_shape, plan.layout.dtype), plan.workspace
