"""Playing a launch's waits and posts with no clock.

Only one core waits on each semaphore, and a post only adds to it. So running a core or
finishing a copy early can never stop another core. If one order of events gets stuck,
then all do, and at the same waits: one playback settles whether a kernel deadlocks.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from common.tpu.memory import Core, View
from common.tpu.ops import Copy, Launch, Wait, posts


class Event(NamedTuple):
    """One operation of one core."""

    core: Core
    step: int  #: its place in that core's stream


class Landing(NamedTuple):
    """A copy adds its size to a semaphore."""

    copy: Event
    nbytes: int


class _Sync(NamedTuple):
    """A wait for, or a post of, `amount` on the semaphore numbered `semaphore`."""

    step: int
    semaphore: int
    amount: int
    wait: Wait | None
    copies: bool


class Script:
    """The waits and posts of a launch. Cores and semaphores are numbered, for speed."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.cores = launch, list(launch.streams)
        numbers: dict[View, int] = defaultdict(lambda: len(numbers))
        self.lines: list[list[_Sync]] = []
        for stream in launch.streams.values():
            self.lines.append(line := [])
            for step, op in enumerate(stream):
                if isinstance(op, Wait):
                    line.append(
                        _Sync(step, numbers[op.semaphore], op.amount, op, False)
                    )
                for semaphore, amount in posts(op):
                    copies = isinstance(op, Copy)
                    line.append(_Sync(step, numbers[semaphore], amount, None, copies))
        self.semaphores = list(numbers)


class Playback:
    """One order of events, in which every copy is instant."""

    def __init__(self, script: Script, held: int | None = None) -> None:
        self.script, self.held = script, held
        self.values = [0] * len(script.semaphores)
        self.next = [0] * len(script.cores)
        self.waiting: dict[int, int] = {}  # semaphore: the core that is stopped there
        #: (core, step) each time that a core stops, at a wait or at its end.
        self.stops: list[tuple[int, int]] = []
        #: For each of the held core's semaphores, the copies that have posted to it.
        self.landed: dict[int, list[Landing]] = defaultdict(list)
        self.holder = None if held is None else script.cores[held]
        self.advance(core for core in range(len(script.cores)) if core != held)

    def advance(self, cores: Iterable[int]) -> None:
        """Run these cores, and those that they release, as far as they go."""
        ready, values = list(cores)[::-1], self.values
        while ready:
            core = ready.pop()
            line, at = self.script.lines[core], self.next[core]
            while at < len(line):
                sync = line[at]
                if sync.wait is None:
                    ready += self.post(core, sync)
                elif values[sync.semaphore] < sync.amount:
                    self.waiting[sync.semaphore] = core
                    break
                elif sync.wait.takes:
                    values[sync.semaphore] -= sync.amount
                at += 1
            self.next[core] = at
            end = len(self.script.launch.streams[self.script.cores[core]])
            self.stops.append((core, line[at].step if at < len(line) else end))

    def post(self, core: int, sync: _Sync) -> list[int]:
        """Add to a semaphore, and return the core that may now be able to go on."""
        semaphore = sync.semaphore
        self.values[semaphore] += sync.amount
        if sync.copies and self.script.semaphores[semaphore].home == self.holder:
            copy = Event(self.script.cores[core], sync.step)
            self.landed[semaphore].append(Landing(copy, sync.amount))
        return [self.waiting.pop(semaphore)] if semaphore in self.waiting else []

    def events(self) -> Iterable[Event]:
        """Every operation that ran, in the order in which it did."""
        done = [0] * len(self.script.cores)
        for core, stop in self.stops:
            for step in range(done[core], stop):
                yield Event(self.script.cores[core], step)
            done[core] = stop

    def stuck(self) -> dict[Core, int]:
        """The step at which each core that cannot finish is waiting."""
        cores, lines = self.script.cores, self.script.lines
        stopped = sorted(self.waiting.values())
        return {cores[c]: lines[c][self.next[c]].step for c in stopped}

    def value(self, semaphore: View) -> int:
        return self.values[self.script.semaphores.index(semaphore)]
