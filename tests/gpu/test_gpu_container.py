"""Moving, slicing, joining and saving on a GPU give the CPU's bytes, in each framework."""

import cupy
import jax
import numpy as np
import pytest
import torch

import mxcast
import mxcast.torch
from support.arrays import assert_same, to_torch, values
from support.container import (
    KINDS,
    check_against_numpy,
    check_different_amaxes,
    decoded,
    saved_and_loaded,
)

X = values(384, 72)
ON_CPU = {
    "torch": to_torch,
    "cupy": np.asarray,
    "jax": lambda array: jax.device_put(array, jax.devices("cpu")[0]),
}
ON_GPU = {
    "torch": lambda array: to_torch(array, "cuda"),
    "cupy": lambda array: cupy.asarray(array.view(np.uint8)).view(array.dtype),
    "jax": lambda array: jax.device_put(array, jax.devices("gpu")[0]),
}
every_framework = pytest.mark.parametrize("framework", ON_GPU)


@every_framework
def test_slices_and_joins(framework):
    for kind in ("mxfp8", "nvfp4"):
        check_against_numpy(ON_GPU[framework], kind)
    check_different_amaxes(ON_GPU[framework])


@every_framework
def test_there_and_back(framework):
    q = mxcast.quantize(ON_CPU[framework](X), **KINDS["nvfp4"])
    expected, there = decoded(q), q.to("cuda")
    assert there.device == ON_GPU[framework](X).device
    assert (decoded(there) == expected).all()
    assert mxcast.last_dispatch().backend == "cuda"
    back = there.to("cpu")
    assert back.device == q.device
    assert_same(back, q)
    assert (decoded(back) == expected).all()


@every_framework
def test_a_saved_tensor_comes_back_on_the_cpu(framework, tmp_path):
    cpu = mxcast.quantize(ON_CPU[framework](X), "mxfp8").device
    for _, loaded in saved_and_loaded(ON_GPU[framework], tmp_path):
        assert loaded.device == cpu


def test_fake_quantize_rotates_back_as_on_the_cpu():
    x, options = to_torch(X), {"columnwise": True, "hadamard": True}
    found = mxcast.torch.fake_quantize(x.cuda(), "nvfp4", **options)
    assert torch.equal(found.cpu(), mxcast.torch.fake_quantize(x, "nvfp4", **options))
