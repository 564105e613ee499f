"""What each core does, as a list of operations: the input of checker and simulator."""

from dataclasses import dataclass, field
from typing import NamedTuple

from common.tpu.errors import Site
from common.tpu.memory import Buffer, Core, View
from common.tpu.program import Kernel, Mesh, Value


class Work(NamedTuple):
    """The core is busy. `unit` names the part of it that sets the pace."""

    cycles: float
    unit: str


class Mark(NamedTuple):
    """From here on the core is inside these regions, outermost first."""

    regions: tuple[str, ...]


class Touch(NamedTuple):
    """The core itself reads or writes memory."""

    view: View
    writes: bool
    site: Site
    fallback: bool = False  #: a read that may find memory unwritten, and do no harm


class Copy(NamedTuple):
    """A DMA starts. Its size goes to `sent` once read, to `received` once written."""

    source: View
    target: View
    sent: View | None
    received: View
    site: Site


class Signal(NamedTuple):
    semaphore: View
    amount: int
    site: Site


class Wait(NamedTuple):
    """The core stops until `semaphore` holds `amount`, and `takes` that much out."""

    semaphore: View
    amount: int
    site: Site
    takes: bool = True


BARRIER = "the barrier semaphore"

Op = Work | Mark | Touch | Copy | Signal | Wait


def posts(op: Op) -> list[tuple[View, int]]:
    """The semaphores that `op` adds to, sooner or later, and the amounts."""
    if isinstance(op, Signal):
        return [(op.semaphore, op.amount)]
    if isinstance(op, Copy):
        return [(sem, op.source.nbytes) for sem in (op.sent, op.received) if sem]
    return []


@dataclass
class Launch:
    """One call of one kernel, on every core that runs it."""

    kernel: Kernel
    mesh: Mesh
    site: Site
    regions: tuple[str, ...]
    streams: dict[Core, list[Op]] = field(default_factory=dict)
    buffers: dict[object, Buffer] = field(default_factory=dict)
    outputs: dict[Buffer, None] = field(default_factory=dict)  # A set that keeps order.

    def buffer(self, key: object, value: Value, **options: bool) -> Buffer:
        """The same allocation on every core that asks with the same `key`."""
        if key not in self.buffers:
            self.buffers[key] = Buffer(value, **options)
        return self.buffers[key]

    def name(self, core: Core) -> str:
        """A core as an error message calls it."""
        chip = self.mesh.chips[core.position]
        name = f"chip {chip}"
        if chip != core.position:
            name += f" (mesh position {core.position})"
        if any(other.number for other in self.streams):
            name = f"core {core.number} of {name}"
        return name
