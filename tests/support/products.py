"""Calls of `linear` that every framework must get right, and the bound that judges them."""

import ml_dtypes
import numpy as np

import mxcast
from support.arrays import raw, values

COUNTS = [3, 0, 5, 1]

# Between them, these products pass every kind of argument.
PRODUCTS = {
    "nvfp4": {"w": {"format": "nvfp4"}},
    "row-scaled": {"w": {"format": "nvfp4", "row_scaled": True, "swizzle": True}, "bias": True},
    "mxfp8-f16": {"w": {"format": "mxfp8", "columnwise": True}, "dtype": np.float16, "bias": True},
    "quantized-x": {"w": {"format": "mxfp4"}, "x": {"format": "nvfp4"}},
    "experts-list": {"w": {"format": "nvfp4", "group_sizes": 40}, "counts": list, "bias": True},
    "experts-tensor": {"w": {"format": "nvfp4", "group_sizes": 40}, "counts": np.array},
}


def arguments(name, upload=lambda array: array):
    """The x, w, bias and group_sizes of a product, cast from arrays that `upload` has converted."""
    case = PRODUCTS[name]
    dtype, experts = case.get("dtype", ml_dtypes.bfloat16), [4] * ("counts" in case)
    x = upload(values(3, 3, 96, dtype=dtype, seed=1))
    w = mxcast.quantize(upload(values(*experts, 40, 96)), **case["w"])
    bias = upload(values(*experts, 40, dtype=dtype, seed=2)) if "bias" in case else None
    counts = COUNTS if experts else None
    if case.get("counts") is np.array:
        counts = upload(np.array(COUNTS, np.int32))
    return mxcast.quantize(x, **case["x"]) if "x" in case else x, w, bias, counts


def float64(x):
    """The values of a NumPy array, or of a `Quantized` that holds some."""
    x = mxcast.dequantize(x, "float32") if isinstance(x, mxcast.Quantized) else x
    return x.astype(np.float64)


def assert_within_bound(y, x, w, bias=None, counts=None, dtype=None):
    """Judges `y`, of any framework, by the float64 product of NumPy's arguments."""
    dtype = np.dtype(dtype or x.dtype)
    x, w = float64(x), float64(w)
    assert tuple(y.shape) == (*x.shape[:-1], w.shape[-2])
    x = x.reshape(-1, x.shape[-1])
    owners = np.zeros(len(x), int) if counts is None else np.repeat(range(len(counts)), counts)
    w = w.reshape(-1, *w.shape[-2:])
    exact, magnitude = np.zeros((2, len(x), w.shape[1]))
    for expert in set(owners):
        rows = np.flatnonzero(owners == expert)
        exact[rows], magnitude[rows] = x[rows] @ w[expert].T, abs(x[rows]) @ abs(w[expert]).T
        if bias is not None:
            exact[rows] += float64(bias).reshape(len(w), -1)[expert]
    found = np.frombuffer(raw(y), dtype).astype(np.float64).reshape(exact.shape)
    bound = float(ml_dtypes.finfo(dtype).eps) * abs(exact) + 2.0**-15 * magnitude
    assert (abs(found - exact) <= bound).all()


def check(name, upload, linear=mxcast.linear):
    """Makes one of the `PRODUCTS` in the framework of `upload`, judges it, and returns it."""
    y = linear(*arguments(name, upload))
    assert_within_bound(y, *arguments(name))
    return y
