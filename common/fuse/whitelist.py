"""Which of PyTorch's operations may enter a kernel, on which types and chips."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from common import tpu
from common.fuse.graph import DTYPES, REDUCTIONS

aten = torch.ops.aten

F32 = frozenset({torch.float32})
FLOATS = F32 | {torch.bfloat16, torch.float16}
FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
INTEGERS = frozenset({torch.int32, torch.int8, torch.uint8})
BOOL = frozenset({torch.bool})
NUMBERS = FLOATS | INTEGERS
TYPES = frozenset(getattr(torch, name) for name in DTYPES)

#: Operations that give a tensor new sizes and strides, and leave its memory alone.
VIEWS = frozenset(
    {
        *(aten.permute.default, aten.transpose.int, aten.t.default),
        *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim),
        *(aten.squeeze.dims, aten.select.int, aten.slice.Tensor, aten.expand.default),
        *(aten.reshape.default, aten.alias.default, aten.detach.default),
    }
)
_RESERVED = ("Data", "Scalar", "Load", "Transpose", "Broadcast", "Store", "Output")


class Unsupported(Exception):
    """Something must run in eager. The message is the reason."""


@dataclass(frozen=True)
class Rule:
    """Permission for one overload of an ATen operation to enter a kernel."""

    op: Any  #: such as ``torch.ops.aten.tanh.default``
    name: str  #: of its node in the loop graph, such as ``"Tanh"``
    #: JAX code on 32-bit values, such as ``"jnp.tanh({0})"``. It is run as written.
    formula: str = ""
    inputs: Collection[torch.dtype] = FLOATS
    outputs: Collection[torch.dtype] = FLOATS
    since: str | None = None  #: the oldest chip that may run it, such as ``"v5e"``
    fixed: tuple[Any, ...] = ()  #: what the arguments after the operands must be

    def __post_init__(self) -> None:
        if not isinstance(self.op, torch._ops.OpOverload):
            raise ValueError(
                f"op is {self.op!r}, but must be one overload, such as "
                "torch.ops.aten.tanh.default."
            )
        if not re.fullmatch(r"[A-Z][A-Za-z0-9]*", self.name) or self.name in _RESERVED:
            raise ValueError(f"name is {self.name!r}, but must be new, like 'Tanh'.")
        if self.is_elementwise != ("{0}" in self.formula):
            raise ValueError(
                f"formula is {self.formula!r}. An elementwise operation needs one that "
                "holds {0}, and a cast or a reduction takes none."
            )
        if self.since is not None:
            generation(self.since)

    @property
    def is_elementwise(self) -> bool:
        return self.name not in ("Cast", "Mean", *REDUCTIONS)

    @property
    def arity(self) -> int:
        """How many of the leading arguments are operands."""
        return 1 + max(map(int, re.findall(r"\{(\d+)\}", self.formula)), default=0)


def generation(chip: str) -> int:
    """4 for "v4", 5 for "v5e" and "v5p", and so on."""
    if not isinstance(chip, str) or chip not in tpu.CHIPS:
        known = ", ".join(tpu.CHIPS)
        raise ValueError(f"chip is {chip!r}, but must be one of {known}.")
    return tpu.CHIPS[chip].sheet.generation


def _rules(overloads: str, *args: Any, **kwargs: Any) -> Iterator[Rule]:
    for overload in overloads.split():
        packet, _, name = overload.partition(".")
        yield Rule(getattr(getattr(aten, packet), name or "default"), *args, **kwargs)


_REAL = NUMBERS | BOOL
_BITS = (INTEGERS, INTEGERS)
_SIGN = "jnp.where({0} > 0, 1.0, jnp.where({0} < 0, -1.0, 0.0))"  # 0 for NaN, too.
_LEFT_SHIFTS = """
    __lshift__.Tensor __lshift__.Scalar
    bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar
"""
_RIGHT_SHIFTS = _LEFT_SHIFTS.replace("lshift", "rshift").replace("left", "right")

#: The rules that a `Backend` has by default.
WHITELIST = (
    *_rules("add.Tensor add.Scalar", "Add", "{0} + {1}", _REAL, NUMBERS),
    *_rules("sub.Tensor sub.Scalar", "Sub", "{0} - {1}", NUMBERS, NUMBERS),
    *_rules("rsub.Tensor rsub.Scalar", "Sub", "{1} - {0}", NUMBERS, NUMBERS),
    *_rules("mul.Tensor mul.Scalar", "Mul", "{0} * {1}", _REAL, NUMBERS),
    *_rules("div.Tensor div.Scalar", "Div", "{0} / {1}", _REAL),
    *_rules("reciprocal", "Reciprocal", "1 / {0}"),
    *_rules("pow.Tensor_Tensor", "Pow", "jnp.power({0}, {1})"),
    *_rules("pow.Tensor_Scalar", "Square", "{0} * {0}", fixed=(2,)),
    *_rules("sqrt", "Sqrt", "jnp.sqrt({0})"),
    *_rules("rsqrt", "Rsqrt", "jax.lax.rsqrt({0})"),
    *_rules("abs", "Abs", "jnp.abs({0})"),
    *_rules("neg", "Neg", "-{0}"),
    *_rules("sgn sign", "Sgn", _SIGN),
    *_rules("exp", "Exp", "jnp.exp({0})"),
    *_rules("log1p", "Log1p", "jnp.log1p({0})"),
    *_rules("sigmoid", "Sigmoid", "jax.lax.logistic({0})"),
    *_rules("silu", "Silu", "{0} / (1 + jnp.exp(-{0}))"),
    *_rules("relu", "Relu", "jnp.where({0} < 0, 0.0, {0})"),
    *_rules("clamp", "Clamp", "jnp.clip({0}, {1}, {2})"),
    *_rules("clamp clamp_min maximum", "Maximum", "jnp.maximum({0}, {1})"),
    *_rules("clamp_max minimum", "Minimum", "jnp.minimum({0}, {1})"),
    *_rules("remainder.Tensor remainder.Scalar", "Remainder", "remainder({0}, {1})"),
    # In 16 bits, eager rounds the steps of this one as well as its result.
    *_rules("floor_divide", "FloorDivide", "floor_divide({0}, {1})", F32, F32),
    *_rules("ge.Tensor ge.Scalar", "Ge", "{0} >= {1}", NUMBERS, BOOL),
    *_rules("le.Tensor le.Scalar", "Le", "{0} <= {1}", NUMBERS, BOOL),
    *_rules("gt.Tensor gt.Scalar", "Gt", "{0} > {1}", NUMBERS, BOOL),
    *_rules("lt.Tensor lt.Scalar", "Lt", "{0} < {1}", NUMBERS, BOOL),
    *_rules("eq.Tensor eq.Scalar", "Eq", "{0} == {1}", NUMBERS, BOOL),
    *_rules("ne.Tensor ne.Scalar", "Ne", "{0} != {1}", NUMBERS, BOOL),
    *_rules("bitwise_and.Tensor bitwise_and.Scalar", "And", "{0} & {1}", *_BITS),
    *_rules("bitwise_or.Tensor bitwise_or.Scalar", "Or", "{0} | {1}", *_BITS),
    *_rules("bitwise_xor.Tensor bitwise_xor.Scalar", "Xor", "{0} ^ {1}", *_BITS),
    *_rules(_LEFT_SHIFTS, "ShiftLeft", "shift_left({0}, {1})", *_BITS),
    *_rules(_RIGHT_SHIFTS, "ShiftRight", "shift_right({0}, {1})", *_BITS),
    *_rules("sum sum.dim_IntList", "Sum"),
    *_rules("mean mean.dim", "Mean"),
    *_rules("max amax", "Max"),
    *_rules("min amin", "Min"),
    # No float becomes an integer: out of range, each machine gives its own answer.
    *_rules("_to_copy clone", "Cast", "", _REAL, FLOATS | BOOL),
    *_rules("_to_copy clone", "Cast", "", INTEGERS | BOOL, INTEGERS),
    # A precaution, untried on hardware: JAX's data sheet lists no FP8 type for v4.
    *_rules("_to_copy", "Cast", "", FLOATS | FP8, FLOATS | FP8, since="v5e"),
)


def find(
    rules: Sequence[Rule],
    op: Any,
    args: Sequence[Any],
    result: torch.dtype,
    chip: str | None,
) -> Rule:
    """The first of `rules` that admits ``op(*args)``, or else `Unsupported`."""
    rules = [rule for rule in rules if rule.op == op]
    inputs = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
    rules = [r for r in rules if inputs <= set(r.inputs) and result in r.outputs]
    if not (rules and inputs and inputs | {result} <= TYPES):
        names = " and ".join(sorted(map(type_name, inputs))) or "plain numbers"
        raise Unsupported(f"no rule takes {names} to {type_name(result)}")
    rules = [r for r in rules if _takes(r, args)]
    if not rules:
        raise Unsupported("no rule takes these arguments")
    for rule in rules:
        if not (chip and rule.since and generation(chip) < generation(rule.since)):
            return rule
    raise Unsupported(f"it needs {rules[0].since} or newer, and the chip is {chip}")


def _takes(rule: Rule, args: Sequence[Any]) -> bool:
    operands, rest = args[: rule.arity], tuple(args[rule.arity :])
    if len(operands) < rule.arity or any(isinstance(x, torch.Tensor) for x in rest):
        return False
    numeric = all(isinstance(x, torch.Tensor | int | float) for x in operands)
    return numeric and (rest == rule.fixed or not rule.is_elementwise)


def type_name(dtype: torch.dtype) -> str:
    """The name that PyTorch and JAX share, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")
