"""The CPU benchmark: mxcast beside a copy and eager torchao, all with the same threads.

    python benches/cpu.py
    python benches/cpu.py --threads 4 --variants 'nvfp4' --no-torchao

The input is normally distributed bf16, and mxcast writes into outputs that it is given. Each time
is the best of several calls. A rate counts the input, the data and the scales once each (the input
twice if NVFP4 computes its amax), and a copy's counts what it reads and what it writes. A norm
is timed beside PyTorch's followed by our cast, and the search beside the cast without it.
"""

import argparse
import functools
import os
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path

import torch
from gpu_suite import peer
from gpu_suite.inputs import Inputs
from gpu_suite.variants import VARIANTS, Shape, Variant

import mxcast

Call = Callable[[], object]

#: These must reach `COPY_SHARE` of a copy's rate, and `LEAD` times eager torchao's.
TARGETED = ("mxfp8 rowwise", "nvfp4 rowwise", "nvfp4 rowwise own amax")
COPY_SHARE, LEAD = 0.6, 15
NAMES = (
    *TARGETED,
    "mxfp4 rowwise",
    "mxfp8 rowwise swizzled",
    "nvfp4 rowwise swizzled",
    "mxfp8 rowwise f32",
    "mxfp8 columnwise",
    "mxfp8 both",
    "nvfp4 both",
    "mxfp8 swiglu rowwise",
    "nvfp4 recipe own amax",
    "mxfp8 dequantize",
    "nvfp4 dequantize",
    "mxfp8 dequantize columnwise",
)

#: Casts that do more than a plain one. The words of a name say what, and NVFP4 is given its amax.
FUSED = (
    "mxfp8 rms norm",
    "mxfp8 rms norm residual",
    "mxfp8 layer norm",
    "nvfp4 rms norm",
    "nvfp4 rms norm residual",
    "nvfp4 search",
    "nvfp4 search importance",
    "mxfp4 search",
)

#: Ten times the elements may take this many times as long, and this many more bytes.
MOST_SLOWDOWN, MOST_MEMORY = 12, 16 << 20


def best(*calls: Call, rounds: int = 5, repeats: int = 4) -> list[float]:
    """The least seconds of each call. They take turns, so that they meet the same machine."""

    def seconds(call: Call) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    turns = [[min(seconds(call) for _ in range(repeats)) for call in calls] for _ in range(rounds)]
    return [min(times) for times in zip(*turns, strict=True)]


def marked(text: str, short: bool) -> str:
    return "!" * short + text


def scaling(shape: Shape) -> None:
    """Casts a matrix and one ten times as tall. The process's peak memory cannot be reset, so this
    runs first, and frees nothing until it ends."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    rows, cols = shape
    tall, kept = torch.randn(10 * rows, cols, dtype=torch.bfloat16), []
    print(f"\n{'ten times the rows':<28}{'ms':>9}{'tall ms':>9}{'ratio':>9}", end="")
    print(f"{'extra MiB':>11}{'tall extra':>12}")
    for format in ("mxfp8", "nvfp4"):
        calls, extras = [], []
        for x in (tall[:rows], tall):
            before = resident()
            q = mxcast.quantize(x, format)
            extras.append(max(peak() - before - q.data.nbytes - q.scale.nbytes, 0))
            calls.append(functools.partial(mxcast.quantize, x, format, out=q))
        kept += calls
        short, long = best(*calls, repeats=2)
        ratio = marked(f"{long / short:.1f}", long / short > MOST_SLOWDOWN)
        small, large = (marked(f"{extra / 2**20:.1f}", extra > MOST_MEMORY) for extra in extras)
        print(f"{format:<28}{short * 1e3:9.1f}{long * 1e3:9.1f}{ratio:>9}{small:>11}{large:>12}")


def our_call(variant: Variant, x: torch.Tensor, options: dict) -> Call:
    q = mxcast.quantize(x, variant.format, **options)
    if variant.call == "dequantize":
        return functools.partial(mxcast.dequantize, q, out=mxcast.dequantize(q))
    return functools.partial(mxcast.quantize, x, variant.format, out=q, **options)


def torchao_call(variant: Variant, x: torch.Tensor, options: dict) -> Call:
    quantize = peer.quantizer(variant)
    if variant.call == "dequantize":
        amax = x.abs().max().float()
        return functools.partial(peer.dequantizer(variant), *quantize(x, amax)[0], amax)
    return functools.partial(quantize, x, options.get("amax"))


def speeds(variants: list[Variant], shape: Shape, with_torchao: bool) -> None:
    inputs = Inputs("cpu")
    source, copy = inputs.matrices("bfloat16", [shape])[0], torch.zeros(shape, dtype=torch.bfloat16)
    print(f"\n{'variant':<28}{'ms':>9}{'GB/s':>9}{'copy':>9}{'share':>9}", end="")
    print(f"{'torchao ms':>12}{'lead':>9}" * with_torchao)
    for variant in variants:
        ((x,),), options = inputs.operands(variant, shape, 1), inputs.options(variant, shape)
        copying, ours = best(lambda: copy.copy_(source), our_call(variant, x, options))
        if (backend := mxcast.last_dispatch().backend) != "cpu":
            raise RuntimeError(f"{backend} ran instead of the CPU backend")
        rate, limit = variant.bytes(shape) / ours, 2 * source.nbytes / copying
        targeted = variant.name in TARGETED
        share = marked(f"{rate / limit:.0%}", targeted and rate / limit < COPY_SHARE)
        row = f"{variant.name:<28}{ours * 1e3:9.1f}{rate / 1e9:9.1f}{limit / 1e9:9.1f}{share:>9}"
        if with_torchao and variant.torchao:
            (theirs,) = best(torchao_call(variant, x, options), rounds=1, repeats=3)
            lead = marked(f"{theirs / ours:.0f}x", targeted and theirs / ours < LEAD)
            row += f"{theirs * 1e3:12.0f}{lead:>9}"
        print(row, flush=True)


def norm_calls(
    words: list[str], x: torch.Tensor, cast: Callable[..., object], options: dict
) -> list[Call]:
    """The norm with its cast, and the same work as separate calls. Both update the residual."""
    format, kind = words[:2]
    weight = torch.randn(x.shape[1], dtype=x.dtype)
    residual = torch.randn_like(x) if "residual" in words else None
    options = {"norm": kind, "residual": residual, "residual_out": residual, **options}
    fused = functools.partial(mxcast.quantize_norm, x, weight, format, **options)
    normalise = getattr(torch.nn.functional, f"{kind}_norm")

    def unfused() -> object:
        summed = x if residual is None else residual.add_(x)
        return cast(normalise(summed, weight.shape, weight, eps=1e-6))

    return [functools.partial(fused, out=fused()), unfused]


def fused_speeds(names: list[str], shape: Shape) -> None:
    x = torch.randn(shape, dtype=torch.bfloat16)
    print(f"\n{'variant':<28}{'ms':>9}{'M values/s':>12}{'plain ms':>10}{'unfused ms':>12}")
    for name in names:
        words = name.split()
        options = {"amax": 6.0} if words[0] == "nvfp4" else {}
        cast = functools.partial(mxcast.quantize, format=words[0], **options)
        plain = functools.partial(cast, out=cast(x))
        if "norm" in words:
            calls = norm_calls(words, x, plain, options)
        else:
            importance = torch.rand(shape[1]) if "importance" in words else None
            search = functools.partial(cast, x, search=True, importance=importance)
            calls = [functools.partial(search, out=search())]
        alone, ours, *unfused = best(functools.partial(plain, x), *calls, repeats=2)
        row = f"{name:<28}{ours * 1e3:9.1f}{x.numel() / ours / 1e6:12.0f}{alone * 1e3:10.1f}"
        print(row + "".join(f"{seconds * 1e3:12.1f}" for seconds in unfused), flush=True)


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{found[1] if found else os.uname().machine} ({torch.backends.cpu.get_cpu_capability()})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-v", "--variants", type=re.compile, default="", help="a regular expression for names")
    add("-s", "--shape", type=int, nargs=2, default=(8192, 8192), metavar=("ROWS", "COLS"))
    add("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--no-torchao", action="store_true", help="leave out the slow half of the run")
    add("--no-scaling", action="store_true", help="leave out the matrix ten times as tall")
    args = parser.parse_args()
    shape = tuple(args.shape)
    variants = [VARIANTS[name] for name in NAMES if args.variants.search(name)]
    fused = [name for name in FUSED if args.variants.search(name)]
    if not variants and not fused:
        parser.error(f"--variants matches none of: {', '.join(NAMES + FUSED)}")
    if min(shape) < 1 or shape[0] % 32 or shape[1] % 64:
        parser.error(f"--shape is {shape}: it must be multiples of 32 and of 64")
    if args.threads < 1:
        parser.error(f"--threads is {args.threads}: it must be at least 1")

    os.environ["MXCAST_NUM_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)
    print(f"{processor()}, {args.threads} threads, PyTorch {torch.__version__}")
    print(f"{shape[0]} x {shape[1]} values. ! marks a missed target.", flush=True)
    if not args.no_scaling:
        scaling(shape)
    if variants:
        speeds(variants, shape, not args.no_torchao)
    if fused:
        fused_speeds(fused, shape)


if __name__ == "__main__":
    main()
