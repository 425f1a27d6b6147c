"""Every operation and option reaches a kernel of protocol 2, which is used only if it is right."""

import inspect
import typing

import ml_dtypes
import numpy as np
import pytest

import mxcast
from mxcast._options import CastKeywords
from support.backends import assert_ran, built_in, parts, values
from support.backends import register as register
from support.numpy_kernel import CURVES
from support.operation_kernel import factory

BF16 = ml_dtypes.bfloat16
GATED = ["glu", "reglu", "sreglu", "swiglu", "qgeglu", "geglu", "clamped_swiglu", "situglu"]
CLAMPED = {"activation": "clamped_swiglu", "limit": 0.75, "alpha": 2.0, "offset": 0.25}
SITU = {"activation": "situglu", "beta1": 1.5, "beta2": 0.5}
BOTH = {"columnwise": True}
COLUMNS = {"rowwise": False, "columnwise": True}
GROUPS = [
    {"group_sizes": 64},
    {"group_sizes": [128, 0, 128]},
    {"group_sizes": np.int32([128, 128])},
    {"group_columns": [128, 128]},
    {"group_sizes": [128, 128], "group_columns": [384, 128]},
]
RAGGED = {"group_sizes": [3, 0, 200, 53], "group_align": 1}
EVEN = {"group_sizes": [6, 130, 0, 120], "group_align": 2}
FACTORS = {"row_factors": values(1, 256)[0]}
IMPORTANCE = {"search": True, "importance": np.square(values(1, 256)[0])}
STORAGE = [
    *({"format": format} for format in ("mxfp8", "mxfp8_e5m2", "nvfp4", "mxfp4")),
    {"format": "mxfp8", "swizzle": True},
    {"format": "mxfp8", **COLUMNS},
    {"format": "nvfp4", "swizzle": True, **COLUMNS},
    {"format": "nvfp4", "scale_type": "ue5m3"},
    {"format": "nvfp4", "four_over_six": "mse", "scale_bound": 256},
    {"format": "nvfp4", "row_scaled": True},
    {"format": "nvfp4", "row_scaled": True, **COLUMNS},
    *({"format": "mxfp8", **groups} for groups in GROUPS),
    *({"format": "nvfp4", **COLUMNS, **groups} for groups in GROUPS),
    {"format": "mxfp8", "swizzle": True, **RAGGED},
    {"format": "nvfp4", **COLUMNS, **EVEN},
    {"format": "mxfp8", "transpose": True, **COLUMNS},
    {"format": "mxfp8", "transpose": True, **COLUMNS, **RAGGED},
    {"format": "mxfp4", "pad_scales": False, "rows": 100},
    {"format": "mxfp8", "pad_scales": False, "rows": 70, **COLUMNS},
]
CASTS = [
    *STORAGE,
    *({"format": "mxfp8", "activation": name} for name in [*CURVES, *GATED]),
    {"format": "mxfp4", **CLAMPED},
    {"format": "nvfp4", **SITU},
    {"format": "mxfp8", "dtype": np.float32, "track_amax": True, **BOTH},
    {"format": "mxfp8", "dtype": np.float16, "block_2d": True, **BOTH},
    {"format": "mxfp8", "scale_rounding": "floor"},
    {"format": "mxfp4", "scale_rounding": "up"},
    {"format": "mxfp8", "activation": "swiglu", "track_amax": True, **GROUPS[1]},
    {"format": "nvfp4", "four_over_six": "mae", "four_over_six_fast": True},
    {"format": "nvfp4", "row_scaled": True, "activation": "silu", **BOTH, **GROUPS[1]},
    {"format": "nvfp4", "amax": 2.5},
    {"format": "nvfp4", "amax": 2.5, **BOTH, **GROUPS[1]},
    {"format": "nvfp4", "amax": np.float32([3]), "columnwise_amax": 1.5, **BOTH},
    {"format": "nvfp4", "rng": np.int64([5, 6])},
    {"format": "nvfp4", "hadamard": 0x1234, **COLUMNS},
    {"format": "nvfp4", "global_scale": 300.0, **BOTH},
    {"format": "nvfp4", "global_scale": np.float32([300, 9, 70, 1]), "activation": "gelu", **EVEN},
    {"format": "nvfp4", "row_scaled": True, **FACTORS, **RAGGED},
    {"format": "nvfp4", "hadamard": True, **BOTH, "group_sizes": [48, 208], "group_align": 16},
    {"format": "mxfp8", "group_sizes": [256, 0], "group_align": 256},
    {"format": "mxfp8", "activation": "swiglu", "gate_interleave": 32, **FACTORS, **BOTH},
    {"format": "mxfp4", "search": True},
    {"format": "nvfp4", **IMPORTANCE},
    # TransformerEngine's casts of weights, activations and gradients.
    {"format": "nvfp4", "block_2d": True, **BOTH},
    {"format": "nvfp4", "hadamard": True, **BOTH},
    {"format": "nvfp4", "hadamard": True, "rng": (2**64 - 1, 7), **BOTH},
]
BACKWARD = [
    {},
    {"activation": "relu"},
    {"activation": "gelu", "dbias": False},
    {"activation": "swiglu"},
    CLAMPED,
    {"activation": "silu", **GROUPS[0]},
    {"activation": "reglu", **GROUPS[1]},
    {"activation": "relu", **RAGGED},
    {
        "activation": "sreglu",
        "gate_interleave": 64,
        "row_factors": FACTORS["row_factors"].astype(BF16),
    },
    {"activation": "swiglu", "dbias": False, "row_factors_grad": True, **FACTORS, **RAGGED},
    {"activation": "srelu", "row_factors_grad": True, **FACTORS},
]
WEIGHT, BIAS = values(2, 256, BF16, seed=2)
NORMS = [
    {"format": "mxfp8"},
    {"format": "mxfp4", "norm": "layer", "bias": BIAS, "eps": 0.125, "residual": "new"},
    {"format": "nvfp4", "amax": 9.0, "zero_centered": True, "residual": "in place"},
    {"format": "mxfp8", "dtype": np.float32, "norm": "layer", "track_amax": True},
    # A built-in job finds the statistics of these.
    {"format": "mxfp8", "norm": "layer", "residual": "in place", **BOTH},
    {"format": "nvfp4", "bias": BIAS, "residual": "in place"},
    {"format": "nvfp4", "row_scaled": True, "swizzle": True, "residual": "new"},
]
AMAXES = [
    {},
    BOTH,
    {"activation": "geglu"},
    {"activation": "srelu", "grad": values(256, 256, BF16, seed=1)},
    {"row_scaled": True},
    {"row_scaled": True, **BOTH, **GROUPS[1]},
    {"hadamard": 0x4321, **BOTH},
    {"activation": "swiglu", "gate_interleave": 32, **FACTORS, **RAGGED},
    {"group_sizes": np.int32([255, 1]), "group_align": 1},
    *GROUPS,
]
X = values(256, 256, BF16)


def quantize(dtype=BF16, rows=256, **options):
    return mxcast.quantize(X[:rows].astype(dtype), **options)


def quantize_norm(dtype=BF16, residual=None, **options):
    if residual:
        options["residual"] = values(256, 256, dtype, seed=3)
        options["residual_out"] = options["residual"] if residual == "in place" else None
    return mxcast.quantize_norm(X.astype(dtype), WEIGHT, **options)


def quantize_again(noop, **options):
    out = built_in(mxcast.quantize, X[::-1], **options)
    return mxcast.quantize(X, out=out, noop=np.float32([noop]), **options)


def backward_inputs(activation):
    return values(256, 128 if activation in GATED else 256, BF16, seed=1), activation and X


def quantize_backward(**options):
    return mxcast.quantize_backward(*backward_inputs(options.get("activation")), **options)


def activate(**options):
    return mxcast.activate(X, **options)


def activate_backward(activation=None, **options):
    return mxcast.activate_backward(*backward_inputs(activation), activation, **options)


def amax(**options):
    return mxcast.amax(X, **options)


def amax_again(noop):
    return mxcast.amax(X, out=np.float32([99]), noop=np.float32([noop]))


def hadamard_transform(**options):
    return mxcast.hadamard_transform(X, **options)


def dequantize(dtype=None, **options):
    return mxcast.dequantize(built_in(quantize, **options), dtype)


def dequantize_without_amax():
    q = built_in(quantize, format="nvfp4")
    return mxcast.dequantize(mxcast.Quantized("nvfp4", q.shape, data=q.data, scale=q.scale))


def reorder(**options):
    q = built_in(quantize, **options)
    return mxcast.unswizzle(q) if q.swizzle else mxcast.swizzle(q)


CALLS = [
    *((quantize, options) for options in CASTS),
    *((quantize_norm, options) for options in NORMS),
    *((quantize_again, {"format": f, "noop": n}) for f in ("mxfp8", "nvfp4") for n in (0, 1)),
    *((quantize_backward, {"format": "mxfp8", **options}) for options in BACKWARD),
    (quantize_backward, {"format": "nvfp4", "rng": (1, 2), "hadamard": True, **BOTH, **SITU}),
    (activate, {"activation": "srelu"}),
    (activate, {"activation": "gelu", "dtype": "float32"}),
    (activate, {"dtype": "float16", **CLAMPED}),
    (activate, {"activation": "geglu", "gate_interleave": 64, **FACTORS}),
    *((activate_backward, options) for options in BACKWARD),
    *((amax, options) for options in AMAXES),
    *((amax_again, {"noop": noop}) for noop in (0, 1)),
    (hadamard_transform, {}),
    (hadamard_transform, {"hadamard": 0x00F1}),
    *((dequantize, options) for options in STORAGE),
    *((dequantize, {"format": "mxfp8_e5m2", "dtype": dtype}) for dtype in ("float32", "float16")),
    (dequantize, {"format": "nvfp4", "hadamard": 0x1234, **COLUMNS}),
    (dequantize, {"format": "nvfp4", "hadamard": True, **COLUMNS, **GROUPS[1]}),
    (dequantize_without_amax, {}),
    *((reorder, options) for options in STORAGE),
]
every_call = pytest.mark.parametrize(
    ("call", "options"), CALLS, ids=[f"{call.__name__}-{'-'.join(each)}" for call, each in CALLS]
)


def assert_same(found, expected):
    """Byte for byte, but for sums, whose order is free, and what follows from a norm's."""
    if isinstance(expected, mxcast.NormResult):
        assert_same(found.residual, expected.residual)
        for statistic in ("rstd", "mean")[: 1 + (expected.mean is not None)]:
            np.testing.assert_allclose(
                getattr(found, statistic), getattr(expected, statistic), 1e-5, 1e-6
            )
        for ours, theirs in zip(parts(found.q).values(), parts(expected.q).values(), strict=True):
            assert (
                np.count_nonzero(np.frombuffer(ours, np.uint8) != np.frombuffer(theirs, np.uint8))
                < 40
            )
    elif isinstance(expected, tuple):
        assert_same(found[0], expected[0])
        for ours, theirs in zip(found[1:], expected[1:], strict=True):
            if theirs is not None and (theirs.dtype == BF16 or len(expected) == 3):
                np.testing.assert_allclose(np.float32(ours), np.float32(theirs), 2**-7, 1e-4)
            else:
                assert_same(ours, theirs)
    elif isinstance(expected, mxcast.Quantized):
        assert parts(found) == parts(expected)
    else:
        assert (found is None and expected is None) or found.tobytes() == expected.tobytes()


def outputs(config):
    if config.operation == "amax":
        return [name for name in config.arguments if name.endswith("amax")]
    names = ["out", "workspace", "row_factors_grad", *["amax"] * ("track_amax" in config.options)]
    names += ["residual" if "in_place" in config.options else "residual_out"]
    names += ["rstd", "mean"] * ("given_statistics" not in config.options)
    if config.operation.startswith("quantize"):
        names += ["data", "scale", "columnwise_data", "columnwise_scale"]
    return [name for name in config.arguments if name in names]


def test_the_calls_cover_every_option():
    keywords = {name for _, options in CALLS for name in options}
    assert keywords >= set(typing.get_type_hints(CastKeywords))
    for function in (mxcast.quantize, mxcast.quantize_backward, mxcast.quantize_norm):
        # These are the caller's concern, and `quantize_norm` above sets the last.
        others = {"out", "process_group", "residual_out"}
        assert keywords | others >= set(inspect.getfullargspec(function).kwonlyargs)


@every_call
def test_a_right_kernel_is_used(register, call, options):
    seen = []
    asked = register(lambda config: factory(config, after=seen.append), protocol=2)
    found = call(**options)
    assert_ran("mine", "verified")
    assert asked[0].key % 2**32 == mxcast.last_dispatch().key
    assert len(asked) == 1
    assert len(seen) >= 5
    assert_same(found, built_in(call, **options))


@every_call
def test_a_kernel_with_any_wrong_output_is_not(register, call, options):
    expected = built_in(call, **options)
    asked = register(lambda config: None, protocol=2)
    call(**options)
    assert outputs(asked[0])
    for name in outputs(asked[0]):

        def spoil(arguments, name=name):
            arguments[name].view(np.uint8).ravel()[:4] ^= 0x44

        register(lambda config, spoil=spoil: factory(config, after=spoil), protocol=2)
        found = call(**options)
        assert_ran("cpu", "failed verification", f"of {name.replace('scale', '')}")
        assert_same(found, expected)


@pytest.mark.parametrize("codes", [-1, 1])
def test_inexact_values_do_not_excuse_wrong_scales(register, codes):
    def shift(k):
        real = k["scale"][: len(k["x"]), : k["x"].shape[1] // 16]
        real[...] = np.clip(np.int16(real) + codes, 0, 0x7E)

    register(lambda config: factory(config, after=shift), protocol=2)
    quantize_norm(format="nvfp4", amax=9.0)
    assert_ran("cpu", "failed verification", "codes in scale differ")


def altered(name, change):
    """A right kernel that first changes one argument."""

    def build(config):
        kernel, at = factory(config), config.arguments.index(name)
        return lambda *each: kernel(*each[:at], change(each[at]), *each[at + 1 :])

    return build


class Sizes:
    """The first 256 of some sizes, as a tensor."""

    def __init__(self, sizes):
        self.dtype, self.data_ptr = sizes.dtype, sizes.data_ptr
        self.shape = (min(sizes.shape[0], 256),)


@pytest.mark.parametrize("groups", [GROUPS[1], RAGGED])
def test_a_kernel_must_serve_hundreds_of_members(register, groups):
    register(altered("group_sizes", Sizes), protocol=2)
    quantize(format="mxfp8", **groups)
    assert_ran("cpu", "failed verification", "in 300 members")


def test_a_gate_may_take_turns_that_are_no_power_of_two(register):
    register(altered("gate_interleave", lambda turn: turn & -turn), protocol=2)
    activate(activation="reglu", gate_interleave=64)
    assert_ran("cpu", "failed verification", "of out")


def test_a_key_stands_for_one_kernel(register):
    asked = []
    for call, options in CALLS:
        configs = register(lambda config: None, protocol=2)
        call(**options)
        asked += configs
    assert len(asked) == len(CALLS)
    described = {
        (c.operation, c.format, c.dtype, str(c.options), c.arguments, c.key) for c in asked
    }
    assert len(described) == len({each[:-1] for each in described})
    assert len(described) == len({config.key for config in asked})
