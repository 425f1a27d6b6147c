"""The casts of a serving step on a GPU: eagerly, in CUDA graphs and under torch.compile."""

import functools

import cupy
import numpy as np
import pytest
import torch

import mxcast
import mxcast.torch
from support import serving
from support.arrays import assert_same, to_torch, values
from support.serving import RESIDUAL, X

upload = functools.partial(to_torch, device="cuda")


def to_cupy(array):
    return cupy.asarray(array.view(np.uint8)).view(array.dtype)


@pytest.mark.parametrize("convert", [upload, to_cupy], ids=["torch", "cupy"])
def test_eager_calls(convert):
    serving.check_casts(convert)
    serving.check_factors_grad(convert)
    residual = convert(RESIDUAL)
    result = serving.layer_norm(convert)(convert(X), residual, residual_out=residual)
    assert mxcast.last_dispatch().backend == "cuda"
    serving.check_norm(result)


def test_a_listed_group_is_unswizzled_and_sliced_as_on_the_cpu():
    found, expected = (mxcast.quantize(x, **serving.CASTS["ragged"]) for x in (upload(X), X))
    assert_same(mxcast.unswizzle(found), mxcast.unswizzle(expected))
    assert_same(found[3:], expected[3:])


def test_sizes_on_the_device_need_room_for_any():
    x = upload(X)
    tight = mxcast.quantize(x, "mxfp8", group_sizes=[140, 0, 0, 0], group_align=1)
    with pytest.raises(ValueError, match="worst case"):
        mxcast.quantize(x, "mxfp8", group_sizes=tight.group_sizes, group_align=1, out=tight)


def test_a_cuda_graph_follows_its_inputs_and_sizes():
    norm, x, residual = serving.layer_norm(upload), upload(X), upload(RESIDUAL)
    sizes = torch.tensor(serving.SIZES, device="cuda")
    cast = functools.partial(mxcast.quantize, x, "nvfp4", group_sizes=sizes, group_align=1)
    r, q, graph = norm(x, residual), cast(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        r = norm(x, residual, residual_out=residual, out=r)
        cast(out=q)
    for seed, listed in enumerate([[1, 1, 1, 137], [0, 140, 0, 0]], 7):
        new = values(*X.shape, seed=seed)
        x.copy_(upload(new))
        residual.copy_(upload(RESIDUAL))
        sizes.copy_(torch.tensor(listed))
        graph.replay()
        serving.check_norm(r, new)
        assert_same(q[:], mxcast.quantize(new, "nvfp4", group_sizes=listed, group_align=1))


def test_a_compiled_norm_updates_its_residual():
    norm = serving.layer_norm(upload, mxcast.torch)
    step = torch.compile(lambda x, total: norm(x, total, residual_out=total), fullgraph=True)
    residual = upload(RESIDUAL)
    r = step(upload(X), residual)
    serving.check_norm(r._replace(residual=residual))
