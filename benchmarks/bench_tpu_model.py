"""The timing model's error against the published TPU v4 measurements."""

import statistics
from collections.abc import Iterable

from benchmarks import report, tpu_cases, tpu_parts
from common import tpu

#: The whole kernels that a constant was fitted to.
FITTED = {
    "flow_order/0to3_1to3_1to0",
    "all_reduce/one_shot_123/128KiB",
    "all_reduce/one_shot_123/1024KiB",
}


def comparison(predictions: Iterable[tuple[str, float]]) -> list[str]:
    """A sentence on the errors, and their table."""
    rows, errors = [], []
    for case, cycles in predictions:
        real = tpu.published(case)
        errors.append(abs(cycles / real - 1))
        label = f"`{case}`" + " (fitted)" * (case in FITTED)
        rows.append(
            [label, f"{real:,.0f}", f"{cycles:,.0f}", f"{cycles / real - 1:+.1%}"]
        )
    return [
        f"Over these {len(rows)} cases the median error is "
        f"**{statistics.median(errors):.1%}** and the worst is **{max(errors):.1%}**.",
        report.table(["Case", "Published", "Predicted", "Error"], rows),
    ]


def main() -> None:
    whole = ((case, tpu_cases.predict(case)) for case in tpu_cases.CASES)
    report.write("tpu_kernels", *comparison(whole))
    report.write("tpu_copies", *comparison(tpu_parts.copies()))
    report.write("tpu_arithmetic", *comparison(tpu_parts.arithmetic()))


if __name__ == "__main__":
    main()
