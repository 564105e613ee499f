"""How long the checker and the simulator take, beside JAX's interpreter."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from benchmarks import report
from benchmarks import tpu_kernels as kernels
from common import tpu

FLOWS = [(0, 3), (1, 3), (1, 0)]
Build = Callable[[], kernels.Case]


def seconds(tool: Callable[..., Any], build: Build) -> float:
    """The best of three calls, each with a new kernel and with JAX's caches cleared."""
    times = []
    for _ in range(3):
        jax.clear_caches()
        start = time.perf_counter()
        tool(*build())
        times.append(time.perf_counter() - start)
    return min(times)


def ones(shape: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.ones(shape.shape, shape.dtype)


def interpreter_seconds(build: Build) -> float:
    def build_interpreted() -> kernels.Case:
        with pltpu.force_tpu_interpret_mode():
            return build()

    def call(fn: Any, shape: jax.ShapeDtypeStruct) -> None:
        jax.jit(fn)(ones(shape)).block_until_ready()

    return seconds(call, build_interpreted)


def refusal(*case: Any) -> None:
    with suppress(tpu.KernelError):
        tpu.simulate(*case)
        raise AssertionError("This was meant to be refused.")


def flows(repeats: int, rows: int = 2048) -> Build:
    return lambda: kernels.flow_order(FLOWS, repeats, rows)


def main() -> None:
    interpreted = interpreter_seconds(flows(64))
    tools: dict[str, Callable[..., Any]] = {
        "`tpu.simulate`": tpu.simulate,
        "`tpu.check`": tpu.check,
        "`tpu.run`": lambda fn, shape: tpu.run(fn, ones(shape)),
    }
    times = {name: seconds(tool, flows(64)) for name, tool in tools.items()}
    times["JAX's interpreter"] = interpreted
    beside = [[n, f"{t:.3f}", f"{interpreted / t:.1f}"] for n, t in times.items()]

    sizes: dict[str, Build] = {
        "Regions kernel": lambda: kernels.regions("flat"),
        "Three flows, 640 repeats": flows(640),
        "Three flows, 6,400 repeats": flows(6400),
        "Three flows of 100 KiB, 640 repeats": flows(640, 200),
        "Two-core matmul, 2048³": lambda: kernels.large_matmul(4, True, 512),
        "Ring all-reduce on 64 chips": lambda: kernels.ring(2048, 1, range(64)),
    }
    scaling = [
        [name, *(f"{seconds(tool, build):.3f}" for tool in (tpu.simulate, tpu.check))]
        for name, build in sizes.items()
    ]
    report.write(
        "tpu",
        "Each time is the best of three calls on a new kernel, with JAX's caches "
        "cleared, so it includes tracing and compiling. `tpu.run` is the check and "
        "then the interpreter.",
        report.table(
            ["Three flows of 1 MiB, 64 repeats", "Seconds", "Times faster"], beside
        ),
        report.table(["Seconds for", "`simulate`", "`check`"], scaling),
        f"Refusing a billion repeats takes {seconds(refusal, flows(10**9)):.3f} s.",
        report.machine("jax", "simpy"),
    )


if __name__ == "__main__":
    main()
