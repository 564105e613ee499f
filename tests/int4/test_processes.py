"""What only a fresh interpreter shows: other threading layers, bounds checks, forks."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from common import cpu

PRELUDE = """
import torch
from common import int4
from tests.int4.oracle import Layer
"""


def run(script, before="", **environment):
    done = subprocess.run(
        [sys.executable, "-c", dedent(before) + PRELUDE + dedent(script)],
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


EDGES = """
    import itertools, sys
    from common import cpu

    torch.set_num_threads(1)
    sizes = itertools.product((2, 34), (1, 33, 1025), (0, 1, 11, 67), (32, 2048, 0))
    for count, (out, width, batch, group) in enumerate(sizes):
        layer = Layer(out, width, group or width)
        dtype = (torch.float32, torch.float16, torch.bfloat16, torch.float16)[count % 4]
        x = layer.inputs(batch, dtype=dtype)
        layer.assert_product(int4.wi4a16(x, *layer.packed), x)
        linear = int4.Linear.from_packed(*layer.packed, int8_activations=True)
        layer.assert_product(linear(x), x, bits=8)
    print(cpu.PATH, cpu.LANES, "jax" in sys.modules)
"""
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


def target(name, features, folder):
    """Compile for another processor, into an empty cache."""
    return {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(folder),
    }


@on_x86
def test_the_portable_path_is_right_and_no_index_is_out_of_bounds(tmp_path):
    printed = run(EDGES, NUMBA_BOUNDSCHECK="1", **target("x86-64", "", tmp_path))
    assert printed == "portable 4 False\n"


@pytest.mark.skipif(cpu.PATH != "avx512-vnni", reason="it is this CPU's own, or absent")
def test_the_avx2_path_is_right(tmp_path):
    printed = run(EDGES, **target("haswell", "+avx2,+fma,+f16c", tmp_path))
    assert printed == "avx2 8 False\n"


@pytest.mark.skipif(cpu.PATH == "avx512-vnni", reason="every other test runs them")
def test_the_avx512_paths_tiles_are_right_with_portable_products(tmp_path):
    widen = """
        from common import cpu
        cpu.LANES = cpu.target.LANES = 16
        cpu.PATH = cpu.target.PATH = "portable"
    """
    printed = run(EDGES, before=widen, NUMBA_CACHE_DIR=str(tmp_path))
    assert printed == "portable 16 False\n"


@on_x86
def test_the_avx512_path_compiles_to_vnni(tmp_path):
    script = """
        import numba
        from common.cpu import vectors as v

        @numba.njit("void(int32[:, ::1], int32[:, ::1], int32[:, ::1])")
        def dots(sums, codes, x):
            a, b = v.load(codes, (0, 0), (1, 16)), v.load(x, (0, 0), (1, 16))
            start = v.load(sums, (0, 0), (1, 16))
            v.store(sums, (0, 0), v.dot2(v.dot4(start, a, b), a, b))

        print(dots.inspect_asm(dots.signatures[0]))
    """
    printed = run(script, **target("znver4", "+avx512bw,+avx512vnni", tmp_path))
    assert re.search(r"vpdpbusd\s+%zmm", printed)
    assert re.search(r"vpdpwssd\s+%zmm", printed)
