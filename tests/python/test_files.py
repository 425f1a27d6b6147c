"""`save` and `load`."""

import json
import os
import resource
import signal

import numpy as np
import pytest
import safetensors.numpy

import mxcast
from support.arrays import assert_same, raw, values
from support.container import saved_and_loaded

Q = mxcast.quantize(values(2, 32), "nvfp4")


@pytest.fixture
def path(tmp_path):
    mxcast.save(tmp_path / "w.safetensors", {"w": Q})
    return tmp_path / "w.safetensors"


def rewrite(path, change):
    """Has `change` edit the header and the arrays, and stores them as a valid safetensors file."""
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["mxcast"])
    arrays = safetensors.numpy.load_file(path)
    change(header, arrays)
    safetensors.numpy.save_file(arrays, path, {"mxcast": json.dumps(header)})


def test_every_kind_comes_back(tmp_path):
    for q, loaded in saved_and_loaded(np.asarray, tmp_path):
        assert (loaded.data.dtype, loaded.scale.dtype) == (q.data.dtype, q.scale.dtype)


def test_odd_names_and_tensors_come_back(path):
    saved = {
        "": mxcast.quantize(values(0, 32), "mxfp8"),
        "w": mxcast.quantize(np.array(3, np.float32), "mxfp8", track_amax=True),
        "w.data": mxcast.quantize(values(128, 384), "mxfp4", group_columns=[256, 128]),
        "é\n": mxcast.Quantized("nvfp4", Q.shape, data=Q.data, scale=Q.scale[:2, :2].copy()),
    }
    mxcast.save(str(path), saved)
    loaded = mxcast.load(str(path))
    for name, q in saved.items():
        assert_same(loaded[name], q)
        assert raw(mxcast.dequantize(loaded[name])) == raw(mxcast.dequantize(q))


def test_other_programs_read_the_file(path):
    arrays = safetensors.numpy.load_file(path)
    assert {name: raw(each) for name, each in arrays.items()} == {
        f"w.{name}": raw(getattr(Q, name)) for name in ("data", "scale", "amax")
    }


def test_a_loaded_tensor_is_writable_and_leaves_the_file_alone(path):
    mxcast.quantize(values(2, 32, seed=1), "nvfp4", out=mxcast.load(path)["w"])
    assert_same(mxcast.load(path)["w"], Q)


def test_no_changed_byte_and_no_truncation_goes_unnoticed(path):
    whole = path.read_bytes()
    for index in range(len(whole)):
        for damaged in (
            whole[:index],
            whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :],
        ):
            path.unlink()
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"w\.safetensors cannot be loaded"):
                mxcast.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=3, tensors=0), "version 3, .* so upgrade it"),
        (lambda header, _: header.clear(), "cannot be understood"),
        (lambda header, _: header["tensors"].update(w=[]), "checksum"),
        (lambda header, _: header["tensors"]["w"].update(swizzle=True), "checksum"),
        (lambda _, arrays: arrays.pop("w.amax"), "checksum"),
        (lambda _, arrays: arrays.update(bias=np.ones(1)), "nothing describes its tensor 'bias'"),
        (lambda _, arrays: arrays.update({"w.amax": np.ones(1)}), "dtype F64, not F32"),
    ],
)
def test_edited_files(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        mxcast.load(path)


@pytest.mark.parametrize("wrong", [{"shape": [3, 32]}, {"format": "fp3"}, {"members": -1}])
def test_a_right_checksum_does_not_excuse_a_wrong_description(path, wrong):
    def change(header, arrays):
        entry = header["tensors"]["w"]
        del entry["crc32"]
        entry.update(wrong)
        entry["crc32"] = mxcast._files._checksum(entry, {k[2:]: v for k, v in arrays.items()})

    rewrite(path, change)
    with pytest.raises(ValueError, match="'w' is no quantized tensor"):
        mxcast.load(path)


def test_files_of_others_and_missing_files(path):
    safetensors.numpy.save_file({"w": np.ones(1)}, path)
    with pytest.raises(ValueError, match=r"mxcast\.save did not write it"):
        mxcast.load(path)
    for call in (mxcast.load, lambda missing: mxcast.save(missing, {"w": Q})):
        with pytest.raises(FileNotFoundError, match="absent"):
            call(path.parent / "absent" / "w")
    with pytest.raises(ValueError, match="not a regular file"):
        mxcast.save(path.parent, {"w": Q})


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        (Q, TypeError, "tensors is a Quantized"),
        ({}, ValueError, "tensors is empty"),
        ({1: Q}, TypeError, "the key 1"),
        ({"a": Q, "b": Q.data}, TypeError, r"tensors\['b'\] is a ndarray"),
        ({"a": mxcast.Quantized("nvfp4", (4, 32), data=Q.data, scale=Q.scale)}, ValueError, "data"),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, tensors, error, message):
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        mxcast.save(path, tensors)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_save_that_runs_out_of_room_leaves_the_old_file(path):
    before, large = path.read_bytes(), mxcast.quantize(values(256, 256), "mxfp8")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot be written"):
            mxcast.save(path, {"w": large})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_modes_and_links_are_kept(path):
    (ordinary := path.with_name("ordinary")).touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    mxcast.save(link, {"new": Q})
    assert link.is_symlink() and list(mxcast.load(path)) == ["new"]
    assert path.stat().st_mode & 0o777 == 0o640
