"""Registered kernels on GPUs. test_backends_on_fake_gpus.py runs this file."""

import importlib.util
import os
from types import SimpleNamespace

import numpy as np
import pytest
import tvm_ffi

import mxcast
import mxcast.cutedsl
from support import operation_kernel
from support.backends import assert_ran, built_in, parts, values
from support.backends import register as register
from support.fake_gpu_arrays import STREAM, capture, current_device, on_gpu
from support.numpy_kernel import factory

ARCHS = [int(sm) for sm in os.environ["FAKE_CUDA_DEVICES"].split(",")]
TE = "transformer_engine"
TE_FACTORY = "get_mxfp8_quantization_function"
bundled_factory = mxcast.cutedsl.factory


def assert_cast(backend, *reasons, x=None, device=0, format="mxfp8", **options):
    """Casts on a GPU, and checks which backend ran, why, and that the bytes are the CPU's."""
    x = values(33, 48) if x is None else x
    expected = parts(built_in(mxcast.quantize, x, format, **options))
    q = mxcast.quantize(on_gpu(x, device), format, **options)
    assert_ran(backend, *reasons)
    assert parts(q) == expected


@pytest.fixture(autouse=True)
def bundled(register, monkeypatch):
    """A stand-in for the bundled backend. It declines until its `factory` is set."""
    stand_in = SimpleNamespace(factory=lambda config: None)
    monkeypatch.setattr(mxcast.cutedsl, "factory", lambda config: stand_in.factory(config))
    # Registering it anew forgets its answers.
    backends = mxcast._backends
    backends.library.install_backends("cutedsl", backends._adapt(backends._bundled))
    return stand_in


@pytest.fixture
def register_te():
    """Gives a function that puts a factory under TE's name, and returns the calls that it gets."""

    def register_te(te_factory):
        calls = []
        noted = lambda *arguments: calls.append(arguments) or te_factory(*arguments)  # noqa: E731
        tvm_ffi.register_global_func(TE_FACTORY, noted, override=True)
        return calls

    yield register_te
    tvm_ffi.remove_global_func(TE_FACTORY)
    mxcast.set_jit_enabled(True)


def te_factory(
    name, dtype, fp8, rowwise, colwise, swizzle, amax, dbias, dact, act, _2d, activation
):
    """A correct factory, by TE's protocol."""
    if tvm_ffi.get_global_func(name, allow_missing=True) is None:
        config = SimpleNamespace(
            format={"Float8E4M3": "mxfp8", "Float8E5M2": "mxfp8_e5m2"}[fp8],
            activation=activation.removeprefix("d") if act or dact else None,
            columnwise=colwise,
            swizzle=swizzle,
            amax=amax,
            dbias=dbias,
            backward=dact,
        )
        tvm_ffi.register_global_func(name, factory(config))
    return True


def test_each_of_64_devices_gets_code_for_its_architecture_or_falls_back(register):
    launches = []

    def per_architecture(config):
        assert config.device == f"cuda:{current_device()}"

        def kernel(x, *rest):
            launches.append((config.arch, x.device.index, current_device(), rest[-1].value))
            factory(config)(x, *rest)

        return kernel if config.arch >= 90 else None

    asked, keys = register(per_architecture), {}
    for device, arch in 2 * list(enumerate(ARCHS)):
        launches.clear()
        assert_cast("mine" if arch >= 90 else "cuda", device=device)
        assert set(launches) == ({(arch, device, device, STREAM)} if arch >= 90 else set())
        assert keys.setdefault(arch, mxcast.last_dispatch().key) == mxcast.last_dispatch().key
    assert [(c.device, c.arch) for c in asked] == [(f"cuda:{i}", a) for i, a in enumerate(ARCHS)]
    assert (len(ARCHS), len(set(keys.values()))) == (64, 4)


def test_a_failure_names_the_configuration_and_the_architecture(register):
    register(lambda config: 1 / 0)
    assert_cast("cuda", "float32 to mxfp8 (rowwise) on cuda:1 (sm_121)", device=1)


def test_a_wrong_kernel_is_refused_on_the_device(register):
    register(lambda config: factory(config, after=lambda x, data, *_: data.fill(1)))
    assert_cast("cuda", "failed verification", "of data")


@pytest.mark.parametrize("amax", [None, 3.0])
def test_nvfp4_and_strided_input(register, amax):
    register(factory)
    assert_cast(
        "mine", x=values(48, 34).T, format="nvfp4", amax=amax, columnwise=True, swizzle=True
    )


@pytest.mark.parametrize("options", [{"activation": "reglu"}, {"format": "nvfp4", "amax": 3.0}])
def test_protocol_2_on_the_device(register, options):
    places = set()

    def watched(config):
        kernel = operation_kernel.factory(config)
        return lambda x, *rest: places.add((x.device.index, rest[-1].value)) or kernel(x, *rest)

    register(watched, protocol=2)
    x, format = values(256, 64), options.get("format", "mxfp8")
    assert_cast("mine", x=x, device=4, group_sizes=128, **options)
    found = mxcast.dequantize(mxcast.quantize(on_gpu(x, 4), format))
    assert_ran("mine")
    assert np.array_equal(found, built_in(mxcast.dequantize, built_in(mxcast.quantize, x, format)))
    assert places == {(4, STREAM)}


def test_an_unresolved_key_falls_back_during_capture(register):
    asked = register(factory)
    x = on_gpu(values(48, 33).T)
    with capture() as replay:
        q = mxcast.quantize(x, "mxfp8")
        assert_ran("cuda", "graph capture")
    assert asked == []
    x[:] = values(33, 48, seed=1)
    replay()
    assert parts(q) == parts(built_in(mxcast.quantize, values(33, 48, seed=1), "mxfp8"))

    assert_cast("mine")
    mxcast.set_jit_enabled(True)
    with capture():
        mxcast.quantize(x, "mxfp8")
        assert_ran("mine")


def test_a_compile_does_not_end_the_capture_of_another_stream(register):
    register(factory)
    with capture(STREAM + 16):
        assert_cast("mine")


def test_the_arguments_of_transformer_engines_factory(register_te):
    calls = register_te(te_factory)
    x = on_gpu(values(33, 48))
    assert_cast(TE, x=values(dtype=np.float16), format="mxfp8_e5m2", columnwise=True)
    assert_cast(TE, swizzle=True, track_amax=True, activation="srelu")
    _, dbias = mxcast.quantize_backward(x, x, "mxfp8", activation="relu")
    assert_ran(TE)
    np.testing.assert_allclose(dbias, np.maximum(x, 0).sum(axis=0), 1e-5)
    yes, no = True, False
    assert [call[1:] for call in calls] == [
        ("Float16", "Float8E5M2", yes, yes, no, no, no, no, no, no, "none"),
        ("Float32", "Float8E4M3", yes, no, yes, yes, no, no, yes, no, "srelu"),
        ("Float32", "Float8E4M3", yes, no, no, no, yes, yes, no, no, "drelu"),
    ]
    assert all(type(flag) is bool for call in calls for flag in call[3:11])


def test_its_kernels_have_one_name_per_architecture(register_te):
    calls = register_te(te_factory)
    for device in (0, 1, 4, 0, 1, 4):
        assert_cast(TE, device=device)
    first, second, third = (call[0] for call in calls)
    assert first == third != second


def test_it_is_asked_only_for_mxfp8_on_a_gpu(register_te):
    calls = register_te(te_factory)
    assert_cast("cuda", format="nvfp4")
    mxcast.quantize(values(), "mxfp8")
    assert_ran("cpu")
    assert calls == []


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda: False, f"{TE}: declined"),
        (lambda: True, "is not registered"),
        (lambda: "yes", "not a bool"),
        (lambda: int("x"), "ValueError: invalid literal"),
    ],
)
def test_its_refusals_are_remembered(register_te, answer, reason):
    calls = register_te(lambda *_: answer())
    assert_cast("cuda", reason)
    assert_cast("cuda", reason)
    assert len(calls) == 1


def test_its_absence_is_not_remembered(register_te):
    assert_cast("cuda", f"{TE}: its factory is not registered")
    x = on_gpu(values())
    mxcast.quantize(x, "mxfp8")
    register_te(te_factory)
    mxcast.quantize(x, "mxfp8")
    assert_ran(TE)


def test_ctrl_c_in_it(register_te):
    def interrupted(*_):
        raise KeyboardInterrupt

    calls = register_te(lambda *a: interrupted() if len(calls) == 1 else te_factory(*a))
    with pytest.raises(KeyboardInterrupt):
        assert_cast(TE)
    assert_cast(TE)


def test_the_order_is_registered_then_global_then_bundled(register, register_te, bundled):
    register(lambda config: factory(config) if config.swizzle else None)
    register_te(lambda *arguments: arguments[4] and te_factory(*arguments))
    bundled.factory = factory
    assert_cast("mine", swizzle=True, columnwise=True)
    assert_cast(TE, "mine: declined", columnwise=True)
    assert_cast("cutedsl", "mine: declined", f"{TE}: declined")


def test_without_the_extra_the_reason_says_what_to_install(bundled, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    bundled.factory = bundled_factory
    assert_cast("cuda", "pip install 'mxcast[cutedsl]'")
