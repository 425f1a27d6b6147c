"""What the author of a kernel needs: names, a backend that cannot fall back, and declining."""

import ctypes
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm_ffi

import mxcast
from support import numpy_kernel
from support.backends import assert_cast, assert_ran, built_in, parts, python, values
from support.backends import register as register
from support.host_abi import E4M3, E8M0, FLOAT32, call
from support.operation_kernel import factory


def test_what_a_factory_and_a_kernel_are_given(register):
    def describe(each):
        if isinstance(each, tvm_ffi.Tensor):
            return str(each.dtype), tuple(each.shape), tuple(each.strides)
        return each.value if isinstance(each, ctypes.c_void_p) else each

    calls = []
    kernel = lambda *arguments: calls.append([describe(each) for each in arguments])  # noqa: E731
    asked = register(lambda config: kernel, protocol=2, verify=False)
    x = values(130, 96).reshape(2, 65, 96)
    mxcast.quantize(x, "nvfp4", activation="situglu", beta1=2, swizzle=True, rng=(3, 4))
    (config,) = asked
    assert (config.operation, config.format, config.dtype) == ("quantize", "nvfp4", "float32")
    assert (config.device, config.arch, config.key) == ("cpu", 0, mxcast.last_dispatch().key)
    assert config.options == {"activation": "situglu", "swizzle": True, "rng": True}
    assert {type(each) for each in (config.operation, *config.options, *config.arguments)} == {str}
    assert {config: 1}[config]
    with pytest.raises(TypeError):
        config.options["swizzle"] = False
    assert list(zip(config.arguments, *calls, strict=True)) == [
        ("x", ("float32", (130, 96), (96, 1))),
        ("data", ("float4_e2m1fnx2", (130, 24), (24, 1))),
        ("scale", ("float8_e4m3fn", (256, 4), (4, 1))),
        ("amax", ("float32", (1,), (1,))),
        ("rng_seed", 3),
        ("rng_offset", 4),
        ("beta1", 2.0),
        ("beta2", 25.0),
        ("stream", None),
    ]


def test_both_protocols_stand_in_one_order(register):
    register(factory, "general", protocol=2)
    asked = register(numpy_kernel.factory, "casts")
    assert mxcast.backends() == ["casts", "general", "transformer_engine", "cutedsl"]
    assert_cast("casts")
    assert_cast("general", "casts: activation=reglu is not offered", activation="reglu")
    assert_cast("general", "casts: only mxfp8", format="mxfp4")
    assert len(asked) == 1


def test_an_unknown_protocol():
    with pytest.raises(ValueError, match="protocol is 3: it must be 1 or 2"):
        mxcast.register_backend("mine", factory, protocol=3)
    assert "mine" not in mxcast.backends()


def spoil_far_down(k):
    k["data"][3000:] = 0


def test_a_kernel_that_is_wrong_only_far_down(register):
    register(lambda config: factory(config, after=spoil_far_down), protocol=2)
    assert_cast("cpu", "on [4224, 128], element (3000, 0) of data")
    register(lambda c: numpy_kernel.factory(c, lambda x, data, *_: spoil_far_down({"data": data})))
    assert_cast("cpu", "on [4224, 128], element (3000, 0) of data")


def test_an_amax_that_looks_only_at_the_first_rows(register):
    def kernel(x, amax, stream):
        numpy_kernel.array(amax)[0] = np.abs(numpy_kernel.array(x)[:256]).max()

    register(lambda config: kernel, protocol=2)
    mxcast.amax(values())
    assert_ran("cpu", "on [4224, 128]", "of amax")


@pytest.mark.parametrize(
    ("name", "default", "options"),
    [
        ("limit", 7.0, {"activation": "clamped_swiglu"}),
        ("beta2", 25.0, {"activation": "situglu"}),
        ("hadamard", 0xD7E8, {"hadamard": True, "columnwise": True}),
        ("rng_offset", 0, {"rng": (1, 0)}),
    ],
)
def test_a_kernel_that_assumes_a_constant(register, name, default, options):
    def assuming(config):
        at = config.arguments.index(name)
        return lambda *k: factory(config)(*k[:at], default, *k[at + 1 :])

    register(assuming, protocol=2)
    x = values(dtype=numpy_kernel.FLOATS["bfloat16"])
    assert_cast("cpu", "failed verification", x=x, format="nvfp4", **options)


def test_a_kernel_that_writes_past_the_last_member(register):
    register(lambda c: factory(c, after=lambda k: k["data"][-1].fill(0)), protocol=2)
    assert_cast("cpu", "past the last member", x=values(256), group_sizes=[128, 128])


def only_whole_tiles(config):
    return lambda x, *rest: x.shape[0] % 128 == 0 and factory(config)(x, *rest)


def test_a_kernel_declines_one_shape_and_stays(register, capfd):
    asked = register(only_whole_tiles, protocol=2)
    for _ in range(2):
        assert_cast("cpu", "mine: its kernel for quantize (mxfp8, float32)", "declined this call")
        assert_cast("mine", x=values(128))
    assert len(asked) == 1
    assert capfd.readouterr().err == ""


def test_a_native_kernel_declines(register):
    register(lambda config: tvm_ffi.convert(only_whole_tiles(config)), protocol=2)
    assert_cast("cpu", "declined this call", format="nvfp4", amax=3.0)
    assert_cast("mine", x=values(128), format="nvfp4", amax=3.0)


@pytest.mark.parametrize(
    ("result", "protocol", "make"), [(0, 2, factory), (False, 1, numpy_kernel.factory)]
)
def test_only_false_declines_and_only_in_protocol_2(register, result, protocol, make):
    register(lambda config: lambda *k: make(config)(*k) or result, protocol=protocol)
    assert_cast("mine")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda config: lambda *_: False, "it declined every trial: [128, 128]"),
        (
            lambda config: factory(config, after=lambda _: False),
            "wrote something, and then declined",
        ),
    ],
)
def test_declining_is_no_way_around_verification(register, make, reason):
    register(make, protocol=2)
    assert_cast("cpu", reason)


def test_a_kernel_that_is_retired_gets_one_warning(register, capfd):
    def fail(k):
        if len(k["x"]) == 64:
            k["amax"][:] = 1e9
            raise OSError("launch failed")

    register(lambda config: factory(config, after=fail), protocol=2)
    assert_cast("mine", x=values(32), track_amax=True)
    for _ in range(2):
        assert_cast("cpu", "OSError: launch failed", track_amax=True)
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("mxcast: warning: mine: its kernel for quantize")
    assert "OSError: launch failed; it is retired" in line


def test_use_backend_is_an_opt_in_for_this_thread_and_nests(register):
    register(factory, "old", protocol=2)
    register(numpy_kernel.factory, "new")
    mxcast.set_jit_enabled(False)
    expected = parts(mxcast.quantize(values(), "mxfp8"))

    def backend():
        assert parts(mxcast.quantize(values(), "mxfp8")) == expected
        return mxcast.last_dispatch().backend

    with mxcast.use_backend("old"), ThreadPoolExecutor(1) as pool:
        assert (backend(), pool.submit(backend).result()) == ("old", "cpu")
        for name, runs in ("new", "new"), ("builtin", "cpu"):
            with mxcast.use_backend(name):
                assert backend() == runs
        assert backend() == "old"
        assert not mxcast.jit_enabled()
    assert backend() == "cpu"
    mxcast.set_jit_enabled(True)
    with mxcast.use_backend("builtin"):
        assert backend() == "cpu"
    assert backend() == "new"


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (lambda config: None, {}, "mine: declined quantize"),
        (lambda config: lambda *_: None, {}, "failed verification"),
        (only_whole_tiles, {}, "declined this call"),
        (factory, {"x": values(4, 40)}, "multiple of 16"),
    ],
)
def test_use_backend_raises_where_a_call_would_fall_back(register, make, options, reason):
    register(factory, "spare", protocol=2)
    register(make, protocol=2)
    with mxcast.use_backend("mine"), pytest.raises(RuntimeError, match=reason) as caught:
        mxcast.quantize(options.get("x", values()), "mxfp8")
    assert caught.type is RuntimeError
    assert str(caught.value).startswith('backend "mine" did not serve the call')


def test_use_backend_with_a_name_that_no_backend_has():
    message = 'name is "mien": it must be one of transformer_engine, cutedsl, builtin'
    with pytest.raises(RuntimeError, match=message), mxcast.use_backend("mien"):
        pass
    assert_cast("cpu")


def test_use_backend_lets_calls_pass_that_no_kernel_is_for(register):
    register(factory, protocol=2)
    with mxcast.use_backend("mine"):
        assert mxcast.quantize(values(0, 32), "mxfp8").shape == (0, 32)
        mxcast.quantize(values(256), "mxfp8", group_sizes=[128, 128])
    assert_ran("mine")


def the_faulty_line(*_):
    return {}["tile"]


@pytest.mark.parametrize("is_remembered", [False, True])
@pytest.mark.parametrize("place", ["factory", "verification", "launch"])
def test_use_backend_shows_the_original_traceback(register, place, is_remembered):
    make = the_faulty_line if place == "factory" else lambda config: the_faulty_line
    register(make, protocol=2, verify=place != "launch")
    if is_remembered:
        assert_cast("cpu", "KeyError: 'tile'")
    with pytest.raises(RuntimeError, match="KeyError: 'tile'") as caught:  # noqa: SIM117
        with mxcast.use_backend("mine"):
            mxcast.quantize(values(), "mxfp8")
    assert 'return {}["tile"]' in "".join(traceback.format_exception(caught.value))
    assert is_remembered or isinstance(caught.value.__cause__, KeyError)


def test_use_backend_builds_while_another_thread_does(register):
    def cast():
        with mxcast.use_backend("mine"):
            mxcast.quantize(values(), "mxfp8")
        return mxcast.last_dispatch().backend

    def waiting(config):
        if len(asked) == 1:
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(cast).result() == "mine"
        return factory(config)

    asked = register(waiting, protocol=2)
    assert cast() == "mine"
    assert len(asked) == 2


def swiglu_then_dequantize():
    """Through the C ABI: the backend of each call, and the values."""
    data, scale = np.zeros((64, 48), np.uint8), np.zeros((128, 4), np.uint8)
    q, out = {"data": (data, E4M3), "scale": (scale, E8M0)}, np.zeros((64, 48), np.float32)
    call("nvte_swiglu", {"data": (values(), FLOAT32)}, q)
    first = mxcast.last_dispatch().backend
    call("nvte_dequantize", q, {"data": (out, FLOAT32)})
    return [first, mxcast.last_dispatch().backend], out.tobytes()


def test_the_c_abi_reaches_the_bundled_backend_by_protocol_2():
    code = """
        import mxcast.cutedsl
        from python.test_backend_authoring import built_in, factory, swiglu_then_dequantize

        asked = []
        mxcast.cutedsl.factory = lambda config: asked.append(config) or factory(config)
        backends, result = swiglu_then_dequantize()
        assert backends == ["cutedsl", "cutedsl"], mxcast.last_dispatch()
        assert result == built_in(swiglu_then_dequantize)[1]
        assert [(each.operation, each.options, each.arguments) for each in asked] == [
            ("quantize", {"activation": "swiglu"}, ("x", "data", "scale", "stream")),
            ("dequantize", {}, ("data", "scale", "out", "stream")),
        ]
    """
    python(code, NVTE_ENABLE_CUTEDSL_BACKEND="1")


def test_a_native_kernels_warm_call_runs_no_python(register):
    q = built_in(mxcast.quantize, values(), "mxfp8")
    native = tvm_ffi.get_global_func("ffi.Array")  # It takes anything, and writes nothing.

    def frames(kernel):
        register(lambda config: kernel, protocol=2, verify=False)
        mxcast.dequantize(q)
        seen = []
        sys.setprofile(lambda frame, *_: seen.append(frame.f_globals["__name__"]))
        try:
            mxcast.dequantize(q)
        finally:
            sys.setprofile(None)
        assert_ran("mine")
        return set(seen) & {"mxcast._backends", "mxcast._failures"}

    assert frames(lambda *_: None)
    assert not frames(native)
