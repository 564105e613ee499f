"""One generated kernel, ready to run and to be timed."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from common import tpu
from common.fuse import tiling
from common.fuse.emitter import emit
from common.fuse.graph import Graph


def execute(source: str) -> dict[str, Any]:
    """The variables of a generated module. Errors can quote its lines."""
    file = f"fused_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    variables: dict[str, Any] = {}
    exec(compile(source, file, "exec"), variables)
    return variables


class Kernel:
    """A loop graph as a Pallas kernel that has passed `tpu.check` for `chip`.

    Call it with a dense array for each Load, and it returns one for each Store.
    `source` replaces the generated source, for trying an edit.
    """

    def __init__(
        self, graph: Graph, chip: str = "v5e", source: str | None = None
    ) -> None:
        self.graph = graph
        self.chip = chip
        self.source = emit(graph) if source is None else source
        #: The JAX function and its arguments, for `tpu.listing` and its kin.
        self.function = execute(self.source)["call"]
        self.shapes = [
            jax.ShapeDtypeStruct(n.size, n.dtype) for n in graph.find("Load")
        ]
        self._run = tpu.prepare(self.function, *self.shapes, chip=chip, exact=True)

    def __call__(self, *arrays: np.ndarray) -> Sequence[np.ndarray]:
        return [np.array(result) for result in self._run(*arrays)]

    @cached_property
    def timeline(self) -> tpu.Timeline:
        """Its predicted time. No measurement covers BlockSpecs, or any chip but v4."""
        return tpu.simulate(self.function, *self.shapes, chip=self.chip)

    @property
    def cycles(self) -> float:
        """Its predicted time in cycles of the chip."""
        return self.timeline.cycles

    @property
    def hbm_bytes(self) -> int:
        """The bytes that its Loads and Stores move, when one core runs the grid."""
        blocks = tiling.choose(self.graph)
        return sum(map(blocks.moved_bytes, self.graph.find("Load", "Store")))

    def __repr__(self) -> str:
        return f"<Kernel for {self.chip}: {' '.join(self.graph.ops)}>"
