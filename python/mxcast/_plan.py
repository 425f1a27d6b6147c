"""Everything about a call that its options and the input's shape decide, worked out once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from ._frameworks import FRAMEWORKS, Array, Framework, Spec, dtype_name, framework_of
from ._groups import NO_GROUPING, NO_GROUPS, Grouping, Groups, Sizes, divide
from ._options import GROUP_ALIGN, Storage, bind, checked, resolve_storage

NOOP_NEEDS_OUT = "noop cannot be combined with out=None: a call that is skipped has no result"


class Layout(NamedTuple):
    """What the buffers of a quantized tensor hold."""

    framework: Framework
    storage: Storage
    shape: tuple[int, ...]
    dtype: str
    grouping: Grouping


def make_layout(
    framework: Framework, storage: Storage, shape: tuple[int, ...], dtype: str, grouping: Grouping
) -> Layout:
    """A layout. It keeps `group_align` only if rows vary, for otherwise it means nothing."""
    if not grouping[1]:
        storage = storage._replace(group_align=GROUP_ALIGN)
    return Layout(framework, storage, shape, dtype, grouping)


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
    is_ragged: bool
    """Whether the room that a group's scales need depends on its sizes."""
    scales_fit: bool = False
    """Whether `buffers` has just that room, and not room for any sizes."""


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
    is_ragged, *shapes = bind("shapes", **options)(tuple(shape), backward, *grouping)
    values, *buffers, dbias, workspace = (None if each is None else tuple(each) for each in shapes)
    assert values is not None and dbias is not None and workspace is not None
    dtypes = (data_dtype, scale_dtype, data_dtype, scale_dtype, "float32", "float32")
    return Plan(
        function=bind(operation, **options),
        layout=make_layout(framework, storage, values, dtype_name(dtype), grouping),
        buffers=tuple(
            None if dimensions is None else framework.spec(dimensions, name)
            for dimensions, name in zip(buffers, dtypes, strict=True)
        ),
        dbias_shape=dbias,
        workspace=framework.spec(workspace, "float32"),
        written=itemgetter(*(index for index, each in enumerate(buffers) if each is not None)),
        is_ragged=is_ragged,
    )


def fit_scales(plan: Plan, sizes: Sequence[int]) -> Plan:
    """The plan of a ragged group, for members that are known to have these checked sizes."""
    framework, storage, shape, _, grouping = plan.layout
    function, buffers = bind("shapes", **storage._asdict()), list(plan.buffers)
    _, _, *shapes = function(shape, False, *grouping, [int(size) for size in sizes])
    for index in (1, 3):
        if spec := buffers[index]:
            buffers[index] = framework.spec(tuple(shapes[index]), spec[-1])
    return replace(plan, buffers=tuple(buffers), scales_fit=True)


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
    framework = FRAMEWORKS.get(type(x)) or framework_of(x, "x")
    signature = framework.signature(x)
    if grad is not None:
        framework_of(grad, "grad").check(grad, "grad")
    groups, grouping, backward = NO_GROUPS, NO_GROUPING, grad is not None
    if group_sizes is not None or group_columns is not None:
        align = options.get("group_align")
        groups = divide(framework, x, signature[0], group_sizes, group_columns, align)
        grouping = groups.grouping
    try:
        plan = make_plan(operation, framework, signature, grouping, backward, format, **options)
    except TypeError:
        checked({"format": format, **options})  # Names an option that cannot be hashed.
        raise
    if plan.is_ragged and isinstance(group_sizes, Sequence) and group_columns is None:
        plan = fit_scales(plan, group_sizes)
    return plan, groups


def gradient_specs(
    plan: Plan, dbias: bool, row_factors_grad: bool, row_factors: Array | None
) -> tuple[Spec | None, ...]:
    """The column sums, their workspace and the gradient of the factors, if they are asked for."""
    framework, _, _, dtype, _ = plan.layout
    sums = (framework.spec(plan.dbias_shape, dtype), plan.workspace) if dbias else (None, None)
    if not row_factors_grad:
        return *sums, None
    shape, dtype = framework_of(row_factors, "row_factors").signature(row_factors)
    return *sums, framework.spec(tuple(shape), dtype)
