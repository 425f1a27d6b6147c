"""`quantize_linears`, and the layers that it makes."""

import copy
import io
import operator

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

import mxcast
import mxcast.torch
from support import models
from support.torch_bytes import assert_same_bytes, normal


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 72), nn.GELU(), nn.Linear(72, 10, bias=False))


def packed(format="nvfp4", seed=0):
    model = network(seed)
    assert mxcast.torch.quantize_linears(model, format) == ["0", "2"]
    return model


def rounded(model, names, format):
    """A float32 copy in which the weights of the named layers hold the format's values."""
    model = copy.deepcopy(model).float()
    amaxes = {}
    for name in names if format == "nvfp4" else ():
        if name.endswith("q_proj"):
            fused = [name.removesuffix("q_proj") + f"{letter}_proj" for letter in "qkv"]
            amax = max(model.get_submodule(each).weight.abs().max().item() for each in fused)
            amaxes |= dict.fromkeys(fused, amax)
    for name in names:
        layer = model.get_submodule(name)
        for key, weight in layer.named_parameters(recurse=False):
            if not key.endswith("bias"):
                rows = weight.data.mT if getattr(layer, "is_transposed", False) else weight.data
                for matrix in rows if rows.ndim == 3 else [rows]:
                    q = mxcast.quantize(matrix, format, amax=amaxes.get(name))
                    matrix.copy_(mxcast.dequantize(q, dtype=torch.float32))
    return model


X = normal(5, 40, dtype=torch.float32)


@pytest.mark.parametrize("format", models.FORMATS)
def test_layers_compute_and_train_as_with_dequantized_weights(format):
    results = []
    for model in (packed(format), rounded(network(), ["0", "2"], format)):
        x = X.clone().requires_grad_()
        y = model[2](input=model[1](model[0](x)))
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, model[0].bias))))
    torch.testing.assert_close(*results)


GPT_OSS = {"num_local_experts": 6, "head_dim": 16}


@pytest.mark.parametrize(
    ("family", "options", "filter"),
    [("qwen3_moe", {}, None), ("gpt_oss", GPT_OSS, lambda name, _: name != "lm_head")],
)
def test_experts_are_packed_and_heads_and_routers_are_not(family, options, filter):
    model = models.generated(family, **options).float()
    original = copy.deepcopy(model)
    names = mxcast.torch.quantize_linears(model, "nvfp4", filter)
    leaves = {name.rpartition(".")[2] for name in names}
    assert leaves == {"q_proj", "k_proj", "v_proj", "o_proj", "experts"}
    assert not any(parameter.ndim == 3 for parameter in model.parameters())
    models.assert_computes_as(model, rounded(original, names, "nvfp4"))


def test_the_default_takes_the_layers_and_gives_the_bytes_that_convert_does(tmp_path):
    latent = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
    model = models.generated("deepseek_v3", **latent, first_k_dense_replace=2)
    loaded = mxcast.torch.load_model(models.convert(model, tmp_path))
    names = mxcast.torch.quantize_linears(model, "nvfp4")
    assert len(names) == 2 * 7 and not any("kv_b_proj" in name for name in names)
    torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("family", "options", "format", "left"),
    [
        ("llama", {"intermediate_size": 80}, "mxfp4", "down_proj"),
        ("gpt_oss", GPT_OSS, "mxfp4", "k_proj"),
        ("gpt_oss", GPT_OSS, "nvfp4", "experts"),
    ],
)
def test_the_default_leaves_what_convert_cannot_store(family, options, format, left, tmp_path):
    model = models.generated(family, **options)
    loaded = mxcast.torch.load_model(models.convert(model, tmp_path, "--format", format))
    with pytest.warns(UserWarning, match=f"stay as they are, such as .*{left}.*Pass a filter"):
        mxcast.torch.quantize_linears(model, format)
    assert model.state_dict().keys() == loaded.state_dict().keys()


def test_the_default_leaves_what_is_not_a_projection_of_the_main_stack():
    model = models.generated("llama")
    model.eyes = copy.deepcopy(model.model.layers)
    model.model.layers[0].self_attn.novelty = nn.Linear(64, 64)
    names = mxcast.torch.quantize_linears(model, "mxfp8")
    assert len(names) == 2 * 7 and all(name.startswith("model.layers.") for name in names)


def test_experts_of_an_unknown_kind_stay_with_a_warning():
    model = models.generated("llama4_text", num_local_experts=2, intermediate_size_mlp=32)
    with pytest.warns(UserWarning, match="2 layers stay as they are.*Llama4TextExperts"):
        names = mxcast.torch.quantize_linears(model, "mxfp8")
    assert not any(name.endswith("experts") for name in names)


def test_a_filter_takes_the_place_of_the_default():
    def build():
        layers = {name: nn.Linear(32, 32) for name in ("body", "tied", "gate", "lm_head")}
        model = nn.ModuleDict(layers | {"embedding": nn.Embedding(32, 32)})
        model.tied.weight = model.embedding.weight
        return model

    assert mxcast.torch.quantize_linears(build(), "mxfp4") == ["body"]
    model = build()
    names = mxcast.torch.quantize_linears(model, "mxfp4", lambda name, _: name != "body")
    assert names == ["tied", "gate", "lm_head"] and model.embedding.weight.isfinite().all()


def test_a_layer_keeps_its_identity_and_its_hooks():
    layer, calls = nn.Linear(40, 8), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    expected = mxcast.quantize(layer.weight, "nvfp4")
    assert mxcast.torch.quantize_linears(layer, "nvfp4") == [""]
    assert isinstance(layer, mxcast.torch.PackedLinear)
    assert_same_bytes(layer(X).detach(), mxcast.linear(X, expected, layer.bias))
    assert_same_bytes(mxcast.dequantize(layer.quantized), mxcast.dequantize(expected))
    assert calls == [1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_change_of_dtype_leaves_the_packed_weights_alone(dtype):
    model = packed()
    before = {name: buffer.clone() for name, buffer in model.state_dict().items()}
    for name, tensor in model.to(dtype).state_dict().items():
        expected = before[name].to(dtype) if name.endswith("bias") else before[name]
        assert tensor.dtype == expected.dtype and torch.equal(tensor, expected)
    assert model(X.to(dtype)).dtype == model[0].weight.dtype == dtype


def test_a_change_of_device_moves_every_buffer():
    model = packed().to("meta")
    assert all(buffer.is_meta for buffer in model.buffers())
    assert model(X.to("meta")).shape == (5, 10)


def test_state_dicts_copies_and_pickles_carry_the_weights():
    def through_a_file(value, **options):
        file = io.BytesIO()
        torch.save(value, file)
        return torch.load(io.BytesIO(file.getvalue()), **options)

    model, other = packed(), packed(seed=1)
    assert not torch.equal(other(X), model(X))
    other.load_state_dict(through_a_file(model.state_dict()))
    for each in (other, copy.deepcopy(model), through_a_file(model, weights_only=False)):
        assert torch.equal(each(X), model(X))
    with pytest.raises(RuntimeError, match=r"size mismatch for 2\.weight_scale"):
        packed("mxfp4").load_state_dict(model.state_dict())


def test_the_weight_has_a_shape_but_can_be_neither_read_nor_changed():
    weight = packed()[0].weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((72, 40), torch.float32, "cpu")
    for use in (lambda: X @ weight.T, lambda: operator.iadd(weight.data, 1), weight.clone):
        with pytest.raises(RuntimeError, match=r"the weight of PackedLinear.* is packed"):
            use()


@torch.no_grad()
def test_pytorchs_encoder_layer_leaves_its_fused_path():
    layer = nn.TransformerEncoderLayer(40, 2, 64, batch_first=True).eval()
    expected = rounded(layer, ["linear1", "linear2"], "mxfp8")(X[None])
    assert mxcast.torch.quantize_linears(layer, "mxfp8") == ["linear1", "linear2"]
    torch.testing.assert_close(layer(X[None]), expected)


def test_a_mixture_of_experts_traces_whole_and_needs_no_values():
    block = models.generated("qwen3_moe").model.layers[0].mlp
    assert mxcast.torch.quantize_linears(block, "nvfp4") == ["experts"]
    x = normal(2, 7, 64)
    torch.compiler.reset()
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))
    # A meta tensor refuses whatever would make the host wait for a GPU.
    assert block.to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda model, x: make_fx(model)(x)])
@torch.no_grad()
def test_tracers_see_the_product_when_no_gradient_is_needed(trace):
    model = packed()
    assert torch.equal(trace(model, torch.zeros_like(X))(X), model(X))


def spoil(layer, fault):
    if fault == "NaN":
        layer.weight.data[3, 5] = torch.nan
    elif fault == "71 inputs":
        layer.weight = nn.Parameter(torch.ones(10, 71))
    elif fault == "forward replaced":
        layer.forward = layer.forward
    elif fault == "computes its weight":
        prune.identity(layer, "weight")
    else:
        layer.to({"meta": "meta", "float64": torch.float64}[fault])


@pytest.mark.parametrize(
    "fault", ["NaN", "71 inputs", "forward replaced", "computes its weight", "meta", "float64"]
)
def test_a_layer_that_does_not_fit_is_named_and_nothing_changes(fault):
    model = network()
    spoil(model[2], fault)
    with pytest.raises(ValueError, match=f"layer '2' .*{fault}"):
        mxcast.torch.quantize_linears(model, "nvfp4")
    assert type(model[0]) is nn.Linear


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="format is 'int4'"):
        mxcast.torch.quantize_linears(network(), "int4")
    with pytest.raises(ValueError, match=r"no nn\.Linear that filter accepts"):
        mxcast.torch.quantize_linears(network(), "nvfp4", lambda *_: False)
