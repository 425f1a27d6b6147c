"""The benchmarks of `linear`, rehearsed small and on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

BENCHES = Path(__file__).parents[2] / "benches"


def run(script, arguments, *more):
    command = [sys.executable, BENCHES / script, *arguments.split(), *more]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_peer_that_cannot_run_costs_only_its_own_cells(tmp_path):
    selection = "-f nvfp4 -s 128x256 16x128x64 -m 1 5"
    done = run("linear.py", f"--rehearse {selection} -o", tmp_path)
    assert done.returncode == 1 and "FAILED humming nvfp4 128x256" in done.stdout, done.stderr
    cells = json.loads((tmp_path / "linear.json").read_text())["cells"]
    timed = [cell["contender"] for cell in cells if isinstance(cell["result"], float)]
    assert timed == ["mxcast"] * 4 + ["read"] * 4 + ["cublas"] * 4
    assert (
        run("linear.py", f"{selection} -c --load", tmp_path / "linear.json").stdout == done.stdout
    )


def test_the_lead_is_over_the_best_peer_and_not_over_cublas(tmp_path):
    times = {
        "mxcast": [2, 2],
        "humming": [4, 32],
        "other": [6, 16],
        "read": [1, 1],
        "cublas": [1, 1],
    }
    cells = [
        {"contender": name, "format": "nvfp4", "shape": [8, 32], "tokens": tokens, "result": time}
        for name, row in times.items()
        for tokens, time in zip((1, 16), row, strict=True)
    ]
    (tmp_path / "saved.json").write_text(json.dumps({"machine": "", "cells": cells}))
    report = run("linear.py", "-s 8x32 -c --load", tmp_path / "saved.json").stdout
    assert "4.00 times the best peer as a geometric mean of 2 cells, 2.00 at least" in report


def test_decoding():
    done = run("decode.py", "--rehearse -b 2")
    assert done.returncode == 0, done.stderr
    wide, packed = (line.split() for line in done.stdout.splitlines()[-2:])
    assert (wide[0], wide[-1], packed[0], packed[-1]) == ("bf16", "100.0%", "nvfp4", "50.3%")


def test_the_cpu_benchmark():
    done = run("linear_cpu.py", "-s 64 64 -m 2 -f mxfp4 -t 1")
    assert done.returncode == 0, done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[2:]] == ["bf16", "f32", "mxfp4"]
