"""Every tensor argument is checked as `x` is, and autograd hears of every one that is written."""

import ml_dtypes
import pytest
import torch

import mxcast
import mxcast.torch
from mxcast._frameworks import _torch
from support.torch_bytes import PARTS, assert_same_cast, normal

X = normal(256, 64)
BOTH = {"format": "nvfp4", "columnwise": True}


def cast():
    return mxcast.quantize(X, **BOTH)


def wrapped(**changes):
    q = cast()
    return mxcast.Quantized("nvfp4", q.shape, **{p: getattr(q, p) for p in PARTS} | changes)


def with_offset(tensor):
    """The same values in a view that does not start where its memory does."""
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return torch.stack([bits, bits])[1]


def free(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


ONE, SIZES = torch.ones(1), torch.tensor([128, 128])
CALLS = [
    ("amax", ONE, lambda t: mxcast.quantize(X, "nvfp4", amax=t)),
    ("amax", ONE, lambda t: mxcast.quantize_backward(X, None, "nvfp4", amax=t)),
    ("columnwise_amax", ONE, lambda t: mxcast.quantize(X, **BOTH, amax=1.0, columnwise_amax=t)),
    (
        "columnwise_amax",
        ONE,
        lambda t: mxcast.quantize_backward(X, None, **BOTH, amax=1.0, columnwise_amax=t),
    ),
    ("rng", SIZES, lambda t: mxcast.quantize(X, "nvfp4", rng=t)),
    ("rng", SIZES, lambda t: mxcast.quantize_backward(X, None, "nvfp4", rng=t)),
    ("noop", ONE, lambda t: mxcast.quantize(X, **BOTH, out=cast(), noop=t)),
    (
        "noop",
        ONE,
        lambda t: mxcast.quantize_backward(X, None, **BOTH, dbias=False, out=cast(), noop=t),
    ),
    ("noop", ONE, lambda t: mxcast.amax(X, out=torch.ones(1), noop=t)),
    ("out", ONE, lambda t: mxcast.amax(X, out=t)),
    ("out", ONE, lambda t: mxcast.amax(X, columnwise=True, out=(torch.ones(1), t))),
    ("grad", X, lambda t: mxcast.amax(X, grad=t, activation="relu")),
    ("group_sizes", SIZES, lambda t: mxcast.quantize(X, "mxfp8", group_sizes=t)),
    (
        "group_columns",
        SIZES[:1],
        lambda t: mxcast.quantize(X.view(128, 128), "mxfp8", group_columns=t),
    ),
    ("amax", ONE, lambda t: mxcast.dequantize(wrapped(amax=t))),
    ("amax", ONE, lambda t: mxcast.quantize(X, **BOTH, out=wrapped(amax=t))),
    ("amax", ONE, lambda t: mxcast.quantize_backward(X, None, **BOTH, out=wrapped(amax=t))),
    ("scale", cast().scale, lambda t: mxcast.swizzle(wrapped(scale=t))),
]


@pytest.mark.parametrize(("name", "tensor", "call"), CALLS)
def test_a_view_that_would_be_misread_is_refused_in_every_argument(name, tensor, call):
    call(with_offset(tensor))
    with pytest.raises(TypeError, match=f"^{name} of shape .* has no memory of its own"):
        call(free(with_offset(tensor)))
    with pytest.raises(TypeError, match=f"^{name} is negated lazily"):
        call(with_offset(tensor)._neg_view())
    with pytest.raises(ValueError, match="null"):
        call(free(with_offset(tensor).clone()))


@pytest.mark.parametrize("part", PARTS)
def test_a_wrapped_buffer_that_is_freed_between_calls_is_refused(part):
    view = with_offset(getattr(cast(), part))
    q = mxcast.quantize(X, **BOTH, out=wrapped(**{part: view}))
    shares_data = mxcast.swizzle(q)
    free(view)
    columnwise = part.startswith("columnwise")
    calls = [
        lambda: mxcast.quantize(X, **BOTH, out=q),
        lambda: mxcast.dequantize(q if "scale" in part else shares_data, columnwise=columnwise),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"^{part} of shape .* has no memory"):
            call()
    if columnwise:
        assert torch.equal(mxcast.dequantize(q), mxcast.dequantize(cast()))


def test_group_sizes_that_are_freed_after_the_cast_are_refused():
    sizes = with_offset(SIZES)
    q = mxcast.quantize(X, "mxfp8", group_sizes=sizes)
    free(sizes)
    with pytest.raises(TypeError, match=r"^group_sizes of shape .* has no memory"):
        mxcast.dequantize(q)


class Save(torch.autograd.Function):
    """Saves a tensor for its backward pass, as a quantized linear layer does."""

    @staticmethod
    def forward(context, x, tensor):
        context.save_for_backward(tensor)
        return x.clone()

    @staticmethod
    def backward(context, grad):
        assert len(context.saved_tensors) == 1
        return grad, None


def loss_that_needs(tensor):
    return Save.apply(torch.ones((), requires_grad=True), tensor)


def assert_noticed(tensor, overwrite):
    loss = loss_that_needs(tensor)
    overwrite()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.fixture(params=["private", "public"])
def bumper(request, monkeypatch):
    """PyTorch's quick way to count a write, and the one that stands in where that is missing."""
    assert _torch.FRAMEWORK.mark_overwritten is torch._C._increment_version
    if request.param == "public":
        monkeypatch.setattr(_torch.PyTorch, "mark_overwritten", staticmethod(_torch._bump_each))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("make", [cast, wrapped])
def test_autograd_notices_that_a_saved_buffer_was_overwritten(part, make, bumper):
    q = make()
    assert_noticed(getattr(q, part), lambda: mxcast.quantize(X, **BOTH, out=q))
    assert_noticed(getattr(q, part), lambda: mxcast.quantize_backward(X, None, **BOTH, out=q))
    assert_noticed(getattr(q, part).view(torch.uint8), lambda: mxcast.quantize(X, **BOTH, out=q))


def test_autograd_notices_that_a_saved_amax_was_overwritten():
    pair = mxcast.amax(X, columnwise=True)
    assert_noticed(pair[0], lambda: mxcast.amax(X, out=pair[0]))
    for each in pair:
        assert_noticed(each, lambda: mxcast.amax(X, columnwise=True, out=pair))


def test_a_call_that_writes_nothing_leaves_the_backward_pass_alone():
    q = cast()
    loss = loss_that_needs(q.scale)
    mxcast.dequantize(q)
    with pytest.raises(ValueError, match="amax is -1"):
        mxcast.quantize(X, **BOTH, amax=-1.0, out=q)
    loss.backward()


def test_inference_tensors_can_be_overwritten(bumper):
    with torch.inference_mode():
        q = mxcast.quantize(-X, **BOTH)
        assert_same_cast(mxcast.quantize(X, **BOTH, out=q), cast())
    assert_same_cast(mxcast.quantize(-X, **BOTH, out=q), mxcast.quantize(-X, **BOTH))


def test_an_operator_takes_a_bfloat16_scalar():
    q = mxcast.torch.quantize(X, "nvfp4", amax=ml_dtypes.bfloat16(3))
    assert_same_cast(q, mxcast.quantize(X, "nvfp4", amax=3.0))
