"""The tokens that a model is run on, in windows: from the user's text, or written by the model."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..torch._load import text_stage
from .arguments import FEWEST_TOKENS
from .console import Failure, Progress

#: A checkpoint must not be judged on the text that it was calibrated with.
SEEDS = {"calibrate": 1, "evaluate": 2}

#: How many windows are written at once. This bounds the key-value cache.
_BATCH = 16

#: Of this many windows, one begins as a conversation, if the model has a template for that.
_CHAT_EVERY = 4


def choose(args: argparse.Namespace, text: str | None, model: Any) -> list[Tensor]:
    """The windows that a command's options ask for. Only the last may be shorter than the rest."""
    model = text_stage(model)
    config = model.config.get_text_config(decoder=True)
    size = min(args.window, args.tokens)
    if (limit := getattr(config, "max_position_embeddings", None) or 0) > 0:
        size = min(size, limit)
    tokenizer = load_tokenizer(args.source)
    if text is None:
        return sample(model, tokenizer, args.tokens, size, SEEDS[args.command])
    if tokenizer is None:
        raise Failure(f"{args.source} has no tokenizer, which --text needs")
    windows = tokenize(text, tokenizer, args.tokens, size)
    if (count := sum(map(len, windows))) < FEWEST_TOKENS - 1:
        raise Failure(
            f"{args.text} is too short: it has {count} tokens, and at least {FEWEST_TOKENS} are "
            "needed. Pass a longer text, or leave out --text"
        )
    if (largest := max(int(window.max()) for window in windows)) >= vocabulary(model):
        raise Failure(
            f"the tokenizer in {args.source} gives the token {largest}, and the model has only "
            f"{vocabulary(model)}: they do not belong together"
        )
    return windows


def describe(args: argparse.Namespace, windows: list[Tensor]) -> str:
    count = sum(map(len, windows))
    return f"{count} tokens " + (f"of {args.text}" if args.text else f"that {args.source} wrote")


def load_tokenizer(folder: Path) -> Any:
    """None if the folder has no tokenizer. transformers would make up an empty one."""
    if not any(any(folder.glob(name)) for name in ("tokenizer*", "vocab*", "*.model", "tekken*")):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise Failure(f"cannot load the tokenizer in {folder}: {error}") from error


def tokenize(text: str, tokenizer: Any, tokens: int, size: int) -> list[Tensor]:
    """Cuts the start of a text into windows, each of which begins as the model's texts do."""
    start, ids = _start(tokenizer), tokenizer(text, add_special_tokens=False).input_ids
    step = size - len(start)
    joined = [token for i in range(0, len(ids), step) for token in start + ids[i : i + step]]
    return _cut(torch.tensor(joined[:tokens], dtype=torch.int64), size)


def sample(model: Any, tokenizer: Any, tokens: int, size: int, seed: int) -> list[Tensor]:
    """Has the model write windows, drawing each token from its whole distribution."""
    generator, count = torch.Generator().manual_seed(seed), -(-tokens // size)
    openings = _openings(model, tokenizer, count, generator)
    progress, batches = Progress("Writing text", count * size), []
    for first in range(0, count, _BATCH):
        batch = [opening[: size // 2] for opening in openings[first : first + _BATCH]]
        batches.append(_write(model, batch, size, generator, progress))
    return _cut(torch.cat(batches).flatten()[:tokens], size)


def _cut(ids: Tensor, size: int) -> list[Tensor]:
    """A last token by itself is dropped, since nothing follows it that could be predicted."""
    return [window for window in ids.split(size) if len(window) > 1]


def vocabulary(model: Any) -> int:
    return int(text_stage(model).get_input_embeddings().weight.shape[0])


def _start(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before every text, if it has one."""
    first = tokenizer("a").input_ids[:1]
    return [tokenizer.bos_token_id] if first == [tokenizer.bos_token_id] else []


def _openings(model: Any, tokenizer: Any, count: int, generator: Any) -> list[list[int]]:
    """Most windows open with a random token, so that each is about something else."""
    start, known, chat = [], vocabulary(model), None
    if tokenizer is not None:
        start, known, chat = _start(tokenizer), min(known, tokenizer.vocab_size), _chat(tokenizer)
    firsts = torch.randint(known, (count,), generator=generator).tolist()
    return [chat if chat and i % _CHAT_EVERY == 0 else [*start, t] for i, t in enumerate(firsts)]


def _chat(tokenizer: Any) -> list[int] | None:
    """The tokens of a conversation, up to where the user's first message begins."""
    mark = "\ue000"
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
    except Exception:  # There is no template, or it is a program that wants other arguments.
        return None
    ids: list[int] = tokenizer(text.partition(mark)[0], add_special_tokens=False).input_ids
    return ids


def _write(
    model: Any, openings: list[list[int]], size: int, generator: Any, progress: Progress
) -> Tensor:
    """`generate` runs any kind of model and cache, and leaves the choice of tokens to `draw`."""

    def draw(ids: Tensor, logits: Tensor) -> Tensor:
        cumulative = logits.double().softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise Failure(f"{model.name_or_path} computes NaN or infinity: it may be damaged")
        # The numbers come from the CPU, so that a seed means the same on every device.
        chance = torch.rand(len(ids), 1, dtype=torch.float64, generator=generator)
        chosen = (cumulative[:, :-1] <= chance.to(logits.device)).sum(-1)
        for row, opening in enumerate(openings):
            if ids.shape[1] < len(opening):
                chosen[row] = opening[ids.shape[1]]
        progress.advance(len(ids))
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    firsts = torch.tensor([opening[:1] for opening in openings], device=model.device)
    progress.advance(len(firsts))
    # The model's own settings would stop a window early, and add penalties.
    own, start = model.generation_config, model.generation_config.decoder_start_token_id
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start)
    try:
        written = model.generate(
            input_ids=firsts,
            attention_mask=torch.ones_like(firsts),
            max_new_tokens=size - 1,
            logits_processor=transformers.LogitsProcessorList([draw]),
        )
    finally:
        model.generation_config = own
    return written.cpu()
