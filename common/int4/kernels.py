"""The fused kernels, which multiply by a packed weight without ever building it.

Nothing here checks an argument or an index: `matmul.py` does that first. Every array is
contiguous, and all but `qweights` are f32.
"""

import numpy as np
from numba import prange

from common.cpu import kernel

Array = np.ndarray
Packed = tuple[Array, Array, Array, int]  # qweights, scales, zeros, a group's length
Span = tuple[int, int]  # start, stop
Four = tuple[np.float32, np.float32, np.float32, np.float32]

# A tile of f32 weights takes 128 KiB, which stays in a core's L2 cache. Its height is a
# multiple of 4. Its width is a power of two, like a group's, so a tile holds whole
# groups or lies within one.
TILE_OUT = 32
TILE_IN = 1024

# A code that is left in the top half of its byte reads as sixteen times itself. Scaling
# once a group to allow for that is exact, and cheaper than shifting every code down.
SIXTEEN = np.float32(16)
ZERO = np.float32(0)


@kernel()
def _codes_times_16(byte: np.int8) -> tuple[np.float32, np.float32]:
    """The even row's and the odd row's."""
    return np.float32(np.int8(byte << 4)), np.float32(byte & -16)


@kernel()
def _span(start: int, stop: int) -> range:
    """A range of unsigned indices, which are the kind that Numba can vectorise.

    A signed index costs a test for "negative, so count from the end" at every step.
    """
    return range(np.uint64(start), np.uint64(stop))


@kernel()
def _gemv_part(x: Array, weight: Packed, y: Array, first: int, last: int) -> None:
    """Compute `y[:, first:last]`, using each weight as soon as it is unpacked."""
    qweights, scales, zeros, group = weight
    batch, width = x.shape
    for n in range(first, last, 2):
        for m in _span(0, batch):
            even = odd = ZERO
            for g in range(len(scales)):
                even_zero, odd_zero = SIXTEEN * zeros[g, n], SIXTEEN * zeros[g, n + 1]
                even_sum = odd_sum = ZERO
                for k in _span(g * group, min((g + 1) * group, width)):
                    even_code, odd_code = _codes_times_16(qweights[n // 2, k])
                    even_sum += x[m, k] * (even_code - even_zero)
                    odd_sum += x[m, k] * (odd_code - odd_zero)
                even += scales[g, n] * even_sum
                odd += scales[g, n + 1] * odd_sum
            y[m, n], y[m, n + 1] = even / SIXTEEN, odd / SIXTEEN


@kernel()
def _fill_tile(tile: Array, weight: Packed, rows: Span, columns: Span) -> None:
    """Dequantise those rows and columns of the weight into the corner of `tile`."""
    qweights, scales, zeros, group = weight
    (top, bottom), (left, right) = rows, columns
    for n in range(top, bottom, 2):
        packed = qweights[n // 2, left:right]
        for start in range(left, right, group):
            g = start // group
            even_zero, odd_zero = SIXTEEN * zeros[g, n], SIXTEEN * zeros[g, n + 1]
            even_scale, odd_scale = scales[g, n] / SIXTEEN, scales[g, n + 1] / SIXTEEN
            for k in _span(start - left, min(start + group, right) - left):
                even_code, odd_code = _codes_times_16(packed[k])
                tile[n - top, k] = even_scale * (even_code - even_zero)
                tile[n - top + 1, k] = odd_scale * (odd_code - odd_zero)


@kernel()
def _add_products(sums: Four, x: np.float32, w: Four) -> Four:
    return (
        sums[0] + x * w[0],
        sums[1] + x * w[1],
        sums[2] + x * w[2],
        sums[3] + x * w[3],
    )


@kernel()
def _multiply_tile(x: Array, tile: Array, y: Array, rows: Span, columns: Span) -> None:
    """Add the tile's share to `y`, four rows of `x` by four rows of `tile` at a time.

    Eight loads then feed sixteen multiply-adds, whose sums stay in registers. At an
    edge the spare sums are computed all the same, and dropped.
    """
    (top, bottom), (left, right) = rows, columns
    batch = len(x)
    for m in range(0, batch, 4):
        x0 = x[m, left:right]
        x1 = x[min(m + 1, batch - 1), left:right]
        x2 = x[min(m + 2, batch - 1), left:right]
        x3 = x[min(m + 3, batch - 1), left:right]
        for n in range(0, bottom - top, 4):
            sums0 = sums1 = sums2 = sums3 = (ZERO, ZERO, ZERO, ZERO)
            for k in _span(0, right - left):
                w = tile[n, k], tile[n + 1, k], tile[n + 2, k], tile[n + 3, k]
                sums0 = _add_products(sums0, x0[k], w)
                sums1 = _add_products(sums1, x1[k], w)
                sums2 = _add_products(sums2, x2[k], w)
                sums3 = _add_products(sums3, x3[k], w)
            sums = sums0, sums1, sums2, sums3
            for i in range(min(4, batch - m)):
                for j in range(min(4, bottom - top - n)):
                    y[m + i, top + n + j] += sums[i][j]


@kernel()
def _gemm_part(x: Array, weight: Packed, y: Array, first: int, last: int) -> None:
    """Compute `y[:, first:last]`, unpacking each weight once for the whole batch."""
    width = x.shape[1]
    tile = _new_tile()
    y[:, first:last] = 0
    for top in range(first, last, TILE_OUT):
        rows = top, min(top + TILE_OUT, last)
        for left in range(0, width, TILE_IN):
            columns = left, min(left + TILE_IN, width)
            _fill_tile(tile, weight, rows, columns)
            _multiply_tile(x, tile, y, rows, columns)


@kernel()
def _new_tile() -> Array:
    """A tile of zeros that starts on a cache line, so no vector load straddles two."""
    size = TILE_OUT * TILE_IN
    memory = np.zeros(size + 16, np.float32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + size].reshape(TILE_OUT, TILE_IN)


@kernel()
def _part(
    x: Array, weight: Packed, y: Array, tiled: bool, first: int, last: int
) -> None:
    if tiled:
        _gemm_part(x, weight, y, first, last)
    else:
        _gemv_part(x, weight, y, first, last)


@kernel(parallel=True)
def multiply(x: Array, weight: Packed, y: Array, tiled: bool, threads: int) -> None:
    """Set `y` to `x @ W.T`. Each thread takes its own rows of the weight."""
    pairs = y.shape[1] // 2
    if threads == 1:
        _part(x, weight, y, tiled, 0, 2 * pairs)
        return
    # A parallel loop cannot capture arrays inside a tuple.
    qweights, scales, zeros, group = weight
    for thread in prange(threads):
        first = 2 * (pairs * np.int64(thread) // threads)
        last = 2 * (pairs * np.int64(thread + 1) // threads)
        _part(x, (qweights, scales, zeros, group), y, tiled, first, last)
