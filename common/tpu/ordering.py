"""What must happen before what, whatever the speed of each core and each copy.

To learn what depends on a core, hold it back. Let it take a step only when nothing else
can move: whatever moves then was waiting for that step. And when it comes to a wait,
everything that could have reached that semaphore by then already has.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from common.tpu.memory import Core, View
from common.tpu.ops import Copy
from common.tpu.playback import Event, Landing, Playback, Script


class _Test(NamedTuple):
    """A wait, at the latest moment at which it could happen."""

    wait: Event
    landed: int  # how many copies have posted to its semaphore
    spare: int  # how much more than it needs is there


@dataclass
class _Sender:
    """The copies from one core to one semaphore."""

    steps: list[int] = field(default_factory=list)
    totals: list[int] = field(default_factory=lambda: [0])  # bytes before each
    proved: int = 0


class Order:
    """The happens-before relation of a launch that does not deadlock."""

    def __init__(self, script: Script) -> None:
        self._streams = script.launch.streams
        # For (a, b): how far b gets, and how many steps a has taken by then.
        self._reach: dict[tuple[Core, Core], tuple[list[int], list[int]]] = {}
        histories = [
            history
            for held in range(len(script.cores))
            for history in self._hold_back(script, held)
        ]
        #: The wait that proves that a copy has posted to one of its semaphores.
        self.proofs: dict[tuple[Event, View], Event] = {}
        for _ in range(2):  # What is proved of sends then proves more of arrivals.
            self.proofs = dict(
                proof for history in histories for proof in self._prove(*history)
            )

    def before(self, first: Event, second: Event) -> bool:
        """Whether `second` can never happen until `first` has."""
        if first.core == second.core:
            return first.step < second.step
        stops, taken = self._reach[first.core, second.core]
        return first.step < taken[bisect_left(stops, second.step + 1)]

    def _hold_back(
        self, script: Script, held: int
    ) -> list[tuple[View, list[Landing], list[_Test]]]:
        """Fill in `_reach`, and return the history of each of the core's semaphores."""
        play, cores = Playback(script, held), script.cores
        reach = [self._reach.setdefault((cores[held], b), ([], [])) for b in cores]
        tests: dict[int, list[_Test]] = defaultdict(list)

        def note(taken: int) -> None:
            for core, stop in play.stops:
                reach[core][0].append(stop)
                reach[core][1].append(taken)
            play.stops.clear()

        note(0)
        for sync in script.lines[held]:
            if sync.wait is None:
                play.advance(play.post(held, sync))
                note(sync.step + 1)
                continue
            spare = play.values[sync.semaphore] - sync.amount
            landed = len(play.landed[sync.semaphore])
            tests[sync.semaphore].append(
                _Test(Event(cores[held], sync.step), landed, spare)
            )
            if sync.wait.takes:
                play.values[sync.semaphore] = spare
        return [(script.semaphores[s], play.landed[s], tests[s]) for s in tests]

    def _prove(
        self, semaphore: View, landings: list[Landing], tests: list[_Test]
    ) -> Iterator[tuple[tuple[Event, View], Event]]:
        """A wait proves a copy complete if it could not be satisfied without it."""
        largest: list[tuple[int, Event]] = []
        senders: dict[Core, _Sender] = defaultdict(_Sender)
        proved: set[Event] = set()
        seen = 0
        for test in tests:
            for copy, nbytes in landings[seen : test.landed]:
                heapq.heappush(largest, (-nbytes, copy))
                sender = senders[copy.core]
                sender.steps.append(copy.step)
                sender.totals.append(sender.totals[-1] + nbytes)
            seen, needed = test.landed, []
            while largest and (-largest[0][0] > test.spare or not test.spare):
                needed.append(heapq.heappop(largest)[1])
            for core, sender in senders.items():
                while sender.proved < len(sender.steps):
                    copy = Event(core, sender.steps[sender.proved])
                    if copy not in proved and self._held_up(copy, sender) <= test.spare:
                        break
                    needed.append(copy)
                    sender.proved += 1
            for copy in set(needed) - proved:
                proved.add(copy)
                yield (copy, semaphore), test.wait

    def _held_up(self, copy: Event, sender: _Sender) -> int:
        """The bytes that cannot arrive until `copy`, the sender's oldest, has.

        They include its own. And a copy that starts once it is known to have been sent
        follows it along the same links, so cannot overtake it.
        """
        op = self._streams[copy.core][copy.step]
        assert isinstance(op, Copy)
        sent = op.sent and self.proofs.get((copy, op.sent))
        first_behind = bisect_right(sender.steps, sent.step) if sent else -1
        return op.source.nbytes + sender.totals[-1] - sender.totals[first_behind]
