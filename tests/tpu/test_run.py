"""`run` and `listing`, however the kernel was built and JAX was set up."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks import tpu_kernels as kernels
from benchmarks.tpu_kernels import f32
from common import tpu
from tests.course.labs import ROOT

X = np.arange(1024 * 128, dtype=np.float32).reshape(1024, 128)
RING_OF_16 = kernels.ring(64, 1, range(16))[0]
RENAMED = dataclasses.replace(tpu.CHIPS["v4"], name="v3")


def affine(x, out):
    out[...] = 2 * x[...] + 1


@pytest.mark.parametrize(
    "fn",
    [
        kernels.regions("nested")[0],
        pl.pallas_call(affine, f32(1024, 128)),
        pl.pallas_call(affine, f32(1024, 128), interpret=True),
        jax.jit(pl.pallas_call(affine, f32(1024, 128))),
    ],
    ids=["pl.kernel", "pallas_call", "interpret=True", "jitted"],
)
def test_a_kernel_that_was_built_beforehand(fn):
    np.testing.assert_array_equal(tpu.run(fn, X), 2 * X + 1)
    assert "arith.mulf" in tpu.listing(fn, X)
    assert tpu.simulate(fn, X).cycles > 2000


def test_a_prepared_function_serves_many_values_and_threads():
    fn = tpu.prepare(pl.pallas_call(affine, f32(1024, 128)), f32(1024, 128))
    with ThreadPoolExecutor(4) as pool:
        for n, result in enumerate(pool.map(fn, [X + n for n in range(8)])):
            np.testing.assert_array_equal(result, 2 * (X + n) + 1)


def test_exact_arithmetic_rounds_as_numpy_does():
    def body(x, out):
        out[...] = (x[...] * x[...] + 1e4 - 1e4) / 3

    x = np.random.default_rng(0).standard_normal((8, 128), dtype=np.float32)
    fn = tpu.prepare(pl.pallas_call(body, f32(8, 128)), x, exact=True)
    np.testing.assert_array_equal(fn(x), (x * x + 1e4 - 1e4) / 3)


def test_jax_is_left_as_it_was():
    fn = pl.pallas_call(affine, f32(1024, 128))
    tpu.run(fn, X)
    with pytest.raises(ValueError, match="Only interpret mode"):
        fn(X)


@pytest.mark.parametrize(
    "case", [kernels.ring(32, 2), kernels.one_shot([1, 3, 2], 32, 1)]
)
def test_an_all_reduce(case):
    want = np.tile(X[:128].reshape(4, 32, 128).sum(axis=0), (4, 1))
    np.testing.assert_array_equal(tpu.run(case[0], X[:128]), want)


def test_two_cores_take_half_each():
    def body(x, out):
        half = pl.ds(jax.lax.axis_index("core") * 512, 512)
        pltpu.sync_copy(x.at[half], out.at[half])

    fn = pl.kernel(body, out_type=f32(1024, 128), mesh=tpu.core_mesh(2))
    np.testing.assert_array_equal(tpu.run(fn, X), X)


def test_trees_of_arguments_and_results():
    def fn(arrays, scale):
        return {"y": pl.pallas_call(affine, f32(1024, 128))(arrays["x"]) * scale}

    np.testing.assert_array_equal(tpu.run(fn, {"x": X}, 2.0)["y"], 4 * X + 2)


def test_an_error_in_the_interpreter_leaves_it_usable():
    def body(x, out):
        out[...] = x[pl.ds(x[...].max().astype(jnp.int32), 8)]

    with pytest.raises(tpu.KernelError, match=r"interpreter stopped.*[Oo]ut.of.bounds"):
        tpu.run(pl.pallas_call(body, f32(8, 128)), X)
    np.testing.assert_array_equal(tpu.run(kernels.regions("flat")[0], X), 2 * X + 1)


def test_markers_are_the_only_difference_that_regions_make():
    marked, plain = (tpu.listing(*kernels.regions(v)) for v in ("nested", "untraced"))
    assert marked.count("tpu.trace_start") == marked.count("tpu.trace_stop") == 5
    assert [line for line in marked.split("\n") if "trace" not in line] == plain.split(
        "\n"
    )


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: tpu.run(jnp.sin, f32(8)), TypeError, "needs arrays"),
        (lambda: tpu.run(RING_OF_16, X), tpu.KernelError, "AbstractMesh"),
        (lambda: tpu.check(jnp.sin, X, chip="v3"), ValueError, "one of v4, v5e"),
        (lambda: tpu.check(jnp.sin, X, chip=["v4"]), ValueError, "one of v4, v5e"),
        (lambda: tpu.check(jnp.sin, X, chip=RENAMED), ValueError, "chip.name is 'v3'"),
        (lambda: tpu.listing(jnp.sin, X), tpu.KernelError, "nothing to list"),
        (lambda: tpu.simulate(jnp.sin, X), tpu.KernelError, "nothing to simulate"),
        (lambda: tpu.published("regions/flat/stor"), ValueError, "regions/flat/store"),
    ],
)
def test_bad_input(call, error, says):
    with pytest.raises(error, match=says):
        call()


def test_a_mesh_of_every_device_that_the_caller_set_up():
    """JAX's interpreter alone deadlocks here, on copies of this size."""
    script = """
import sys, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
jax.devices()
from benchmarks.tpu_kernels import flow_order, tpu
x = np.ones((8192, 128), np.float32)
y = tpu.run(flow_order([(0, 2)], 1)[0], x)
print(jax.device_count(), y.mean(), "torch" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout == "4 1.25 False\n", done.stderr
