"""The CuTeDSL kernels are really chosen, and give the bytes of the built-in kernels."""

import ctypes
import itertools
import types

import pytest
import torch

import mxcast
from mxcast import cutedsl
from support.torch_bytes import DTYPES, PARTS, assert_same_bytes, normal, raw, varied

# Half a block; ragged both ways; whole tiles; several thread blocks and dbias chunks, ragged.
SHAPES = [(1, 16), (33, 48), (128, 256), (417, 1104)]
DIRECTIONS = {
    "rowwise": {},
    "columnwise": {"rowwise": False, "columnwise": True},
    "both": {"columnwise": True},
}
EXACT_ACTIVATIONS = [None, "relu", "srelu"]


@pytest.fixture(autouse=True)
def restore_switch():
    before = mxcast.jit_enabled()
    yield
    mxcast.set_jit_enabled(before)


def run(backend, cast, *tensors):
    """`cast(*tensors)` on that backend, or a failure that says why it did not run."""
    mxcast.set_jit_enabled(backend == "cutedsl")
    result = cast(*(tensor if backend == "cpu" else tensor.cuda() for tensor in tensors))
    dispatch = mxcast.last_dispatch()
    assert dispatch.backend == backend, f"{list(tensors[0].shape)}: {dispatch.reason}"
    return result


def assert_same(ours, builtin, context, share=0.0):
    """At most `share` of the bytes of each buffer differ."""
    for part in PARTS:
        if getattr(builtin, part) is None:
            continue
        found, expected = raw(getattr(ours, part)), raw(getattr(builtin, part))
        if share and "amax" in part:
            found, expected = found.view(torch.float32), expected.view(torch.float32)
            assert found.item() == pytest.approx(expected.item(), rel=2**-7), context
            continue
        wrong = (found != expected).nonzero().tolist()
        first = [f"{at}: {found[tuple(at)]:02x}, not {expected[tuple(at)]:02x}" for at in wrong[:8]]
        assert len(wrong) <= share * found.numel(), (
            f"{context}: {len(wrong)} bytes of {part} {list(found.shape)} differ: {first}"
        )


def check_exact(cast, x, context):
    ours = run("cutedsl", cast, x)
    for backend in "cpu", "cuda":
        assert_same(ours, run(backend, cast, x), f"{context} {list(x.shape)} against {backend}")


def hard_inputs(dtype):
    for shape in SHAPES:
        yield "varied", varied(*shape, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (70, 144 * dtype.itemsize), dtype=torch.uint8, generator=generator)
    yield "random bits", noise.view(dtype)
    # Sorted, so that whole blocks are subnormal, infinite or NaN.
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    every = every.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    yield "every value", every.reshape(256, 256)
    yield "every value, transposed", every.reshape(256, 256).T.contiguous()
    yield "ties", (torch.randint(-48, 49, (64, 64), generator=generator) / 8).to(dtype)


@pytest.mark.parametrize("swizzle", [False, True], ids=["compact", "swizzled"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mxfp8(dtype, direction, swizzle):
    # Every dtype meets every direction with and without an amax, and with both element types.
    format = "mxfp8_e5m2" if swizzle != (direction == "columnwise") else "mxfp8"
    track_amax = swizzle != (dtype == torch.float16)
    options = {"swizzle": swizzle, "track_amax": track_amax, **DIRECTIONS[direction]}
    for name, x in hard_inputs(dtype):
        check_exact(lambda x: mxcast.quantize(x, format, **options), x, f"{format} {name}")


@pytest.mark.parametrize("swizzle", [False, True], ids=["compact", "swizzled"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nvfp4(dtype, swizzle):
    amaxes = [None, 6.0, 2688.0, 0.37, 0.0, 1e-38, float("inf")]
    for (name, x), amax in itertools.product(hard_inputs(dtype), amaxes):

        def cast(x, amax=amax):
            return mxcast.quantize(x, "nvfp4", amax=amax, swizzle=swizzle)

        check_exact(cast, x, f"amax={amax} {name}")


@pytest.mark.parametrize(
    ("activation", "backward", "dbias", "direction", "dtype"),
    [
        ("relu", False, False, "rowwise", torch.bfloat16),
        ("srelu", False, False, "both", torch.float16),
        ("silu", False, False, "columnwise", torch.float32),
        ("qgelu", False, False, "rowwise", torch.float16),
        ("gelu", False, False, "both", torch.bfloat16),
        (None, True, True, "rowwise", torch.float32),
        (None, True, True, "both", torch.bfloat16),
        ("relu", True, True, "columnwise", torch.float16),
        ("srelu", True, False, "rowwise", torch.float32),
        ("silu", True, True, "rowwise", torch.bfloat16),
        ("qgelu", True, False, "both", torch.bfloat16),
        ("gelu", True, True, "both", torch.float32),
    ],
    ids=str,
)
def test_fusions(activation, backward, dbias, direction, dtype):
    options = {"activation": activation, "track_amax": True, **DIRECTIONS[direction]}
    exact = activation in EXACT_ACTIVATIONS

    def cast(grad, x):
        if not backward:
            return mxcast.quantize(x, "mxfp8", **options), None
        x = x if activation else None
        return mxcast.quantize_backward(grad, x, "mxfp8", dbias=dbias, **options)

    for shape in SHAPES:
        grad, x = (normal(*shape, dtype=dtype, seed=seed) for seed in (1, 2))
        ours, sums = run("cutedsl", cast, grad, x)
        for backend in "cpu", "cuda":
            builtin, builtin_sums = run(backend, cast, grad, x)
            assert_same(ours, builtin, f"{shape} against {backend}", 0.0 if exact else 0.005)
            if dbias:
                slack = 2**-17 * grad.float().abs().sum(0).max().item()
                tolerance = {"rtol": 2 * torch.finfo(dtype).eps, "atol": slack}
                torch.testing.assert_close(sums.cpu(), builtin_sums.cpu(), **tolerance)
        if dbias:
            assert torch.equal(sums, run("cutedsl", cast, grad, x)[1])


@pytest.mark.parametrize(
    ("activation", "direction", "dtype", "swizzle"),
    [
        ("swiglu", "rowwise", torch.bfloat16, False),
        ("swiglu", "both", torch.bfloat16, True),
        ("glu", "rowwise", torch.float32, True),
        ("geglu", "columnwise", torch.float16, False),
        ("qgeglu", "both", torch.float32, False),
        ("reglu", "rowwise", torch.float16, False),
        ("sreglu", "both", torch.bfloat16, False),
    ],
    ids=str,
)
def test_gated_activations(activation, direction, dtype, swizzle):
    format = "mxfp8_e5m2" if dtype == torch.float16 else "mxfp8"
    options = {"swizzle": swizzle, "track_amax": direction == "both", **DIRECTIONS[direction]}

    def cast(x):
        return mxcast.quantize(x, format, activation=activation, **options)

    if activation in ("reglu", "sreglu"):
        for name, x in hard_inputs(dtype):
            check_exact(cast, torch.cat([x, x.flip(1)], dim=1), name)
        return
    for rows, cols in SHAPES:
        x = normal(rows, 2 * cols, dtype=dtype)
        ours = run("cutedsl", cast, x)
        for backend in "cpu", "cuda":
            assert_same(ours, run(backend, cast, x), f"{rows} x {cols} against {backend}", 0.005)


@pytest.mark.parametrize("swizzle", [False, True], ids=["compact", "swizzled"])
@pytest.mark.parametrize("direction", ["rowwise", "columnwise"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantize_of_any_bytes(dtype, direction, swizzle):
    format = "mxfp8_e5m2" if swizzle != (direction == "columnwise") else "mxfp8"
    options = {"swizzle": swizzle, **DIRECTIONS[direction]}
    names = PARTS[:2] if direction == "rowwise" else PARTS[2:4]
    generator = torch.Generator().manual_seed(0)

    def dequantize(x, *buffers):
        q = mxcast.quantize(x, format, **options)
        for name, buffer in zip(names, buffers, strict=True):
            getattr(q, name).view(torch.uint8).copy_(buffer)
        return mxcast.dequantize(q)

    # The last shape has room for every code to meet every scale, NaN and infinities included.
    for shape in [*SHAPES, (1024, 2048)]:
        x = torch.zeros(shape, dtype=dtype)
        like = mxcast.quantize(x, format, **options)
        shapes = [getattr(like, name).shape for name in names]
        buffers = [torch.randint(256, s, dtype=torch.uint8, generator=generator) for s in shapes]
        ours = run("cutedsl", dequantize, x, *buffers)
        assert_same_bytes(ours, run("cuda", dequantize, x, *buffers), str(shape))
        cpu = run("cpu", dequantize, x, *buffers)
        torch.testing.assert_close(ours.cpu(), cpu, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("format", "columnwise"), [("mxfp8", True), ("nvfp4", False)])
def test_noop_flag_is_read_when_a_graph_replays(format, columnwise):
    first, second = normal(130, 208, seed=1), normal(130, 208, seed=2)

    def cast(x, **options):
        return mxcast.quantize(x, format, columnwise=columnwise, **options)

    x, flag = first.cuda(), torch.zeros(1, device="cuda")
    q, graph = run("cutedsl", cast, x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run("cutedsl", lambda x: cast(x, out=q, noop=flag), x)
    x.copy_(second)
    for value, source in (1.0, first), (0.0, second):
        flag.fill_(value)
        graph.replay()
        assert_same(q, run("cpu", cast, source), f"noop={value}")


def test_offsets_past_32_bits():
    """The dispatcher keeps such tensors for the built-in kernels, so this calls ours directly."""
    rows, cols = 65536 + 128, 32768
    tail = varied(128, cols)
    expected = mxcast.quantize(tail, "mxfp8", columnwise=True)
    x = torch.zeros(rows, cols, dtype=torch.bfloat16, device="cuda")
    x[-128:] = tail.cuda()
    off = dict.fromkeys(["swizzle", "amax", "dbias", "backward"], False)
    major, minor = torch.cuda.get_device_capability()
    where = {"device": "cuda:0", "arch": 10 * major + minor}
    config = {"format": "mxfp8", "dtype": "bfloat16", "rowwise": True, "columnwise": True}
    kernel = cutedsl.factory(types.SimpleNamespace(activation=None, **config, **off, **where))

    parts = [getattr(expected, part) for part in PARTS[:4]]
    outputs = [
        torch.empty(len(part) * rows // 128, part.shape[1], dtype=part.dtype, device="cuda")
        for part in parts
    ]
    null = ctypes.c_void_p(0)
    kernel(x, *outputs, None, null, None, None, null)
    for name, output, part in zip(PARTS, outputs, parts, strict=False):
        assert torch.equal(raw(output[-len(part) :]), raw(part)), name
