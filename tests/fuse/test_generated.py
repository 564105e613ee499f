"""Seeded samples of PyTorch's own test inputs, and of random programs."""

import random

import pytest
import torch

from benchmarks import fuse_cases
from tests.fuse.chains import chain, inputs
from tests.fuse.running import assert_same, checked, compiled


def test_opinfo_samples():
    samples = list(fuse_cases.opinfo_samples(torch.float32))
    backends = [sample.checked() for sample in random.Random(0).sample(samples, 30)]
    assert sum(bool(b.kernels) and not b.fallbacks for b in backends) >= 18


@pytest.mark.parametrize("first", [0, 10])
def test_random_chains(first, small_blocks):
    kernels = 0
    for seed in range(first, first + 10):
        source, variables = chain(seed), {"torch": torch}
        print(seed, source)
        exec(source, variables)
        run, backend = compiled(program := variables["program"])
        ours, theirs = inputs(seed), inputs(seed)
        assert_same((run(*ours), ours), (program(*theirs), theirs))
        kernels += len(backend.kernels)
    assert kernels >= 10


def test_rows_too_long_for_vmem_take_two_kernels():
    backend = checked(fuse_cases.rms_norm, torch.ones(2, 150_000), torch.randn(150_000))
    assert len(backend.kernels) == 2 and backend.fallbacks == []
