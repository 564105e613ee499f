"""The recipe across ranks, over real gloo sockets on loopback."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from common import fp8


@pytest.mark.parametrize("seed", range(8))
def test_ranks_act_as_one_module_that_sees_all_their_tensors(seed):
    rng = np.random.default_rng(seed)
    world_size = 2 + seed % 2
    options = {
        "format": fp8.E4M3,
        "history_len": 3,
        "algo": ["max", "most_recent"][rng.integers(2)],
        "interval": rng.integers(1, 3),
    }

    def shard():
        size = rng.choice([0, math.inf, math.nan, *10 ** rng.uniform(-3, 3, size=9)])
        return torch.from_numpy(rng.normal(size=rng.integers(3)) * size)

    steps = [[shard() for _ in range(world_size)] for _ in range(40)]

    def run(group, tensors):
        recipe = fp8.DelayedScaling(**options, group=group)
        return [recipe(x).scale.item() for x in tensors], recipe.history.tolist()

    got = fp8.run_ranks(lambda r, group: run(group, [s[r] for s in steps]), world_size)
    assert got == [run(None, map(torch.cat, steps))] * world_size


def test_one_rank_can_evaluate_alone():
    def run(rank, group):
        recipe = fp8.DelayedScaling(fp8.E4M3, group=group)
        for amax in (448.0, 896.0):
            if rank == 0:
                recipe.eval()(torch.tensor(1e6))
            recipe.train()(torch.tensor(amax * (rank + 1)))
        return recipe.scale.item()

    assert fp8.run_ranks(run, 2) == [4, 4]


RANK_SCRIPT = """
import datetime, json, sys, torch, torch.distributed as dist
from common import fp8

rank, path, steps = int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
dist.init_process_group(
    "gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2,
    timeout=datetime.timedelta(seconds=90),
)
recipe = fp8.DelayedScaling(fp8.E4M3, history_len=2, group=dist.group.WORLD)
print(json.dumps([448 * recipe(torch.tensor(x)).scale.item() for x in steps]))
dist.barrier()
dist.destroy_process_group()
"""


def test_real_processes_agree_through_nan_and_empty_tensors(tmp_path):
    steps = [
        [[7.0], [math.nan], [], [], [7.0], [7.0]],
        [[14.0], [900.0], [28.0], [], [math.nan], [7.0]],
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-c", RANK_SCRIPT]
    ranks = [
        subprocess.Popen(
            [*command, str(rank), tmp_path / "store", json.dumps(steps[rank])],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for output in printed:
        assert json.loads(output.splitlines()[-1]) == [14, 14, 14, 28, 28, 28]


def test_a_rank_that_skips_a_collective_is_reported():
    def run(rank, group):
        if rank == 1:
            dist.all_reduce(torch.ones(()), group=group)

    with pytest.raises(fp8.RankError, match="rank 1 gave up waiting"):
        fp8.run_ranks(run, 2, timeout_seconds=0.2)


def test_the_cause_is_raised_and_not_the_timeout_that_follows():
    def run(rank, group):
        if rank == 1:
            raise KeyError("the cause")
        dist.all_reduce(torch.ones(()), group=group)

    with pytest.raises(KeyError, match="the cause"):
        fp8.run_ranks(run, 2, timeout_seconds=1)


def test_no_ranks_is_an_error():
    with pytest.raises(ValueError, match="world_size must be at least 1"):
        fp8.run_ranks(lambda rank, group: rank, 0)
