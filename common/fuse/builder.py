"""Writing a loop graph, with a Transpose, Broadcast or Cast wherever one is needed."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from common.fuse.graph import Graph, Node, row_major, verify

Sizes = Mapping[str, int]


def memory_order(strides: Mapping[str, int]) -> tuple[str, ...]:
    """The axes by falling stride. One with stride 0 has no order, so it stays put."""
    moving = [axis for axis in strides if strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if strides[axis] else axis for axis in strides)


def wide(dtype: str) -> str:
    """The 32-bit type in which a kernel holds values of `dtype`."""
    return "int32" if "int" in dtype else "float32"


class Builder:
    """Adds nodes over one loop nest: `loop` gives each axis's size, outermost first.

    The methods take and return nodes of a wide type, in loop order.
    """

    def __init__(self, loop: Sizes) -> None:
        self.loop = dict(loop)
        self._nodes: dict[str, Node] = {}
        self._by_content: dict[Node, Node] = {}
        self._counts: Counter[str] = Counter()

    def data(self, dtype: str, length: int) -> Node:
        """A flat stretch of memory."""
        return self._add("Data", [], dtype, {"flat": length}, ["flat"], share=False)

    def load(self, data: Node, strides: Mapping[str, int], offset: int = 0) -> Node:
        """The elements of `data` at ``offset + sum(stride * axis)``."""
        axis = memory_order({a: strides[a] for a in self.loop})
        spans = {a: n for a, n in self.loop.items() if strides[a]}
        steps = tuple(strides[a] for a in axis)
        node = self._add(
            "Load", [data], data.dtype, spans, axis, strides=steps, offset=offset
        )
        return self._transpose(self._cast(node, wide(data.dtype)), tuple(self.loop))

    def compute(
        self, op: str, formula: str, operands: Sequence[Node | float], dtype: str
    ) -> Node:
        """An elementwise operation whose formula gives `dtype`."""
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        spans = {a: n for node in nodes for a, n in node.spans.items()}
        inputs = [
            self._broadcast(operand, spans)
            if isinstance(operand, Node)
            else self._scalar(operand, nodes[0].dtype, spans)
            for operand in operands
        ]
        node = self._add(op, inputs, dtype, spans, formula=formula)
        return self._cast(node, wide(dtype))

    def reduce(self, op: str, node: Node, axes: Collection[str]) -> Node:
        """A Sum, Max or Min along `axes`, which stay on with size 1."""
        if not axes:
            return node
        # Broadcast first: a value that is constant along an axis counts every time.
        node = self._broadcast(node, node.spans | {a: self.loop[a] for a in axes})
        kept = {a: n for a, n in node.spans.items() if a not in axes}
        return self._add(op, [node], node.dtype, kept)

    def round(self, node: Node, dtype: str) -> Node:
        """The value that `node` would have after being stored as `dtype`."""
        return self._cast(self._cast(self._cast(node, wide(dtype)), dtype), wide(dtype))

    def store(self, node: Node, strides: Mapping[str, int], dtype: str) -> None:
        """Make `node` a result of the kernel: a dense array with these strides."""
        spans = {a: n for a, n in self.loop.items() if strides[a]}
        axis = memory_order({a: strides[a] for a in self.loop})
        node = self._cast(self._transpose(self._broadcast(node, spans), axis), dtype)
        node = self._add("Store", [node], dtype, spans, axis, share=False)
        self._add("Output", [node], dtype, spans, axis)

    def finish(self) -> Graph:
        """The verified graph, without the nodes that no Output needs."""
        needed: set[str] = set()
        for node in reversed(self._nodes.values()):
            if node.op == "Output" or node.name in needed:
                needed |= {node.name, *node.inputs}
        graph = Graph(tuple(n for n in self._nodes.values() if n.name in needed))
        verify(graph)
        return graph

    def _transpose(self, node: Node, axis: tuple[str, ...]) -> Node:
        if node.axis == axis:
            return node
        return self._add("Transpose", [node], node.dtype, node.spans, axis)

    def _broadcast(self, node: Node, spans: Sizes) -> Node:
        if node.spans == spans:
            return node
        return self._add("Broadcast", [node], node.dtype, spans)

    def _scalar(self, value: float, dtype: str, spans: Sizes) -> Node:
        text = repr(value) if math.isfinite(value) else f'"{value}"'
        return self._add("Scalar", [], dtype, spans, formula=f"np.{dtype}({text})")

    def _cast(self, node: Node, dtype: str) -> Node:
        if node.dtype == dtype:
            return node
        if node.op == "Cast":
            source = self._nodes[node.inputs[0]]
            if (source.dtype, node.dtype) == (dtype, wide(dtype)):  # Nothing was lost.
                return source
        formula = f"{{0}}.astype(jnp.{dtype})"
        if dtype == "float8_e4m3fn":  # PyTorch saturates where JAX would give NaN.
            formula = formula.format("jnp.clip({0}, -448, 448)")
        return self._add("Cast", [node], dtype, node.spans, node.axis, formula=formula)

    def _add(
        self,
        op: str,
        inputs: Sequence[Node],
        dtype: str,
        spans: Sizes,
        axis: Sequence[str] = (),
        share: bool = True,
        **extra: Any,
    ) -> Node:
        """A new node or, with `share`, an earlier one that says the same."""
        axis = tuple(axis or self.loop)
        size = tuple(spans.get(a, 1) for a in axis)
        names = tuple(node.name for node in inputs)
        content = Node("", op, names, dtype, axis, size, row_major(size))
        content = replace(content, **extra)
        if not share or content not in self._by_content:
            stem = op.lower() + "_" * op[-1].isdigit()
            node = replace(content, name=f"{stem}{self._counts[stem]}")
            self._counts[stem] += 1
            self._by_content[content] = self._nodes[node.name] = node
        return self._by_content[content]
