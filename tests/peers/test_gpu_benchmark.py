"""The GPU benchmark, rehearsed on the CPU: every row runs, and saved results read back."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benches" / "gpu.py"


def run(*arguments):
    return subprocess.run([sys.executable, BENCHMARK, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    done = run("--rehearse", "-s", "128x256", "-c", "mxcast", "eager", "host", "-o", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder, done.stdout


def test_every_variant_has_a_row(rehearsal):
    names = run("--list").stdout.splitlines()
    rows = [line.split("  ")[0] for line in rehearsal[1].splitlines()]
    assert names and set(names) <= set(rows)


@pytest.mark.parametrize(
    ("variant", "per_element"),
    [
        ("mxfp8 rowwise", 2 + 1 + 1 / 32),
        ("mxfp8 dequantize", 2 + 1 + 1 / 32),
        ("nvfp4 recipe own amax", 2 * 2 + 2 * (1 / 2 + 1 / 16)),
        ("nvfp4 rowwise own amax", 2 * 2 + 1 / 2 + 1 / 16),
        ("nvfp4 row-scaled own amax", 2 + 1 / 2 + 1 / 16),
        ("nvfp4 both row-scaled own amax", 2 * 2 + 2 * (1 / 2 + 1 / 16)),
        ("mxfp8 swiglu rowwise", 2 + (1 + 1 / 32) / 2),
        ("nvfp4 rmsnorm row-scaled residual", 3 * 2 + 1 / 2 + 1 / 16),
        ("mxfp8 dbias both", 2 + 2 * (1 + 1 / 32)),
        ("mxfp8 MoE epilogue", 2 + 1 + 2 * (1 + 1 / 32)),
    ],
)
def test_the_fewest_bytes_are_counted(rehearsal, variant, per_element):
    timings = json.loads((rehearsal[0] / "gpu.json").read_text())["timings"]
    counted = {(row["variant"], row["contender"]): row["bytes"] for row in timings}
    assert counted[variant, "mxcast"] == 128 * 256 * per_element


def test_saved_results_give_the_same_report(rehearsal, tmp_path):
    folder, table = rehearsal
    assert run("--load", folder / "gpu.json", "-o", tmp_path).stdout == table
    for name in ("gpu.md", "gpu.svg"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_a_run_is_compared_with_an_earlier_one(tmp_path):
    def saved(name, seconds):
        cell = {"variant": "mxfp8 rowwise", "shape": [128, 256], "bytes": 900}
        timings = [cell | {"contender": c, "seconds": s} for c, s in seconds.items()]
        (tmp_path / name).write_text(
            json.dumps({"machine": "", "timings": timings, "failures": []})
        )
        return tmp_path / name

    old, new = saved("old", {"limit": 9, "mxcast": 10}), saved("new", {"limit": 8, "mxcast": 10})
    done = run("--load", new, "--against", old, "--no-chart", "-o", tmp_path)
    assert done.stdout.split()[-5:] == ["128x256", "mxcast", "90.0%", "80.0%", "-10.0"]
    assert not (tmp_path / "gpu.svg").exists()


def test_a_backend_that_did_not_run_is_a_failure(tmp_path):
    done = run("--rehearse", "-s", "128x256", "-v", "e5m2", "-c", "cutedsl", "-o", tmp_path)
    assert done.returncode == 1
    assert "cpu ran instead of cutedsl" in done.stdout
