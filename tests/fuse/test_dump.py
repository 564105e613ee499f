"""The files that `dump_dir` receives."""

import runpy
import subprocess
import sys

import pytest
from torch import randn

from tests.fuse.running import checked


def dumped(directory):
    def fn(a, b):
        return (a.t() * b).sum(-1)

    (kernel,) = checked(fn, randn(6, 9), randn(6), dump_dir=directory).kernels
    return kernel


def benchmark(folder, *mode):
    command = [sys.executable, folder / "benchmark.py", *mode]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_it_saves_the_kernel_and_keeps_what_was_there(tmp_path):
    mine = [tmp_path / "kernel_0" / "kernel.py", tmp_path / "kernel_1"]
    mine[0].parent.mkdir()
    for path in mine:
        path.write_text("mine")
    kernel = dumped(tmp_path)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert runpy.run_path(tmp_path / "kernel_2/graph.py")["graph"] == kernel.graph
    assert (tmp_path / "kernel_2/kernel.py").read_text() == kernel.source


@pytest.fixture
def folder(tmp_path):
    directory = tmp_path / "it's a {name} with '''quotes"
    dumped(directory)
    return directory / "kernel_0"


def test_the_benchmark_runs_the_saved_source_or_a_fresh_one(folder):
    assert "The saved source agrees" in benchmark(folder).stdout
    source = folder / "kernel.py"
    source.write_text(source.read_text().replace(" * ", " + "))
    spoilt = benchmark(folder)
    assert spoilt.returncode and "the kernel's result at" in spoilt.stderr
    fresh = benchmark(folder, "e2e").stdout
    assert "The e2e source agrees" in fresh and "cycles" in fresh
