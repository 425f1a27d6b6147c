"""Checkpoints with quantized activations: every such claim of the table, tried on vLLM."""

import functools
import json

import pytest
from judge import with_vllm
from judge.command import mxcast
from judge.table import TABLE
from judge.verdict import judge
from safetensors.torch import load_file

from mxcast.__main__ import main

CLAIMS = sorted(
    (model_type, entry["experts"], entry["layout"], format, entry["loader"])
    for entry in TABLE
    if entry.get("activations")
    for model_type in entry["model_types"]
    for format in entry["formats"]
)


@functools.cache
def calibration(model):
    file = model.with_name(f"{model.name}.calibration")
    assert main(["calibrate", str(model), "-o", str(file), "--tokens=128", "--window=8"]) == 0
    return file


@pytest.mark.parametrize(("model_type", "experts", "layout", "format", "loader"), CLAIMS)
def test_vllm_gets_the_weights_and_the_input_scales(
    model_type, experts, layout, format, loader, source, tmp_path, monkeypatch
):
    model, checkpoint = source(model_type, experts), tmp_path / "checkpoint"
    options = ["--calibration", calibration(model)] if format == "nvfp4" else []
    options += ["--activations", "--format", format, "--layout", layout]
    summary = mxcast("convert", model, checkpoint, *options)
    assert [own["status"] for own in summary["loaders"] if own["loader"] == loader] == ["loads"]
    assert mxcast("check", checkpoint, "--against", model)["activations"]

    loaded, decode = {}, with_vllm.decode
    monkeypatch.setattr(with_vllm, "decode", lambda found: loaded.update(found) or decode(found))
    assert judge(loader, model, checkpoint, format), "nothing was quantized"
    if format != "nvfp4":
        return
    ours, theirs = (
        [x.unique().tolist() for name, x in each.items() if name.endswith(with_vllm.INPUT_SCALES)]
        for each in (load_file(checkpoint / "model.safetensors"), loaded)
    )
    # vLLM keeps one scale for each fused layer, so its parts must agree. One that it lacks is NaN.
    assert all(len(scales) == 1 for scales in theirs)
    assert ours and {scale for (scale,) in theirs} == {scale for (scale,) in ours}


@pytest.mark.parametrize("model_type", ["gemma4", "phimoe", "qwen3_omni_moe"])
def test_a_calibration_reaches_every_layer_that_transformers_renames(model_type, source, tmp_path):
    model = source(model_type, True)
    options = ["--calibration", calibration(model), "--activations", "--dry-run"]
    summary = mxcast("convert", model, tmp_path / "checkpoint", *options)
    assert any(".experts." in layer["name"] for layer in summary["quantized"])


def test_a_model_with_stages_besides_text_is_evaluated(source, tmp_path, capsys):
    model, checkpoint = source("qwen3_omni_moe", True), tmp_path / "checkpoint"
    mxcast("convert", model, checkpoint)
    options = ["--against", str(model), "--tokens=128", "--window=8", "--json"]
    capsys.readouterr()
    assert main(["evaluate", str(checkpoint), *options]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["kl_divergence"] < 0.5
