"""The vocabulary of blocks, against NumPy."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

from common.cpu import vectors as v

RNG = np.random.default_rng(0)


def words(*shape):
    return RNG.integers(-(2**31), 2**31, shape).astype(np.int32)


@pytest.mark.parametrize("side", [4, 8, 16])
def test_transpose(side):
    @numba.njit
    def turn(x):
        v.store(x, (0, 0), v.transpose(v.load(x, (0, 0), (side, side))))

    x = words(side, side)
    want = x.T.copy()
    turn(x)
    assert np.array_equal(x, want)


def test_dot_products_stretch_as_numpy_does():
    @numba.njit
    def dots(a, x, out):
        row, column = v.load(a, (0, 0), (1, 32)), v.load(x, (0, 0), (3, 1))
        nothing = v.zeros((3, 32), np.int32)
        v.store(out, (0, 0, 0), v.dot2(nothing + 5, row, column))
        v.store(out, (1, 0, 0), v.finish4(v.dot4(nothing, row, column)))

    a, x, out = words(1, 32) & 0x0F0F_0F0F, words(3, 1), words(2, 3, 32)
    dots(a, x, out)
    for got, dtype, start in (out[0], np.int16, 5), (out[1], np.int8, 0):
        weights = a.view(dtype).reshape(32, -1).astype(np.int64)
        assert np.array_equal(got, start + x.view(dtype) @ weights.T)


def test_a_block_over_the_edge_reads_zeros_and_writes_nothing_outside():
    @numba.njit
    def copy(x, out, whole):
        block = v.load_padded(x, (1, 2), (4, 8))
        v.store(whole, (0, 0), block)
        v.store(out, (1, 2), block + 1)

    x, around, whole = words(3, 5) >> 1, np.zeros((3, 3, 5), np.int32), words(4, 8)
    copy(x, around[1], whole)
    assert np.array_equal(whole, np.pad(x[1:, 2:], ((0, 2), (0, 5))))
    assert np.array_equal(around[1, 1:, 2:], x[1:, 2:] + 1)
    assert np.count_nonzero(around) == 6


def test_boundscheck_reaches_loads():
    @numba.njit(boundscheck=True)
    def read(x):
        v.store(x, (0, 0), v.load(x, (0, 1), (1, 8)))

    with pytest.raises(IndexError):
        read(words(1, 8))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: v.load(x, (0, 0), (1, len(x))), "made of constants"),
        (lambda x: v.load(x, (0, 0), (2, 8)) * 0.5, "meets a float"),
        (lambda x: v.load(x, (0, 0), (2, 8)) + v.zeros((3, 8), np.int32), "stretch"),
        (lambda x: v.store(x, (0, 0), v.zeros((1, 8), np.float32)), "cannot be stored"),
    ],
)
def test_a_mistake_is_refused_while_compiling(use, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(use)(words(3, 8))
