"""Quantized tensors in safetensors files.

Each buffer is a tensor called `NAME.BUFFER`. The metadata's key "mxcast" holds JSON with the
version of this format, and for each name the options and a checksum.
"""

import importlib
import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._frameworks import Array, Framework, framework_of
from ._frameworks._numpy import FRAMEWORK as NUMPY
from ._groups import NO_GROUPS, Groups
from ._options import resolve_storage
from ._quantized import BUFFERS, OPTIONS, Quantized, assemble, check_buffers, layout_of
from ._stored import check_stored

FILE_VERSION = 2
"""Version 2 adds the options `transpose`, `pad_scales` and `group_align`."""

_KEY = "mxcast"
_SIZES = ("group_sizes", "group_columns")
_STORED_DTYPES = dict(zip((*BUFFERS, *_SIZES), ["U8"] * 4 + ["F32"] * 2 + ["I64"] * 2, strict=True))
# CuPy has no arrays on the CPU, so what it saved is loaded as NumPy's.
_MODULES = {"PyTorch": "_torch", "JAX": "_jax"}


def save(path: str | os.PathLike[str], tensors: Mapping[str, Quantized]) -> None:
    """Writes quantized tensors of any framework and device to a safetensors file.

    A file that is already there is replaced only once the new one is whole.

    Args:
        path: The file.
        tensors: The tensors by name.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}: it must map names to Quantized")
    if not tensors:
        raise ValueError("tensors is empty: there must be at least one to save")
    entries = {}
    arrays: dict[str, Array] = {}
    for name, q in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"tensors has the key {name!r}: a name must be a string")
        layout_of(q, f"tensors[{name!r}]")
        entries[name], own = _describe(q)
        arrays |= {f"{name}.{buffer}": array for buffer, array in own.items()}
    metadata = {_KEY: json.dumps({"version": FILE_VERSION, "tensors": entries})}

    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"path is {os.fspath(path)!r}: it exists and is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is {os.fspath(path)!r}: its folder does not exist")
    with tempfile.TemporaryDirectory(prefix=".mxcast-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        try:
            save_file(arrays, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"{os.fspath(path)} cannot be written: {error}") from error
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)


def load(path: str | os.PathLike[str]) -> dict[str, Quantized]:
    """The tensors that `save` wrote, on the CPU.

    Each is in the framework that saved it if that is installed, else in NumPy. A file that is
    damaged, or has a newer format, raises `ValueError`.
    """
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # Python's errors name the file and have the right class.
    try:
        with safe_open(path, "np") as file:
            entries, keys = _entries(file.metadata()), set(file.keys())
            tensors = {name: _read(file, keys, name, entry) for name, entry in entries.items()}
            if keys:
                raise ValueError(f"it is damaged, for nothing describes its tensor {min(keys)!r}")
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)} cannot be loaded: {error}") from error
    return {name: _adopt(q, _framework(entries[name]["framework"])) for name, q in tensors.items()}


def _describe(q: Quantized) -> tuple[dict[str, Any], dict[str, Array]]:
    """The entry of `q` and its arrays. What `load` would refuse is refused here."""
    check_buffers(q, tuple(_STORED_DTYPES))
    arrays, tensors = {}, (*q._buffers, q._groups.rows, q._groups.columns)
    for (name, stored), tensor in zip(_STORED_DTYPES.items(), tensors, strict=True):
        if tensor is not None:
            framework = framework_of(tensor, name)
            array = framework.to_numpy(framework.as_bytes(tensor) if stored == "U8" else tensor)
            if stored == "F32" and array.dtype != np.float32:
                raise TypeError(f"{name} has dtype {array.dtype}: it must be float32")
            arrays[name] = np.asarray(array, np.int64 if stored == "I64" else None, order="C")
    entry = {
        "framework": q._layout.framework.name,
        **{name: getattr(q, name) for name in ("format", "shape", "dtype", *OPTIONS)},
        "members": q._groups.members,
    }
    _wrap(entry, arrays)
    return {**entry, "crc32": _checksum(entry, arrays)}, arrays


def _checksum(entry: dict[str, Any], arrays: dict[str, Array]) -> int:
    """The CRC-32 of the entry, the names and shapes of the arrays, and their bytes."""
    shapes = {name: array.shape for name, array in arrays.items()}
    checksum = zlib.crc32(json.dumps([entry, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1), checksum)
    return checksum


def _entries(metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata or {}):
        raise ValueError(f"its metadata has no key {_KEY!r}, so mxcast.save did not write it")
    try:
        header = json.loads((metadata or {})[_KEY])
    except (ValueError, RecursionError):
        header = None
    version = header.get("version") if isinstance(header, dict) else None
    if type(version) is int and version > FILE_VERSION:
        raise ValueError(
            f"it has version {version}, and this mxcast reads up to {FILE_VERSION}, so upgrade it"
        )
    if version not in range(1, FILE_VERSION + 1) or not isinstance(
        entries := header.get("tensors"), dict
    ):
        raise ValueError(f"it is damaged, for its metadata {_KEY!r} cannot be understood")
    return entries


def _read(file: Any, keys: set[str], name: str, entry: Any) -> Quantized:
    """One tensor as NumPy's. Its arrays are taken out of `keys`."""
    arrays = {}
    for buffer, stored in _STORED_DTYPES.items():
        if (key := f"{name}.{buffer}") in keys:
            if (found := file.get_slice(key).get_dtype()) != stored:
                raise ValueError(f"it is damaged, for {key!r} has dtype {found}, not {stored}")
            arrays[buffer] = file.get_tensor(key)
            keys.remove(key)
    if not isinstance(entry, dict) or entry.pop("crc32", None) != _checksum(entry, arrays):
        raise ValueError(f"it is damaged, for {name!r} does not match its checksum")
    try:
        if not isinstance(entry["framework"], str):
            raise TypeError("framework must be a string")
        return _wrap(entry, arrays)
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"it is damaged, for {name!r} is no quantized tensor: {error}") from error


def _wrap(entry: dict[str, Any], arrays: dict[str, Array]) -> Quantized:
    """The tensor that an entry describes, checked by the library."""
    keywords: dict[str, Any] = {name: arrays.get(name) for name in (*BUFFERS, *_SIZES)}
    keywords |= {name: entry[name] for name in OPTIONS if name in entry}
    q = Quantized(entry["format"], entry["shape"], entry["dtype"], **keywords)
    members = entry["members"]
    groups = NO_GROUPS if members is None else q._groups._replace(members=members)
    q = assemble(q._layout._replace(grouping=groups.grouping), q._buffers, groups)
    check_stored(q)
    return q


def _framework(name: str) -> Framework:
    if name not in _MODULES:
        return NUMPY
    try:
        module = importlib.import_module(f"._frameworks.{_MODULES[name]}", __package__)
    except ImportError:
        return NUMPY
    framework: Framework = module.FRAMEWORK
    return framework


def _adopt(q: Quantized, framework: Framework) -> Quantized:
    """`q`, which holds NumPy's bytes, in `framework` and with the dtypes that a cast gives."""
    _, *dtypes = resolve_storage(**q._layout.storage._asdict())
    *buffers, rows, columns = (
        None if array is None else framework.from_numpy(array)
        for array in (*q._buffers, q._groups.rows, q._groups.columns)
    )
    for index, dtype in enumerate(dtypes * 2):
        if (buffer := buffers[index]) is not None:
            buffers[index] = buffer.view(framework.dtype(dtype))
    groups = Groups(q._groups.members, rows, columns) if q._groups.members else NO_GROUPS
    return assemble(q._layout._replace(framework=framework), tuple(buffers), groups)
