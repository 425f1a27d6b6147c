"""Chats with a model whose weights stay packed, on the GPU if there is one.

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --exclude 'onnx/*' --local-dir smol
    mxcast convert smol smol-chat
    python examples/chat.py smol-chat "Why is the sky blue?"

With no question it answers each line that you type. It needs `transformers`.
"""

import argparse
import sys
import time

import torch
from transformers import AutoTokenizer, TextStreamer

import mxcast.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a checkpoint, as `mxcast convert` writes")
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-tokens", type=int, default=200)
    args = parser.parse_args()

    model = mxcast.torch.load_model(args.folder, device=args.device)
    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    print(f"{model.get_memory_footprint() / 1e6:.0f} MB on {model.device}", file=sys.stderr)

    messages = []
    for question in args.questions or sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(model.device)
        start = time.perf_counter()
        output = model.generate(**prompt, max_new_tokens=args.max_tokens, streamer=streamer)
        answer = output[0, prompt["input_ids"].shape[1] :]
        print(f"{len(answer) / (time.perf_counter() - start):.0f} tokens/s", file=sys.stderr)
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


if __name__ == "__main__":
    main()
