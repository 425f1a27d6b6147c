"""Turns a cell into calls, checks their result, and times them."""

import contextlib
import functools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from gpu_suite import timing

import mxcast

from . import reading
from .cells import EXPERTS_PER_TOKEN, Cell, Shape
from .contenders import LIBRARIES, Batch, Call, bytes_per_weight, cast

#: The calls of one graph read this much of distinct weights, so none finds its own in the L2.
WORKING_SET_BYTES = 256 << 20
#: The largest error, as a share of the largest result. Partial sums in bf16 stay within it.
TOLERANCE = 2**-6
#: Large products, the check's among them, leave the GPU slower for a while, likely through its
#: power limit. Each cell waits this long first, so that it does not pay for the one before.
REST_SECONDS = 0.1


class Bench:
    """The state of one worker process, which serves one contender."""

    def __init__(self, device: str) -> None:
        self._device = device
        on_gpu = device == "cuda"
        self._time = timing.GraphTimer(back_to_back=True) if on_gpu else timing.wall_clock
        self._row = ""
        self._copies: list = []

    def machine(self) -> str:
        name = torch.cuda.get_device_name() if self._device == "cuda" else "CPU rehearsal"
        return f"{name}, PyTorch {torch.__version__}"

    def prepare(self, cells: list[Cell]) -> None:
        """Compiles every cell's kernel, in parallel. An error is left for `measure` to report."""
        calls = []
        for cell in cells:
            if cell.contender in ("mxcast", "humming"):
                with contextlib.suppress(Exception):
                    calls += self._calls(cell, self._batch(cell), 1)
        self._synchronize()

        def attempt(call: Call) -> None:
            with contextlib.suppress(Exception):
                call()

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pool.map(attempt, calls)
        self._synchronize()

    def is_healthy(self) -> bool:
        """Whether work can go on after an error. A fault or a broken capture outlasts its cell."""
        with contextlib.suppress(RuntimeError):
            self._time([functools.partial(torch.randn, 1, device=self._device)])
            return True
        return False

    def measure(self, cell: Cell) -> float:
        """The median seconds of a call."""
        batch = self._batch(cell)
        in_use = 1 if batch.counts is None else int(batch.counts.count_nonzero())
        read = math.ceil(in_use * math.prod(cell.shape[-2:]) * bytes_per_weight(cell.format))
        copies = min(max(math.ceil(WORKING_SET_BYTES / read), 2), timing.MAX_CALLS)
        copies = copies if self._device == "cuda" else 2
        if cell.contender == "read":
            return self._read(read, copies)
        calls = self._calls(cell, batch, copies)
        y = calls[-1]()
        if cell.contender == "mxcast" and (ran := mxcast.last_dispatch()).backend != self._device:
            raise RuntimeError(f"{ran.backend} ran instead of {self._device}: {ran.reason}")
        self._check(cell, batch, y)
        return self._time_after_rest(calls)

    def _time_after_rest(self, calls: list[Call]) -> float:
        self._synchronize()
        time.sleep(REST_SECONDS)
        return self._time(calls)

    def _synchronize(self) -> None:
        torch.get_device_module(self._device).synchronize()

    def _normal(self, shape: Shape, seed: int) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=self._device)

    def _weight(self, shape: Shape) -> torch.Tensor:
        return self._normal(shape, 0).mul_(0.02)

    def _batch(self, cell: Cell) -> Batch:
        """The same for every contender. Each token picks its experts uniformly at random."""
        *experts, _, k = cell.shape
        if not experts:
            return Batch(self._normal((cell.tokens, k), 1), None)
        scores = torch.rand(cell.tokens, *experts, generator=torch.Generator().manual_seed(2))
        chosen = scores.topk(min(EXPERTS_PER_TOKEN, *experts)).indices.flatten()
        counts = chosen.bincount(minlength=experts[0]).to(self._device, torch.int32)
        return Batch(self._normal((len(chosen), k), 1), counts)

    def _calls(self, cell: Cell, batch: Batch, copies: int) -> list[Call]:
        """Calls that share their input, and each have a copy of the weight to themselves."""
        if self._row != cell.row:
            self._row, self._copies = cell.row, []
        if missing := range(len(self._copies), copies):
            weight = self._weight(cell.shape)
            self._copies += [LIBRARIES[cell.contender](weight, cell.format) for _ in missing]
        return [copy.call(batch) for copy in self._copies[:copies]]

    def _check(self, cell: Cell, batch: Batch, y: torch.Tensor) -> None:
        """Compares `y` with a float32 product of the dequantized weights."""
        weight, x = self._weight(cell.shape), batch.x.float()
        if cell.format != "bf16":
            weight = mxcast.dequantize(cast(weight, cell.format), "float32")
        if batch.counts is None:
            expected = x @ weight.float().T
        else:
            pairs = zip(x.split(batch.counts.tolist()), weight, strict=True)
            expected = torch.cat([rows @ w.float().T for rows, w in pairs if len(rows)])
        error = float((y - expected).abs().max() / expected.abs().max())
        if not error <= TOLERANCE:
            raise ArithmeticError(f"the result is off by {error:.2g} of its largest value")

    def _read(self, count: int, copies: int) -> float:
        words = math.ceil(count / reading.BYTES_PER_BLOCK) * reading.BYTES_PER_BLOCK // 4
        buffers = torch.empty(copies, words, dtype=torch.int32, device=self._device).random_()
        if (reading.partial_sums(buffers[0]).sum() - buffers[0].sum()) % 2**32:
            raise ArithmeticError("the reading kernel did not read every byte")
        calls: list[Call] = [functools.partial(reading.partial_sums, each) for each in buffers]
        return self._time_after_rest(calls)
