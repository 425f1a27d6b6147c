"""`quantize_norm`, against float64."""

import numpy as np
import pytest

import mxcast
from support import serving
from support.arrays import DTYPES, assert_same, raw, values
from support.serving import BIAS, RESIDUAL, WEIGHT, X


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("mxfp8", {"columnwise": True, "transpose": True, "track_amax": True}),
        ("nvfp4", {"row_scaled": True, "swizzle": True}),
        ("nvfp4", {"global_scale": 100.0, "rng": (1, 2), "pad_scales": False}),
        ("mxfp4", {"search": True, "importance": np.arange(70, dtype=np.float32)}),
    ],
    ids=["mxfp8", "per-token", "global-scale", "search"],
)
def test_the_values_are_those_of_float64(format, options, dtype, norm):
    x = values(2, 5, 70, dtype=dtype) + dtype(1)
    weight, bias = (values(70, dtype=np.float32, seed=seed) for seed in (1, 2))
    keywords = {"norm": norm, "eps": 0.01, "bias": bias, "zero_centered": True}
    r = mxcast.quantize_norm(x, weight, format, **keywords, **options)
    assert (r.residual, r.mean is None, r.rstd.shape) == (None, norm == "rms", (2, 5))

    exact = x.astype(np.float64)
    exact -= exact.mean(-1, keepdims=True) * (norm == "layer")
    rstd = ((exact**2).mean(-1) + 0.01) ** -0.5
    np.testing.assert_allclose(r.rstd, rstd, rtol=1e-5)
    exact = exact * rstd[..., None] * (weight + 1.0) + bias
    # The float32 values that follow from the statistics are near those, and are what is cast.
    centred = x.astype(np.float32) - (0 if r.mean is None else r.mean[..., None])
    y = centred * r.rstd[..., None] * (weight + 1) + bias
    assert (abs(y - exact) <= 1e-5 * abs(exact).max(-1, keepdims=True)).all()
    assert_same(r.q, mxcast.quantize(y.astype(dtype), format, **options))


def test_the_sum_goes_where_it_is_sent():
    norm, residual, elsewhere = serving.layer_norm(np.asarray), RESIDUAL.copy(), np.zeros_like(X)
    serving.check_norm(norm(X, np.asfortranarray(residual)))
    serving.check_norm(r := norm(X, residual, residual_out=elsewhere))
    assert r.residual is elsewhere and raw(residual) == raw(RESIDUAL)
    serving.check_norm(r := norm(X, residual, residual_out=residual))
    assert r.residual is residual


def test_out_is_a_result_or_its_quantized_tensor():
    norm = serving.layer_norm(np.asarray)
    first = norm(RESIDUAL, RESIDUAL)
    before = first.residual.copy()
    second = norm(X, first.residual, out=first)
    assert all(a is b for a, b in zip(first, second, strict=True))
    serving.check_norm(second, residual=before)
    third = norm(X, RESIDUAL, out=first.q)
    assert third.q is first.q and third.rstd is not first.rstd
    serving.check_norm(third)
    assert norm(X, None, out=first).residual is None


@pytest.mark.parametrize("shape", [(128,), (0, 128)])
def test_one_row_and_none(shape):
    r = mxcast.quantize_norm(np.full(shape, 2, np.float32), WEIGHT, "mxfp8", eps=0)
    assert r.rstd.shape == shape[:-1] and (r.rstd == 0.5).all() and r.q.shape == shape


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"norm": "batch"}, ValueError, "norm is .?batch"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": "small"}, TypeError, "eps is 'small'"),
        ({"zero_centered": 1}, TypeError, "zero_centered is 1"),
        ({"weight": None}, TypeError, "weight is None"),
        ({"weight": WEIGHT[:64]}, ValueError, "weight has shape"),
        ({"bias": BIAS.astype(np.float32)}, TypeError, "bias has dtype float32"),
        ({"residual": X[:5]}, ValueError, "residual has shape"),
        ({"residual": X.astype(np.float32)}, TypeError, "residual has dtype"),
        ({"residual": None}, ValueError, "residual is missing"),
        ({"residual_out": X}, ValueError, "in the same memory as x"),
        ({"residual_out": X.T.copy()}, ValueError, "residual_out has shape"),
        ({"activation": "gelu"}, ValueError, "norm cannot be combined with activation"),
        ({"row_factors": serving.FACTORS}, ValueError, "norm cannot be combined with row_factors"),
        ({"group_sizes": [140]}, TypeError, "no keyword 'group_sizes'"),
        ({"out": X}, TypeError, "out is a ndarray"),
        ({"swizzle": True}, ValueError, "out has swizzle False"),
    ],
)
def test_a_refused_call_writes_nothing(keywords, error, message):
    q, residual = mxcast.quantize(X, "mxfp8"), RESIDUAL.copy()
    given = {"weight": WEIGHT, "residual": residual, "residual_out": residual, "out": q} | keywords
    with pytest.raises(error, match=message):
        mxcast.quantize_norm(X, format="mxfp8", **given)
    assert raw(residual) == raw(RESIDUAL)
    assert_same(q, mxcast.quantize(X, "mxfp8"))
