"""Fine-tunes a small model while it emulates NVFP4, exports it, and evaluates the checkpoint.

    python examples/finetune.py --format nvfp4 --mode weights --output smol-tuned

It runs on any GPU or on the CPU, and needs `transformers`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

import mxcast.torch

TEXT = (
    "The lighthouse at Verrow Point is kept by a heron named Odile. She winds the lamp at dusk, "
    "counts the herring boats as they come home, and writes their names in a green ledger."
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument(
        "--mode", default="training", choices=["weights", "activations", "training"]
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--output", help="a new folder for the checkpoint; by default none is kept")
    parser.add_argument("--text", help="a file to evaluate on; by default the model writes a text")
    parser.add_argument("--tokens", type=int, default=256, help="how many tokens to evaluate on")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids
    tokens = tokens.to(device)

    layers = mxcast.torch.emulate_linears(model, args.format, mode=args.mode, filter="convert")
    print(f"{len(layers)} layers emulate {args.format} ({args.mode})")

    optimizer = torch.optim.AdamW(model.train().parameters(), args.learning_rate, fused=True)
    for step in range(args.steps):
        loss = model(tokens, labels=tokens).loss
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = args.output or scratch
        mxcast.torch.export(model, folder)
        # The checkpoint quantizes weights alone, so in the mode "weights" the two losses are equal.
        exported = mxcast.torch.load_model(folder)
        print(f"trained: loss {model.eval()(tokens, labels=tokens).loss.item():.3f}")
        print(f"exported: loss {exported(tokens.cpu(), labels=tokens.cpu()).loss.item():.3f}")

        print("What training and rounding changed on other text:", flush=True)
        source = Path(cached_file(args.model, "config.json")).parent
        command = [sys.executable, "-m", "mxcast", "evaluate", folder, "--against", source]
        command += ["--tokens", str(args.tokens), *(["--text", args.text] if args.text else [])]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
