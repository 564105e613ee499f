"""Exercise checks that say what is wrong in a sentence."""

import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from common.lab.errors import BriefError, cell_number, place


class CheckFailed(BriefError):
    """An answer to an exercise is wrong or missing."""


class Unfilled(BriefError):
    """Raised by the blank in an exercise, until the reader replaces it."""

    def __init__(self) -> None:
        super().__init__("this needs an exercise above that is not filled in yet.")


@contextmanager
def check(exercise: str) -> Iterator[None]:
    """Run the block as the check of `exercise`, such as "3.1", and give a verdict.

    Whatever goes wrong in the block, in an expectation or in the reader's own code,
    becomes one `CheckFailed`.
    """
    try:
        yield
    except Unfilled:
        raise CheckFailed(f"Exercise {exercise} is not filled in yet.") from None
    except BriefError as error:
        raise CheckFailed(f"Exercise {exercise}: {error}") from None
    except Exception as error:
        raise CheckFailed(f"Exercise {exercise}: {_describe(error)}") from error
    print(f"Exercise {exercise}: correct.")


@contextmanager
def fails(kind: type[Exception]) -> Iterator[None]:
    """Run a block that is broken on purpose, and print the error that it must raise."""
    try:
        yield
    except kind as error:
        print(textwrap.fill(f"{type(error).__name__}: {error}", width=84))
    else:
        raise CheckFailed(f"This was meant to raise {kind.__name__}, and did not.")


def expect(condition: Any, problem: str) -> None:
    """Fail with `problem` unless `condition` holds."""
    if not condition:
        raise CheckFailed(problem)


def expect_equal(got: Any, want: Any, what: str, *, hint: str = "") -> None:
    """Fail unless `got` equals `want`: exactly, and in shape if they are arrays.

    `what` names the value in the message, and `hint` follows it.
    """
    if hasattr(want, "shape"):
        expect_close(got, want, what, hint=hint)
    else:
        expect(
            np.array_equal(got, want) if hasattr(got, "shape") else got == want,
            f"{what} is {got!r}, expected {want!r}. {hint}".strip(),
        )


def expect_close(
    got: Any,
    want: Any,
    what: str,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    hint: str = "",
) -> None:
    """Fail unless the shapes match and `|got - want| <= atol + rtol * |want|`.

    Takes numbers, lists and NumPy, JAX or PyTorch arrays. NaN equals only NaN. No
    tolerance is implied: state one where you call this, with its reason.
    """
    expect(got is not None, f"{what} is None. Is a `return` missing?")
    got, want = _as_float64(got), _as_float64(want)
    expect(
        got.shape == want.shape,
        f"{what} has shape {got.shape}, expected {want.shape}. {hint}".strip(),
    )
    wrong = ~np.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
    if not wrong.any():
        return
    index = tuple(int(i) for i in np.argwhere(wrong)[0])
    problem = f"is {got[index]:.8g}, expected {want[index]:.8g}"
    if index:
        problem = (
            f"at {list(index)} {problem} ({wrong.sum():,} of {wrong.size:,} differ)"
        )
    raise CheckFailed(f"{what} {problem}. {hint}".strip())


def _as_float64(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # NumPy cannot read PyTorch's bf16 or FP8 itself.
        value = value.detach().cpu().double().numpy()
    return np.asarray(value, dtype=np.float64)


def _describe(error: Exception) -> str:
    """The start of an error's message, and the last notebook line on its way."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if cell_number(frame.filename) is not None
    ]
    where = (
        f" at {place(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""
    )
    opening = "\n".join(str(error).strip().splitlines()[:6])
    return f"{type(error).__name__}{where}: {opening}"
