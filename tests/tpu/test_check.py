"""Each kind of mistake is found, and named with its line."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import all_gather, flash_attention, matmul

from benchmarks import tpu_kernels as kernels
from benchmarks.tpu_kernels import DMA, barrier, f32, on_chips, remote, vmem
from common import tpu

FLAG = pltpu.SemaphoreType.REGULAR
MISTAKES = []


def one_core(body, cores=1):
    scratch = [vmem(2, 8, 128), DMA((2,)), FLAG]
    mesh, x = tpu.core_mesh(cores), f32(8, 128)
    return pl.kernel(body, out_type=x, mesh=mesh, scratch_types=scratch), x


def four_chips(body):
    return on_chips(body, (8, 128), [vmem(2, 8, 128), DMA((2,)), FLAG])


def mistake(says, build=one_core):
    """Register a body. Its error must match `says`, and name the line marked `here`."""

    def register(body):
        MISTAKES.append(pytest.param(body, build, says, id=body.__name__))

    return register


def shift(buf, sems):
    to = (lax.axis_index("chip") + 1) % 4
    return remote(buf.at[0], buf.at[1], sems.at[0], sems.at[1], to)


@mistake(r"deadlock\. Chip 0 waits .* 4,096 bytes on `sems\[0\]`, but nothing is ever")
def wait_with_no_start(x, out, buf, sems, flag):
    pltpu.make_async_copy(x, buf.at[0], sems.at[0]).wait()  # here


@mistake(r"deadlock.* 8,192 bytes on `sems\[0\]`, but only 4,096 are ever sent")
def wait_too_large(x, out, buf, sems, flag):
    pltpu.async_copy(x, buf.at[0], sems.at[0])
    pltpu.make_async_copy(buf, buf, sems.at[0]).wait()  # here


@mistake(r"deadlock.* 1 signal on `flag`, which it would supply only later")
def signal_comes_too_late(x, out, buf, sems, flag):
    pl.semaphore_wait(flag, 1)  # here
    pl.semaphore_signal(flag, 1)


@mistake(r"deadlock.* 4 signals on the barrier semaphore, but only 3", four_chips)
def a_chip_skips_the_barrier(x, out, buf, sems, flag):
    @pl.when(lax.axis_index("chip") != 2)
    def _():
        sem = pltpu.get_barrier_semaphore()
        for position in range(4):
            pl.semaphore_signal(sem, device_id={"chip": position})
        pl.semaphore_wait(sem, 4)  # here


@mistake(r"deadlock.*Chip 2 \(mesh position 3\).* 4 cores .* in a circle", four_chips)
def everyone_listens_first(x, out, buf, sems, flag):
    barrier()
    pl.when(lax.axis_index("chip") < 4)(shift(buf, sems).wait_recv)  # here
    shift(buf, sems).start()


@mistake(r"never waited.* from `buf\[0\]` to `out`.* `wait\(\)`")
def store_never_waited_for(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    pltpu.async_copy(buf.at[0], out, sems.at[0])  # here


@mistake(r"never waited.* `wait_send\(\)`", four_chips)
def no_wait_send(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    barrier()
    shift(buf, sems).start()  # here
    shift(buf, sems).wait_recv()
    pltpu.sync_copy(buf.at[1], out)


for slot in (0, 1):

    @mistake(r"race.* shares its semaphore")
    def two_copies_share_a_semaphore(x, out, buf, sems, flag, slot=slot):
        copies = [pltpu.async_copy(x, buf.at[i], sems.at[0]) for i in (0, 1)]
        copies[slot].wait()
        buf[slot] += 1  # here
        copies[1 - slot].wait()
        pltpu.sync_copy(buf.at[slot], out)


@mistake(r"race.* shares its semaphore", four_chips)
def two_flows_share_a_semaphore(x, out, buf, sems, flag):
    barrier()
    to = (lax.axis_index("chip") + 1) % 4
    copies = [remote(x, buf.at[i], sems.at[0], sems.at[1], to) for i in (0, 1)]
    for copy in copies:
        copy.start()
    copies[0].wait()
    buf[0] += 1  # here
    copies[1].wait()
    pltpu.sync_copy(buf.at[0], out)


@mistake(r"out of range.* `sems` with 2 on axis 0, whose length is 2")
def semaphore_out_of_range(x, out, buf, sems, flag):
    @pl.loop(0, 3)
    def _(i):
        pltpu.async_copy(x, out, sems.at[i]).wait()  # here


@mistake(r"out of range.* `x` with 4:12")
def slice_out_of_range(x, out, buf, sems, flag):
    @pl.loop(0, 2)
    def _(i):
        pltpu.sync_copy(x.at[pl.ds(4 * i, 8)], out)  # here


@mistake(r"semaphore left over.* 1 signal on `flag`.* sent 3 .* takes 2")
def signal_left_over(x, out, buf, sems, flag):
    pltpu.sync_copy(x, out)
    pl.semaphore_signal(flag, 3)  # here
    pl.semaphore_wait(flag, 2)


@mistake(r"semaphore left over.* 4,096 bytes on `sems\[0\]`")
def wait_too_small(x, out, buf, sems, flag):
    def inner(other):
        buf[...] = jnp.zeros(buf.shape)
        pltpu.async_copy(buf, other, sems.at[0])
        pltpu.make_async_copy(x, out, sems.at[0]).wait()  # here
        pltpu.sync_copy(x, out)

    pl.run_scoped(inner, vmem(2, 8, 128))


@mistake(r"unwritten memory\. Chip 0 reads `buf\[1\]`")
def reads_the_wrong_slot(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    buf[0] = buf[1]  # here
    pltpu.sync_copy(buf.at[0], out)


@mistake(r"unwritten memory.* reads `buf\[0\]`")
def stores_a_half_filled_buffer(x, out, buf, sems, flag):
    buf[0, :4] = jnp.zeros((4, 128))
    pltpu.sync_copy(buf.at[0], out)  # here


@mistake(r"race\. Chip 0 reads `buf\[0\]`.* may still be writing")
def read_before_wait(x, out, buf, sems, flag):
    load = pltpu.async_copy(x, buf.at[0], sems.at[0])
    buf[1] = buf[0]  # here
    load.wait()
    pltpu.sync_copy(buf.at[1], out)


@mistake(r"race\. Chip 0 writes `buf\[0, 7\]`.* may still be reading")
def source_overwritten_in_flight(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    store = pltpu.async_copy(buf.at[0], out, sems.at[0])
    buf[0, 7] = jnp.zeros(128)  # here
    store.wait()


@mistake(r"race.* reads `buf\[1\]`.* may be writing.* No semaphore makes", four_chips)
def neighbour_overwrites_an_inbox_in_use(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    barrier()
    for _ in range(2):
        shift(buf, sems).start()  # here
        shift(buf, sems).wait()
        buf[0] += buf[1]
    pltpu.sync_copy(buf.at[0], out)


@mistake(r"race.* may not have entered the kernel", four_chips)
def copy_before_the_barrier(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    shift(buf, sems).start()  # here
    barrier()
    shift(buf, sems).wait()
    pltpu.sync_copy(buf.at[1], out)


@mistake(r"race.* core 1 of chip 0", functools.partial(one_core, cores=2))
def both_cores_write_the_output(x, out, buf, sems, flag):
    pltpu.sync_copy(x, out)  # here


@mistake(r"bad device id.* device 4, but only 0 to 3", four_chips)
def device_out_of_range(x, out, buf, sems, flag):
    pl.semaphore_signal(flag, device_id={"chip": lax.axis_index("chip") + 1})  # here


@mistake(r"JAX refuses.* A Ref is not an array")
def arithmetic_on_a_ref(x, out, buf, sems, flag):
    buf[...] = 2 * buf  # here


@mistake(r"race.* `buf\[0, 4:8\]`, which overlaps its own source")
def copy_onto_itself(x, out, buf, sems, flag):
    pltpu.sync_copy(x, buf.at[0])
    pltpu.sync_copy(buf.at[0, 2:6], buf.at[0, 4:8])  # here


def arithmetic(says, compute):
    """A kernel that is right but for `compute`, a lambda on the line of this call."""

    def body(x, out, buf, sems, flag):
        pltpu.sync_copy(x, buf.at[0])
        buf[0] = compute(buf[0]).astype(jnp.float32)
        pltpu.sync_copy(buf.at[0], out)

    return pytest.param(one_core(body), says, compute.__code__.co_firstlineno, id=says)


def int8_dot(x):
    x = x.astype(jnp.int8)
    return jnp.dot(x, jnp.tile(x, (16, 1)), preferred_element_type=jnp.int32)


@pytest.mark.parametrize(("body", "build", "says"), MISTAKES)
def test_a_mistake_is_named_with_its_line(body, build, says):
    lines, first = inspect.getsourcelines(body)
    (line,) = [n for n, text in enumerate(lines, first) if text.endswith("# here\n")]
    with pytest.raises(tpu.KernelError, match=says) as caught:
        tpu.check(*build(body))
    assert re.search(rf"test_check\.py:{line}\b", str(caught.value))


@pytest.mark.parametrize(
    ("case", "says", "line"),
    [
        arithmetic("Mosaic lowering refuses.*sort", lambda x: jnp.sort(x)),
        arithmetic("Mosaic lowering refuses.*cumsum", lambda x: jnp.cumsum(x, axis=1)),
        arithmetic("cannot shift int8", lambda x: x.astype(jnp.int8) >> 4),
        arithmetic("no float16 arithmetic", lambda x: x.astype(jnp.float16) * 2),
    ],
)
def test_arithmetic_that_a_tpu_lacks(case, says, line):
    with pytest.raises(tpu.KernelError, match=says) as caught:
        tpu.check(*case)
    assert f"test_check.py:{line}" in str(caught.value)


def test_matmul_types_depend_on_the_chip():
    case = arithmetic("", int8_dot).values[0]
    with pytest.raises(tpu.KernelError, match="v4 cannot multiply int8 by int8"):
        tpu.check(*case)
    tpu.check(*case, chip="v5e")


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="JAX widens the sum itself")
def test_a_matmul_that_sums_in_16_bits():
    def narrow_dot(x):
        x = x.astype(jnp.bfloat16)
        return jnp.dot(x, jnp.tile(x, (16, 1)))

    with pytest.raises(tpu.KernelError, match="pass `preferred_element_type"):
        tpu.check(*arithmetic("", narrow_dot).values[0])


def test_a_scalar_stored_into_a_whole_buffer():
    def body(x, out, buf, sems, flag):
        buf[...] = 0.0

    with pytest.raises(tpu.KernelError, match="A store does not broadcast"):
        tpu.check(*one_core(body))


def test_fp8_may_be_stored_and_cast_on_any_chip():
    tpu.check(*arithmetic("", lambda x: x.astype(jnp.float8_e4m3fn)).values[0])


def blocks(body, rows, block, index=lambda i: (i, 0), grid=None, **params):
    spec = pl.BlockSpec(block, index)
    fn = pl.pallas_call(
        body,
        f32(rows, 128),
        grid=grid or (pl.cdiv(rows, block[0]),),
        in_specs=[spec],
        out_specs=spec,
        compiler_params=pltpu.CompilerParams(**params),
    )
    return fn, f32(rows, 128)


def copy_block(x, out):
    out[...] = x[...]


def accumulate(x, out):
    out[...] += x[...]


def scalar_store(x, out):
    out[...] = x[...]
    out[0, 0] = 1.0


@pytest.mark.parametrize(
    ("case", "says"),
    [
        (blocks(copy_block, 60, (12, 128)), "Mosaic lowering refuses.*divisible by 8"),
        (blocks(scalar_store, 8, (8, 128)), "Mosaic lowering refuses.*scalars to VMEM"),
        (blocks(copy_block, 16, (8, 128), grid=(3,)), r"out of range.* block \(2, 0\)"),
        (blocks(accumulate, 16, (8, 128)), "unwritten memory.* reads `out`"),
        (blocks(lambda x, out: None, 16, (8, 128)), "unwritten memory"),
        (blocks(copy_block, 32768, (8200, 128)), "VMEM overflow.* 16,793,600 bytes"),
        (blocks(copy_block, 64, (8, 128), vmem_limit_bytes=9000), "vmem_limit_bytes"),
        (
            blocks(
                *(copy_block, 8, (8, 128), lambda i: (0, 0), (2,)),
                dimension_semantics=["parallel"],
            ),
            "race.* core 1",
        ),
    ],
)
def test_mistakes_in_blockspecs(case, says):
    with pytest.raises(tpu.KernelError, match=says):
        tpu.check(*case)


def test_vmem_is_counted_with_padding_and_by_chip():
    def body(x, out, narrow):
        pltpu.sync_copy(x, out)

    def case(rows):
        x, scratch = f32(8, 128), [vmem(rows, 1)]
        return pl.kernel(
            body, out_type=x, mesh=tpu.core_mesh(), scratch_types=scratch
        ), x

    tpu.check(*case(32768))
    tpu.check(*case(32776), chip="v6e")
    with pytest.raises(tpu.KernelError, match=r"VMEM overflow.*`narrow` 16,781,312"):
        tpu.check(*case(32776))


def test_an_output_that_is_not_wholly_written():
    with pytest.warns(match="leaves all of its output `out` unwritten") as caught:
        tpu.check(*one_core(lambda x, out, buf, sems, flag: None))
    assert caught[0].filename == __file__
    with pytest.warns(match="leaves part of its output `out` unwritten"):
        tpu.check(*blocks(copy_block, 40, (16, 128), grid=(2,)))


def test_a_remote_copy_needs_a_barrier_of_its_own_or_the_compilers():
    def body(x, out, sent, received):
        copy = remote(x, out, sent, received, 1 - lax.axis_index("chip"))
        copy.start()
        copy.wait()

    def case(**options):
        return on_chips(
            body, (8, 128), [DMA, DMA], (0, 1), pltpu.CompilerParams(**options)
        )

    tpu.check(*case())
    with pytest.raises(tpu.KernelError, match="may not have entered"):
        tpu.check(*case(skip_device_barrier=True))


@pytest.mark.parametrize("file", [__file__, "/my course/kernels.py"], ids=["", "space"])
def test_a_body_that_returns_a_value(file):
    body = eval(compile("lambda x, out, buf, sems, flag: buf[0]", file, "eval"))
    with pytest.raises(tpu.KernelError, match="JAX refuses") as caught:
        tpu.check(*one_core(body))
    assert file not in str(caught.value)


def test_more_cores_than_the_chip_has():
    with pytest.raises(tpu.KernelError, match="asks for 2, but a v5e chip has 1"):
        tpu.check(*kernels.large_matmul(1, False, 256), chip="v5e")


def branches_on_data(holds_a_copy):
    def body(x, out, buf, sems, flag):
        pltpu.sync_copy(x, buf.at[0])

        @pl.when(buf[0].sum() > 0)
        def _():
            if holds_a_copy:
                pltpu.sync_copy(x, buf.at[1])
            buf[0] *= 2

        pltpu.sync_copy(buf.at[0], out)

    return one_core(body)[0]


def test_a_branch_on_vector_data():
    x = np.ones((8, 128), np.float32)
    np.testing.assert_array_equal(tpu.run(branches_on_data(False), x), 2 * x)
    with pytest.raises(tpu.KernelError, match="cannot predict a time"):
        tpu.simulate(branches_on_data(False), x)
    with pytest.raises(tpu.KernelError, match=r"cannot tell.*check=False"):
        tpu.run(branches_on_data(True), x)
    np.testing.assert_array_equal(
        tpu.run(branches_on_data(True), x, check=False), 2 * x
    )


def attention_gradient(q, k, v):
    def loss(*args):
        return flash_attention.flash_attention(*args, causal=True).sum()

    return jax.grad(loss, (0, 1, 2))(q, k, v)


def gather(chips, space):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:chips]), ("x",))
    fn = functools.partial(all_gather.all_gather, mesh=mesh, axis_name="x")
    return functools.partial(fn, memory_space=space), f32(16 * chips, 128)


def emitted_pipeline(rows):
    def body(x, out):
        spec = pl.BlockSpec((16, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(
            lambda _, x, out: copy_block(x, out),
            grid=(pl.cdiv(rows, 16),),
            in_specs=[spec],
            out_specs=[spec],
            _explicit_indices=True,
        )(x, out)

    return pl.kernel(body, out_type=f32(rows, 128), mesh=tpu.core_mesh()), f32(
        rows, 128
    )


BF16 = ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
HEADS = [f32(2, 2, 512, 128)] * 3
SOUND = {
    "JAX's matmul": (
        functools.partial(matmul.matmul, block_shape=(256, 512)),
        BF16,
        BF16,
    ),
    "JAX's attention": (flash_attention.flash_attention, *HEADS),
    "JAX's attention, backward": (attention_gradient, *HEADS),
    **{f"JAX's all_gather on {n}": gather(n, pltpu.VMEM) for n in (2, 4, 8)},
    "JAX's all_gather in HBM": gather(4, pl.ANY),
    "ragged blocks": blocks(copy_block, 40, (16, 128)),
    "ragged emit_pipeline": emitted_pipeline(40),
    "double buffering": kernels.pipeline("both_double", 2048, 2),
    "flows": kernels.flow_order([(0, 3), (1, 3), (1, 0)], 3),
    "one shot": kernels.one_shot([1, 2, 3], 32, 3),
    "ring": kernels.ring(32, 3),
    "ring of 16": kernels.ring(128, 1, range(16)),
    "two-core matmul": kernels.large_matmul(4, True, 512),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert tpu.check(*SOUND[name]) is None
