"""`fp8.sync`, over real gloo sockets on loopback: in threads, and in processes."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from common import fp8


@pytest.mark.parametrize("seed", range(8))
def test_any_pattern_of_calls_against_the_definition(seed):
    rng = np.random.default_rng(seed)
    steps, ranks, layers, length = 25, 2 + seed % 2, 3, int(rng.integers(1, 7))
    algo = ["max", "most_recent"][seed // 4]
    sizes = [0, math.inf, math.nan, *(448 * 2.0 ** np.arange(-5, 6))]
    calls = {
        place: rng.choice(sizes, size=rng.choice([0, 0, 1, 1, 3])).tolist()
        for place in np.ndindex(steps, ranks, layers)
    }

    def build():
        recipe = fp8.DelayedScaling(fp8.E4M3, length, algo)
        return nn.ModuleList(recipe.fresh() for _ in range(layers))

    def run(rank, group):
        model, seen = build(), []
        for step in range(steps):
            for layer in np.roll(range(layers), rank):
                for amax in calls[step, rank, layer]:
                    model[layer](torch.tensor(amax))
            if rank == 0:  # A restart in the middle of a step must change nothing.
                saved, model = model.state_dict(), build()
                model.load_state_dict(saved)
            fp8.sync(model, group)
            seen.append(model.state_dict())
        return seen

    first, *others = fp8.run_ranks(run, ranks)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    for layer in range(layers):
        history = [0.0] * length
        for step, state in enumerate(first):
            finite = [
                list(filter(math.isfinite, calls[step, rank, layer]))
                for rank in range(ranks)
            ]
            largest = max(max(amaxes, default=0) for amaxes in finite)
            history = (history + [largest] * max(map(len, finite)))[-length:]
            assert state[f"{layer}.history"].tolist() == history
            if chosen := max(history) if algo == "max" else history[-1]:
                assert 448 * state[f"{layer}.scale"] == chosen


def test_a_whole_model_takes_one_all_reduce():
    def run(rank, group):
        model = nn.Sequential(*(fp8.Linear(2, 2) for _ in range(5)))
        model(torch.ones(2)).sum().backward()
        fp8.sync(model, group)

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        fp8.run_ranks(run, 1)
    assert all_reduce.call_count == 1


def test_alone_and_with_one_call_a_step_it_changes_no_scale():
    synced, plain = (fp8.DelayedScaling(fp8.E4M3, history_len=3) for _ in range(2))
    for x in torch.randn(12).exp():
        assert synced(x).scale == plain(x).scale
        fp8.sync(synced)


def test_different_models_are_reported_on_every_rank():
    def run(rank, group):
        with pytest.raises(ValueError, match="different names or settings"):
            fp8.sync(fp8.DelayedScaling(fp8.E4M3, margin=rank), group)

    fp8.run_ranks(run, 2)


def test_a_layer_refuses_a_recipe_that_reduces_at_every_call():
    def run(rank, group):
        fp8.Linear(2, 2, recipe=fp8.DelayedScaling(fp8.E4M3, group=group))

    with pytest.raises(ValueError, match=r"Call fp8\.sync"):
        fp8.run_ranks(run, 1)


def test_real_processes(tmp_path):
    command = [sys.executable, Path(__file__).with_name("one_rank.py")]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [*command, str(rank), tmp_path / "store"],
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
    for rank, output in enumerate(printed):
        assert json.loads(output.splitlines()[-1]) == {
            "ceilings with a group": [14, 14, 14, 28, 28, 28],
            "histories after skipping": [[0, 2, 2], [0, 100, 100], [0, 0, 0]],
            "history under DDP": [[1, 2, 3], [2, 4, 6]][rank],
        }
