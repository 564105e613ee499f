"""From a loop graph to the text of a Pallas kernel."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator

from common.fuse import tiling as tilings
from common.fuse.formulas import HELPERS
from common.fuse.graph import REDUCTIONS, Graph, Node, verify
from common.fuse.tiling import Tiling

_MODULE = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


{helpers}def body({refs}):
{body}


def call(*arrays):
    return pl.pallas_call(
        body,
{options}
    )(*arrays)
"""

#: For each reduction: within a block, between blocks, and the value that adds nothing.
_REDUCE = {
    "Sum": ("jnp.sum", "accumulate", "0.0"),
    "Max": ("largest", "jnp.maximum", "-np.inf"),
    "Min": ("smallest", "jnp.minimum", "np.inf"),
}


def emit(graph: Graph, tiling: Tiling | None = None) -> str:
    """Verify `graph`, and return the source of a module that computes it.

    The module's ``call`` takes a dense array for each Load, of that Load's size, and
    returns one for each Store. By default the blocks are chosen to fit in VMEM.
    """
    verify(graph)
    tiling = tiling or tilings.choose(graph)
    loads, stores = graph.find("Load"), graph.find("Store")
    totals = graph.find(*REDUCTIONS) if tiling.reduced & tiling.grid.keys() else []
    body = _block(line for node in graph.nodes for line in _lines(node, graph, tiling))
    used = [f for f in HELPERS if re.search(rf"(?<![\w.]){f.__name__}\(", body)]
    return _MODULE.format(
        helpers="".join(inspect.getsource(helper) + "\n\n" for helper in used),
        refs=", ".join(f"{node.name}_ref" for node in (*loads, *stores, *totals)),
        body=body,
        options=_block(_options(loads, stores, totals, tiling), depth=2),
    )


def _block(lines: Iterable[str], depth: int = 1) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _lines(node: Node, graph: Graph, tiling: Tiling) -> Iterator[str]:
    name, inputs = node.name, node.inputs
    if node.op == "Load":
        yield f"{name} = {name}_ref[...]  # of {node.layout}"
    elif node.op == "Store":
        yield f"{name}_ref[...] = {inputs[0]}"
    elif node.op == "Transpose":
        order = tuple(graph[inputs[0]].axis.index(axis) for axis in node.axis)
        yield f"{name} = jnp.transpose({inputs[0]}, {order})"
    elif node.op == "Broadcast":
        yield f"{name} = jnp.broadcast_to({inputs[0]}, {tiling.shape(node)})"
    elif node.op in REDUCTIONS:
        yield from _reduction(node, graph, tiling)
    elif node.op not in ("Data", "Output"):
        yield f"{name} = {node.formula.format(*inputs)}"


def _reduction(node: Node, graph: Graph, tiling: Tiling) -> Iterator[str]:
    name, source = node.name, graph[node.inputs[0]]
    within, between, nothing = _REDUCE[node.op]
    axes, value = graph.reduced_by(node), source.name
    steps = {a: f"pl.program_id({n})" for n, a in enumerate(tiling.grid) if a in axes}
    for axis, step in steps.items():
        size, block = tiling.loop[axis], tiling.block[axis]
        if size % block:
            shape, dim = tiling.shape(source), node.axis.index(axis)
            yield f"# The last block along {axis} hangs over the edge."
            yield f"place = jax.lax.broadcasted_iota(jnp.int32, {shape}, {dim})"
            yield f"inside = {step} * {block} + place < {size}"
            yield f"{name} = jnp.where(inside, {value}, {nothing})"
            value = name
    for axis in axes:
        yield f"{name} = {within}({value}, {node.axis.index(axis)}, keepdims=True)"
        value = name
    if steps:
        yield f"first = {' + '.join(steps.values())} == 0"
        yield "@pl.when(first)"
        yield "def _():"
        yield f"    {name}_ref[...] = jnp.full_like({name}_ref, {nothing})"
        if node.op == "Sum":
            yield f"{name} = {between}({name}_ref, {name})"
        else:
            yield f"{name} = {name}_ref[0] = {between}({name}_ref[0], {name})"


def _options(
    loads: list[Node], stores: list[Node], totals: list[Node], tiling: Tiling
) -> Iterator[str]:
    grid = tiling.grid

    def spec(node: Node) -> str:
        place = (a if a in grid and a in node.spans else "0" for a in node.axis)
        index_map = f"lambda {', '.join(grid)}: ({', '.join(place)})"
        return f"pl.BlockSpec({tiling.shape(node)}, {index_map})"

    def scratch(node: Node) -> str:
        slots = 2 if node.op == "Sum" else 1  # A sum also keeps its rounding error.
        return f"pltpu.VMEM({(slots, *tiling.shape(node))}, jnp.{node.dtype})"

    lists = {
        "out_shape": [f"jax.ShapeDtypeStruct({n.size}, jnp.{n.dtype})" for n in stores],
        "in_specs": [spec(node) for node in loads if grid],
        "out_specs": [spec(node) for node in stores if grid],
        "scratch_shapes": [scratch(node) for node in totals],
    }
    for keyword, items in lists.items():
        if items:
            yield from (f"{keyword}=[", *(f"    {item}," for item in items), "],")
    if grid:
        kinds = tuple("arbitrary" if a in tiling.reduced else "parallel" for a in grid)
        yield f"grid={tuple(grid.values())},"
        yield "compiler_params=pltpu.CompilerParams("
        yield f"    dimension_semantics={kinds}"
        yield "),"
