"""`mxcast evaluate`, against PyTorch's own divergence and transformers' own loss."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from safetensors.torch import load_file, save_file

from mxcast._commands import windows
from support import commands, models
from support.commands import SMALL


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return commands.save(models.generated("llama"), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def checkpoint(source, tmp_path_factory):
    return models.convert(source, tmp_path_factory.mktemp("checkpoint"))


def evaluate(checkpoint, source, *options):
    return commands.run("evaluate", checkpoint, "--against", source, *SMALL, *options)


def test_the_figures(source, checkpoint, tmp_path):
    ids = commands.write_text(tmp_path / "text", windows=12)[:10]
    with torch.no_grad():
        theirs = models.generated("llama").float()(ids, labels=ids)
        ours = models.twin(checkpoint)(ids, labels=ids)
    p, q = (each.logits[:, :-1].log_softmax(-1) for each in (theirs, ours))
    by_window = F.kl_div(q, p, log_target=True, reduction="none").sum(-1).mean(-1)
    expected = {
        "kl_divergence": by_window.mean().item(),
        "kl_standard_error": by_window.std().item() / 10**0.5,
        "perplexity": ours.loss.exp().item(),
        "source_perplexity": theirs.loss.exp().item(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
        "tokens": 160,
    }
    options = ["--text", tmp_path / "text", "--tokens", 160]
    found = evaluate(checkpoint, source, *options)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=5e-3)
    out, _ = commands.printed(
        "evaluate", checkpoint, "--against", source, *SMALL, *options, "--device", "cpu"
    )
    assert f"KL divergence    {found['kl_divergence']:.4f} (standard error" in out
    assert f"{found['perplexity']:.2f} (source {found['source_perplexity']:.2f};" in out


def test_a_model_loses_nothing_against_itself(source):
    found = evaluate(source, source, "--tokens", 133)
    assert (found["kl_divergence"], found["top1_agreement"], found["tokens"]) == (0, 1, 133)


def test_the_default_text_is_not_the_calibrations(source, checkpoint, tmp_path, monkeypatch):
    texts, choose = [], windows.choose
    monkeypatch.setattr(windows, "choose", lambda *args: texts.append(choose(*args)) or texts[-1])
    commands.run("calibrate", source, "-o", tmp_path / "stats", *SMALL)
    evaluate(checkpoint, source)
    calibration, evaluation = map(torch.stack, texts)
    assert (calibration == evaluation)[:, 1:].float().mean() < 0.1


def test_the_model_writes_from_its_own_distribution(source):
    model = models.generated("llama", initializer_range=0.3).float()
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=3.0)
    tokenizer = windows.load_tokenizer(source)
    tokenizer.chat_template = "w001 w009 w008 {{ messages[0].content }} w007"
    ids = torch.stack(windows.sample(model, tokenizer, 32 * 32, 32, seed=3))
    assert ids[::4, :3].tolist() == [[1, 9, 8]] * 8 and len(ids[:, 1].unique()) > 16
    # Drawn tokens are on average as surprising as the distribution's entropy says.
    p = models.logits(model, ids)[:, 2:-1].log_softmax(-1)
    surprise, entropy = -p.gather(2, ids[:, 3:, None]).mean(), -(p.exp() * p).sum(-1).mean()
    assert abs(surprise - entropy) < 0.15 and entropy < 3.5


def t5():
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1}
    return tf.T5ForConditionalGeneration(tf.T5Config(**sizes, decoder_start_token_id=0))


def llava():
    vision = tf.CLIPVisionConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**models.TINY))
    return tf.LlavaForConditionalGeneration(config)


def mamba():
    return models.generated("mamba", num_hidden_layers=1)


@pytest.mark.parametrize("make", [t5, llava, mamba])
def test_other_kinds_of_model_need_no_tokenizer(make, tmp_path):
    torch.manual_seed(0)
    make().save_pretrained(source := tmp_path / "source")
    commands.run("calibrate", source, "-o", tmp_path / "stats", *SMALL)
    checkpoint = models.convert(
        source, tmp_path, "--calibration", tmp_path / "stats", "--activations"
    )
    found = evaluate(checkpoint, source)
    assert 0 < found["kl_standard_error"] < found["kl_divergence"] < 0.5


def test_refusals(source, checkpoint, tmp_path):
    models.generated("llama", vocab_size=96).save_pretrained(tmp_path / "other")
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.nan)
    save_file(tensors, shutil.copytree(checkpoint, tmp_path / "nan") / "model.safetensors")
    tensors = load_file(source / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, shutil.copytree(source, tmp_path / "partial") / "model.safetensors")
    (shutil.copytree(checkpoint, tmp_path / "cut") / "model.safetensors").write_bytes(b"abc")
    for folder, against, reason in [
        (checkpoint, tmp_path / "other", "with a vocabulary of 96: --against must be"),
        (tmp_path / "nan", source, "nan computes NaN"),
        (checkpoint, tmp_path / "partial", "lacks model.norm.weight"),
        (tmp_path / "cut", source, "model.safetensors cannot be read"),
    ]:
        options = ["--against", against, *SMALL, "--device", "cpu"]
        assert reason in commands.refusal("evaluate", folder, *options)
