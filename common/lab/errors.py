"""Errors that a notebook shows as a sentence, and how they name a line of code."""

import sys
from pathlib import PurePath


class BriefError(Exception):
    """An error whose message says it all, so a notebook shows no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


def cell_number(filename: str) -> int | None:
    """The `[n]` beside the notebook cell that was compiled as `filename`, if any."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    label = shell and shell.compile.format_code_name(filename)  # ("Cell", "In[7]")
    return int(label[1].removeprefix("In[").removesuffix("]")) if label else None


def place(filename: str, line: int) -> str:
    """A line of code as its author sees it: `cell 7, line 3` or `ring.py:31`."""
    cell = cell_number(filename)
    if cell is not None:
        return f"cell {cell}, line {line}"
    return f"{PurePath(filename).name}:{line}"
