"""`convert` and `check` against every `packed_modules_mapping` in vLLM's models."""

import ast
import json
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from judge.command import mxcast
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.compressed_tensors.utils import should_ignore_layer
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config

PARENT = "model.layers.0.self_attn"

# Members that are no linear layers of a checkpoint: convolutions, padding, and two LoRA adapters.
NOT_FUSED = {"q_conv1d", "k_conv1d", "v_conv1d", "_input_mix_padding", "mlp_w13", "mlp_w2"}
STORED_AS = {"output_gate_proj": "gate_proj"}

# Other families have these layers side by side too, and do not fuse them.
ONLY_IN = {
    ("fc1", "fc3"): "dots_ocr",
    ("key_proj", "value_proj"): "qwen4_exp",
    ("q_proj", "k_proj", "g_proj"): "ricursive",
    ("q_proj", "k_proj", "v_proj", "b_proj"): "bailing_hybrid",
    ("q_proj", "k_proj", "v_proj", "g_proj"): "olmo_hybrid",
    ("q_proj", "k_proj", "v_proj", "gate_proj"): "beam",
}


def fused_groups():
    """The members of each group, and the names that vLLM gives to the fused layer.

    They are read from the source, since some mappings are made in constructors, or need a GPU.
    """
    root, groups = Path(find_spec("vllm").origin).parent, defaultdict(set)
    for file in [*root.glob("models/**/*.py"), *root.glob("model_executor/**/*.py")]:
        if "packed_modules_mapping" not in (text := file.read_text()).lower():
            continue
        for fused, members in _entries(ast.parse(text)):
            # Members have one parent, which a few mappings spell out.
            names = [ast.literal_eval(member).rpartition(".")[2] for member in members.elts]
            names = tuple(STORED_AS.get(name, name) for name in names if name not in NOT_FUSED)
            if len(names) > 1:
                groups[names].add(ast.literal_eval(fused).rpartition(".")[2])
    return dict(sorted(groups.items()))


def _entries(tree):
    """The keys and lists of `mapping = {key: [...]}` and of `mapping[key] = [...]`."""
    assignments = [
        (node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value
    ]
    own = [pair for pair in assignments if "packed_modules_mapping" in ast.unparse(pair[0]).lower()]
    # A mapping may be put together from other variables.
    used = {node.id for _, value in own for node in ast.walk(value) if isinstance(node, ast.Name)}
    for target, value in own + [pair for pair in assignments if ast.unparse(pair[0]) in used]:
        entries = [(target.slice, value)] if isinstance(target, ast.Subscript) else []
        for node in ast.walk(value):
            entries += (
                zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else []
            )
        yield from (entry for entry in entries if isinstance(entry[1], ast.List))


GROUPS = fused_groups()


@pytest.fixture(params=GROUPS, ids="+".join)
def group(request, tmp_path):
    """The members of a group, in a source where no two have the same largest value."""
    members = [f"{PARENT}.{member}" for member in request.param]
    modules = [*members, f"{PARENT}.o_proj"]
    tensors = {f"{name}.weight": torch.full((32, 64), 2.0**i) for i, name in enumerate(modules)}
    (tmp_path / "source").mkdir()
    save_file(tensors, tmp_path / "source/model.safetensors")
    (tmp_path / "source/config.json").write_text(
        json.dumps({"model_type": ONLY_IN.get(request.param, "new")})
    )
    return members


def global_scales(folder, members, *options):
    """Converts the source. The scale of a member that stays is None."""
    mxcast("convert", folder / "source", folder / "checkpoint", "--force", *options)
    tensors = load_file(folder / "checkpoint/model.safetensors")
    scales = [tensors.get(f"{member}.weight_global_scale") for member in members]
    return [None if scale is None else scale.item() for scale in scales]


def test_the_mappings_are_found():
    assert len(GROUPS) >= 25
    assert ("q_proj", "k_proj", "v_proj") in GROUPS  # An attribute of a class.
    assert ("q_a_proj", "kv_a_proj_with_mqa") in GROUPS  # An entry that a constructor adds.
    assert ("key_proj", "value_proj") in GROUPS  # An operand of `|`.


def test_a_group_shares_one_scale_or_stays_whole(group, tmp_path):
    assert len(set(global_scales(tmp_path, group))) == 1


def test_an_included_group_shares_one_scale(group, tmp_path):
    (scale,) = set(global_scales(tmp_path, group, "--include", PARENT))
    assert scale == 448 * 6 / 2 ** (len(group) - 1)


def test_ignoring_a_member_keeps_the_group(group, tmp_path):
    for member in group:
        options = ["--include", PARENT, "--ignore", member]
        assert set(global_scales(tmp_path, group, *options)) == {None}, member


def test_vllm_sees_that_a_kept_group_stays(group, tmp_path):
    members = [member.removeprefix(f"{PARENT}.") for member in group]
    configs = []
    for layout in ["compressed-tensors", "modelopt"]:
        mxcast(
            "convert",
            tmp_path / "source",
            tmp_path / layout,
            "--layout",
            layout,
            "--ignore",
            group[0],
        )
        configs.append(
            json.loads((tmp_path / layout / "config.json").read_text())["quantization_config"]
        )
    usual, modelopt = configs[0], ModelOptNvFp4Config.from_config(configs[1])
    for fused in GROUPS[tuple(members)]:
        modelopt.packed_modules_mapping = mapping = {fused: members}
        assert should_ignore_layer(f"{PARENT}.{fused}", usual["ignore"], mapping), fused
        assert modelopt.is_layer_excluded(f"{PARENT}.{fused}"), fused


def test_check_finds_a_member_with_its_own_scale(group, tmp_path):
    global_scales(tmp_path, group, "--include", PARENT)
    file = tmp_path / "checkpoint/model.safetensors"
    sound = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for scale in [f"{member}.weight_global_scale" for member in group]:
        save_file(sound | {scale: sound[scale] * 2}, file)
        faults = mxcast("check", file.parent, status=1)["faults"]
        assert "siblings" in {fault["kind"] for fault in faults}, scale
