"""The CuTeDSL backend, as far as it goes without a GPU.

CuTeDSL serves one architecture per process, so each test runs in a new one.
"""

import os
import re
import subprocess
import sys

import pytest

from support import backends

PRELUDE = """
import sys, types
from mxcast._config import OperationConfig
from mxcast.cutedsl import factory

def config(arch, format="mxfp8", dtype="bfloat16", activation=None, device="cuda:0", **flags):
    names = "columnwise", "swizzle", "amax", "dbias", "backward"
    flags = {"rowwise": True, **dict.fromkeys(names, False), **flags}
    return types.SimpleNamespace(
        arch=arch, format=format, dtype=dtype, activation=activation, device=device, **flags
    )

def operation(arch, operation, arguments, format="mxfp8", dtype="bfloat16", **options):
    names = (*arguments.split(), "stream")
    return OperationConfig(operation, format, dtype, options, names, "cuda:0", arch, 0)
"""

# Between them, these take every branch of the stages.
VARIANTS = [
    {},
    {"columnwise": True},
    {"format": "mxfp8_e5m2", "dtype": "float16", "columnwise": True, "swizzle": True, "amax": True},
    {"dtype": "float32", "rowwise": False, "columnwise": True},
    {"format": "nvfp4", "amax": True, "swizzle": True},
    {"format": "nvfp4", "dtype": "float32", "amax": True},
    {"dbias": True},
    {"activation": "relu", "dtype": "float16"},
    {"activation": "srelu", "backward": True},
    {"activation": "silu", "dtype": "float32", "amax": True},
    {"activation": "qgelu", "backward": True, "dbias": True},
    {"activation": "gelu", "backward": True, "dbias": True, "columnwise": True},
]
COLUMNWISE = {"rowwise": False, "columnwise": True}
OPERATIONS = [
    ("quantize", "x data scale", {"activation": "swiglu"}),
    (
        "quantize",
        "x columnwise_data columnwise_scale amax",
        {"activation": "glu", "dtype": "float16", "track_amax": True, **COLUMNWISE},
    ),
    ("dequantize", "data scale out", {"swizzle": True}),
    (
        "dequantize",
        "columnwise_data columnwise_scale out",
        {"format": "mxfp8_e5m2", "dtype": "float32", **COLUMNWISE},
    ),
]


def python(*arguments, cwd=None, **variables):
    environment = {**os.environ, "CUTE_DSL_ARCH": "sm_90a", **variables}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("arch", [90, 100, 120, 121])
def test_compiles_to_native_functions_that_stay_in_registers(arch, tmp_path):
    script = f"""
import tvm_ffi
for variant in {VARIANTS}:
    assert type(factory(config({arch}, **variant))) is tvm_ffi.Function, variant
for name, arguments, options in {OPERATIONS}:
    kernel = factory(operation({arch}, name, arguments, **options))
    assert type(kernel) is tvm_ffi.Function, (name, options)
"""
    keep = {"CUTE_DSL_KEEP": "ptx", "CUTE_DSL_DUMP_DIR": str(tmp_path)}
    python("-c", PRELUDE + script, CUTE_DSL_ARCH=f"sm_{arch}a", **keep)
    kernels = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert len(kernels) == len(VARIANTS) + len(OPERATIONS)
    for ptx in kernels:
        assert f".target sm_{arch}a" in ptx
        assert ("st" if "dequantize" in ptx else "ld") + ".global.v4.b32" in ptx
        assert not re.search(r"\.local|\.shared", ptx)
        # A successor that is released early may read results before they are stored.
        assert "launch_dependents" not in ptx


def test_declines_what_it_cannot_serve():
    script = """
assert factory(config(0, device="cpu")) is None
assert factory(config(80)) is None
assert factory(config(90, "mxfp4")) is None
assert factory(config(90, "nvfp4", columnwise=True)) is None
assert factory(config(90, "nvfp4", activation="gelu")) is None
assert factory(config(90, activation="swiglu")) is None
assert "cutlass" not in sys.modules
assert factory(config(100, device="cuda:1")) is None
"""
    python("-c", PRELUDE + script)


def test_declines_options_and_arguments_that_it_does_not_know():
    script = """
cast, decode, swiglu = "x data scale", "data scale out", {"activation": "swiglu"}
for name, arguments, options in [
    ("quantize", cast, {"activation": "clamped_swiglu"}),
    ("quantize", cast, {"block_2d": True}),
    ("quantize", cast, {**swiglu, "scale_rounding": "floor"}),
    ("quantize", cast, {**swiglu, "format": "mxfp4"}),
    ("quantize", cast, {**swiglu, "columnwise": True}),
    ("quantize", cast + " row_factors", swiglu),
    ("quantize", "grad " + cast, {**swiglu, "backward": True}),
    ("quantize", cast, {**swiglu, "gate_interleave": 32}),
    ("quantize", cast, {**swiglu, "transpose": True}),
    ("quantize", cast + " weight rstd", {"norm": "rms"}),
    ("dequantize", decode, {"transpose": True}),
    ("dequantize", decode, {"grouped": True}),
    ("dequantize", decode, {"format": "mxfp4"}),
    ("dequantize", decode, {"rowwise": False, "columnwise": True}),
    ("dequantize", "data scale amax out", {}),
    ("activate", "x out", {**swiglu, "format": None}),
    ("swizzle", decode, {}),
]:
    assert factory(operation(90, name, arguments, **options)) is None, (name, arguments, options)
assert factory(operation(80, "dequantize", decode)) is None
assert "cutlass" not in sys.modules
"""
    python("-c", PRELUDE + script)


def test_threads_and_devices_share_one_compile():
    script = """
from concurrent.futures import ThreadPoolExecutor
configs = [config(90, device=f"cuda:{i}") for i in range(8)]
kernels = list(ThreadPoolExecutor(8).map(factory, configs))
assert kernels[0] is not None and all(kernel is kernels[0] for kernel in kernels)
"""
    python("-c", PRELUDE + script)


def test_a_failed_compile_is_named_and_can_be_replayed(tmp_path):
    script = """
import cutlass.cute

def broken(*arguments, **options):
    raise RuntimeError("")

cutlass.cute.compile = broken
try:
    factory(config(90, swizzle=True))
except RuntimeError as error:
    print(error)
"""
    message = python("-c", PRELUDE + script, MXCAST_DUMP_DIR=str(tmp_path))
    assert re.match(
        r"CuTeDSL \d+\.\d+\S* cannot compile mxfp8-bfloat16-rowwise-swizzle-sm_90", message
    )
    (dump,) = tmp_path.iterdir()
    assert str(dump) in message
    assert "in broken" in (dump / "log.txt").read_text()
    python("replay.py", cwd=dump, CUTE_DSL_ARCH="sm_100a")
    assert ".target sm_90a" in next(dump.glob("*.ptx")).read_text()


@pytest.mark.parametrize("switch", ["0", "1"])
def test_the_variable_alone_enables_the_backend(switch):
    script = """
import sys, numpy, mxcast
mxcast.quantize(numpy.ones((4, 32), "float32"), "mxfp8")
print("mxcast.cutedsl" in sys.modules, "cutlass" in sys.modules, mxcast.last_dispatch().reason)
"""
    output = python("-c", script, NVTE_ENABLE_CUTEDSL_QUANT_BACKEND=switch)
    backend_imported, compiler_imported, reason = output.split(maxsplit=2)
    assert backend_imported == str(switch == "1")
    assert ("declined" in reason) == (switch == "1"), reason
    # A CPU cast is declined before the compiler is needed.
    assert compiler_imported == "False"


def test_the_kernels_take_the_dispatchers_arguments():
    """A kernel checks its arguments and only then calls CUDA's runtime, which no fake serves."""
    script = """
import numpy as np, mxcast
from support.backends import assert_ran, built_in, values
from support.fake_gpu_arrays import on_gpu

def check(cast, *arguments, **options):
    cast(*arguments, **options)
    assert_ran("cuda", "cutedsl: its kernel for", "Cuda Runtime Error")

x = on_gpu(values(dtype=np.float16))
check(mxcast.quantize, x, "mxfp8_e5m2", columnwise=True, swizzle=True, track_amax=True)
check(mxcast.quantize, x, "nvfp4")
check(mxcast.quantize_backward, x, x, "mxfp8", activation="relu")
check(mxcast.quantize, x, "mxfp8", activation="swiglu")
check(mxcast.quantize, x, "mxfp8", activation="geglu", columnwise=True, track_amax=True)
q = built_in(mxcast.quantize, x, "mxfp8_e5m2", columnwise=True, swizzle=True)
check(mxcast.dequantize, q)
check(mxcast.dequantize, q, "float32", columnwise=True)
"""
    variables = {"NVTE_ENABLE_CUTEDSL_QUANT_BACKEND": "1", "CUTE_DSL_ARCH": "sm_90a"}
    backends.python(script, prefix=[backends.TESTS / "fake-cuda" / "run"], **variables)
