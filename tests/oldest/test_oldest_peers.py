"""The oldest PyTorch, TVM-FFI and CuTeDSL that mxcast supports, with no compiler at hand."""

import io
import pickle
import shutil
from importlib.metadata import version

import pytest
import torch
import tvm_ffi

import mxcast
import mxcast.torch
from support.arrays import CASTS, assert_same, raw, to_torch, values
from support.backends import python
from support.container import KINDS, check_against_numpy, saved_and_loaded

X = values(384, 96)


def test_this_is_the_environment_that_is_meant():
    assert torch.__version__.startswith("2.6.")
    assert (tvm_ffi.__version__, version("nvidia-cutlass-dsl")) == ("0.1.11", "4.8.0")
    assert not any(map(shutil.which, ["c++", "g++", "clang++"]))
    with pytest.raises(RuntimeError, match="float8"):
        tvm_ffi.from_dlpack(torch.zeros(1, dtype=torch.float8_e4m3fn))


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("module", [mxcast, mxcast.torch])
def test_the_bytes_equal_numpys(module, cast):
    expected = mxcast.quantize(X, **CASTS[cast])
    q = module.quantize(to_torch(X), **CASTS[cast])
    assert_same(q, expected)
    assert raw(module.dequantize(mxcast.swizzle(q))) == raw(mxcast.dequantize(expected))
    assert_same(
        mxcast.quantize(to_torch(-X), **CASTS[cast], out=q), mxcast.quantize(-X, **CASTS[cast])
    )


@pytest.mark.parametrize(
    ("format", "data", "scale"),
    [
        ("mxfp8", torch.float8_e4m3fn, torch.uint8),
        ("mxfp8_e5m2", torch.float8_e5m2, torch.uint8),
        ("nvfp4", torch.uint8, torch.float8_e4m3fn),
        ("mxfp4", torch.uint8, torch.uint8),
    ],
)
def test_a_missing_type_is_uint8_also_after_saving(format, data, scale):
    q, file = mxcast.quantize(to_torch(X), format), io.BytesIO()
    torch.save(q, file)
    for twin in (q, pickle.loads(pickle.dumps(q)), torch.load(io.BytesIO(file.getvalue()))):
        assert (twin.data.dtype, twin.scale.dtype) == (data, scale)
        assert_same(twin, q)


def test_fp8_keeps_its_name_in_errors():
    q = mxcast.quantize(to_torch(X), "mxfp8")
    with pytest.raises(TypeError, match="x has dtype float8_e4m3fn"):
        mxcast.quantize(q.data, "mxfp8")
    with pytest.raises(TypeError, match="data has dtype float8_e4m3fn"):
        mxcast.dequantize(mxcast.Quantized("mxfp8_e5m2", q.shape, data=q.data, scale=q.scale))


def test_autograd_notices_an_overwritten_buffer():
    q = mxcast.quantize(to_torch(X), "nvfp4")
    loss = torch.ones(1, requires_grad=True) * q.amax
    mxcast.quantize(to_torch(X), "nvfp4", out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_can_be_overwritten():
    with torch.inference_mode():
        q = mxcast.quantize(to_torch(-X), "mxfp8")
        assert_same(mxcast.quantize(to_torch(X), "mxfp8", out=q), mxcast.quantize(X, "mxfp8"))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_the_operators_trace(format):
    def round_trips(x):
        q = mxcast.torch.quantize(x, format)
        return mxcast.torch.dequantize(q), mxcast.torch.fake_quantize(x, format)

    torch.compiler.reset()
    expected = raw(mxcast.dequantize(mxcast.quantize(X, format)))
    found = torch.compile(round_trips, fullgraph=True, backend="aot_eager")(to_torch(X))
    assert [raw(each) for each in found] == [expected, expected]


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_emulated_training_is_near_the_exact_one(format):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32), torch.randn(48, 64)

    def gradient():
        return torch.autograd.grad(layer(x).square().sum(), layer.weight)[0]

    exact = gradient()
    mxcast.torch.emulate_linears(layer, format, mode="training")
    assert 0 < torch.dist(gradient(), exact) < 0.3 * exact.norm()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_a_packed_layer_computes_and_passes_gradients(format):
    layer, x = torch.nn.Linear(96, 40), torch.randn(5, 96, requires_grad=True)
    weight = mxcast.torch.fake_quantize(layer.weight.detach(), format)
    mxcast.torch.quantize_linears(layer, format)
    layer(x).sum().backward()
    torch.testing.assert_close(layer(x), x @ weight.T + layer.bias)
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))
    assert layer.weight.shape == (40, 96)


COMPILE = """
import tvm_ffi, mxcast, mxcast.cutedsl

config = mxcast.Config(
    format="mxfp8", dtype="bfloat16", rowwise=True, columnwise=True, swizzle=True, amax=False,
    dbias=False, activation=None, backward=False, device="cuda:0", arch=90, key=0,
)
assert type(mxcast.cutedsl.factory(config)) is tvm_ffi.Function
"""


def test_the_cutedsl_backend_compiles_to_a_native_function():
    python(COMPILE, CUTE_DSL_ARCH="sm_90a")


@pytest.mark.parametrize("kind", KINDS)
def test_slices_joins_and_the_pytree(kind):
    check_against_numpy(to_torch, kind)
    q = mxcast.quantize(to_torch(X), **KINDS[kind])
    mxcast.torch.register_pytree()
    assert_same(torch.utils._pytree.tree_map(torch.clone, q), q)


def test_files(tmp_path):
    for q, loaded in saved_and_loaded(to_torch, tmp_path):
        assert (loaded.data.dtype, loaded.scale.dtype) == (q.data.dtype, q.scale.dtype)
