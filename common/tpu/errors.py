"""The one error that this package raises about a kernel."""

from typing import NamedTuple

from common.lab.errors import BriefError, place


class KernelError(BriefError):
    """A kernel is wrong, or cannot be followed. The message says what and where."""


class Site(NamedTuple):
    """A line of the reader's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return place(self.file, self.line) if self.line else "the top of the function"


def sentence(text: str) -> str:
    """`text` with a capital letter. `str.capitalize` would lower the other ones."""
    return text[:1].upper() + text[1:]
