"""Running a Numba kernel on as many threads as PyTorch uses, safely."""

import functools
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numba
import torch
from numba.np.ufunc import parallel

# Below this, waking a second thread costs about as much as it saves.
_MIN_MULTIPLY_ADDS = 200_000

# Numba's fallback threading layer, "workqueue", aborts the process if two parallel
# loops overlap. A second caller runs alone and does not wait, since an interrupt may
# have left the lock taken. The cores are full anyway.
_one_loop_at_a_time = threading.RLock()

# Under GNU OpenMP, a parallel loop in a forked child ends that child.
_forked: set[bool] = set()
os.register_at_fork(after_in_child=lambda: _forked.add(True))

_ALONE = nullcontext(1)
_parallel: Any = parallel  # It gains functions when the pool starts.


def threads_for(multiply_adds: int) -> AbstractContextManager[int]:
    """The number of threads that a kernel may use inside this ``with`` block.

    It is `torch.get_num_threads()`, up to the size of Numba's pool, or 1 for a small
    job, in a forked process or while another caller has the pool. A kernel that is
    given 1 must not enter a `prange`.
    """
    if _forked:
        return _ALONE
    count = min(_start_pool(), torch.get_num_threads())
    if count == 1 or multiply_adds < _MIN_MULTIPLY_ADDS:
        return _ALONE
    return _Team(count)


class _Team:
    """A turn with `count` of Numba's threads.

    It calls what `numba.set_num_threads` wraps, since the wrapper's own locking takes
    as long as a small layer.
    """

    def __init__(self, count: int) -> None:
        self.count = count

    def __enter__(self) -> int:
        self.has_turn = _one_loop_at_a_time.acquire(blocking=False)
        self.before = _parallel._get_num_threads()
        if self.before != self.count:
            _parallel._set_num_threads(self.count)
        return self.count if self.has_turn else 1

    def __exit__(self, *error: object) -> None:
        if self.before != self.count:
            _parallel._set_num_threads(self.before)
        if self.has_turn:
            _one_loop_at_a_time.release()


@functools.cache
def _start_pool() -> int:
    """Start Numba's threads, and return how many there are."""
    # Starting them resets OpenMP's thread count, which may be PyTorch's too.
    chosen = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != chosen:
        torch.set_num_threads(chosen)
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
