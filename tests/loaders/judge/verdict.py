"""Compares what a loader makes of a checkpoint with what it makes of the source."""

import functools

import torch

from . import with_transformers, with_vllm

VLLM, TRANSFORMERS = "vLLM 0.35", "transformers 5.25"
LOADERS = {VLLM: with_vllm.weights, TRANSFORMERS: with_transformers.weights}

# The most that rounding adds to a row of normal values, relative to the row's norm.
ROW_ERRORS = {"nvfp4": 0.2, "mxfp8": 0.06, "mxfp4": 0.25}


class Rejected(Exception):
    """A loader refuses a checkpoint, or would not compute with the source's weights."""


class KnownFault(Exception):
    """A loader fails by a fault of its own, in just the way that the test expects."""


def judge(loader, source, checkpoint, format, **options):
    """Returns the names of the parameters that were rounded, or raises `Rejected`."""
    expected = _weights_of_source(loader, source, **options)
    try:
        found = LOADERS[loader](checkpoint, **options)
    except Exception as error:
        raise Rejected(f"{type(error).__name__}: {error}") from error
    if differing := sorted(expected.keys() ^ found.keys()):
        raise Rejected(f"only one of the two models has {differing[:4]}")
    rounded = sorted(name for name in expected if not torch.equal(expected[name], found[name]))
    faults = {name: _fault(expected[name], found[name], ROW_ERRORS[format]) for name in rounded}
    if any(faults.values()):
        raise Rejected("\n".join(f"{name} {fault}" for name, fault in faults.items() if fault))
    return rounded


@functools.lru_cache(maxsize=2)
def _weights_of_source(loader, source, **options):
    weights = LOADERS[loader](source, **options)
    unloaded = [name for name, weight in weights.items() if weight.isnan().any()]
    assert not unloaded, f"{loader} cannot judge this model: the source leaves {unloaded} unloaded"
    return weights


def _fault(expected, found, limit):
    """Rows are judged one by one, since a part of a fused layer may have only a few of them."""
    if found.shape != expected.shape:
        return f"has the shape {list(found.shape)}, not {list(expected.shape)}"
    if found.isnan().any():
        return "was not loaded"
    if found.ndim < 2:
        return "differs, though it is no matrix"
    # A row of padding is zero on both sides.
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(0).max()
    return f"has a row with an error of {error:.0%}" if error > limit else None
