"""Writes the checkpoint of an emulated or a packed model.

The model's codes are saved beside the destination, as a source for `mxcast convert`, which keeps
the values of a source that is already in the format. So names, config and companion files follow
its rules. The result is published only if `convert` changed nothing and `check` finds no fault.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from .._frameworks import is_dtensor
from ._snapshot import Snapshot, take_snapshot
from ._source import save_source

#: The relative error that `convert` may report for NVFP4 codes that it copied: float32's rounding.
_NOISE = 1e-6

#: What the reasons in `convert`'s report mean for a layer that the model has quantized.
_REASONS = {
    "sibling": "engines fuse it with a layer that is not quantized, so quantize both or neither",
    "unloadable": "no engine loads it in this format",
}


def export(model: nn.Module, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Writes the weights that a transformers model computes with, as a quantized checkpoint.

    Emulating layers are cast with their own options, packed layers keep their values, and all else
    stays as it is. The checkpoint quantizes activations only if packed layers do. The model does
    not change. If it is sharded, every rank makes the call and rank 0 writes.

    Args:
        folder: A new or empty folder. It appears whole or not at all.
        tokenizer: A tokenizer or a processor to save with the model. By default such files are
            copied from the folder or the cache that the model was loaded from.

    Raises:
        FileExistsError: `folder` is taken.
        TypeError, ValueError: No checkpoint can hold the model. The message says why.
    """
    model, folder = _unwrapped(model), Path(folder).resolve()
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        raise TypeError(f"model is a {type(model).__name__}: it must be a model of transformers")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}: it needs a save_pretrained")
    snapshot = take_snapshot(model)
    write = _write_on_rank_0 if any(map(is_dtensor, model.parameters())) else _write
    for note in write(model, snapshot, folder, tokenizer):
        warnings.warn(f"{folder}: {note}", stacklevel=2)


def _unwrapped(model: nn.Module) -> Any:
    """The model inside torch.compile's and data parallelism's wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _write_on_rank_0(*arguments: Any) -> list[str]:
    """The other ranks wait for the outcome, and raise what rank 0 does."""
    outcome: list[Any] = [None]
    try:
        outcome = [_write(*arguments) if dist.get_rank() == 0 else None]
    except Exception as error:
        outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return list(outcome[0])


def _write(model: Any, snapshot: Snapshot, folder: Path, tokenizer: Any) -> list[str]:
    """Returns what the user should know of the checkpoint."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"folder is {folder}, which exists: name a new or empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as workspace:
        source, output = Path(workspace, "source"), Path(workspace, "output")
        source.mkdir()
        layers = save_source(model, snapshot, source)
        if tokenizer is None:
            _link_companions(model, source)
        else:
            tokenizer.save_pretrained(source)

        # The dry run also refuses a destination that cannot be renamed over.
        format = f"--format={snapshot.format}"
        defaults = _names(_mxcast("convert", source, folder, format, "--dry-run"))
        includes = _patterns("--include", layers - defaults)
        ignores = _patterns("--ignore", defaults - layers)
        activations = ["--activations"] if snapshot.quantizes_inputs else []
        summary = _mxcast("convert", source, output, format, *includes, *ignores, *activations)
        _require_unchanged(summary, layers)
        for fault in _mxcast("check", output)["faults"]:
            raise ValueError(
                f"no checkpoint can hold the model: {fault['name']} {fault['message']}"
            )
        if folder.exists():
            shutil.copymode(folder, output)
        output.rename(folder)
    notes = list(summary["warnings"])
    if includes:
        notes.append(
            f"layers that `mxcast convert` keeps are quantized, such as {min(layers - defaults)}, "
            "and not every engine loads them: filter='convert' leaves them out of the emulation"
        )
    return notes


def _link_companions(model: Any, source: Path) -> None:
    """Links the files that lay beside the model's weights. `convert` picks those to copy."""
    from transformers.utils import cached_file

    if not model.name_or_path:
        return
    revision = getattr(model.config, "_commit_hash", None)
    try:
        config = cached_file(
            model.name_or_path, "config.json", revision=revision, local_files_only=True
        )
    except (OSError, ValueError):
        config = None
    if config is None:
        message = f"{model.name_or_path} is gone, so no tokenizer is saved: pass one as tokenizer"
        warnings.warn(message, stacklevel=4)
        return
    for path in Path(config).absolute().parent.iterdir():
        if ".safetensors" not in path.name and not (source / path.name).exists():
            (source / path.name).symlink_to(path)


def _names(summary: dict[str, Any]) -> set[str]:
    return {layer["name"] for layer in summary["quantized"]}


def _patterns(option: str, layers: set[str]) -> list[str]:
    """Selects the layers. Experts go all together, so one pattern stands for those of a module."""
    modules = {re.sub(r"(?<=\.experts)\..+", "", layer) for layer in layers}
    return [rf"{option}=re:{re.escape(module)}(\.|$)" for module in sorted(modules)]


def _require_unchanged(summary: dict[str, Any], layers: set[str]) -> None:
    for name in sorted(layers ^ _names(summary)):
        reasons = (
            s["reason"] for s in summary["skipped"] if f"{name}.".startswith(f"{s['name']}.")
        )
        reason = next(reasons, "unknown")
        why = _REASONS.get(reason, f"`mxcast convert` gives the reason {reason!r}")
        raise ValueError(f"no checkpoint can hold the model's layer {name} as it is: {why}")
    for layer in summary["quantized"]:
        if (layer["error"]["relative"] or 0) > _NOISE:
            raise ValueError(
                f"layer {layer['name']} has a global scale of its own, and in a checkpoint it "
                "shares one with the layers beside it: emulate or pack them in one call, with the "
                "same options"
            )


def _mxcast(*arguments: str | Path) -> dict[str, Any]:
    """Runs the command, and returns its report."""
    done = subprocess.run([_program(), *arguments, "--json"], capture_output=True, text=True)
    if done.stdout:
        return dict(json.loads(done.stdout))
    reason = done.stderr.strip().removeprefix("error: ") or f"it ended with {done.returncode}"
    raise ValueError(f"`mxcast {arguments[0]}` could not finish the checkpoint: {reason}")


def _program() -> Path:
    """The command that was installed with this package, whose folder need not be on PATH."""
    files = (file for each in metadata.distributions(name="mxcast") for file in each.files or ())
    installed = [file.locate() for file in files if file.name == "mxcast"]
    for path in [*installed, shutil.which("mxcast")]:
        if path is not None and os.path.isfile(path):
            return Path(path)
    raise RuntimeError("export needs the `mxcast` command: install mxcast again, or put it on PATH")
