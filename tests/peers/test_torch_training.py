"""Quantization-aware training: `emulate_linears`, and the fine-tuning example."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor

from mxcast.torch import EmulatedLinear, emulate_linears, restore_linears
from support import te_nvfp4
from support.torch_bytes import normal

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32, bias=False))


def floats(*shape, seed=0):
    return normal(*shape, dtype=torch.float32, seed=seed)


def torchao_mxfp8(x):
    x = x.detach().contiguous()
    return MXTensor.to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL).dequantize()


def te(x, **options):
    q = te_nvfp4.quantize(x.detach(), **options)
    return te_nvfp4.decode(q.data, q.scale, q.global_amax_row).float()


def products(layer, x, grad):
    """The output, and the gradients of the input and of the weight."""
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, [x, layer.weight], grad.to(y.dtype))


def error(found, exact):
    return (torch.dist(found, exact) / exact.norm()).item()


def test_weights_mode_quantizes_only_the_weight():
    layer, x, grad = nn.Linear(64, 96), floats(32, 64), floats(32, 96, seed=1)
    emulate_linears(layer, "nvfp4", four_over_six="mse")
    weight = te(layer.weight, four_over_six="mse")
    expected = F.linear(x, weight, layer.bias), grad @ weight, grad.T @ x
    torch.testing.assert_close(products(layer, x, grad), expected)


def test_activations_mode_quantizes_both_operands_and_no_gradient():
    layer, x, grad = nn.Linear(64, 96), floats(32, 64), floats(32, 96, seed=1)
    emulate_linears(layer, "mxfp8", mode="activations")
    inputs, weight = torchao_mxfp8(x), torchao_mxfp8(layer.weight)
    expected = F.linear(inputs, weight, layer.bias), grad @ weight, grad.T @ inputs
    torch.testing.assert_close(products(layer, x, grad), expected)


def test_mxfp8_training_quantizes_each_product_along_its_sum():
    layer, x, grad = nn.Linear(64, 96), floats(32, 64), floats(32, 96, seed=1)
    emulate_linears(layer, "mxfp8", mode="training")
    q, w = torchao_mxfp8, layer.weight
    expected = q(x) @ q(w).T + layer.bias, q(grad) @ q(w.T).T, q(grad.T) @ q(x.T).T
    torch.testing.assert_close(products(layer, x, grad), expected)


def test_nvfp4_training_has_2d_weights_and_unbiased_gradients():
    layer = nn.Linear(64, 96, bias=False)
    x, grad = (floats(32, 64) * 16).round() + 0, floats(32, 96, seed=1)
    emulate_linears(layer, "nvfp4", mode="training")
    weight = te(layer.weight, block_2d=True)
    draws = [products(layer, x, grad) for _ in range(64)]
    torch.testing.assert_close(draws[0][0], te(x) @ weight.T, rtol=1e-5, atol=1e-4)

    # Only the gradient is rounded at random, so that alone averages out.
    rotated = te_nvfp4.quantize(x.bfloat16(), columnwise=True, hadamard=True)
    inputs = te_nvfp4.decode(rotated.data_t, rotated.scale_t, rotated.global_amax_col).float()
    means = grad @ weight, te_nvfp4.rotate(grad.T) @ inputs.T
    for index, mean in enumerate(means, 1):
        assert error(draws[0][index], mean) > 0.08
        assert error(torch.stack([draw[index] for draw in draws]).mean(0), mean) < 0.03


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("shape", [(3, 7), (), (1,)], ids=str)
def test_any_number_of_tokens(shape, format):
    layer, x, grad = nn.Linear(64, 96), floats(*shape, 64), floats(*shape, 96, seed=1)
    exact = products(layer, x, grad)
    emulate_linears(layer, format, mode="training")
    for found, expected in zip(products(layer, x, grad), exact, strict=True):
        assert 0 < error(found, expected) < 0.3


@pytest.mark.parametrize("mode", ["weights", "activations", "training"])
def test_autocast_narrows_the_weight_after_quantizing_it(mode):
    layer = nn.Linear(64, 96, bias=False)
    emulate_linears(layer, "mxfp8", mode=mode)
    with torch.autocast("cpu", torch.bfloat16):
        used = layer(torch.eye(64)).T
    assert torch.equal(used, torchao_mxfp8(layer.weight).bfloat16())


@pytest.mark.parametrize("mode", ["weights", "activations", "training"])
def test_autocast(mode):
    layer = nn.Linear(64, 96)
    emulate_linears(layer, "nvfp4", mode=mode)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(floats(16, 64))
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(layer.bias.grad, torch.full((96,), 16.0))


@pytest.mark.parametrize(("format", "mode"), [("nvfp4", "weights"), ("nvfp4", "training")])
def test_compiles_whole(format, mode):
    layer = nn.Linear(64, 96)
    emulate_linears(layer, format, mode=mode)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (40, 7):
        results = []
        for module in (layer, compiled):
            torch.manual_seed(1)
            results.append(products(module, floats(tokens, 64), floats(tokens, 96, seed=1)))
        torch.testing.assert_close(*results)


def test_parameters_and_state_dicts_stay_as_they_are():
    model, x = mlp(), floats(8, 64)
    parameters, state, y = list(model.parameters()), copy.deepcopy(model.state_dict()), model(x)
    assert emulate_linears(model, "nvfp4", filter=lambda name, _: name != "2") == ["0"]
    assert [type(layer) for layer in model[::2]] == [EmulatedLinear, nn.Linear]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.load_state_dict(state)
    assert not torch.equal(model(x), y)
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    restore_linears(model)
    assert torch.equal(model(x), y)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"format": "nvfp5"}, "nvfp5"),
        ({"format": "nvfp4", "mode": "all"}, "mode is 'all'"),
        ({"format": "nvfp4", "filter": "all"}, "filter is 'all'"),
        ({"format": "mxfp8", "four_over_six": "mse"}, "four_over_six"),
        ({"format": "nvfp4", "filter": lambda *_: False}, "filter"),
        ({"format": "nvfp4", "mode": "training"}, "layer '1' has out_features 3"),
    ],
)
def test_a_refusal_changes_nothing(keywords, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 3))
    with pytest.raises(ValueError, match=message):
        emulate_linears(model, **keywords)
    assert all(type(layer) is nn.Linear for layer in model)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_search_brings_the_weights_closer_and_trains(format):
    layer, errors = nn.Linear(64, 96, bias=False), []
    for options in ({"block_2d": False}, {"search": True}):
        emulate_linears(layer, format, mode="training", **options)
        y, x_grad, _ = products(layer, torch.eye(64), floats(64, 96))
        errors.append(error(y.T, layer.weight))
        assert error(x_grad, floats(64, 96) @ layer.weight) < 0.3
    assert errors[1] < errors[0]
    with pytest.raises(TypeError, match="importance is given"):
        emulate_linears(layer, format, search=True, importance=torch.ones(64))


def test_a_replaced_forward_is_refused():
    layer = nn.Linear(32, 32)
    layer.forward = layer.forward
    with pytest.raises(ValueError, match="forward replaced"):
        emulate_linears(layer, "mxfp8")


@pytest.mark.parametrize("mode", ["weights", "training"])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_a_student_learns_from_its_teacher(format, mode):
    student, x = mlp(), floats(128, 64)
    target = mlp()(x).detach()
    emulate_linears(student, format, mode=mode)
    optimizer, losses = torch.optim.Adam(student.parameters(), 3e-3), []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(F.mse_loss(student(x), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5


def test_the_example_lowers_a_language_models_loss_and_exports_it(tmp_path):
    command = [sys.executable, EXAMPLE, "--steps", "3", "--output", tmp_path]
    command += ["--text", EXAMPLE, "--tokens", "128"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    first, _, last, _, exported = map(float, re.findall(r"loss (\S+)", output))
    assert "210 layers emulate nvfp4 (training)" in output
    assert exported < last < 0.8 * first
    assert "KL divergence" in output and (tmp_path / "tokenizer.json").exists()
