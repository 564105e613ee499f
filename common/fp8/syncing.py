"""Making the ranks of a distributed job agree on every scale in a model."""

import zlib

import torch
import torch.distributed as dist

from common.fp8.arguments import check_group
from common.fp8.delayed import DelayedScaling


def sync(model: torch.nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Give each `DelayedScaling` in `model` the same state on all ranks.

    Call it on every rank once a step, after the last backward pass. It makes one
    all-reduce, of 32 bytes a recipe. Each recipe has its own place in that message, so
    ranks may skip layers, or call them in any order and any number of times.

    If the busiest rank recorded n amaxes since the last sync, every rank's history
    gains n entries in place of its own, each the largest that any rank recorded. So no
    amax is lost to gradient accumulation, and a layer that no rank used stays as it is.
    Without `sync`, each rank's scales simply follow its own tensors.

    Args:
        model: A module with the same recipes on every rank, which started from the
            same state. Recipes with no state need no agreement, and are passed over.
        group: All the ranks that must agree, or None for the default group. With None
            and no `torch.distributed` job, this process is the only rank.

    Raises:
        ValueError: If the ranks' recipes differ in their names or settings. A different
            number of recipes is left to the backend, which may end the process.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    check_group(group)
    recipes = {n: m for n, m in model.named_modules() if isinstance(m, DelayedScaling)}
    if not recipes:
        return
    # The maximum of the negatives is the minimum, so a difference shows on every rank.
    checksum = zlib.crc32(repr(recipes).encode())
    rows = [[checksum, -checksum, 0, 0], *(r._summary() for r in recipes.values())]
    # NCCL takes only tensors that are on a GPU, where the model's weights will be.
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    message = torch.tensor(rows, dtype=torch.float64, device=device)
    if group is not None or dist.is_initialized():
        dist.all_reduce(message, dist.ReduceOp.MAX, group)

    (highest, minus_lowest, _, _), *agreed = message.tolist()
    if highest != -minus_lowest:
        raise ValueError(
            "The ranks' models have DelayedScaling recipes with different names or "
            "settings. Build and convert the model in the same way on every rank."
        )
    for recipe, row in zip(recipes.values(), agreed, strict=True):
        recipe._agree(*row)
