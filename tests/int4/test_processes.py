"""What only a fresh interpreter shows: other threading layers, bounds checks, forks."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import torch
from common import int4
from tests.int4.oracle import Layer
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_python_threads_may_call_at_once_from_the_first_call(layer):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            layer = Layer(512, 1024, 128, seed)
            x = layer.inputs(1 + seed % 3)
            for y in [int4.wi4a16(x, *layer.packed) for _ in range(50)]:
                assert torch.equal(y, int4.wi4a16(x, *layer.packed))
            layer.assert_product(y, x)
            return seed

        torch.set_num_threads(3)
        with ThreadPoolExecutor(6) as pool:
            print(*pool.map(work, range(6)))
    """
    printed = run(script, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="3")
    assert printed == "0 1 2 3 4 5\n"


def test_more_threads_than_pairs_of_rows():
    script = """
        torch.set_num_threads(5)
        for out in (2, 6, 74):
            layer = Layer(out, 120_000, 128)
            for x in layer.inputs(1), layer.inputs(3):
                layer.assert_product(int4.wi4a16(x, *layer.packed), x)
        print(torch.get_num_threads())
    """
    assert run(script, NUMBA_NUM_THREADS="5") == "5\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_a_forked_worker_can_multiply_after_its_parent_has():
    script = """
        import multiprocessing

        layer = Layer(512, 1024, 128)
        x = layer.inputs(1)
        want = int4.wi4a16(x, *layer.packed)

        def work():
            assert torch.allclose(int4.wi4a16(x, *layer.packed), want)

        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(120)
        print(child.exitcode)
    """
    assert run(script) == "0\n"


def test_no_index_is_out_of_bounds_and_jax_is_not_imported(tmp_path):
    script = """
        import itertools, sys

        torch.set_num_threads(1)
        for out, width, batch in itertools.product((2, 34), (1, 33, 1025), (0, 1, 5)):
            for group in (32, 2048, width):
                layer = Layer(out, width, group)
                x = layer.inputs(batch)
                for product in (int4.wi4a16_gemv, int4.wi4a16_gemm):
                    layer.assert_product(product(x, *layer.packed, group), x)
        print("jax" in sys.modules)
    """
    # An empty cache, or Numba would load the kernels that have no checks.
    printed = run(script, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path))
    assert printed == "False\n"
