"""mxcast in processes of its own: forked, or without its optional packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_forked_child_casts_the_same_bytes():
    script = """
import multiprocessing, numpy as np, mxcast
x = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)  # Enough for the threads.
def cast(_=None):
    return mxcast.quantize(x, "nvfp4").data.tobytes()
expected = cast()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(cast, range(4)) == [expected] * 4)
"""
    assert run("-c", script) == "True\n"


def test_numpy_alone_is_enough():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "cupy", "cutlass", "ml_dtypes"]))
import numpy as np, mxcast
q = mxcast.quantize(np.full(32, 3, np.float16), "mxfp8")
print(q.data.dtype, q.scale.dtype, mxcast.dequantize(q)[0])
try:
    mxcast.dequantize(q, "bfloat16")
except TypeError as error:
    print(error)
maps = open("/proc/self/maps").read()
print([name for name in ("libmxcast", "libcuda.so", "libnvrtc") if name in maps])
"""
    assert run("-c", script).splitlines() == [
        "uint8 uint8 3.0",
        "dtype is bfloat16, which NumPy lacks: pip install ml_dtypes",
        "['libmxcast']",
    ]


def test_a_gpu_tensor_without_a_usable_gpu_says_what_is_missing():
    script = """
import ctypes, numpy as np, mxcast

class OnTheGpu:
    '''Host memory that claims to be on a CUDA device. Nothing gets to read it.'''
    def __init__(self, *shape, dtype=np.uint8):
        self.array = np.zeros(shape, dtype)
    def __dlpack__(self, **keywords):
        capsule = self.array.__dlpack__()
        address = ctypes.pythonapi.PyCapsule_GetPointer
        address.restype, address.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int32.from_address(address(capsule, b"dltensor") + 8).value = 2
        return capsule

x = OnTheGpu(1, 32, dtype=np.float32)
for out in [mxcast.Quantized("mxfp8", (1, 32), data=OnTheGpu(1, 32), scale=OnTheGpu(1, 1)), None]:
    try:
        mxcast.quantize(x, "mxfp8", out=out)
    except (RuntimeError, TypeError) as error:
        print(type(error).__name__, error)
"""
    missing, foreign = run("-c", script, CUDA_VISIBLE_DEVICES="").splitlines()
    assert missing.startswith("RuntimeError") and ("driver" in missing or "device" in missing)
    assert foreign.startswith("TypeError") and "torch.from_dlpack" in foreign


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "nvfp4", "mxfp4"])
def test_the_demo_reports_each_format(format, demo_rows):
    cast, product = (row for row in demo_rows if row[0] == format)
    for _, backend, _, error, _, _ in cast, product:
        assert backend == "cpu"
        assert 1 < float(error.rstrip("%")) < 15


@pytest.fixture(scope="module")
def demo_rows():
    lines = run(EXAMPLES / "demo.py", "--size", "256", CUDA_VISIBLE_DEVICES="").splitlines()
    return [line.split() for line in lines if line]
