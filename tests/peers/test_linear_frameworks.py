"""`linear` on the CPU tensors of PyTorch and JAX."""

import jax
import pytest
import torch

import mxcast
from support import products
from support.arrays import to_torch, values


@pytest.mark.parametrize("name", products.PRODUCTS)
def test_pytorch(name):
    assert isinstance(products.check(name, to_torch), torch.Tensor)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("name", products.PRODUCTS)
def test_jax(name, traced):
    def linear(x, w, bias, counts):
        if isinstance(counts, list):
            return jax.jit(lambda *arrays: mxcast.linear(*arrays, counts))(x, w, bias)
        return jax.jit(mxcast.linear)(x, w, bias, counts)

    def upload(array):
        return jax.device_put(array, jax.devices("cpu")[0])

    assert isinstance(products.check(name, upload, linear if traced else mxcast.linear), jax.Array)


def test_it_agrees_with_pytorchs_own_product():
    x, bias = torch.randn(5, 256), torch.randn(48)
    w = mxcast.quantize(torch.randn(48, 256), "nvfp4")
    expected = torch.nn.functional.linear(x, mxcast.dequantize(w), bias)
    torch.testing.assert_close(mxcast.linear(x, w, bias), expected, rtol=0, atol=1e-4)


def test_autograd_learns_that_out_was_overwritten():
    x, w, _, _ = products.arguments("nvfp4", to_torch)
    out = mxcast.linear(x, w)
    version = out._version
    mxcast.linear(x, w, out=out)
    assert out._version > version


def test_x_and_w_must_be_of_one_framework():
    with pytest.raises(TypeError, match="x is of PyTorch: it must be of NumPy, as w is"):
        mxcast.linear(torch.ones(2, 32), mxcast.quantize(values(4, 32), "mxfp8"))
