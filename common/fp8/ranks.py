"""Several `torch.distributed` ranks inside one process, such as a notebook."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from common.fp8.arguments import whole_number
from common.lab.errors import BriefError

Result = TypeVar("Result")


class RankError(BriefError):
    """A rank waited for another that never came."""


def run_ranks(
    fn: Callable[[int, Any], Result], world_size: int, timeout_seconds: float = 5.0
) -> list[Result]:
    """Call `fn(rank, group)` on `world_size` ranks at once, and list what each returns.

    The ranks are threads, since a new process cannot import a function from a notebook
    cell. The group is real: PyTorch's gloo backend, over loopback sockets.

    Raises:
        RankError: If a rank waits in a collective for more than `timeout_seconds`. If
            `fn` itself failed before that, its own error is raised instead.
    """
    world_size = whole_number("world_size", world_size, least=1)
    store = dist.HashStore()
    ranks = range(world_size)
    with ThreadPoolExecutor(world_size) as threads:
        # Held until all ranks finish, or an early one would hang up on the others.
        groups = list(threads.map(lambda r: _connect(store, r, world_size), ranks))
        for group in groups:
            group.set_timeout(timedelta(seconds=timeout_seconds))
        runs = [threads.submit(fn, rank, groups[rank]) for rank in ranks]
        for run in as_completed(runs):
            error = run.exception()
            if isinstance(error, RuntimeError) and "gloo" in str(error):
                raise RankError(
                    f"rank {runs.index(run)} gave up waiting for the other ranks. "
                    "Every rank must join every collective, in the same order."
                ) from error
            if error is not None:
                raise error
    return [run.result() for run in runs]


def _connect(store: "dist.Store", rank: int, world_size: int) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # By default gloo listens on the address of the host name, which others can reach.
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    return gloo(store, rank, world_size, options)
