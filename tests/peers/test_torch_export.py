"""`export` against checkpoints that PyTorch alone decodes, and against `mxcast convert`."""

import copy
import json
import stat
import subprocess

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from mxcast.torch import emulate_linears, export, load_model, quantize_linears
from support import models

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},  # other names for the experts and their block
    "gpt_neox": {},  # a head that is renamed while loading, and biases
    "nemotron_h": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},  # transposed, interleaved, with biases
}


def generated(family="llama", **options):
    return models.generated(family, **FAMILIES[family] | options).float()


def emulated(format="nvfp4", family="llama", filter="convert", **options):
    model = generated(family)
    emulate_linears(model, format, filter=filter, **options)
    return model


def stored(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return {name: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for name, t in tensors.items()}


def declared(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_loads_as(folder, model):
    assert subprocess.run(["mxcast", "check", folder], capture_output=True).returncode == 0
    models.assert_computes_as(load_model(folder), model)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("llama", "nvfp4"),
        ("qwen3_moe", "nvfp4"),
        ("mixtral", "mxfp4"),
        ("gpt_neox", "nvfp4"),
        ("nemotron_h", "nvfp4"),
        ("granitemoe", "nvfp4"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "nvfp4"),
    ],
)
def test_with_default_options_emulation_export_and_convert_agree(family, format, tmp_path):
    model = emulated(format, family)
    converted = models.convert(model, tmp_path, "--format", format)
    export(model, tmp_path / "exported")
    assert stored(tmp_path / "exported") == stored(converted)
    assert declared(tmp_path / "exported") == declared(converted)
    assert_loads_as(tmp_path / "exported", model)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {"mode": "training"}),
        ("nvfp4", {"mode": "activations", "four_over_six": "mae", "scale_bound": 256}),
        ("nvfp4", {"amax": 0.25, "swizzle": True}),
        ("nvfp4", {"mode": "training", "search": True}),
        ("mxfp4", {"search": True}),
        ("nvfp4", {"global_scale": 4096.0}),
        ("nvfp4", {"rng": (1, 2)}),
        ("mxfp4", {"mode": "activations", "scale_rounding": "up"}),
        ("mxfp8", {"mode": "training", "scale_rounding": "floor", "block_2d": True}),
    ],
    ids=str,
)
def test_the_checkpoint_holds_the_weights_that_the_layers_multiply_by(format, options, tmp_path):
    model = generated()
    layers = emulate_linears(model, format, filter="convert", **options)
    state = copy.deepcopy(model.state_dict())
    export(model, tmp_path)
    tensors = models.dequantized(tmp_path)
    assert len(layers) == 14 and tensors.keys() == state.keys()
    for name in layers:
        layer = model.get_submodule(name)
        used = layer(torch.eye(layer.in_features)).T
        torch.testing.assert_close(tensors.pop(f"{name}.weight"), used, rtol=1e-6, atol=0)
    assert all(torch.equal(tensor, state[name]) for name, tensor in tensors.items())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_experts_keep_their_options(format, tmp_path):
    model = emulated(format, "qwen3_moe", block_2d=True)
    export(model, tmp_path)
    models.assert_computes_as(models.twin(tmp_path), model)


@pytest.mark.parametrize("tied", [False, True])
def test_an_emulated_head_is_stored_quantized_with_a_warning(tied, tmp_path):
    model = generated(tie_word_embeddings=tied)
    assert "lm_head" in emulate_linears(model, "nvfp4")
    with pytest.warns(UserWarning, match="such as lm_head"):
        export(model, tmp_path)
    assert_loads_as(tmp_path, model)
    models.assert_computes_as(models.twin(tmp_path), model)
    assert model.config.tie_word_embeddings == tied


def test_layers_that_do_not_emulate_stay(tmp_path):
    model = generated("qwen3_moe", tie_word_embeddings=True)
    emulate_linears(model, "nvfp4", filter=lambda name, _: "layers.0.mlp" in name or "o_pr" in name)
    export(model, tmp_path)
    assert_loads_as(tmp_path, model)
    assert "lm_head.weight" not in stored(tmp_path)


def test_converting_an_export_warns_of_the_layers_that_it_adds(tmp_path):
    model = emulated("mxfp4", filter=lambda name, _: name.endswith("_proj") and "down" not in name)
    export(model, tmp_path / "exported")
    command = ["mxcast", "convert", tmp_path / "exported", tmp_path / "new", "--format=mxfp4"]
    command += ["--activations", "--dry-run", "--json"]
    added = "layers that the source kept out of FP4 are quantized, such as model.layers.0.mlp.down"
    assert added in subprocess.check_output(command, text=True)
    assert added not in subprocess.check_output([*command, "--ignore=re:.*down_proj"], text=True)


def test_a_multimodal_model_has_the_names_that_it_is_published_with(tmp_path):
    vision = tf.CLIPVisionConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**models.TINY))
    model = tf.LlavaForConditionalGeneration(config).eval()
    emulate_linears(model, "nvfp4", filter="convert")
    export(model, tmp_path / "exported")
    assert stored(tmp_path / "exported") == stored(models.convert(model, tmp_path))


@pytest.mark.parametrize(("family", "format"), [("mixtral", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_a_loaded_model_comes_back_as_it_was(family, format, tmp_path):
    folder = models.convert(generated(family), tmp_path, "--format", format)
    model = load_model(folder)
    export(model, tmp_path / "exported")
    assert torch.equal(models.logits(load_model(tmp_path / "exported")), models.logits(model))
    assert stored(tmp_path / "exported").keys() == stored(folder).keys()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_a_packed_model_goes_on_quantizing_its_inputs(format, tmp_path):
    model = generated("qwen3_moe")
    quantize_linears(model, format)
    weights_only = models.logits(model)
    for layer in model.modules():
        if hasattr(layer, "quantize_inputs"):
            layer.quantize_inputs(format, 10.5 if format == "nvfp4" else None)
    export(model, tmp_path)
    found = models.logits(load_model(tmp_path))
    assert models.error(found, models.logits(model)) < models.error(found, weights_only) / 10


def test_a_model_that_was_packed_in_memory(tmp_path):
    model = generated("qwen3_moe").bfloat16()
    converted = models.convert(model, tmp_path)
    quantize_linears(model, "nvfp4")
    export(model, tmp_path / "exported")
    assert stored(tmp_path / "exported") == stored(converted)


def test_wrappers_leave_no_trace(tmp_path):
    model = generated()
    converted = models.convert(model, tmp_path)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1])
    emulate_linears(model, "nvfp4", filter="convert")
    export(torch.compile(model), tmp_path / "exported")
    assert stored(tmp_path / "exported") == stored(converted)


def test_the_tokenizer_comes_along(tmp_path):
    def tokenizer(*words):
        vocabulary = WordLevel({word: index for index, word in enumerate(words)}, "?")
        return tf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary))

    for part in (generated(), tokenizer("?", "heron")):
        part.save_pretrained(tmp_path / "source")
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    model.generation_config.max_new_tokens = 7
    emulate_linears(model, "mxfp8", filter="convert")
    export(model, tmp_path / "copied")
    export(model, tmp_path / "given", tokenizer=tokenizer("?", "egret", "heron"))
    for folder, token in [("copied", 1), ("given", 2)]:
        assert tf.AutoTokenizer.from_pretrained(tmp_path / folder)("heron").input_ids == [token]
    assert not any(path.is_symlink() for path in (tmp_path / "copied").iterdir())
    assert tf.GenerationConfig.from_pretrained(tmp_path / "copied").max_new_tokens == 7


def unaligned():
    model = generated(intermediate_size=80)
    emulate_linears(model, "mxfp4")
    return model


def in_two_formats():
    model = emulated()
    emulate_linears(model.model.layers[0], "mxfp8")
    return model


def emulated_one_by_one():
    model = generated()
    model.model.layers[0].mlp.up_proj.weight.data *= 1.7
    for layer in model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj:
        emulate_linears(layer, "nvfp4")
    return model


def with_some_inputs_quantized():
    model = generated()
    quantize_linears(model, "mxfp8")
    model.model.layers[0].mlp.down_proj.quantize_inputs("mxfp8", None)
    return model


def with_nan(name):
    model = emulated()
    model.get_parameter(name).data.view(-1)[5] = torch.nan
    return model


def always_tied():
    config = tf.T5Config(vocab_size=128, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    model = tf.T5ForConditionalGeneration(config)
    emulate_linears(model, "nvfp4")
    return model


def with_an_adapter():
    model = emulated()
    attention = model.model.layers[0].self_attn
    attention.v_proj = models.Lora(attention.v_proj)
    return model


REFUSALS = {
    "no quantized layer": generated,
    "row_scaled=True": lambda: emulated(row_scaled=True),
    "scale_type='ue5m3'": lambda: emulated(scale_type="ue5m3"),
    "the format mxfp8_e5m2": lambda: emulated("mxfp8_e5m2"),
    "down_proj' has 80 inputs": unaligned,
    "is mxfp8 and .* is nvfp4": in_two_formats,
    "down_proj.weight is mxfp8 with mxfp8 inputs": with_some_inputs_quantized,
    "k_proj as it is: engines fuse it": lambda: emulated(
        filter=lambda name, _: "v_proj" not in name
    ),
    "has a global scale of its own": emulated_one_by_one,
    "no engine loads gpt-oss": lambda: emulated("mxfp8", "gpt_oss", lambda n, _: "layers" in n),
    "lm_head.weight is quantized, and a T5ForConditionalGeneration always ties": always_tied,
    "o_proj.weight holds NaN": lambda: with_nan("model.layers.1.self_attn.o_proj.weight"),
    "model.norm.weight .* holds NaN": lambda: with_nan("model.norm.weight"),
    "v_proj.base.weight, unlike a LlamaForCausalLM": with_an_adapter,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_no_checkpoint_can_hold_is_refused_and_leaves_nothing(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export(REFUSALS[message](), tmp_path / "exported")
    assert not any(tmp_path.iterdir())


def test_a_plain_module_is_refused(tmp_path):
    with pytest.raises(TypeError, match="model is a Linear"):
        export(torch.nn.Linear(32, 32), tmp_path)


def test_the_destination(tmp_path):
    model, folder = emulated(), tmp_path / "private"
    folder.mkdir(mode=0o700)
    export(model, str(folder))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and list(tmp_path.iterdir()) == [folder]
    before = stored(folder)
    for taken in (folder, folder / "config.json"):
        with pytest.raises(FileExistsError, match="new or empty folder"):
            export(emulated("mxfp8"), taken)
    assert stored(folder) == before


def test_an_interrupted_export_leaves_nothing(tmp_path):
    class Interrupting:
        def save_pretrained(self, folder):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(emulated(), tmp_path / "exported", tokenizer=Interrupting())
    assert not any(tmp_path.iterdir())
