"""One of the two processes of `test_real_processes`: `one_rank.py RANK STORE`."""

import json
import math
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from common import fp8

RECIPE = fp8.DelayedScaling(fp8.E4M3, history_len=3)


def with_a_group(rank):
    steps = [
        [[7.0], [math.nan], [], [], [7.0], [7.0]],
        [[14.0], [900.0], [28.0], [], [math.nan], [7.0]],
    ]
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=2, group=dist.group.WORLD)
    return [448 * recipe(torch.tensor(x)).scale.item() for x in steps[rank]]


def skipping(rank):
    """Both ranks use the first layer, only rank 1 the second, and neither the third."""
    layers = torch.nn.ModuleList(fp8.Linear(1, 1, recipe=RECIPE) for _ in range(3))
    for _ in range(2):
        if rank == 1:
            layers[1](torch.tensor([100.0])).backward()
        layers[0](torch.tensor([1.0 + rank])).backward()
        fp8.sync(layers)
    return [layer.input_recipe.history.tolist() for layer in layers]


def under_ddp(rank):
    """DDP copies rank 0's buffers over the other ranks' at every forward pass."""
    layer = fp8.Linear(1, 1, recipe=RECIPE)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    for size in (1.0, 2.0, 3.0):
        model(torch.tensor([size * (1 + rank)])).backward()
    return layer.input_recipe.history.tolist()


if __name__ == "__main__":
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=90)
    )
    outcomes = {
        "ceilings with a group": with_a_group(rank),
        "histories after skipping": skipping(rank),
        "history under DDP": under_ddp(rank),
    }
    print(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
