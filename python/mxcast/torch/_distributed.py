"""Casts one shard of a tensor to the bytes that it would have in a cast of the whole."""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

import mxcast

from .._groups import matrix
from .._options import AmaxOptions, Options
from ._shapes import Traits, block_size, traits


def quantize(x: Any, format: str, *, process_group: Any = None, **options: Any) -> mxcast.Quantized:
    """`mxcast.quantize` of this rank's shard, with the amax of all shards."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is a {type(x).__name__}: process_group needs a torch.Tensor")
    if not isinstance(process_group, dist.ProcessGroup | None):
        raise TypeError(f"process_group is {process_group!r}: it must be a ProcessGroup")
    cast = traits(format, {k: v for k, v in options.items() if k in Options.__annotations__})
    block_2d = bool(options.get("block_2d"))
    blocked = {
        "rows": cast.storage.columnwise or block_2d,
        "columns": cast.storage.rowwise or block_2d,
    }
    groups = [] if process_group is None else [process_group]
    if cast.storage.row_scaled and groups:
        raise ValueError(
            "row_scaled cannot be combined with process_group: each rank finds the amaxes of its "
            "own rows, so leave the group out"
        )
    sharding_is_known = isinstance(x, DTensor)
    if sharding_is_known:
        for name in options.keys() & {"group_sizes", "group_columns"}:
            raise ValueError(f"{name} cannot be combined with a DTensor: pass x.to_local()")
        _check_placements(x, cast, blocked)
        mesh = x.device_mesh
        groups += [mesh.get_group(i) for i, place in enumerate(x.placements) if place.is_shard()]
        # The shard may be the pending result of a collective.
        x = x.to_local()
        x = x.wait() if hasattr(x, "wait") else x

    given = options.keys() & {"amax", "columnwise_amax", "global_scale"}
    if cast.has_tensor_scale and not cast.storage.row_scaled and not given:
        options |= _shared_amaxes(x, cast, groups, options)
    q = mxcast.quantize(x, format, **options)
    if options.get("track_amax") and not cast.has_tensor_scale:
        _reduce(q.amax, groups)
    # Ranks can differ in this. One that raised before a reduction would leave the others waiting.
    if not sharding_is_known:
        _check_whole_blocks(x, cast, blocked)
    return q


def _shared_amaxes(
    x: torch.Tensor, cast: Traits, groups: list[Any], options: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """The `amax` of all shards, and their `columnwise_amax` if a rotation makes it another."""
    names = {*AmaxOptions.__annotations__, "row_factors", "group_sizes", "group_columns"}
    keywords = {name: value for name, value in options.items() if name in names}
    if cast.storage.hadamard is None:
        return {"amax": _reduce(mxcast.amax(x, **keywords), groups)}
    both = _reduce(torch.stack(mxcast.amax(x, columnwise=True, **keywords)), groups)
    return {"amax": both[0], "columnwise_amax": both[1]}


def _reduce(amax: torch.Tensor, groups: list[Any]) -> torch.Tensor:
    for group in groups:
        dist.all_reduce(amax, dist.ReduceOp.MAX, group)
    return amax


def _check_whole_blocks(x: torch.Tensor, cast: Traits, blocked: dict[str, bool]) -> None:
    """A plain shard could have been cut along any dimension."""
    (rows, cols), block = matrix(x.shape), block_size(cast.storage.format)
    for axis, size in {"rows": rows, "columns": cols // 2 if cast.gated else cols}.items():
        if blocked[axis] and size % block:
            raise ValueError(
                f"x has shape {tuple(x.shape)}: a shard of {size} {axis} cuts a block of {block}. "
                f"If the {axis} are not what is sharded, say so by passing a DTensor"
            )


def _check_placements(x: DTensor, cast: Traits, blocked: dict[str, bool]) -> None:
    """Every rank knows all the shards of a DTensor, so all reach the same verdict."""
    for place in x.placements:
        if type(place) not in (Shard, Replicate):
            raise ValueError(f"x has placement {place!r}: redistribute it to Shard or Replicate")
    storage, block = cast.storage, block_size(cast.storage.format)
    for dim in range(x.ndim):
        if not (cuts := _cuts(x, dim)):
            continue
        axis = "columns" if dim == x.ndim - 1 else "rows"
        problem = f"x of shape {tuple(x.shape)} is sharded along dimension {dim}"
        if cast.gated and axis == "columns":
            raise ValueError(f"{problem}, which parts the halves of a gated activation")
        if not blocked[axis]:
            continue
        if storage.row_scaled:
            raise ValueError(f"{problem}, which splits lines that row_scaled needs whole")
        if axis == "rows":
            # All dimensions but the last count as rows, so the cuts recur along the outer ones.
            cuts += [x.shape[dim]] * (math.prod(x.shape[:dim]) > 1)
            cuts = [cut * math.prod(x.shape[dim + 1 : -1]) for cut in cuts]
        for cut in cuts:
            if cut % block:
                raise ValueError(f"{problem} after {cut} {axis}, which cuts a block of {block}")


def _cuts(x: DTensor, dim: int) -> list[int]:
    """Where shards meet along `dim`. Each mesh dimension divides the pieces as `torch.chunk`."""
    edges = [0, x.shape[dim]]
    for ranks, place in zip(x.device_mesh.shape, x.placements, strict=True):
        if place.is_shard() and place.dim % x.ndim == dim:
            pieces = [(start, end) for start, end in itertools.pairwise(edges) if start < end]
            starts = (range(start, end, -((start - end) // ranks)) for start, end in pieces)
            edges = [*itertools.chain(*starts), x.shape[dim]]
    return edges[1:-1]
