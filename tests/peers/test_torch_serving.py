"""Norms and row factors against autograd, and the casts of a serving step under torch.compile."""

import functools

import pytest
import torch
from torch.nn import functional

import mxcast
import mxcast.torch
from support import serving
from support.arrays import assert_same, to_torch
from support.torch_bytes import normal

compiled = functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_near(ours, exact):
    assert ((ours - exact).abs() <= 1e-5 * exact.abs().amax(-1, keepdim=True)).all()


@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_the_statistics_give_autograds_gradient(norm):
    x, grad = (normal(9, 70, dtype=torch.float32, seed=seed) for seed in (0, 1))
    weight, exact = normal(70, dtype=torch.float32, seed=2), x.double().requires_grad_()
    function = functional.rms_norm if norm == "rms" else functional.layer_norm
    function(exact, (70,), weight.double(), eps=1e-6).backward(grad.double())

    r = mxcast.quantize_norm(x, weight, "mxfp8", norm=norm)
    rstd, grad = r.rstd[:, None], grad * weight
    y = (x if r.mean is None else x - r.mean[:, None]) * rstd
    shift = 0 if r.mean is None else grad.mean(1, keepdim=True)
    assert_near(rstd * (grad - shift - y * (grad * y).mean(1, keepdim=True)), exact.grad)


@pytest.mark.parametrize("interleave", [None, 32])
def test_scaled_activations_agree_with_autograd(interleave):
    x, grad = (normal(2, 5, cols, dtype=torch.float32, seed=cols) for cols in (128, 64))
    p = normal(2, 5, dtype=torch.float32)
    exact_x, exact_p = x.double().requires_grad_(), p.double().requires_grad_()
    a, b = (
        each.flatten(-2) for each in exact_x.unflatten(-1, (-1, 2, interleave or 64)).unbind(-2)
    )
    exact = functional.silu(a) * b * exact_p[..., None]
    exact.backward(grad.double())

    options = {"activation": "swiglu", "row_factors": p, "gate_interleave": interleave}
    y = mxcast.activate(x, **options)
    dx, dbias, dp = mxcast.activate_backward(grad, x, row_factors_grad=True, **options)
    for pair in [
        (y, exact),
        (dx, exact_x.grad),
        (dp, exact_p.grad),
        (dbias, exact_x.grad.sum((0, 1))),
    ]:
        assert_near(*pair)
    assert mxcast.amax(x, **options) == y.abs().max()
    assert_same(mxcast.quantize(x, "nvfp4", **options), mxcast.quantize(y, "nvfp4"))
    out = mxcast.quantize(x, "nvfp4")
    q, _, dp = mxcast.quantize_backward(grad, x, "nvfp4", row_factors_grad=True, out=out, **options)
    assert_same(q, mxcast.quantize(dx, "nvfp4"))
    assert_near(dp, exact_p.grad)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"row_factors": None}, TypeError, "row_factors is None"),
        ({"row_factors": torch.ones(3)}, ValueError, "row_factors has shape"),
        ({"row_factors": torch.ones(4).double()}, TypeError, "row_factors has dtype"),
        ({"gate_interleave": 48}, ValueError, "gate_interleave is 48"),
    ],
)
def test_wrong_factors_are_refused(keywords, error, message):
    keywords = {"activation": "swiglu", "row_factors": torch.ones(4)} | keywords
    with pytest.raises(error, match=message):
        mxcast.quantize_backward(
            normal(4, 64), normal(4, 128), "mxfp8", row_factors_grad=True, **keywords
        )


def test_fake_quantize_refuses_factors():
    with pytest.raises(TypeError, match="row_factors"):
        mxcast.torch.fake_quantize(normal(4, 64), "mxfp8", row_factors=torch.ones(4))


@pytest.mark.parametrize("api", [mxcast, mxcast.torch], ids=["eager", "operator"])
def test_autograd_is_told_of_a_sum_in_place(api):
    residual, leaf = to_torch(serving.RESIDUAL), normal(140, 128).requires_grad_()
    product = (leaf * residual).sum()
    r = serving.layer_norm(to_torch, api)(to_torch(serving.X), residual, residual_out=residual)
    serving.check_norm(r)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_the_casts_trace_whole():
    serving.check_casts(to_torch, compiled, mxcast.torch)
    serving.check_factors_grad(to_torch, compiled, mxcast.torch)


@pytest.mark.parametrize("target", ["new", "residual", "elsewhere"])
def test_one_graph_of_a_norm_serves_any_rows(target):
    norm = serving.layer_norm(to_torch, mxcast.torch)

    @compiled
    def step(x, residual, elsewhere):
        out = {"new": None, "residual": residual, "elsewhere": elsewhere}[target]
        return norm(x, residual, residual_out=out)

    for rows, stance in [(140, "default"), (7, "fail_on_recompile")]:
        x, before = serving.X[:rows], serving.RESIDUAL[:rows]
        residual, elsewhere = to_torch(before), torch.zeros_like(to_torch(x))
        with torch.compiler.set_stance(stance):
            r = step(to_torch(x), residual, elsewhere)
        serving.check_norm(r, x, before)
        assert torch.equal(residual, r.residual if target == "residual" else to_torch(before))
        assert torch.equal(elsewhere, r.residual) == (target == "elsewhere")


def test_one_graph_serves_any_rows_and_sizes():
    @compiled
    def round_trip(x, sizes):
        q = mxcast.torch.quantize(x, "mxfp8", group_sizes=sizes, group_align=1)
        return q, mxcast.torch.dequantize(q)

    for sizes, stance in [([3, 0, 130, 7], "default"), ([300, 1, 1], "fail_on_recompile")]:
        x = normal(sum(sizes), 64)
        with torch.compiler.set_stance(stance):
            q, decoded = round_trip(x, torch.tensor(sizes))
        assert_same(q[:], mxcast.quantize(x, "mxfp8", group_sizes=sizes, group_align=1))
        assert torch.equal(decoded, mxcast.dequantize(mxcast.quantize(x, "mxfp8")))


def test_opcheck_of_a_norm():
    x, residual, weight = normal(2, 3, 64), normal(2, 3, 64, seed=1), normal(64)
    arguments = ("rms", 1e-6, False, "nvfp4")
    torch.library.opcheck(torch.ops.mxcast.quantize_norm, (x, weight, None, residual, *arguments))
    in_place = (residual, x, weight, None, None, *arguments)
    torch.library.opcheck(torch.ops.mxcast.quantize_norm_into, in_place)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize(
    "options",
    [
        {"pad_scales": False},
        {"group_sizes": [66, 0, 4, 70], "group_align": 2},
        {"group_sizes": torch.tensor([66, 0, 4, 70]), "group_align": 2},
        {"group_sizes": torch.tensor([70, 0, 0, 70]), "group_align": 70},
    ],
    ids=str,
)
@pytest.mark.parametrize("transpose", [False, True])
def test_traced_shapes_are_the_eager_ones(format, options, transpose):
    x, options = normal(140, 40), options | {"columnwise": True, "transpose": transpose}
    on_meta = {k: v.to("meta") if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    traced = mxcast.torch.quantize(x.to("meta"), format, **on_meta)
    eager = mxcast.quantize(x, format, **options)
    assert [b.shape for b in traced._buffers[:4]] == [b.shape for b in eager._buffers[:4]]
