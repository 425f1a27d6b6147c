"""How a call is timed: as a CUDA graph, over enough distinct buffers to overflow the L2.

In a model, a cast follows another library's kernel and not another cast, whose tail it could
overlap. So a tiny PyTorch kernel goes before every call, of the limit and of the peers too, and the
time that this kernel takes in a graph of its own is subtracted.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

WORKING_SET_BYTES = 512 << 20
#: Small tensors do not fill the working set within this many calls. They are cold all the same,
#: because the L2 is flushed before each replay.
MAX_CALLS = 128
#: A graph repeats its calls until it takes about this long, which hides the cost of its launch.
GRAPH_SECONDS = 2e-3
REPLAYS = 7
#: The graph that times PyTorch's kernel alone has this many, so that it too is long.
NEIGHBOURS = 2048


def copies(bytes_per_call: int) -> int:
    """How many sets of buffers a call needs. With one, a call would find its input in the L2."""
    return min(max(math.ceil(WORKING_SET_BYTES / bytes_per_call), 2), MAX_CALLS)


class GraphTimer:
    """Times calls on the GPU. It makes a stream of its own current, since graphs need one.

    With `back_to_back` no PyTorch kernel goes between the calls.
    """

    def __init__(self, *, back_to_back: bool = False) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())
        self._flush = torch.zeros(WORKING_SET_BYTES // 8, device="cuda")
        self._graph: torch.cuda.CUDAGraph | None = None
        self._neighbour: Call = functools.partial(torch.zeros(1, device="cuda").add_, 1)
        if back_to_back:
            self._neighbour, self._neighbour_seconds = lambda: None, 0.0
        self._neighbour()

    @functools.cached_property
    def _neighbour_seconds(self) -> float:
        """Measured on first use, when this process has the GPU to itself."""
        return self._median(self._capture([lambda: None], NEIGHBOURS), REPLAYS) / NEIGHBOURS

    def __call__(self, calls: Sequence[Call]) -> float:
        """The median seconds per call. The calls have run before, and differ in their inputs."""
        neighbour = self._neighbour_seconds
        once = self._replay(self._capture(calls, 1), 2)[-1]
        rounds = min(math.ceil(GRAPH_SECONDS / once), MAX_CALLS // len(calls))
        graph = self._capture(calls, rounds)
        replays = REPLAYS if once < 10 * GRAPH_SECONDS else 3
        seconds = self._median(graph, replays) / (rounds * len(calls)) - neighbour
        if seconds <= 0:
            raise RuntimeError("the call is too short to tell from the kernel before it")
        return seconds

    def _median(self, graph: torch.cuda.CUDAGraph, replays: int) -> float:
        return statistics.median(self._replay(graph, 1 + replays)[1:])

    def _capture(self, calls: Sequence[Call], rounds: int) -> torch.cuda.CUDAGraph:
        # Each graph inherits the memory of the one before it, which saves seconds of cudaMalloc.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._graph.pool() if self._graph else None)
        try:
            # An output lives for a whole round, so that the allocator cannot hand it out again.
            outputs: list[object] = [None] * len(calls)
            for _ in range(rounds):
                for index, call in enumerate(calls):
                    outputs[index] = None
                    self._neighbour()
                    outputs[index] = call()
        finally:
            graph.capture_end()
        self._graph = graph
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
        event = functools.partial(torch.cuda.Event, enable_timing=True)
        spans = [(event(), event()) for _ in range(count)]
        for start, end in spans:
            self._flush.sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in spans]


def wall_clock(calls: Sequence[Call]) -> float:
    """The mean seconds that the host spends in a call."""
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) / len(calls)
