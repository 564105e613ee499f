"""The published TPU v4 kernels, rebuilt from their descriptions.

Each builder returns a function and the shapes of its arguments.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

from common import tpu

Case = tuple[Callable[..., Any], *tuple[ShapeDtypeStruct, ...]]
DMA = pltpu.SemaphoreType.DMA
RING = (0, 1, 3, 2)


def f32(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def vmem(*shape: int, dtype: Any = jnp.float32) -> Any:
    return pltpu.VMEM(shape, dtype)


def regions(variant: str) -> Case:
    def region(name: str, *variants: str) -> Any:
        is_marked = variant in (variants or ("flat", "nested"))
        return jax.named_scope(name) if is_marked else nullcontext()

    def body(x: Any, out: Any, buf: Any, sem: Any) -> None:
        with region("load_start"):
            load = pltpu.async_copy(x, buf, sem)
        with region("load_wait"):
            load.wait()
        with region("compute_and_store", "nested"):
            with region("compute"):
                buf[...] = 2 * buf[...] + 1
            with region("store"):
                pltpu.async_copy(buf, out, sem).wait()

    x, scratch = f32(1024, 128), [vmem(1024, 128), DMA]
    return pl.kernel(body, out_type=x, mesh=tpu.core_mesh(), scratch_types=scratch), x


def pipeline(schedule: str, rows: int, repeats: int) -> Case:
    x, tiles = f32(32768, 128), 32768 // rows

    def body(x: Any, out: Any, ins: Any, outs: Any, loads: Any, stores: Any) -> None:
        def load(t: Any) -> Any:
            tile = x.at[pl.ds(t * rows, rows)]
            return pltpu.make_async_copy(tile, ins.at[t % 2], loads.at[t % 2])

        def store(t: Any) -> Any:
            tile = out.at[pl.ds(t * rows, rows)]
            return pltpu.make_async_copy(outs.at[t % 2], tile, stores.at[t % 2])

        def serial(t: Any) -> None:
            load(t).start()
            load(t).wait()
            outs[t % 2] = 2 * ins[t % 2] + 1
            store(t).start()
            store(t).wait()

        def overlapped(t: Any) -> None:
            load(t).wait()
            pl.when(t + 1 < tiles)(lambda: load(t + 1).start())
            pl.when(t >= 2)(lambda: store(t - 2).wait())
            outs[t % 2] = 2 * ins[t % 2] + 1
            store(t).start()

        @pl.loop(0, repeats)
        def _(_: Any) -> None:
            if schedule == "serial":
                pl.loop(0, tiles)(serial)
                return
            load(0).start()
            pl.loop(0, tiles)(overlapped)
            store(tiles - 2).wait()
            store(tiles - 1).wait()

    scratch = [vmem(2, rows, 128), vmem(2, rows, 128), DMA((2,)), DMA((2,))]
    return pl.kernel(body, out_type=x, mesh=tpu.core_mesh(), scratch_types=scratch), x


def barrier(chips: int = 4) -> None:
    semaphore = pltpu.get_barrier_semaphore()
    for position in range(chips):
        pl.semaphore_signal(semaphore, device_id={"chip": position})
    pl.semaphore_wait(semaphore, chips)


def on_chips(
    body: Callable[..., None],
    shape: Sequence[int],
    scratch: Sequence[Any],
    order: Sequence[int] = RING,
    options: Any = None,
) -> Case:
    """`body` on each chip of a mesh, with an input and an output of `shape` each."""
    mesh: Any = AbstractMesh((len(order),), ("chip",), (AxisType.Auto,))
    if len(order) <= jax.device_count():
        mesh = Mesh(np.array(jax.devices())[list(order)], ("chip",))
    kernel = pl.kernel(
        body,
        out_type=f32(*shape),
        mesh=tpu.core_mesh(),
        scratch_types=scratch,
        compiler_params=options or pltpu.CompilerParams(collective_id=0),
    )
    spec = P("chip")
    fn = jax.shard_map(
        kernel, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    return fn, f32(len(order) * shape[0], *shape[1:])


def remote(source: Any, target: Any, sent: Any, received: Any, to: Any) -> Any:
    return pltpu.make_async_remote_copy(
        source, target, sent, received, device_id={"chip": to}
    )


def flow_order(
    flows: Sequence[tuple[int, int]], repeats: int, rows: int = 2048
) -> Case:
    def body(x: Any, out: Any, own: Any, inbox: Any, sent: Any, received: Any) -> None:
        me = lax.axis_index("chip")
        copies = [
            (source, to, remote(own, inbox.at[i], sent.at[i], received.at[i], to))
            for i, (source, to) in enumerate(flows)
        ]
        pltpu.sync_copy(x, own)

        @pl.loop(0, repeats)
        def repeat(_: Any) -> None:
            barrier()
            for source, _, copy in copies:
                pl.when(me == source)(copy.start)
            for source, _, copy in copies:
                pl.when(me == source)(copy.wait_send)
            for _, to, copy in copies:
                pl.when(me == to)(copy.wait_recv)

        for i, (_, to) in enumerate(flows):

            @pl.when(me == to)
            def _(i: int = i) -> None:
                own[...] += inbox[i]

        pltpu.sync_copy(own, out)

    n = len(flows)
    scratch = [vmem(rows, 128), vmem(n, rows, 128), DMA((n,)), DMA((n,))]
    return on_chips(body, (rows, 128), scratch)


def one_shot(offsets: Sequence[int], rows: int, repeats: int) -> Case:
    def body(x: Any, out: Any, slots: Any, sent: Any, received: Any) -> None:
        me = lax.axis_index("chip")
        copies = [
            remote(slots.at[0], slots.at[k], sent.at[k], received.at[k], (me + k) % 4)
            for k in offsets
        ]
        pltpu.sync_copy(x, slots.at[0])

        @pl.loop(0, repeats)
        def _(_: Any) -> None:
            barrier()
            for copy in copies:
                copy.start()
            for copy in copies:
                copy.wait()
            slots[0] = slots[0] + slots[1] + slots[2] + slots[3]

        pltpu.sync_copy(slots.at[0], out)

    return on_chips(body, (rows, 128), [vmem(4, rows, 128), DMA((4,)), DMA((4,))])


def ring(rows: int, repeats: int, order: Sequence[int] = RING) -> Case:
    n = len(order)
    part = rows // n

    def body(
        x: Any, out: Any, acc: Any, inbox: Any, sent: Any, received: Any, credit: Any
    ) -> None:
        me = lax.axis_index("chip")

        def piece(step: Any) -> Any:
            return acc.at[pl.ds((me + 2 * n - step) % n * part, part)]

        def step(s: Any, adds: bool) -> None:
            pl.when(s > 0)(lambda: pl.semaphore_wait(credit, 1))
            target = inbox if adds else piece(s)
            copy = remote(piece(s), target, sent, received, (me + 1) % n)
            copy.start()
            copy.wait()
            if adds:
                piece(s + 1)[...] += inbox[...]
            pl.semaphore_signal(credit, device_id={"chip": (me + n - 1) % n})

        @pl.loop(0, repeats)
        def _(_: Any) -> None:
            pltpu.sync_copy(x, acc)
            barrier(n)
            pl.loop(0, n - 1)(lambda s: step(s, adds=True))
            pl.loop(n - 1, 2 * n - 2)(lambda s: step(s, adds=False))
            pl.semaphore_wait(credit, 1)

        pltpu.sync_copy(acc, out)

    scratch = [vmem(rows, 128), vmem(part, 128), DMA, DMA, pltpu.SemaphoreType.REGULAR]
    return on_chips(body, (rows, 128), scratch, order)


def large_matmul(panels: int, split_last: bool, middle_dot_rows: int) -> Case:
    size, rows, columns, blocks = 2048, 1024, 256, 8
    height = rows // panels

    def body(a: Any, b: Any, out: Any, lhs: Any, rhs: Any, acc: Any, sems: Any) -> None:
        top = lax.axis_index("core") * rows

        def panel(p: int) -> Any:
            source = a.at[pl.ds(top + p * height, height)]
            target = lhs.at[pl.ds(p * height, height)]
            return pltpu.make_async_copy(source, target, sems.at[0, 0])

        def fetch(j: int) -> Any:
            source = b.at[:, pl.ds(j * columns, columns)]
            return pltpu.make_async_copy(source, rhs.at[j % 2], sems.at[1, j % 2])

        def store(j: int, first: int = 0, count: int = rows) -> Any:
            target = out.at[pl.ds(top + first, count), pl.ds(j * columns, columns)]
            source = acc.at[j % 2, pl.ds(first, count)]
            return pltpu.make_async_copy(source, target, sems.at[2, j % 2])

        def multiply(j: int, first: int, count: int, step: int = 256) -> None:
            @pl.loop(first, first + count, step=step)
            def _(row: Any) -> None:
                acc[j % 2, pl.ds(row, step)] = jnp.dot(
                    lhs[pl.ds(row, step)],
                    rhs[j % 2],
                    preferred_element_type=jnp.float32,
                )

        panel(0).start()
        fetch(0).start()
        for j in range(blocks):
            fetch(j).wait()
            if j + 1 < blocks:
                fetch(j + 1).start()
            if j >= 2:
                store(j - 2).wait()
            is_split = split_last and j == blocks - 1
            if j == 0 or is_split:
                for p in range(panels):
                    if j == 0:
                        panel(p).wait()
                    if j == 0 and p + 1 < panels:
                        panel(p + 1).start()
                    multiply(j, p * height, height)
                    if is_split:
                        store(j, p * height, height).start()
            else:
                multiply(j, 0, rows, middle_dot_rows)
            if not is_split:
                store(j).start()
        store(blocks - 2).wait()
        store(blocks - 1).wait()

    scratch = [
        vmem(rows, size, dtype=jnp.bfloat16),
        vmem(2, size, columns, dtype=jnp.bfloat16),
        vmem(2, rows, columns),
        DMA((3, 2)),
    ]
    operand = ShapeDtypeStruct((size, size), jnp.bfloat16)
    kernel = pl.kernel(
        body, out_type=f32(size, size), mesh=tpu.core_mesh(2), scratch_types=scratch
    )
    return kernel, operand, operand
