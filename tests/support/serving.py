"""The casts of a serving step, and what must hold for them in any framework and on any device."""

import numpy as np

import mxcast

from .arrays import assert_same, raw, values

SIZES = [3, 0, 130, 7]
X, RESIDUAL = values(140, 128), values(140, 128, seed=1)
WEIGHT, BIAS = values(128, seed=2), values(128, seed=3)
FACTORS = values(140, dtype=np.float32, seed=4)
IMPORTANCE = np.abs(values(128, dtype=np.float32, seed=5))
RAGGED = {"group_sizes": SIZES, "group_align": 1}

# The activation is one whose bytes are the same on every device.
CASTS = {
    "ragged": {"format": "mxfp8", "columnwise": True, "transpose": True, "swizzle": True, **RAGGED},
    "factors": {"format": "nvfp4", "activation": "reglu", "gate_interleave": 32, **RAGGED}
    | {"row_factors": FACTORS},
    "search": {"format": "nvfp4", "search": True, "importance": IMPORTANCE, "pad_scales": False}
    | {"global_scale": np.float32([30])},
}


def converted(options, convert):
    return {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def floats(tensor):
    """A float32 tensor of any framework, flat and in NumPy."""
    return np.frombuffer(raw(tensor), np.float32)


def check_casts(convert, wrap=lambda function: function, api=mxcast):
    """Each of `CASTS` has NumPy's bytes. `wrap` may compile the call."""
    for options in CASTS.values():
        theirs, expected = converted(options, convert), mxcast.quantize(X, **options)

        def round_trip(x, theirs=theirs):
            q = api.quantize(x, **theirs)
            return q, api.dequantize(q)

        q, decoded = wrap(round_trip)(convert(X))
        assert_same(q, expected)
        assert repr(q) == repr(expected)
        assert raw(decoded) == raw(mxcast.dequantize(expected))


def check_norm(result, x=X, residual=RESIDUAL):
    """`result` is NVFP4 of the LayerNorm with `WEIGHT` and `BIAS`.

    Devices add in different orders, so the bytes are checked given the result's own statistics.
    """
    total = (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype)
    assert raw(result.residual) == raw(total)
    exact, mean, rstd = total.astype(np.float64), floats(result.mean), floats(result.rstd)
    np.testing.assert_allclose(rstd, (exact.var(1) + 1e-6) ** -0.5, rtol=1e-5)
    assert (abs(mean - exact.mean(1)) <= 1e-5 * abs(exact).mean(1)).all()
    centred = total.astype(np.float32) - mean[:, None]
    y = centred * rstd[:, None] * WEIGHT.astype(np.float32) + BIAS.astype(np.float32)
    assert_same(result.q, mxcast.quantize(y.astype(x.dtype), "nvfp4"))


def layer_norm(convert, api=mxcast):
    """The function of `x` and `residual` whose result `check_norm` takes."""
    weight, bias = convert(WEIGHT), convert(BIAS)
    return lambda x, residual, **keywords: api.quantize_norm(
        x, weight, "nvfp4", norm="layer", bias=bias, residual=residual, **keywords
    )


def check_factors_grad(convert, wrap=lambda function: function, api=mxcast):
    """The backward pass of ReGLU with factors has NumPy's bytes, and float64's sums."""
    options = {"activation": "reglu", "dbias": False, "row_factors_grad": True}
    grad = values(140, 64, seed=6)
    q, _, found = wrap(
        lambda grad, x, p: api.quantize_backward(grad, x, "mxfp8", row_factors=p, **options)
    )(*map(convert, (grad, X, FACTORS)))
    assert_same(q, mxcast.quantize_backward(grad, X, "mxfp8", row_factors=FACTORS, **options)[0])
    x = X.astype(np.float64)
    terms = grad.astype(np.float64) * np.maximum(x[:, :64], 0) * x[:, 64:]
    assert (abs(floats(found) - terms.sum(1)) <= 1e-5 * abs(terms).sum(1)).all()
