"""`mxcast calibrate`, against what PyTorch sees the stored weights being multiplied by."""

import json
from collections import defaultdict

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

import mxcast
from support import commands, models
from support.commands import SMALL


class Products(TorchFunctionMode):
    """Records the input of each product, under the first row of its `[out, in]` weight."""

    def __init__(self):
        super().__init__()
        self.inputs = defaultdict(list)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("linear", "matmul") and args[1].ndim == 2:
            x, weight = args[0], args[1] if function.__name__ == "linear" else args[1].T
            # The second half of a stack is the up projection.
            for row in (weight[0], weight[len(weight) // 2]):
                self.inputs[tuple(row.tolist())].append(x.flatten(0, -2))
        return function(*args, **kwargs or {})


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return commands.save(models.generated("qwen3_moe"), tmp_path_factory.mktemp("moe"))


def calibrate(source, folder, *options):
    summary = commands.run("calibrate", source, "-o", folder / "stats", *SMALL, *options)
    return load_file(folder / "stats"), summary


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_neox", {}),  # a head that is renamed while loading
        ("mixtral", {"num_local_experts": 4}),  # experts that are renamed and stacked
        ("gpt_oss", {"num_local_experts": 6, "head_dim": 16}),  # transposed stacks with biases
    ],
)
def test_each_stored_weight_has_the_statistics_of_its_input(family, options, tmp_path):
    source = commands.save(models.generated(family, **options), tmp_path / "source")
    ids = commands.write_text(tmp_path / "text")
    found, _ = calibrate(source, tmp_path, "--text", tmp_path / "text")
    model = tf.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad(), Products() as products:
        model(ids)
    weights = load_file(source / "model.safetensors")
    names = [name for name, w in weights.items() if w.ndim > 1 and "bias" not in name]
    names = [
        n for n in names if not any(w in n for w in ("embed_t", "embed_in", "gate.", "router"))
    ]
    assert {name.rpartition(".")[0] for name in found} == set(names)
    for name in names:
        matrices = weights[name].mT if weights[name].ndim == 3 else [weights[name]]
        inputs = [torch.cat(products.inputs[tuple(matrix[0].tolist())]) for matrix in matrices]
        expected = {
            "mean_square": torch.stack([x.square().mean(0) for x in inputs]),
            "amax": torch.stack([x.abs().max() for x in inputs]),
        }
        for part, values in expected.items():
            torch.testing.assert_close(found[f"{name}.{part}"], values, rtol=1e-3, atol=1e-7)
    models.convert(source, tmp_path, "--calibration", tmp_path / "stats", "--activations")


def test_convert_searches_with_the_mean_squares(moe, tmp_path):
    stats, _ = calibrate(moe, tmp_path)
    output = models.dequantized(models.convert(moe, tmp_path, "--calibration", tmp_path / "stats"))
    name = "model.layers.1.mlp.experts.7.down_proj.weight"
    weight, importance = load_file(moe / "model.safetensors")[name], stats[f"{name}.mean_square"][0]
    q = mxcast.quantize(weight, "nvfp4", search=True, importance=importance)
    torch.testing.assert_close(output[name], mxcast.dequantize(q, torch.float32))


def test_the_models_own_text_has_a_fixed_seed_and_progress_is_shown(moe, tmp_path):
    calibrate(moe, tmp_path)
    first = (tmp_path / "stats").read_bytes()
    torch.manual_seed(5)
    options = ["calibrate", moe, "-o", tmp_path / "stats", *SMALL, "--device", "cpu"]
    assert "pass --force" in commands.refusal(*options)
    out, progress = commands.printed(*options, "--force")
    assert (tmp_path / "stats").read_bytes() == first
    assert "Writing text: 64 of 128 tokens" in progress and "Calibrating: 128 of 128" in progress
    assert f"--calibration {tmp_path}/stats" in out
    assert [path.name for path in tmp_path.iterdir()] == ["stats"]


def test_what_saw_nothing_is_named_and_gets_safe_values(tmp_path):
    model = models.generated("qwen3_moe", num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight.data[5] = 0
    source, text = commands.save(model, tmp_path / "source"), tmp_path / "text"
    ids = commands.write_text(text, words=[7])
    with models.routed(model.float(), choices := {}):
        models.logits(model, ids)
    ((*_, chosen),) = choices.values()
    unseen, bank = (
        sorted(set(range(12)) - set(chosen.flatten().tolist())),
        "model.layers.0.mlp.experts",
    )

    stats, summary = calibrate(source, tmp_path, "--text", text)
    assert unseen and summary["unseen_experts"] == {bank: unseen}
    assert all((values > 0).all() for values in stats.values() if values.is_floating_point())
    amaxes = [stats[f"{bank}.{expert}.down_proj.weight.amax"] for expert in range(12)]
    assert amaxes[unseen[0]] == max(amaxes) > min(amaxes)
    assert stats[f"{bank}.{unseen[0]}.down_proj.weight.mean_square"].unique().tolist() == [1]
    options = [*SMALL, "--text", text, "--device", "cpu"]
    _, warning = commands.printed("calibrate", source, "-o", tmp_path / "again", *options)
    assert "saw no token" in warning and f"{bank}: {str(unseen)[1:-1]}" in warning


def test_experts_that_are_separate_layers_get_safe_values_too(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_experts": 64}
    depths = {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_decoder_layers": 1}
    config = tf.SwitchTransformersConfig(**sizes, **depths, decoder_start_token_id=0)
    tf.SwitchTransformersForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    stats, summary = calibrate(tmp_path / "source", tmp_path)
    bank, unseen = min(summary["unseen_experts"].items())
    amaxes = [stats[f"{bank}.expert_{expert}.wo.weight.amax"] for expert in range(64)]
    assert amaxes[unseen[0]] == max(amaxes) > min(amaxes)
    options = ["--calibration", tmp_path / "stats", "--activations"]
    models.convert(tmp_path / "source", tmp_path, *options)


def test_a_single_file_wins_over_the_index_of_an_earlier_save(tmp_path):
    model, source = models.generated("llama"), tmp_path / "source"
    model.save_pretrained(source, max_shard_size="60KB")
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    save_file(model.state_dict(), source / "model.safetensors")
    calibrate(source, tmp_path)
    models.convert(source, tmp_path, "--calibration", tmp_path / "stats")


def test_a_packed_model_has_the_statistics_of_its_twin_and_keeps_its_values(moe, tmp_path):
    packed, text = models.convert(moe, tmp_path), tmp_path / "text"
    commands.write_text(text)
    expected, _ = calibrate(
        commands.save(models.twin(packed), tmp_path / "twin"), tmp_path, "--text", text
    )
    found, _ = calibrate(packed, tmp_path, "--text", text, "--force")
    assert found.keys() == expected.keys()
    for name in [name for name in found if not name.endswith("first_bytes")]:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-3, atol=1e-7)
    options = ["--calibration", tmp_path / "stats", "--activations"]
    (tmp_path / "w4a4").mkdir()
    output = load_file(models.convert(packed, tmp_path / "w4a4", *options) / "model.safetensors")
    for name, tensor in load_file(packed / "model.safetensors").items():
        assert torch.equal(output[name].view(torch.uint8), tensor.view(torch.uint8))


def test_a_source_in_fp8(tmp_path):
    source = commands.save(models.generated("llama", intermediate_size=128), tmp_path / "source")
    commands.write_text(tmp_path / "text")
    expected, _ = calibrate(source, tmp_path, "--text", tmp_path / "text")
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([n // 32 for n in tensors[name].shape], 1 / 64)
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    save_file({name: t.clone() for name, t in tensors.items()}, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (source / "config.json").write_text(json.dumps(config))
    found, _ = calibrate(source, tmp_path, "--text", tmp_path / "text", "--force")
    name = "model.layers.1.mlp.down_proj.weight.mean_square"
    assert models.error(found[name], expected[name]) < 0.2
    models.convert(source, tmp_path, "--calibration", tmp_path / "stats", "--activations")


def test_refusals_change_nothing(moe, tmp_path):
    broken, bare = models.generated("llama"), tmp_path / "bare"
    broken.save_pretrained(bare)
    broken.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    commands.save(broken, tmp_path / "broken")
    tf.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path / "bert")
    broken.config.save_pretrained(tmp_path / "empty")
    commands.write_text(tmp_path / "text")
    (tmp_path / "short").write_text("w003 w004 w005")
    before = sorted(tmp_path.rglob("*"))
    for source, options, reason in [
        (moe, ["-o", moe / "model.safetensors", "--force"], "is no calibration"),
        (moe, ["-o", tmp_path, "--force"], "is no calibration"),
        (moe, ["-o", tmp_path / "absent/stats"], "absent does not exist"),
        (moe, ["--device", "cuda:99"], "--device is cuda:99"),
        (moe, ["--text", tmp_path / "short"], "too short: it has 4 tokens"),
        (bare, ["--text", tmp_path / "text"], "has no tokenizer"),
        (tmp_path / "broken", [], "computes NaN"),
        (tmp_path / "broken", ["--text", tmp_path / "text"], "input of model.layers.0.mlp.down"),
        (tmp_path / "bert", [], "a BertModel does not predict"),
        (tmp_path / "empty", [], "cannot load"),
    ]:
        usual = ["-o", tmp_path / "stats", *SMALL, "--device", "cpu"]
        assert reason in commands.refusal("calibrate", source, *usual, *options)
    assert sorted(tmp_path.rglob("*")) == before
