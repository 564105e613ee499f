"""The model's predictions for published single operations, apart from whole kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks import tpu_kernels as kernels
from benchmarks.tpu_cases import slope
from benchmarks.tpu_kernels import DMA, f32, vmem
from common import tpu

#: The published times of arithmetic include a measuring harness. It takes this long
#: around elementwise work, and about 20 cycles around the rest.
HARNESS = 39
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "affine": lambda x: x * 2 + 1,
    "where": lambda x, y: jnp.where(x > y, x, y),
    "exp": lambda x: jnp.exp(x),
    "div": lambda x, y: x / y,
    "sigmoid": lambda x: jax.nn.sigmoid(x),
    "sin": lambda x: jnp.sin(x),
}


def computing(f: Callable[..., Any], *shapes: ShapeDtypeStruct) -> float:
    """The predicted cycles of `f` from VMEM to VMEM."""

    def body(*refs: Any) -> None:
        with jax.named_scope("f"):
            refs[-1][...] = f(*(ref[...] for ref in refs[:-1]))

    return tpu.simulate(
        pl.pallas_call(body, jax.eval_shape(f, *shapes)), *shapes
    ).regions["f"]


def copying(stages: list[str], kib: int, repeats: int) -> kernels.Case:
    """Stages in turn. "rw" starts a read and a write, and then waits for both."""
    x = f32(2 * kib, 128)

    def body(x: Any, out: Any, buf: Any, sems: Any) -> None:
        @pl.loop(0, repeats)
        def _(_: Any) -> None:
            for stage in stages:
                ends = [
                    (x, buf.at[i]) if way == "r" else (buf.at[i], out)
                    for i, way in enumerate(stage)
                ]
                started = [pltpu.async_copy(*e, sems.at[i]) for i, e in enumerate(ends)]
                for copy in started:
                    copy.wait()

    scratch = [vmem(2, *x.shape), DMA((2,))]
    return pl.kernel(body, out_type=x, mesh=tpu.core_mesh(), scratch_types=scratch), x


def barriers(repeats: int) -> kernels.Case:
    def body(x: Any, out: Any) -> None:
        pl.loop(0, repeats)(lambda _: kernels.barrier())

    return kernels.on_chips(body, (8, 128), [])


def copies() -> Iterator[tuple[str, float]]:
    patterns = [
        *(
            (f"local_dma/hbm_to_vmem/{kib}KiB", ["r"], kib)
            for kib in (4, 256, 1024, 4096)
        ),
        *(
            (f"local_dma/vmem_to_hbm/{kib}KiB", ["w"], kib)
            for kib in (4, 256, 1024, 4096)
        ),
        *(
            (f"local_dma/two_reads_concurrent/{kib}KiB", ["rr"], kib)
            for kib in (32, 1024)
        ),
        ("overlap/read_only/256KiB", ["r"], 256),
        ("overlap/write_only/256KiB", ["w"], 256),
        ("overlap/read_then_write/256KiB", ["r", "w"], 256),
        ("overlap/read_with_write/256KiB", ["rw"], 256),
        ("overlap/two_reads/256KiB", ["rr"], 256),
    ]
    for case, stages, kib in patterns:
        yield case, slope(partial(copying, stages, kib))
    yield "barrier/four_chips", slope(barriers)


def arithmetic() -> Iterator[tuple[str, float]]:
    x = f32(1024, 128)
    for name, f in _ELEMENTWISE.items():
        yield (
            f"elementwise/{name}/1024",
            HARNESS + computing(f, *[x] * f.__code__.co_argcount),
        )
    others: dict[str, Any] = {
        "reduction/sum_axis0_1024x128_plain": (lambda x: x.sum(0, keepdims=True), x),
        "reduction/sum_axis1_1024x128_plain": (lambda x: x.sum(1, keepdims=True), x),
        "reduction/sum_axisall_8x128_plain": (
            lambda x: x.sum(keepdims=True),
            f32(8, 128),
        ),
        "transpose/float32_128x128_x1": (jnp.transpose, f32(128, 128)),
        "transpose/float32_256x256_x1": (jnp.transpose, f32(256, 256)),
    }
    dot = partial(jnp.dot, preferred_element_type=jnp.float32)
    for m, k, n in [(16, 128, 128), (1024, 128, 128), (128, 256, 128)]:
        shapes = (ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(m, k), (k, n)])
        others[f"matmul/bfloat16_{m}x{k}x{n}_default"] = (dot, *shapes)
    exact = partial(dot, precision="highest")
    others["matmul/float32_128x128x128_highest"] = (exact, f32(128, 128), f32(128, 128))
    for case, call in others.items():
        yield case, 20 + computing(*call)
