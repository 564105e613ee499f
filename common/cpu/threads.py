"""Running a Numba kernel on as many threads as PyTorch uses, safely."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import torch

# Below this, waking a second thread costs about as much as it saves.
_MIN_MULTIPLY_ADDS = 200_000

# Numba's fallback threading layer, "workqueue", aborts the process if two parallel
# loops overlap. Each loop fills the cores anyway, so little is lost by taking turns.
_one_loop_at_a_time = threading.Lock()

# Under GNU OpenMP, a parallel loop in a forked child ends that child.
_importing_process = os.getpid()


@contextmanager
def threads_for(multiply_adds: int) -> Iterator[int]:
    """The number of threads that a kernel may use inside this block.

    It is `torch.get_num_threads()`, up to the size of Numba's pool, or 1 for a small
    job or in a forked process. A kernel that is given 1 must not enter a `prange`.
    """
    if os.getpid() != _importing_process:
        yield 1
        return
    count = min(_start_pool(), torch.get_num_threads())
    if count == 1 or multiply_adds < _MIN_MULTIPLY_ADDS:
        yield 1
        return
    with _one_loop_at_a_time:
        before = numba.get_num_threads()
        numba.set_num_threads(count)
        try:
            yield count
        finally:
            numba.set_num_threads(before)


@functools.cache
def _start_pool() -> int:
    """Start Numba's threads, and return how many there are."""
    # Starting them resets OpenMP's thread count, which may be PyTorch's too.
    chosen = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != chosen:
        torch.set_num_threads(chosen)
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
