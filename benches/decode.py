"""Decoding with a generated model of Llama-3-8B's shapes, in bf16 and packed.

    python benches/decode.py
    python benches/decode.py -f nvfp4 mxfp4 mxfp8 -b 1 16

The model is laid out as a serving engine's is: q, k and v are one layer, and so are gate and up.
A step is one CUDA graph, from the token to the next token, over a full cache. The packed model is
the same code after `quantize_linears`; its embedding and its head stay in bf16. Memory is the most
that PyTorch held while decoding, with the cache.
"""

import argparse
import statistics
import sys
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mxcast.torch


class Sizes(NamedTuple):
    layers: int = 32
    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256

    @property
    def head(self) -> int:
        return self.hidden // self.heads


REHEARSAL = Sizes(layers=2, hidden=128, inner=256, heads=4, kv_heads=2, vocabulary=512)
STEPS, ROUNDS = 16, 5


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.attention_norm = nn.RMSNorm(sizes.hidden, eps=1e-5)
        self.qkv_proj = nn.Linear(
            sizes.hidden, sizes.hidden + 2 * sizes.kv_heads * sizes.head, False
        )
        self.o_proj = nn.Linear(sizes.hidden, sizes.hidden, False)
        self.mlp_norm = nn.RMSNorm(sizes.hidden, eps=1e-5)
        self.gate_up_proj = nn.Linear(sizes.hidden, 2 * sizes.inner, False)
        self.down_proj = nn.Linear(sizes.inner, sizes.hidden, False)

    def forward(self, x: Tensor, cache: Tensor, slot: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`cache` is [keys and values, batch, heads, positions, size], and `slot` the oldest."""
        batch, heads, kv_heads, size = len(x), self.sizes.heads, self.sizes.kv_heads, cos.shape[-1]
        qkv = self.qkv_proj(self.attention_norm(x)).view(batch, -1, size)
        qk = qkv[:, : heads + kv_heads]
        torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin, out=qk)
        cache.index_copy_(3, slot, qkv[:, heads:].view(batch, 2, -1, 1, size).transpose(0, 1))
        # The query heads that share their keys act as the rows of one query.
        q = qkv[:, :heads].view(batch, kv_heads, -1, size)
        attended = F.scaled_dot_product_attention(q, *cache)
        x = x + self.o_proj(attended.reshape(batch, -1))
        gate, up = self.gate_up_proj(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down_proj(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.embed_tokens = nn.Embedding(sizes.vocabulary, sizes.hidden)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.hidden, eps=1e-5)
        self.lm_head = nn.Linear(sizes.hidden, sizes.vocabulary, False)


def generated(sizes: Sizes, device: str) -> Model:
    with torch.device("meta"):
        model = Model(sizes).bfloat16()
    model.to_empty(device=device)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 0.02) if parameter.ndim == 2 else parameter.fill_(1)
    return model


class Decoder:
    """The state of a batch of sequences. Each new token takes the place of the oldest."""

    def __init__(self, model: Model, batch: int, context: int) -> None:
        sizes, like = model.sizes, model.lm_head.weight
        self._model, self._context = model, context
        self._tokens = torch.arange(batch, device=like.device)
        self._position = torch.tensor([context], device=like.device)
        shape = (sizes.layers, 2, batch, sizes.kv_heads, context, sizes.head)
        self._caches = like.new_empty(shape).normal_()
        self._frequencies = 5e5 ** -(torch.arange(0, 1, 2 / sizes.head, device=like.device))

    def step(self) -> Tensor:
        """Chooses the next tokens, and returns their logits."""
        x = self._model.embed_tokens(self._tokens)
        angles, slot = self._position * self._frequencies, self._position % self._context
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        cos, sin = torch.cat([cos, cos]), torch.cat([-sin, sin])
        for layer, cache in zip(self._model.layers, self._caches, strict=True):
            x = layer(x, cache, slot, cos, sin)
        logits = self._model.lm_head(self._model.norm(x))
        torch.argmax(logits, -1, out=self._tokens)
        self._position += 1
        return logits


def measure(model: Model, batch: int, context: int, device: str) -> tuple[float, int]:
    """The median seconds of a step, and the most bytes held."""
    decoder, on_gpu = Decoder(model, batch, context), device == "cuda"
    step, logits = decoder.step, decoder.step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = decoder.step()
        step = graph.replay
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / STEPS)
    if not (logits.isfinite().all() and logits.std() > 0):
        raise ArithmeticError("the model's logits are not finite, or are all the same")
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    return statistics.median(times[1:]), torch.cuda.max_memory_allocated() if on_gpu else weights


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-f", "--formats", nargs="+", choices=("nvfp4", "mxfp4", "mxfp8"), default=["nvfp4"])
    add("-b", "--batches", type=int, nargs="+", default=[1], help="sequences decoded together")
    add("--context", type=int, default=512, help="the tokens that each sequence attends to")
    add("--rehearse", action="store_true", help="try the benchmark itself, small and on the CPU")
    args = parser.parse_args()
    sizes, device = (REHEARSAL, "cpu") if args.rehearse else (Sizes(), "cuda")

    machine = "CPU rehearsal" if args.rehearse else torch.cuda.get_device_name()
    print(f"{machine}, PyTorch {torch.__version__}, {args.context} tokens of context")
    print("weights  batch  ms a step  tokens a second  speed-up      GiB  memory")
    baseline = {}
    for format in ["bf16", *args.formats]:
        model = generated(sizes, device)
        if format != "bf16":
            mxcast.torch.quantize_linears(model, format)
        for batch in args.batches:
            seconds, memory = measure(model, batch, args.context, device)
            wide_seconds, wide_memory = baseline.setdefault(batch, (seconds, memory))
            print(
                f"{format:<7}{batch:7}{seconds * 1e3:11.2f}{batch / seconds:17.0f}"
                f"{wide_seconds / seconds:10.2f}{memory / 2**30:9.2f}{memory / wide_memory:8.1%}",
                flush=True,
            )
        del model
    return 0


if __name__ == "__main__":
    sys.exit(main())
