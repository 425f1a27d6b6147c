"""Groups of any size, transposed copies and unpadded scales, through all that reads them."""

import copy
import pickle

import numpy as np
import pytest

import mxcast
from support.arrays import FORMATS, assert_same, raw, values
from support.container import decoded
from support.serving import CASTS, RAGGED, SIZES, X
from support.stored import STORED

BOTH = {"columnwise": True}
GROUPS = [
    ("mxfp8", SIZES, 1, BOTH),
    ("mxfp8", SIZES, 1, BOTH | {"transpose": True}),
    ("nvfp4", SIZES, 1, {"row_scaled": True}),
    ("nvfp4", [66, 0, 4, 70], 2, BOTH),
    ("mxfp4", [66, 0, 4, 70], 2, BOTH),
]


@pytest.mark.parametrize(("format", "sizes", "align", "options"), GROUPS, ids=str)
def test_members_are_lone_casts_back_to_back(format, sizes, align, options):
    parts = [x for x in np.split(X, np.cumsum(sizes)) if len(x)]
    results = []
    for swizzle in (False, True):
        lone = [mxcast.quantize(x, format, swizzle=swizzle, **options) for x in parts]
        keywords = {"group_align": align, "swizzle": swizzle, **options}
        listed = mxcast.quantize(X, format, group_sizes=sizes, **keywords)
        roomy = mxcast.quantize(X, format, group_sizes=np.array(sizes), **keywords)
        for name in ("data", "scale", "columnwise_data", "columnwise_scale")[
            : 2 + 2 * listed.columnwise
        ]:
            expected = b"".join(raw(getattr(q, name)) for q in lone)
            assert raw(getattr(listed, name)) == expected
            assert raw(getattr(roomy, name)).startswith(expected)
        for q in (listed, roomy, mxcast.swizzle(roomy), mxcast.unswizzle(roomy)):
            assert (decoded(q) == np.concatenate([decoded(each) for each in lone], 1)).all()
        results.append(listed)
        assert_same(roomy[:], listed)
        assert_same(mxcast.concatenate([listed[: sizes[0]], listed[sizes[0] :]]), listed)
        assert_same(mxcast.concatenate([listed[:, :32], listed[:, 32:]], 1), listed)
    assert_same(mxcast.swizzle(results[0]), results[1])
    assert_same(mxcast.unswizzle(results[1]), results[0])


def test_out_needs_room_for_the_listed_sizes():
    tight = mxcast.quantize(X, "mxfp8", group_sizes=[140, 0, 0, 0], group_align=1)
    with pytest.raises(ValueError, match=r"out\.scale has 1024 bytes: these group_sizes need 2048"):
        mxcast.quantize(X, "mxfp8", out=tight, **RAGGED)
    roomy = mxcast.quantize(X, "mxfp8", group_sizes=tight.group_sizes, group_align=1)
    assert_same(
        mxcast.quantize(X, "mxfp8", out=roomy, **RAGGED)[:], mxcast.quantize(X, "mxfp8", **RAGGED)
    )


def test_groups_of_different_alignments_join():
    parts = [
        mxcast.quantize(X[:128], "nvfp4", group_sizes=[128]),
        mxcast.quantize(X, "nvfp4", group_sizes=[20, 120], group_align=20),
    ]
    joined = mxcast.concatenate(parts)
    assert (joined.group_align, joined.group_sizes.tolist()) == (4, [128, 20, 120])
    assert (decoded(joined) == np.concatenate([decoded(q) for q in parts], 1)).all()


def test_sums_and_amaxes_are_per_member():
    x = X.astype(np.float32)
    members = np.split(x, np.cumsum(SIZES)[:-1])
    assert mxcast.amax(x, **RAGGED).tolist() == [abs(m).max(initial=0) for m in members]
    for _, sums in (
        mxcast.quantize_backward(x, None, "mxfp8", **RAGGED),
        mxcast.activate_backward(x, None, None, **RAGGED),
    ):
        np.testing.assert_allclose(sums, [m.sum(0) for m in members], atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("options", [{}, {"swizzle": True}, {"pad_scales": False}], ids=str)
def test_a_transposed_copy_is_the_rowwise_cast_of_the_transpose(format, options):
    x = values(2, 35, 40)
    q = mxcast.quantize(x, format, columnwise=True, transpose=True, **options)
    rows = mxcast.quantize(x.reshape(70, 40).T, format, **options)
    for ours, theirs in [(q.columnwise_data, rows.data), (q.columnwise_scale, rows.scale)]:
        assert (ours.shape, raw(ours)) == (theirs.shape, raw(theirs))
    assert (decoded(q) == decoded(mxcast.quantize(x, format, columnwise=True))).all()
    assert (decoded(q[..., 32:]) == decoded(q)[..., 32:]).all()
    assert (decoded(mxcast.swizzle(q)) == decoded(q)).all()


def test_unpadded_scales_stay_unpadded():
    flat = mxcast.quantize(X.reshape(-1), "mxfp8", pad_scales=False)
    assert flat.nbytes == X.size + X.size // 32 and flat[64:].scale.shape == (1, X.size // 32 - 2)
    q, padded = (mxcast.quantize(X, "nvfp4", pad_scales=pad) for pad in (False, True))
    assert raw(q.scale) == raw(padded.scale[:140].copy())
    assert_same(mxcast.concatenate([q[:5], padded[5:]]), q)
    assert_same(mxcast.concatenate([padded[:5], q[5:]]), padded)
    assert_same(mxcast.swizzle(q), mxcast.swizzle(padded))
    assert raw(mxcast.linear(X[:3], q)) == raw(mxcast.linear(X[:3], padded))
    group = mxcast.quantize(X, "nvfp4", **RAGGED)
    assert (decoded(mxcast.concatenate([q, group]))[:, 140:] == decoded(group)).all()


@pytest.mark.parametrize("cast", CASTS)
def test_copies_and_files_keep_the_layout(cast, tmp_path):
    q = mxcast.quantize(X, **CASTS[cast])
    mxcast.save(tmp_path / "q", {cast: q})
    files = [mxcast.load(path)[cast] for path in (tmp_path / "q", STORED / "saved-2.safetensors")]
    for twin in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), q.to("cpu"), *files):
        assert_same(twin, q)
        assert repr(twin) == repr(q)
        assert (decoded(twin) == decoded(q)).all()
        assert_same(mxcast.quantize(X, **CASTS[cast], out=twin), q)


def test_printing_shows_the_layout():
    assert "transpose=True, group_align=1," in repr(mxcast.quantize(X, **CASTS["ragged"]))
    assert "pad_scales=False" in repr(mxcast.quantize(X, **CASTS["search"]))
    assert "group_align" not in repr(mxcast.quantize(X, "mxfp8", group_sizes=70, group_align=1))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"group_sizes": SIZES}, ValueError, "multiple of 128"),
        (RAGGED | {"group_align": 2}, ValueError, r"group_sizes\[0\] is 3: .* multiple of 2"),
        (RAGGED | {"group_align": 0}, ValueError, "group_align is 0"),
        ({"group_sizes": np.array(SIZES), "group_align": 0}, ValueError, "group_align is 0"),
        (RAGGED | {"group_align": -1}, ValueError, "group_align is -1"),
        (RAGGED | {"group_align": [1]}, TypeError, r"group_align is \[1\]"),
        (RAGGED | {"group_sizes": [141, -1]}, ValueError, "group_sizes"),
        (RAGGED | BOTH, ValueError, "group_align is 1: .* even"),
        (RAGGED | {"pad_scales": False}, ValueError, "pad_scales.* group_sizes"),
        ({"pad_scales": False, "swizzle": True}, ValueError, "pad_scales.* swizzle"),
        ({"transpose": True}, ValueError, "transpose cannot be combined with columnwise"),
    ],
)
def test_refusals(keywords, error, message):
    with pytest.raises(error, match=message):
        mxcast.quantize(X, "nvfp4", **keywords)


def test_layouts_do_not_mix():
    x = values(128, 128)
    plain, transposed = (mxcast.quantize(x, "mxfp8", **BOTH, transpose=t) for t in (False, True))
    with pytest.raises(ValueError, match="out has transpose True"):
        mxcast.quantize(x, "mxfp8", **BOTH, out=transposed)
    with pytest.raises(ValueError, match=r"parts\[1\] has transpose True"):
        mxcast.concatenate([plain, transposed])
    assert raw(mxcast.linear(x, transposed)) == raw(mxcast.linear(x, plain))
