"""A wrong argument raises an error that names it, and nothing is written."""

import ml_dtypes
import numpy as np
import pytest

import mxcast
from support.arrays import contents, values

X = values(256, 64, dtype=np.float32)
ONE = np.ones(1, np.float32)


def swapped(array):
    """The same values in the other byte order."""
    return array.view(np.uint16).byteswap().view(array.dtype.newbyteorder())


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (X.astype(np.float64), TypeError, "x has dtype float64: .*float32, float16 or bfloat16"),
        (X.astype(np.int32), TypeError, "x has dtype int32: .*float32, float16 or bfloat16"),
        (X.astype(np.int8), TypeError, "x has dtype int8"),
        (X > 0, TypeError, "x has dtype bool"),
        (X.astype(ml_dtypes.float8_e4m3fn), TypeError, "x has dtype float8_e4m3fn"),
        (X.astype(ml_dtypes.float4_e2m1fn), TypeError, "x has dtype float4_e2m1fn"),
        (np.zeros(32, ml_dtypes.int4), TypeError, "x has dtype int4"),
        (X.astype(object), TypeError, "dtype object.*pass numpy.ascontiguousarray"),
        (X.astype(">f4"), TypeError, "dtype >f4.*pass numpy.ascontiguousarray"),
        (swapped(values(4, 32)), TypeError, "dtype .*pass numpy.ascontiguousarray"),
        (np.zeros(32, "f4,u1")["f0"], TypeError, r"strides \(5,\).*pass numpy.ascontiguousarray"),
        (np.ma.masked_less(X, 0), TypeError, r"x is a MaskedArray: .*x.filled\(0\)"),
        ([1.0, 2.0], TypeError, "x is a list: .*numpy.asarray"),
        (np.float32(1), TypeError, "x is a float32: .*numpy.asarray"),
        (None, TypeError, "x is None"),
        (X[:, :33], ValueError, "must be even, not 33"),
        (np.array(1, np.float32), ValueError, "must be even, not 1"),
    ],
)
def test_a_bad_tensor(x, error, message):
    with pytest.raises(error, match=message):
        mxcast.quantize(x, "nvfp4")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "fp4"}, ValueError, 'format is "fp4": it must be one of mxfp8, '),
        ({"format": None}, TypeError, "format is None"),
        ({"swizle": True}, TypeError, "no keyword 'swizle': .*swizzle"),
        ({"swizzle": "no"}, TypeError, "swizzle is 'no': .*bool"),
        ({"activation": ["gelu"]}, TypeError, r"activation is \['gelu'\]"),
        ({"activation": "tanh"}, ValueError, 'activation is "tanh": .*gelu'),
        ({"activation": "gelu", "limit": 3}, ValueError, "limit .* with activation gelu"),
        ({"rowwise": False}, ValueError, "rowwise=false cannot be combined with columnwise"),
        ({"hadamard": 1 << 16}, ValueError, "hadamard is 65536"),
        ({"hadamard": 1 << 80}, ValueError, "hadamard is 1208925819614629174706176"),
        ({"scale_rounding": "up"}, ValueError, "scale_rounding cannot be combined with .*nvfp4"),
        ({"four_over_six": True}, TypeError, "four_over_six is True"),
        ({"four_over_six": "mse", "rng": (1, 2)}, ValueError, "four_over_six .* with .*rng"),
        ({"amax": ONE.astype(ml_dtypes.bfloat16)}, TypeError, "amax has dtype bfloat16"),
        ({"amax": np.ones(2, np.float32)}, ValueError, r"amax has shape \[2\]"),
        ({"amax": np.ma.masked_less(ONE, 2)}, TypeError, "amax is a MaskedArray"),
        ({"amax": -1.0}, ValueError, "amax is -1"),
        ({"amax": "1"}, TypeError, 'amax is "1": it must be a number or a tensor'),
        ({"amax": True}, TypeError, "amax is True"),
        ({"columnwise_amax": 1.0}, ValueError, "columnwise_amax cannot be combined"),
        ({"rng": 5}, TypeError, r"rng is 5: it must be \(seed, offset\)"),
        ({"rng": (1 << 64, 0)}, ValueError, "rng is .* 64 bits"),
        ({"noop": True}, TypeError, "noop is True: it must be a tensor"),
        ({"group_sizes": [100, 156]}, ValueError, r"group_sizes\[0\] is 100: .*multiple of 128"),
        ({"group_sizes": [384, -128]}, ValueError, "member 0 of group_sizes"),
        ({"group_sizes": [128]}, ValueError, "group_sizes adds up to 128: .* 256 rows"),
        ({"group_sizes": []}, ValueError, "length of group_sizes is 0"),
        ({"group_sizes": [128.0, 128]}, TypeError, "group_sizes is .*list of integers"),
        ({"group_sizes": 100}, ValueError, "group_sizes is 100: it must divide"),
    ],
)
def test_a_bad_option_leaves_out_as_it_was(options, error, message):
    q = mxcast.quantize(-X, "nvfp4")
    before = contents(q)
    with pytest.raises(error, match=message):
        mxcast.quantize(X, **{"format": "nvfp4", **options}, out=q)
    assert contents(q) == before


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"format": "mxfp8_e5m2"}, "out has format mxfp8: this cast gives mxfp8_e5m2"),
        (X, {"swizzle": True}, "out has swizzle False"),
        (X, {"columnwise": True}, "out has columnwise False"),
        (X, {"track_amax": True}, "out.amax is None"),
        (X, {"group_sizes": [128, 128]}, "out has members None: this cast gives 2"),
        (X, {"activation": "swiglu"}, r"out has shape \(256, 64\): this cast gives \(256, 32\)"),
        (X.reshape(2, 128, 64), {}, "out has shape"),
    ],
)
def test_an_out_of_another_cast_is_refused(x, options, message):
    q = mxcast.quantize(-X, "mxfp8")
    before = contents(q)
    with pytest.raises(ValueError, match=message):
        mxcast.quantize(x, **{"format": "mxfp8", **options}, out=q)
    assert contents(q) == before


def wrap(format="mxfp8", **changes):
    buffers = {"data": np.zeros((256, 64), np.uint8), "scale": np.zeros((256, 4), np.uint8)}
    return mxcast.Quantized(format, (256, 64), **{**buffers, **changes})


def cast_into(out, format="mxfp8", **options):
    return mxcast.quantize(X, format, out=out, **options)


FROZEN = np.frombuffer(bytes(256 * 64), np.uint8).reshape(256, 64)
HALF = np.zeros((256, 32), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cast_into(X), TypeError, "out is a ndarray: it must be an mxcast.Quantized"),
        (lambda: cast_into(wrap(data=FROZEN)), ValueError, "out is read-only"),
        (lambda: cast_into(wrap(data=HALF)), ValueError, r"data has shape \[256, 32\]"),
        (lambda: cast_into(wrap(scale=HALF[:9])), ValueError, r"scale has shape \[9, 32\]"),
        (lambda: cast_into(wrap(amax=ONE)), ValueError, "out.amax .* stale"),
        (lambda: cast_into(wrap("nvfp4", data=HALF), "nvfp4", amax=1), ValueError, "out.amax"),
        (lambda: cast_into(None, noop=ONE), ValueError, "noop cannot be combined with out=None"),
        (lambda: cast_into(None, amax=1.0), ValueError, "amax cannot be combined with .*mxfp8"),
        (lambda: cast_into(None, group_sizes=ONE), TypeError, "group_sizes has dtype float32"),
        (lambda: wrap(data=None), ValueError, "needs data or columnwise_data"),
        (lambda: wrap(scale=[1]), TypeError, "scale is a list"),
        (lambda: mxcast.dequantize(wrap(scale=None)), ValueError, "scale is missing"),
        (lambda: mxcast.dequantize(X), TypeError, "q is a ndarray"),
        (lambda: mxcast.dequantize(wrap(), "float64"), TypeError, "dtype is 'float64'"),
        (lambda: mxcast.dequantize(wrap(), float), TypeError, "dtype is <class 'float'>"),
        (lambda: mxcast.dequantize(wrap(), columnwise=True), ValueError, "no columnwise copy"),
        (lambda: mxcast.dequantize(wrap(), out=X.T), ValueError, r"out has shape \(64, 256\)"),
        (lambda: mxcast.dequantize(wrap(), "float16", out=X), TypeError, "out has dtype float32"),
        (lambda: mxcast.dequantize(wrap(), out=swapped(values(256, 64))), TypeError, "DLPack"),
        (lambda: mxcast.quantize_backward(X, X, "mxfp8"), ValueError, "x .* activation=None"),
        (lambda: mxcast.activate_backward(X, None, "gelu"), TypeError, "x is None"),
        (lambda: mxcast.activate_backward(X, X, "geglu"), ValueError, "grad has shape"),
        (lambda: mxcast.activate(X, "gelu", swizzle=True), TypeError, "no keyword 'swizzle'"),
        (lambda: mxcast.activate(X.astype("f8"), "gelu"), TypeError, "x has dtype float64"),
        (lambda: mxcast.amax(X, hadamard=True), ValueError, "hadamard .* columnwise=false"),
        (lambda: mxcast.amax(X, columnwise=True, out=ONE), TypeError, "out is not a pair"),
        (lambda: mxcast.hadamard_transform(X), TypeError, "hadamard needs bfloat16"),
    ],
)
def test_other_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
