"""A result made of PyTorch's tensors survives pickle, torch.save and copy."""

import copy
import io
import pickle

import pytest
import torch

import mxcast
from support.arrays import CASTS, to_torch, values
from support.backends import python
from support.stored import RELEASES, STORED, record, recorded
from support.torch_bytes import assert_same_bytes, assert_same_cast

X = to_torch(values(384, 96))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def unpickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("trip", [unpickled, saved_and_loaded, copy.deepcopy, copy.copy])
def test_bytes_types_and_options_come_back(trip, cast):
    q = mxcast.quantize(X, **CASTS[cast])
    twin = trip(q)
    assert_same_cast(twin, q)
    assert repr(twin) == repr(q)
    assert_same_bytes(mxcast.dequantize(twin), mxcast.dequantize(q))
    assert (twin.data is q.data) == (trip is copy.copy)


def test_bytes_stay_bytes():
    q = mxcast.quantize(X, "mxfp8")
    q = mxcast.Quantized("mxfp8", q.shape, data=q.data.view(torch.uint8), scale=q.scale)
    assert_same_cast(unpickled(q), q)


def test_a_buffer_saved_beside_its_result_is_still_shared():
    q = mxcast.quantize(X, "nvfp4")
    twin, data = saved_and_loaded((q, q.data))
    assert (twin.data.data_ptr(), twin.data.dtype) == (data.data_ptr(), data.dtype)


def test_importing_mxcast_is_all_that_torch_load_needs(tmp_path):
    path = tmp_path / "q.pt"
    torch.save({"weight": mxcast.quantize(X, "nvfp4")}, path)
    done = python(f"import mxcast, torch; print(torch.load({str(path)!r})['weight'].format)")
    assert done.stdout == "nvfp4\n"


def test_a_later_version_is_refused():
    restore, (*known, version, dtypes) = mxcast.quantize(X, "nvfp4").__reduce__()
    with pytest.raises(ValueError, match=r"version 3: .* upgrade"):
        restore(*known, version + 1, dtypes, "a new field")


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("weights_only", [True, False])
def test_what_earlier_releases_saved_opens_whole(release, weights_only):
    results = torch.load(STORED / release / "torch.pt", weights_only=weights_only)
    assert {name: record(q) for name, q in results.items()} == recorded(release)["torch"]


def test_a_deep_copy_of_a_module_keeps_its_buffers_tied():
    q, module = mxcast.quantize(torch.randn(128, 64), "mxfp8"), torch.nn.Module()
    module.data = torch.nn.Parameter(q.data)
    module.register_buffer("scale", q.scale)
    module.q = mxcast.Quantized("mxfp8", q.shape, data=module.data, scale=module.scale)
    twin = copy.deepcopy(module)
    assert twin.q.data is twin.data is not module.data
    assert twin.q.scale is twin.scale is not module.scale
