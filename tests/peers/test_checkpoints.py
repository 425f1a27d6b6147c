"""`convert` and `check` against transformers, compressed-tensors and llm-compressor."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as tf
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from huggingface_hub import snapshot_download
from llmcompressor import model_free_ptq
from safetensors.torch import load_file, save_file

from support.weights import MODEL

# llm-compressor's name for each format with unquantized activations, and the error that it leaves.
SCHEMES = {"nvfp4": "NVFP4A16", "mxfp8": "MXFP8A16", "mxfp4": "MXFP4A16"}
ERRORS = {"nvfp4": 0.11, "mxfp8": 0.03, "mxfp4": 0.13}

PARAGRAPH = (
    "A lighthouse keeper's day began long before the lamp was lit. In the morning he cleaned the "
    "soot from the lens, trimmed the wicks and carried oil up more than a hundred steps. He wrote "
    "down the weather, the direction of the wind and the name of every ship that passed. When fog "
    "came in from the sea, he rang a bell by hand, sometimes for the whole night. Supplies arrived "
    "by boat once a month, if the water was calm enough to land, so most keepers grew vegetables "
    "and kept a few chickens. Their children often had no school to go to, and learned to read "
    "from the small library that travelled from one station to the next in a wooden box. "
    "Electricity changed all of this. By the end of the twentieth century almost every light in "
    "the world turned itself on at dusk, and the houses beside them had become museums or hotels. "
    "Sailors now find their position by satellite, but many of them say that they still look for "
    "the beam on the horizon, because it is the first sign that they are nearly home."
)
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def mxcast(*arguments, status=0):
    command = ["mxcast", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr + result.stdout[:2000]
    return json.loads(result.stdout)


def load(folder, auto=tf.AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values()), report
    return model


def perplexity(folder):
    ids = tf.AutoTokenizer.from_pretrained(folder)(PARAGRAPH, return_tensors="pt").input_ids
    with torch.no_grad():
        return load(folder)(ids, labels=ids).loss.exp().item()


def relative_error(original, other):
    return ((original.float() - other.float()).norm() / original.float().norm()).item()


@torch.no_grad()
def logit_error(*models):
    return relative_error(*(model(input_ids=torch.arange(32)[None]).logits for model in models))


def generate(auto, config):
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.bfloat16).eval()


@pytest.fixture(scope="module")
def smol():
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="module", params=SCHEMES)
def converted(request, smol, tmp_path_factory):
    """The real model in one format: the format, our checkpoint, and llm-compressor's."""
    format, folder = request.param, tmp_path_factory.mktemp(request.param)
    mxcast("convert", smol, folder / "ours", "--format", format)
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(smol, folder / "theirs", scheme=SCHEMES[format], ignore=ignore, device="cpu")
    return format, folder / "ours", folder / "theirs"


def test_transformers_finds_it_as_good_as_llm_compressors(converted):
    format, ours, theirs = converted
    ours, theirs = perplexity(ours), perplexity(theirs)
    print(f"{format} perplexity: mxcast {ours:.3f}, llm-compressor {theirs:.3f}")
    assert ours <= 1.01 * theirs


def test_check_accepts_both_and_finds_the_same_error(converted, smol):
    format, *folders = converted
    ours, theirs = (mxcast("check", folder, "--against", smol) for folder in folders)
    assert len(ours["quantized"]) == len(theirs["quantized"]) == 30 * 7
    assert ours["error"]["relative"] <= 1.001 * theirs["error"]["relative"] < ERRORS[format]


def test_check_names_the_nan_that_llm_compressor_lets_through(tmp_path):
    model = generate(tf.AutoModelForCausalLM, tf.LlamaConfig(**TINY, intermediate_size=96))
    model.model.layers[1].mlp.down_proj.weight.data[3, 20] = torch.nan
    model.save_pretrained(tmp_path / "source")
    ignore = ["lm_head", "model.embed_tokens"]
    model_free_ptq(
        tmp_path / "source", tmp_path / "theirs", "NVFP4A16", ignore=ignore, device="cpu"
    )
    (fault,) = mxcast("check", tmp_path / "theirs", status=1)["faults"]
    assert fault["name"] == "model.layers.1.mlp.down_proj.weight_scale"
    assert fault["message"] == "has 1 NaN scale, first at [3, 1]"


def decode(folder):
    """The weight of every quantized module, by compressed-tensors' own decoder."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    modules = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    quantized = {name: parts for name, parts in modules.items() if "weight_scale" in parts}
    return {
        name: compressor.decompress(parts, scheme)["weight"] for name, parts in quantized.items()
    }


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("format", SCHEMES)
def test_compressed_tensors_decodes_the_experts(format, stacked, tmp_path):
    config = tf.Qwen3MoeConfig(
        **TINY, moe_intermediate_size=96, num_experts=4, num_experts_per_tok=2
    )
    model = generate(tf.AutoModelForCausalLM, config)
    model.save_pretrained(tmp_path / "source")
    if stacked:
        save_file(model.state_dict(), tmp_path / "source/model.safetensors")
    summary = mxcast("convert", tmp_path / "source", tmp_path / "ours", "--format", format)
    assert any("transformers" in text for text in summary["warnings"]) == (format != "mxfp4")

    decoded = decode(tmp_path / "ours")
    assert len(decoded) == 2 * (4 + 4 * 3)
    for index, layer in enumerate(model.model.layers):
        gate, up = layer.mlp.experts.gate_up_proj.chunk(2, dim=1)
        for name, stack in {"gate": gate, "up": up, "down": layer.mlp.experts.down_proj}.items():
            for expert, original in enumerate(stack):
                weight = decoded[f"model.layers.{index}.mlp.experts.{expert}.{name}_proj"]
                assert relative_error(original, weight) < ERRORS[format]


EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("phi3", "nvfp4", {"pad_token_id": 0}),  # stored fused
        ("gpt_neox", "nvfp4", {}),  # its head is renamed while loading
        ("mixtral", "mxfp4", EXPERTS),
        ("llama4_text", "mxfp8", {**EXPERTS, "head_dim": 16, "intermediate_size_mlp": 96}),
    ],
)
def test_other_families_keep_their_logits(family, format, options, tmp_path):
    config = tf.AutoConfig.for_model(family, **TINY, intermediate_size=96, **options)
    model = generate(tf.AutoModelForCausalLM, config)
    model.save_pretrained(tmp_path / "source")
    mxcast("convert", tmp_path / "source", tmp_path / "ours", "--format", format)
    assert logit_error(model, load(tmp_path / "ours")) < 2 * ERRORS[format]


def test_a_multimodal_model_loads_though_transformers_renames_its_modules(tmp_path):
    vision = tf.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    # The down projections are not whole blocks.
    text = tf.LlamaConfig(**TINY, intermediate_size=72)
    auto = tf.AutoModelForImageTextToText
    model = generate(auto, tf.LlavaConfig(vision_config=vision, text_config=text))
    model.save_pretrained(tmp_path / "source")
    summary = mxcast("convert", tmp_path / "source", tmp_path / "ours", "--format", "mxfp8")
    assert len(summary["quantized"]) == 2 * 6
    assert logit_error(model, load(tmp_path / "ours", auto)) < 0.1
