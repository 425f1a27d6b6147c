"""Registered kernels on the CPU, through TVM-FFI: who is asked, what a kernel gets, every miss."""

import ctypes
import dataclasses
import itertools
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import tvm_ffi

import mxcast
from support.backends import assert_cast, assert_ran, built_in, parts, values
from support.backends import register as register
from support.numpy_kernel import array, factory

FORMATS = ["mxfp8", "mxfp8_e5m2", "nvfp4"]
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
DIRECTIONS = [{}, {"columnwise": True}, {"rowwise": False, "columnwise": True}]


def poisoned(x, format, **options):
    q = built_in(mxcast.quantize, x, format, **options)
    for name in parts(q):
        getattr(q, name).view(np.uint8)[...] = 0xFF
    return q


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_kernel_runs_and_its_padding_is_zeroed(register, format, dtype):
    asked = register(factory)
    x = values(34, 48, dtype)
    for directions, swizzle in itertools.product(DIRECTIONS, [False, True]):
        options = {"swizzle": swizzle, **directions}
        assert_cast("mine", x=x, format=format, out=poisoned(x, format, **options), **options)
        assert_cast("mine", "verified", x=values(128, 128, dtype), format=format, **options)
    assert len(asked) == len({config.key for config in asked}) == 6


@pytest.mark.parametrize("amax", [None, 2.5, np.float32([7])])
@pytest.mark.parametrize("directions", DIRECTIONS)
def test_nvfp4_gets_one_amax_wherever_it_comes_from(register, amax, directions):
    register(factory)
    options = {"amax": amax, **directions}
    assert_cast("mine", format="nvfp4", out=poisoned(values(), "nvfp4", **options), **options)


def test_mxfp8_tracks_the_amax(register):
    asked = register(factory)
    assert_cast("mine", track_amax=True, out=poisoned(values(), "mxfp8", track_amax=True))
    assert asked[0].amax


@pytest.mark.parametrize(("format", "options"), [("mxfp8", {}), ("nvfp4", {"amax": 3.0})])
def test_under_the_noop_flag_not_even_padding_is_written(register, format, options):
    register(factory)
    x, options = values(34, 48), {"swizzle": True, **options}
    out = poisoned(x, format, **options)
    before = parts(out)
    mxcast.quantize(x, format, out=out, noop=np.float32([1]), **options)
    assert_ran("mine")
    assert parts(out) == before
    assert_cast("mine", x=x, format=format, out=out, noop=np.float32([0]), **options)


@pytest.mark.parametrize("activation", [None, "relu", "srelu", "silu", "qgelu", "gelu"])
@pytest.mark.parametrize(("format", "dtype"), list(zip(FORMATS, DTYPES[::-1], strict=True)))
def test_activations_and_dbias(register, activation, format, dtype):
    register(factory)
    grad, x = values(200, 64, dtype), activation and values(200, 64, dtype, seed=1)
    options = {"activation": activation, "columnwise": True}
    q, dbias = mxcast.quantize_backward(grad, x, format, **options)
    assert_ran("mine")
    expected, expected_dbias = built_in(mxcast.quantize_backward, grad, x, format, **options)
    assert np.mean(q.data.view(np.uint8) != expected.data.view(np.uint8)) < 0.005
    np.testing.assert_allclose(np.float32(dbias), np.float32(expected_dbias), 2**-7, 1e-4)

    mxcast.quantize(grad, format, **options)
    assert_ran("mine")


def test_what_a_factory_and_a_kernel_are_given(register):
    calls = []

    def describe(each):
        if isinstance(each, tvm_ffi.Tensor):
            return str(each.dtype), tuple(each.shape), tuple(each.strides)
        return each.value if isinstance(each, ctypes.c_void_p) else each

    def kernel(*arguments):
        calls.append([describe(each) for each in arguments])
        assert np.array_equal(np.from_dlpack(arguments[0]), grad.reshape(130, 48))

    asked = register(lambda config: kernel, verify=False)
    grad, x = values(130, 48).reshape(2, 65, 48), values(130, 48, seed=1).reshape(2, 65, 48)
    mxcast.quantize_backward(grad, x, "nvfp4", activation="gelu", columnwise=True)
    assert_ran("mine", "trusted")
    assert dataclasses.asdict(asked[0]) == {
        "format": "nvfp4",
        "dtype": "float32",
        "rowwise": True,
        "columnwise": True,
        "swizzle": False,
        "amax": True,
        "dbias": True,
        "activation": "gelu",
        "backward": True,
        "device": "cpu",
        "arch": 0,
        "key": mxcast.last_dispatch().key,
    }
    assert calls == [
        [
            ("float32", (130, 48), (48, 1)),
            ("float4_e2m1fnx2", (130, 24), (24, 1)),
            ("float8_e4m3fn", (256, 4), (4, 1)),
            ("float4_e2m1fnx2", (48, 65), (65, 1)),
            ("float8_e4m3fn", (128, 12), (12, 1)),
            ("float32", (1,), (1,)),
            None,
            ("float32", (130, 48), (48, 1)),
            ("float32", (3, 48), (48, 1)),
            None,
        ]
    ]


class Compiled:
    """What a compiler returns: a Python wrapper, which must not be called, around a function."""

    def __init__(self, config):
        self.native = tvm_ffi.convert(factory(config))

    def __tvm_ffi_object__(self):
        return self.native

    def __call__(self, *arguments):
        raise AssertionError("the wrapper was called")


@pytest.mark.parametrize("kind", [Compiled, lambda config: Compiled(config).native])
def test_native_kernels(register, kind):
    register(kind)
    assert_cast("mine")


def test_the_newest_backend_is_asked_first_and_each_only_once(register):
    old = register(factory, "old")
    assert_cast("old")
    new = register(lambda config: factory(config) if config.swizzle else None, "new")
    for _ in range(2):
        assert_cast("old", "new: declined")
        assert_cast("new", swizzle=True)
    assert (len(old), len(new)) == (1, 2)
    assert mxcast.unregister_backend("new")
    assert not mxcast.unregister_backend("new")
    assert_cast("old", swizzle=True)


def test_a_replaced_backend_leaves_no_kernel_or_refusal_behind(register):
    launches = []

    def first(config):
        return None if config.swizzle else factory(config, after=lambda *_: launches.append(1))

    register(first)
    assert_cast("mine")
    assert_cast("cpu", "mine: declined", swizzle=True)
    launches.clear()
    asked = register(factory)
    assert_cast("mine")
    assert_cast("mine", swizzle=True)
    assert (len(asked), launches) == (2, [])


def test_switched_off(register):
    asked = register(factory)
    mxcast.set_jit_enabled(False)
    assert_cast("cpu", "switched off")
    assert asked == []


def test_a_missing_factory_is_not_remembered(register):
    assert_cast("cpu")
    register(factory)
    assert_cast("mine")


def test_a_compiler_that_raises_with_an_empty_log(register, monkeypatch):
    class CompileError(Exception):
        pass

    def compile(config):
        raise CompileError("\n")

    monkeypatch.setitem(sys.modules, "cutlass", types.SimpleNamespace(__version__="4.9.0"))
    asked = register(compile)
    for _ in range(3):
        assert_cast("cpu", "float32 to mxfp8 (rowwise) on cpu", "CompileError", "CuTeDSL 4.9.0")
    assert len(asked) == 1


def test_a_factory_that_returns_no_kernel(register):
    register(lambda config: True)
    assert_cast("cpu", "returned True")


def test_a_kernel_that_fails_midway_is_retired(register):
    failures = []

    def fail(x, data, scale, col_data, col_scale, amax, *_):
        if len(x) == 64:
            data[:], scale[:], amax[:] = 1, 2, 1e9
            failures.append(1)
            raise OSError("launch failed")

    register(factory, "spare")
    register(lambda config: factory(config, after=fail))
    assert_cast("mine", x=values(32), track_amax=True)
    assert_cast("cpu", "mine: its kernel", "OSError: launch failed", track_amax=True)
    assert_cast("spare", "OSError: launch failed", track_amax=True)
    assert len(failures) == 1


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("multiple of 16", {"x": values(32, 40)}),
        ("aligned to 16 bytes", {"x": values(1, 65).ravel()[1:].reshape(2, 32)}),
        ("contiguous", {"x": values()[:, 32:64]}),
        ("nothing to cast", {"x": values(0, 32)}),
        ("only mxfp8", {"format": "mxfp4"}),
        ("grouped", {"x": values(256), "group_sizes": [128, 128]}),
        ("activation", {"activation": "reglu"}),
        ("block_2d", {"block_2d": True}),
        ("scale_rounding", {"scale_rounding": "floor"}),
        ("scale_type", {"format": "nvfp4", "scale_type": "ue5m3"}),
        ("four_over_six", {"format": "nvfp4", "four_over_six": "mse"}),
        ("row_scaled", {"format": "nvfp4", "row_scaled": True}),
        ("transpose", {"columnwise": True, "transpose": True}),
        ("row_factors", {"row_factors": values(1, 64)[0]}),
        ("search", {"format": "nvfp4", "search": True}),
        ("global_scale", {"format": "nvfp4", "global_scale": 2.0}),
        ("global_scale", {"format": "nvfp4", "global_scale": np.float32([2])}),
        ("stochastic", {"format": "nvfp4", "rng": (1, 2)}),
        ("one amax", {"format": "nvfp4", "columnwise": True, "amax": 1.0, "columnwise_amax": 2.0}),
        (
            "hadamard",
            {"x": values(dtype=DTYPES[2]), "format": "nvfp4", "columnwise": True, "hadamard": True},
        ),
    ],
)
def test_what_the_protocol_excludes_is_never_offered(register, reason, options):
    asked = register(factory)
    assert_cast("cpu", reason, **options)
    assert asked == []


def test_unpadded_scales_norms_and_dequantize_are_never_offered(register):
    asked = register(factory)
    data, scale = np.zeros((64, 96), np.uint8), np.zeros((64, 3), np.uint8)
    out = mxcast.Quantized("mxfp8", (64, 96), data=data, scale=scale)
    mxcast.quantize(values(), "mxfp8", out=out)
    assert_ran("cpu", "pad_scales=false is not offered")
    wide = mxcast.Quantized("mxfp8", (64, 96), data=data, scale=np.zeros((128, 8), np.uint8))
    mxcast.quantize(values(), "mxfp8", out=wide)
    assert_ran("cpu", "padded shape")
    mxcast.dequantize(out)
    assert_ran("cpu", "only casts")
    mxcast.quantize_norm(values(), values()[0], "mxfp8")
    assert_ran("cpu", "quantize_norm is not offered")
    assert asked == []


def test_a_copy_of_strided_input_is_offered(register):
    seen = []

    def kernel(config):
        correct = factory(config)
        return lambda x, *rest: seen.append(array(x).copy()) or correct(x, *rest)

    register(kernel)
    assert_cast("mine", x=values().T)
    assert np.array_equal(seen[-1], values().T)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("cuda", factory), ValueError, 'name is "cuda"'),
        (("", factory), ValueError, 'name is ""'),
        ((5, factory), TypeError, "name is 5"),
        (("mine", None), TypeError, "factory is None"),
        (("mine", factory, "no"), TypeError, "verify is 'no'"),
    ],
)
def test_bad_registrations(arguments, error, message):
    with pytest.raises(error, match=message):
        mxcast.register_backend(*arguments)
    assert not mxcast.unregister_backend("mine")
