"""`linear` reaches a registered kernel, which is used only if it is right."""

import numpy as np
import pytest

import mxcast
from support import products
from support.arrays import values
from support.backends import assert_ran
from support.backends import register as register
from support.operation_kernel import array

STORAGE = ("swizzle", "scale_type", "scale_bound", "row_scaled")


def decode(config, k, prefix, members=None):
    """The float32 values of one quantized operand, from its options and arguments alone."""
    format = config.options.get(f"{prefix}format", config.format)
    options = {
        name: config.options[prefix + name] for name in STORAGE if prefix + name in config.options
    }
    data, amax = k[f"{prefix}data"], k.get(f"{prefix}amax")
    if f"{prefix}amax_value" in k:
        amax = np.full(members or 1, k[f"{prefix}amax_value"], np.float32)
    shape = len(data), data.shape[1] * (2 if format.endswith("fp4") else 1)
    parts = {"data": data, "scale": k[f"{prefix}scale"], "amax": amax}
    rows = members and len(data) // members
    return mxcast.dequantize(mxcast.Quantized(format, shape, group_sizes=rows, **parts, **options))


def factory(config, fault=lambda k, x, w: None):
    """A kernel that widens the weight. `fault` may change its arguments and operands."""

    def kernel(*arguments):
        k = dict(zip(config.arguments, map(array, arguments), strict=True))
        members = len(k["group_sizes"]) if "grouped" in config.options else None
        x = np.float32(k["x"]).copy() if "x" in k else decode(config, k, "x_")
        w = decode(config, k, "", members).reshape(members or 1, -1, x.shape[1])
        fault(k, x, w)
        bias, end = np.float32(k.get("bias", np.zeros(w.shape[:2]))).reshape(w.shape[:2]), 0
        for expert, count in enumerate(k.get("group_sizes", [len(x)])):
            rows, end = slice(end, end + count), end + count
            k["out"][rows] = x[rows] @ w[expert].T + bias[expert]

    return kernel


@pytest.mark.parametrize("name", products.PRODUCTS)
def test_a_right_kernel_is_used(register, name):
    arguments = products.arguments(name)
    asked = register(factory, protocol=2)
    y = mxcast.linear(*arguments)
    assert_ran("mine", "verified")
    assert [config.operation for config in asked] == ["linear"]
    products.assert_within_bound(y, *arguments)


def test_the_names_of_options_and_arguments(register):
    x = mxcast.quantize(values(4, 32), "nvfp4", four_over_six="mse", scale_bound=256, swizzle=True)
    w = mxcast.quantize(values(2, 8, 32), "nvfp4", scale_type="ue5m3", group_sizes=8)
    w = mxcast.Quantized(
        "nvfp4", w.shape, data=w.data, scale=w.scale, scale_type="ue5m3", group_sizes=8
    )
    asked = register(factory, protocol=2)
    mxcast.linear(x, w, values(2, 8), np.int32([1, 3]))
    assert_ran("mine", "verified")
    assert (asked[0].format, asked[0].dtype) == ("nvfp4", "bfloat16")
    assert dict(asked[0].options) == {
        "x_format": "nvfp4",
        "x_swizzle": True,
        "x_scale_bound": 256,
        "scale_type": "ue5m3",
        "grouped": True,
        "group_sizes": "int32",
    }
    assert " ".join(asked[0].arguments) == (
        "x_data x_scale x_amax data scale amax_value bias out group_sizes stream"
    )


FAULTS = {
    "no bias": lambda k, x, w: k.pop("bias"),
    "a weight that is 3% off": lambda k, x, w: np.multiply(w, 1.03, out=w),
    "the first 4096 tokens": lambda k, x, w: x[4096:].fill(0),
    "the first 4096 columns": lambda k, x, w: w[..., 4096:].fill(0),
    "the first 4096 rows": lambda k, x, w: w[:, 4096:].fill(0),
}


@pytest.mark.parametrize("name", ["row-scaled", "experts-list"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_not(register, fault, name):
    arguments = products.arguments(name)
    register(lambda config: factory(config, FAULTS[fault]), protocol=2)
    y = mxcast.linear(*arguments)
    assert_ran("cpu", "failed verification", "of out")
    products.assert_within_bound(y, *arguments)


def test_a_kernel_must_serve_hundreds_of_experts(register):
    register(lambda config: factory(config, lambda k, x, w: w[256:].fill(0)), protocol=2)
    mxcast.linear(*products.arguments("experts-list"))
    assert_ran("cpu", "failed verification", "for 300 experts")


def test_a_kernel_must_leave_the_rows_past_the_counts(register):
    arguments = products.arguments("experts-tensor")
    register(lambda config: factory(config, lambda k, x, w: k["out"].fill(0)), protocol=2)
    mxcast.linear(*arguments)
    assert_ran("cpu", "failed verification", "of out")
