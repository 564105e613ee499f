"""A JAX function in plain terms: what `jaxprs` writes and the evaluators read.

Nothing here depends on the version of JAX.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from common.tpu.errors import Site

HBM, VMEM, SMEM, SEMAPHORES = "HBM", "VMEM", "SMEM", "semaphores"


@dataclass(frozen=True, eq=False)
class Value:
    """A variable, or a constant if `constant` is set. `space` is set for a Ref."""

    shape: tuple[int, ...] = ()
    dtype: Any = None
    bits: int = 32
    space: str | None = None
    name: str = ""
    constant: Any = None


class Index(NamedTuple):
    """One axis of `ref[...]`. A `size` of None picks one element and drops the axis."""

    start: Value
    size: Value | None
    stride: int = 1


class Recast(NamedTuple):
    """A reshape, bitcast or transpose of a Ref."""

    shape: tuple[int, ...]
    bits: int


class Part(NamedTuple):
    """A Ref, and the indexing and recasting that select a part of it."""

    ref: Value
    path: tuple[tuple[Index, ...] | Recast, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """One operation. `kind` is the name of its JAX primitive, or "call" or "kernel"."""

    kind: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    site: Site
    scopes: tuple[str, ...]
    params: dict[str, Any]
    bodies: tuple["Block", ...]
    #: Computes the outputs with JAX. None if they depend on more than the inputs.
    evaluate: Callable[..., list[Any]] | None
    #: The kinds of this step and of all the steps inside it.
    kinds: frozenset[str]

    @cached_property
    def least_operations(self) -> int:
        """The fewest steps that this one can come to, whichever way branches go."""
        inside = min((body.least_operations for body in self.bodies), default=0)
        if self.kind == "scan":
            inside = (inside + 1) * self.params["length"]
        elif self.kind == "kernel":
            kernel = self.params["kernel"]
            points = math.prod(size.constant or 0 for size in kernel.grid)
            inside = (inside + kernel.operations_a_point) * points * kernel.cores
        return 1 + inside


@dataclass(frozen=True, eq=False)
class Block:
    """The body of a function, a loop, a branch or a kernel."""

    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]

    @property
    def least_operations(self) -> int:
        return sum(step.least_operations for step in self.steps)

    def fallback_reads(self) -> Iterator[Step]:
        """The loads whose values serve only as one side of a `where`.

        Kernels use those on unwritten memory, as in `where(first, 0, ref[...])`.
        """
        needed = set(self.outputs)
        for step in reversed(self.steps):
            is_needed = not needed.isdisjoint(step.outputs)
            if step.kind == "get" and not is_needed:
                yield step
            if step.kind == "select_n" or step.params.get("name") == "_where":
                needed.add(step.inputs[0])
            elif is_needed or step.kind != "convert_element_type":
                needed.update(step.inputs)

    def walk(self) -> Iterator[Step]:
        """Every step, at any depth."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.walk()


@dataclass(frozen=True)
class Window:
    """A BlockSpec: the block of `array` that each grid step finds in its Ref."""

    array: Value
    sizes: tuple[int, ...]
    #: On each axis a block starts at `index * unit - padding`.
    units: tuple[int, ...]
    padding: tuple[int, ...]
    index_map: Block
    slots: int


@dataclass(frozen=True)
class Kernel:
    """A `pl.kernel` or a `pallas_call`. Its Refs are inputs, outputs, then scratch."""

    name: str
    body: Block
    inputs: int
    outputs: int
    unused: frozenset[int]  #: the output Refs whose results the caller drops
    aliases: dict[int, int]  #: the input Ref that an output Ref overwrites
    vmem_limit: int | None
    skips_barrier: bool  #: whether it turns off the one that the compiler adds
    core_axis: str | None = None
    cores: int = 1
    grid: tuple[Value, ...] = ()
    grid_names: tuple[Any, ...] = ()
    program_axes: tuple[int, ...] = ()  #: the grid axes that `program_id` counts
    parallel_axes: tuple[int, ...] = ()
    prefetched: int = 0  #: how many of the first inputs the index maps see too
    windows: dict[int, Window] = field(default_factory=dict)

    @property
    def operations_a_point(self) -> int:
        """What a grid step counts for besides its body: the loop, and the copies."""
        return 1 + 4 * len(self.windows)


@dataclass(frozen=True)
class Mesh:
    """The named axes of a `shard_map`, and the chip at each position in it."""

    axes: dict[str, int] = field(default_factory=dict)
    chips: tuple[int, ...] = (0,)
