"""What a check tells the reader."""

import numpy as np
import pytest

from common import lab


def message(block):
    with pytest.raises(lab.CheckFailed) as caught, lab.check("1.1"):
        block()
    assert caught.value._render_traceback_() == [f"CheckFailed: {caught.value}"]
    return str(caught.value)


def blank():
    raise lab.Unfilled


WANT = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    ("block", "says"),
    [
        (blank, "Exercise 1.1 is not filled in yet."),
        (
            lambda: lab.expect_equal(None, WANT, "y"),
            "y is None. Is a `return` missing?",
        ),
        (lambda: lab.expect_equal(WANT.T, WANT, "y"), "shape (3, 2), expected (2, 3)"),
        (lambda: lab.expect_equal(WANT[:1], WANT * 0, "y"), "has shape (1, 3)"),
        (
            lambda: lab.expect_equal(WANT.clip(0, 3), WANT, "y"),
            "[1, 1] is 3, expected 4",
        ),
        (lambda: lab.expect_close(np.nan, 1, "y", atol=1e9), "y is nan, expected 1"),
        (lambda: lab.expect_close(1 + 1e-12, 1, "y"), "expected 1"),
        (
            lambda: lab.expect_equal([1, 2], [2, 1], "y", hint="Order?"),
            "[2, 1]. Order?",
        ),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_failure_is_one_sentence(block, says):
    assert says in message(block)


def test_a_pass_says_so(capsys):
    with lab.check("1.1"):
        lab.expect_close([1.04, np.nan], np.array([1, np.nan]), "y", rtol=0.05)
    assert capsys.readouterr().out == "Exercise 1.1: correct.\n"


def test_a_block_that_is_broken_on_purpose_must_break(capsys):
    with lab.fails(KeyError):
        raise KeyError("x")
    assert capsys.readouterr().out == "KeyError: 'x'\n"
    with pytest.raises(lab.CheckFailed, match="did not"), lab.fails(KeyError):
        pass
    with pytest.raises(lab.Unfilled), lab.fails(KeyError):
        blank()
