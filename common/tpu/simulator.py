"""Playing the cores' operations against a clock, on a model of HBM and the links."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import simpy

from common.tpu.chips import Chip, CopyCost
from common.tpu.cores import OVERHEAD
from common.tpu.memory import Core, View
from common.tpu.ops import Copy, Launch, Mark, Signal, Wait, Work
from common.tpu.program import HBM
from common.tpu.spans import Lane, Names, Span
from common.tpu.topology import Link, Topology, route

Process = Generator[simpy.Event, Any, None]
_START_COPY = 1  # cycles


class _Bandwidth:
    """A chip's memory system, shared equally by all the copies that are moving."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self.served = (
            0.0  # The cycles of service that a copy present all along has had.
        )
        self.since = 0.0
        self.moving: list[tuple[float, int, simpy.Event]] = []  # by `served` at its end
        self.tickets = itertools.count()
        self.alarm: simpy.Event | None = None

    def use(self, cycles: float) -> simpy.Event:
        """An event that fires once a copy has had `cycles` of the whole bandwidth."""
        self._catch_up()
        done = self.env.event()
        heapq.heappush(self.moving, (self.served + cycles, next(self.tickets), done))
        self._set_alarm()
        return done

    def _catch_up(self) -> None:
        if self.moving:
            self.served += (self.env.now - self.since) / len(self.moving)
        self.since = self.env.now

    def _set_alarm(self) -> None:
        left = max(self.moving[0][0] - self.served, 0)
        self.alarm = self.env.timeout(left * len(self.moving))
        self.alarm.callbacks.append(self._ring)

    def _ring(self, alarm: simpy.Event) -> None:
        if alarm is self.alarm:  # Otherwise another copy has joined since.
            self._catch_up()
            heapq.heappop(self.moving)[2].succeed()
            if self.moving:
                self._set_alarm()


@dataclass
class _Flow:
    """A copy between chips."""

    op: Copy
    label: str
    cycles: float  # that its bytes take to cross one link
    wins: list[simpy.Event]  # for each link, fires with the time at which it is won
    queued: str = ""


class Simulator:
    """Runs launches one after another, and records what happens in `spans`."""

    def __init__(self, chip: Chip, topology: Topology, names: Names) -> None:
        self.chip, self.topology, self.names = chip, topology, names
        self.env = env = simpy.Environment()
        self.spans: list[Span] = []
        self.memory: dict[int, _Bandwidth] = defaultdict(lambda: _Bandwidth(env))
        self.links: dict[Link, simpy.Resource] = defaultdict(
            lambda: simpy.Resource(env)
        )
        self.chips: Sequence[int] = ()  # by position in the current launch's mesh
        self.counts: dict[View, int] = defaultdict(int)
        self.waiting: dict[View, tuple[int, simpy.Event]] = {}

    def run(self, launch: Launch) -> None:
        self.chips, self.counts = launch.mesh.chips, defaultdict(int)
        for core in launch.streams:
            self.env.process(self.core(launch, core))
        self.env.run()

    def post(self, semaphore: View, amount: int, cause: str) -> None:
        self.counts[semaphore] += amount
        waiting = self.waiting.get(semaphore)
        if waiting and self.counts[semaphore] >= waiting[0]:
            self.waiting.pop(semaphore)[1].succeed(cause)

    def core(self, launch: Launch, core: Core) -> Process:
        env, spans = self.env, self.spans
        lane = Lane("cores", self.chips[core.position], core.number)
        entered: list[tuple[str, float]] = []

        def mark(regions: tuple[str, ...]) -> None:
            while tuple(name for name, _ in entered) != regions[: len(entered)]:
                name, start = entered.pop()
                row = lane._replace(group="regions")
                spans.append(Span(row, "region", name, start, env.now))
            entered.extend((name, env.now) for name in regions[len(entered) :])

        mark(launch.regions)
        for op in launch.streams[core]:
            start, busy = env.now, None
            if isinstance(op, Work):
                busy = op
            elif isinstance(op, Wait):
                if self.counts[op.semaphore] < op.amount:
                    self.waiting[op.semaphore] = (op.amount, released := env.event())
                    cause = yield released
                    spans.append(Span(lane, "wait", cause, start, env.now, op.site))
                self.counts[op.semaphore] -= op.amount if op.takes else 0
            elif isinstance(op, Copy):
                is_remote = op.received.home.position != core.position
                env.process((self.remote_copy if is_remote else self.copy)(op, lane))
                busy = Work(_START_COPY, OVERHEAD)
            elif isinstance(op, Signal):
                busy = Work(self.signal(op, core), OVERHEAD)
            elif isinstance(op, Mark):
                mark(launch.regions + op.regions)
            if busy:
                yield env.timeout(busy.cycles)
                kind = OVERHEAD if busy.unit == OVERHEAD else "compute"
                spans.append(Span(lane, kind, busy.unit, start, env.now))
        mark(())

    def signal(self, op: Signal, core: Core) -> float:
        """Send a signal on its way, and return how long that keeps the sender busy."""
        chip, target = self.chip, op.semaphore.home
        here, there = self.chips[core.position], self.chips[target.position]
        if hops := len(route(here, there, self.topology)):
            delay, busy = chip.signal_fixed + hops * chip.signal_hop, chip.signal_issue
            cause = f"a signal from {self.names.chip(here)}"
        else:
            delay, busy = chip.signal_other_core if target != core else 0, 1
            cause = f"a signal from core {core.number}"
        arrival = self.env.timeout(delay)
        arrival.callbacks.append(lambda _: self.post(op.semaphore, op.amount, cause))
        return busy

    def copy(self, op: Copy, lane: Lane) -> Process:
        """A copy pays its fixed cost alone, and then shares the chip's bandwidth."""
        env, chip, size = self.env, self.chip, op.source.nbytes
        reads, writes = op.source.space == HBM, op.target.space == HBM
        kind, cost = ("load", chip.hbm_read) if reads else ("store", chip.hbm_write)
        if reads and writes:
            cost = CopyCost(cost.fixed, cost.per_kib + chip.hbm_write.per_kib)
        elif not reads and not writes:
            kind, cost = "copy", chip.on_chip
        names = dict.fromkeys(view.buffer.name for view in (op.source, op.target))
        start, label = env.now, " → ".join(names)
        yield env.timeout(cost.fixed)
        flowing = env.now
        yield self.memory[lane.chip].use(cost.per_kib * size / 1024)
        row = lane._replace(group="copies")
        self.spans.append(Span(row, kind, label, start, env.now, op.site, flowing))
        for semaphore in filter(None, (op.sent, op.received)):
            self.post(semaphore, size, f"{kind} {label}")

    def remote_copy(self, op: Copy, lane: Lane) -> Process:
        """A flow wins each link of its route in turn, first come first served."""
        env, chip = self.env, self.chip
        here, there = lane.chip, self.chips[op.received.home.position]
        links = route(here, there, self.topology)
        flow = _Flow(
            op,
            label=f"{self.names.number(here)}→{self.names.number(there)}",
            cycles=chip.remote.per_kib * op.source.nbytes / 1024,
            wins=[env.event() for _ in links],
        )
        start = env.now
        yield env.timeout(chip.remote.fixed)
        for hop, link in enumerate(links):
            request, asked = self.links[link].request(), env.now
            yield request
            if env.now > asked:
                flow.queued = f", queued for {self.names.link(link)}"
            flow.wins[hop].succeed(env.now)
            env.process(self.hold(link, request, flow, hop))
            yield env.timeout(chip.copy_hop)
        yield env.timeout(flow.cycles)
        row, flowing = lane._replace(group="copies"), flow.wins[0].value
        self.spans.append(
            Span(row, "link", flow.label, start, env.now, op.site, flowing)
        )
        self.post(op.received, op.source.nbytes, f"flow {flow.label}{flow.queued}")

    def hold(self, link: Link, request: Any, flow: _Flow, hop: int) -> Process:
        """Keep a link until the flow's last byte has crossed it.

        If the flow is stopped further on, the buffers between here and there fill up.
        Then this link stands idle, and still serves no other flow.
        """
        env, chip = self.env, self.chip
        start = moving_from = env.now
        buffered = chip.remote.per_kib * chip.link_buffer_kib
        for ahead, win in enumerate(flow.wins[hop + 1 :], start=1):
            if flow.cycles > ahead * buffered:
                won = yield win
                moving_from = max(moving_from, won - ahead * buffered)
        yield env.timeout(max(moving_from + flow.cycles - env.now, 0))
        self.links[link].release(request)

        lane, site = Lane("links", *link), flow.op.site
        pieces = [("link", start, env.now)]
        if moving_from > start:
            stops, resumes = start + buffered, moving_from + buffered
            pieces = [
                ("link", start, stops),
                ("blocked", stops, resumes),
                ("link", resumes, env.now),
            ]
        self.spans += [Span(lane, k, flow.label, a, b, site) for k, a, b in pieces]
        if hop == 0 and flow.op.sent:
            cause = f"flow {flow.label} to leave{flow.queued}"
            self.post(flow.op.sent, flow.op.source.nbytes, cause)
