"""The judge rejects checkpoints that were damaged in ways that loaders let through."""

import pytest
import torch
from judge.command import mxcast
from judge.verdict import LOADERS, TRANSFORMERS, VLLM, Rejected, judge
from safetensors.torch import load_file, save_file

ATTENTION, EXPERT = "model.layers.1.self_attn", "model.layers.1.mlp.experts.2"


@pytest.fixture
def damaged(source, tmp_path):
    """Converts a Qwen3, lets `damage` change its tensors, and judges that."""

    def judged(loader, damage, experts=False, format="nvfp4"):
        model, folder = source("qwen3_moe" if experts else "qwen3", experts), tmp_path / "damaged"
        mxcast("convert", model, folder, "--format", format)
        tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        damage(tensors)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return judge(loader, model, folder, format)

    return judged


def own_scale(module):
    """Halves the global scale and the block scales, so that the module alone decodes as before."""

    def damage(tensors):
        tensors[f"{module}.weight_global_scale"] /= 2
        scales = tensors[f"{module}.weight_scale"]
        scales.copy_(scales.float() / 2)

    return damage


def test_a_scale_that_is_not_shared_matters_only_where_layers_are_fused(damaged):
    assert damaged(TRANSFORMERS, own_scale(f"{ATTENTION}.k_proj"))


@pytest.mark.parametrize(
    ("module", "fused"), [(f"{ATTENTION}.k_proj", "qkv_proj"), (f"{EXPERT}.up_proj", "w13_weight")]
)
def test_a_scale_that_is_not_shared(module, fused, damaged):
    with pytest.raises(Rejected, match=rf"{fused}\S* has a row with an error of 5\d%"):
        damaged(VLLM, own_scale(module), experts=True)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("module", [f"{ATTENTION}.v_proj", EXPERT, "model.norm"])
def test_a_part_that_is_missing(module, format, damaged):
    def damage(tensors):
        for name in [name for name in tensors if name.startswith(module)]:
            del tensors[name]

    with pytest.raises(Rejected, match="was not loaded"):
        damaged(VLLM, damage, experts=True, format=format)


@pytest.mark.parametrize("loader", LOADERS)
def test_elements_that_are_missing(loader, damaged):
    with pytest.raises(Rejected, match="o_proj"):
        damaged(loader, lambda tensors: tensors.pop(f"{ATTENTION}.o_proj.weight_packed"))


@pytest.mark.parametrize("loader", LOADERS)
def test_a_kept_module_that_the_config_calls_quantized(loader, damaged):
    def damage(tensors):
        for part in ["packed", "scale", "global_scale"]:
            del tensors[f"{ATTENTION}.o_proj.weight_{part}"]
        tensors[f"{ATTENTION}.o_proj.weight"] = torch.ones(128, 128, dtype=torch.bfloat16)

    with pytest.raises(Rejected, match="o_proj"):
        damaged(loader, damage)


@pytest.mark.parametrize("loader", LOADERS)
def test_one_row_with_its_nibbles_swapped(loader, damaged):
    def damage(tensors):
        row = tensors[f"{ATTENTION}.q_proj.weight_packed"][7]
        row.copy_(row << 4 | row >> 4)

    with pytest.raises(Rejected, match=r"q\w*_proj.weight has a row with an error"):
        damaged(loader, damage)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_norm_that_changed(loader, damaged):
    with pytest.raises(Rejected, match=r"norm\.weight differs"):
        damaged(loader, lambda tensors: tensors["model.norm.weight"].mul_(1.02))
