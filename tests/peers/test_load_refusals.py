"""`load_model` refuses, with the reason, a checkpoint that it would not compute correctly."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import mxcast.torch
from support import models

QUERY, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts.7"
GROUP = "quantization_config.config_groups.group_0"
PARTS = ("weight_packed", "weight_scale", "weight_global_scale")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return models.convert(models.generated("qwen3_moe"), tmp_path_factory.mktemp("moe"))


@pytest.fixture
def folder(original, tmp_path):
    ignore = shutil.ignore_patterns("*.index.json")
    return shutil.copytree(original, tmp_path / "copy", ignore=ignore)


def configure(folder, path, value):
    config = place = json.loads((folder / "config.json").read_text())
    *parents, key = path.split(".")
    for parent in parents:
        place = place[parent]
    place[key] = value
    (folder / "config.json").write_text(json.dumps(config))


def store(folder, changes):
    """Sets tensors, removes those that are None, and copies those that are another's name."""
    old = load_file(folder / "model.safetensors")
    new = old | {name: old[t] if isinstance(t, str) else t for name, t in changes.items()}
    new = {name: tensor.clone() for name, tensor in new.items() if tensor is not None}
    save_file(new, folder / "model.safetensors")


def without(module):
    return {f"{module}.{part}": None for part in PARTS}


def like_query(module):
    return {f"{module}.{part}": f"{QUERY}.{part}" for part in PARTS}


def assert_refused(folder, reason):
    with pytest.raises(ValueError, match=f"cannot load .*{folder.name}: .*{reason}"):
        mxcast.torch.load_model(folder)


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("quantization_config", None, "no quantization_config"),
        ("quantization_config", [1], "must be a JSON object"),
        ("quantization_config.quant_method", "gptq", 'quant_method "gptq"'),
        ("quantization_config.quant_method", "modelopt", "quant_algo null"),
        ("quantization_config.quant_method", "mxfp4", "only stacks of experts"),
        ("quantization_config.quantization_status", "frozen", 'quantization_status "frozen"'),
        ("quantization_config.format", "dense", 'format "dense"'),
        ("quantization_config.config_groups", {}, "config_groups is empty"),
        ("quantization_config.transform_config", {"config_groups": 1}, "a transform_config"),
        ("quantization_config.sparsity_config", {"format": "sparse"}, "a sparsity_config"),
        ("quantization_config.novelty", 1, "a novelty, which mxcast would not apply"),
        (f"{GROUP}.output_activations", {"num_bits": 8}, "output_activations"),
        (f"{GROUP}.weights.type", "int", "type int, num_bits 4 and group_size 16"),
        (f"{GROUP}.weights.symmetric", False, "symmetric false"),
        (f"{GROUP}.weights.strategy", "block", 'strategy "block"'),
        ("model_type", "novelty", "transformers cannot read its config"),
        ("architectures", ["Novelty"], "architectures are .'Novelty'."),
        ("moe_intermediate_size", 64, r"down_proj has shape \[12, 64, 96\].*\[12, 64, 64\]"),
        ("num_hidden_layers", 1, r"no place for model\.layers\.1\."),
        ("attention_bias", True, r"lacks .*k_proj\.bias and 7 more"),
    ],
)
def test_configs(folder, path, value, reason):
    configure(folder, path, value)
    assert_refused(folder, reason)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model.norm.weight": None}, r"lacks model\.norm\.weight"),
        (without(QUERY), f"lacks {QUERY}.weight"),
        (without(f"{EXPERT}.up_proj"), f"{EXPERT}.up_proj is missing"),
        (
            without(f"{EXPERT}.up_proj") | {f"{EXPERT}.up_proj.weight": torch.ones(96, 64)},
            f"{EXPERT}.up_proj is not quantized",
        ),
        (like_query(f"{EXPERT}.up_proj"), rf"{EXPERT}.up_proj is nvfp4 \(64, 64\).*must agree"),
        ({f"{EXPERT}.up_proj.bias": torch.ones(96)}, f"no place for {EXPERT}.up_proj.bias"),
        (like_query("model.novelty"), r"no place for model\.novelty\.weight"),
        ({f"{QUERY}.weight_zero_point": torch.ones(64, 4)}, "no place for .*weight_zero_point"),
        ({f"{QUERY}.input_global_scale": torch.ones(1)}, "no place for .*input_global_scale"),
        ({f"{QUERY}.weight": torch.ones(64, 64)}, f"{QUERY} has weight F32"),
        ({f"{QUERY}.weight_scale": None}, "weight_packed has no weight_scale"),
        ({f"{QUERY}.weight_scale": torch.ones(64, 4)}, "weight_scale F32.*weight_scale F8_E4M3"),
        ({f"{QUERY}.weight_scale": torch.ones(1, 64, 4)}, "must be a matrix"),
        ({f"{QUERY}.weight_global_scale": None}, r"needs .*weight_global_scale F32 \[1\]"),
        ({f"{QUERY}.weight_global_scale": torch.zeros(1)}, "weight_global_scale 0.0"),
        ({f"{QUERY}.weight_global_scale": torch.tensor([torch.nan])}, "weight_global_scale nan"),
        ({"lm_head.weight": torch.ones(128, 64).to(torch.float8_e4m3fn)}, "dtype F8_E4M3, but no"),
    ],
)
def test_tensors(folder, changes, reason):
    store(folder, changes)
    assert_refused(folder, reason)


def test_a_quantized_embedding(tmp_path):
    folder = models.convert(models.generated("llama", vocab_size=64), tmp_path)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    store(folder, like_query("model.embed_tokens") | {"model.embed_tokens.weight": None})
    assert_refused(folder, "embed_tokens is quantized, but the model uses it in Embedding")


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 32}, "Llama4TextExperts"),
        ("mamba", {"time_step_rank": 16, "intermediate_size": 128}, r"run packed: the weight of"),
    ],
)
def test_models_that_use_weights_in_their_own_way(family, options, reason, tmp_path):
    source = models.generated(family, **options)
    assert_refused(
        models.convert(source, tmp_path, "--include", "x_proj", "--include", "dt_proj"), reason
    )


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"a": "model.safetensors"}, "lists a, which no file holds"),
        ({"a": "absent.safetensors"}, r"absent\.safetensors cannot be read"),
        ({"a": "cut.safetensors"}, r"cut\.safetensors cannot be read"),
        ({"a": "../copy/model.safetensors"}, "outside its folder"),
        ({"a": "model.safetensors", "b": "again.safetensors"}, "in another file too"),
    ],
)
def test_files(folder, files, reason):
    whole = (folder / "model.safetensors").read_bytes()
    (folder / "again.safetensors").write_bytes(whole)
    (folder / "cut.safetensors").write_bytes(whole[:-1])
    # An index that did not name the single file would be stale.
    files = files | {"model.norm.weight": "model.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_refused(folder, reason)


def test_arguments(folder):
    assert_refused(folder / "absent", r"config\.json cannot be read")
    for options, reason in [
        ({"device": "meta"}, "device is meta"),
        ({"dtype": torch.float64}, r"dtype is torch\.float64"),
        ({"device": "cuda", "dtype": torch.float32}, "on a GPU, pass dtype="),
    ]:
        with pytest.raises(ValueError, match=reason):
            mxcast.torch.load_model(folder, **options)


@pytest.mark.parametrize(
    ("path", "tensor", "what"),
    [
        (f"{GROUP}.input_activations", f"{QUERY}.input_global_scale", "activations"),
        (
            "quantization_config.kv_cache_scheme",
            "model.layers.0.self_attn.k_scale",
            "the key-value",
        ),
    ],
)
def test_what_is_declared_and_left_unquantized_is_said(original, folder, path, tensor, what):
    configure(folder, path, {"type": "float", "num_bits": 8})
    store(folder, {tensor: torch.ones(1)})
    with pytest.warns(UserWarning, match=f"it quantizes {what}"):
        model = mxcast.torch.load_model(folder)
    assert torch.equal(models.logits(model), models.logits(mxcast.torch.load_model(original)))
