"""A kernel that is launched early, and reads without waiting, sees all that a call wrote.

Programmatic dependent launch starts such a kernel as soon as the one before it allows. Some GEMMs
then read their scales at once, so the last kernel of a call must not allow it before it ends.
"""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

import mxcast
from support.arrays import BUFFERS

POISON = 0xA5
REPLAYS = 10
BLOCK = 4096


@triton.jit(do_not_specialize=["count"])
def copy_without_waiting(source, seen, count, BLOCK: tl.constexpr):
    # The end of a buffer is written last, so the first blocks read that.
    index = count - 1 - (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(seen + index, tl.load(source + index, mask=index >= 0, volatile=True), mask=index >= 0)


def read(source, seen):
    count = source.numel()
    copy_without_waiting[(triton.cdiv(count, BLOCK),)](source, seen, count, BLOCK, launch_pdl=True)


def outputs(result):
    """The bytes of each tensor in what a call returned."""
    if isinstance(result, mxcast.Quantized):
        return outputs([getattr(result, name) for name in BUFFERS])
    if isinstance(result, torch.Tensor):
        return [result.view(torch.uint8).view(-1)] if result.numel() else []
    return [output for part in result or () for output in outputs(part)]


def stale_replays(call):
    """For each output of `call`, in how many replays the reader saw other than its final bytes."""
    counts = []
    for index, example in enumerate(outputs(call())):
        seen = torch.empty_like(example)
        read(example, seen)
        torch.cuda.synchronize()
        # In a graph the host cannot delay the reader, which would hide the fault.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()  # `torch.cuda.graph` would collect garbage, each time.
            try:
                output = outputs(call())[index]
                read(output, seen)
            finally:
                graph.capture_end()
        stale = 0
        for _ in range(REPLAYS):
            output.fill_(POISON)
            graph.replay()
            torch.cuda.synchronize()
            assert (output != POISON).any(), f"output {index} was not written"
            stale += not torch.equal(seen, output)
        counts.append(stale)
    return counts


@triton.jit
def store_late(out, RELEASE_EARLY: tl.constexpr):
    if RELEASE_EARLY:
        gdc_launch_dependents()
    start = globaltimer()
    now = start
    while now - start < 200_000:  # Nanoseconds.
        now = globaltimer()
    tl.store(out + tl.arange(0, 128), 1)


@pytest.mark.parametrize("release_early", [False, True])
def test_the_reader_catches_a_kernel_that_releases_it_early(release_early):
    def call():
        out = torch.empty(128, dtype=torch.int32, device="cuda")
        store_late[(1,)](out, release_early)
        return out

    (stale,) = stale_replays(call)
    assert stale > REPLAYS // 2 if release_early else stale == 0


def cast(format, **options):
    return lambda x: lambda: mxcast.quantize(x, format, **options)


def on_a_cast(function, format, **options):
    def prepare(x):
        q = mxcast.quantize(x, format, **options)
        return lambda: function(q)

    return prepare


def grouped(function):
    def prepare(x):
        sizes = torch.tensor([128, 0, len(x) - 128], device="cuda")
        return lambda: function(x, sizes)

    return prepare


def plain(function):
    return lambda x: lambda: function(x)


def product(tokens, *, cast_x=None, experts=False):
    """The first `tokens` rows times the whole input as a weight, or as two experts."""

    def prepare(x):
        first, half = x[:tokens], len(x) // 2
        first = mxcast.quantize(first, cast_x) if cast_x else first
        if not experts:
            w = mxcast.quantize(x, "nvfp4")
            return lambda: mxcast.linear(first, w)
        w = mxcast.quantize(x.view(2, half, -1), "nvfp4", group_sizes=half)
        counts = torch.tensor([tokens - 1, 1], device="cuda")
        return lambda: mxcast.linear(first, w, group_sizes=counts)

    return prepare


def scales(q):
    """A swizzle writes only these. The data is its input's."""
    return q.scale, q.columnwise_scale


BOTH = {"columnwise": True, "swizzle": True}

# Each takes the input, does what is not under test, and returns the call.
CALLS = {
    "mxfp8": cast("mxfp8"),
    "mxfp8 both": cast("mxfp8", **BOTH),
    "mxfp8 tracking amax": cast("mxfp8", track_amax=True),
    "mxfp8 swiglu": cast("mxfp8", activation="swiglu"),
    "mxfp4": cast("mxfp4", swizzle=True),
    "nvfp4 given amax": cast("nvfp4", amax=6.0, swizzle=True),
    "nvfp4 own amax": cast("nvfp4", swizzle=True),
    "nvfp4 row-scaled": cast("nvfp4", row_scaled=True),
    "nvfp4 recipe": cast("nvfp4", **BOTH, hadamard=True, rng=(1, 2)),
    "nvfp4 of nothing": plain(lambda x: mxcast.quantize(x[:0], "nvfp4").amax),
    "strided input": plain(lambda x: mxcast.quantize(x.T, "mxfp8")),
    "ragged input": plain(lambda x: mxcast.quantize(x[:-6, :-2], "nvfp4", amax=6.0)),
    "dbias": plain(lambda x: mxcast.quantize_backward(x, x, "mxfp8", activation="gelu")),
    "dequantize": on_a_cast(mxcast.dequantize, "nvfp4"),
    "dequantize columns": on_a_cast(mxcast.dequantize, "mxfp8", rowwise=False, columnwise=True),
    "swizzle": on_a_cast(lambda q: scales(mxcast.swizzle(q)), "nvfp4"),
    "unswizzle both": on_a_cast(lambda q: scales(mxcast.unswizzle(q)), "mxfp8", **BOTH),
    "amax": plain(mxcast.amax),
    "amax of lines": plain(lambda x: mxcast.amax(x, columnwise=True, row_scaled=True)),
    "activate": plain(lambda x: mxcast.activate(x, "gelu")),
    "activate with dbias": plain(lambda x: mxcast.activate_backward(x, x, "relu")),
    "hadamard": plain(mxcast.hadamard_transform),
    "groups": grouped(lambda x, sizes: mxcast.quantize(x, "nvfp4", **BOTH, group_sizes=sizes)),
    "groups with dbias": grouped(
        lambda x, sizes: mxcast.quantize_backward(x, None, "mxfp8", group_sizes=sizes)
    ),
    "groups from a list": plain(
        lambda x: mxcast.quantize(x, "mxfp8", group_sizes=[128, len(x) - 128])
    ),
    "groups dequantized": on_a_cast(mxcast.dequantize, "mxfp8", group_sizes=128),
    "product of few tokens": product(2),
    "product of many tokens": product(200),
    "product of quantized tokens": product(64, cast_x="mxfp8"),
    "product with experts": product(100, experts=True),
}


# The small grid is resident at once, and the large one takes several waves.
@pytest.mark.parametrize("rows", [256, 4096])
@pytest.mark.parametrize("name", CALLS)
def test_no_output_is_stale(name, rows):
    x = torch.randn(rows, 4096, dtype=torch.bfloat16, device="cuda")
    counts = stale_replays(CALLS[name](x))
    assert counts and not any(counts), f"stale replays of {REPLAYS}, per output: {counts}"
