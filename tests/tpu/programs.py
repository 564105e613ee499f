"""Random copy-and-semaphore programs, and a brute-force judge of them."""

import random
from collections import Counter
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from benchmarks.tpu_kernels import DMA, barrier, on_chips, vmem

SLOTS, SEMAPHORES = 6, 6


class Use(NamedTuple):
    slots: range
    writes: bool


class Copy(NamedTuple):
    source: range
    target: range
    chip: int
    sent: int | None
    received: int


class Wait(NamedTuple):
    semaphore: int | str  # a DMA semaphore's number, or "flag"
    amount: int


class Signal(NamedTuple):
    chip: int


def generate(seed, tricky=True):
    """A list of instructions for each chip. It balances, unless it is then damaged.

    Only in a `tricky` one may copies share a semaphore, or overlap their own source.
    """
    rng = random.Random(seed)
    chips = rng.choice([2, 2, 3])
    code, owed = [[] for _ in range(chips)], []
    unused = iter(range(SEMAPHORES))

    def slots(size):
        start = rng.randrange(SLOTS - size + 1)
        return range(start, start + size)

    def semaphore():
        return rng.randrange(2) if tricky else next(unused)

    for kind in rng.sample(
        ["copy"] * 3 + ["use"] * 3 + ["signal"] * 2, rng.randint(4, 8)
    ):
        me, to, size = rng.randrange(chips), rng.randrange(chips), rng.choice([1, 1, 2])
        if kind == "use":
            code[me].append(Use(slots(size), rng.random() < 0.5))
        elif kind == "signal":
            code[me].append(Signal(to))
            owed.append((to, Wait("flag", 1)))
        else:
            sent = None if to == me else semaphore() + 2 * tricky
            source, target = slots(size), slots(size)
            # JAX's interpreter reads a whole source first, so it sees no harm in this.
            while not tricky and to == me and set(source) & set(target):
                target = slots(size)
            code[me].append(copy := Copy(source, target, to, sent, semaphore()))
            owed.append((to, Wait(copy.received, size)))
            owed += [] if sent is None else [(me, Wait(sent, size))]
        while owed and rng.random() < 0.6:
            chip, wait = owed.pop(rng.randrange(len(owed)))
            code[chip].append(wait)
    for chip, wait in owed:
        code[chip].append(wait)
    if rng.random() < 0.4:
        line = max(code, key=len)
        moved = line.pop(rng.randrange(len(line)))
        if rng.random() < 0.6:
            line.insert(rng.randrange(len(line) + 1), moved)
    return code


def as_kernel(code):
    def body(x, out, buf, sems, flag):
        def part(slots):
            return buf.at[pl.ds(slots.start, len(slots))]

        def do(op):
            match op:
                case Use(slots, True):
                    part(slots)[...] = jax.numpy.full(part(slots).shape, 7.0)
                case Use(slots, False):
                    out_buffer[0] += part(slots)[...].sum(axis=0)
                case Signal(chip):
                    pl.semaphore_signal(flag, device_id={"chip": chip})
                case Wait("flag", amount):
                    pl.semaphore_wait(flag, amount)
                case Wait(number, size):
                    some = part(range(size))
                    pltpu.make_async_copy(some, some, sems.at[number]).wait()
                case Copy(source, target, _, None, received):
                    pltpu.async_copy(part(source), part(target), sems.at[received])
                case Copy(source, target, chip, sent, received):
                    pltpu.async_remote_copy(
                        *(part(source), part(target), sems.at[sent], sems.at[received]),
                        device_id={"chip": chip},
                    )

        out_buffer = buf.at[pl.ds(SLOTS, 1)]
        pltpu.sync_copy(x, buf)
        barrier(len(code))
        for chip, line in enumerate(code):

            @pl.when(jax.lax.axis_index("chip") == chip)
            def _(line=line):
                for op in line:
                    do(op)

        pltpu.sync_copy(out_buffer, out.at[pl.ds(SLOTS, 1)])
        pltpu.sync_copy(x.at[:SLOTS], out.at[:SLOTS])

    shape = (SLOTS + 1, 8, 128)
    scratch = [vmem(*shape), DMA((SEMAPHORES,)), pltpu.SemaphoreType.REGULAR]
    return on_chips(body, shape, scratch, range(len(code)))


def judge(code):
    """ "deadlock", "race", "left over" or "fine", by trying every order of events."""
    start = (tuple(0 for _ in code), frozenset())
    seen, frontier, verdicts = {start}, [start], set()
    while frontier:
        state = frontier.pop()
        moves, counts = list(_moves(code, *state)), _counts(code, *state)
        if _clash(code, *state):
            verdicts.add("race")
        if not moves and state[0] != tuple(map(len, code)):
            verdicts.add("deadlock")
        elif not moves and any(counts.values()):
            verdicts.add("left over")
        frontier += set(moves) - seen
        seen.update(moves)
    return next((v for v in ("deadlock", "race", "left over") if v in verdicts), "fine")


def _issued(code, places):
    for chip, line in enumerate(code):
        for index, op in enumerate(line[: places[chip]]):
            yield chip, index, op


def _counts(code, places, done):
    """`done` holds (chip, index, "read" or "written") for the halves of copies."""
    counts = Counter()
    for chip, index, op in _issued(code, places):
        if isinstance(op, Signal):
            counts[op.chip, "flag"] += 1
        elif isinstance(op, Wait):
            counts[chip, op.semaphore] -= op.amount
        elif isinstance(op, Copy):
            if op.sent is not None and (chip, index, "read") in done:
                counts[chip, op.sent] += len(op.source)
            if (chip, index, "written") in done:
                counts[op.chip, op.received] += len(op.source)
    return counts


def _moves(code, places, done):
    counts = _counts(code, places, done)
    for chip, line in enumerate(code):
        for op in line[places[chip] :][:1]:
            if not isinstance(op, Wait) or counts[chip, op.semaphore] >= op.amount:
                after = tuple(p + (c == chip) for c, p in enumerate(places))
                # Note the copies that have left, which this one cannot overtake.
                ahead = {
                    (chip, places[chip], "behind", index)
                    for index, other in enumerate(line[: places[chip]])
                    if isinstance(op, Copy)
                    and isinstance(other, Copy)
                    and other.sent is not None
                    and (other.chip, other.received) == (op.chip, op.received)
                    and (chip, index, "read") in done
                }
                yield after, done | ahead
    for chip, index, op in _issued(code, places):
        if isinstance(op, Copy) and (chip, index, "read") not in done:
            yield places, done | {(chip, index, "read")}
        elif (
            isinstance(op, Copy)
            and (chip, index, "written") not in done
            and all(
                (chip, earlier, "written") in done
                for earlier in range(index)
                if (chip, index, "behind", earlier) in done
            )
        ):
            yield places, done | {(chip, index, "written")}


def _clash(code, places, done):
    """Whether two uses of one slot, one of them a write, are under way together."""
    uses = [
        (chip, op.slots, op.writes)
        for chip, line in enumerate(code)
        for op in line[places[chip] :][:1]
        if isinstance(op, Use)
    ]
    for chip, index, op in _issued(code, places):
        if isinstance(op, Copy) and (chip, index, "read") not in done:
            uses.append((chip, op.source, False))
        if isinstance(op, Copy) and (chip, index, "written") not in done:
            changes = (op.chip, op.target) != (chip, op.source)
            uses.append((op.chip, op.target, changes))
    return any(
        a[0] == b[0] and (a[2] or b[2]) and set(a[1]) & set(b[1])
        for i, a in enumerate(uses)
        for b in uses[:i]
    )
