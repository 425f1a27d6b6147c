"""`linear` on NumPy arrays: its results, its arguments and its refusals."""

import ml_dtypes
import numpy as np
import pytest

import mxcast
from support import products
from support.arrays import DTYPES, FORMATS, raw, values
from support.products import assert_within_bound


def test_a_worked_example():
    weights = np.zeros((2, 16), np.float32)
    weights[0, :3], weights[1, :3] = [6, -3, 0.5], [1.5, 1.5, 0]
    x = np.zeros(16, np.float16)
    x[:3] = [1, 2, 4]
    y = mxcast.linear(x, mxcast.quantize(weights, "nvfp4"), np.array([10, 0.25], np.float16))
    assert y.dtype == np.float16 and y.tolist() == [12, 4.75]
    assert mxcast.last_dispatch().backend == "cpu"


@pytest.mark.parametrize("name", products.PRODUCTS)
def test_every_kind_of_argument(name):
    assert isinstance(products.check(name, np.asarray), np.ndarray)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_type(format, dtype):
    x, w = values(2, 11, 208, dtype=dtype), mxcast.quantize(values(70, 208, seed=1), format)
    assert_within_bound(mxcast.linear(x, w), x, w)


@pytest.mark.parametrize(
    "options",
    [{"four_over_six": "mse", "scale_bound": 256}, {"scale_type": "ue5m3"}, {"block_2d": True}],
    ids=str,
)
def test_the_options_of_the_cast_are_honoured(options):
    x, w = values(3, 64), mxcast.quantize(values(32, 64, seed=1), "nvfp4", **options)
    assert_within_bound(mxcast.linear(x, w), x, w)


def test_the_bytes_of_a_checkpoint_serve_as_they_are():
    x, q = values(5, 80), mxcast.quantize(values(24, 80, seed=1), "nvfp4")
    scale = q.scale[:24, :5].view(np.uint8).copy()
    w = mxcast.Quantized("nvfp4", q.shape, data=q.data, scale=scale, amax=q.amax)
    assert raw(mxcast.linear(x, w)) == raw(mxcast.linear(x, q))


def test_x_may_have_any_strides():
    x, w = values(64, 128), mxcast.quantize(values(8, 64, seed=1), "mxfp4")
    for view in (x[:, 3:67], x[:, :64].T, x[::-1, ::2], np.broadcast_to(x[0, :64], (3, 64))):
        assert raw(mxcast.linear(view, w)) == raw(mxcast.linear(view.copy(), w))


def test_out_is_returned_and_sets_the_type_for_a_quantized_x():
    x, w, _, _ = products.arguments("quantized-x")
    out = np.empty((3, 3, 40), np.float32)
    assert mxcast.linear(x, w, out=out) is out
    assert_within_bound(out, x, w, dtype=np.float32)


def test_rows_past_the_counts_are_zeros_in_a_new_result_and_kept_in_out():
    x, w, bias, _ = products.arguments("experts-list")
    counts, out = np.array([2, 0, 1, 0]), np.full((3, 3, 40), 7, x.dtype)
    mxcast.linear(x, w, bias, [2, 0, 7, 0])  # Leaves freed memory that is not zero.
    assert_within_bound(mxcast.linear(x, w, bias, counts), x, w, bias, counts)
    mxcast.linear(x, w, bias, counts, out)
    assert_within_bound(out[0], x[0], w, bias, counts)
    assert (out[1:] == 7).all()


def test_empty_dimensions():
    w, bias = mxcast.quantize(np.zeros((3, 0), np.float32), "nvfp4"), np.float32([1, 2, 3])
    assert mxcast.linear(np.zeros((2, 0), np.float32), w, bias).tolist() == [[1, 2, 3]] * 2
    assert mxcast.linear(values(0, 32), mxcast.quantize(values(3, 32), "mxfp8")).shape == (0, 3)
    assert mxcast.linear(values(2, 32), mxcast.quantize(values(0, 32), "mxfp8")).shape == (2, 0)


def weight(*shape, **options):
    return mxcast.quantize(values(*shape), "nvfp4", **options)


EXPERTS = weight(2, 8, 32, group_sizes=8)
ODD = np.zeros(257, np.uint8)[1:].view(ml_dtypes.bfloat16).reshape(4, 32)
SHORT = mxcast.Quantized("nvfp4", (8, 32), data=weight(8, 32).data, scale=np.zeros((8, 1), "u1"))

REFUSALS = [
    ({"x": values(4, 48)}, ValueError, r"x has shape \[4, 48\]: .* must be 32, the K of w"),
    ({"x": weight(4, 48)}, ValueError, r"x has shape \[4, 48\]"),
    ({"x": weight(4, 32, group_sizes=2)}, ValueError, "x is a group"),
    ({"x": weight(4, 32, rowwise=False, columnwise=True)}, ValueError, "x is only columnwise"),
    ({"x": np.zeros((4, 32), np.int32)}, TypeError, "x has dtype int32"),
    ({"x": ODD}, ValueError, "x is at 0x.*: it must be aligned to 2 bytes"),
    ({"x": [[0.0] * 32] * 4}, TypeError, "x is a list"),
    ({"w": values(8, 32)}, TypeError, "w is a ndarray: it must be an mxcast.Quantized"),
    ({"w": weight(8, 32, rowwise=False, columnwise=True)}, ValueError, "w is only columnwise"),
    ({"w": weight(2, 4, 32)}, ValueError, r"w has shape \[2, 4, 32\]: one weight is"),
    ({"w": SHORT}, ValueError, r"w.scale has shape \[8, 1\]"),
    ({"w": EXPERTS}, ValueError, "group_sizes is missing"),
    ({"w": weight(4, 4, 32, group_sizes=8), "group_sizes": [2, 2]}, ValueError, "w has shape"),
    ({"bias": values(9)}, ValueError, r"bias has shape \[9\]"),
    ({"bias": np.zeros(8, np.float32)}, TypeError, "bias has dtype float32: it must be bfloat16"),
    ({"w": EXPERTS, "group_sizes": [2, 2], "bias": values(8)}, ValueError, r"2 row\(s\) of 8"),
    ({"group_sizes": [4]}, ValueError, "group_sizes cannot be combined with a w that has no"),
    ({"w": EXPERTS, "group_sizes": [1, 2]}, ValueError, "sum of group_sizes is 3: .* all 4 rows"),
    ({"w": EXPERTS, "group_sizes": [5, -1]}, ValueError, r"group_sizes\[1\] is -1"),
    ({"w": EXPERTS, "group_sizes": [1, 1, 2]}, ValueError, "each of the 2 experts"),
    ({"w": EXPERTS, "group_sizes": 2}, TypeError, "group_sizes is 2: it must be a list"),
    ({"w": EXPERTS, "group_sizes": np.array([3, 2])}, ValueError, "is 5: x has only 4 rows"),
    ({"w": EXPERTS, "group_sizes": np.array([2**63 - 1] * 2)}, ValueError, "x has only 4 rows"),
    ({"w": EXPERTS, "group_sizes": np.float32([2, 2])}, TypeError, "group_sizes has dtype"),
    ({"x": values(2, 2, 32)}, ValueError, r"out has shape \(4, 8\): it must be \(2, 2, 8\)"),
    ({"x": values(4, 32, dtype=np.float16)}, TypeError, "out has dtype bfloat16"),
]


@pytest.mark.parametrize(("changes", "kind", "words"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_refusal_names_the_argument_and_writes_nothing(changes, kind, words):
    out = np.full((4, 8), 7, ml_dtypes.bfloat16)
    with pytest.raises(kind, match=words):
        mxcast.linear(**{"x": values(4, 32), "w": weight(8, 32), "out": out, **changes})
    assert (out == 7).all()


def test_out_cannot_be_x():
    x = values(4, 32)
    with pytest.raises(ValueError, match="out is in the same memory as x"):
        mxcast.linear(x, weight(32, 32), out=x)
