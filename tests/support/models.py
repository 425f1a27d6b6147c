"""Checkpoints for the tests of packed models, and their dequantized twins.

The chat model is downloaded and converted, unless MXCAST_TEST_MODEL names the converted folder.
"""

import contextlib
import copy
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn

from .weights import MODEL

FORMATS = ["nvfp4", "mxfp4", "mxfp8"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
QUESTION = "What is the capital of France?"

# No size fills a tile of scales, and the weights are large enough for every layer to matter.
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN3_MOE = {"moe_intermediate_size": 96, "num_experts": 12, "num_experts_per_tok": 3}
LARGE_WEIGHT = 1024 * 16384
IDS = torch.arange(3, 51).view(2, 24)


def generated(family, **options):
    """A small model with random weights and biases."""
    torch.manual_seed(0)
    options = TINY | (QWEN3_MOE if family == "qwen3_moe" else {}) | options
    config = tf.AutoConfig.for_model(family, **options)
    model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def large():
    """A model with three dense layers and a stack of experts of `LARGE_WEIGHT` elements each."""
    sizes = {"hidden_size": 1024, "intermediate_size": 16384, "head_dim": 16}
    experts = {"mlp_only_layers": [0], "num_experts": 16, "moe_intermediate_size": 1024}
    with torch.device("meta"):
        model = generated("qwen3_moe", **sizes, **experts)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]) / 64)
    return model


def convert(source, folder, *options):
    """Converts a model or a folder, and returns the new folder."""
    if isinstance(source, nn.Module):
        source.save_pretrained(folder / "source")
        source = folder / "source"
    command = ["mxcast", "convert", source, folder / "converted", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "converted"


def chat_model(folder):
    """SmolLM2-135M-Instruct in NVFP4."""
    if path := os.environ.get("MXCAST_TEST_MODEL"):
        return Path(path)
    from huggingface_hub import snapshot_download

    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return convert(source, folder)


def chat(*arguments):
    """Runs examples/chat.py in this process."""
    with mock.patch.object(sys, "argv", ["chat.py", *map(str, arguments)]):
        runpy.run_path(Path(__file__).parents[2] / "examples/chat.py", run_name="__main__")


def dequantized(folder):
    """A checkpoint's tensors, with its quantized weights decoded by PyTorch alone."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    for module in [name[:-13] for name in tensors if name.endswith(".weight_scale")]:
        if (packed := tensors.pop(f"{module}.weight_packed", None)) is not None:
            elements = E2M1[torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()]
        else:
            elements = tensors[f"{module}.weight"].float()
        scale = tensors.pop(f"{module}.weight_scale")
        scale = 2 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        scale = scale / tensors.pop(f"{module}.weight_global_scale", 1)
        blocks = elements.view(*scale.shape, -1) * scale[..., None]
        tensors[f"{module}.weight"] = blocks.flatten(1)
    return tensors


def twin(folder, tensors=None):
    """The ordinary float32 model that transformers makes of the dequantized weights."""
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    with tempfile.TemporaryDirectory() as plain:
        (Path(plain) / "config.json").write_text(json.dumps(config))
        save_file(tensors or dequantized(folder), Path(plain) / "model.safetensors")
        model, report = getattr(tf, config["architectures"][0]).from_pretrained(
            plain, dtype=torch.float32, output_loading_info=True
        )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    inputs = {name: x.to(model.device) for name, x in (inputs | {"input_ids": ids}).items()}
    return model(**inputs).logits.float().cpu()


def error(found, exact):
    return ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).mean().item()


@contextlib.contextmanager
def routed(model, choices):
    """Records what the model's routers choose, or repeats that if `choices` already holds it."""

    def hook(name, router, inputs, outputs):
        recorded = choices.setdefault(name, outputs)
        return tuple(old.to(new) for old, new in zip(recorded, outputs, strict=True))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if type(module).__name__.endswith("Router"):
                hooks.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        yield


def assert_computes_as(packed, exact, ids=IDS):
    """`packed` differs from its float32 twin `exact` by rounding alone."""
    if packed.dtype == torch.float32:
        assert error(logits(packed, ids), logits(exact, ids)) < 3e-5
        return
    # In 16 bits the measure is what the twin itself loses. Rounding could send a token to another
    # expert, so all three models take the same routes.
    narrow, choices, results = copy.deepcopy(exact).to(packed.device), {}, []
    for parameter in narrow.parameters():
        parameter.data = parameter.data.to(packed.dtype)
    for model in (exact, packed, narrow):
        with routed(model, choices):
            results.append(logits(model, ids))
    ours, theirs = (error(each, results[0]) for each in results[1:])
    print(f"relative error of the logits: {ours:.2g} packed, {theirs:.2g} dequantized")
    assert ours < 2 * theirs < 0.1


class Lora(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(rank, base.in_features) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + (x.float() @ self.down.T @ self.up.T).to(x.dtype)


def lora_losses(model, steps=12):
    """Trains adapters on the first attention, so their gradients cross all the packed layers."""
    torch.manual_seed(0)
    model.requires_grad_(False)
    attention, ids = model.model.layers[0].self_attn, IDS.to(model.device)
    attention.v_proj = Lora(attention.v_proj).to(model.device)
    optimizer = torch.optim.Adam([attention.v_proj.down, attention.v_proj.up], lr=0.02)
    losses = []
    for _ in range(steps):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
