"""Memory that is used out of turn: races, and reads of what nothing wrote."""

import itertools
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from common.tpu.errors import KernelError, sentence
from common.tpu.memory import Buffer, Core, View
from common.tpu.ops import BARRIER, Copy, Launch, Signal, Touch, Wait
from common.tpu.ordering import Order
from common.tpu.playback import Event, Playback

Box = tuple[range, ...]
Cell = tuple[int, ...]


class _Access(NamedTuple):
    view: View
    writes: bool
    op: Touch | Copy
    start: Event
    ends: list[Event]  #: it is over once any one of these has happened


def check_memory(play: Playback, order: Order) -> None:
    """Raise on two unordered uses of a byte, or on a read of one never written."""
    launch = play.script.launch
    _check_arrivals(launch, order)
    accesses: dict[tuple[Buffer, Core], list[_Access]] = defaultdict(list)
    for event in play.events():
        for access in _accesses(launch, event, order):
            accesses[access.view.buffer, access.view.home].append(access)
    # A race makes reads look unwritten too, so look everywhere for one first.
    unwritten = [_scan(launch, order, uses) for uses in accesses.values()]
    for read in filter(None, unwritten):
        raise KernelError(
            f"unwritten memory. {sentence(_describe(launch, read))}, but nothing has "
            "written all of that, so it holds whatever was there before."
        )
    for output in launch.outputs:
        writes = [
            use.view.box
            for (buffer, _), uses in accesses.items()
            for use in uses
            if buffer is output and use.writes
        ]
        _warn_of_gaps(launch, output, writes)


def _warn_of_gaps(launch: Launch, output: Buffer, writes: list[Box]) -> None:
    """Leaving part of an output unwritten is allowed, but it is seldom meant."""
    whole = View.whole(output, Core(0, 0))
    cells_of = _cells([whole.box, *writes])
    written = {cell for box in set(writes) for cell in cells_of(box)}
    if not written.issuperset(cells_of(whole.box)):
        warnings.warn(
            f"The kernel at {launch.site} leaves {'part' if writes else 'all'} of its "
            f"output `{whole}` unwritten, holding whatever was there before. Does its "
            "loop or grid reach the end of the array?",
            stacklevel=5,  # the caller of `check` or `run`
        )


def _check_arrivals(launch: Launch, order: Order) -> None:
    """Until a chip enters this kernel, its scratch memory belongs to the last one."""
    for core, stream in launch.streams.items():
        for step, op in enumerate(stream):
            if not isinstance(op, Copy | Signal):
                continue
            semaphore = op.received if isinstance(op, Copy) else op.semaphore
            target = semaphore.home
            if target.position == core.position or semaphore.buffer.name == BARRIER:
                continue
            if target not in launch.streams:
                problem = "which does not run this kernel."
            # A kernel with no barrier of its own starts on all its chips together.
            elif (BARRIER in launch.buffers or launch.kernel.skips_barrier) and not any(
                order.before(Event(other, 0), Event(core, step))
                for other in (target, target._replace(number=0))
            ):
                problem = (
                    "which may not have entered the kernel yet. Wait for its signal on "
                    "the barrier semaphore first."
                )
            else:
                continue
            verb = "copies to" if isinstance(op, Copy) else "signals"
            raise KernelError(
                f"race. At {op.site}, {launch.name(core)} {verb} "
                f"{launch.name(target)}, {problem}"
            )


def _accesses(launch: Launch, event: Event, order: Order) -> Iterator[_Access]:
    op = launch.streams[event.core][event.step]
    if isinstance(op, Touch):
        yield _Access(op.view, op.writes, op, event, [event])
    elif isinstance(op, Copy):
        written = order.proofs.get((event, op.received))
        read = op.sent and order.proofs.get((event, op.sent))
        yield _Access(op.source, False, op, event, [e for e in (read, written) if e])
        if op.target != op.source:  # A copy onto itself changes nothing.
            yield _Access(op.target, True, op, event, [written] if written else [])


def _scan(launch: Launch, order: Order, uses: list[_Access]) -> _Access | None:
    """Raise on a race within one buffer. Return its first unwritten read, if any."""
    buffer = uses[0].view.buffer
    if buffer.filled and not any(use.writes for use in uses):
        return None
    cells_of = _cells([use.view.box for use in uses])
    last_write: dict[Cell, _Access] = {}
    reads_since: dict[Cell, list[_Access]] = defaultdict(list)
    written: set[Cell] = set()
    unwritten = None
    for use in uses:
        cells = cells_of(use.view.box)
        if use.writes:
            written.update(cells)
        elif isinstance(use.op, Touch) and use.op.fallback:
            pass
        elif cells and not buffer.filled and not unwritten:
            strict = use.view.exact and not buffer.padded
            if not written.issuperset(cells) if strict else written.isdisjoint(cells):
                unwritten = use
        if not use.view.exact:
            continue
        rivals = {id(a): a for cell in cells if (a := last_write.get(cell))}
        for cell in cells:
            if use.writes:
                rivals.update((id(a), a) for a in reads_since.pop(cell, ()))
                last_write[cell] = use
            else:
                reads_since[cell].append(use)
        for rival in rivals.values():
            if not _precedes(order, rival, use):
                raise KernelError(
                    _race(launch, order, *_clearest(order, uses, rival, use))
                )
    return unwritten


def _precedes(order: Order, first: _Access, second: _Access) -> bool:
    return any(order.before(end, second.start) for end in first.ends)


def _clearest(
    order: Order, uses: list[_Access], first: _Access, second: _Access
) -> tuple[_Access, _Access]:
    """When a copy overruns the one before it, the victim is whoever reads that one."""
    if first.writes and second.writes and isinstance(second.op, Copy):
        for read in uses:
            if (
                not read.writes
                and read.view.box == first.view.box
                and _precedes(order, first, read)
                and not _precedes(order, read, second)
                and not _precedes(order, second, read)
            ):
                return second, read
    return first, second


def _cells(boxes: Sequence[Box]) -> Callable[[Box], list[Cell]]:
    """Cut a buffer at every edge of every box, so that array sizes do not matter."""
    edges: list[list[int]] = []
    for spans in zip(*set(boxes), strict=True):
        runs = (run for span in set(spans) for run in _runs(span))
        edges.append(sorted({edge for run in runs for edge in run}))

    def covered(span: range, cuts: list[int]) -> Iterator[int]:
        for start, stop in _runs(span):
            yield from range(bisect_left(cuts, start), bisect_left(cuts, stop))

    return cache(lambda box: list(itertools.product(*map(covered, box, edges))))


def _runs(span: range) -> list[tuple[int, int]]:
    return [(span.start, span.stop)] if span.step == 1 else [(i, i + 1) for i in span]


def _race(launch: Launch, order: Order, first: _Access, second: _Access) -> str:
    if isinstance(first.op, Touch) and isinstance(second.op, Copy):
        first, second = second, first  # Tell it from the side of the core.
    if first.start == second.start:
        return (
            f"race. The copy at {first.op.site} writes `{second.view}`, which overlaps "
            f"its own source, `{first.view}`."
        )
    has_begun = order.before(first.start, second.start)
    rival = _describe(launch, first, "may still be " if has_begun else "may be ")
    if (first.start.core, first.op.site) == (second.start.core, second.op.site):
        rival = rival.replace("the copy", "an earlier copy", 1)
    cause = "No semaphore makes either wait for the other."
    if isinstance(first.op, Copy):
        if _has_waited(launch, order, first, second.start):
            cause = (
                "That copy shares its semaphore with another, so the wait before could "
                "have been satisfied by either."
            )
        elif first.start.core == second.start.core:
            cause = "No wait in between proves that copy complete."
    return f"race. {sentence(_describe(launch, second))}, while {rival}. {cause}"


def _has_waited(launch: Launch, order: Order, copy: _Access, until: Event) -> bool:
    """Whether a wait before `until` proved nothing, and may be meant for `copy`."""
    assert isinstance(copy.op, Copy)
    semaphores = [copy.op.received, None if copy.writes else copy.op.sent]
    useful = set(order.proofs.values())
    return any(
        isinstance(op, Wait)
        and op.semaphore in semaphores
        and Event(until.core, step) not in useful
        and not order.before(Event(until.core, step), copy.start)
        for step, op in enumerate(launch.streams[until.core][: until.step])
    )


def _describe(launch: Launch, access: _Access, mood: str = "") -> str:
    """Such as "chip 0 reads `x` at f.py:3", or "… may still be reading …"."""
    verbs = ("writing", "reading") if mood else ("writes", "reads")
    verb = mood + verbs[not access.writes]
    who, site = launch.name(access.start.core), access.op.site
    what = f"`{access.view}`"
    if access.view.home.position != access.start.core.position:
        what += f" on {launch.name(access.view.home)}"
    if isinstance(access.op, Copy):
        return f"the copy that {who} starts at {site} {verb} {what}"
    return f"{who} {verb} {what} at {site}"
