"""torchao's tensors, built on our buffers without a copy, hold our values."""

import pytest
import torch

import mxcast
from mxcast.torch import to_torchao
from support.torch_bytes import assert_same_bytes, normal, varied


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("shape", [(256, 512), (130, 96), (1, 32), (2, 128, 160)], ids=str)
def test_torchao_reads_our_buffers(shape, swizzle, format):
    x = varied(torch.Size(shape[:-1]).numel(), shape[-1]).view(shape)
    q = mxcast.quantize(x, format, swizzle=swizzle)
    theirs = to_torchao(q)
    assert (theirs.shape, theirs.dtype) == (x.shape, x.dtype)
    assert theirs.qdata.data_ptr() == q.data.data_ptr()
    assert theirs.scale.data_ptr() == q.scale.data_ptr()
    # torchao multiplies NVFP4's factors in another order.
    rtol = 2.0**-21 if format == "nvfp4" else 0
    ours = mxcast.dequantize(q, "float32")
    torch.testing.assert_close(theirs.dequantize(torch.float32), ours, rtol=rtol, atol=0)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("options", [{}, {"swizzle": True}, {"pad_scales": False}], ids=str)
def test_torchao_reads_a_columnwise_copy_as_the_transpose(options, format):
    q = mxcast.quantize(varied(96, 130), format, columnwise=True, transpose=True, **options)
    theirs = to_torchao(q, columnwise=True)
    assert theirs.qdata.data_ptr() == q.columnwise_data.data_ptr()
    ours, rtol = mxcast.dequantize(q, "float32", columnwise=True), 2.0**-21 * (format == "nvfp4")
    torch.testing.assert_close(theirs.dequantize(torch.float32), ours.T, rtol=rtol, atol=0)


def test_a_transposed_copy_is_torchaos_cast_of_the_transpose():
    x = varied(96, 130)
    ours = to_torchao(
        mxcast.quantize(x, "mxfp8", columnwise=True, transpose=True, scale_rounding="floor"),
        columnwise=True,
    )
    theirs = type(ours).to_mx(x.T.contiguous(), torch.float8_e4m3fn)
    assert_same_bytes(ours.qdata, theirs.qdata)
    assert_same_bytes(ours.scale, theirs.scale)
    with pytest.raises(ValueError, match="without transpose=True"):
        to_torchao(mxcast.quantize(x, "mxfp8", columnwise=True), columnwise=True)


def test_the_scale_bound_reaches_torchao():
    q = mxcast.quantize(normal(32, 64), "nvfp4", four_over_six="mse", scale_bound=256)
    ours = mxcast.dequantize(q, "float32")
    torch.testing.assert_close(to_torchao(q).dequantize(torch.float32), ours)


@pytest.mark.parametrize("swizzle", [False, True])
def test_torchaos_linear_takes_our_weight(swizzle):
    x, q = normal(8, 96), mxcast.quantize(normal(130, 96, seed=1), "nvfp4", swizzle=swizzle)
    expected = torch.nn.functional.linear(x, mxcast.dequantize(q))
    torch.testing.assert_close(torch.nn.functional.linear(x, to_torchao(q)), expected)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((32, 32), {"rowwise": False, "columnwise": True}, "columnwise"),
        ((256, 32), {"group_sizes": [128, 128]}, "groups"),
        ((32, 32), {"row_scaled": True}, "row_scaled"),
        ((32, 32), {"scale_type": "ue5m3"}, "ue5m3"),
        ((32,), {}, "two dimensions"),
        ((32, 40), {}, "whole blocks of 16"),
        ((2, 32, 32), {"swizzle": True}, "swizzled batches"),
    ],
)
def test_what_torchao_cannot_hold_is_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        to_torchao(mxcast.quantize(normal(*shape), "nvfp4", **options))
