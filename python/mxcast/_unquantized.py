"""The stages of a cast on their own: the amax, the activations and the Hadamard transform."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._frameworks import (
    FRAMEWORKS,
    Array,
    Spec,
    check_tensor,
    check_values,
    float_name,
    framework_of,
    write_values,
)
from ._groups import Sizes, matrix
from ._operands import backward_inputs
from ._options import ActivationConstants, AmaxOptions, bind, check_keywords, checked
from ._plan import NOOP_NEEDS_OUT, Plan, gradient_specs, plan_call

if TYPE_CHECKING:
    from typing_extensions import Unpack


def amax(
    x: Array,
    *,
    columnwise: bool = False,
    grad: Array | None = None,
    row_factors: Array | None = None,
    group_sizes: Sizes = None,
    group_columns: Sizes = None,
    noop: Array | None = None,
    out: Any = None,
    **options: Unpack[AmaxOptions],
) -> Any:
    """The largest magnitude among the values that `quantize` would cast. NaN is skipped.

    Args:
        columnwise: Also find the amax of the columnwise copy, which `hadamard` and `row_scaled`
            make a different one.
        grad: Take the values that `quantize_backward(grad, x, ...)` would cast.
        out: An earlier result. It is overwritten and returned.

    The other arguments are those of `quantize`.

    Returns:
        A float32 tensor of one amax per member, or per row if `row_scaled`. With `columnwise`, the
        pair of that and the columnwise amax.
    """
    check_keywords(amax, AmaxOptions, options)
    keywords = {**checked(options), "columnwise": columnwise}
    plan, inputs = _prepare("amax", x, row_factors, grad, group_sizes, group_columns, keywords)
    framework = plan.layout.framework
    if out is not None:
        outputs = tuple(out) if columnwise and isinstance(out, tuple | list) else (out,)
        if len(outputs) != 1 + columnwise:
            raise TypeError("out is not a pair: with columnwise=True it must hold two tensors")
        check_tensor(noop, "noop")
        for each in outputs:
            check_tensor(each, "out")
        framework.write(plan.function, x, (*inputs, noop), outputs)
        for each in outputs:
            if owner := FRAMEWORKS.get(type(each)):
                owner.mark_overwritten((each,))
        return out
    if noop is not None:
        raise ValueError(NOOP_NEEDS_OUT)
    amaxes = framework.create(plan.function, x, (*inputs, None), plan.buffers[4:])
    return tuple(amaxes) if columnwise else amaxes[0]


def activate(
    x: Array,
    activation: str,
    *,
    dtype: Any = None,
    out: Array | None = None,
    row_factors: Array | None = None,
    **constants: Unpack[ActivationConstants],
) -> Array:
    """`activation` of `x`, unquantized. A gated one halves the last dimension.

    Args:
        dtype: The type of the result. The default is that of `out`, or else that of `x`.
        out: A contiguous tensor of the result's shape. It is overwritten and returned.
        row_factors: One float for each row, which multiplies it after the activation.
    """
    check_keywords(activate, ActivationConstants, constants)
    options = {**checked(constants), "activation": activation}
    plan, inputs = _prepare("activate", x, row_factors, None, None, None, options)
    return _activate(plan, inputs, dtype, out, (None, None, None))[0]


def activate_backward(
    grad: Array,
    x: Array | None,
    activation: str | None,
    *,
    dbias: bool = True,
    dtype: Any = None,
    out: Array | None = None,
    group_sizes: Sizes = None,
    group_align: int | None = None,
    row_factors: Array | None = None,
    row_factors_grad: bool = False,
    **constants: Unpack[ActivationConstants],
) -> tuple[Array, ...]:
    """As `quantize_backward`, unquantized: the gradient of `x`, and its column sums or None.

    With `row_factors_grad`, the gradient of `row_factors` comes third.
    """
    check_keywords(activate_backward, ActivationConstants, constants)
    x, grad = backward_inputs(grad, x, activation)
    options = {**checked(constants), "activation": activation, "group_align": group_align}
    plan, inputs = _prepare("activate", x, row_factors, grad, group_sizes, None, options)
    specs = gradient_specs(plan, dbias, row_factors_grad, row_factors)
    return _activate(plan, inputs, dtype, out, specs)[: 3 if row_factors_grad else 2]


def hadamard_transform(x: Array, hadamard: bool | int = True, *, out: Array | None = None) -> Array:
    """The values that `quantize(x, "nvfp4", hadamard=...)` casts into its columnwise copy.

    Args:
        x: A bfloat16 tensor with a multiple of 16 rows.
        hadamard: True for TransformerEngine's signs, or a 16-bit mask of the inputs to negate.
        out: A contiguous tensor of the result's shape. It is overwritten and returned.

    Returns:
        The transpose of `x`, with the 16-point transform applied along each of its rows.
    """
    if hadamard is False or hadamard is None:
        raise ValueError(f"hadamard is {hadamard}: it must be True or a mask; 0 negates nothing")
    framework = framework_of(x, "x")
    function = bind("hadamard", **checked({"hadamard": hadamard}))
    signature = framework.signature(x)
    shape = matrix(signature[0])[::-1]
    if out is not None:
        return write_values(framework, function, (x,), out, shape, None)
    return framework.create(function, x, (x,), (framework.spec(shape, signature[1]),))[0]


def _prepare(
    operation: str,
    x: Array,
    row_factors: Array | None,
    grad: Array | None,
    group_sizes: Sizes,
    group_columns: Sizes,
    options: Mapping[str, object],
) -> tuple[Plan, tuple[Any, ...]]:
    """The plan of `operation`, and the arguments that describe its input."""
    # Of the formats, only NVFP4 has options that reach these operations.
    plan, groups = plan_call(operation, x, grad, group_sizes, group_columns, "nvfp4", options)
    if row_factors is not None:
        check_tensor(row_factors, "row_factors")
    return plan, (x, row_factors, grad, *groups)


def _activate(
    plan: Plan,
    inputs: tuple[Any, ...],
    dtype: Any,
    out: Array | None,
    specs: tuple[Spec | None, ...],
) -> tuple[Array, ...]:
    """The values, their column sums and the gradient of the factors."""
    framework, _, shape, input_dtype, _ = plan.layout
    name = None if dtype is None else float_name(dtype)
    x = inputs[0]
    if out is None:
        spec = framework.spec(shape, name or input_dtype)
        out, sums, _, factors = framework.create(plan.function, x, inputs, (spec, *specs))
    else:
        check_values(framework, out, shape, name)
        sums, workspace, factors = framework.allocate(x, specs)
        framework.write(plan.function, x, inputs, (out, sums, workspace, factors))
        framework.mark_overwritten((out,))
    return out, sums, factors
