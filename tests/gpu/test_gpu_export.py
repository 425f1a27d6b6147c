"""A model that is trained under emulation on the GPU, and exported from there."""

import torch

import mxcast
import mxcast.torch
from support import models


def test_training_on_the_gpu_ends_in_the_checkpoint_that_the_cpu_would_write(tmp_path):
    model, ids = models.generated("qwen3_moe", num_experts=4).float().cuda(), models.IDS.cuda()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for mode in ("activations", "weights", "weights"):
        mxcast.torch.emulate_linears(model, "nvfp4", mode=mode, filter="convert")
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]

    mxcast.torch.export(model, tmp_path / "gpu")
    assert mxcast.last_dispatch().backend == "cuda"
    mxcast.torch.export(model.cpu(), tmp_path / "cpu")
    from_gpu, from_cpu = (models.dequantized(tmp_path / device) for device in ("gpu", "cpu"))
    torch.testing.assert_close(from_gpu, from_cpu, rtol=0, atol=0)
    models.assert_computes_as(mxcast.torch.load_model(tmp_path / "gpu"), model)
