"""`load_model` against dequantized twins, which transformers loads with no help from mxcast."""

import subprocess
import sys

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import mxcast.torch
from support import models


def load(folder):
    return mxcast.torch.load_model(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return models.chat_model(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return models.convert(models.generated("qwen3_moe"), tmp_path_factory.mktemp("moe"))


def test_the_chat_model_gives_the_logits_of_its_twin(smol):
    ids = tf.AutoTokenizer.from_pretrained(smol)(models.QUESTION, return_tensors="pt").input_ids
    model, twin = load(smol), models.twin(smol)
    models.assert_computes_as(model, twin, ids)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    models.assert_computes_as(mxcast.torch.load_model(smol), twin, ids)


def test_the_example_chats(smol, capsys):
    models.chat(smol, models.QUESTION, "--max-tokens", 10)
    answer, notes = capsys.readouterr()
    assert "Paris" in answer and "117 MB on" in notes


@pytest.mark.parametrize("format", models.FORMATS)
def test_experts_give_the_logits_of_their_twin(format, tmp_path):
    folder = models.convert(models.generated("qwen3_moe"), tmp_path, "--format", format)
    model, twin = load(folder), models.twin(folder)
    models.assert_computes_as(model, twin)
    greedy = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(models.IDS, **greedy), twin.generate(models.IDS, **greedy))
    models.assert_computes_as(model.bfloat16(), twin)


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "MXFP8A16"])
def test_llm_compressors_checkpoints(scheme, tmp_path):
    from llmcompressor import model_free_ptq

    models.generated("qwen3_moe").save_pretrained(tmp_path / "source", max_shard_size="600KB")
    ignore = ["lm_head", "model.embed_tokens", "re:.*gate$"]
    model_free_ptq(tmp_path / "source", tmp_path / "theirs", scheme, ignore=ignore, device="cpu")
    assert len(list((tmp_path / "theirs").glob("*.safetensors"))) > 1
    models.assert_computes_as(load(tmp_path / "theirs"), models.twin(tmp_path / "theirs"))


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "n_group": 1}
FAMILIES = {
    "qwen2": {},  # biases
    "gpt_neox": {},  # a head that is renamed while loading
    "falcon": {},  # a subclass of nn.Linear
    "gemma3_text": {"head_dim": 16},  # a buffer that the checkpoint leaves out
    "mamba": {},  # weights that the model multiplies by itself
    "mixtral": {"num_local_experts": 4},  # other names for the experts
    "deepseek_v3": {**EXPERTS, **LATENT, "n_routed_experts": 4, "topk_group": 1}
    | {"first_k_dense_replace": 1},  # shared experts, and a router with a float32 bias
    "nemotron_h": {**EXPERTS, "n_routed_experts": 4, "layers_block_type": ["attention", "moe"]}
    | {"moe_shared_expert_intermediate_size": 32},  # experts with no gate
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(family, tmp_path):
    folder = models.convert(models.generated(family, **FAMILIES[family]), tmp_path)
    models.assert_computes_as(load(folder), models.twin(folder))


def test_a_multimodal_model_whose_modules_transformers_renames(tmp_path):
    vision = tf.CLIPVisionConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**models.TINY))
    folder = models.convert(tf.LlavaForConditionalGeneration(config), tmp_path)
    models.assert_computes_as(load(folder), models.twin(folder))


def test_an_encoder_and_decoder_that_ask_for_a_weights_dtype(tmp_path):
    config = tf.T5Config(vocab_size=128, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
    folder = models.convert(tf.T5ForConditionalGeneration(config), tmp_path)
    models.assert_computes_as(load(folder), models.twin(folder))


@pytest.mark.parametrize("format", models.FORMATS)
def test_the_modelopt_layout_gives_the_same_model(format, tmp_path):
    source = models.generated("qwen3_moe")
    usual = models.convert(source, tmp_path / "usual", "--format", format)
    folder = models.convert(source, tmp_path, "--format", format, "--layout", "modelopt")
    models.assert_computes_as(load(folder), models.twin(usual))
    # Older releases describe themselves in hf_quant_config.json alone.
    (folder / "config.json").write_bytes((tmp_path / "source/config.json").read_bytes())
    models.assert_computes_as(load(folder), models.twin(usual))


@pytest.mark.parametrize("options", [["mxfp4"], ["mxfp8", "--include", "experts"]])
def test_experts_that_are_transposed_and_interleaved_and_have_biases(options, tmp_path):
    source = models.generated("gpt_oss", num_local_experts=6, head_dim=16)
    folder = models.convert(source, tmp_path, "--format", *options)
    tensors = {k: v for k, v in models.dequantized(folder).items() if ".experts." not in k}
    for name, stack in source.state_dict().items():
        if name.endswith("_proj"):
            stack = mxcast.torch.fake_quantize(stack.float().mT, options[0]).mT.contiguous()
        tensors.setdefault(name, stack)
    models.assert_computes_as(load(folder), models.twin(folder, tensors))


def test_a_gate_and_an_up_projection_with_a_global_scale_each(tmp_path):
    folder = models.convert(models.generated("qwen3_moe"), tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for expert in range(12):
        tensors[f"model.layers.0.mlp.experts.{expert}.gate_proj.weight_global_scale"] *= 1 + expert
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    models.assert_computes_as(load(folder), models.twin(folder))


def test_the_state_dict_restores_the_model(moe):
    model, other = load(moe), models.generated("qwen3_moe", initializer_range=0.2).float()
    mxcast.torch.quantize_linears(other, "nvfp4")
    other.load_state_dict(model.state_dict())
    assert torch.equal(models.logits(other), models.logits(model))


def test_lora_lowers_the_loss_as_it_does_for_the_twin(moe):
    ours, theirs = models.lora_losses(load(moe)), models.lora_losses(models.twin(moe))
    assert ours[-1] < ours[0] - 0.5
    assert ours[:4] == pytest.approx(theirs[:4], rel=1e-4)


GROWTH = """
import sys, torch, mxcast.torch

def run(folder):
    mxcast.torch.load_model(folder).generate(torch.tensor([[3, 4]]), max_new_tokens=2)

def status(key):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if key in line)

run(sys.argv[1])
before = status("VmRSS")
run(sys.argv[2])
print(status("VmHWM") - before)
"""


def test_no_weight_is_widened_while_loading_or_generating(moe, tmp_path):
    folder = models.convert(models.large(), tmp_path)
    done = subprocess.run([sys.executable, "-c", GROWTH, moe, folder], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    packed, one_widened = (folder / "model.safetensors").stat().st_size, 2 * models.LARGE_WEIGHT
    assert packed / 2 < int(done.stdout) < packed + 0.75 * one_widened
