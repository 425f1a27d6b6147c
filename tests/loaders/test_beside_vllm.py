"""mxcast works in the environment that vLLM's pins make."""

from importlib.metadata import requires, version

import pytest
import torch
from packaging.requirements import Requirement

import mxcast


@pytest.mark.parametrize("package", ["mxcast", "vllm"])
def test_the_requirements_are_met(package):
    requirements = [Requirement(line) for line in requires(package)]
    needed = [r for r in requirements if r.marker is None or r.marker.evaluate({"extra": ""})]
    assert "apache-tvm-ffi" in {r.name for r in needed}
    assert not [r for r in needed if not r.specifier.contains(version(r.name), prereleases=True)]


def test_vllm_decodes_a_cast():
    from vllm.model_executor.layers.quantization.utils.mxfp8_utils import dequant_mxfp8_to_bf16

    x = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    q = mxcast.quantize(x, "mxfp8")
    decoded = dequant_mxfp8_to_bf16(q.data, q.scale.view(torch.uint8))
    assert torch.equal(decoded, mxcast.dequantize(q, dtype=torch.bfloat16))
    assert (decoded - x).norm() / x.norm() < 0.03
