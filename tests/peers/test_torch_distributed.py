"""Shards equal the cast of the whole. The test runs this file on two gloo ranks under torchrun."""

import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

import mxcast
from support.torch_bytes import assert_same_bytes, normal, raw

RANKS = 2


def whole(*shape):
    """Its largest value is in the last rank's shard, however it is divided."""
    x = normal(*shape)
    x.view(-1)[-1] = 100
    return x


def mine(x, dim):
    return x.chunk(RANKS, dim)[dist.get_rank()]


def sharded(x, placement):
    return distribute_tensor(x, init_device_mesh("cpu", (RANKS,)), [placement])


def shards_equal_the_whole():
    x = whole(256, 128)
    for options in [{}, {"hadamard": True}, {"block_2d": True}, {"activation": "gelu"}]:
        options |= {"columnwise": True}
        full = mxcast.quantize(x, "nvfp4", **options)
        for dim in (0, 1):
            for q in [
                mxcast.quantize(mine(x, dim), "nvfp4", process_group=dist.group.WORLD, **options),
                mxcast.quantize(sharded(x, Shard(dim)), "nvfp4", **options),
            ]:
                assert_same_bytes(q.amax, full.amax)
                assert_same_bytes(q.columnwise_amax, full.columnwise_amax)
                assert_same_bytes(q.data, mine(raw(full.data), dim))
                assert_same_bytes(q.scale, mine(raw(full.scale), dim))
                assert_same_bytes(q.columnwise_data, mine(raw(full.columnwise_data), 1 - dim))

    factors = normal(256, seed=1)
    for options in [{}, {"global_scale": 3.0}]:
        full = mxcast.quantize(x, "nvfp4", row_factors=factors, **options)
        q = mxcast.quantize(sharded(x, Shard(0)), "nvfp4", row_factors=mine(factors, 0), **options)
        assert_same_bytes(q.amax, full.amax)
        assert_same_bytes(q.data, mine(raw(full.data), 0))


def uneven_empty_and_batched_shards():
    for shape, dim, options in [
        ((5, 40), 0, {}),
        ((1, 32), 0, {}),
        ((6, 40), 0, {"row_scaled": True}),
        ((2, 32, 32), 1, {"block_2d": True}),
    ]:
        x = whole(*shape)
        full = mxcast.dequantize(mxcast.quantize(x, "nvfp4", **options))
        q = mxcast.quantize(sharded(x, Shard(dim)), "nvfp4", **options)
        assert_same_bytes(mxcast.dequantize(q), sharded(full, Shard(dim)).to_local())


def a_mesh_of_two_dimensions():
    x = whole(32, 64)
    mesh = init_device_mesh("cpu", (1, RANKS))
    for placements in [[Replicate(), Shard(1)], [Shard(1), Shard(1)]]:
        q = mxcast.quantize(distribute_tensor(x, mesh, placements), "nvfp4")
        assert_same_bytes(q.data, mine(raw(mxcast.quantize(x, "nvfp4").data), 1))


def other_amaxes():
    x, world = whole(512, 64), dist.group.WORLD
    assert mxcast.quantize(sharded(x, Shard(0)), "mxfp8", track_amax=True).amax == 100
    assert mxcast.quantize(sharded(x, Replicate()), "nvfp4").amax == 100
    assert mxcast.quantize(mine(x, 0), "nvfp4", amax=3.0, process_group=world).amax == 3
    experts = mxcast.quantize(mine(x, 1), "nvfp4", group_sizes=[128, 384], process_group=world)
    assert experts.amax.tolist() == [x[:128].abs().max(), 100]


def refusals():
    world = {"process_group": dist.group.WORLD}
    partial = DTensor.from_local(whole(32, 32), init_device_mesh("cpu", (RANKS,)), [Partial()])
    columns, rows = sharded(whole(32, 96), Shard(1)), sharded(whole(48, 32), Shard(0))
    for x, format, options, message in [
        (columns, "mxfp8", {}, "after 48 columns, which cuts a block of 32"),
        (rows, "nvfp4", {"columnwise": True}, "after 24 rows, which cuts a block of 16"),
        (rows, "nvfp4", {"block_2d": True}, "cuts a block"),
        (sharded(whole(2, 31, 32), Shard(1)), "nvfp4", {"block_2d": True}, "after 31 rows"),
        (columns, "nvfp4", {"activation": "swiglu"}, "halves"),
        (columns, "nvfp4", {"row_scaled": True}, "row_scaled"),
        (rows, "nvfp4", {"group_sizes": [128]}, "group_sizes"),
        (partial, "nvfp4", {}, "placement"),
        (whole(32, 24), "nvfp4", world, "24 columns cuts a block of 16"),
        (whole(32, 32), "nvfp4", world | {"row_scaled": True}, "row_scaled"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxcast.quantize(x, format, **options)
    with pytest.raises(TypeError, match="process_group"):
        mxcast.quantize(whole(32, 32).float().numpy(), "nvfp4", **world)


def one_ranks_bad_shard_leaves_no_rank_waiting():
    for format, options in [("nvfp4", {}), ("mxfp8", {"track_amax": True})]:
        options |= {"process_group": dist.group.WORLD}
        if dist.get_rank() == 0:
            assert mxcast.quantize(normal(4, 32), format, **options).amax == 100
        else:
            with pytest.raises(ValueError, match="cuts a block"):
                mxcast.quantize(whole(4, 24), format, **options)


CHECKS = [
    shards_equal_the_whole,
    uneven_empty_and_batched_shards,
    a_mesh_of_two_dimensions,
    other_amaxes,
    refusals,
    one_ranks_bad_shard_leaves_no_rank_waiting,
]


def test_two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__]
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stdout.count("passed") == RANKS * len(CHECKS)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    for check in CHECKS:
        check()
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()
