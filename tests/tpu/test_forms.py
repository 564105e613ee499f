"""The many ways to write a kernel: each is followed, and none is passed over."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import (
    megablox,
    paged_attention,
    ragged_paged_attention,
    splash_attention,
)
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.tpu_kernels import DMA, f32, vmem
from common import tpu

X = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


def affine(x, out):
    out[...] = 2 * x[...] + 1


def in_place(ref, buf):
    pltpu.sync_copy(ref, buf)
    affine(buf, buf)
    pltpu.sync_copy(buf, ref)


def with_core_map(x, body=in_place):
    def update(ref):
        @pl.core_map(tpu.core_mesh())
        def _():
            pl.run_scoped(functools.partial(body, ref), vmem(64, 128))

    return pl.run_state(update)(x)


def with_new_ref(x):
    ref = jax.new_ref(x)
    body = functools.partial(in_place, ref)
    pl.kernel(body, mesh=tpu.core_mesh(), scratch_types=[vmem(64, 128)])()
    return ref[...]


def with_vmap(x):
    call = pl.pallas_call(
        affine, f32(16, 128), grid=(2,), in_specs=[ROWS], out_specs=ROWS
    )
    return jax.vmap(call)(x.reshape(4, 16, 128)).reshape(64, 128)


def with_a_run_time_grid(x):
    grid = (jnp.sum(jnp.arange(3)) + 5,)
    return pl.pallas_call(
        affine, f32(64, 128), grid=grid, in_specs=[ROWS], out_specs=ROWS
    )(x)


def with_an_alias(x):
    return pl.pallas_call(affine, f32(64, 128), input_output_aliases={0: 0})(x)


@pytest.mark.filterwarnings("ignore:.*core_map is deprecated")
@pytest.mark.parametrize(
    "fn", [with_core_map, with_new_ref, with_vmap, with_a_run_time_grid, with_an_alias]
)
def test_every_byte_is_loaded_once(fn):
    np.testing.assert_array_equal(tpu.run(fn, X), 2 * X + 1)
    loads = [span for span in tpu.simulate(fn, X).spans if span.kind == "load"]
    assert sum(s.end - s.flowing for s in loads) >= 1.105 * 32 - 1e-6


@pytest.mark.filterwarnings("ignore:.*core_map is deprecated")
def test_a_deadlock_inside_core_map():
    def body(ref, buf):
        pl.run_scoped(lambda sem: pltpu.make_async_copy(ref, buf, sem).wait(), DMA)

    with pytest.raises(tpu.KernelError, match="deadlock"):
        tpu.check(functools.partial(with_core_map, body=body), X)


def test_a_kernel_inside_something_that_we_cannot_follow():
    def solve(x):
        return lax.custom_linear_solve(with_an_alias, x, lambda _, b: b, symmetric=True)

    with pytest.raises(tpu.KernelError, match="cannot follow"):
        tpu.check(solve, X)


def swap(x, partner):
    def body(x, out, sent, received):
        pltpu.async_remote_copy(x, out, sent, received, device_id=partner()).wait()

    out = ShapeDtypeStruct(x.shape, x.dtype)
    return pl.kernel(body, out_type=out, mesh=tpu.core_mesh(), scratch_types=[DMA] * 2)(
        x
    )


def test_a_mesh_of_two_axes_and_a_scalar_from_outside_the_kernel():
    def along_y(x):
        me = lax.axis_index("y")
        return swap(x, lambda: {"y": 1 - me})

    mesh, spec = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("y", "x")), P(("y", "x"))
    fn = jax.shard_map(
        along_y, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    links = ["link 0→2", "link 1→3", "link 2→0", "link 3→1"]
    assert list(tpu.simulate(fn, X).links) == links


def test_a_mesh_that_was_set_by_the_caller():
    mesh = jax.make_mesh((2,), ("x",))
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    body = functools.partial(swap, partner=lambda: {"x": 1 - lax.axis_index("x")})
    with jax.set_mesh(mesh):
        y = tpu.run(jax.shard_map(body, out_specs=P("x"), check_vma=False), x)
    np.testing.assert_array_equal(y, np.roll(X, 32, axis=0))


def test_a_copy_between_the_cores_of_a_chip():
    def body(x, out, ours, theirs, sent, received):
        other = {"core": 1 - lax.axis_index("core")}
        pltpu.async_remote_copy(ours, theirs, sent, received, device_id=other).wait()

    scratch = [vmem(512, 128), vmem(512, 128), DMA, DMA]
    fn = pl.kernel(body, out_type=f32(8), mesh=tpu.core_mesh(2), scratch_types=scratch)
    # Published, for both ways at once: 414 + 2.0 K.
    assert tpu.simulate(fn, f32(8)).cycles == pytest.approx(414 + 2 * 256, rel=0.03)


def bf16(*shape):
    return ShapeDtypeStruct(shape, jnp.bfloat16)


def splash(q, k, v):
    mask = splash_attention.MultiHeadMask([splash_attention.CausalMask((512, 512))] * 2)
    return splash_attention.make_splash_mha_single_device(mask)(q, k, v)


LENGTHS, PAGES = np.int32([40, 100]), np.arange(16, dtype=np.int32).reshape(2, 8)
SHIPPED = {
    "splash": (splash, *[bf16(2, 512, 128)] * 3),
    "gmm": (
        megablox.gmm,
        bf16(512, 256),
        bf16(4, 256, 256),
        np.int32([100, 156, 0, 256]),
    ),
    "paged": (
        functools.partial(paged_attention.paged_attention, pages_per_compute_block=2),
        *(bf16(2, 8, 128), bf16(2, 16, 16, 128), bf16(2, 16, 16, 128), LENGTHS, PAGES),
    ),
    "ragged": (
        functools.partial(
            ragged_paged_attention.ragged_paged_attention,
            num_kv_pages_per_block=2,
            num_queries_per_block=16,
        ),
        *(bf16(32, 8, 128), bf16(16, 16, 4, 128), LENGTHS, PAGES),
        *(np.int32([0, 10, 30]), np.int32([2])),
    ),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SHIPPED)
def test_no_false_alarm_on_jaxs_data_dependent_kernels(name):
    tpu.check(*SHIPPED[name], chip="v5p")
    spans = tpu.simulate(*SHIPPED[name], chip="v5p").spans
    assert {"load", "compute", "store"} <= {span.kind for span in spans}
