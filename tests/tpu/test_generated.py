"""The checker's verdicts on random programs, against two independent judges."""

from collections import Counter

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from common import tpu
from common.tpu import compat
from tests.tpu.programs import as_kernel, generate, judge


def verdict(code):
    try:
        tpu.check(*as_kernel(code))
    except tpu.KernelError as error:
        kind = str(error).split(".")[0]
        return "left over" if kind in ("never waited", "semaphore left over") else kind
    return "fine"


def interpreted(code, capture):
    """What JAX's own race detector says, with a clock for every copy."""
    fields = pltpu.InterpretParams.__dataclass_fields__
    clocks = {"exact_dma_clock_slots": 64}
    if not clocks.keys() <= fields.keys():
        clocks = {"vector_clock_size": 256}
    params = pltpu.InterpretParams(
        detect_races=True, dma_execution_mode="eager", **clocks
    )
    try:
        with pltpu.force_tpu_interpret_mode(params):
            fn, shape = as_kernel(code)
            jax.jit(fn)(np.ones(shape.shape, np.float32)).block_until_ready()
        jax.effects_barrier()
        said = capture.readouterr().out  # One version of JAX prints, and one raises.
    except jax.errors.JaxRuntimeError as error:
        said = str(error) + "".join(capture.readouterr())
    compat.reset_interpreter()
    if "RACE DETECTED" in said:
        return "race"
    return "left over" if "non-zero count" in said else said or "fine"


def test_verdicts_equal_those_of_trying_every_order():
    seen = Counter()
    for seed in range(250):
        code = generate(seed)
        seen[want := judge(code)] += 1
        assert verdict(code) == want, (seed, code)
    assert len(seen) == 4 and min(seen.values()) >= 5


@pytest.mark.parametrize("seed", range(16))
def test_verdicts_equal_those_of_jaxs_interpreter(seed, capfd):
    """The interpreter misses races on shared semaphores, and hangs on a deadlock."""
    programs = (generate(1000 * seed + i, tricky=False) for i in range(1000))
    kind = ["fine", "race", "fine", "race", "left over"][seed % 5]
    code = next(code for code in programs if verdict(code) == kind)
    assert interpreted(code, capfd) == kind, code
