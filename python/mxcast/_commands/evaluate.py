"""`mxcast evaluate`: how far a checkpoint's predictions are from those of its source."""

import argparse
import json
from typing import NamedTuple

import torch
from torch import Tensor

from . import models, windows
from .console import Failure, Progress

#: The standard error rests on at least this many runs of tokens.
_FEWEST_RUNS = 8

#: How many tokens' logits are widened at once.
_ROWS = 64


class Quality(NamedTuple):
    kl_divergence: float
    """Of the checkpoint's predictions from the source's, in nats for each token."""
    kl_standard_error: float
    perplexity: float
    source_perplexity: float
    top1_agreement: float
    """The share of tokens for which both models have the same first choice."""


def run(args: argparse.Namespace, text: str | None) -> None:
    device = models.choose_device(args.device)
    with models.running():
        model = models.load(args.checkpoint, device, args.dtype)
        source = models.load(args.source, device, args.dtype)
        ours, theirs = (_kind(each) for each in (model, source))
        if ours != theirs:
            raise Failure(
                f"{args.checkpoint} is {ours}, and {args.source} is {theirs}: "
                "--against must be the model that the checkpoint was made from"
            )
        chosen = windows.choose(args, text, source)
        progress, scores = Progress("Evaluating", sum(map(len, chosen))), []
        for window in chosen:
            (expected, targets), (found, _) = (models.predict(m, window) for m in (source, model))
            for folder, logits in [(args.source, expected), (args.checkpoint, found)]:
                if not logits.amax(-1).isfinite().all():
                    raise Failure(f"{folder} computes NaN or infinity: it may be damaged")
            scores.append(score(expected, found, targets))
            progress.advance(len(window))
    quality = summarize(scores)
    if args.json:
        setting = {"text": args.text and str(args.text), "tokens": sum(map(len, chosen))}
        setting |= {"window": len(chosen[0]), "device": str(device)}
        print(json.dumps(quality._asdict() | setting, indent=2))
    else:
        print(f"{args.checkpoint} against its source, on {windows.describe(args, chosen)}:")
        print(_table(quality))


def _kind(model: torch.nn.Module) -> str:
    """What must agree for two models' predictions to be compared."""
    kind = "an encoder and decoder" if model.config.is_encoder_decoder else "a decoder"
    return f"{kind} with a vocabulary of {windows.vocabulary(model)}"


def score(expected: Tensor, found: Tensor, targets: Tensor) -> Tensor:
    """A row for each token: the divergence, both models' losses, and whether they agree."""
    rows = []
    for start in range(0, len(targets), _ROWS):
        run = slice(start, start + _ROWS)
        p, q = (logits[run].double().log_softmax(-1) for logits in (expected, found))
        # Some models rule tokens out with a logit of minus infinity.
        divergence = (p.exp() * (p - q)).where(p > -torch.inf, 0).sum(-1)
        losses = (-each.gather(1, targets[run, None])[:, 0] for each in (q, p))
        rows.append(torch.stack([divergence, *losses, p.argmax(-1) == q.argmax(-1)], 1))
    return torch.cat(rows).cpu()


def summarize(scores: list[Tensor]) -> Quality:
    """Averages the `score` of each window.

    Neighbouring tokens are alike, so the spread among tokens would make the standard error too
    small. It comes from the spread among runs of tokens, each about a window long.
    """
    rows = torch.cat(scores)
    runs = rows[:, 0].tensor_split(max(len(scores), _FEWEST_RUNS))
    error = torch.stack([run.mean() for run in runs]).std() / len(runs) ** 0.5
    divergence, loss, source_loss, agreement = rows.mean(0)
    return Quality(*map(float, (divergence, error, loss.exp(), source_loss.exp(), agreement)))


def _table(quality: Quality) -> str:
    divergence, error, perplexity, source_perplexity, agreement = quality
    change = perplexity / source_perplexity - 1
    return (
        f"  KL divergence    {divergence:.4f} (standard error {error:.4f})\n"
        f"  Perplexity       {perplexity:.2f} (source {source_perplexity:.2f}; {change:+.1%})\n"
        f"  Top-1 agreement  {agreement:.1%}"
    )
