"""One process for each contender. All compile at once; then each has the GPU to itself in turn.

A fault on the device or a hang costs one cell: a new process takes over the rest.
"""

import itertools
import multiprocessing
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from . import table
from .cells import Cell, Results

COMPILE_SECONDS = 240
CELL_SECONDS = 20
#: A contender is given up once it has lost this many processes.
MOST_LOSSES = 4

# Workers are forks of a process that has imported PyTorch, so they start quickly.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


class Lost(Exception):
    """The process can do no more work."""


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def _serve(pipe: Connection, cells: list[Cell], device: str) -> None:
    """Sends the machine's name, and then answers each cell with seconds or with a message."""
    try:
        from .bench import Bench

        bench = Bench(device)
        bench.prepare(cells)
        pipe.send(bench.machine())
    except Exception as error:
        pipe.send(Lost(_describe(error)))
        return
    while cell := pipe.recv():
        try:
            pipe.send(bench.measure(cell))
        except Exception as error:
            pipe.send(_describe(error) if bench.is_healthy() else Lost(_describe(error)))


class Worker:
    """A process that measures `cells`, and its replacements."""

    def __init__(self, cells: list[Cell], device: str) -> None:
        self._cells, self._device, self._losses = cells, device, 0
        self._start(cells)

    def _start(self, prepare: list[Cell]) -> None:
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, prepare, self._device))
        self._process.start()
        theirs.close()

    def _receive(self, seconds: float) -> float | str:
        try:
            answer = self._pipe.recv() if self._pipe.poll(seconds) else Lost(f"{seconds} s passed")
        except (EOFError, ConnectionError):
            answer = Lost("the worker process died")
        if isinstance(answer, Lost):
            self.stop()
            self._losses += 1
            raise answer
        return answer

    def ready(self) -> str:
        """Waits for the compiles, and describes the machine if the process survived them."""
        try:
            return str(self._receive(COMPILE_SECONDS))
        except Lost as why:
            print(f"{self._cells[0].contender}, while compiling: {why}", file=sys.stderr)
            return ""

    def measure(self) -> Iterator[tuple[Cell, float | str]]:
        for cell in self._cells:
            yield cell, self._answer(cell)

    def _answer(self, cell: Cell) -> float | str:
        if self._losses == MOST_LOSSES:
            return f"not tried, after {MOST_LOSSES} processes were lost"
        try:
            if not self._process.is_alive():
                self._start([])
                self._receive(CELL_SECONDS)
            self._pipe.send(cell)
            return self._receive(CELL_SECONDS)
        except Lost as why:
            return str(why)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def run(cells_by_contender: list[list[Cell]], device: str, results: Results, path: Path) -> None:
    """Adds the cells to `results`. Each row is shown, and saved to `path`, when it is done."""
    start = time.monotonic()
    workers = [Worker(cells, device) for cells in cells_by_contender]
    try:
        for worker in workers:
            results.machine = worker.ready() or results.machine
        for worker in workers:
            for row, answers in itertools.groupby(worker.measure(), lambda pair: pair[0].row):
                done = dict(answers)
                results.cells |= done
                results.save(path)
                times = [table.microseconds(results, cell) for cell in done]
                print(f"[{time.monotonic() - start:3.0f} s] {row}:", *times, file=sys.stderr)
            worker.stop()
    finally:
        for worker in workers:
            worker.stop()
