"""Slices and joins decode to NumPy's slices and joins of the decoded values, bit for bit."""

import itertools
import random
from collections.abc import Iterable, Sized

import numpy as np
import pytest

import mxcast
from support.arrays import FORMATS, assert_same, contents, values
from support.container import decoded

DIRECTIONS = {
    "rowwise": {},
    "columnwise": {"rowwise": False, "columnwise": True},
    "both": {"columnwise": True},
}
GROUPS = {"plain": None, "uniform": 64, "varying": [128, 0, 256, 0]}
NVFP4_OPTIONS = [
    {},
    {"row_scaled": True},
    {"scale_type": "ue5m3"},
    {"four_over_six": "mse", "scale_bound": 256},
    {"block_2d": True},
    {"hadamard": True},
]
every_kind = pytest.mark.parametrize(
    ("format", "swizzle", "direction", "groups"),
    list(itertools.product(FORMATS, [False, True], DIRECTIONS, GROUPS)),
)


def casts(format, swizzle, direction, groups):
    """Functions that cast, one for each set of further options."""
    options = {"swizzle": swizzle, "group_sizes": GROUPS[groups], **DIRECTIONS[direction]}
    for more in NVFP4_OPTIONS if format == "nvfp4" else [{}, {"track_amax": True}]:
        if direction != "rowwise" or "hadamard" not in more:
            yield lambda x, more=more: mxcast.quantize(x, format, **options, **more)


def edges(size, step, choose):
    return sorted(choose.choice([*range(0, size, step), size]) for _ in range(2))


def assert_sliced(q, key):
    part = q[key]
    expected = np.stack([copy[key] for copy in decoded(q)])
    assert part.shape == expected.shape[1:]
    assert (decoded(part) == expected).all(), key
    assert (part.swizzle, part.dtype) == (q.swizzle, q.dtype)
    return part


def assert_joined(parts, axis):
    joined = mxcast.concatenate(parts, axis)
    expected = np.concatenate([decoded(q) for q in parts], axis % len(joined.shape) + 1)
    assert joined.shape == expected.shape[1:]
    assert (decoded(joined) == expected).all()
    return joined


@every_kind
def test_slices_of_whole_blocks_are_exact(format, swizzle, direction, groups):
    choose = random.Random(f"{format}{swizzle}{direction}{groups}")
    block = 16 if format == "nvfp4" else 32
    for cast in casts(format, swizzle, direction, groups):
        q = cast(values(384, 170))
        # Only whole members keep their own amaxes for columns.
        row_step = block if q.columnwise else 1
        if format == "nvfp4" and q.columnwise and groups != "plain":
            row_step = 128
        for _ in range(4):
            rows, cols = edges(384, row_step, choose), edges(170, block if q.rowwise else 1, choose)
            assert_sliced(q, np.s_[slice(*rows), slice(*cols)])


@every_kind
def test_what_was_cut_joins_again(format, swizzle, direction, groups):
    for cast in casts(format, swizzle, direction, groups):
        q = cast(values(384, 170))
        rows = assert_joined([q[:128], q[128:128], q[128:]], 0)
        columns = assert_joined([q[:, :32], q[:, :0], q[:, 32:160], q[:, 160:]], 1)
        expected = contents(q)
        if format != "nvfp4":
            expected.pop("amax", None)
        assert contents(columns) == expected and repr(columns) == repr(q)
        if groups != "varying":
            assert contents(rows) == expected and repr(rows) == repr(q)


@every_kind
def test_any_slice_or_join_is_exact_or_refused(format, swizzle, direction, groups):
    choose, done = random.Random(f"{format}{swizzle}{direction}{groups}"), 0
    for cast in casts(format, swizzle, direction, groups):
        first, second = (cast(values(6, 64, 70, seed=seed)) for seed in (1, 2))
        for _ in range(12):
            axis = choose.randrange(3)
            spans = [
                slice(*edges(size, choose.choice([1, 16, 32]), choose)) for size in first.shape
            ]
            key = [choose.choice([span, slice(None)]) for span in spans]
            other = [spans[axis] if index == axis else each for index, each in enumerate(key)]
            try:
                parts = [assert_sliced(first, tuple(key))]
                parts.append(assert_sliced(choose.choice([first, second]), tuple(other)))
                assert_joined(parts, axis)
                done += 1
            except ValueError as error:
                assert any(word in str(error) for word in ("a block", "amax of", "member"))
    assert done >= 3


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_slice_has_the_bytes_of_a_cast_padding_included(format, swizzle):
    x, options = values(300, 200), {"columnwise": True, "swizzle": swizzle}
    options |= {"amax": 40.0} if format == "nvfp4" else {}
    for key in (np.s_[32:192], np.s_[160:, 96:], np.s_[..., :-8]):
        expected = mxcast.quantize(x[key], format, **options)
        assert_same(mxcast.quantize(x, format, **options)[key], expected)


def test_a_slice_shares_no_memory():
    q = mxcast.quantize(values(256, 64), "nvfp4", row_scaled=True)
    before = contents(q)
    for part in (q[:], q[:128], mxcast.concatenate([q])):
        mxcast.quantize(values(*part.shape, seed=5), "nvfp4", row_scaled=True, out=part)
    assert contents(q) == before


def test_nvfp4_is_row_scaled_only_if_the_amaxes_differ():
    parts = [mxcast.quantize(values(3, 32), "nvfp4", amax=amax) for amax in (20.0, 20.0, 30.0)]
    assert assert_joined(parts[:2], 0).amax.tolist() == [20]
    joined = assert_joined(parts, 0)
    assert joined.row_scaled and joined.amax.tolist() == [20] * 6 + [30] * 3
    assert assert_joined([parts[2], joined], 0).amax.tolist() == [30] * 3 + [20] * 6 + [30] * 3
    columns = DIRECTIONS["columnwise"]
    parts = [mxcast.quantize(values(16, 2), "nvfp4", amax=amax, **columns) for amax in (20.0, 30.0)]
    assert assert_joined(parts, 1).columnwise_amax.tolist() == [20, 20, 30, 30]


def test_experts():
    gate, up = (mxcast.quantize(values(4, 24, 32, seed=s), "nvfp4", group_sizes=24) for s in (1, 2))
    assert assert_sliced(gate, -1).group_sizes is None
    assert assert_sliced(gate, np.s_[1:3]).group_sizes == 24
    assert assert_sliced(gate, np.s_[:, 5:12]).group_sizes == 7
    assert assert_sliced(gate, np.s_[2, 3]).shape == (32,)
    assert assert_joined([gate, up], 0).amax.shape == (8,)
    fused = assert_joined([gate, up], -2)
    assert (fused.group_sizes, fused.row_scaled) == (48, True)


def test_members_keep_their_places():
    q = mxcast.quantize(values(384, 32), "nvfp4", group_sizes=[0, 128, 0, 256, 0])
    parts = q[:128], q[128:]
    assert [part.group_sizes.tolist() for part in parts] == [[0, 128], [0, 256, 0]]
    assert_same(assert_joined(parts, 0), q)
    across = assert_sliced(q, np.s_[100:140])
    assert (across.group_sizes, across.row_scaled) == (None, True)


def test_rows_of_no_member():
    q = mxcast.quantize(values(384, 64), "nvfp4", columnwise=True, group_sizes=np.array([128, 128]))
    filled = decoded(q)[:, :256]
    assert (decoded(q[:256]) == filled).all()
    assert (decoded(q[:, 32:])[:, :256] == filled[..., 32:]).all()
    with pytest.raises(ValueError, match="the slice reaches row 384: group_sizes adds up to 256"):
        q[128:]
    with pytest.raises(ValueError, match=r"parts\[0\] reaches row 384"):
        mxcast.concatenate([q, q])


def test_wrapped_buffers():
    cast = mxcast.quantize(values(40, 48), "nvfp4", columnwise=True)
    buffers = {"data": cast.data, "scale": cast.scale[:41, :3].view(np.uint8).copy()}
    buffers |= {"columnwise_data": cast.columnwise_data}
    buffers |= {"columnwise_scale": cast.columnwise_scale.ravel()}
    for amax in (None, cast.amax):
        q = mxcast.Quantized("nvfp4", (40, 48), **buffers, amax=amax)
        assert_joined([assert_sliced(q, np.s_[16:32]), q], 0)
    short = mxcast.Quantized("nvfp4", (40, 48), data=cast.data, scale=cast.scale[:39])
    with pytest.raises(ValueError, match=r"scale has shape \[39, 4\]"):
        short[:8]


def test_vectors_and_mixed_orders():
    assert_joined([assert_sliced(mxcast.quantize(values(100), "mxfp4"), np.s_[32:96])] * 2, 0)
    q = mxcast.quantize(values(5, 32), "mxfp8")
    assert assert_joined([mxcast.swizzle(q), q], 0).swizzle


def cast(*shape, format="nvfp4", seed=0, dtype=np.float32, **options):
    return mxcast.quantize(values(*shape, seed=seed, dtype=dtype), format, **options)


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (np.s_[:, :24], ValueError, "after 24 of 64 columns would split a block: 16 .* rowwise"),
        (np.s_[8:], ValueError, "after 8 of 32 rows would split a block: 16 .* columnwise"),
        (np.s_[::2], ValueError, "a step of 1"),
        (np.s_[:, 3], TypeError, "columns take a slice"),
        ([0, 1], TypeError, r"the index is \[0, 1\]"),
        (None, TypeError, "the index is None"),
        (True, TypeError, "the index is True"),
        (32, IndexError, "dimension 0 has size 32"),
        (np.s_[:, :, :], IndexError, "has 2 dimensions"),
    ],
    ids=str,
)
def test_refused_indices(key, error, message):
    with pytest.raises(error, match=message):
        cast(32, 64, columnwise=True)[key]


@pytest.mark.parametrize(
    ("parts", "axis", "error", "message"),
    [
        (list, 0, ValueError, "parts is empty"),
        (lambda: cast(2, 32), 0, TypeError, "parts is a Quantized"),
        (lambda: [cast(2, 32), 1], 0, TypeError, r"parts\[1\] is a int"),
        (lambda: [cast(2, 32)], 2, ValueError, "axis is 2"),
        (lambda: [cast(2, 32), cast(2, 64)], 0, ValueError, r"shape \(2, 64\)"),
        (lambda: [cast(2, 32), cast(2, 32, format="mxfp4")], 0, ValueError, "format mxfp4"),
        (lambda: [cast(2, 32), cast(2, 32, dtype=np.float16)], 0, ValueError, "dtype float16"),
        (lambda: [cast(2, 32), cast(2, 32, scale_type="ue5m3")], 0, ValueError, "scale_type"),
        (lambda: [cast(2, 24), cast(2, 24)], 1, ValueError, "a part of 24 columns"),
        (lambda: [cast(2, 32), cast(2, 32, seed=1)], 1, ValueError, "amax of their rowwise"),
        (
            lambda: [cast(16, 32, columnwise=True, seed=seed) for seed in (0, 1)],
            0,
            ValueError,
            "amax of their columnwise",
        ),
        (lambda: [cast(4, 32), cast(4, 32, group_sizes=2)], 1, ValueError, "group_sizes"),
        (lambda: [cast(128, 256, group_columns=[128, 128])], 0, ValueError, "group_columns"),
    ],
)
def test_refused_joins(parts, axis, error, message):
    parts = parts()
    with pytest.raises(error, match=message):
        mxcast.concatenate(parts, axis)


def test_a_quantized_is_still_one_object_and_no_sequence():
    q = cast(2, 32)
    assert not isinstance(q, Iterable | Sized)
    for consume in (iter, len, reversed, lambda q: 0 in q):
        with pytest.raises(TypeError):
            consume(q)
    assert np.asarray(q).item() is q and np.array([q, q]).shape == (2,)
    assert q and q[:0] and q in [q] and {q: 1}[q] == 1


def test_numpys_arrays_are_on_the_cpu():
    q = cast(2, 32)
    assert q.device == "cpu" and q.to("cpu").data is q.data
    with pytest.raises(ValueError, match="device is 'float16'"):
        q.to("float16")
