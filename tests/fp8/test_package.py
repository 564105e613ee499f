"""Promises of the package as a whole."""

import doctest
import subprocess
import sys
import tracemalloc

import pytest
import torch
from torch.profiler import profile

from common import fp8


def test_the_library_does_not_import_jax():
    script = "import sys, common.fp8; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "documented", [fp8.DelayedScaling, fp8.BlockScaling, fp8.Linear]
)
def test_the_example_in_the_docstring(documented):
    (example,) = doctest.DocTestFinder().find(
        documented.__doc__, "example", globs={"fp8": fp8, "torch": torch}
    )
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, 1:]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_cast_allocates_nothing_large_but_its_output(view, dtype):
    x = view(torch.ones(3000, 3001, dtype=dtype))
    fp8.DelayedScaling(fp8.E4M3)(x)  # Compiles.
    with profile(profile_memory=True) as in_torch:
        tracemalloc.start()
        fp8.DelayedScaling(fp8.E4M3)(x)
        _, peak_in_numpy = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert x.numel() <= peak_in_numpy <= x.numel() + 2**20
    assert max(event.self_cpu_memory_usage for event in in_torch.events()) <= 2**20
