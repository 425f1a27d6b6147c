"""A multi-token predictor that is stored as one layer more than the config counts."""

import json

import pytest
import torch
from judge.command import mxcast
from judge.verdict import VLLM, judge
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module", params=["deepseek_v3", "glm4_moe"])
def model(request, source, tmp_path_factory):
    """The predictor is a copy of the last layer, with the modules that lead into and out of it."""
    plain, folder = source(request.param, True), tmp_path_factory.mktemp("draft")
    tensors = load_file(plain / "model.safetensors")
    last, norm = "model.layers.1.", tensors["model.norm.weight"]
    draft = {name.removeprefix(last): x for name, x in tensors.items() if name.startswith(last)}
    draft |= {f"{name}.weight": norm for name in ["enorm", "hnorm", "shared_head.norm"]}
    draft["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    draft["shared_head.head.weight"] = tensors["lm_head.weight"]
    draft["eh_proj.weight"] = torch.outer(norm, norm.repeat(2))
    tensors |= {f"model.layers.2.{name}": x.clone() for name, x in draft.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_vllm_loads_the_predictor_unrounded(model, layout, tmp_path):
    mxcast("convert", model, tmp_path / "checkpoint", "--layout", layout)
    assert judge(VLLM, model, tmp_path / "checkpoint", "nvfp4")
    assert judge(VLLM, model, tmp_path / "checkpoint", "nvfp4", draft=True) == []
