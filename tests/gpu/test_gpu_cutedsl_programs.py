"""Whole programs that reach registered kernels: the two examples, and the doctor."""

import re
import shutil
import subprocess
import sys

from support.embedding import EXAMPLES, run_host, run_swiglu_and_dequantize


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cuda_flags():
    """Where nvcc finds the runtime's headers and library."""
    assert shutil.which("nvcc"), "this test needs the CUDA toolkit's nvcc on PATH"
    plan = subprocess.run(["nvcc", "--dryrun", "none.cu"], capture_output=True, text=True).stderr
    folders = dict.fromkeys(re.findall(r'"(-[IL][^"]+)"', plan))
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-pthread"]


def test_cpp_reaches_the_cutedsl_kernels(tmp_path):
    backends, output = run_host(tmp_path, cuda_flags())
    assert backends == ["cutedsl", "cuda"], output


def test_cpp_reaches_the_cutedsl_kernels_of_the_general_protocol():
    backends, output = run_swiglu_and_dequantize("cuda")
    assert backends == ["cutedsl", "cuda"] * 2, output


def test_the_triton_example_passes_the_trial_and_is_chosen():
    output = python(EXAMPLES / "triton_backend.py")
    assert "backend='triton'" in output, output


def test_the_doctor_tests_the_backend():
    output = python("-m", "mxcast", "doctor")
    assert re.search(r"cutedsl backend on cuda:0: \d+ kernels give the CPU's bytes", output), output
