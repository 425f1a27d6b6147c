"""Reads a quantized checkpoint. It knows of files and formats, and nothing of models."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import bind
from .._quantized import Quantized
from ._declared import Refusal, Scheme, mapping, read_declared, read_json
from ._shapes import block_size, is_fp4

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"

#: A checkpoint's global scale is this divided by the amax: the largest element times scale.
NVFP4_RANGE: float = bind("coverage", format="nvfp4")()[0]

_INPUT_SCALES, _CACHE_SCALES = ("input_global_scale", "input_scale"), ("k_scale", "v_scale")


class InputCast(NamedTuple):
    """How a layer quantizes its input."""

    format: str
    amax: float | None = None
    """NVFP4's, from the calibration."""


class StoredMatrix(NamedTuple):
    """The quantized weight of one module, still on disk."""

    module: str
    format: str
    shape: tuple[int, int]
    read: Callable[[], Quantized]
    input_cast: InputCast | None = None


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
    schemes, other_activations, cache = read_declared(folder)
    with contextlib.ExitStack() as stack:
        files, checkpoint = open_files(folder, stack), Checkpoint()
        for module in [
            n.removesuffix(".weight_scale") for n in files if n.endswith(".weight_scale")
        ]:
            checkpoint.matrices[module] = _take_matrix(module, schemes, files)
        for name in [n.removesuffix("_blocks") for n in files if n.endswith("_proj_blocks")]:
            checkpoint.stacks[name] = _take_stack(name, files)
        unused: tuple[str, ...] = _CACHE_SCALES if cache else ()
        if cache:
            checkpoint.notes.append("it quantizes the key-value cache too, which mxcast does not")
        cast = {scheme.format for scheme in schemes if scheme.quantizes_inputs}
        if other_activations:
            checkpoint.notes.append(
                "it quantizes activations in a way that mxcast does not: they stay floats"
            )
        for matrix in checkpoint.matrices.values():
            if matrix.format in cast and matrix.input_cast is None:
                checkpoint.notes.append(
                    f"it quantizes activations, but layers such as {matrix.module} have no usable "
                    "scale for them: their inputs stay floats"
                )
                break
        if cast or other_activations:
            unused += _INPUT_SCALES
        for name, file in files.items():
            if name.rpartition(".")[2] in unused:
                continue
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                raise Refusal(f"{name} has dtype {dtype}, but no weight_scale beside it")
            if name.endswith(".weight_packed"):
                raise Refusal(f"{name} has no weight_scale beside it")
            checkpoint.plain[name] = functools.partial(file.get_tensor, name)
        yield checkpoint


def open_files(folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """The open file of each tensor. Files are read, not mapped, so no page of them stays held."""
    from safetensors import SafetensorError, safe_open

    index = {}
    if (folder / INDEX).exists():
        index = mapping(f"the weight_map of {INDEX}", read_json(folder / INDEX).get("weight_map"))
    # As in transformers, a single file wins over an index left by an earlier save.
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in index.values():
        index = {}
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


def _take_matrix(module: str, schemes: list[Scheme], files: dict[str, Any]) -> StoredMatrix:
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
        data_dtype = "U8" if is_fp4(scheme.format) else "F8_E4M3"
        expected = {
            scheme.data: (data_dtype, [rows, shape[1] * scheme.bits // 8]),
            "weight_scale": ("F8_E4M3" if scheme.has_global_scale else "U8", scale_shape),
        }
        if scheme.has_global_scale:
            is_scalar = found.get(part := scheme.global_scales[0]) == ("F32", [])
            expected[part] = ("F32", [] if is_scalar else [1])
        if found == expected:
            read = functools.partial(_read_matrix, module, scheme, shape, held)
            input_cast = _input_cast(module, scheme, files)
            return StoredMatrix(module, scheme.format, shape, read, input_cast)
    raise Refusal(f"{module} has {_listed(found)}: {scheme.format} needs {_listed(expected)}")


def _listed(tensors: dict[str, tuple[str, list[int]]]) -> str:
    return ", ".join(f"{part} {dtype} {shape}" for part, (dtype, shape) in tensors.items())


def _input_cast(module: str, scheme: Scheme, files: dict[str, Any]) -> InputCast | None:
    if not scheme.quantizes_inputs:
        return None
    if not scheme.has_global_scale:
        return InputCast(scheme.format)
    name = f"{module}.{scheme.global_scales[1]}"
    if name not in files or (stored := files[name].get_tensor(name)).numel() != 1:
        return None
    amax = _amax(stored, scheme)
    return None if amax is None else InputCast(scheme.format, amax.item())


def _amax(global_scale: Tensor, scheme: Scheme) -> Tensor | None:
    """The amax that a stored global scale stands for, or None if no cast gives that scale."""
    gain = 1 / global_scale.double() if scheme.is_modelopt else global_scale.double()
    amax = (NVFP4_RANGE / gain).float().reshape(1)
    return amax if 0 < amax.item() < torch.inf else None


def _read_matrix(
    module: str, scheme: Scheme, shape: tuple[int, int], files: dict[str, Any]
) -> Quantized:
    tensors = {part: file.get_tensor(f"{module}.{part}") for part, file in files.items()}
    name, amax = scheme.global_scales[0], None
    if name in tensors and (amax := _amax(tensors[name], scheme)) is None:
        raise Refusal(f"{module} has the {name} {tensors[name].item()}, which no cast gives")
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
