"""Runs `mxcast calibrate` and `mxcast evaluate` in this process, on small generated models."""

import contextlib
import io
import json
import random
from unittest import mock

import tokenizers
import torch
import transformers as tf

from mxcast.__main__ import main

#: Each word is a token, and the token's number is in it.
WORDS = [f"w{index:03}" for index in range(128)]
SMALL = ["--tokens", 128, "--window", 16]


def _main(arguments):
    out, errors = io.StringIO(), io.StringIO()
    # The commands quieten transformers for good, which other tests must not inherit.
    quiet = {"set_verbosity_error": mock.DEFAULT, "disable_progress_bar": mock.DEFAULT}
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        mock.patch.multiple(tf.logging, **quiet),
    ):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), errors.getvalue()


def printed(*arguments):
    """The standard output and error of a command that must succeed."""
    status, out, errors = _main(arguments)
    assert status == 0, errors
    return out, errors


def run(*arguments, device="cpu"):
    return json.loads(printed(*arguments, "--device", device, "--json")[0])


def refusal(*arguments):
    status, out, errors = _main(arguments)
    assert (status, out) == (1, "")
    return errors.partition("error: ")[2]


def save(model, folder):
    """Saves a model with a tokenizer that begins each text with the token 1."""
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0])
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="w001 $A", special_tokens=[("w001", 1)]
    )
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="w001").save_pretrained(folder)
    return folder


def write_text(path, windows=8, size=16, words=range(3, 128)):
    """Writes a text, and returns the windows of tokens that a command should make of it."""
    chosen = random.Random(0).choices(words, k=windows * (size - 1))
    path.write_text(" ".join(WORDS[index] for index in chosen))
    return torch.nn.functional.pad(torch.tensor(chosen).view(windows, -1), (1, 0), value=1)
