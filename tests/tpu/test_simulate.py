"""Predicted times: against published ones, and against sums done by hand."""

import dataclasses
import functools
import itertools
import json
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks import tpu_cases
from benchmarks import tpu_kernels as kernels
from benchmarks.tpu_kernels import DMA, f32, on_chips, remote, vmem
from common import tpu
from common.tpu.topology import route

near = functools.partial(
    pytest.approx, abs=40
)  # Entering, leaving, and starting copies.


def test_error_against_every_published_kernel():
    errors = {
        case: abs(tpu_cases.predict(case) / tpu.published(case) - 1)
        for case in tpu_cases.CASES
    }
    assert len(errors) == 32
    assert statistics.median(errors.values()) <= 0.02
    limits = {"flow_order": 0.03, "regions": 0.05}
    assert not [c for c, e in errors.items() if e > limits.get(c.split("/")[0], 0.08)]


def loads(*kibs):
    """A kernel that starts loads of these sizes together, and times each one."""

    def body(x, out, buf, sems):
        edges = np.cumsum([0, *kibs]) * 2
        parts = [pl.ds(int(a), int(b - a)) for a, b in itertools.pairwise(edges)]
        for copy in [
            pltpu.async_copy(x.at[p], buf.at[p], sems.at[i])
            for i, p in enumerate(parts)
        ]:
            copy.wait()

    x = f32(2 * sum(kibs), 128)
    scratch = [vmem(*x.shape), DMA((len(kibs),))]
    return pl.kernel(body, out_type=x, mesh=tpu.core_mesh(), scratch_types=scratch), x


@pytest.mark.parametrize("seed", range(5))
def test_copies_share_hbm_equally(seed):
    kibs = [4 * int(n) for n in np.random.default_rng(seed).integers(1, 200, size=5)]
    spans = tpu.simulate(*loads(*kibs)).spans
    ends = [s.end for s in sorted(spans, key=lambda s: s.start) if s.kind == "load"]
    # Until a copy ends, every other one has moved as much as it has, or all of its own.
    assert ends == near([483.6 + 1.105 * sum(min(k, o) for o in kibs) for k in kibs])


def one_flow(chips, source, to, kib):
    def body(x, out, buf, sent, received):
        me, copy = jax.lax.axis_index("chip"), remote(buf, buf, sent, received, to)
        pl.when(me == source)(copy.start)
        pl.when(me == source)(copy.wait_send)
        pl.when(me == to)(copy.wait_recv)

    return on_chips(body, (8, 128), [vmem(2 * kib, 128), DMA, DMA], range(chips))


@pytest.mark.parametrize(
    ("chips", "source", "topology", "hops"),
    [(4, 1, None, 1), (4, 3, None, 2), (4, 3, (4,), 3), (64, 63, None, 9)],
)
def test_a_flow_pays_its_bytes_once_and_a_latency_a_hop(chips, source, topology, hops):
    timeline = tpu.simulate(*one_flow(chips, source, 0, 256), topology=topology)
    assert timeline.cycles == near(1320 + 496 * (hops - 1) + 24.77 * 256)
    assert list(timeline.links.values()) == near([24.77 * 256] * hops)
    assert bool(timeline.unvalidated) == (hops > 2)
    assert ("unvalidated" in repr(timeline)) == (hops > 2)


def test_routes_are_shortest_and_go_axis_by_axis():
    sides = (4, 3, 2)
    for a, b in itertools.permutations(range(24), 2):
        links = route(a, b, sides)
        path = np.array(np.unravel_index([a, *(t for _, t in links)], sides, order="F"))
        moves = np.abs(np.diff(path))
        assert links[-1][1] == b and (moves.sum(axis=0) == 1).all()
        assert len(links) == np.abs(path[:, 0] - path[:, -1]).sum()
        assert list(moves.argmax(axis=0)) == sorted(moves.argmax(axis=0))


def affine(x, out):
    out[...] = 2 * x[...] + 1


def blocked(rows, block, slots=2):
    spec = pl.BlockSpec(
        (block, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(slots)
    )
    return pl.pallas_call(
        affine, f32(rows, 128), grid=(rows // block,), in_specs=[spec], out_specs=spec
    )


def emitted(rows, block):
    def body(x, out):
        spec = pl.BlockSpec((block, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(
            lambda _, x, out: affine(x, out),
            grid=(rows // block,),
            in_specs=[spec],
            out_specs=[spec],
            _explicit_indices=True,
        )(x, out)

    return pl.kernel(body, out_type=f32(rows, 128), mesh=tpu.core_mesh())


@pytest.mark.parametrize("block", [128, 512, 2048])
def test_blockspecs_cost_what_jaxs_own_pipeline_does(block):
    ours, theirs = (
        tpu.simulate(fn(16384, block), f32(16384, 128)) for fn in (blocked, emitted)
    )
    assert ours.cycles == pytest.approx(theirs.cycles, rel=0.02)
    assert ours.unvalidated == theirs.unvalidated == ("BlockSpecs",)


def test_one_slot_overlaps_no_load_with_another():
    spans = tpu.simulate(blocked(4096, 512, slots=1), f32(4096, 128)).spans
    loaded = [span for span in spans if span.kind == "load"]
    assert len(loaded) == 8
    assert all(a.end <= b.start for a, b in itertools.pairwise(loaded))


def test_a_delay_is_in_nanoseconds():
    fn = pl.kernel(lambda x, out: pl.delay(5000), out_type=f32(8), mesh=tpu.core_mesh())
    assert tpu.simulate(fn, f32(8)).cycles == near(5250)


def gathered(order, x):
    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(4,),
        in_specs=[pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i, order: (i, 0)),
    )
    call = pl.pallas_call(lambda _, *refs: affine(*refs), f32(32, 128), grid_spec=spec)
    return call(jnp.minimum(order, 3), x)


def test_scalar_prefetch_decides_which_blocks_are_loaded():
    for order, count in [([0, 0, 2, 2], 2), ([0, 2, 0, 2], 4), ([3, 9, 9, 9], 1)]:
        spans = tpu.simulate(gathered, np.int32(order), f32(32, 128)).spans
        assert sum(span.kind == "load" for span in spans) == count
    with pytest.raises(tpu.KernelError, match="real arrays"):
        tpu.simulate(gathered, jax.ShapeDtypeStruct((4,), jnp.int32), f32(32, 128))


def test_kernels_in_one_function_run_in_turn():
    fn, x = kernels.regions("flat")

    def thrice(x):
        with jax.named_scope("loop"):
            x = jax.lax.fori_loop(0, 2, lambda _, x: fn(x), x)
        return fn(jnp.sort(x))

    once, timeline = tpu.simulate(fn, x), tpu.simulate(thrice, x)
    assert timeline.cycles == pytest.approx(3 * once.cycles)
    assert timeline.regions["loop"] == pytest.approx(2 * once.cycles)
    assert timeline.regions["compute"] == pytest.approx(3 * once.regions["compute"])


@pytest.mark.parametrize("chip", ["v5e", "v5p", "v6e"])
def test_other_chips_approach_their_data_sheets(chip):
    sheet, cores = tpu.CHIPS[chip].sheet, tpu.CHIPS[chip].cores
    timeline = tpu.simulate(*loads(1 << 16), chip=chip)
    share = (64 << 20) / timeline.seconds / (cores * sheet.mem_bw_bytes_per_second)
    assert 0.7 < share < 1
    assert timeline.unvalidated == (f"a {chip}",)

    def product(a, b, out):
        out[...] = jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)

    a = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
    timeline = tpu.simulate(pl.pallas_call(product, f32(2048, 2048)), a, a, chip=chip)
    seconds = timeline.activities["computing: MXU"] / timeline.chip.clock_hz
    assert 2 * 2048**3 / seconds == pytest.approx(sheet.bf16_ops_per_second, rel=0.02)


def test_a_chip_with_other_constants():
    chip = dataclasses.replace(tpu.CHIPS["v4"], link_buffer_kib=2048)
    case = kernels.flow_order([(0, 3), (1, 3), (1, 0)], 1)
    timeline = tpu.simulate(*case, chip=chip)
    assert tpu.simulate(*case).cycles - timeline.cycles > 20_000
    assert timeline.unvalidated == ("changed constants",)


def test_arithmetic_on_an_empty_array_takes_no_time():
    def double(x, out):
        out[...] = 2 * x[...]

    timeline = tpu.simulate(pl.pallas_call(double, f32(0, 128)), f32(0, 128))
    assert not any(span.kind == "compute" for span in timeline.spans)


def test_only_deadlock_stops_a_simulation():
    assert tpu.simulate(*loads(1 << 20)).cycles > 1e6  # Far beyond VMEM, and no output.

    def body(x, out, sem):
        pltpu.make_async_copy(x, out, sem).wait()

    fn = pl.kernel(
        body, out_type=f32(8, 128), mesh=tpu.core_mesh(), scratch_types=[DMA]
    )
    with pytest.raises(tpu.KernelError, match="deadlock"):
        tpu.simulate(fn, f32(8, 128))


@pytest.mark.parametrize(
    "case",
    [kernels.flow_order([(0, 1)], 10**8), (blocked(8 << 22, 8), f32(8 << 22, 128))],
    ids=["loop", "grid"],
)
def test_too_many_operations_are_refused(case):
    with pytest.raises(tpu.KernelError, match=r"too long.* 2,000,000 operations"):
        tpu.simulate(*case)


@pytest.mark.parametrize("topology", [(5, 1), (2,), (2, 2, 2, 2), "2x2", 4, (2.0, 2)])
def test_a_bad_topology(topology):
    with pytest.raises(ValueError, match="topology"):
        tpu.simulate(*one_flow(4, 1, 0, 4), topology=topology)


def test_activities_account_for_every_cycle_and_name_the_link():
    timeline = tpu.simulate(*kernels.flow_order([(0, 3), (1, 3), (1, 0)], 1))
    assert sum(timeline.activities.values()) == pytest.approx(timeline.cycles)
    assert (
        next(iter(timeline.activities)) == "waiting for flow 1→0, queued for link 1→0"
    )
    data, _ = timeline._repr_mimebundle_()
    assert data["image/png"].startswith("iVBOR") and "predicted" in data["text/plain"]


def test_a_trace_holds_names_as_text_on_threads_that_never_overlap(tmp_path):
    name = 'a "region" <b>$\\frac{$'

    def named(x):
        with jax.named_scope(name):
            return kernels.one_shot([1, 2, 3], 256, 2)[0](x)

    timeline = tpu.simulate(named, f32(1024, 128))
    timeline._repr_mimebundle_()
    timeline.export(tmp_path / "trace.json")
    text = (tmp_path / "trace.json").read_text(encoding="utf-8")
    assert "link 0→1" in text, "Perfetto does not decode an escaped arrow"
    events = json.loads(text)["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == sum(span.cycles > 0 for span in timeline.spans)
    region = next(event for event in slices if event["name"] == name)
    assert region["dur"] == pytest.approx(timeline.seconds * 1e6, abs=0.002)
    for a, b in itertools.pairwise(slices):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-9


def test_a_column_costs_the_same_to_broadcast_in_either_spelling():
    def cycles(spread):
        def body(x, column, out):
            out[...] = x[...] * spread(column[...], x.shape)

        x = f32(512, 128)
        return tpu.simulate(pl.pallas_call(body, x), x, f32(512, 1)).activities

    implied, spelt = cycles(lambda column, _: column), cycles(jnp.broadcast_to)
    assert implied == spelt
    assert implied["computing: cross-lane units"] > 64 * 4
