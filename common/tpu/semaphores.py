"""Semaphores that do not balance: too little is a deadlock, too much is left over."""

from collections.abc import Iterable, Iterator

from common.tpu.errors import KernelError, sentence
from common.tpu.memory import Core, View
from common.tpu.ops import BARRIER, Copy, Launch, Op, Signal, Wait, posts
from common.tpu.ordering import Order
from common.tpu.playback import Event, Playback


def check_progress(play: Playback) -> None:
    """Raise if a core waits for ever, and name the wait that holds up the others."""
    launch, stuck = play.script.launch, play.stuck()
    if not stuck:
        return
    waits = {core: _wait(launch, core, step) for core, step in stuck.items()}
    # For each stuck core, the posts to its semaphore that are themselves held up.
    pending: dict[Core, list[Event]] = {}
    for core, wait in waits.items():
        senders = list(_senders(launch, wait.semaphore))
        late = [(e, n) for e, n in senders if e.step >= stuck.get(e.core, e.step + 1)]
        supply = play.value(wait.semaphore) + sum(amount for _, amount in late)
        if supply < wait.amount:
            others = len(stuck) - 1
            raise KernelError(
                f"deadlock. {sentence(_waiting(launch, core, wait))}, but "
                + _shortfall(launch, wait, supply, senders)
                + (f" {others} more {_cores(others)} stuck too." if others else "")
            )
        pending[core] = [event for event, _ in late]

    # Every wait would be met in the end, so the stuck cores wait for each other.
    path = [next(iter(stuck))]
    while (sender := pending[path[-1]][0].core) not in path:
        path.append(sender)
    cycle, parts = path[path.index(sender) :], []
    for core in cycle[:3]:
        event = pending[core][0]
        who = "it" if event.core == core else launch.name(event.core)
        parts.append(
            f"{sentence(_waiting(launch, core, waits[core]))}, which {who} would "
            f"supply only later, at {_op(launch, event).site}."
        )
    if len(cycle) > 1:
        parts.append(f"In all, {len(cycle)} cores wait for each other in a circle.")
    raise KernelError("deadlock. " + " ".join(parts))


def check_leftovers(play: Playback, order: Order) -> None:
    """Raise if a semaphore is above zero when the kernel ends."""
    launch = play.script.launch
    for semaphore, value in zip(play.script.semaphores, play.values, strict=True):
        if not value:
            continue
        senders = [event for event, _ in _senders(launch, semaphore)]
        owner, what = launch.name(semaphore.home), _called(semaphore)
        for event in reversed(senders):
            op = _op(launch, event)
            if isinstance(op, Copy) and (event, semaphore) not in order.proofs:
                sends = semaphore == op.sent
                who = "it" if event.core == semaphore.home else owner
                raise KernelError(
                    f"never waited. {sentence(launch.name(event.core))} starts a copy "
                    f"from `{op.source}` to `{op.target}` at {op.site}, but {who} can "
                    f"leave the kernel before that is {'sent' if sends else 'done'}: "
                    f"{value:,} bytes stay on {what}. Is a `{_wait_call(op, sends)}` "
                    "missing?"
                )
        stream = launch.streams.get(semaphore.home, [])
        waits = [
            op for op in stream if isinstance(op, Wait) and op.semaphore == semaphore
        ]
        taken = sum(wait.amount for wait in waits if wait.takes)
        raise KernelError(
            f"semaphore left over. {sentence(owner)} leaves the kernel with "
            f"{_amount(value, semaphore)} on {what}, and the next kernel expects zero. "
            f"It is sent {value + taken:,} ({_by(launch, senders)}), and "
            + (
                f"takes {taken:,} (last at {waits[-1].site})."
                if waits
                else "never waits."
            )
        )


def _shortfall(
    launch: Launch, wait: Wait, supply: int, senders: list[tuple[Event, int]]
) -> str:
    if not senders:
        return "nothing is ever sent to it."
    total, by = sum(n for _, n in senders), _by(launch, (event for event, _ in senders))
    if total == supply:
        return f"only {total:,} {'is' if total == 1 else 'are'} ever sent to it ({by})."
    if not supply:
        return f"earlier waits take all that is ever sent to it ({by})."
    return (
        f"earlier waits leave only {supply:,} of the {total:,} ever sent to it ({by})."
    )


def _senders(launch: Launch, semaphore: View) -> Iterator[tuple[Event, int]]:
    for core, stream in launch.streams.items():
        for step, op in enumerate(stream):
            for target, amount in posts(op):
                if target == semaphore:
                    yield Event(core, step), amount


def _by(launch: Launch, events: Iterable[Event]) -> str:
    unique = dict.fromkeys((e.core, _op(launch, e).site) for e in events)
    listed = [f"{launch.name(core)}, at {site}" for core, site in unique]
    more = f"; and {len(listed) - 4} more" if len(listed) > 4 else ""
    return "by " + "; ".join(listed[:4]) + more


def _op(launch: Launch, event: Event) -> Copy | Signal:
    op: Op = launch.streams[event.core][event.step]
    assert isinstance(op, Copy | Signal)
    return op


def _wait(launch: Launch, core: Core, step: int) -> Wait:
    op = launch.streams[core][step]
    assert isinstance(op, Wait)
    return op


def _waiting(launch: Launch, core: Core, wait: Wait) -> str:
    amount, called = _amount(wait.amount, wait.semaphore), _called(wait.semaphore)
    return f"{launch.name(core)} waits at {wait.site} for {amount} on {called}"


def _wait_call(copy: Copy, sends: bool) -> str:
    return "wait_send()" if sends else "wait_recv()" if copy.sent else "wait()"


def _amount(amount: int, semaphore: View) -> str:
    unit = "byte" if "dma" in str(semaphore.buffer.value.dtype) else "signal"
    return f"{amount:,} {unit}{'' if amount == 1 else 's'}"


def _called(semaphore: View) -> str:
    return BARRIER if semaphore.buffer.name == BARRIER else f"`{semaphore}`"


def _cores(count: int) -> str:
    return "core is" if count == 1 else "cores are"
