"""The recipe across ranks, over real gloo sockets on loopback."""

import copy
import math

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


def test_a_copy_has_its_own_state_and_the_same_group():
    def run(rank, group):
        recipe = fp8.DelayedScaling(fp8.E4M3, group=group)
        recipe(torch.tensor(448.0))
        twin = copy.deepcopy(torch.nn.Sequential(recipe))[0]
        twin(torch.tensor(896.0 * rank))
        return recipe.scale.item(), twin.scale.item()

    assert fp8.run_ranks(run, 2) == [(1, 2), (1, 2)]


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
