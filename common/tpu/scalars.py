"""Integer and boolean arithmetic as the scalar unit does it, at Python's speed."""

import operator
from collections.abc import Callable
from functools import cache

from common.tpu.program import Step


def _divide(a: int, b: int) -> int:
    """Towards zero, where Python rounds down. XLA defines a / 0 as -1."""
    if b == 0:
        return -1
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_RULES: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "sign": lambda a: (a > 0) - (a < 0),
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "select_n": lambda which, *cases: cases[which],
    "convert_element_type": lambda a: a,
    "multiple_of": lambda a: a,
}


@cache
def _cast(kind: str, bits: int) -> Callable[[int], int]:
    """Wraps a Python integer into the range of a NumPy kind of type."""
    if kind == "b":
        return bool
    lowest = -(1 << bits - 1) if kind == "i" else 0
    return lambda number: (number - lowest) % (1 << bits) + lowest


def rule(step: Step) -> Callable[..., int] | None:
    """A quick way to compute `step`, if it is one of the common integer operations."""
    if step.kind not in _RULES or not all(
        value.shape == () and getattr(value.dtype, "kind", "?") in "biu"
        for value in (*step.inputs, *step.outputs)
    ):
        return None
    exact, (result,) = _RULES[step.kind], step.outputs
    cast = _cast(result.dtype.kind, result.bits)
    return lambda *args: cast(exact(*args))
