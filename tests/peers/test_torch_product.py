"""`mxcast.torch.linear`: its gradients, its tracing, and the hand-over to Blackwell's GEMM."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import mxcast
import mxcast.torch
from support.gradients import COUNTS, WEIGHTS, check_with_gradients, operands
from support.torch_bytes import assert_same_bytes, normal

every_weight = pytest.mark.parametrize("weight", WEIGHTS, ids=str)
dense_and_experts = pytest.mark.parametrize("weight", [WEIGHTS[0], WEIGHTS[4]], ids=str)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(mxcast.torch._product, "CHUNK_ELEMENTS", 128 * 72)


@every_weight
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_result_and_its_gradients(weight, dtype):
    arguments = operands(*weight, dtype, "cpu")
    assert_same_bytes(mxcast.torch.linear(*arguments).detach(), mxcast.linear(*arguments))
    check_with_gradients(mxcast.torch.linear, *arguments)


def test_gradients_with_a_checkpoints_unpadded_scales():
    x, w, bias, _ = operands(*WEIGHTS[0], torch.float32, "cpu")
    scale = w.scale.view(torch.uint8)[:300, :5].contiguous()
    unpadded = mxcast.Quantized("nvfp4", w.shape, data=w.data, scale=scale, amax=w.amax)
    check_with_gradients(mxcast.torch.linear, x, unpadded, bias, None)


def test_the_backward_pass_dequantizes_a_chunk_at_a_time_and_only_the_experts_in_use(monkeypatch):
    y = mxcast.torch.linear(*operands(*WEIGHTS[4], torch.float32, "cpu"))
    shapes, dequantize = [], mxcast.dequantize
    monkeypatch.setattr(
        mxcast, "dequantize", lambda q, dtype: shapes.append(q.shape) or dequantize(q, dtype)
    )
    y.sum().backward()
    assert shapes == [(128, 72), (12, 72)] * 3


def test_rows_of_no_expert_get_no_gradient():
    x, w, bias, _ = operands(*WEIGHTS[4], torch.float32, "cpu")
    mxcast.torch.linear(x, w, bias, [1, 0, 4, 0]).sum().backward()
    assert x.grad[0].all() and not x.grad[1].any()
    assert bias.grad.T.tolist() == [[1, 0, 4, 0]] * 140


@dense_and_experts
def test_opcheck(weight):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.extend([(operator, args)] * (operator.namespace == "mxcast"))
            return operator(*args, **kwargs)

    arguments = operands(*weight, torch.float32, "cpu")
    with Recorder():
        mxcast.torch.linear(*arguments).sum().backward()
    assert [operator.name() for operator, _ in calls] == [
        "mxcast::linear",
        "mxcast::linear_backward",
    ]
    for call in calls:
        torch.library.opcheck(*call)


@dense_and_experts
def test_it_traces_once_for_any_number_of_tokens(weight):
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("aot_eager")
    linear = torch.compile(mxcast.torch.linear, fullgraph=True, dynamic=True, backend=compiler)
    x, w, bias, counts = operands(*weight, torch.float32, "cpu")
    for times in (1, 3):
        longer = x.detach().repeat(1, times, 1).requires_grad_()
        check_with_gradients(linear, longer, w, bias, None if counts is None else counts * times)
    assert compiler.frame_count == 1


def test_the_bias_alone_may_need_a_gradient():
    x, w, bias, _ = operands(*WEIGHTS[0], torch.float32, "cpu")
    mxcast.torch.linear(x.detach(), w, bias).sum().backward()
    assert (bias.grad == sum(COUNTS)).all()


def test_it_follows_autocast():
    x, w, bias, _ = operands(*WEIGHTS[0], torch.float32, "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        y = mxcast.torch.linear(x, w, bias)
    assert_same_bytes(y.detach(), mxcast.linear(x.bfloat16(), w, bias.bfloat16()))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


def test_wrong_arguments_are_named():
    x, weight = normal(sum(COUNTS), 64), normal(256, 64)
    w = mxcast.quantize(weight, "nvfp4")
    columnwise = mxcast.quantize(weight, "nvfp4", rowwise=False, columnwise=True)
    uneven = mxcast.quantize(weight, "nvfp4", group_sizes=[256, 0])
    for arguments, error, message in [
        ((x, weight), TypeError, "w is a Tensor"),
        ((w, w), TypeError, "x is a Quantized"),
        ((x, columnwise), ValueError, "w is only columnwise"),
        ((x, uneven, None, [4, 6]), ValueError, "w is a group whose sizes vary"),
        ((x[:, :32], w), ValueError, "must be 64, the K of"),
    ]:
        with pytest.raises(error, match=message):
            mxcast.torch.linear(*arguments)


# PyTorch's check of meta tensors takes MXFP4's bytes for elements, so it asks for half the scales.
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_scaled_mm_takes_two_swizzled_results_on_meta_tensors(format):
    a, w = (
        mxcast.torch.quantize(normal(rows, 288).to("meta"), format, swizzle=True)
        for rows in (70, 208)
    )
    recipe, swizzle = [F.ScalingType.BlockWise1x32], [F.SwizzleType.SWIZZLE_32_4_4]
    scales = [[q.scale] for q in (a, w)]
    if format == "nvfp4":
        recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
        scales = [[q.scale, q.amax / 2688] for q in (a, w)]

    def product(a_scales, w_scales):
        return F.scaled_mm(a.data, w.data.t(), a_scales, recipe, w_scales, recipe, swizzle, swizzle)

    assert product(*scales).shape == (70, 208)
    with pytest.raises((RuntimeError, ValueError), match="scale"):
        product(*reversed(scales))
