"""A stopwatch for labs and benchmarks."""

import statistics
import time
from collections.abc import Callable


def median_seconds(fn: Callable[[], object], budget_seconds: float = 0.3) -> float:
    """The median time of `fn()`, over at least three calls and `budget_seconds`.

    One call goes first, untimed, to pay for compiling and for first-touch page faults.
    """
    fn()
    times: list[float] = []
    deadline = time.perf_counter() + budget_seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
