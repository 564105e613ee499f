"""What a core's arithmetic costs.

A core issues one bundle of instructions a cycle, with a slot for each of its units, and
the compiler packs the slots well. So a stretch of code with no wait or branch in it
takes as long as its busiest unit, plus the time to fill each pipeline that it uses.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from common.tpu.chips import Chip
from common.tpu.memory import LANES, SUBLANES
from common.tpu.ops import Work
from common.tpu.program import Step, Value

#: Cycles, by the unit that spends them.
Demand = dict[str, float]

LOAD, STORE = "vector load", "vector store"
MULTIPLY, ADD, ALU = "vector multiply", "vector add", "vector ALUs"
SPECIAL, CROSS_LANE = "transcendental unit", "cross-lane units"
MXU, WEIGHTS = "MXU", "MXU weight loading"

#: Cycles from an instruction entering a unit to its result, where that is not 1.
_FILL = {SPECIAL: 7, CROSS_LANE: 75, MXU: 180, ALU: 0, WEIGHTS: 0}

#: Cycles of each unit for one register. The two ALUs together take two instructions a
#: cycle, but only one of them multiplies floats and only the other adds them.
_PLAIN: Demand = {ALU: 0.5}
_FLOAT: dict[str, Demand] = {
    kind: cycles
    for kinds, cycles in [
        ("mul", {MULTIPLY: 1, ALU: 0.5}),
        ("add sub add_any", {ADD: 1, ALU: 0.5}),
        ("exp exp2 log log1p tanh rsqrt", {SPECIAL: 2.0}),
        ("div reciprocal", {SPECIAL: 2, ALU: 6.75}),
        ("sqrt", {SPECIAL: 2, ALU: 6.0}),
        ("logistic", {SPECIAL: 4, ALU: 8.6}),
        ("sin cos", {ALU: 98.5}),
    ]
    for kind in kinds.split()
}
_INTEGER: dict[str, Demand] = {"mul": {ALU: 16.5}, "div": {ALU: 97}, "rem": {ALU: 97}}
_FROM_8_BITS, _TO_8_BITS = {ALU: 9.0}, {ALU: 14.0}
_CROSS_LANE_CYCLES = 4  # Two units, each taking a register every 8 cycles.
_CHAINED_CYCLES = 2  # An add that needs the sum before it.
_FREE = {
    "reshape",
    "squeeze",
    "slice",
    "concatenate",
    "bitcast_convert_type",
    "bitcast",
}


def registers(shape: Sequence[int], bits: int = 32) -> int:
    """How many 8 x 128 x 32-bit vector registers an array fills."""
    *outer, rows, columns = (1, 1, *shape)
    tiles = math.ceil(rows / (SUBLANES * 32 // bits)) * math.ceil(columns / LANES)
    return math.prod(outer) * tiles


def demand(step: Step, chip: Chip) -> Demand:
    """What a step of arithmetic needs. Scalars count as free."""
    if step.kind in _FREE or not any(v.shape for v in (*step.inputs, *step.outputs)):
        return {}
    if not step.inputs or not step.outputs:
        return {}
    first, result = step.inputs[0], step.outputs[0]
    if step.kind == "dot_general":
        return _matmul(step, chip)
    if step.kind.startswith(("reduce_", "arg")):
        return _reduction(first, step.params["axes"])
    if step.kind in ("transpose", "roll"):
        return _shuffle(step)
    if step.kind == "broadcast_in_dim":
        return _spreading([first], result)
    table = _FLOAT if jnp.issubdtype(result.dtype, jnp.floating) else _INTEGER
    each = table.get(step.kind, _PLAIN)
    if step.kind == "convert_element_type" and bool not in (first.dtype, result.dtype):
        each = _FROM_8_BITS if first.bits <= 8 else each
        each = _TO_8_BITS if result.bits <= 8 else each
    # The ALUs work on 32 bits, whatever the type in memory.
    needs = {unit: cycles * registers(result.shape) for unit, cycles in each.items()}
    return needs | _spreading(step.inputs, result)


def _spreading(operands: Sequence[Value], result: Value) -> Demand:
    """Copying columns across the lanes, whether or not the kernel spells that out."""
    columns = sum(registers(v.shape) for v in operands if v.shape[-1:] == (1,))
    if not columns or result.shape[-1:] in ((), (1,)):
        return {}
    return {CROSS_LANE: columns * _CROSS_LANE_CYCLES}


def _matmul(step: Step, chip: Chip) -> Demand:
    """Each block of weights is loaded once, and then all the rows stream through it."""
    left, right = step.inputs
    (inner, _), (batch, _) = step.params["dimension_numbers"]
    batches = math.prod(left.shape[axis] for axis in batch)
    depth = math.prod(left.shape[axis] for axis in inner)
    rows = math.prod(left.shape) // (batches * depth)
    columns = math.prod(right.shape) // (batches * depth)

    sheet, side = chip.sheet, chip.sheet.mxu_column_size
    peak = sheet.bf16_ops_per_second
    if left.bits <= 8 and jnp.issubdtype(left.dtype, jnp.integer):
        peak = sheet.int8_ops_per_second or peak
    rows_per_cycle = peak / chip.clock_hz / (2 * side * side)
    exact = jax.lax.Precision.HIGHEST in (step.params["precision"] or ())
    passes = 6 if exact and left.bits == 32 else 1
    blocks = passes * batches * math.ceil(depth / side) * math.ceil(columns / side)
    sums = (math.ceil(depth / side) - 1) * registers(step.outputs[0].shape)
    return {
        MXU: blocks * math.ceil(rows / SUBLANES) * SUBLANES / rows_per_cycle,
        WEIGHTS: blocks * chip.mxu_load * (side / LANES) ** 2,
        ADD: sums,
        ALU: sums / 2,
    }


def _reduction(operand: Value, axes: Sequence[int]) -> Demand:
    """Registers are first combined with each other, and then across their lanes."""
    kept = [1 if axis in axes else size for axis, size in enumerate(operand.shape)]
    before, after = registers(operand.shape), registers(kept)
    chain = before // after * _CHAINED_CYCLES
    needs = {ADD: max(before - after, chain), ALU: (before - after) / 2}
    if len(operand.shape) - 1 in axes:
        needs[CROSS_LANE] = after * _CROSS_LANE_CYCLES
    return needs


def _shuffle(step: Step) -> Demand:
    shape = step.inputs[0].shape
    if step.kind == "roll":
        if step.params["axis"] < len(shape) - 1:  # A rotation and a select.
            return {ALU: registers(shape)}
        return {CROSS_LANE: registers(shape) * _CROSS_LANE_CYCLES}
    if step.params["permutation"][-1] == len(shape) - 1:
        return {ALU: registers(shape) / 2}
    # Each of the two units turns a whole 128 x 128 block at a time.
    blocks = math.prod(shape[:-2]) * math.prod(math.ceil(n / LANES) for n in shape[-2:])
    return {CROSS_LANE: math.ceil(blocks / 2) * LANES}


def stretch(needs: Demand) -> Work:
    """The time for all the arithmetic between two waits or branches."""
    used = [unit for unit, cycles in needs.items() if cycles]
    # In a tie, the arithmetic is the better name for it.
    busiest = max(used, key=lambda unit: (needs[unit], unit not in (LOAD, STORE)))
    return Work(needs[busiest] + sum(_FILL.get(unit, 1) for unit in used), busiest)
