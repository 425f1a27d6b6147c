"""The files that earlier releases wrote, and what is recorded about a result in them."""

import hashlib
import json
from pathlib import Path

import mxcast

from .arrays import BUFFERS, raw

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(path.parent.name for path in STORED.glob("*/recorded.json"))
OPTIONS = ("format", "dtype", "rowwise", "columnwise", "swizzle", "row_scaled", "hadamard")


def recorded(release):
    return json.loads((STORED / release / "recorded.json").read_text())


def _summary(tensor):
    digest = hashlib.sha256(raw(tensor)).hexdigest()[:16]
    return f"{tensor.dtype} {list(tensor.shape)} {digest}"


def record(q):
    """The options of `q`, and the type, shape and digest of each buffer and of the values."""
    tensors = {name: getattr(q, name) for name in BUFFERS if getattr(q, name) is not None}
    tensors["values"] = mxcast.dequantize(q)
    if q.columnwise and q.hadamard is None:
        tensors["columnwise_values"] = mxcast.dequantize(q, "float32", columnwise=True)
    sizes = q.group_sizes
    return {
        **{name: getattr(q, name) for name in (*OPTIONS, "scale_type", "scale_bound")},
        "group_sizes": sizes.tolist() if hasattr(sizes, "tolist") else sizes,
        **{name: _summary(tensor) for name, tensor in tensors.items()},
    }
