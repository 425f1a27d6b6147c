"""`mxcast calibrate` and `mxcast evaluate` on the GPU, against the same on the CPU."""

import pytest
from safetensors.torch import load_file

from support import commands, models


def test_a_gpu_calibrates_and_evaluates_as_the_cpu_does(tmp_path):
    source, stats = (
        commands.save(models.generated("qwen3_moe"), tmp_path / "source"),
        tmp_path / "s",
    )
    commands.write_text(tmp_path / "text", windows=8, size=64)
    text, found = ["--text", tmp_path / "text", "--tokens", 512, "--window", 64], {}
    for device in ("cpu", "cuda"):
        commands.run("calibrate", source, "-o", stats, "--force", *text, device=device)
        found[device] = load_file(stats)[
            "model.layers.0.self_attn.o_proj.weight.mean_square"
        ].clone()
    assert models.error(found["cuda"], found["cpu"]) < 0.02

    # Here the model writes its own text.
    commands.run("calibrate", source, "-o", stats, "--force", *commands.SMALL, device="cuda")
    checkpoint = models.convert(source, tmp_path, "--calibration", stats, "--activations")
    for device in ("cpu", "cuda"):
        found[device] = commands.run(
            "evaluate", checkpoint, "--against", source, *text, device=device
        )
    for figure, tolerance in [("kl_divergence", 0.25), ("perplexity", 0.05)]:
        assert found["cuda"][figure] == pytest.approx(found["cpu"][figure], rel=tolerance)
