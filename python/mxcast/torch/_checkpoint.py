"""Reads a quantized checkpoint. It knows of files and formats, and nothing of models."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._quantized import Quantized
from ._shapes import block_size

CONFIG, INDEX, SINGLE_FILE = "config.json", "model.safetensors.index.json", "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"

#: A checkpoint's global scale is this divided by the amax: the largest element times scale.
NVFP4_RANGE = 6 * 448


class Refusal(ValueError):
    """Why a checkpoint cannot be loaded."""


class _Scheme(NamedTuple):
    """How one format is declared and stored. The dtypes have safetensors' names."""

    format: str
    label: str
    bits: int
    strategy: str
    data: str
    data_dtype: str
    scale_dtype: str
    global_scale: str = "weight_global_scale"


_SCHEMES = (
    _Scheme("nvfp4", "nvfp4-pack-quantized", 4, "tensor_group", "weight_packed", "U8", "F8_E4M3"),
    _Scheme("mxfp4", "mxfp4-pack-quantized", 4, "group", "weight_packed", "U8", "U8"),
    _Scheme("mxfp8", "mxfp8-quantized", 8, "group", "weight", "F8_E4M3", "U8"),
)

#: ModelOpt's schemes, by `quant_algo`. Its global scale is the reciprocal of the usual one.
_MODELOPT = {
    scheme.format.upper(): scheme._replace(data="weight", global_scale="weight_scale_2")
    for scheme in _SCHEMES
}
_MODELOPT["W4A16_NVFP4"] = _MODELOPT["NVFP4"]

#: The keys of the config and of a group that are understood. Any other must be empty.
_CONFIG_KEYS = {"quant_method", "quantization_status", "format", "config_groups", "ignore"}
_CONFIG_KEYS |= {"kv_cache_scheme", "version", "global_compression_ratio"}
_GROUP_KEYS = {"targets", "format", "weights", "input_activations"}

#: What may be declared and is left unquantized, and the tensors that only it would use.
_NOT_QUANTIZED = {
    "input_activations": ("activations", ("input_global_scale", "input_scale")),
    "kv_cache_scheme": ("the key-value cache", ("k_scale", "v_scale")),
}


class StoredMatrix(NamedTuple):
    """The quantized weight of one module, still on disk."""

    module: str
    format: str
    shape: tuple[int, int]
    read: Callable[[], Quantized]


@dataclass
class Checkpoint:
    """Every tensor of the files belongs to one of `matrices`, `stacks`, `plain` or `notes`."""

    matrices: dict[str, StoredMatrix] = field(default_factory=dict)
    """By the name of the module."""
    stacks: dict[str, list[StoredMatrix]] = field(default_factory=dict)
    """The matrix of each expert, by the name of a stack in gpt-oss's own layout."""
    plain: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    """Reads each tensor that is not quantized, by its name."""
    notes: list[str] = field(default_factory=list)
    """What the checkpoint declares and mxcast does not do, for the user to know."""


@contextlib.contextmanager
def open_checkpoint(folder: Path) -> Iterator[Checkpoint]:
    """Checks the config and the headers. Tensors can be read until the context ends."""
    schemes, not_quantized = _declared(folder)
    with contextlib.ExitStack() as stack:
        files, checkpoint = _open_files(folder, stack), Checkpoint()
        for module in [
            n.removesuffix(".weight_scale") for n in files if n.endswith(".weight_scale")
        ]:
            checkpoint.matrices[module] = _take_matrix(module, schemes, files)
        for name in [n.removesuffix("_blocks") for n in files if n.endswith("_proj_blocks")]:
            checkpoint.stacks[name] = _take_stack(name, files)
        unused: set[str] = set()
        for what, tensors in map(_NOT_QUANTIZED.__getitem__, not_quantized):
            checkpoint.notes.append(f"it quantizes {what} too, but mxcast quantizes only weights")
            unused.update(tensors)
        for name, file in files.items():
            if name.rpartition(".")[2] in unused:
                continue
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                raise Refusal(f"{name} has dtype {dtype}, but no weight_scale beside it")
            if name.endswith(".weight_packed"):
                raise Refusal(f"{name} has no weight_scale beside it")
            checkpoint.plain[name] = functools.partial(file.get_tensor, name)
        yield checkpoint


def _json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"{path.name} cannot be read: {error}") from error
    return _mapping(path.name, document)


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Refusal(f"{name} is {json.dumps(value)[:80]}: it must be a JSON object")
    return value


def _declared(folder: Path) -> tuple[list[_Scheme], list[str]]:
    """The formats of the weights, and the keys of `_NOT_QUANTIZED` that the config sets."""
    config = _json(folder / CONFIG)
    text_config = _mapping("text_config", config.get("text_config") or {})
    declared = config.get("quantization_config") or text_config.get("quantization_config")
    if not declared and (folder / MODELOPT_CONFIG).exists():
        return _modelopt(
            _mapping("quantization", _json(folder / MODELOPT_CONFIG).get("quantization"))
        )
    if not declared:
        raise Refusal(f"{CONFIG} has no quantization_config: `mxcast convert` makes a checkpoint")
    declared = _mapping("quantization_config", declared)
    _require(
        "quantization_config", declared, "quant_method", "compressed-tensors", "modelopt", "mxfp4"
    )
    if declared["quant_method"] == "modelopt":
        return _modelopt(declared)
    if declared["quant_method"] == "mxfp4":
        return [], []
    return _compressed_tensors(declared)


def _modelopt(declared: dict[str, Any]) -> tuple[list[_Scheme], list[str]]:
    _require("quantization_config", declared, "quant_algo", *_MODELOPT)
    algorithm = declared["quant_algo"]
    others = {
        "input_activations": algorithm == "NVFP4",
        "kv_cache_scheme": declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo"),
    }
    return [_MODELOPT[algorithm]], [key for key, is_set in others.items() if is_set]


def _compressed_tensors(declared: dict[str, Any]) -> tuple[list[_Scheme], list[str]]:
    _require("quantization_config", declared, "quantization_status", "compressed")
    _require_no_others("quantization_config", declared, _CONFIG_KEYS)
    groups = _mapping("config_groups", declared.get("config_groups"))
    schemes = []
    for name, group in groups.items():
        _require_no_others(name, _mapping(name, group), _GROUP_KEYS)
        scheme = _scheme(f"{name}.weights", _mapping(f"{name}.weights", group.get("weights")))
        _require(name, group, "format", scheme.label, None)
        _require("quantization_config", declared, "format", scheme.label, "mixed-precision", None)
        schemes.append(scheme)
    if not schemes:
        raise Refusal("config_groups is empty: it must declare a format")
    places = (declared, *groups.values())
    return schemes, [key for key in _NOT_QUANTIZED if any(place.get(key) for place in places)]


def _scheme(name: str, weights: dict[str, Any]) -> _Scheme:
    kind, bits, block = (weights.get(key) for key in ("type", "num_bits", "group_size"))
    for scheme in _SCHEMES:
        if (kind, bits, block) == ("float", scheme.bits, block_size(scheme.format)):
            _require(name, weights, "strategy", scheme.strategy, None)
            _require(name, weights, "symmetric", True, None)
            return scheme
    raise Refusal(
        f"{name} has type {kind}, num_bits {bits} and group_size {block}: "
        "mxcast runs NVFP4, MXFP4 and MXFP8"
    )


def _require(name: str, mapping: dict[str, Any], key: str, right: Any, *also_right: Any) -> None:
    if (found := mapping.get(key)) not in (right, *also_right):
        choices = " or ".join(json.dumps(each) for each in (right, *also_right) if each is not None)
        raise Refusal(f"{name} has {key} {json.dumps(found)}: it must be {choices}")


def _require_no_others(name: str, mapping: dict[str, Any], known: set[str]) -> None:
    for key, value in mapping.items():
        if value and key not in known:
            raise Refusal(f"{name} has a {key}, which mxcast would not apply")


def _open_files(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file of each tensor. Files are read, not mapped, so no page of them stays held."""
    from safetensors import SafetensorError, safe_open

    index = {}
    if (folder / INDEX).exists():
        index = _mapping(f"the weight_map of {INDEX}", _json(folder / INDEX).get("weight_map"))
    files = {}
    for shard in dict.fromkeys(map(str, index.values())) or [SINGLE_FILE]:
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise Refusal(f"{INDEX} names {shard}, which is outside its folder")
        try:
            file = stack.enter_context(safe_open(folder / shard, "pt", backend="pread"))
        except (OSError, SafetensorError) as error:
            raise Refusal(f"{shard} cannot be read: {error}") from error
        for name in file.offset_keys():
            if name in files:
                raise Refusal(f"{name} is in {shard}, and in another file too")
            files[name] = file
    if absent := index.keys() - files.keys():
        raise Refusal(f"{INDEX} lists {min(absent)}, which no file holds")
    return files


def _take_matrix(module: str, schemes: list[_Scheme], files: dict[str, Any]) -> StoredMatrix:
    """Finds which declared format the tensors of `module` are in, and removes them from `files`."""
    parts = ("weight", "weight_packed", "weight_scale", "weight_global_scale", "weight_scale_2")
    if not schemes:
        raise Refusal(f"{module} is quantized, but the config declares only stacks of experts")
    held = {part: files.pop(f"{module}.{part}") for part in parts if f"{module}.{part}" in files}
    headers = {part: file.get_slice(f"{module}.{part}") for part, file in held.items()}
    found = {part: (header.get_dtype(), header.get_shape()) for part, header in headers.items()}
    if len(scale_shape := found["weight_scale"][1]) != 2:
        raise Refusal(f"{module}.weight_scale has shape {scale_shape}: it must be a matrix")
    rows, blocks = scale_shape
    for scheme in schemes:
        shape = rows, blocks * block_size(scheme.format)
        expected = {
            scheme.data: (scheme.data_dtype, [rows, shape[1] * scheme.bits // 8]),
            "weight_scale": (scheme.scale_dtype, scale_shape),
        }
        if scheme.format == "nvfp4":
            is_scalar = found.get(scheme.global_scale) == ("F32", [])
            expected[scheme.global_scale] = ("F32", [] if is_scalar else [1])
        if found == expected:
            read = functools.partial(_read_matrix, module, scheme, shape, held)
            return StoredMatrix(module, scheme.format, shape, read)
    raise Refusal(f"{module} has {_listed(found)}: {scheme.format} needs {_listed(expected)}")


def _listed(tensors: dict[str, tuple[str, list[int]]]) -> str:
    return ", ".join(f"{part} {dtype} {shape}" for part, (dtype, shape) in tensors.items())


def _read_matrix(
    module: str, scheme: _Scheme, shape: tuple[int, int], files: dict[str, Any]
) -> Quantized:
    tensors = {part: file.get_tensor(f"{module}.{part}") for part, file in files.items()}
    amax = None
    if (stored := tensors.get(scheme.global_scale)) is not None:
        gain = 1 / stored.double() if scheme.global_scale == "weight_scale_2" else stored.double()
        amax = (NVFP4_RANGE / gain).float().reshape(1)
        if not 0 < amax.item() < torch.inf:
            raise Refusal(
                f"{module} has the {scheme.global_scale} {stored.item()}, which no cast gives"
            )
    data, scale = (tensors[part].view(torch.uint8) for part in (scheme.data, "weight_scale"))
    return Quantized(scheme.format, shape, data=data, scale=scale, amax=amax)


def _take_stack(name: str, files: dict[str, Any]) -> list[StoredMatrix]:
    """Removes a stack of MXFP4 experts in gpt-oss's own layout from `files`."""
    parts = [part for part in (f"{name}_blocks", f"{name}_scales") if part in files]
    slices = [files.pop(part).get_slice(part) for part in parts]
    found = {part: (s.get_dtype(), s.get_shape()) for part, s in zip(parts, slices, strict=True)}
    dtype, shape = found[parts[0]]
    is_stack = dtype == "U8" and shape[3:] == [block_size("mxfp4") // 2] and all(shape)
    if not is_stack or found.get(f"{name}_scales") != ("U8", shape[:3]):
        needed = "U8 [experts, rows, blocks, 16] and U8 [experts, rows, blocks]"
        raise Refusal(f"it has {_listed(found)}: mxfp4 needs {needed}")
    matrix = shape[1], shape[2] * block_size("mxfp4")

    def read(expert: int) -> Quantized:
        data, scale = (stored[expert].flatten(1) for stored in slices)
        return Quantized("mxfp4", matrix, data=data, scale=scale)

    readers = (functools.partial(read, expert) for expert in range(shape[0]))
    return [StoredMatrix(name, "mxfp4", matrix, reader) for reader in readers]
