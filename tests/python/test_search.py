"""`search` against a brute force in NumPy, and `global_scale`."""

import ml_dtypes
import numpy as np
import pytest

import mxcast
from support.arrays import assert_same, raw, values

X = values(64, 256, dtype=np.float32)
IMPORTANCE = values(256, dtype=np.float32, seed=1) ** 2
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def errors(decoded, weights, block):
    return ((decoded.astype(np.float64) - X) ** 2 * weights).reshape(64, -1, block).sum(-1)


@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["even", "weighted"])
@pytest.mark.parametrize(
    ("format", "block", "steps"), [("nvfp4", 16, range(-3, 8)), ("mxfp4", 32, range(-1, 2))]
)
def test_no_neighbouring_scale_is_better(format, block, steps, importance):
    usual = mxcast.quantize(X, format, pad_scales=False)
    q = mxcast.quantize(X, format, pad_scales=False, search=True, importance=importance)
    weights, least = 1 if importance is None else importance, np.inf
    for step in steps:
        codes = usual.scale.view(np.uint8).astype(int) + step
        if format == "mxfp4":
            scales = 2.0 ** (codes - 127)
        else:
            scales = codes.clip(1, 126).astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
            scales *= usual.amax[0] / 2688
        grid = scales.repeat(block, 1)[..., None] * FP4
        nearest = np.take_along_axis(grid, abs(grid - abs(X)[..., None]).argmin(-1)[..., None], -1)
        least = np.minimum(least, errors(np.sign(X) * nearest[..., 0], weights, block))

    found, default = (errors(mxcast.dequantize(each), weights, block) for each in (q, usual))
    np.testing.assert_allclose(found, least, rtol=1e-4)
    assert (found <= default * (1 + 1e-6)).all() and found.sum() < default.sum()


def test_the_columnwise_copy_is_searched_too():
    q = mxcast.quantize(X, "nvfp4", search=True, rowwise=False, columnwise=True)
    assert raw(q.columnwise_data) == raw(mxcast.quantize(X.T, "nvfp4", search=True).data)


@pytest.mark.parametrize("gain", [64, 64.0, np.float32(64), np.float32([64])], ids=repr)
def test_a_global_scale_stands_for_its_amax(gain):
    assert_same(
        mxcast.quantize(X, "nvfp4", global_scale=gain), mxcast.quantize(X, "nvfp4", amax=42)
    )


def test_each_member_has_its_global_scale():
    q = mxcast.quantize(X, "nvfp4", group_sizes=32, global_scale=np.float32([7, 11]))
    assert raw(q.amax) == raw(np.float32(2688) / np.float32([7, 11]))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"format": "mxfp8", "search": True}, ValueError, "search cannot be combined with format"),
        ({"search": True, "rng": (1, 2)}, ValueError, "search cannot be combined with stochastic"),
        ({"search": "mse"}, TypeError, "search is 'mse'"),
        ({"importance": IMPORTANCE}, ValueError, "importance cannot be combined with search"),
        ({"search": True, "importance": -IMPORTANCE}, ValueError, r"importance\[0\] is -"),
        ({"search": True, "importance": IMPORTANCE[1:]}, ValueError, "importance has shape"),
        ({"search": True, "importance": [1.0] * 256}, TypeError, "importance is 256 items"),
        ({"global_scale": 0}, ValueError, "global_scale is 0"),
        ({"global_scale": 1, "amax": 1}, ValueError, "global_scale cannot be combined with amax"),
        ({"global_scale": 1, "row_scaled": True}, ValueError, "global_scale cannot be combined"),
        ({"global_scale": 1, "format": "mxfp4"}, ValueError, "global_scale cannot be combined"),
        ({"global_scale": 1, "typo": 1}, TypeError, "no keyword 'typo': quantize takes"),
    ],
)
def test_refusals(keywords, error, message):
    with pytest.raises(error, match=message):
        mxcast.quantize(X, **{"format": "nvfp4"} | keywords)
