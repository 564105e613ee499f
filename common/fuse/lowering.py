"""From pending operations to the loop graph of one kernel.

Each result is asked for its element at a point of the loop nest, and passes the
question on to its operands. A view only changes the question, so it costs nothing, and
ends up in the strides of a Load.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from common.fuse import indexing
from common.fuse.builder import Builder, memory_order, wide
from common.fuse.graph import REDUCTIONS, Graph, Node
from common.fuse.indexing import Index
from common.fuse.pending import Computed, Pending, View, meta, number, settled
from common.fuse.whitelist import type_name

#: How often one kernel may compute a value, each time at another index.
_MOST_REPEATS = 16


class Misfit(Exception):
    """`value` cannot share this loop nest, and needs a kernel of its own."""

    def __init__(self, value: Computed) -> None:
        self.value = value


class _Deeper(Exception):
    """A reduction needs further loops, of these sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    data: dict[str, torch.Tensor]  #: a tensor on the memory of each Data node
    results: Sequence[Computed]  #: one for each Store


def lower(results: Sequence[Computed]) -> Lowered:
    """One graph for all of `results`, in the loop nest of the first, or `Misfit`."""
    root = results[0].meta
    sizes = [n for n in root.shape if n > 1]
    strides = [s for n, s in zip(root.shape, root.stride(), strict=True) if n > 1]
    try:
        lowered = _Lowering(sizes, strides, may_deepen=True).run(results)
    except _Deeper as deeper:
        sizes += deeper.sizes
        lowered = _Lowering(sizes, []).run(results)
    if not lowered.graph.find(*REDUCTIONS):
        return lowered
    # A reduction reads more than it writes, so its loops follow its largest input.
    largest = max(lowered.graph.find("Load"), key=lambda node: math.prod(node.size))
    by_axis = dict(zip(largest.axis, largest.strides, strict=True))
    return _Lowering(sizes, [by_axis[a] for a in _names(len(sizes))]).run(results)


def _names(count: int) -> list[str]:
    return ["ijklmn"[d] if d < 6 else f"i{d}" for d in range(count)]


class _Lowering:
    """One attempt, with loops of `sizes`, nested in the memory order of `strides`."""

    def __init__(
        self, sizes: Sequence[int], strides: Sequence[int], may_deepen: bool = False
    ) -> None:
        self.sizes = dict(zip(_names(len(sizes)), sizes, strict=True))
        self.may_deepen = may_deepen
        known = dict(zip(self.sizes, strides, strict=False))
        order = memory_order({axis: known.get(axis, 0) for axis in self.sizes})
        padding = ["u", "v"][: max(2 - len(order), 0)]  # A TPU has no arrays of rank 1.
        self.axes = [*padding, *order]
        self.builder = Builder({axis: self.sizes.get(axis, 1) for axis in self.axes})
        self.memories: dict[tuple[int, int, str], Node] = {}
        self.data: dict[str, torch.Tensor] = {}
        self.answers: dict[tuple[Pending, bytes], Node] = {}
        self.asked: Counter[Computed] = Counter()
        self.reduced: set[str] = set()

    def run(self, results: Sequence[Computed]) -> Lowered:
        ignored = []
        for result in results:
            dims = self.place(result)
            index = indexing.along(dims, self.axes)
            strides, _ = indexing.address(index, result.meta.stride(), self.axes)
            node = self.element(result, index)
            self.builder.store(node, strides, type_name(result.meta.dtype))
            ignored.append(self.sizes.keys() - set(dims))
        # A result is written again at each step along an axis that it ignores. Those
        # steps must come in a row, on one core, as only the reduced axes do together.
        for result, axes in zip(results[1:], ignored[1:], strict=True):
            if axes and axes != self.reduced:
                raise Misfit(result)
        return Lowered(self.builder.finish(), self.data, results)

    def place(self, result: Computed) -> list[str | None]:
        """A loop axis for each dimension of a result: the next one of its size."""
        unused = iter(self.sizes)
        dims = [
            next((a for a in unused if self.sizes[a] == n), "") if n > 1 else None
            for n in result.meta.shape
        ]
        if "" in dims:
            raise Misfit(result)
        return dims

    def element(self, value: Any, index: Index) -> Node:
        value = settled(value)
        if isinstance(value, torch.Tensor):
            return self.load(value, index)
        if isinstance(value, View):
            return self.element(value.args[0], value.source_index(index))
        if (key := (value, index.tobytes())) not in self.answers:
            self.count(value)
            step = self.elementwise if value.rule.is_elementwise else self.reduction
            node = step(value, index)
            self.answers[key] = self.builder.round(node, type_name(value.meta.dtype))
        return self.answers[key]

    def count(self, value: Computed) -> None:
        """End the kernel before repeats multiply, as in a stencil of a stencil."""
        self.asked[value] += 1
        if self.asked[value] > _MOST_REPEATS:
            repeated = (v for v, times in self.asked.items() if times > 1)
            raise Misfit(max(repeated, key=lambda v: v.depth))

    def load(self, tensor: torch.Tensor, index: Index) -> Node:
        storage, dtype = tensor.untyped_storage(), type_name(tensor.dtype)
        length = storage.nbytes() // tensor.itemsize
        if (key := (storage.data_ptr(), length, dtype)) not in self.memories:
            self.memories[key] = self.builder.data(dtype, length)
            self.data[self.memories[key].name] = tensor
        strides, offset = indexing.address(index, tensor.stride(), self.axes)
        offset += int(tensor.storage_offset())
        return self.builder.load(self.memories[key], strides, offset)

    def operand(self, value: Any, index: Index, dtype: torch.dtype) -> Node:
        node = self.element(value, index)
        if meta(value).dtype == dtype:
            return node
        return self.builder.round(node, type_name(dtype))

    def elementwise(self, value: Computed, index: Index) -> Node:
        operands = [
            number(arg, dtype)
            if isinstance(arg, int | float)
            else self.operand(arg, indexing.broadcast(index, meta(arg).shape), dtype)
            for arg, dtype in zip(value.args, value.operand_types, strict=False)
        ]
        result = type_name(value.meta.dtype)
        gives = result if result == "bool" else wide(result)
        rule = value.rule
        return self.builder.compute(rule.name, rule.formula, operands, gives)

    def reduction(self, value: Computed, index: Index) -> Node:
        """A reduction. A cast is one that removes no dimensions."""
        shape = meta(value.args[0]).shape
        long = [dim for dim in value.dims if shape[dim] > 1]
        axes = self.claim(value, index, [shape[dim] for dim in long]) if long else []
        walked = dict(zip(long, axes, strict=True))
        inner = indexing.along([walked.get(d) for d in range(len(shape))], self.axes)
        kept = [dim for dim in range(len(shape)) if dim not in value.dims]
        inner[kept] = index[kept] if len(index) == len(shape) else index
        node = self.operand(value.args[0], inner, value.operand_types[0])
        if value.rule.name != "Mean":
            return self.builder.reduce(value.rule.name, node, axes)
        count = float(math.prod(shape[dim] for dim in long))
        total = self.builder.reduce("Sum", node, axes)
        return self.builder.compute("Div", "{0} / {1}", [total, count], "float32")

    def claim(self, value: Computed, index: Index, sizes: list[int]) -> list[str]:
        """The loops that a reduction runs along: all on which its result is constant.

        If one were left over, the whole reduction would be repeated along it.
        """
        moving = dict(zip(self.axes, np.any(index[:, 1:], axis=0), strict=True))
        free = [axis for axis in self.sizes if not moving[axis]]
        if not free and self.may_deepen:
            raise _Deeper(sizes)
        if [self.sizes[axis] for axis in free] != sizes:
            raise Misfit(value)
        self.reduced.update(free)
        return free
