"""Turns a cell into calls, and times them."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import mxcast

from . import host, streaming, timing
from .inputs import Inputs
from .results import Cell, Timing
from .timing import Call
from .variants import VARIANTS, Variant

#: Shapes are run-time arguments of mxcast's kernels, so a small one compiles them.
WARMUP_SHAPE = (256, 256)


class Bench:
    """The state of one worker process."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._inputs = Inputs(device)
        self._time = timing.GraphTimer() if device == "cuda" else timing.wall_clock
        self._limits: dict[int, Timing] = {}
        self._compiled: dict[str, Callable[..., Any]] = {}

    def machine(self) -> str:
        name = torch.cuda.get_device_name() if self._device == "cuda" else "CPU rehearsal"
        return f"{name}, PyTorch {torch.__version__}"

    def prepare(self, cells: list[Cell]) -> None:
        """Compiles what the cells need. An error is left for `measure` to meet and report."""

        def attempt(call: Call) -> None:
            with contextlib.suppress(Exception):
                call()

        mxcast_calls = []
        for cell in cells:
            if cell.contender == "compiled":
                attempt(lambda cell=cell: self._calls(cell, 1)[0]())
                self._release_memory()
        for cell in dict.fromkeys(cell._replace(shape=WARMUP_SHAPE) for cell in cells):
            if cell.contender in ("mxcast", "cutedsl"):
                attempt(lambda cell=cell: mxcast_calls.extend(self._calls(cell, 1)))
        self.synchronize()
        # NVRTC compiles in parallel. CuTeDSL is Python, and gets processes instead.
        threads = 1 if any(cell.contender == "cutedsl" for cell in cells) else None
        with ThreadPoolExecutor(threads) as pool:
            pool.map(attempt, mxcast_calls)
        self.synchronize()

    def _release_memory(self) -> None:
        """Workers compile side by side, and torchao's temporaries would fill the GPU."""
        self._inputs = Inputs(self._device)
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.get_device_module(self._device).synchronize()

    def is_healthy(self) -> bool:
        """Whether work can go on after an error. A fault or a broken capture outlasts its cell."""
        with contextlib.suppress(RuntimeError):
            self._time([functools.partial(torch.randn, 1, device=self._device)])
            return True
        return False

    def measure(self, cell: Cell) -> Timing:
        if cell.contender == "host":
            (x,) = self._inputs.matrices("bfloat16", [cell.shape])
            return Timing(host.seconds(cell.variant, x))
        variant = VARIANTS[cell.variant]
        if cell.contender == "limit":
            return self._limit(variant.limit_bytes(cell.shape))
        moved = variant.bytes(cell.shape)
        calls = self._calls(cell, self._copies(moved))
        calls[0]()
        seconds = self._time(calls)
        backend = {"mxcast": self._device, "cutedsl": "cutedsl"}.get(cell.contender)
        if backend and (dispatch := mxcast.last_dispatch()).backend != backend:
            raise RuntimeError(f"{dispatch.backend} ran instead of {backend}: {dispatch.reason}")
        return Timing(seconds, moved)

    def _copies(self, moved: int) -> int:
        return timing.copies(moved) if self._device == "cuda" else 2

    def _limit(self, moved: int) -> Timing:
        if moved not in self._limits:
            threads = -(-moved // streaming.BYTES_PER_THREAD)
            matrices = self._inputs.matrices("bfloat16", [(threads, 16)] * self._copies(moved))
            words = [x.view(torch.int32) for x in matrices]
            if not torch.equal(streaming.stream(words[0]), streaming.expected(words[0])):
                raise RuntimeError("the streaming kernel did not move every byte")
            seconds = self._time([functools.partial(streaming.stream, x) for x in words])
            self._limits[moved] = Timing(seconds, threads * streaming.BYTES_PER_THREAD)
        return self._limits[moved]

    def _calls(self, cell: Cell, copies: int) -> list[Call]:
        variant = VARIANTS[cell.variant]
        operands = self._inputs.operands(variant, cell.shape, 1 if variant.reads_a_cast else copies)
        operands *= copies // len(operands)  # Casts of one matrix are distinct all the same.
        options = self._inputs.options(variant, cell.shape)
        if variant.call == "quantize_norm":
            weight = self._inputs.weight(variant, cell.shape)
            operands = [[x, weight, *residual] for x, *residual in operands]
        if cell.contender in ("compiled", "eager"):
            function, operands = self._torchao(variant, operands, options.get("amax"))
            if cell.contender == "compiled":
                function = self._compile(variant.name, function)
            return [functools.partial(function, *tensors) for tensors in operands]

        call = getattr(mxcast, variant.call)
        if variant.reads_a_cast:
            casts = [mxcast.quantize(x, variant.format, **options) for (x,) in operands]
            return [functools.partial(call, q) for q in casts]
        if variant.format != "bf16":
            options["format"] = variant.format
        if options.pop("residual", False):
            return [functools.partial(call, x, w, residual=r, **options) for x, w, r in operands]
        return [functools.partial(call, *xs, **options) for xs in operands]

    def _torchao(
        self, variant: Variant, operands: list[list[Any]], amax: torch.Tensor | None
    ) -> tuple[Callable[..., Any], list[list[Any]]]:
        from . import peer  # The other contenders run without torchao.

        quantize = peer.quantizer(variant)
        if variant.call == "quantize_norm":
            return peer.norm_quantizer(variant), [[amax, *tensors] for tensors in operands]
        if variant.call != "dequantize":
            return quantize, [[x, amax] for (x,) in operands]
        amax = torch.tensor(6.0, device=self._device)
        return peer.dequantizer(variant), [[*quantize(x, amax)[0], amax] for (x,) in operands]

    def _compile(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Specialised for each shape, which is torchao at its fastest."""
        if name not in self._compiled:
            torch._dynamo.config.recompile_limit = 256
            backend = "inductor" if self._device == "cuda" else "eager"
            self._compiled[name] = torch.compile(
                function, fullgraph=True, dynamic=False, backend=backend
            )
        return self._compiled[name]
