"""Builds a transformers model whose weights stay packed.

transformers loads the checkpoint as if it were an ordinary one, with a placeholder for each
quantized weight. So its own rules rename, tie and account for every tensor, and wherever a
placeholder ends up, the packed weight takes its place.
"""

import copy
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._checkpoint import Checkpoint, open_checkpoint
from ._declared import Refusal
from ._pack import DTYPES
from ._packed import PackedExperts, holds_experts, pack_linear, projections, replace
from ._placeholder import NoValues, Placeholder
from ._stacking import Stack, has_experts, take_experts

#: Subclasses of `nn.Linear` that compute what it does.
_PLAIN_SUBCLASSES = ("FalconLinear",)


def load_model(
    folder: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
) -> Any:
    """The transformers model of a checkpoint in NVFP4, MXFP4 or MXFP8.

    Its quantized weights are never widened, not even while loading. If the checkpoint declares
    activations in its weights' format, each layer quantizes its input. It needs transformers 5.

    Args:
        folder: A local folder, in the layout of compressed-tensors, ModelOpt or gpt-oss.
        dtype: The type of the activations and of the other weights. The default is the config's.

    Raises:
        ValueError: The model would not be computed correctly. The message says why.
    """
    folder, device = Path(folder), torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}: it must be the CPU or a CUDA device")
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype is {dtype!r}: it must be torch.bfloat16, float16 or float32")
    try:
        with torch.device("cpu"), open_checkpoint(folder) as checkpoint:
            model = _with_placeholders(folder, checkpoint, device, dtype)
            _pack(model, device)
        _try_out(model.to(device))
    except Refusal as why:
        raise ValueError(f"cannot load {folder}: {why}") from why.__cause__
    for note in checkpoint.notes:
        warnings.warn(f"{folder}: {note}", stacklevel=2)
    return model


def _with_placeholders(
    folder: Path, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
) -> Any:
    import transformers

    model_class, config = architecture(folder)
    dtype = dtype or config.dtype or config.get_text_config().dtype or torch.bfloat16
    if dtype == torch.float32 and device.type == "cuda":
        raise Refusal("its dtype is float32: on a GPU, pass dtype=torch.bfloat16 or float16")
    generation = None
    if (folder / "generation_config.json").exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    state = _state_dict(checkpoint, model_class, config, dtype)
    try:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except RuntimeError as error:
        raise Refusal(f"transformers cannot load it with its weights packed: {error}") from error
    for name, found, needed in sorted(report["mismatched_keys"]):
        raise Refusal(f"{name} has shape {list(found)}, and the model needs {list(needed)}")
    faults = {"has no place for": report["unexpected_keys"], "lacks": report["missing_keys"]}
    if listed := [f"{fault} {some(names)}" for fault, names in faults.items() if names]:
        raise Refusal(f"the model {', and '.join(listed)}")
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def architecture(folder: Path) -> tuple[Any, Any]:
    """The model's class, and a config that will not make transformers quantize anything."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise Refusal(f"transformers cannot read its config: {error}") from error
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    name = (config.architectures or ["?"])[0]
    if not hasattr(transformers, name):
        # Some releases spell their class otherwise: PhiMoE for Phimoe.
        name = next((own for own in dir(transformers) if own.lower() == name.lower()), name)
    model_class = getattr(transformers, name, None)
    if not (
        isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    ):
        raise Refusal(f"its architectures are {config.architectures}, which transformers lacks")
    return model_class, config


def _state_dict(
    checkpoint: Checkpoint, model_class: Any, config: Any, dtype: torch.dtype
) -> dict[str, Tensor]:
    state = {}
    if has_experts(checkpoint):
        with torch.device("meta"):
            skeleton = model_class(copy.deepcopy(config))
        # If no module stacks its experts, they are ordinary linear layers.
        if (family := next(filter(holds_experts, skeleton.modules()), None)) is not None:
            for name, value in take_experts(checkpoint, family).items():
                if isinstance(value, Stack):
                    experts, n, k = value.shape
                    shape = (experts, k, n) if family.is_transposed else (experts, n, k)
                    value = Placeholder(shape, dtype, "cpu", value)
                state[name] = value
    if checkpoint.stacks:
        raise Refusal(f"the model has no place for {some(checkpoint.stacks)}")
    for module, matrix in checkpoint.matrices.items():
        state[f"{module}.weight"] = Placeholder(
            matrix.shape, dtype, "cpu", Stack(module, [[matrix]])
        )
    if twice := state.keys() & checkpoint.plain.keys():
        raise Refusal(f"it holds {some(twice)} both quantized and not")
    return state | {name: read() for name, read in checkpoint.plain.items()}


def _pack(model: nn.Module, device: torch.device) -> None:
    for module in list(model.modules()):
        tensors = module._parameters | module._buffers
        stacks = {name: t.source for name, t in tensors.items() if isinstance(t, Placeholder)}
        kind, names = type(module), projections(module)
        if list(stacks) == ["weight"] and (kind is nn.Linear or kind.__name__ in _PLAIN_SUBCLASSES):
            pack_linear(module, stacks["weight"].read(device))
            packed = [module]
        elif names and stacks.keys() == set(names):
            weights = {name: stacks[name].read(device) for name in names}
            replace(model, module, experts := PackedExperts(module, weights))
            packed = [experts.up_proj, experts.down_proj]
        elif stacks:
            raise Refusal(
                f"{next(iter(stacks.values()))} is quantized, but the model uses it in "
                f"{kind.__name__}: only linear layers and experts can run packed"
            )
        else:
            continue
        for layer, name in zip(packed, names or ["weight"], strict=True):
            if cast := stacks[name].input_cast:
                layer.quantize_inputs(*cast)


def _try_out(model: Any) -> None:
    """Some models multiply by a layer's weight themselves. Only running one can show that."""
    if model.main_input_name != "input_ids" or not model.can_generate():
        return
    model = text_stage(model)
    ids = torch.ones(1, 2, dtype=torch.int64, device=model.device)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    try:
        with torch.no_grad():
            model(input_ids=ids, attention_mask=ids, **inputs)
    except (NoValues, AttributeError, TypeError) as error:
        raise Refusal(f"the model cannot run packed: {error}") from error


def text_stage(model: Any) -> Any:
    """The part of a model that reads and writes text. Only Qwen's Omni models have others."""
    return getattr(model, "thinker", model)


def some(names: Collection[str]) -> str:
    return min(names) + f" and {len(names) - 1} more" * (len(names) > 1)
