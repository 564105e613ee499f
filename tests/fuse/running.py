"""Compiling a function, with eager PyTorch as the oracle."""

import torch

from benchmarks.fuse_cases import Case
from common import fuse


def checked(fn, *args, **options):
    """The backend on which `fn(*args)` has matched eager."""
    return Case("", fn, args).checked(**options)


def only_graph(fn, *args, **options):
    """The graph of `fn(*args)`, which must be right, and one kernel with no rest."""
    backend = checked(fn, *args, **options)
    assert backend.fallbacks == []
    (kernel,) = backend.kernels
    return kernel.graph


def compiled(fn, dynamic=None, **options):
    backend = fuse.Backend(**options)
    return torch.compile(fn, backend=backend, dynamic=dynamic), backend


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def whole_numbers(*shape):
    """Floats whose sums are exact in any order."""
    return torch.randint(-9, 10, shape).float()
