"""What must hold for slices, joins and files in any framework and on any device."""

import numpy as np

import mxcast

from .arrays import assert_same, raw, values

BOTH = {"columnwise": True}
# Between them, these have every kind of buffer, order and group.
KINDS = {
    "mxfp8": {"format": "mxfp8", "swizzle": True, **BOTH},
    "mxfp4": {"format": "mxfp4", "group_sizes": 128, **BOTH},
    "nvfp4": {"format": "nvfp4", "hadamard": True, "group_sizes": [128, 0, 256], **BOTH},
    "nvfp4-rows": {"format": "nvfp4", "row_scaled": True, "scale_type": "ue5m3"},
}


def decoded(q):
    """The bits of the float32 values of each copy, in NumPy."""
    copies = [False] * q.rowwise + [True] * q.columnwise
    each = (raw(mxcast.dequantize(q, "float32", columnwise=copy)) for copy in copies)
    return np.stack([np.frombuffer(bits, np.uint32).reshape(q.shape) for bits in each])


def check_against_numpy(convert, kind):
    """Slices and joins of a tensor that `convert` makes have the bytes of NumPy's."""

    def results(x):
        q = mxcast.quantize(x, **KINDS[kind])
        rows, columns = [q[128:], q[:128]], [q[:, 32:64], q[:, 64:]]
        return q, *rows, *columns, mxcast.concatenate(rows), mxcast.concatenate(columns, 1)

    x = values(384, 72)
    found = results(convert(x))
    for q, expected in zip(found, results(x), strict=True):
        assert_same(q, expected)
        assert repr(q) == repr(expected)
        assert q.device == found[0].device
        assert (q.data.dtype, q.scale.dtype) == (found[0].data.dtype, found[0].scale.dtype)
        assert (decoded(q) == decoded(expected)).all()


def check_different_amaxes(convert):
    parts = [mxcast.quantize(convert(values(5, 32, seed=seed)), "nvfp4") for seed in (1, 2)]
    joined = mxcast.concatenate(parts)
    assert joined.row_scaled
    assert (decoded(joined) == np.concatenate([decoded(q) for q in parts], 1)).all()


def saved_and_loaded(convert, folder):
    """Each kind as it was cast, and as it comes back from a file with the same bytes."""
    x = convert(values(384, 72))
    saved = {name: mxcast.quantize(x, **options) for name, options in KINDS.items()}
    mxcast.save(folder / "kinds.safetensors", saved)
    loaded = mxcast.load(folder / "kinds.safetensors")
    assert list(loaded) == list(saved)
    for name, q in saved.items():
        assert_same(loaded[name], q)
        assert repr(loaded[name]) == repr(q)
        assert (decoded(loaded[name]) == decoded(q)).all()
    return [(q, loaded[name]) for name, q in saved.items()]
