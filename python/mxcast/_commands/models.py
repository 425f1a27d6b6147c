"""Loads a language model from a folder, quantized or not, and runs it."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..torch._declared import Refusal, quantization_config
from ..torch._load import architecture, load_model, some, text_stage
from .console import Failure, say


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = torch.cuda.device_count()
    if name not in ("cpu", *["cuda"][:gpus], *(f"cuda:{index}" for index in range(gpus))):
        raise Failure(f"--device is {name}: it must be cpu, or one of PyTorch's GPUs ({gpus} here)")
    return torch.device(name)


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Surrounds a command's work: no gradients, no chatter, and a plain word on lack of memory."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad():
            yield
    except torch.OutOfMemoryError as error:
        cure = "pass --device cpu, or fewer --tokens"
        raise Failure(f"the GPU has too little free memory: {cure}") from error


def load(folder: Path, device: torch.device, dtype_name: str | None) -> Any:
    """The model in `folder`. Weights in NVFP4, MXFP4 or MXFP8 stay packed."""
    try:
        model_class, config = architecture(folder)
        if model_class.main_input_name != "input_ids" or not model_class.can_generate():
            raise Refusal(f"a {model_class.__name__} does not predict the next token of a text")
        dtype = getattr(torch, dtype_name) if dtype_name else _default_dtype(config, device)
        declared = quantization_config(folder)
        if declared is None or declared.get("quant_method") == "fp8":
            return _load_floats(folder, model_class, dtype, is_fp8=bool(declared)).to(device)
    except (Refusal, OSError) as why:
        raise Failure(f"cannot load {folder}: {why}") from why
    try:
        with warnings.catch_warnings(record=True) as caught:
            model = load_model(folder, device, dtype)
    except ValueError as why:
        raise Failure(str(why)) from why
    for warning in caught:
        say("warning", str(warning.message))
    return model


def _default_dtype(config: Any, device: torch.device) -> torch.dtype:
    # Most CPUs multiply 16-bit floats slowly, and a GPU multiplies packed weights by no others.
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def _load_floats(folder: Path, model_class: Any, dtype: torch.dtype, is_fp8: bool) -> Any:
    from safetensors import SafetensorError

    options = {}
    if is_fp8:
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    try:
        model, report = model_class.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    except (ImportError, RuntimeError, SafetensorError, ValueError) as error:
        raise Refusal(f"transformers says: {error}") from error
    # transformers would run the model with random weights in their place.
    if report["missing_keys"]:
        raise Refusal(f"the model lacks {some(report['missing_keys'])}")
    # It leaves a quantized model's other weights in their stored type.
    for parameter in model.parameters() if is_fp8 else ():
        parameter.data = parameter.data.to(dtype)
    return model


def predict(model: Any, window: Tensor) -> tuple[Tensor, Tensor]:
    """The model's logits for the last tokens of a window, each given those before; and the tokens.

    A decoder predicts all but the first. An encoder reads half, and its decoder predicts the rest.
    """
    model, window = text_stage(model), window.to(model.device)
    if model.config.is_encoder_decoder:
        context, targets = window[: len(window) // 2], window[len(window) // 2 :]
        return model(input_ids=context[None], labels=targets[None]).logits[0], targets
    return model(input_ids=window[None], use_cache=False).logits[0, :-1], window[1:]
