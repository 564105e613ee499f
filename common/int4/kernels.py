"""The loops around the innermost kernel: over threads, chunks of rows, and tiles.

Nothing here checks an argument or an index: the callers of `launch.py` do that first.
"""

from typing import Any

import numpy as np
from numba import prange

from common.cpu import LANES, inline, kernel
from common.cpu import vectors as v
from common.int4 import activations, matrices
from common.int4.activations import Rounded
from common.int4.matrices import RUN, Matrix
from common.int4.registers import MOST_ROWS, Array, Tile, register_tile
from common.int4.tiles import PAIRS, PLUS_8, TILE

# The address of the codes, the scales, the zeros, and log2 of a group's length, rounded
# up. For a weight in tiles, the two addresses are those of its words and its levels.
Weight = tuple[int, Matrix, Matrix, int]

TILED = 1  # The weight comes from `tiles.tile`, and is not in the wi4a16 layout.
ONE_ROW = 2  # Take the rows one at a time, however many there are.
INT8 = 4  # Round activations to 8 bits.

CHUNK = 64  # A thread rounds this many rows at a time, which bounds its scratch.
_AHEAD_BYTES = 4096
_REGISTER_BYTES = 4 * LANES

# A tile's even outputs and then its odd ones, and back again.
_APART = (*range(0, TILE, 2), *range(1, TILE, 2))
_TOGETHER = tuple(np.argsort(_APART).tolist())


@kernel(parallel=True)
def multiply(
    x: Matrix,
    codes: int,
    scales: Matrix,
    zeros: Matrix,
    shift: int,
    bias: Matrix,
    y: Matrix,
    flags: int,
    threads: int,
) -> None:
    """Set `y` to ``x @ W.T + bias``. A job is one chunk of rows times one tile."""
    jobs = _count(y[1], CHUNK) * _count(y[2], TILE)
    if threads == 1:
        _work(x, (codes, scales, zeros, shift), bias, y, flags, 0, jobs)
        return
    # A parallel loop cannot capture a tuple of tuples, so the weight comes in pieces.
    for thread in prange(threads):
        first = jobs * np.int64(thread) // threads
        last = jobs * np.int64(thread + 1) // threads
        _work(x, (codes, scales, zeros, shift), bias, y, flags, first, last)


@kernel()
def _work(
    x: Matrix,
    weight: Weight,
    bias: Matrix,
    y: Matrix,
    flags: int,
    first: int,
    last: int,
) -> None:
    """Do a run of jobs. Threads share nothing, so none ever waits for another."""
    (_, batch, width, _), (_, (_, groups, out, _), _, shift) = x, weight
    tiles, depth = _count(out, TILE), _count(width, RUN) * RUN // 4
    bits, height = 8 if flags & INT8 else 16, min(batch, CHUNK)
    rounded = activations.allocate(height, width, shift, bits)
    sums = np.empty((height, TILE), np.float32)
    words = np.empty((0 if flags & TILED else depth, PAIRS), np.int32)
    levels = np.empty((0 if flags & TILED else groups, 4, PAIRS), np.float32)

    for job in range(first, last):
        top, index = job // tiles * CHUNK, job % tiles
        rows = min(CHUNK, batch - top)
        if job == first or index == 0:
            activations.round_rows(x, top, rows, bits, rounded)
        if flags & TILED:
            tile = _find_tile(weight, index, tiles, depth)
        else:
            tile = _make_tile(weight, index, width, words, levels)
        if flags & INT8:
            _rows_of_8_bits(rounded, rows, tile, sums, flags & ONE_ROW)
        else:
            _rows_of_16_bits(rounded, rows, tile, sums, flags & ONE_ROW)
        offsets = matrices.read(bias, 0, index * TILE)
        for row in range(rows):
            run = v.shuffle(v.load(sums, (row, 0), (1, TILE)), _TOGETHER)
            matrices.write(y, top + row, index * TILE, run + offsets)


@inline
def _count(length: int, piece: int) -> int:
    return (length + piece - 1) // piece


@inline
def _find_tile(weight: Weight, index: int, tiles: int, depth: int) -> Tile:
    address, (levels_address, groups, _, _), _, _ = weight
    words = v.array_at(address, (tiles, depth, PAIRS), np.int32)[index]
    levels = v.array_at(levels_address, (tiles, groups, 4, PAIRS), np.float32)[index]
    return words, levels, address + index * words.nbytes + _AHEAD_BYTES


@inline
def _make_tile(
    weight: Weight, index: int, width: int, words: Array, levels: Array
) -> Tile:
    """What `tiles.tile` does, for one tile, into scratch that stays in the cache."""
    address, scales, zeros, _ = weight
    qweights = v.array_at(address, (scales[2] // 2, width), np.int8)
    for lane in range(0, PAIRS, LANES):
        for k in range(0, len(words), LANES):
            corner = index * PAIRS + lane, 4 * k
            square = v.load_padded(qweights, corner, (LANES, _REGISTER_BYTES))
            v.store(words, (k, lane), v.transpose(v.bitcast(square, np.int32)) ^ PLUS_8)
    runs = v.array_at(levels.ctypes.data, (len(levels), 2, TILE), np.float32)
    for group in range(len(levels)):
        for which, matrix in enumerate((scales, zeros)):
            matrices.prefetch(matrix, group, (index + 1) * TILE)
            run = matrices.read(matrix, group, index * TILE)
            v.store(runs, (group, which, 0), v.shuffle(run, _APART))
    return words, levels, address + (index + 1) * PAIRS * width


def _rows_of(bits: int) -> Any:
    """Covers any number of rows with the tallest register tiles that fit."""
    most, two, one = (register_tile(rows, bits) for rows in (MOST_ROWS, 2, 1))

    @inline
    def multiply_rows(x: Rounded, rows: int, tile: Tile, y: Array, singly: int) -> None:
        row = 0
        while row < rows:
            if singly or rows - row == 1:
                one(x, row, tile, y)
                row += 1
            elif rows - row < MOST_ROWS:
                two(x, row, tile, y)
                row += 2
            else:
                most(x, row, tile, y)
                row += MOST_ROWS

    return multiply_rows


_rows_of_16_bits, _rows_of_8_bits = _rows_of(16), _rows_of(8)
