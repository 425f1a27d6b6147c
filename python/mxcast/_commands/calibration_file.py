"""Writes the file that `mxcast convert --calibration` reads.

`read/calibration.rs` in the `mxcast-checkpoint` crate describes it.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ..torch._checkpoint import open_files
from .console import Failure
from .statistics import Inputs

VERSION = 1
_KEY = "mxcast_calibration"
_FIRST_BYTES = 128

#: What the tensor of a quantized weight has at the end of its name, and a plain one does not.
_QUANTIZED_ENDING = re.compile(r"(?<=\.weight)_packed$|(?<=_proj)_blocks$")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


def is_calibration(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return _KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def write(path: Path, folder: Path, model: Any, watched: dict[str, Inputs]) -> int:
    """Saves what was watched in the model from `folder`, and returns the number of weights."""
    summaries = {name: inputs.summary() for name, inputs in watched.items()}
    for name, summary in summaries.items():
        if not all(values.isfinite().all() for values in summary):
            cure = "try --dtype bfloat16" if model.dtype == torch.float16 else "it may be damaged"
            raise Failure(f"the model computes NaN or infinity as the input of {name}: {cure}")
    tensors, count = {}, 0
    with contextlib.ExitStack() as stack:
        files = open_files(folder, stack)
        for stored, plain, name in _origins(model, list(files), watched):
            expert = _EXPERT.search(plain) if len(watched[name].tokens) > 1 else None
            rows = slice(int(expert[1]), int(expert[1]) + 1) if expert else slice(None)
            squares, amax = (values[rows].clone() for values in summaries[name])
            tensors[f"{plain}.mean_square"], tensors[f"{plain}.amax"] = squares, amax
            tensors[f"{plain}.first_bytes"] = _first_bytes(files[stored].get_slice(stored))
            count += 1
    if not count:
        raise Failure(f"the model in {folder} ran no linear layer that could be quantized")
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy(), checksum)
    path.write_bytes(save(tensors, {_KEY: json.dumps({"version": VERSION, "crc32": checksum})}))
    return count


def _origins(
    model: Any, stored_names: list[str], watched: dict[str, Inputs]
) -> Iterator[tuple[str, str, str]]:
    """Each watched tensor's names: in the files, in a plain checkpoint, and in the model.

    transformers renames and joins tensors as it loads them. Its own rules say where each one went.
    """
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    for stored in stored_names:
        plain = _QUANTIZED_ENDING.sub("", stored)
        if not plain.endswith((".weight", "_proj")):
            continue
        prefix = model.base_model_prefix
        name, _ = loading.rename_source_key(plain, renamings, converters, prefix, watched)
        if name in watched or (name := plain) in watched:
            yield stored, plain, name


def _first_bytes(stored: Any) -> Tensor:
    """Reads only as many rows as it takes."""
    row = stored[:1]
    rows = stored[: -(-_FIRST_BYTES // row.nbytes)] if row.nbytes < _FIRST_BYTES else row
    return rows.flatten().view(torch.uint8)[:_FIRST_BYTES].clone()
