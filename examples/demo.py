"""Casts a matrix to each format, and multiplies by it without widening it.

It runs on the GPU if CuPy or PyTorch finds one, and otherwise on the CPU.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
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


class Row(NamedTuple):
    q: mxcast.Quantized
    backend: str
    error: float
    call: Callable[[], object]
    bytes_moved: int


def cast(machine: Machine, values: np.ndarray) -> Iterator[Row]:
    w = machine.upload(values)
    for format in FORMATS:
        q = mxcast.quantize(w, format)
        backend = mxcast.last_dispatch().backend
        error = relative_error(machine.download(mxcast.dequantize(q)), values)
        again = partial(mxcast.quantize, w, format, out=q)
        yield Row(q, backend, error, again, values.nbytes + q.nbytes)


def multiply(machine: Machine, token: np.ndarray, values: np.ndarray) -> Iterator[Row]:
    x, w = machine.upload(token), machine.upload(values)
    # Unlike `@`, einsum starts no threads that would spin while the calls are timed.
    exact = np.einsum("mk,nk->mn", token.astype(np.float32), values)
    for format in FORMATS:
        q = mxcast.quantize(w, format)
        y = mxcast.linear(x, q)
        backend = mxcast.last_dispatch().backend
        error = relative_error(machine.download(y), exact)
        yield Row(q, backend, error, partial(mxcast.linear, x, q, out=y), q.nbytes)


def show(machine: Machine, title: str, rows: Iterator[Row], timed: bool) -> None:
    heading = f"{'format':12}{'backend':9}{'MiB':>7}{'error':>8}"
    print(f"\n{title}\n{heading}" + (f"{'ms':>9}{'GB/s':>9}" if timed else ""))
    for row in rows:
        line = f"{row.q.format:12}{row.backend:9}{row.q.nbytes / 2**20:7.1f}{row.error:8.1%}"
        if timed:
            seconds = seconds_per_call(machine, row.call)
            line += f"{seconds * 1e3:9.3f}{row.bytes_moved / seconds / 1e9:9.1f}"
        print(line)


def main() -> None:
    machine = find_machine()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=machine.size, help="rows and columns")
    parser.add_argument("--no-times", action="store_true", help="show only sizes and errors")
    arguments = parser.parse_args()
    size, timed = arguments.size, not arguments.no_times

    random = np.random.default_rng(0)
    values = random.standard_normal((size, size), np.float32)
    token = random.standard_normal((1, size)).astype(machine.token_dtype)
    print(f"w is {size} x {size} float32 ({values.nbytes / 2**20:.1f} MiB) on {machine.name}")
    show(machine, "The cast: q = mxcast.quantize(w, format)", cast(machine, values), timed)
    products = multiply(machine, token, values)
    show(machine, "One token times the packed matrix: mxcast.linear(x, q)", products, timed)
    print("\nThe error is RMS, relative to the result in float32.")
    if timed:
        print("GB/s counts a cast's input and output once, and a product's packed matrix.")


if __name__ == "__main__":
    main()
