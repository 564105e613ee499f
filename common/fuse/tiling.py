"""Cutting a loop nest into blocks that fit in VMEM."""

import math
from dataclasses import dataclass, replace

from common.fuse.graph import REDUCTIONS, Graph, Node
from common.lab.errors import BriefError

LANES, SUBLANES = 128, 8
#: Three quarters of the smallest chip's VMEM, which leaves the compiler some room.
VMEM_BYTES = 12 << 20
#: From this size on, a copy spends more time on its bytes than on its fixed cost.
BLOCK_BYTES = 512 << 10


class TooBig(BriefError):
    """Even the smallest blocks that a graph allows do not fit in VMEM."""


@dataclass(frozen=True)
class Tiling:
    """How much of each axis one step of the grid handles."""

    loop: dict[str, int]  #: the size of each axis
    block: dict[str, int]
    reduced: frozenset[str]

    @property
    def grid(self) -> dict[str, int]:
        """The steps along each axis that is cut. Reduced axes vary fastest."""
        cut = [axis for axis in self.loop if self.block[axis] < self.loop[axis]]
        cut.sort(key=lambda axis: axis in self.reduced)
        return {axis: math.ceil(self.loop[axis] / self.block[axis]) for axis in cut}

    def shape(self, node: Node) -> tuple[int, ...]:
        """The block of `node` that one step sees."""
        spans = node.spans
        return tuple(self.block[a] if a in spans else 1 for a in node.axis)

    def padded_bytes(self, node: Node) -> int:
        """The VMEM for that block, in whole tiles."""
        *outer, rows, columns = self.shape(node)
        tiles = math.ceil(rows / _rows(node)) * math.ceil(columns / LANES)
        return math.prod(outer) * tiles * SUBLANES * LANES * 4

    def moved_bytes(self, node: Node) -> int:
        """The HBM traffic of a Load or Store. A block moves whenever it changes."""
        outer = list(self.grid)
        while outer and outer[-1] not in node.spans:
            outer.pop()
        repeats = math.prod(self.grid[a] for a in outer if a not in node.spans)
        return repeats * math.prod(node.size) * node.itemsize


def _rows(node: Node) -> int:
    return SUBLANES * 4 // node.itemsize


def whole(graph: Graph) -> Tiling:
    """One block for everything, however large."""
    values = [node for node in graph.nodes if node.op != "Data"]
    spans = {axis: n for node in values for axis, n in node.spans.items()}
    # Arithmetic is in loop order. Only what lies next to memory may differ.
    inner = [n for n in values if n.op not in ("Load", "Cast", "Transpose")]
    loop = {axis: spans.get(axis, 1) for axis in inner[0].axis}
    reduced = [a for node in graph.find(*REDUCTIONS) for a in graph.reduced_by(node)]
    return Tiling(loop, loop, frozenset(reduced))


def choose(graph: Graph) -> Tiling:
    """Start from the smallest legal block, and double it from the inside out."""
    tiling = smallest(graph)
    if (needed := vmem_bytes(graph, tiling)) > VMEM_BYTES:
        raise TooBig(f"its smallest blocks need {needed >> 20} MiB of VMEM")
    operands = graph.find("Load", "Store")
    for axis, size in reversed(tiling.loop.items()):
        while tiling.block[axis] < size:
            block = tiling.block | {axis: min(2 * tiling.block[axis], size)}
            larger = replace(tiling, block=block)
            if max(map(larger.padded_bytes, operands)) > BLOCK_BYTES:
                break
            if vmem_bytes(graph, larger) > VMEM_BYTES:
                break
            tiling = larger
    return tiling


def smallest(graph: Graph) -> Tiling:
    """Each operand needs whole tiles along the last two axes of its own order."""
    tiling = whole(graph)
    block = dict.fromkeys(tiling.loop, 1)
    for node in graph.find("Load", "Store"):
        for axis, unit in zip(node.axis[-2:], (_rows(node), LANES), strict=True):
            if axis in node.spans:
                block[axis] = min(max(block[axis], unit), tiling.loop[axis])
    if not _can_accumulate(graph):
        block |= {axis: tiling.loop[axis] for axis in tiling.reduced}
    return replace(tiling, block=block)


def _can_accumulate(graph: Graph) -> bool:
    """Whether reductions may see their axes a piece at a time.

    A running total is right only at the last piece. So all must run along the same
    axes, and nothing made from a total may vary along them.
    """
    reductions = graph.find(*REDUCTIONS)
    axes = {frozenset(graph.reduced_by(node)) for node in reductions}
    totals = {node.name for node in reductions}
    for node in graph.nodes:
        if totals.intersection(node.inputs):
            totals.add(node.name)
            if any(reduced.intersection(node.spans) for reduced in axes):
                return False
    return len(axes) <= 1


def vmem_bytes(graph: Graph, tiling: Tiling) -> int:
    """Two buffers an operand or a total, and the most values ever alive at once."""
    buffers = 2 * graph.find("Load", "Store", *REDUCTIONS)
    last_user = {name: node for node in graph.nodes for name in node.inputs}
    alive: dict[str, int] = {}
    peak = 0
    for node in graph.nodes:
        if node.op not in ("Data", "Scalar", "Store", "Output"):
            alive[node.name] = tiling.padded_bytes(node)
        peak = max(peak, sum(alive.values()))
        alive = {name: n for name, n in alive.items() if last_user[name] is not node}
    return peak + sum(map(tiling.padded_bytes, buffers))
