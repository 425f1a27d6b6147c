"""The CPU benchmark of `mxcast.linear`, beside PyTorch in bf16 and f32 with the same threads.

    python benches/linear_cpu.py
    python benches/linear_cpu.py --threads 4 -f nvfp4 -m 1 256

Each time is the median over calls that go round 256 MiB of distinct weights, as a model's layers
do, so no weight waits in a cache. The contenders take turns, so that they meet the same machine.
"""

import argparse
import functools
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from linear_suite.cells import FORMATS
from linear_suite.contenders import bytes_per_weight

import mxcast

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
WORKING_SET_BYTES = 256 << 20
MOST_COPIES = 64
ROUNDS, ROUND_SECONDS = 5, 0.05

Product = Callable[[torch.Tensor], torch.Tensor]


def products(weight: torch.Tensor, format: str) -> Iterator[Product]:
    """An endless round of products, each with a copy of the weight to itself."""
    size = DTYPES[format].itemsize if format in DTYPES else bytes_per_weight(format)
    copies = range(min(math.ceil(WORKING_SET_BYTES / (size * weight.numel())), MOST_COPIES))
    if format in DTYPES:
        weights = [{"weight": weight.to(DTYPES[format], copy=True)} for _ in copies]
    else:
        weights = [{"w": mxcast.quantize(weight, format)} for _ in copies]
    function = torch.nn.functional.linear if format in DTYPES else mxcast.linear
    return itertools.cycle([functools.partial(function, **each) for each in weights])


def timed_round(products: Iterator[Product], x: torch.Tensor) -> list[float]:
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        next(products)(x)
        times.append(time.perf_counter() - start)
    return times


def check(product: Product, x: torch.Tensor, values: torch.Tensor) -> None:
    y, expected = product(x), x.float() @ values.T
    if (backend := mxcast.last_dispatch().backend) != "cpu":
        raise RuntimeError(f"{backend} ran instead of the CPU backend")
    if not (y - expected).abs().max() <= 2**-7 * expected.abs().max():
        raise ArithmeticError("the result is not the product of x and the dequantized weights")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-f", "--formats", nargs="+", choices=FORMATS, default=FORMATS)
    add("-s", "--shape", type=int, nargs=2, default=(8192, 4096), metavar=("N", "K"))
    add("-m", "--tokens", type=int, nargs="+", default=(1, 16, 256))
    add("-x", "--dtypes", nargs="+", choices=DTYPES, default=["bf16"], help="of mxcast's x")
    add("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    os.environ["MXCAST_NUM_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)

    n, k = args.shape
    weight = torch.randn(n, k, dtype=torch.bfloat16) * 0.02
    rounds = {format: products(weight, format) for format in (*DTYPES, *args.formats)}
    rows = [(name, name) for name in DTYPES] + list(itertools.product(args.formats, args.dtypes))
    print(f"{torch.backends.cpu.get_cpu_capability()}, {args.threads} threads, ", end="")
    print(f"PyTorch {torch.__version__}, {n} x {k} weights")
    print("tokens  weights  x           ms  lead over the faster of PyTorch's")
    for tokens in args.tokens:
        x = {name: torch.randn(tokens, k, dtype=dtype) for name, dtype in DTYPES.items()}
        for format, dtype in rows[len(DTYPES) :]:
            values = mxcast.dequantize(mxcast.quantize(weight, format), "float32")
            check(next(rounds[format]), x[dtype], values)
        times: dict[tuple[str, str], list[float]] = {row: [] for row in rows}
        for _, (format, dtype) in itertools.product(range(ROUNDS), rows):
            times[format, dtype] += timed_round(rounds[format], x[dtype])
        medians = {row: statistics.median(each) for row, each in times.items()}
        theirs = min(medians[name, name] for name in DTYPES)
        for (format, dtype), seconds in medians.items():
            lead = "" if format in DTYPES else f"  {theirs / seconds:.2f}"
            print(f"{tokens:6}  {format:<9}{dtype:<5}{seconds * 1e3:9.2f}{lead}", flush=True)


if __name__ == "__main__":
    main()
