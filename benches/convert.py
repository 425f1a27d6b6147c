"""Times `mxcast convert` beside llm-compressor, and measures the peak memory of both.

mxcast's time is its whole command, with the output synced to the disk. llm-compressor's is given
for its conversion call alone, and for its whole process. The limit reads the source, then writes
and syncs as many bytes as the output has, on one thread. The page cache is warm for all.

With --tensors it times `convert` and `check` on models of very many tiny tensors instead.

A child's peak memory includes this process's own, so it imports nothing large.
"""

import argparse
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = {"nvfp4": "NVFP4A16", "mxfp8": "MXFP8A16", "mxfp4": "MXFP4A16"}
WEIGHTS = "model.safetensors"
CHUNK = 1 << 20

DOWNLOAD = f"""
from huggingface_hub import snapshot_download
print(snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.txt", {WEIGHTS!r}]))
"""
PEER = """
import sys, time
from llmcompressor import model_free_ptq
start = time.perf_counter()
model_free_ptq(*sys.argv[1:], ignore=["lm_head", "model.embed_tokens"], device="cpu")
print(time.perf_counter() - start)
"""


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    last_line: str


def run(*command: object) -> Run:
    # What an earlier run left unwritten must not slow this one.
    os.sync()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{errors.read()}")
        cpu_seconds, lines = usage.ru_utime + usage.ru_stime, out.read().splitlines() or [""]
        return Run(seconds, cpu_seconds, usage.ru_maxrss * 1024 / 1e6, lines[-1])


def limit(source: Path, output: Path) -> float:
    """The seconds that the input and output alone take."""
    size, chunk = output.stat().st_size, bytearray(CHUNK)
    output.unlink()
    os.sync()
    start = time.perf_counter()
    with source.open("rb", buffering=0) as reader, output.open("wb", buffering=0) as writer:
        while reader.readinto(chunk):
            size -= writer.write(memoryview(chunk)[:size])
        os.fsync(writer.fileno())
    return time.perf_counter() - start


def enlarge(source: Path, folder: Path, factor: int) -> Path:
    """Repeats a model's layers until its one shard is `factor` times as large."""
    folder.mkdir()
    config = json.loads((source / "config.json").read_text())
    # Layers past this number would stay, as a multi-token predictor does.
    del config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    with (source / WEIGHTS).open("rb") as reader, (folder / WEIGHTS).open("wb") as writer:
        (length,) = struct.unpack("<Q", reader.read(8))
        tensors = json.loads(reader.read(length))
        tensors.pop("__metadata__", None)
        layers = {name: name.split(".", 3) for name in tensors if name.startswith("model.layers.")}
        depth = 1 + max(int(parts[2]) for parts in layers.values())

        def size(name: str) -> int:
            start, end = tensors[name]["data_offsets"]
            return end - start

        origins = {name: name for name in tensors}
        while sum(map(size, origins.values())) < factor * sum(map(size, tensors)):
            shift = depth * (1 + (len(origins) - len(tensors)) // len(layers))
            for name, (_, _, number, rest) in layers.items():
                origins[f"model.layers.{int(number) + shift}.{rest}"] = name
        header, end = {}, 0
        for name, origin in origins.items():
            header[name] = {**tensors[origin], "data_offsets": [end, end := end + size(origin)]}
        text = json.dumps(header).encode()
        writer.write(struct.pack("<Q", len(text)) + text)
        for origin in origins.values():
            reader.seek(8 + length + tensors[origin]["data_offsets"][0])
            for done in range(0, size(origin), CHUNK):
                writer.write(reader.read(min(CHUNK, size(origin) - done)))
    return folder


def many_tensors(folder: Path, experts: int) -> int:
    """Writes a model with the names and shards of DeepSeek-V3, and returns its tensors' number."""
    depth, shards = 61, 163
    attention = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    for layer in range(depth + 1):
        modules = [f"self_attn.{name}" for name in attention] + ["mlp.gate"] * (layer >= 3)
        mixture = ["mlp.shared_experts", *(f"mlp.experts.{e}" for e in range(experts))]
        for mlp in mixture if layer >= 3 else ["mlp"]:
            modules += [f"{mlp}.{name}_proj" for name in ("gate", "up", "down")]
        names += [f"model.layers.{layer}.{module}.weight" for module in modules]

    folder.mkdir()
    values, step = bytes(b for low in range(64) for b in (low, 0x3C)), -(-len(names) // shards)
    with (folder / "model.safetensors.index.json").open("w") as index:
        for shard in range(shards):
            own, file = names[shard * step : (shard + 1) * step], f"part-{shard}.safetensors"
            offsets = ([i * len(values), (i + 1) * len(values)] for i in range(len(own)))
            entries = ({"dtype": "BF16", "shape": [2, 32], "data_offsets": o} for o in offsets)
            header = json.dumps(dict(zip(own, entries, strict=True))).encode()
            (folder / file).write_bytes(struct.pack("<Q", len(header)) + header + values * len(own))
            index.write(", " if shard else '{"weight_map": {')
            index.write(json.dumps(dict.fromkeys(own, file))[1:-1])
        index.write("}}")
    config = {"model_type": "deepseek_v3", "num_hidden_layers": depth, "n_routed_experts": experts}
    (folder / "config.json").write_text(json.dumps(config))
    return len(names)


def measure_many_tensors(args: argparse.Namespace, folder: Path) -> None:
    print("| Tensors | convert | Its peak | check | Its peak |\n" + "|---" * 5 + "|")
    for experts in args.tensors or (256, 1024):
        source, output = folder / f"source-{experts}", folder / f"output-{experts}"
        cells = [str(many_tensors(source, experts))]
        convert = ("convert", source, output, "--force", "--ignore", "layers.?")
        for command in (convert, ("check", output)):
            runs = [run(args.mxcast, *command) for _ in range(args.repeats)]
            cells.append(f"{statistics.median(run.seconds for run in runs):.2f} s")
            cells.append(f"{max(run.peak_mb for run in runs):.0f} MB")
        print("| " + " | ".join(cells) + " |", flush=True)


def measure(args: argparse.Namespace, source: Path, format: str, output: Path, peer: bool) -> str:
    """One row of the table: median times and the largest peaks."""
    ours, limits, theirs = [], [], []
    for _ in range(args.repeats):
        ours.append(run(args.mxcast, "convert", source, output, "--format", format))
        limits.append(limit(source / WEIGHTS, output / WEIGHTS))
        shutil.rmtree(output)
        if peer:
            theirs.append(run(sys.executable, "-c", PEER, source, output, SCHEMES[format]))
            shutil.rmtree(output)
    seconds = statistics.median(run.seconds for run in ours)
    cells = [f"{(source / WEIGHTS).stat().st_size / 1e6:.0f} MB", format, f"{seconds:.3f} s"]
    cells += [f"{max(run.peak_mb for run in ours):.0f} MB", f"{statistics.median(limits):.3f} s"]
    if peer:
        step = statistics.median(float(run.last_line) for run in theirs)
        cells += [f"{step:.2f} s", f"{statistics.median(run.seconds for run in theirs):.1f} s"]
        cells += [f"{max(run.peak_mb for run in theirs):.0f} MB", f"{step / seconds:.1f}x"]
    return "| " + " | ".join(cells + ["not run"] * (9 - len(cells))) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mxcast", default="mxcast", help="the program to time")
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dir", default=".", help="a folder on the disk to use; 5 GB are needed")
    parser.add_argument("--tensors", nargs="*", type=int, metavar="EXPERTS", help="in a layer")
    args = parser.parse_args()

    if args.tensors is not None:
        with tempfile.TemporaryDirectory(dir=args.dir, prefix=".bench-convert-") as name:
            return measure_many_tensors(args, Path(name))

    source = Path(run(sys.executable, "-c", DOWNLOAD).last_line)
    print(f"{MODEL}, {len(os.sched_getaffinity(0))} cores, median of {args.repeats}\n")
    print(
        "| Source | Format | mxcast | Its peak | Limit "
        "| llm-compressor's conversion | Its process | Its peak | Conversion / mxcast |"
    )
    print("|---" * 9 + "|", flush=True)
    with tempfile.TemporaryDirectory(dir=args.dir, prefix=".bench-convert-") as name:
        folder = Path(name)
        for format in args.formats:
            print(measure(args, source, format, folder / "output", peer=True), flush=True)
        large = enlarge(source, folder / "large", 10)
        print(measure(args, large, args.formats[0], folder / "output", peer=False))


if __name__ == "__main__":
    main()
