"""`quantize` and `dequantize` on NumPy arrays: each keyword means what it says."""

import copy
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest

import mxcast
from support.arrays import CASTS, DTYPES, FORMATS, assert_same, contents, raw, values

ERROR_BOUNDS = {"mxfp8": 0.03, "mxfp8_e5m2": 0.06, "nvfp4": 0.11, "mxfp4": 0.13}


def block(*leading):
    x = np.zeros((1, 32), np.float32)
    x[0, : len(leading)] = leading
    return x


def relative_error(found, expected):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("format", "options", "leading", "scale", "data"),
    [
        ("mxfp8", {}, (1, -0.5, 0.3, -0.0), "77", "78f06a80"),
        ("mxfp8_e5m2", {}, (1, -0.5, 0.3, -0.0), "70", "78f47180"),
        ("mxfp8", {}, (449, 17, 19, -1e-4), "80", "76505280"),
        ("mxfp8", {"scale_rounding": "floor"}, (449, 17, 19, -1e-4), "7f", "7e585a80"),
        ("mxfp8", {}, (np.nan, 1, 2), "78", "7f707800"),
        ("mxfp4", {}, (6, -3, 1, 0.5), "7f", "d7120000"),
        ("nvfp4", {}, (6, -3, 1, 0.25, 0.75, -0.1, 2.5, 5), "7e", "d7028264"),
        ("nvfp4", {"amax": 2688}, (4, 3, 2, 1), "33", "67350000"),
        (
            "nvfp4",
            {"amax": 1536.0, "four_over_six": "mse", "scale_bound": 256},
            (4, 3, 2, 1),
            "38",
            "56240000",
        ),
    ],
)
def test_worked_examples(format, options, leading, scale, data):
    q = mxcast.quantize(block(*leading), format, **options)
    assert (raw(q.scale)[:1].hex(), raw(q.data)[:4].hex()) == (scale, data)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_both_copies_come_back_close(format, dtype):
    x = np.random.default_rng(0).standard_normal((3, 22, 72)).astype(dtype)
    q = mxcast.quantize(x, format, columnwise=True)
    rowwise, columnwise = mxcast.dequantize(q), mxcast.dequantize(q, columnwise=True)
    assert (q.format, q.shape, q.dtype) == (format, x.shape, x.dtype.name)
    transposed = mxcast.dequantize(mxcast.quantize(x.reshape(66, 72).T, format))
    assert raw(columnwise) == raw(transposed.T)
    for y in (rowwise, columnwise):
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        assert 0 < relative_error(y, x) < ERROR_BOUNDS[format]


def test_buffers_have_transformer_engines_shapes_and_ml_dtypes():
    def describe(q):
        return [(getattr(q, name).shape, getattr(q, name).dtype.name) for name in contents(q)]

    x = values(2, 80, 96)
    assert describe(mxcast.quantize(x, "mxfp8", columnwise=True)) == [
        ((2, 80, 96), "float8_e4m3fn"),
        ((256, 4), "float8_e8m0fnu"),
        ((2, 80, 96), "float8_e4m3fn"),
        ((8, 128), "float8_e8m0fnu"),
    ]
    assert describe(mxcast.quantize(x, "nvfp4", columnwise=True, row_scaled=True)) == [
        ((2, 80, 48), "uint8"),
        ((256, 8), "float8_e4m3fn"),
        ((96, 80), "uint8"),
        ((128, 12), "float8_e4m3fn"),
        ((160,), "float32"),
        ((96,), "float32"),
    ]


def test_ml_dtypes_decodes_mxfp8_as_we_do():
    q = mxcast.quantize(values(40, 64), "mxfp8")
    scales = q.scale[:40, :2].astype(np.float32).repeat(32, axis=1)
    assert raw(q.data.astype(np.float32) * scales) == raw(mxcast.dequantize(q, "float32"))


VIEWS = {
    "columns": lambda x: x[:, 64:128],
    "transposed": lambda x: x.T,
    "unaligned": lambda x: x[:, 1:65],
    "every other": lambda x: x[::2, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], (4, 160)),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_equals_its_copy(view, dtype):
    x = VIEWS[view](values(48, 160, dtype=dtype))
    for format in ("mxfp8", "nvfp4"):
        expected = mxcast.quantize(x.copy(), format, columnwise=True)
        assert_same(mxcast.quantize(x, format, columnwise=True), expected)


@pytest.mark.parametrize("shape", [(0, 4096), (4, 0), (0,), (2, 0, 32)])
@pytest.mark.parametrize("format", FORMATS)
def test_empty_tensors(format, shape):
    q = mxcast.quantize(np.empty(shape, np.float32), format, columnwise=True)
    assert q.data.size == q.columnwise_data.size == 0
    assert mxcast.dequantize(mxcast.swizzle(q)).shape == shape
    if format == "nvfp4":
        assert q.amax.tolist() == q.columnwise_amax.tolist() == [0]


def test_a_scalar_is_a_block_of_one():
    y = mxcast.dequantize(mxcast.quantize(np.array(1.5, np.float32), "mxfp8"))
    assert (y.shape, y.item()) == ((), 1.5)


def test_an_amax_may_be_a_number_or_a_tensor():
    x = values(16, 64)
    largest = np.abs(x.astype(np.float32)).max()
    computed = mxcast.quantize(x, "nvfp4")
    assert computed.amax.tolist() == [largest]
    for amax in (largest, float(largest), np.array(largest), np.array([largest])):
        assert_same(mxcast.quantize(x, "nvfp4", amax=amax), computed)

    q = mxcast.quantize(x, "nvfp4", columnwise=True, amax=100, columnwise_amax=300.0)
    alone = mxcast.quantize(x, "nvfp4", rowwise=False, columnwise=True, amax=300)
    assert (q.amax.item(), q.columnwise_amax.item(), alone.amax) == (100, 300, None)
    assert raw(mxcast.dequantize(q, columnwise=True)) == raw(mxcast.dequantize(alone))


def test_an_mx_cast_tracks_the_amax_on_request():
    x = block(1, -7.25)
    assert mxcast.quantize(x, "mxfp8").amax is None
    assert mxcast.quantize(x, "mxfp8", track_amax=True).amax.tolist() == [7.25]


def test_stochastic_rounding_is_unbiased_and_repeatable():
    x = np.full((65536, 16), 2.5, np.float32)
    x[:, 0] = 6
    q = mxcast.quantize(x, "nvfp4", rng=(2**64 - 1, 3))
    rounded = mxcast.dequantize(q)[:, 1:].round(4)
    assert set(np.unique(rounded)) == {2, 3}
    assert rounded.mean() == pytest.approx(2.5, abs=0.01)
    assert_same(mxcast.quantize(x, "nvfp4", rng=np.array([-1, 3])), q)
    other = mxcast.quantize(x, "nvfp4", rng=(1, 3))
    assert raw(other.data) != raw(q.data)
    assert_same(mxcast.quantize(x, "nvfp4", rng=np.array([1, 3]), global_scale=None), other)


def test_2d_blocks_give_both_copies_the_same_values():
    q = mxcast.quantize(values(32, 64), "nvfp4", columnwise=True, block_2d=True)
    assert raw(mxcast.dequantize(q)) == raw(mxcast.dequantize(q, columnwise=True))


@pytest.mark.parametrize(
    "options",
    [
        {"four_over_six": "mse"},
        {"four_over_six": "mse", "four_over_six_fast": True, "scale_bound": 256},
        {"row_scaled": True},
        {"scale_type": "ue5m3"},
    ],
)
def test_refinements_of_nvfp4_lower_the_error(options):
    # Small rows fall among E4M3's subnormal scales, and the error is measured on them alone.
    small = 1.0 if "four_over_six" in options else 2.0**-14
    x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    x[1:] *= small

    def error(**options):
        return relative_error(mxcast.dequantize(mxcast.quantize(x, "nvfp4", **options))[1:], x[1:])

    assert error(**options) < error()


def test_hadamard_true_is_not_the_mask_one():
    x = values(32, 32)
    true, one = (mxcast.quantize(x, "nvfp4", columnwise=True, hadamard=h) for h in (True, 1))
    assert (true.hadamard, one.hadamard) == (0xD7E8, 1)
    assert raw(true.columnwise_data) != raw(one.columnwise_data)


@pytest.mark.parametrize("cast", CASTS)
def test_out_is_overwritten_in_place(cast):
    q = mxcast.quantize(values(384, 64, seed=1), **CASTS[cast])
    data, x = q.data, values(384, 64)
    assert mxcast.quantize(x, out=q, **CASTS[cast]) is q
    assert q.data is data
    assert_same(q, mxcast.quantize(x, **CASTS[cast]))


def test_out_takes_the_dtype_of_the_new_input():
    q = mxcast.quantize(values(4, 32), "mxfp8")
    mxcast.quantize(values(4, 32, dtype=np.float16), "mxfp8", out=q)
    assert mxcast.dequantize(q).dtype == np.float16


def test_the_noop_flag_skips_the_cast():
    q = mxcast.quantize(values(4, 32, seed=1), "nvfp4")
    before, x = contents(q), values(4, 32)
    mxcast.quantize(x, "nvfp4", out=q, noop=np.ones(1, np.float32))
    assert contents(q) == before
    mxcast.quantize(x, "nvfp4", out=q, noop=np.zeros(1, np.float32))
    assert_same(q, mxcast.quantize(x, "nvfp4"))


def test_a_cast_that_may_be_skipped_keeps_its_group_sizes():
    x, skip = values(384, 32), np.ones(1, np.float32)
    q = mxcast.quantize(x, "nvfp4", group_sizes=[128, 256])
    before = raw(mxcast.dequantize(q))
    with pytest.raises(ValueError, match="noop cannot be combined with new group sizes"):
        mxcast.quantize(x, "nvfp4", group_sizes=[256, 128], out=q, noop=skip)
    mxcast.quantize(-x, "nvfp4", group_sizes=q.group_sizes, out=q, noop=skip)
    assert raw(mxcast.dequantize(q)) == before


def test_existing_buffers_become_a_quantized_tensor():
    x = values(5, 48)
    data, scale, amax = np.empty((5, 24), np.uint8), np.empty((5, 3), np.uint8), np.empty(1, "f")
    q = mxcast.Quantized("nvfp4", x.shape, data=data, scale=scale, amax=amax)
    mxcast.quantize(x, "nvfp4", out=q)
    expected = mxcast.quantize(x, "nvfp4")
    assert (raw(data), raw(scale)) == (raw(expected.data), raw(expected.scale[:5, :3]))
    assert raw(mxcast.dequantize(q)) == raw(mxcast.dequantize(expected))
    assert q.nbytes == 120 + 15 + 4


@pytest.mark.parametrize("cast", CASTS)
def test_a_result_survives_pickling_and_copying(cast):
    q = mxcast.quantize(values(384, 64), **CASTS[cast])
    for twin in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert repr(twin) == repr(q)
        assert raw(mxcast.dequantize(twin)) == raw(mxcast.dequantize(q))


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16")])
def test_dequantize_takes_a_dtype_or_an_out(dtype):
    q = mxcast.quantize(values(4, 32), "mxfp8")
    out = np.empty((4, 32), np.float16)
    assert mxcast.dequantize(q, out=out) is out
    assert raw(mxcast.dequantize(q, dtype)) == raw(out)


@pytest.mark.parametrize("groups", [None, [128, 0, 256], 96])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_swizzling_afterwards_equals_swizzling_in_the_cast(format, groups):
    compact, swizzled = (
        mxcast.quantize(values(384, 160), format, columnwise=True, swizzle=on, group_sizes=groups)
        for on in (False, True)
    )
    assert raw(compact.scale) != raw(swizzled.scale)
    assert_same(mxcast.swizzle(compact), swizzled)
    assert_same(mxcast.unswizzle(swizzled), compact)
    assert mxcast.swizzle(compact).swizzle and mxcast.swizzle(compact).data is compact.data
    assert mxcast.swizzle(swizzled) is swizzled


def test_another_librarys_tensor_is_read_through_dlpack():
    class Foreign:
        def __dlpack__(self, **keywords):
            return x.__dlpack__(**keywords)

    x = values(128, 32, dtype=np.float32)
    q = mxcast.quantize(Foreign(), "nvfp4", group_sizes=[128])
    expected = mxcast.quantize(x, "nvfp4", group_sizes=[128])
    assert_same(q, expected)
    assert raw(mxcast.dequantize(q, out=np.empty_like(x))) == raw(mxcast.dequantize(expected))


def test_last_dispatch_belongs_to_the_thread():
    seen = []

    def other():
        seen.append(mxcast.last_dispatch())
        mxcast.quantize(values(4, 32), "mxfp4")
        seen.append(mxcast.last_dispatch())

    mxcast.quantize(values(4, 32), "mxfp8")
    mine = mxcast.last_dispatch()
    thread = threading.Thread(target=other)
    thread.start()
    thread.join()
    assert mine.backend == "cpu" and mine.reason
    assert seen[0] is None and seen[1].key != mine.key
    assert mxcast.last_dispatch() == mine
