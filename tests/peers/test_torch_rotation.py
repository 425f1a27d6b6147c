"""`fake_quantize` undoes the Hadamard rotation exactly, with no matrix product of PyTorch's."""

import pytest
import torch

import mxcast
import mxcast.torch
from support.torch_bytes import varied

COLUMNS = {"format": "nvfp4", "columnwise": True}


def rotated_back_in_float64(q):
    stored = mxcast.Quantized("nvfp4", q.shape, **q._keywords() | {"hadamard": None})
    runs = mxcast.dequantize(stored, "float32").double().view(-1, 16, q.shape[-1])
    parity = [[(i & j).bit_count() + (q.hadamard >> i & 1) for j in range(16)] for i in range(16)]
    return ((-1.0) ** torch.tensor(parity).double() / 4 @ runs).view(q.shape)


@pytest.mark.parametrize(
    "options",
    [
        {"hadamard": True},
        {"hadamard": 0},
        {"hadamard": 0xFFFF, "swizzle": True},
        {"hadamard": 0x8001, "scale_type": "ue5m3"},
        {"hadamard": True, "four_over_six": "mse", "scale_bound": 256},
        {"hadamard": True, "rng": (3, 4), "group_sizes": [128, 0, 256]},
    ],
    ids=str,
)
def test_the_values_are_rounded_once(options):
    x = varied(384, 50).view(3, 128, 50)
    found = mxcast.torch.fake_quantize(x, **COLUMNS, **options)
    assert (found.dtype, found.shape, found.is_contiguous()) == (x.dtype, x.shape, True)
    exact = rotated_back_in_float64(mxcast.quantize(x, **COLUMNS, rowwise=False, **options))
    # Half a step of bfloat16, and the float32 rounding of the values that `exact` starts from.
    step = torch.exp2(exact.abs().log2().floor() - 7)
    noise = 2**-20 * exact.view(-1, 16, 50).norm(dim=1, keepdim=True).expand(-1, 16, -1)
    assert ((found - exact).abs() <= step / 2 + noise.reshape(x.shape)).all()
    assert torch.dist(exact, x.double()) < 0.2 * x.double().norm()


def test_pytorch_makes_no_pass_over_the_values():
    x = varied(32, 48)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        mxcast.torch.fake_quantize(x, **COLUMNS, hadamard=True)
    operators = {event.name for event in profile.events()}
    assert "mxcast::fake_quantize" in operators
    assert not operators & {"aten::matmul", "aten::mm", "aten::bmm", "aten::mul", "aten::copy_"}


def test_the_dequantize_operator_rotates_back():
    x = varied(32, 48)
    q = mxcast.quantize(x, **COLUMNS, hadamard=0x1234)
    expected = mxcast.torch.fake_quantize(x, **COLUMNS, hadamard=0x1234)
    assert torch.equal(mxcast.torch.dequantize(q, columnwise=True), expected)
    assert torch.equal(mxcast.torch.dequantize(q), mxcast.torch.fake_quantize(x, "nvfp4"))


def test_rows_of_no_member_are_zero_and_empty_tensors_pass():
    x, options = varied(256, 32), {**COLUMNS, "hadamard": True}
    y = mxcast.torch.fake_quantize(x, **options, group_sizes=torch.tensor([128]))
    assert torch.equal(y[:128], mxcast.torch.fake_quantize(x[:128], **options))
    assert not y[128:].any()
    for empty in (x[:0], x[:, :0]):
        assert mxcast.torch.fake_quantize(empty, **options).shape == empty.shape
