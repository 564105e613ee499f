"""How many threads a kernel gets."""

from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

from common import cpu

LARGE = 10**9
POOL = numba.config.NUMBA_NUM_THREADS


@pytest.fixture(autouse=True)
def restore_thread_counts():
    before = torch.get_num_threads()
    yield
    numba.set_num_threads(POOL)
    torch.set_num_threads(before)


@pytest.mark.parametrize("chosen", [1, 2, POOL + 1])
def test_follows_pytorch_up_to_the_size_of_the_pool(chosen):
    torch.set_num_threads(chosen)
    with cpu.threads_for(LARGE) as threads:
        assert threads == min(chosen, POOL)
    assert torch.get_num_threads() == chosen


def test_a_small_job_gets_one_thread():
    torch.set_num_threads(2)
    with cpu.threads_for(1000) as threads:
        assert threads == 1


def test_a_second_caller_runs_alone_and_does_not_wait():
    def second():
        with cpu.threads_for(LARGE) as threads:
            return threads

    torch.set_num_threads(2)
    with ThreadPoolExecutor(1) as pool, cpu.threads_for(LARGE):
        assert pool.submit(second).result(timeout=60) == 1


def test_an_error_leaves_numbas_setting_and_the_next_call_alone():
    numba.set_num_threads(1)
    torch.set_num_threads(2)
    with pytest.raises(KeyError), cpu.threads_for(LARGE):
        raise KeyError
    assert numba.get_num_threads() == 1
    with cpu.threads_for(LARGE) as threads:
        assert threads == numba.get_num_threads() == min(2, POOL)
