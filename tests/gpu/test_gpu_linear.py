"""`linear` on a GPU: in every framework, on the caller's stream, and under graph capture."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import cupy
import jax
import numpy as np
import pytest
import torch

import mxcast
from support import products
from support.arrays import raw, to_torch, values


def cuda(array):
    return to_torch(array, "cuda")


UPLOADS = {
    "torch": cuda,
    "cupy": lambda array: cupy.asarray(array.view(np.uint8)).view(array.dtype),
    "jax": lambda array: jax.device_put(array, jax.devices("gpu")[0]),
}


@pytest.mark.parametrize("framework", UPLOADS)
@pytest.mark.parametrize("name", products.PRODUCTS)
def test_every_kind_of_argument(name, framework):
    arguments = products.arguments(name, UPLOADS[framework])
    y = mxcast.linear(*arguments)
    assert mxcast.last_dispatch().backend == "cuda"
    products.assert_within_bound(y, *products.arguments(name))
    assert raw(mxcast.linear(*arguments)) == raw(y)


def test_jax_traces_it():
    products.check("experts-tensor", UPLOADS["jax"], jax.jit(mxcast.linear))


def test_a_strided_x_equals_its_copy():
    x, w = cuda(values(128, 256)), mxcast.quantize(cuda(values(40, 128, seed=1)), "nvfp4")
    for view in (x[:, 64:192], x[:, 1:129], x[:, :128].T):
        products.assert_within_bound(
            mxcast.linear(view, w), view.float().cpu().numpy(), numpy_twin(w), dtype="bfloat16"
        )


def numpy_twin(w):
    return mxcast.dequantize(w, "float32").cpu().numpy()


def test_rows_past_the_counts_are_zeros_in_a_new_result_and_kept_in_out():
    x, w, bias, _ = products.arguments("experts-list", cuda)
    counts, out = torch.tensor([2, 0, 1, 0], device="cuda"), x.new_full((3, 3, 40), 7)
    x.new_full((3, 3, 40), 7)  # The allocator hands this memory out next.
    y = mxcast.linear(x, w, bias, counts)
    mxcast.linear(x, w, bias, counts, out)
    assert y[0].any() and torch.equal(y[0], out[0])
    assert not y[1:].any() and (out[1:] == 7).all()


def test_float32_and_a_mix_of_devices_are_refused():
    x, w, _, _ = products.arguments("nvfp4", cuda)
    with pytest.raises(TypeError, match="x has dtype float32: on a GPU it must be bfloat16"):
        mxcast.linear(x.float(), w)
    with pytest.raises(ValueError, match=r"x is on cpu: w\.data is on cuda:0"):
        mxcast.linear(x.cpu(), w)
    x, w, _, counts = products.arguments("experts-tensor", cuda)
    with pytest.raises(ValueError, match="group_sizes is on cpu"):
        mxcast.linear(x, w, group_sizes=counts.cpu())


def test_a_product_waits_on_the_current_stream():
    x = torch.zeros(4, 256, dtype=torch.bfloat16, device="cuda")
    w = mxcast.quantize(x.new_ones(64, 256), "mxfp4")
    mxcast.linear(x, w)  # Compiling would outlast the sleep.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert (mxcast.linear(x.fill_(2), w) == 512).all()


FIRST_CALL = """
import sys, torch, mxcast
from support.arrays import to_torch, values
from support.products import assert_within_bound

tokens, experts = int(sys.argv[1]), [3] * (sys.argv[2] == "experts")
options = {"format": "nvfp4", "group_sizes": 128 if experts else None}
weights, new = values(*experts, 128, 2048), values(tokens, 2048, seed=1)
w = mxcast.quantize(to_torch(weights, "cuda"), **options)
x = torch.zeros(tokens, 2048, dtype=torch.bfloat16, device="cuda")
counts = torch.tensor([tokens, 0, 0], device="cuda") if experts else None
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = mxcast.linear(x, w, group_sizes=counts)
graph.replay()
x.copy_(to_torch(new))
routing = [1, 0, tokens - 1] if experts else None
if experts:
    counts.copy_(torch.tensor(routing))
graph.replay()
assert_within_bound(y, new, mxcast.quantize(weights, **options), counts=routing)
"""


def test_the_first_product_of_a_process_can_be_captured(tmp_path):
    def start(tokens, kind):
        return subprocess.Popen(
            [sys.executable, "-c", FIRST_CALL, str(tokens), kind],
            cwd=Path(__file__).parents[1],
            env={**os.environ, "MXCAST_CACHE_DIR": str(tmp_path / f"{kind}{tokens}")},
        )

    cases = [(tokens, kind) for tokens in (2, 70) for kind in ("dense", "experts")]
    processes = {case: start(*case) for case in cases}
    codes = {case: process.wait(timeout=180) for case, process in processes.items()}
    assert codes == dict.fromkeys(cases, 0)


@pytest.mark.parametrize("tokens", [1, 64, 512])
def test_the_weight_is_never_widened(tokens):
    x = torch.ones(tokens, 16384, dtype=torch.bfloat16, device="cuda")
    w = mxcast.quantize(x.new_ones(16384, 16384), "mxfp4")
    out = mxcast.linear(x, w)
    gc.collect()  # Else earlier tests' tensors may be freed in between.
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mxcast.linear(x, w, out=out.zero_())
    assert torch.cuda.max_memory_allocated() == before
    assert (out == 16384).all()
