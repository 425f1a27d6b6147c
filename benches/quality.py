"""What each way of making an NVFP4 checkpoint loses, and what it costs, beside llm-compressor.

Every checkpoint is judged by the code of `mxcast evaluate`, on the same text: by default, prose
from the language reference that comes with Python. No method has seen that text. Those that need
data get the tokens that `mxcast calibrate` has the model write. Its time includes writing them,
and llm-compressor's does not. Times and peaks are those of whole processes.

Checkpoints and results stay in --dir, so a later run measures only the rows that are missing.
"""

import argparse
import json
import os
import pydoc_data.topics
import re
import subprocess
import sys
from pathlib import Path

from convert import Run, run

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FIRST_TOPICS = ["objects", "execmodel", "types"]
CALIBRATION_TOKENS, WINDOW = 4096, 256

# Each row's label, and the options of `mxcast convert`.
OURS = {
    "nearest": ("mxcast convert", []),
    "4over6": ("mxcast convert --four-over-six", ["--four-over-six"]),
    "search": ("mxcast convert --search", ["--search"]),
    "calibration": ("mxcast calibrate, convert --calibration", ["--calibration"]),
    "activations": ("the same with --activations (W4A4)", ["--activations", "--calibration"]),
}
THEIRS = {
    "default": "llm-compressor, default",
    "imatrix": "llm-compressor, observer nvfp4_expanded_imatrix",
    "gptq": "llm-compressor, GPTQ",
}
ROWS = [*OURS, *THEIRS]


def prose() -> str:
    """The reference's paragraphs, each once and on one line, without headings, lists and code."""
    topics = pydoc_data.topics.topics
    blocks = (block for topic in [*FIRST_TOPICS, *topics] for block in topics[topic].split("\n\n"))
    paragraphs = (" ".join(b.split()) for b in blocks if re.fullmatch(r"(?s)\w.*\.\s*", b))
    return "\n\n".join(dict.fromkeys(paragraphs))


# A child's peak memory includes this process's own. So all that imports PyTorch is a step, which
# runs in a process of its own.


def download(model: str) -> None:
    from huggingface_hub import snapshot_download

    print(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def write_tokens(source: str, file: str, device: str) -> None:
    import torch

    from mxcast._commands import models, windows

    with models.running():
        model = models.load(Path(source), torch.device(device), None)
        tokenizer, seed = windows.load_tokenizer(Path(source)), windows.SEEDS["calibrate"]
        written = windows.sample(model, tokenizer, CALIBRATION_TOKENS, WINDOW, seed)
    Path(file).write_text(json.dumps([window.tolist() for window in written]))


def compress(row: str, source: str, output: str, tokens: str, device: str) -> None:
    import llmcompressor

    if row == "default":
        ignore = ["lm_head", "model.embed_tokens"]
        llmcompressor.model_free_ptq(source, output, "NVFP4A16", ignore=ignore, device=device)
        return
    import transformers
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    if row == "imatrix":
        scheme.weights.observer = "nvfp4_expanded_imatrix"
    modifier = GPTQModifier if row == "gptq" else QuantizationModifier
    # As in `mxcast calibrate`, the CPU computes in float32.
    dtype = "float32" if device == "cpu" else "auto"
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    ids = json.loads(Path(tokens).read_text())
    llmcompressor.oneshot(
        model=model,
        recipe=modifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * WINDOW] * len(ids)}),
        num_calibration_samples=len(ids),
        max_seq_length=WINDOW,
        # Without this, the observer could be left without the inputs that it weights by.
        pipeline="sequential",
    )
    model.save_pretrained(output, save_compressed=True)


def judge(source: str, text: str, tokens: str, device: str, *checkpoints: str) -> None:
    """Writes each checkpoint's quality beside it. The source runs once for all of them."""
    import torch

    from mxcast._commands import evaluate, models, text_file, windows

    tokenizer = windows.load_tokenizer(Path(source))
    words = text_file.read_text(Path(text), 32 * int(tokens))
    chosen = windows.tokenize(words, tokenizer, int(tokens), WINDOW)
    if (count := sum(map(len, chosen))) < int(tokens):
        sys.exit(f"{text} has only {count} tokens")

    def predictions(folder: str):
        model = models.load(Path(folder), torch.device(device), None)
        return (models.predict(model, window) for window in chosen)

    with models.running():
        expected = list(predictions(source))
        for checkpoint in checkpoints:
            pairs = zip(expected, predictions(checkpoint), strict=True)
            scores = [evaluate.score(theirs, ours, ids) for (theirs, ids), (ours, _) in pairs]
            quality = evaluate.summarize(scores)._asdict()
            Path(f"{checkpoint}.quality").write_text(json.dumps(quality))


STEPS = {step.__name__: step for step in (download, write_tokens, compress, judge)}


def step(*arguments: object) -> list[str]:
    return [sys.executable, __file__, "step", *map(str, arguments)]


def once(record: Path, *command: object) -> Run:
    """Runs a command, unless an earlier run has left a record of it."""
    if not record.exists():
        record.write_text(json.dumps(vars(run(*command))))
    return Run(**json.loads(record.read_text()))


def make(row: str, source: Path, folder: Path, args: argparse.Namespace) -> list[Run]:
    """Makes a row's checkpoint, and returns the processes that this took."""
    output, record = folder / row, folder / f"{row}.run"
    if row in THEIRS:
        tokens = folder / "tokens.json"
        if row != "default" and not tokens.exists():
            subprocess.run(step("write_tokens", source, tokens, args.device), check=True)
        return [once(record, *step("compress", row, source, output, tokens, args.device))]
    options, runs = OURS[row][1], []
    if "--calibration" in options:
        statistics = folder / "statistics.safetensors"
        calibrate = ["calibrate", source, "-o", statistics, "--force", "--device", args.device]
        sizes = ["--tokens", CALIBRATION_TOKENS, "--window", WINDOW]
        runs.append(once(folder / "calibrate.run", args.mxcast, *calibrate, *sizes))
        options = [*options, statistics]
    return [*runs, once(record, args.mxcast, "convert", source, output, "--force", *options)]


def measure(model: str, args: argparse.Namespace) -> None:
    source = Path(run(*step("download", model)).last_line)
    folder = args.dir / model.rpartition("/")[2]
    folder.mkdir(exist_ok=True)
    runs = {row: make(row, source, folder, args) for row in args.rows}
    if new := [folder / row for row in runs if not (folder / f"{row}.quality").exists()]:
        text = args.dir / "text.txt"
        subprocess.run(step("judge", source, text, args.tokens, args.device, *new), check=True)

    results = {row: json.loads((folder / f"{row}.quality").read_text()) for row in runs}
    print(f"\n{model}, {args.tokens} tokens, {args.device}, {len(os.sched_getaffinity(0))} cores\n")
    print("| Method | KL | Perplexity | Top-1 agreement | Time | CPU time | Peak memory |")
    print("|---" * 7 + "|")
    print(f"| bf16 | 0 | {results[args.rows[0]]['source_perplexity']:.2f} | 100% | | | |")
    for row, own in runs.items():
        quality = results[row]
        cells = [
            THEIRS.get(row) or OURS[row][0],
            f"{quality['kl_divergence']:.3f} ± {quality['kl_standard_error']:.3f}",
            f"{quality['perplexity']:.2f}",
            f"{quality['top1_agreement']:.1%}",
            f"{sum(each.seconds for each in own):.1f} s",
            f"{sum(each.cpu_seconds for each in own):.1f} s",
            f"{max(each.peak_mb for each in own):.0f} MB",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["step"]:
        return STEPS[sys.argv[2]](*sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mxcast", default="mxcast", help="the program to time")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--text", type=Path, help="a text to judge on instead")
    parser.add_argument("--tokens", type=int, default=4096, help="how much of it to use")
    parser.add_argument("--device", default="cpu", help="where the models run")
    parser.add_argument("--dir", type=Path, default=Path("target/quality"), help="4 GB are needed")
    args = parser.parse_args()

    args.dir.mkdir(parents=True, exist_ok=True)
    text, words = args.dir / "text.txt", args.text.read_bytes() if args.text else prose().encode()
    count = args.dir / "tokens.txt"
    if text.exists() and (text.read_bytes(), count.read_text()) != (words, str(args.tokens)):
        for stale in args.dir.glob("*/*.quality"):
            stale.unlink()
    count.write_text(str(args.tokens))
    text.write_bytes(words)
    for model in args.models:
        measure(model, args)


if __name__ == "__main__":
    main()
