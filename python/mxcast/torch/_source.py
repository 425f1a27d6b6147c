"""Saves a snapshot as a quantized model that `mxcast convert` reads, and no loader needs to.

The tensors get the names that `save_pretrained` would give them. The names of the codes, the list
of what stays and the config that describes both are left to `convert`.
"""

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._layers import stores_stacks
from ._shapes import is_fp4
from ._snapshot import Codes, Snapshot
from ._stacking import _PARTS
from ._wrappers import plain_class

#: Splits the stored name of experts' weights into their module and the rest.
_BANK = re.compile(r"(.+\.experts)\.(.+)")


def save_source(model: Any, snapshot: Snapshot, folder: Path) -> set[str]:
    """Writes the tensors and the configs. Returns the stored names of the quantized layers."""
    from huggingface_hub import save_torch_state_dict  # type: ignore[import-not-found,unused-ignore]

    skeleton = _skeleton(model, snapshot)
    plain = _without_tied(skeleton, snapshot.plain)
    names = _stored_names(skeleton, snapshot)
    tensors: dict[str, Tensor] = {}
    for key, codes in snapshot.quantized.items():
        if key.endswith(".weight"):
            tensors |= _matrix(names[key], codes[0], slice(None))
        elif stores_stacks(model, snapshot.format):
            tensors |= _stack(key, codes)
        else:
            tensors |= _experts(skeleton, key, codes, plain.pop(f"{key}_bias", None))
    endings = (".weight_scale", "_scales")
    layers = {key.removesuffix(end) for key in tensors for end in endings if key.endswith(end)}
    tensors |= _as_stored(skeleton, plain)
    _separate(tensors)
    save_torch_state_dict(tensors, folder)

    skeleton.config.quantization_config = {"quant_method": "compressed-tensors"}
    skeleton.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    return layers


def _skeleton(model: Any, snapshot: Snapshot) -> Any:
    """The model as a loader will build it, with no values. It must have the snapshot's tensors."""
    kind, config = plain_class(model), copy.deepcopy(model.config)
    config.architectures, config.dtype = [kind.__name__], model.dtype
    if _quantized_and_tied(model, snapshot):
        # The head computes with other values than the embedding, so each is stored.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        config = type(config).from_dict(config.to_dict())  # Some configs undo that when read.
    with torch.device("meta"):
        skeleton = kind(config)
    if tied := _quantized_and_tied(skeleton, snapshot):
        raise ValueError(
            f"{min(tied)} is quantized, and a {kind.__name__} always ties it to another weight: "
            "leave the layer out with filter"
        )
    needed, found = skeleton.state_dict(), snapshot.plain.keys() | snapshot.quantized.keys()
    for key in sorted(found ^ needed.keys(), key=lambda key: (key in needed, key)):
        raise ValueError(
            f"model {'lacks' if key in needed else 'has'} {key}, unlike a {kind.__name__} that is "
            "built from its config: merge or remove adapters, and undo other changes of structure"
        )
    for key, tensor in snapshot.plain.items():
        if tensor.shape != needed[key].shape:
            shapes = f"{list(tensor.shape)}, and the config asks for {list(needed[key].shape)}"
            raise ValueError(f"{key} has shape {shapes}")
    return skeleton


def _quantized_and_tied(model: Any, snapshot: Snapshot) -> set[str]:
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    return snapshot.quantized.keys() & {*ties, *ties.values()}


def _without_tied(skeleton: Any, plain: dict[str, Tensor]) -> dict[str, Tensor]:
    ties = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    copies = {key for key, original in ties.items() if torch.equal(plain[key], plain[original])}
    return {key: tensor for key, tensor in plain.items() if key not in copies}


def _as_stored(skeleton: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renaming, joining and splitting that transformers does while it loads."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(skeleton, tensors))


def _stored_names(skeleton: Any, snapshot: Snapshot) -> dict[str, str]:
    """The stored name of each quantized linear layer, by the name of its weight in the model."""
    keys = [key for key in snapshot.quantized if key.endswith(".weight")]
    weights = {key: skeleton.get_parameter(key).detach() for key in keys}
    stored = {id(tensor): key for key, tensor in _as_stored(skeleton, weights).items()}
    if any(id(weight) not in stored for weight in weights.values()):
        _warn_of_own_names("some linear layers")
    return {key: stored.get(id(weights[key]), key).removesuffix(".weight") for key in keys}


def _warn_of_own_names(layers: str) -> None:
    warnings.warn(
        f"transformers saves {layers} in a form that has no quantized counterpart: the weights "
        "keep the names that they have in memory, which other loaders may not know",
        stacklevel=1,
    )


def _matrix(module: str, codes: Codes, rows: slice) -> dict[str, Tensor]:
    data, scale = codes.data[rows], codes.scale[rows]
    tensors = {"weight": data if is_fp4(codes.format) else data.view(torch.float8_e4m3fn)}
    if codes.global_scale is not None:
        tensors["weight_global_scale"], scale = codes.global_scale, scale.view(torch.float8_e4m3fn)
    if codes.input_scale is not None:
        tensors["input_global_scale"] = codes.input_scale
    return {f"{module}.{part}": t for part, t in (tensors | {"weight_scale": scale}).items()}


def _stack(key: str, codes: list[Codes]) -> dict[str, Tensor]:
    """A stack of experts in gpt-oss's own layout."""
    scales = torch.stack([each.scale for each in codes])
    blocks = torch.stack([each.data for each in codes]).view(*scales.shape, -1)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}


def _experts(
    skeleton: Any, key: str, codes: list[Codes], biases: Tensor | None
) -> dict[str, Tensor]:
    """A stack of experts as ordinary linear layers, with the gate apart from the up projection."""
    bank, _, projection = key.rpartition(".")
    family = skeleton.get_submodule(bank)
    example = min(_as_stored(skeleton, {f"{bank}.down_proj": family.down_proj.detach()}))
    if match := _BANK.fullmatch(example):
        bank = match[1]
    else:
        _warn_of_own_names(type(family).__name__)
    leaves = _PARTS[projection][example.endswith(".w2.weight")]
    tensors: dict[str, Tensor] = {}
    height = len(codes[0].data) // len(leaves)
    for part, leaf in enumerate(leaves):
        half, interleaved = (
            slice(part * height, (part + 1) * height),
            slice(part, None, len(leaves)),
        )
        rows = half if family.is_concatenated else interleaved
        for expert, each in enumerate(codes):
            tensors |= _matrix(f"{bank}.{expert}.{leaf}", each, rows)
            if biases is not None:
                tensors[f"{bank}.{expert}.{leaf}.bias"] = biases[expert, rows]
    return tensors


def _separate(tensors: dict[str, Tensor]) -> None:
    """Copies the tensors that are views or share their memory, since safetensors takes neither."""
    seen = set()
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        tensors[key] = tensor.contiguous()
        seen.add(tensors[key].untyped_storage().data_ptr())
