"""Operations that are put off, in the hope that they will share a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from common.fuse import indexing, whitelist
from common.fuse.whitelist import FLOATS, TYPES, Rule, Unsupported, aten

# Eager multiplies and divides a 16-bit tensor by a scalar without rounding the scalar.
_KEEP_SCALAR = (aten.mul, aten.div)
_CAST_OPTIONS = {"dtype", "layout", "device", "memory_format"}


@dataclass(eq=False)
class Pending:
    """The result of ``op(*args, **kwargs)``, which may not have been computed yet."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    meta: torch.Tensor  #: the result's type, size and strides, with no data
    tensor: torch.Tensor | None = None  #: the result, once it exists
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((source.depth for source in self.sources), default=0)

    @property
    def sources(self) -> list["Pending"]:
        """The arguments that are still to be computed."""
        return [x for x in map(settled, self.args) if isinstance(x, Pending)]

    def settle(self, tensor: torch.Tensor) -> None:
        """Record the result, and let go of the memory that it was made from."""
        self.tensor, self.args = tensor, ()


@dataclass(eq=False, kw_only=True)
class View(Pending):
    source_index: indexing.ViewMap


@dataclass(eq=False, kw_only=True)
class Computed(Pending):
    rule: Rule
    operand_types: tuple[torch.dtype, ...]  #: what eager converts each operand to
    dims: tuple[int, ...]  #: those that a reduction removes


def settled(value: Any) -> Any:
    """The tensor of a `Pending` that has one. Anything else comes back as it is."""
    done = isinstance(value, Pending) and value.tensor is not None
    return value.tensor if done else value


def meta(value: Any) -> Any:
    """A tensor's description without its data. Anything else comes back as it is."""
    if isinstance(value, torch.Tensor):
        size, strides = value.shape, value.stride()
        return torch.empty_strided(size, strides, dtype=value.dtype, device="meta")
    return value.meta if isinstance(value, Pending) else value


def view(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> View | None:
    """A view of a pending value, or None if strides cannot describe it."""
    source, *rest = args
    shape = source.meta.shape
    probe = op(torch.empty(shape, device="meta"), *rest, **kwargs)
    if not probe.numel():
        return None
    offset = probe.storage_offset()
    index = indexing.view_map(shape, probe.shape, probe.stride(), offset)
    if index is None:
        return None
    return View(op, args, kwargs, op(source.meta, *rest, **kwargs), source_index=index)


def computed(
    op: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rules: Sequence[Rule],
    chip: str | None,
) -> Computed:
    """Put off an operation that `rules` admit, or else raise `Unsupported`."""
    if not any(rule.op == op for rule in rules):
        raise Unsupported("it is not in the whitelist")
    map_aggregate((args, kwargs), _check_plain)
    if kwargs.get("device", torch.device("cpu")).type != "cpu":
        raise Unsupported("its result is not on the CPU")
    metas = [meta(arg) for arg in args]
    result = op(*metas, **{k: v for k, v in kwargs.items() if k != "device"})
    if not isinstance(result, torch.Tensor):
        raise Unsupported("its result is not one tensor")
    rule = whitelist.find(rules, op, metas, result.dtype, chip)
    known = set() if rule.is_elementwise else _CAST_OPTIONS
    if unknown := sorted(kwargs.keys() - known):
        raise Unsupported(f"no rule takes the argument `{unknown[0]}`")
    types = _operand_types(rule, metas[: rule.arity], result.dtype)
    reduces = not rule.is_elementwise and rule.name != "Cast"
    dims = _reduced_dims(metas) if reduces else ()
    return Computed(op, args, kwargs, result, rule=rule, operand_types=types, dims=dims)


def _check_plain(value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        return
    ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    if not (ordinary and value.is_cpu and value.layout == torch.strided):
        raise Unsupported("an input is not a plain tensor on the CPU")
    if value.is_neg() or value._is_zerotensor() or not torch._C._has_storage(value):
        raise Unsupported("an input's memory does not hold its values")
    if not value.numel():
        raise Unsupported("an input is empty")


def _reduced_dims(metas: Sequence[Any]) -> tuple[int, ...]:
    rank = metas[0].dim()
    asked = metas[1] if len(metas) > 1 and metas[1] and rank else range(rank)
    return tuple(sorted(dim % rank for dim in asked))


def _operand_types(
    rule: Rule, operands: Sequence[Any], result: torch.dtype
) -> tuple[torch.dtype, ...]:
    common = result
    if result == torch.bool and rule.is_elementwise:  # A test sees its inputs' type.
        if len(operands) > 2:
            raise Unsupported("it makes a bool from more than two operands")
        common = torch.result_type(operands[0], operands[-1])
    if common not in TYPES:
        raise Unsupported(f"it works in {whitelist.type_name(common)}")
    # Eager does not round the terms of a mean to the type of its result.
    types = [torch.float32 if rule.name == "Mean" else common] * len(operands)
    if rule.op.overloadpacket in _KEEP_SCALAR and common in FLOATS - whitelist.F32:
        second = operands[1]
        if not isinstance(second, torch.Tensor) or second.numel() == 1:
            types[1] = torch.float32
        elif second.dtype == torch.int32:
            raise Unsupported("how eager rounds an int32 factor depends on its layout")
    for operand, dtype in zip(operands, types, strict=True):
        if not isinstance(operand, torch.Tensor):
            number(operand, dtype)
    return tuple(types)


def number(value: float, dtype: torch.dtype) -> float:
    """A Python number as an operand of `dtype`, or `Unsupported` if it does not fit."""
    if dtype in whitelist.INTEGERS:
        if torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            return int(value)
    elif dtype in FLOATS and not (isinstance(value, int) and abs(value) > 2**53):
        normal = torch.finfo(torch.float32).tiny <= abs(value) <= torch.finfo(dtype).max
        if normal or value == 0 or not math.isfinite(value):
            if dtype == torch.float32:  # The kernel's own constant rounds alike.
                return float(value)
            return torch.tensor(value, dtype=dtype, device="cpu").item()
    raise Unsupported(f"{value} does not fit in {whitelist.type_name(dtype)}")
