"""What `mxcast calibrate` and `mxcast evaluate` do without PyTorch, and the file of the first."""

import argparse
import codecs
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from mxcast.__main__ import main
from mxcast._commands.arguments import add_commands
from mxcast._commands.text_file import read_text

TEXT = "Zoë's café — 北京 😀\nsecond line\n\n"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_is_read_as_people_save_it(mark, encoding, ending, tmp_path):
    path = tmp_path / "text"
    path.write_bytes(mark + (TEXT * 20).replace("\n", ending).encode(encoding))
    assert read_text(path, 10_000) == TEXT * 20
    # Only the start is read, wherever that cuts a character or a line ending.
    for characters in range(3, 40):
        assert read_text(path, characters) == (TEXT * 20)[:characters]


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (" \r\n".encode("utf-16"), "is empty"),
        ("one\ncafé au lait".encode("latin-1"), "near line 2): save it as UTF-8"),
        (b"abc\0\0\0\0def", "it is not text"),
    ],
)
def test_files_without_text_are_refused(contents, reason, model, capsys):
    if contents is not None:
        (model / "text").write_bytes(contents)
    assert main(["evaluate", str(model), "--against", str(model), "--text", f"{model}/text"]) == 1
    message = capsys.readouterr().err
    assert reason in message and f"{model}/text" in message


def test_a_folder_without_a_model_is_refused(model, capsys):
    assert main(["calibrate", "Someone/Some-Model", "-o", "stats"]) == 1
    assert "hf download" in capsys.readouterr().err
    assert main(["evaluate", str(model.parent), "--against", str(model)]) == 1
    assert "has no config.json" in capsys.readouterr().err


def test_a_missing_pytorch_is_told_with_what_to_install(model, monkeypatch, capsys):
    for package in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, package, None)
    assert main(["calibrate", str(model), "-o", str(model / "stats")]) == 1
    assert "-m pip install torch 'transformers>=5.17'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["calibrate", "evaluate"])
def test_the_programs_help_has_pythons_options_and_defaults(command):
    commands = argparse.ArgumentParser().add_subparsers()
    add_commands(commands)
    parser, text = (
        commands.choices[command],
        subprocess.check_output(["mxcast", command, "-h"], text=True),
    )
    assert set(re.findall(r"^  .{4}(--\w+)", text, re.M)) == set(
        re.findall(r"--\w+", parser.format_help())
    )
    defaults = [str(parser.get_default(name)) for name in ("tokens", "window")]
    assert re.findall(r"\[default: (\w+)", text) == defaults


def test_the_program_hands_its_arguments_to_python():
    command = ["mxcast", "evaluate", "--tokens", "5", "a", "--against", "b"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "--tokens: '5' is not a whole number from 128" in done.stderr


def test_a_stored_calibration_is_still_read(tmp_path):
    stored, module = Path(__file__).parents[1] / "stored", "model.layers.0.mlp.down_proj"
    calibration = stored / "calibration-1.safetensors"
    options = ["--calibration", calibration, "--activations"]
    subprocess.run(
        ["mxcast", "convert", stored / "0.1.0/model", tmp_path / "w4a4", *options], check=True
    )
    with (
        safe_open(calibration, "np") as inputs,
        safe_open(tmp_path / "w4a4/model.safetensors", "np") as output,
    ):
        amax = inputs.get_tensor(f"{module}.weight.amax")
        assert output.get_tensor(f"{module}.input_global_scale") == pytest.approx(2688 / amax)
