"""What every lab uses: exercise checks, the figure style, a stopwatch and real data."""

from common.lab.checks import (
    CheckFailed,
    Unfilled,
    check,
    expect,
    expect_close,
    expect_equal,
    fails,
)
from common.lab.data import sample_text, smollm2
from common.lab.errors import BriefError
from common.lab.figures import COLORS, figure, show
from common.lab.text import quote, table
from common.lab.timing import median_seconds

__all__ = [
    "COLORS",
    "BriefError",
    "CheckFailed",
    "Unfilled",
    "check",
    "expect",
    "expect_close",
    "expect_equal",
    "fails",
    "figure",
    "median_seconds",
    "quote",
    "sample_text",
    "show",
    "smollm2",
    "table",
]
