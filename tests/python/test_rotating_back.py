"""Dequantizing a rotated columnwise copy, against the inverse rotation in float64."""

import ml_dtypes
import numpy as np
import pytest

import mxcast
from support.arrays import raw, values

BF16 = ml_dtypes.bfloat16
COLUMNS = {"format": "nvfp4", "rowwise": False, "columnwise": True}


def rotated_back_in_float64(q):
    stored = mxcast.Quantized("nvfp4", q.shape, **q._keywords() | {"hadamard": None})
    runs = np.float64(mxcast.dequantize(stored, "float32")).reshape(-1, 16, q.shape[-1])
    parity = [[(i & j).bit_count() + (q.hadamard >> i & 1) for i in range(16)] for j in range(16)]
    return np.linalg.inv((-1.0) ** np.array(parity) / 4) @ runs


@pytest.mark.parametrize(
    "options",
    [
        {"hadamard": True},
        {"hadamard": 0},
        {"hadamard": 0xFFFF, "swizzle": True},
        {"hadamard": 0x8001, "scale_type": "ue5m3"},
        {"hadamard": True, "four_over_six": "mse", "scale_bound": 256},
        {"hadamard": True, "rng": (3, 4), "group_sizes": [128, 0, 256]},
        {"hadamard": 0x00F1, "group_sizes": 48},
    ],
    ids=str,
)
def test_the_rotation_is_undone(options):
    x = values(384, 50)
    q = mxcast.quantize(x, **COLUMNS, **options)
    exact, found = rotated_back_in_float64(q), mxcast.dequantize(q, "float32")
    # Each side rounds products to float32, and a rotation keeps the norm of its run.
    bound = 2**-23 * np.linalg.norm(exact, axis=1, keepdims=True)
    assert (np.abs(found.reshape(exact.shape) - exact) <= bound).all()
    assert np.linalg.norm(found - np.float64(x)) < 0.2 * np.linalg.norm(np.float64(x))
    for dtype in (BF16, np.float16):
        assert raw(mxcast.dequantize(q, dtype)) == raw(found.astype(dtype))


def test_a_column_whose_rotation_is_representable_comes_back_exactly():
    x = np.zeros((16, 1), BF16)
    x[0], x[3] = 4, 8  # Rotated, these are 3 and -1, which are 6 and -2 times the block's factor.
    q = mxcast.quantize(x, **COLUMNS, hadamard=True)
    assert raw(mxcast.dequantize(q)) == raw(x)


def test_only_the_columnwise_copy_is_rotated_back():
    x = values(32, 48)
    both = mxcast.quantize(x, "nvfp4", columnwise=True, hadamard=True)
    assert raw(mxcast.dequantize(both)) == raw(mxcast.dequantize(mxcast.quantize(x, "nvfp4")))
    alone = mxcast.quantize(x, **COLUMNS, hadamard=True)
    assert raw(mxcast.dequantize(both, columnwise=True)) == raw(mxcast.dequantize(alone))


def test_a_rotated_copy_has_whole_runs():
    q = mxcast.quantize(values(24, 32), **COLUMNS)
    wrong = mxcast.Quantized("nvfp4", q.shape, **q._keywords() | {"hadamard": True})
    with pytest.raises(ValueError, match="hadamard needs a multiple of 16 rows, not 24"):
        mxcast.dequantize(wrong)
