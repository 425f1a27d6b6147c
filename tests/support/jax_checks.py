"""What must hold for JAX on any device. A test module imports these and defines `device`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mxcast
from support import serving
from support.arrays import CASTS, assert_same, raw, values


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("cast", CASTS)
def test_the_bytes_equal_numpys(cast, traced, device):
    wrap = jax.jit if traced else lambda function: function
    x = values(384, 96)
    expected = mxcast.quantize(x, **CASTS[cast])
    q = wrap(functools.partial(mxcast.quantize, **CASTS[cast]))(jax.device_put(x, device))
    assert q.data.devices() == q.scale.devices() == {device}
    assert q.scale.dtype == expected.scale.dtype
    assert_same(q, expected)
    y = wrap(mxcast.dequantize)(q)
    assert y.dtype == jnp.bfloat16
    assert raw(y) == raw(mxcast.dequantize(expected))


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
def test_a_cast_waits_for_its_input_and_its_reader_for_the_cast(traced, device):
    size = 512 if device.platform == "cpu" else 4096

    @jax.jit
    def slowly(x, identity):
        return jax.lax.fori_loop(0, 20, lambda _, x: x @ identity, x)

    def round_trip(x, identity):
        return mxcast.dequantize(mxcast.quantize(slowly(x, identity), "mxfp8")).min()

    run = jax.jit(round_trip) if traced else round_trip
    identity = jnp.eye(size, device=device)
    for value in (1.0, 2.0, 3.0):
        assert run(jnp.full((size, size), value, device=device), identity) == value


def test_sizes_and_amaxes_may_be_traced(device):
    def step(x, sizes):
        amax = mxcast.amax(x, group_sizes=sizes) * 2
        return mxcast.quantize_backward(x, None, "nvfp4", amax=amax, group_sizes=sizes)

    x, traced = values(384, 32, dtype=np.float32), jax.jit(step)
    for sizes in np.array([[128, 256], [384, 0]], np.int32):
        q, dbias = traced(*jax.device_put((x, sizes), device))
        expected, expected_dbias = step(x, sizes)
        assert_same(q, expected)
        np.testing.assert_allclose(dbias, expected_dbias, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_casts_of_a_serving_step(wrap, device):
    convert = functools.partial(jax.device_put, device=device)
    serving.check_casts(convert, wrap)
    serving.check_factors_grad(convert, wrap)
    norm, x, residual = serving.layer_norm(convert), convert(serving.X), convert(serving.RESIDUAL)
    serving.check_norm(wrap(norm)(x, residual))
    with pytest.raises(TypeError, match="immutable"):
        norm(x, residual, residual_out=residual)


def test_results_never_share_memory(device):
    first, second = (
        mxcast.quantize(jnp.full((1, 16), value, device=device), "nvfp4") for value in (1.0, 2.0)
    )
    assert (first.amax.tolist(), second.amax.tolist()) == ([1], [2])
    assert jnp.zeros(1, device=device).tolist() == [0]
