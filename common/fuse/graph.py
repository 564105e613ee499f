"""The loop graph: what one kernel computes, with every change of layout spelled out."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

import jax.numpy as jnp

from common.lab.errors import BriefError

REDUCTIONS = ("Sum", "Max", "Min")
#: Not float64 or int64, which JAX would silently narrow to 32 bits.
DTYPES = (
    *("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"),
    *("int32", "int8", "uint8", "bool"),
)


class GraphError(BriefError):
    """A loop graph breaks one of the verifier's rules."""


@dataclass(frozen=True)
class Node:
    """One value in a loop graph. `axis`, `size` and `strides` run in step.

    `op` is Data, Scalar, Load, Transpose, Broadcast, Cast, Sum, Max, Min, Store, Output
    or the name of an elementwise operation, such as Mul.
    """

    name: str
    op: str
    inputs: tuple[str, ...]  #: the names of earlier nodes
    dtype: str
    axis: tuple[str, ...]  #: every axis of the loop nest, outermost first
    size: tuple[int, ...]  #: 1 along an axis on which the value does not depend
    strides: tuple[int, ...]  #: in elements
    offset: int = 0  #: where a Load starts in its Data
    formula: str = ""  #: JAX code, in which ``{0}`` stands for the first input

    @property
    def spans(self) -> dict[str, int]:
        """The axes along which the value varies, with their sizes."""
        return {a: n for a, n in zip(self.axis, self.size, strict=True) if n > 1}

    @property
    def itemsize(self) -> int:
        """Bytes an element. Pallas keeps a bool in 32 bits."""
        return 4 if self.dtype == "bool" else jnp.dtype(self.dtype).itemsize

    @property
    def layout(self) -> str:
        sides = (f"{a}={n}" for a, n in zip(self.axis, self.size, strict=True))
        return f"{self.dtype}[{', '.join(sides)}]"


@dataclass(frozen=True)
class Graph:
    """The nodes of one kernel, each after its inputs. Print it to see them."""

    nodes: tuple[Node, ...]

    def __getitem__(self, name: str) -> Node:
        return {node.name: node for node in self.nodes}[name]

    @property
    def ops(self) -> list[str]:
        """The `op` of each node, in order."""
        return [node.op for node in self.nodes]

    def find(self, *ops: str) -> list[Node]:
        """The nodes whose `op` is one of `ops`."""
        return [node for node in self.nodes if node.op in ops]

    def reduced_by(self, node: Node) -> list[str]:
        """The axes that a Sum, Max or Min removes."""
        return [a for a in self[node.inputs[0]].spans if a not in node.spans]

    def __str__(self) -> str:
        width = max(len(_call(node)) for node in self.nodes)
        return "\n".join(
            f"{_call(node):{width}}  {node.layout}"
            + (f" strides {node.strides} + {node.offset}" if node.op == "Load" else "")
            for node in self.nodes
        )

    def as_python(self) -> str:
        """A module whose variable `graph` equals this one."""
        lines = ["from common.fuse import Graph, Node", "", "graph = Graph(("]
        for node in self.nodes:
            values = [(f, getattr(node, f.name)) for f in fields(node)]
            head = ", ".join(repr(value) for _, value in values[:4])
            rest = (f"{f.name}={v!r}" for f, v in values[4:] if v != f.default)
            lines += [f"    Node({head},", f"         {', '.join(rest)}),"]
        return "\n".join([*lines, "))", ""])


def _call(node: Node) -> str:
    arguments = node.formula if node.op == "Scalar" else ", ".join(node.inputs)
    return f"{node.name} = {node.op}({arguments})"


def row_major(size: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense array, with 0 on each axis of size 1."""
    return tuple(math.prod(size[d + 1 :]) if n > 1 else 0 for d, n in enumerate(size))


def verify(graph: Graph) -> None:
    """Raise `GraphError` at the first node that breaks a rule.

    1. Only a Load may be strided. All else is row-major.
    2. The inputs of an elementwise operation have its own axes, order and sizes.
    3. A Transpose only reorders, and a Broadcast only grows axes of size 1. Likewise a
       reduction only shrinks axes to size 1.
    """
    seen: dict[str, Node] = {}
    for node in graph.nodes:
        if node.name in seen or not set(node.inputs) <= seen.keys():
            raise GraphError(f"{node.name} needs a new name, and inputs before it.")
        _check_spelling(node)
        if node.op != "Load" and node.strides != row_major(node.size):
            raise GraphError(
                f"rule 1: only a Load may be strided, but {node.name} has strides "
                f"{node.strides} for size {node.size}."
            )
        for source in (seen[name] for name in node.inputs):
            if rule := _broken_rule(source, node):
                raise GraphError(
                    f"{rule}, but {node.name} turns {source.layout} into {node.layout}."
                )
        seen[node.name] = node


def _check_spelling(node: Node) -> None:
    """Names and types go into generated source, where only a formula may be code."""
    if not re.fullmatch(r"[a-z]\w*\d", node.name, re.ASCII):
        raise GraphError(f"a node is called {node.name!r}, and not like 'load0'.")
    if not all(re.fullmatch(r"[a-z][0-9]*|flat", axis) for axis in node.axis):
        raise GraphError(f"{node.name} has the axes {node.axis}, and not like 'i'.")
    if node.dtype not in DTYPES:
        raise GraphError(f"{node.name} has type {node.dtype!r}, not one of {DTYPES}.")
    if not len(set(node.axis)) == len(node.size) == len(node.strides):
        raise GraphError(f"{node.name} needs one size and one stride for each axis.")
    if not all(type(n) is int for n in (*node.size, *node.strides, node.offset)):
        raise GraphError(f"{node.name} needs integers for sizes, strides and offset.")


def _broken_rule(source: Node, node: Node) -> str | None:
    before, after = source.spans.items(), node.spans.items()
    same_order = source.axis == node.axis
    if node.op == "Load":
        sides = zip(node.size, node.strides, strict=True)
        last = node.offset + sum((n - 1) * stride for n, stride in sides)
        holds = min(node.offset, *node.strides) >= 0 and last < source.size[0]
        rule = "a Load must stay inside its Data"
    elif node.op == "Transpose":
        holds = before == after and sorted(source.axis) == sorted(node.axis)
        rule = "rule 3: a Transpose only reorders"
    elif node.op == "Broadcast":
        holds = same_order and before <= after
        rule = "rule 3: a Broadcast only grows axes of size 1"
    elif node.op in REDUCTIONS:
        holds = same_order and before >= after
        rule = "rule 3: a reduction only shrinks axes to size 1"
    else:
        holds = same_order and before == after
        rule = "rule 2: an elementwise operation keeps its inputs' axes and sizes"
    return None if holds else rule
