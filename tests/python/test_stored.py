"""What earlier releases stored opens whole, and decodes to the values that it had then."""

import json
import pickle

import pytest

import mxcast
from support import native
from support.stored import RELEASES, STORED, record, recorded


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_numpy_results(release):
    results = pickle.loads((STORED / release / "numpy.pickle").read_bytes())
    assert {name: record(q) for name, q in results.items()} == recorded(release)["numpy"]


def test_the_first_version_of_saved_files():
    results = mxcast.load(STORED / "saved-1.safetensors")
    assert {name: record(q) for name, q in results.items()} == recorded("0.1.0")["numpy"]


def errors(report):
    return {layer["name"]: layer["error"]["relative"] for layer in report["quantized"]}


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in recorded(release)["checkpoints"]],
)
def test_converted_checkpoints(release, name):
    """One changed value would move its layer's error by far more than the tolerance."""
    folder, then = STORED / release, recorded(release)["checkpoints"][name]
    now = json.loads(
        native.run("mxcast", "check", folder / name, "--against", folder / "model", "--json")
    )
    assert (now["formats"], now["faults"]) == (then["formats"], [])
    assert errors(now) == pytest.approx(errors(then), rel=1e-6)
