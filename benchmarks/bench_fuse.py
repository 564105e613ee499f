"""Whether `fuse` is right, how much it fuses and how fast it compiles."""

import logging
import statistics
import time
from collections import Counter
from typing import Any

import torch
from torch._inductor.utils import fresh_cache

from benchmarks import fuse_cases, report
from benchmarks.fuse_cases import Case
from common import fuse

OUTCOMES = ("Fused", "Fell back", "No kernel or fallback", "Wrong", "Crashed")


def verdict(case: Case, **options: Any) -> tuple[str, float]:
    """How the first compiled call compares with eager, and its seconds."""
    start = time.perf_counter()
    try:
        got = case.compiled(**options)
    except Exception:
        return "Crashed", float("nan")
    seconds, want = time.perf_counter() - start, case.eager()
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        return "Wrong", seconds
    return "Right", seconds


def opinfo_row(dtype: torch.dtype) -> list[object]:
    counts: Counter[str] = Counter()
    for case in fuse_cases.opinfo_samples(dtype):
        outcome, _ = verdict(case, backend=(backend := fuse.Backend()))
        if outcome == "Right":
            quiet = "Fused" if backend.kernels else "No kernel or fallback"
            outcome = "Fell back" if backend.fallbacks else quiet
        counts[outcome] += 1
    return [f"`{dtype}`", counts.total(), *(counts[name] for name in OUTCOMES)]


def ours(case: Case) -> tuple[str, int, float]:
    backends = [fuse.Backend() for _ in range(3)]
    outcomes, times = zip(*(verdict(case, backend=b) for b in backends), strict=True)
    return max(outcomes, key="Right".__ne__), len(backends[0].kernels), min(times)


def peer(case: Case) -> tuple[str, str]:
    runs = []
    for _ in range(3):
        with fresh_cache():
            runs.append(verdict(case, options={"cpu_backend": "pallas"}))
    outcome, seconds = min(runs, key=lambda run: run[1])
    return outcome, "" if outcome == "Crashed" else f"{seconds:.2f}"


def main() -> None:
    logging.disable(logging.CRITICAL)  # Both compilers print a page for each refusal.
    cases = fuse_cases.layouts() + fuse_cases.layers()
    mine = [ours(case) for case in cases]
    samples = [opinfo_row(dtype) for dtype in (torch.float32, torch.bfloat16)]
    theirs = [peer(case) for case in cases]  # Last, since it turns on 64 bits in JAX.

    rows = [
        [case.name, outcome, kernels, f"{seconds:.2f}", *other]
        for case, (outcome, kernels, seconds), other in zip(
            cases, mine, theirs, strict=True
        )
    ]
    each = [seconds / kernels for _, kernels, seconds in mine]
    report.write(
        "fuse",
        report.machine("torch", "jax"),
        "Each program is compiled by `fuse.Backend` and by PyTorch's own Pallas "
        'backend (`cpu_backend="pallas"`), and both run on the CPU. *Right* means '
        "equal to eager within the defaults of `torch.testing.assert_close`. A time is "
        "the best of three first calls in a warm process, with nothing cached on disk: "
        "it covers tracing, compiling and one run, and for `fuse` also `tpu.check`.",
        report.table(
            ["Program", "`fuse`", "Kernels", "Seconds", "PyTorch's", "Seconds"], rows
        ),
        f"For each kernel `fuse` takes a median of **{statistics.median(each):.2f} s**"
        f", and at most **{max(each):.2f} s**.",
        "The next table counts every sample that PyTorch's OpInfo database has for "
        f"{len(fuse_cases.OPERATIONS)} operations, and for {len(fuse_cases.VIEWS)} "
        "views placed between two operations. *Fused* means that nothing fell back. "
        "Most fallbacks are for an empty input, or a form that no rule takes. "
        "A sample has neither a kernel nor a fallback if it does no work, or if "
        "`torch.compile` never hands it over.",
        report.table(["Type", "Samples", *OUTCOMES], samples),
    )


if __name__ == "__main__":
    main()
