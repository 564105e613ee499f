"""The innermost kernel: a few rows of rounded activations times one tile of weights.

:func:`register_tile` generates it for a number of rows and of bits. The processor
decides only how many lanes a register has, and what `vectors.dot2` compiles to.
"""

from typing import Any

import numba
import numpy as np

from common.cpu import LANES, inline
from common.cpu import vectors as v
from common.int4.activations import Rounded, top_code
from common.int4.matrices import Block
from common.int4.tiles import PAIRS

Array = np.ndarray
Corner = tuple[int, int]  # the first row of x, and the first lane of the tile
# A tile's words and levels, and an address from which as many bytes will be read soon.
Tile = tuple[Array, Array, int]

#: The most rows whose sums fit in registers. Half of the registers hold sums.
MOST_ROWS = 8 if LANES == 16 else 4


def register_tile(rows: int, bits: int) -> Any:
    """``multiply(x, row, tile, y)``, which sets `rows` rows of y from `row` on.

    `y` is f32 ``(rows of x, 32)``, with the even outputs first and then the odd ones.
    """
    lanes = min(PAIRS, LANES * MOST_ROWS // rows)
    both = 2 * lanes  # A lane of words feeds an even output and an odd one.
    evens, odds = tuple(range(lanes)), tuple(range(lanes, both))
    sums_of = (_sums_of_16_bits if bits == 16 else _sums_of_8_bits)(rows, lanes)
    odd_unit = np.float32(1 / 16 if bits == 16 else 1)

    @inline
    def level(levels: Array, group: int, which: int, lane: int) -> Block:
        even = v.load(levels, (group, which, lane), (1, lanes))
        return v.join(even, v.load(levels, (group, which + 1, lane), (1, lanes)))

    @numba.njit(fastmath=False, error_model="numpy")
    def multiply(x: Rounded, row: int, tile: Tile, y: Array) -> None:
        (codes, facts, shift), (words, levels, ahead) = x, tile
        ones = v.zeros((1, lanes), np.float32) + 1
        units = v.join(ones, ones * odd_unit) / top_code(bits)
        length = codes.shape[2] * 8 // bits  # of a span, in words of four columns
        for lane in range(0, PAIRS, lanes):
            totals = v.zeros((rows, both), np.float32)
            for span in range(len(codes)):
                start = span * length
                part = words[start : start + length]
                sums = sums_of(codes[span], part, (row, lane), ahead + 64 * start)
                scales = level(levels, span >> shift, 0, lane)
                zeros = level(levels, span >> shift, 2, lane) + 8
                amax = v.load(facts, (span, row, 0), (rows, 1))
                x_sum = v.load(facts, (span, row, 1), (rows, 1))
                centred = v.convert(sums, np.float32) * units - zeros * x_sum
                totals += centred * scales * amax
            v.store(y, (row, lane), v.shuffle(totals, evens))
            v.store(y, (row, PAIRS + lane), v.shuffle(totals, odds))

    return multiply


def _sums_of_16_bits(rows: int, lanes: int) -> Any:
    """One span's sums of code times input. The odd outputs' are 16 times too large."""
    both, evens = 2 * lanes, tuple(range(lanes))

    @inline
    def add_word(sums: Block, word: Block, x: Array, row: int, k: int) -> Block:
        high = v.bitcast(v.bitcast(word, np.uint16) >> 8, np.int32)
        for half, pairs in enumerate((word & 0x00FF_00FF, high)):
            codes = v.join(pairs & 0x000F_000F, pairs)
            sums = v.dot2(sums, codes, v.load(x, (row, 2 * k + half), (rows, 1)))
        return sums

    @inline
    def sums_of(x: Array, words: Array, corner: Corner, ahead: int) -> Block:
        row, lane = corner
        sums = nothing = v.zeros((rows, both), np.int32)
        for k in range(len(words)):
            v.prefetch(ahead + 64 * k)
            word = v.load(words, (k, lane), (1, lanes))
            if rows * both < 8 * LANES:  # Too few sums to hide a product's latency.
                sums += add_word(nothing, word, x, row, k)
            else:
                sums = add_word(sums, word, x, row, k)
        # A whole byte is the even code plus 16 times the odd one.
        return sums - v.join(v.shuffle(nothing, evens), v.shuffle(sums, evens))

    return sums_of


def _sums_of_8_bits(rows: int, lanes: int) -> Any:
    """One span's sums of code times input."""
    both = 2 * lanes

    @inline
    def sums_of(x: Array, words: Array, corner: Corner, ahead: int) -> Block:
        row, lane = corner
        sums = nothing = v.zeros((rows, both), np.int32)
        for first in range(0, len(words), 8):
            eight = nothing
            for step in range(8):
                k = first + step
                v.prefetch(ahead + 64 * k)
                word = v.load(words, (k, lane), (1, lanes))
                codes = v.join(word, word >> 4) & 0x0F0F_0F0F
                eight = v.dot4(eight, codes, v.load(x, (row, k), (rows, 1)))
            sums += v.finish4(eight)
        return sums

    return sums_of
