"""Casts a matrix to each format, and multiplies by it without widening it.

It runs on the GPU if CuPy or PyTorch finds one, and otherwise on the CPU.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import mxcast

FORMATS = ("mxfp8", "mxfp8_e5m2", "nvfp4", "mxfp4")


class Machine(NamedTuple):
    name: str
    size: int
    token_dtype: type = np.float32
    upload: Callable[[np.ndarray], Any] = np.asarray
    download: Callable[[Any], np.ndarray] = np.asarray
    wait: Callable[[], None] = lambda: None


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def find_machine() -> Machine:
    if (cupy := optional("cupy")) and cupy.cuda.is_available():
        runtime = cupy.cuda.runtime
        name = runtime.getDeviceProperties(0)["name"].decode()
        return Machine(
            name, 8192, np.float16, cupy.asarray, cupy.asnumpy, runtime.deviceSynchronize
        )
    if (torch := optional("torch")) and torch.cuda.is_available():
        return Machine(
            torch.cuda.get_device_name(),
            8192,
            np.float16,
            lambda array: torch.from_numpy(array).cuda(),
            lambda tensor: tensor.cpu().numpy(),
            torch.cuda.synchronize,
        )
    return Machine("the CPU", 4096)


def seconds_per_call(machine: Machine, call: Callable[[], object]) -> float:
    """The median of five batches of calls."""
    calls, batches = 10, []
    for _ in range(5):
        machine.wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        machine.wait()
        batches.append((time.perf_counter() - start) / calls)
    return statistics.median(batches)


def relative_error(result: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def show_heading(title: str) -> None:
    print(f"\n{title}\n{'format':12}{'backend':9}{'MiB':>7}{'error':>8}{'ms':>9}{'GB/s':>9}")


def show_row(q: mxcast.Quantized, error: float, seconds: float, bytes_moved: int) -> None:
    print(
        f"{q.format:12}{mxcast.last_dispatch().backend:9}{q.nbytes / 2**20:7.1f}{error:8.1%}"
        f"{seconds * 1e3:9.3f}{bytes_moved / seconds / 1e9:9.1f}"
    )


def cast(machine: Machine, values: np.ndarray) -> list[mxcast.Quantized]:
    show_heading("The cast, mxcast.quantize(w, format)")
    w, packed = machine.upload(values), []
    for format in FORMATS:
        q = mxcast.quantize(w, format)
        packed.append(q)
        error = relative_error(machine.download(mxcast.dequantize(q)), values)
        seconds = seconds_per_call(machine, partial(mxcast.quantize, w, format, out=q))
        show_row(q, error, seconds, values.nbytes + q.nbytes)
    return packed


def multiply(
    machine: Machine, token: np.ndarray, values: np.ndarray, packed: list[mxcast.Quantized]
) -> None:
    show_heading("One token times the packed matrix, mxcast.linear(x, q)")
    x, exact = machine.upload(token), np.einsum("mk,nk->mn", token.astype(np.float32), values)
    for q in packed:
        y = mxcast.linear(x, q)
        error = relative_error(machine.download(y), exact)
        seconds = seconds_per_call(machine, partial(mxcast.linear, x, q, out=y))
        show_row(q, error, seconds, q.nbytes)


def main() -> None:
    machine = find_machine()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=machine.size, help="rows and columns")
    size = parser.parse_args().size

    random = np.random.default_rng(0)
    values = random.standard_normal((size, size), np.float32)
    token = random.standard_normal((1, size)).astype(machine.token_dtype)
    print(f"{size} x {size} float32 ({values.nbytes / 2**20:.1f} MiB) on {machine.name}")
    multiply(machine, token, values, cast(machine, values))
    print("\nThe error is RMS, relative to the result in float32. GB/s counts a cast's input and")
    print("output once, and a product's packed matrix.")


if __name__ == "__main__":
    main()
