"""Runs cells in worker processes. All compile at once; then each has the GPU to itself in turn.

A worker that dies, as after a fault on the device, costs one variant: another takes its place.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from . import host_cpp
from .results import Cell, Results, Timing
from .variants import Shape, Variant

HOST_SHAPE = (128, 128)
HOST_ROWS = [
    "torch.add(out=)",
    "mxfp8, out=",
    "mxfp8, allocating",
    "mxfp8 both swizzled, out=",
    "mxfp8 both swizzled, allocating",
    "mxfp8 dequantize, out=",
    "mxfp8 dequantize, allocating",
    "nvfp4 amax given, out=",
    "nvfp4 amax given, allocating",
    "nvfp4 own amax, out=",
    "nvfp4 own amax, allocating",
]
FIRST_CALLS = ["first call, empty cubin cache", "first call, warm cubin cache"]

#: The most processes that a contender's compiles are spread over.
PROCESSES = {"mxcast": 1, "cutedsl": 4, "compiled": 11, "eager": 1}
COMPILE_SECONDS = 900
CELL_SECONDS = 60

# Workers are forks of a process that has imported PyTorch, so they start quickly.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


def _serve(pipe: Connection, cells: list[Cell], device: str, environment: dict[str, str]) -> None:
    """Answers each cell with a timing or a message. A RuntimeError asks for a new process."""
    os.environ.pop("NVTE_ENABLE_CUTEDSL_BACKEND", None)
    os.environ.update({"NVTE_ENABLE_CUTEDSL_QUANT_BACKEND": "0", **environment})
    from .bench import Bench

    bench = Bench(device)
    try:
        bench.prepare(cells)
    except RuntimeError as error:
        pipe.send(error)
        return
    pipe.send(bench.machine())
    while cell := pipe.recv():
        try:
            pipe.send(bench.measure(cell))
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            pipe.send(message if bench.is_healthy() else RuntimeError(message))


class Worker:
    """A process that measures `cells`, and its replacements."""

    def __init__(self, cells: list[Cell], device: str, **environment: str) -> None:
        self.cells, self._device, self._environment = cells, device, environment
        self._start(cells)

    def _start(self, prepare: list[Cell]) -> None:
        self._pipe, theirs = _context.Pipe()
        arguments = (theirs, prepare, self._device, self._environment)
        self._process = _context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()

    def _receive(self, seconds: float) -> Timing | str | RuntimeError:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            return RuntimeError(f"no answer in {seconds} s")
        except (EOFError, ConnectionError):
            return RuntimeError("the worker process died")

    def _restart(self) -> str:
        self.stop()
        self._start([])
        machine = self._receive(CELL_SECONDS)
        if not isinstance(machine, str):
            raise SystemExit("The benchmark cannot start; it needs a GPU, PyTorch and mxcast.")
        return machine

    def ready(self) -> str:
        """Waits for the compiles, and describes the machine."""
        machine = self._receive(COMPILE_SECONDS)
        return machine if isinstance(machine, str) else self._restart()

    def measure(self) -> Iterator[tuple[Cell, Timing | str]]:
        """Each cell with its timing or its error. A variant that failed is not tried again."""
        failed = set()
        for cell in self.cells:
            if (cell.variant, cell.contender) in failed:
                continue
            self._pipe.send(cell)
            answer = self._receive(CELL_SECONDS)
            if not isinstance(answer, Timing):
                failed.add((cell.variant, cell.contender))
            yield cell, answer if isinstance(answer, Timing) else str(answer)
            if isinstance(answer, RuntimeError):
                self._restart()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _cells(variants: list[Variant], shapes: list[Shape], *contenders: str) -> list[Cell]:
    return [
        Cell(variant.name, shape, contender)
        for shape in shapes
        for contender in contenders
        for variant in variants
        if variant.fits(shape)
    ]


def _workers(
    variants: list[Variant], shapes: list[Shape], contenders: list[str], device: str, cache: str
) -> Iterator[Worker]:
    ours = ["mxcast"] if "mxcast" in contenders else []
    if set(contenders) != {"host"}:
        yield Worker(_cells(variants, shapes, "limit", *ours), device)
    if "host" in contenders:
        yield Worker([Cell(row, HOST_SHAPE, "host") for row in HOST_ROWS], device)
        for row in FIRST_CALLS:
            # The first of these fills the cache for the second. NVRTC has a cache of its own.
            cells = [Cell(row, HOST_SHAPE, "host")]
            yield Worker(cells, device, MXCAST_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
    for contender in ("cutedsl", "compiled", "eager"):
        served = [v for v in variants if (v.cutedsl if contender == "cutedsl" else v.torchao)]
        count = min(PROCESSES[contender], len(served), max((os.cpu_count() or 1) - 1, 1))
        for index in range(count if contender in contenders else 0):
            # The table holds mxcast against compiled torchao at every shape, the others at one.
            wanted = shapes if contender == "compiled" else shapes[:1]
            cells = _cells(served[index::count], wanted, contender)
            yield Worker(
                cells,
                device,
                NVTE_ENABLE_CUTEDSL_QUANT_BACKEND=str(int(contender == "cutedsl")),
                TORCHINDUCTOR_COMPILE_THREADS="1",
            )


def run(
    variants: list[Variant], shapes: list[Shape], contenders: list[str], device: str, path: Path
) -> Results:
    """Measures, shows progress, and keeps `path` up to date."""
    results, workers, start = Results(), [], time.monotonic()
    live = sys.stderr.isatty()

    def show(text: str) -> None:
        line = f"[{time.monotonic() - start:4.0f} s] {text}"
        print(f"\r\x1b[K{line}" if live else line, end="" if live else "\n", file=sys.stderr)

    with tempfile.TemporaryDirectory() as cache:
        try:
            workers.extend(_workers(variants, shapes, contenders, device, cache))
            show(f"compiling in {len(workers)} processes")
            for worker in workers:
                results.machine = worker.ready()
            total, shown = sum(len(worker.cells) for worker in workers), 0.0
            for worker in workers:
                for cell, answer in worker.measure():
                    if isinstance(answer, Timing):
                        results.timings[cell] = answer
                    else:
                        results.failures[cell] = answer
                    results.save(path)
                    if time.monotonic() - shown > (0.5 if live else 3):
                        rows, cols = cell.shape
                        done = f"{len(results.timings)}/{total}"
                        show(f"{done} {cell.contender}: {cell.variant}, {rows} x {cols}")
                        shown = time.monotonic()
                worker.stop()
            if "host" in contenders and device == "cuda":
                show("nvte_quantize from C++")
                host_cpp.measure(results)
            show("done" + "\n" * live)
        finally:
            results.save(path)
            for worker in workers:
                worker.stop()
    return results
