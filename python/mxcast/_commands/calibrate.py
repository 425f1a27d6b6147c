"""`mxcast calibrate`: runs a model, and records the inputs of its linear layers."""

import argparse
import json
import os
import shlex
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from ..torch._declared import Refusal
from . import calibration_file, models, statistics, windows
from .console import Failure, Progress, say


def run(args: argparse.Namespace, text: str | None) -> None:
    output, device = args.output, models.choose_device(args.device)
    _check_output(output, args.force)
    with models.running():
        model = models.load(args.source, device, args.dtype)
        chosen = windows.choose(args, text, model)
        watched, tokens = statistics.watch(model), sum(map(len, chosen))
        progress = Progress("Calibrating", tokens)
        for window in chosen:
            models.predict(model, window)
            progress.advance(len(window))
    watched, unseen = statistics.settle(watched)
    try:
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".mxcast-") as staging:
            draft = Path(staging, "draft")
            weights = calibration_file.write(draft, args.source, model, watched)
            draft.replace(output)
    except Refusal as why:
        raise Failure(f"cannot read {args.source}: {why}") from why
    except (OSError, SafetensorError) as error:
        raise Failure(f"cannot write {output}: {error}") from error

    if args.json:
        summary = {"output": str(output), "text": args.text and str(args.text), "tokens": tokens}
        summary |= {"device": str(device), "weights": weights, "unseen_experts": unseen}
        print(json.dumps(summary, indent=2))
    else:
        convert = ["mxcast", "convert", str(args.source), "DST", "--calibration", str(output)]
        print(f"Wrote {output}: the inputs of {weights} weights")
        print(f"Text: {windows.describe(args, chosen)}\nNext: {shlex.join(convert)}")
    if unseen:
        lines = [f"  {bank}: {', '.join(map(str, experts))}" for bank, experts in unseen.items()]
        message = "these experts saw no token, and got safe values; more --tokens may reach them:"
        say("warning", "\n".join([message, *lines]))


def _check_output(path: Path, force: bool) -> None:
    """Refuses before the model runs, and never gives up a file that is not a calibration."""
    if not path.parent.is_dir():
        raise Failure(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise Failure(f"cannot write {path}: the folder {path.parent} is not writable")
    if not os.path.lexists(path):
        return
    if not (path.is_file() and calibration_file.is_calibration(path)):
        raise Failure(f"{path} exists, and is no calibration: remove it, or choose another name")
    if not force:
        raise Failure(f"{path} exists: pass --force to replace it")
