"""Times that were measured on a real TPU v4, for comparing predictions with.

The author of github.com/ayaka14732/pallas-tpu-tutorial and
github.com/ayaka14732/tpu-v4-latency-numbers measured them on a 2 x 2 host. They were
model-transcribed from the published outputs; each row names its file and commit. The
simulator never reads them.
"""

import csv
import difflib
from functools import cache
from pathlib import Path


@cache
def all_published() -> dict[str, float]:
    with Path(__file__).with_name("published_v4.csv").open(newline="") as file:
        return {row["case"]: float(row["cycles"]) for row in csv.DictReader(file)}


def published(case: str) -> float:
    """The median published cycles of a case, such as "regions/flat/load_wait"."""
    if case not in all_published():
        nearest = difflib.get_close_matches(case, all_published(), cutoff=0)
        raise ValueError(f"No case is named {case!r}. Nearest: {', '.join(nearest)}.")
    return all_published()[case]
