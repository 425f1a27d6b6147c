"""Emulation of whole models: which layers, shared scales, stacks of experts, NaN and FSDP."""

import copy
import datetime
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

from mxcast.torch import (
    EmulatedLinear,
    emulate_linears,
    export,
    fake_quantize,
    quantize_linears,
    restore_linears,
)
from support import models

MODES = ["weights", "activations", "training"]
EXPERTS = "model.layers.0.mlp.experts"


def moe(**options):
    return models.generated("qwen3_moe", num_experts=4, **options).float()


def gated():
    torch.manual_seed(0)
    block = nn.ModuleDict({name: nn.Linear(32, 32, False) for name in ("gate_proj", "up_proj")})
    block.up_proj.weight.data *= 1.7
    return block


def multiplies_by(layer, amax=None):
    expected = fake_quantize(layer.weight, "nvfp4", amax=amax and amax.item())
    return torch.allclose(layer(torch.eye(32)).T, expected, rtol=1e-6, atol=0)


def test_fused_layers_share_their_amax_as_it_changes():
    block = gated()
    emulate_linears(block, "nvfp4")
    for each in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        each.up_proj.weight.data *= 1.3
        assert multiplies_by(each.gate_proj, each.up_proj.weight.abs().max())
        assert not multiplies_by(each.gate_proj)
    assert len(list(block.gate_proj.parameters())) == 1
    restore_linears(block.up_proj)
    assert multiplies_by(block.gate_proj)


def test_layers_of_two_calls_share_too_but_a_given_amax_stays():
    block = gated()
    for leaf in block:
        emulate_linears(block, "nvfp4", filter=lambda name, _, leaf=leaf: name == leaf)
    assert multiplies_by(block.gate_proj, block.up_proj.weight.abs().max())
    emulate_linears(block, "nvfp4", amax=0.1)
    assert multiplies_by(block.gate_proj, torch.tensor(0.1))


def test_a_layer_whose_sibling_is_offloaded_runs_with_a_warning():
    block = gated()
    emulate_linears(block, "nvfp4")
    block.up_proj.to("meta")
    with pytest.warns(UserWarning, match="cannot share"):
        assert multiplies_by(block.gate_proj)


@pytest.mark.parametrize("mode", MODES)
def test_fused_layers_compile_whole(mode):
    block, x = gated(), torch.randn(16, 32, requires_grad=True)
    emulate_linears(block, "nvfp4", mode=mode)
    torch.compiler.reset()
    results = []
    for layer in block.gate_proj, torch.compile(block.gate_proj, fullgraph=True, backend="eager"):
        torch.manual_seed(0)
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, block.gate_proj.weight])])
    torch.testing.assert_close(*results)


def test_one_rule_picks_the_layers(tmp_path):
    model = moe()
    model.save_pretrained(tmp_path / "source")
    command = ["mxcast", "convert", tmp_path / "source", tmp_path / "new", "--dry-run", "--json"]
    converted = json.loads(subprocess.check_output(command))["quantized"]
    converted = {layer["name"].split("experts")[0] for layer in converted}
    emulated = emulate_linears(moe(), "nvfp4", filter="convert")
    assert emulated == quantize_linears(model, "nvfp4") and EXPERTS in emulated
    assert {name.split("experts")[0] for name in emulated} == converted
    assert emulate_linears(moe(), "nvfp4") == [*emulated, "lm_head"]


def test_the_rule_leaves_out_what_is_not_whole_blocks():
    model = moe(moe_intermediate_size=48)
    assert EXPERTS not in emulate_linears(model, "mxfp4", filter="convert")
    assert EXPERTS in emulate_linears(model, "nvfp4", filter="convert")


def test_a_filter_for_linear_layers_judges_experts_too():
    seen = []

    def accepts(name, layer):
        seen.extend([(layer.in_features, layer.out_features)] * (name == EXPERTS))
        return layer.weight.requires_grad and layer.bias is None

    assert EXPERTS in emulate_linears(moe(), "nvfp4", filter=accepts)
    assert seen == [(64, 192), (96, 64)]
    assert EXPERTS not in emulate_linears(moe(), "nvfp4", filter=lambda _, x: x.in_features == 64)


def test_a_filter_that_cannot_judge_experts_leaves_them():
    linears = {name: True for name, layer in moe().named_modules() if isinstance(layer, nn.Linear)}
    for accepts in (lambda _, layer: layer.weight.abs().max() < 10, lambda name, _: linears[name]):
        with pytest.warns(UserWarning, match="filter raises .*Error for stacks of experts"):
            assert emulate_linears(moe(), "nvfp4", filter=accepts) == list(linears)


def test_a_model_may_have_several_text_configs():
    model = nn.ModuleDict({"q_proj": nn.Linear(32, 32), "k_proj": nn.Linear(32, 32)})
    model.config = tf.PreTrainedConfig(text_encoder=tf.T5Config(), decoder=tf.T5Config())
    with pytest.raises(ValueError, match="Multiple"):
        model.config.get_text_config()
    assert emulate_linears(model, "nvfp4") == ["q_proj", "k_proj"]


def test_experts_that_compute_in_their_own_way_stay_with_a_warning():
    model = models.generated("llama4_text", num_local_experts=2, head_dim=16)
    with pytest.warns(UserWarning, match="2 layers are not emulated.*Llama4TextExperts"):
        assert emulate_linears(model, "nvfp4")


def as_layers(experts, name, format, mode):
    """Each expert's projection as an emulating layer of its own."""
    layers = []
    for index, weight in enumerate(getattr(experts, name).detach()):
        weight = weight.T if experts.is_transposed else weight
        layers.append(nn.Linear(*weight.shape[::-1], experts.has_bias))
        layers[-1].weight.data = weight.clone()
        if experts.has_bias:
            layers[-1].bias.data = getattr(experts, f"{name}_bias")[index].detach()
        emulate_linears(layers[-1], format, mode=mode)
    return layers


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("format", "mode"), [("nvfp4", "weights"), ("nvfp4", "activations"), ("mxfp8", "training")]
)
def test_experts_compute_as_separate_layers_would(family, format, mode):
    options = {"num_local_experts": 4, "head_dim": 16} if family == "gpt_oss" else {}
    experts = models.generated(family, **options).float().get_submodule(EXPERTS)
    ups, downs = (as_layers(experts, name, format, mode) for name in ("gate_up_proj", "down_proj"))
    x, shares = torch.randn(9, 64, requires_grad=True), torch.rand(9, 2)
    routes = torch.tensor([[0, 3], [3, 1], [1, 0]] * 3)  # Expert 2 gets no token.

    expected = torch.zeros(9, 64)
    for expert in (0, 1, 3):
        tokens, places = torch.where(routes == expert)
        y = downs[expert](experts._apply_gate(ups[expert](x[tokens])))
        expected = expected.index_add(0, tokens, y * shares[tokens, places, None])
    x_grad, weight_grad = torch.autograd.grad(expected.sum(), [x, ups[3].weight])

    emulate_linears(experts, format, mode=mode)
    found = experts(x, routes, shares)
    found.sum().backward()
    grads = experts.gate_up_proj.grad.mT if experts.is_transposed else experts.gate_up_proj.grad
    torch.testing.assert_close([found, x.grad, grads[3]], [expected, x_grad, weight_grad])
    assert not grads[2].any()


def test_emulating_experts_keep_their_state_and_are_copied_pickled_and_restored():
    model = moe()
    kind, keys = type(model.get_submodule(EXPERTS)), list(model.state_dict())
    exact = models.logits(model)
    emulate_linears(model, "mxfp8")
    emulate_linears(model, "nvfp4", filter=lambda name, _: name.endswith("experts"))
    experts = model.get_submodule(EXPERTS)
    inputs = torch.randn(2, 64), torch.tensor([[0], [3]]), torch.ones(2, 1)
    for other in copy.deepcopy(experts), pickle.loads(pickle.dumps(experts)):
        assert torch.equal(other(*inputs), experts(*inputs))
    assert list(model.state_dict()) == keys and not torch.equal(models.logits(model), exact)
    restore_linears(model)
    assert type(experts) is kind and torch.equal(models.logits(model), exact)


def test_experts_with_emulated_weights_compile_whole():
    experts = moe().get_submodule(EXPERTS).bfloat16()
    emulate_linears(experts, "nvfp4")
    inputs = torch.randn(2, 64).bfloat16(), torch.tensor([[0], [3]]), torch.ones(2, 1)
    compiled = torch.compile(experts, fullgraph=True, backend="eager")
    assert torch.equal(compiled(*inputs), experts(*inputs))


def test_the_input_may_be_named():
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    emulate_linears(layer, "nvfp4")
    assert torch.equal(layer(input=x), layer(x)) and torch.equal(layer(x=x), layer(x))
    with pytest.raises(TypeError, match="one input"):
        layer()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("mode", MODES)
def test_nan_and_infinity_come_through(mode, format, bad):
    for spoiled, reached in [("weight", "y dx"), ("x", "y dw"), ("grad", "dx dw")]:
        layer = nn.Linear(32, 32)
        emulate_linears(layer, format, mode=mode)
        x, grad = torch.randn(16, 32, requires_grad=True), torch.randn(16, 32)
        {"weight": layer.weight, "x": x, "grad": grad}[spoiled].data[3, 5] = bad
        y = layer(x)
        y.backward(grad)
        results = {"y": y, "dx": x.grad, "dw": layer.weight.grad}
        assert not any(results[name].isfinite().all() for name in reached.split()), spoiled


def shard(model, **options):
    """Shards every linear layer by itself, so that a layer runs while its siblings are in parts."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [layer for layer in model.model.layers.modules() if isinstance(layer, nn.Linear)]
    for module in [*layers, model.get_submodule(EXPERTS), model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True, **options)
    return model


def sharding_may_come_first_or_second(folder):
    exact, whole, first, second = models.logits(moe()), moe(), shard(moe()), moe()
    names = [emulate_linears(each, "nvfp4", filter="convert") for each in (whole, first, second)]
    assert names[0] == names[1] == names[2]
    for model in (first, shard(second)):
        assert torch.equal(models.logits(model), models.logits(whole))
        model(models.IDS, labels=models.IDS).loss.backward()
        assert model.get_submodule(EXPERTS).down_proj.grad.full_tensor().any()
        restore_linears(model)
        assert not any(isinstance(layer, EmulatedLinear) for layer in model.modules())
        assert torch.equal(models.logits(model), exact)


def export_gathers_what_the_layers_see(folder):
    def precise():
        model = moe()
        for parameter in model.parameters():
            parameter.data *= 1.001
        return model

    model = shard(precise(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    layers = emulate_linears(model, "nvfp4", filter="convert")
    export(model, folder / "exported")
    tensors = models.dequantized(folder / "exported")
    models.logits(model)
    for name in [name for name in layers if "attn" in name]:
        used = model.get_submodule(name)(torch.eye(64)).T
        torch.testing.assert_close(used, tensors[f"{name}.weight"].bfloat16(), rtol=2**-7, atol=0)
    with pytest.raises(FileExistsError):
        export(model, folder / "exported")


def test_fully_shard_on_two_ranks(tmp_path):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = subprocess.run(
        [sys.executable, __file__, tmp_path],
        env=environment | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ranks.returncode == 0 and ranks.stdout.count("passed") == 4, ranks.stderr


def run_rank(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    for check in (sharding_may_come_first_or_second, export_gathers_what_the_layers_see):
        check(folder)
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    moe()  # The ranks inherit what this imports.
    torch.multiprocessing.start_processes(run_rank, [Path(sys.argv[1])], 2, start_method="fork")
