"""Checkpoints that the defaults do not make: with `--ignore`, and from quantized sources."""

import re

import pytest
from judge.command import mxcast
from judge.verdict import TRANSFORMERS, VLLM, KnownFault, Rejected, judge

# The model, the pattern, and a regular expression for the parameters that must then be exact.
IGNORED = [
    ("llama", False, "k_proj", "[qkv]_proj"),
    ("llama", False, "layers.1", "layers.1."),
    ("gemma3", False, "layers.0.mlp", "layers.0.mlp"),
    ("nemotron_h", False, "in_proj", "in_proj"),
    ("olmo_hybrid", False, "g_proj", "in_proj_qkvz|linear_attn.[qkvg]_proj"),
    ("opt", False, "layers.0", "layers.0."),
    ("qwen3_5", False, "in_proj_z", "in_proj_(qkv|z)"),
    ("qwen3_vl", False, "layers.1", "layers.1."),
    ("llama4", True, "layers.0.feed_forward", "layers.0.feed_forward"),
]
IGNORED_EXPERTS = [
    ("deepseek_v3", True, "experts", r"\.experts"),
    ("mixtral", True, "layers.1.block_sparse_moe", "1.(mlp|block_sparse_moe)"),
    ("qwen3_moe", True, "layers.0.mlp.experts.2", "layers.0.mlp.experts"),
]


def cases(rows):
    names = ("model_type", "experts", "pattern", "kept")
    return pytest.mark.parametrize(names, rows, ids=[f"{row[0]}-{row[2]}" for row in rows])


def assert_exact(kept, rounded):
    assert rounded
    assert not [name for name in rounded if re.search(kept, name)]


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
@cases(IGNORED + IGNORED_EXPERTS)
def test_vllm_keeps_what_is_ignored(model_type, experts, pattern, kept, layout, source, tmp_path):
    model, checkpoint = source(model_type, experts), tmp_path / "checkpoint"
    mxcast("convert", model, checkpoint, "--layout", layout, "--ignore", pattern)
    assert_exact(kept, judge(VLLM, model, checkpoint, "nvfp4"))


@cases(IGNORED)
def test_transformers_keeps_what_is_ignored(model_type, experts, pattern, kept, source, tmp_path):
    model, checkpoint = source(model_type, experts), tmp_path / "checkpoint"
    mxcast("convert", model, checkpoint, "--format", "mxfp8", "--ignore", pattern)
    assert_exact(kept, judge(TRANSFORMERS, model, checkpoint, "mxfp8"))


@pytest.mark.xfail(raises=KnownFault, reason="transformers cannot join experts that are not FP4")
@cases(IGNORED_EXPERTS)
def test_transformers_keeps_ignored_experts(model_type, experts, pattern, kept, source, tmp_path):
    model, checkpoint = source(model_type, experts), tmp_path / "checkpoint"
    summary = mxcast("convert", model, checkpoint, "--format", "mxfp4", "--ignore", pattern)
    advice = {own["loader"].split()[0]: own["status"] for own in summary["loaders"]}
    assert advice["transformers"] != "loads"
    try:
        assert_exact(kept, judge(TRANSFORMERS, model, checkpoint, "mxfp4"))
    except Rejected as rejection:
        if "automatic conversion" not in str(rejection):
            raise
        raise KnownFault(rejection) from None


@pytest.mark.parametrize(
    ("model_type", "first", "second"),
    [
        ("qwen3_moe", "--format mxfp4", "--format nvfp4"),
        ("qwen3_moe", "--format nvfp4", "--layout modelopt"),
        ("qwen3_moe", "--layout modelopt", "--format bf16"),
        ("gpt_oss", "--format mxfp4", "--format bf16"),
    ],
)
def test_vllm_loads_a_checkpoint_of_a_checkpoint(model_type, first, second, source, tmp_path):
    model = source(model_type, True)
    mxcast("convert", model, tmp_path / "first", *first.split())
    mxcast("convert", tmp_path / "first", tmp_path / "second", *second.split())
    assert judge(VLLM, model, tmp_path / "second", "mxfp4")
