"""`load_model` computes with the activations that a checkpoint declares."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import mxcast.torch
from support import commands, models


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = commands.save(models.generated("qwen3_moe"), tmp_path_factory.mktemp("moe"))
    commands.run("calibrate", folder, "-o", folder / "stats.safetensors", *commands.SMALL)
    return folder


def convert(source, folder, format="nvfp4", layout="compressed-tensors"):
    options = ["--calibration", source / "stats.safetensors"] * (format == "nvfp4")
    folder.mkdir(exist_ok=True)
    return models.convert(
        source, folder, "--activations", "--format", format, "--layout", layout, *options
    )


def rounded(x, format, global_scale):
    """The values of `x` in a format, by PyTorch alone."""
    blocks = x.unflatten(-1, (-1, 16 if format == "nvfp4" else 32))
    amax = blocks.abs().amax(-1, keepdim=True)
    if format == "nvfp4":
        scale = (amax / 6 * global_scale).clamp(max=448).to(
            torch.float8_e4m3fn
        ).float() / global_scale
    elif format == "mxfp4":
        scale = 2 ** (amax / 3.5).log2().floor()
    else:
        scale = 2 ** (amax / 448).log2().ceil()
    if format == "mxfp8":
        elements = (blocks / scale).to(torch.float8_e4m3fn).float()
    else:
        elements = models.E2M1[((blocks / scale)[..., None] - models.E2M1).abs().argmin(-1)]
    return (elements * scale).flatten(-2)


@pytest.mark.parametrize(
    ("format", "layout"),
    [
        ("nvfp4", "compressed-tensors"),
        ("nvfp4", "modelopt"),
        ("mxfp4", "compressed-tensors"),
        ("mxfp8", "modelopt"),
    ],
)
def test_layers_and_experts_round_their_inputs(format, layout, source, tmp_path):
    tensors = models.dequantized(convert(source, tmp_path / "usual", format))
    # A change of dtype must leave the amaxes as they are.
    model = mxcast.torch.load_model(convert(source, tmp_path, format, layout)).half().float()
    # Some of these values are beyond what the calibration saw, and are clipped.
    x, layer = (
        3 * torch.randn(8, 96, generator=torch.Generator().manual_seed(0)),
        model.model.layers[1],
    )
    counts = torch.eye(12, dtype=torch.int64)[7] * len(x)
    for module, input, found in [
        ("self_attn.k_proj", x[:, :64], layer.self_attn.k_proj(x[:, :64])),
        ("mlp.experts.7.down_proj", x, layer.mlp.experts.down_proj(x, counts)),
    ]:
        module = f"model.layers.1.{module}"
        input = rounded(input, format, tensors.get(f"{module}.input_global_scale"))
        torch.testing.assert_close(found, input @ tensors[f"{module}.weight"].T, atol=1e-4, rtol=0)


def test_transformers_computes_the_same_layer(tmp_path):
    source = commands.save(models.generated("llama"), tmp_path / "source")
    commands.run("calibrate", source, "-o", source / "stats.safetensors", *commands.SMALL)
    folder = convert(source, tmp_path)
    theirs, report = tf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    models.logits(theirs)  # It decodes the weights in its first forward pass.
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours = mxcast.torch.load_model(folder)
    found, expected = (m.model.layers[0].mlp.up_proj(x).float() for m in (ours, theirs))
    # It rounds in bfloat16 on the way. Inputs that stayed floats would differ by 9%.
    assert models.error(found, expected) < 0.04


def test_such_a_layer_compiles_and_passes_gradients(source, tmp_path):
    model = mxcast.torch.load_model(convert(source, tmp_path), dtype=torch.float32)
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(4, 64, requires_grad=True)
    y = torch.compile(layer, fullgraph=True, backend="eager")(x)
    assert torch.equal(y, layer(x))
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], mxcast.dequantize(layer.quantized, torch.float32).sum(0))


@pytest.mark.parametrize("scale", [None, torch.zeros(1), torch.ones(2)])
def test_a_layer_without_a_usable_scale_keeps_its_input(scale, source, tmp_path):
    folder, module = convert(source, tmp_path), "model.layers.0.self_attn.o_proj"
    tensors = load_file(folder / "model.safetensors") | {f"{module}.input_global_scale": scale}
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")
    (folder / "model.safetensors.index.json").unlink()
    with pytest.warns(UserWarning, match=f"{module} have no usable scale"):
        attention = mxcast.torch.load_model(folder).model.layers[0].self_attn
    assert (attention.q_proj.input_format, attention.o_proj.input_format) == ("nvfp4", None)
