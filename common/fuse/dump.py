"""Saving a kernel as files that work without PyTorch, and the benchmark among them."""

import argparse
import itertools
import runpy
from pathlib import Path

import numpy as np

from common import lab
from common.fuse import tiling
from common.fuse.emitter import emit
from common.fuse.graph import Graph
from common.fuse.kernel import Kernel, execute

_BENCHMARK = '''\
"""Check and time kernel.py. With `e2e`, generate it afresh from graph.py instead."""

from common.fuse.dump import benchmark

if __name__ == "__main__":
    benchmark(__file__, chip={chip!r})
'''
# A block at a time, a sum adds in another order, and may then round the other way.
_RELATIVE_ERRORS = {1: 0.25, 2: 1e-2, 4: 1e-4}


def save(kernel: Kernel, directory: Path) -> None:
    """Write `kernel` into the first `kernel_N` that `directory` does not hold yet."""
    directory.mkdir(parents=True, exist_ok=True)
    for count in itertools.count():
        folder = directory / f"kernel_{count}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    files = {
        "graph.py": kernel.graph.as_python(),
        "kernel.py": kernel.source,
        "benchmark.py": _BENCHMARK.format(chip=kernel.chip),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def benchmark(script: str, chip: str) -> None:
    """The command behind a saved `benchmark.py`."""
    parser = argparse.ArgumentParser(description="Check and time a saved kernel.")
    parser.add_argument("mode", nargs="?", choices=["saved", "e2e"], default="saved")
    mode, folder = parser.parse_args().mode, Path(script).parent
    graph = runpy.run_path(str(folder / "graph.py"))["graph"]
    saved = (folder / "kernel.py").read_text("utf-8") if mode == "saved" else None
    kernel = Kernel(graph, chip, saved)

    random = np.random.default_rng(0)
    arrays = [random.uniform(0.5, 4, s.shape).astype(s.dtype) for s in kernel.shapes]
    for got, want in zip(kernel(*arrays), _untiled(graph, arrays), strict=True):
        inexact = "float" in want.dtype.name
        rtol = _RELATIVE_ERRORS[want.itemsize] if inexact else 0
        lab.expect_close(got, want, "the kernel's result", rtol=rtol, atol=1e-4)
    print(f"The {mode} source agrees with the graph, run on whole arrays.")
    print(kernel.timeline)
    seconds = lab.median_seconds(lambda: kernel(*arrays))
    print(f"Measured here, which without a TPU times the interpreter: {seconds:.4f} s")


def _untiled(graph: Graph, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The graph's results with no grid and no Pallas: NumPy arrays serve as Refs."""
    results = [np.empty(node.size, node.dtype) for node in graph.find("Store")]
    execute(emit(graph, tiling.whole(graph)))["body"](*arrays, *results)
    return results
