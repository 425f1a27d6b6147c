"""How each library holds a weight, and multiplies by it."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import mxcast

Call = Callable[[], torch.Tensor]

#: Bits of an element, and elements in a block.
LAYOUTS = {"nvfp4": (4, 16), "mxfp4": (4, 32), "mxfp8": (8, 32)}


def bytes_per_weight(format: str) -> float:
    if format == "bf16":
        return 2
    bits, block = LAYOUTS[format]
    return bits / 8 + 1 / block


def cast(weight: torch.Tensor, format: str) -> mxcast.Quantized:
    return mxcast.quantize(
        weight, format, group_sizes=weight.shape[1] if weight.ndim == 3 else None
    )


class Batch(NamedTuple):
    """The rows to multiply. With experts they are sorted by expert, and `counts` counts them."""

    x: torch.Tensor
    counts: torch.Tensor | None


class Mxcast:
    def __init__(self, weight: torch.Tensor, format: str) -> None:
        self._weight = cast(weight, format)

    def call(self, batch: Batch) -> Call:
        (x, counts), w = batch, self._weight
        if counts is None:
            return functools.partial(mxcast.linear, x, w)
        # Without `out` it would first zero the rows of no expert, which the peers leave alone.
        return lambda: mxcast.linear(x, w, None, counts, out=x.new_empty(len(x), w.shape[1]))


class Cublas:
    def __init__(self, weight: torch.Tensor, format: str) -> None:
        self._weight = weight.clone()

    def call(self, batch: Batch) -> Call:
        if batch.counts is None:
            return functools.partial(torch.nn.functional.linear, batch.x, self._weight)
        ends = batch.counts.cumsum(0, dtype=torch.int32)
        return functools.partial(torch._grouped_mm, batch.x, self._weight.mT, offs=ends)


class Humming:
    """humming-kernels 0.1.21, given the same elements and scales. It repacks them."""

    def __init__(self, weight: torch.Tensor, format: str) -> None:
        from humming.layer import HummingLayer
        from humming.ops.utils import init_humming_launcher

        init_humming_launcher()  # Now, before several threads ask for it at once.
        *experts, n, k = weight.shape
        bits, block = LAYOUTS[format]
        q = cast(weight, format)
        config: dict[str, Any] = {
            "dtype": "float4e2m1" if bits == 4 else "float8e4m3",
            "group_size": block,
            "scale_dtype": f"float8{q.scale_type}",
        }
        scale = q.scale.view(torch.uint8).view(*experts, -(-n // 128) * 128, -1)
        tensors = {
            "weight": q.data.view(torch.uint8).view(*experts, n, -1).view(torch.int32),
            "weight_scale": scale[..., :n, : k // block].contiguous().view(q.scale.dtype),
        }
        if format == "nvfp4":
            config["scale_2_type"] = "tensor"
            tensors["weight_scale_2"] = q.amax / (6 * 448)
        self._layer = HummingLayer(
            shape_n=n,
            shape_k=k,
            weight_config=config,
            num_experts=experts[0] if experts else None,
            torch_dtype=weight.dtype,
        )
        for name, tensor in tensors.items():
            setattr(self._layer, name, torch.nn.Parameter(tensor, requires_grad=False))
        self._layer.transform()

    def call(self, batch: Batch) -> Call:
        from humming.tune import get_heuristics_config

        kind, offsets = "dense", None
        if batch.counts is not None:
            kind = "grouped_contiguous"
            offsets = torch.nn.functional.pad(batch.counts.cumsum(0, dtype=torch.int32), (1, 0))
        # Its own choice for this many rows. Left to itself it compiles those for every number.
        tuning = get_heuristics_config(self._layer.humming_config, len(batch.x), gemm_type=kind)
        return functools.partial(
            self._layer,
            batch.x,
            expert_layout=offsets,
            compute_config=json.dumps({"gemm_type": kind}),
            tuning_config=json.dumps(tuning),
        )


LIBRARIES = {"mxcast": Mxcast, "cublas": Cublas, "humming": Humming}
