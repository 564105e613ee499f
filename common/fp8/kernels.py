"""The CPU kernels, which measure and cast in one pass over memory.

They work on bits. An input array of int32 holds f32, int16 holds bf16 and uint16 holds
f16. Nothing here checks an argument or an index, and every array is contiguous.

Numba widens integer arithmetic to 64 bits, which would halve the values in a vector.
Each `i32(...)` lets the compiler narrow it again.
"""

import numpy as np
from numba import prange
from numpy import float32 as f32
from numpy import int32 as i32

from common.cpu import kernel

Array = np.ndarray
Layout = tuple[float, int, int]  # a format's max, mantissa_bits and min_exponent

NAN_CODE = 0x7F  # In both formats.
_INF = 0x7F800000  # Also the mask of an f32's exponent.
_MAGNITUDE = 0x7FFFFFFF
_TINY, _HUGE = float(np.finfo(f32).tiny), float(np.finfo(f32).max)


@kernel()
def scale_for(ceiling: float, format_max: float, fallback: float) -> f32:
    """The scale that maps `ceiling` to the largest code, or else `fallback`."""
    if not 0 < ceiling < np.inf:
        return f32(fallback)
    # No hardware flushes a normal number to zero, and no code times this overflows.
    return f32(min(max(ceiling / format_max, _TINY), _HUGE / format_max))


@kernel()
def _round_up_to_power_of_two(scale: f32, format_max: float) -> f32:
    above = i32((f32(scale).view(i32) + 0x7FFFFF) & _INF).view(f32)
    return above if above * format_max <= _HUGE else f32(above / 2)


@kernel()
def scales_for(amaxes: Array, format_max: float, power_of_two: bool) -> Array:
    """The scale of each block in a row of blocks."""
    scales = np.empty_like(amaxes)
    for i in range(len(amaxes)):
        scale = scale_for(amaxes[i], format_max, 1.0)
        scales[i] = (
            _round_up_to_power_of_two(scale, format_max) if power_of_two else scale
        )
    return scales


@kernel()
def _widen(value: np.integer) -> i32:
    """The bits of the f32 that equals an input value."""
    if isinstance(value, i32):  # type: ignore[misc]
        return value
    if isinstance(value, np.int16):
        return i32(value << 16)
    half = i32(value & 0x7FFF)
    if half < 0x400:  # Subnormal.
        bits = f32(f32(half) * f32(2**-24)).view(i32)
    elif half < 0x7C00:
        bits = i32((half << 13) + ((127 - 15) << 23))
    else:
        bits = i32(half << 13 | _INF)
    return i32(bits | (value & 0x8000) << 16)


@kernel()
def _encode(y: f32, mantissa_bits: int, min_exponent: int) -> i32:
    """A number whose low byte is the code nearest to `y`, from 0 to the format's max.

    It adds `y` to a float so large that its last bit is worth one FP8 step. The adder
    rounds, ties to even, and leaves the count of steps in the low bits. Those bits
    start out holding the count of codes in the doublings below.
    """
    lowest = i32(min_exponent + 127)
    exponent = max(i32(f32(y).view(i32) >> 23), lowest)
    # Multiplied out, this is the sum of `(exponent + 23 - mantissa_bits) << 23` and
    # `(exponent - lowest) << mantissa_bits`. NumPy's multiply stays in 32 bits.
    big = np.multiply(exponent, i32(2**23 + (1 << mantissa_bits)))
    big += i32(((23 - mantissa_bits) << 23) - (lowest << mantissa_bits))
    return f32(y + i32(big).view(f32)).view(i32)


@kernel()
def cast_run(x: Array, codes: Array, scale: float, layout: Layout) -> f32:
    """Write the codes of `x / scale` at the start of `codes`. Return the amax."""
    format_max, mantissa_bits, min_exponent = layout
    largest = i32(0)
    for i in range(len(x)):
        bits = _widen(x[i])
        magnitude = i32(bits & _MAGNITUDE)
        # As integers, magnitudes keep their order, and NaN comes above them all.
        largest = max(largest, magnitude)
        y = min(np.divide(i32(magnitude).view(f32), f32(scale)), f32(format_max))
        nearest = _encode(y, mantissa_bits, min_exponent)
        code = i32(NAN_CODE) if magnitude > _INF else nearest
        codes[i] = code | 0x80 if bits < 0 else code
    return i32(largest).view(f32)


@kernel()
def measure_run(x: Array, finite_only: bool) -> f32:
    """The amax of `x`, or of its finite values."""
    limit = i32(_INF - 1 if finite_only else _MAGNITUDE)
    largest = i32(0)
    for i in range(len(x)):
        magnitude = i32(_widen(x[i]) & _MAGNITUDE)
        largest = max(largest, magnitude if magnitude <= limit else i32(0))
    return i32(largest).view(f32)


@kernel()
def _share(total: int, thread: int, threads: int) -> tuple[int, int]:
    return total * thread // threads, total * (thread + 1) // threads


@kernel(parallel=True)
def cast_threaded(
    x: Array, codes: Array, scale: float, layout: Layout, threads: int
) -> f32:
    """`cast_run`, with a stretch of `x` for each thread."""
    amaxes = np.empty(threads, f32)
    for thread in prange(threads):
        start, stop = _share(len(x), np.int64(thread), threads)
        amaxes[thread] = cast_run(x[start:stop], codes[start:stop], scale, layout)
    return measure_run(amaxes.view(i32), False)


@kernel(parallel=True)
def measure_threaded(x: Array, finite_only: bool, threads: int) -> f32:
    """`measure_run`, with a stretch of `x` for each thread."""
    amaxes = np.empty(threads, f32)
    for thread in prange(threads):
        start, stop = _share(len(x), np.int64(thread), threads)
        amaxes[thread] = measure_run(x[start:stop], finite_only)
    return measure_run(amaxes.view(i32), False)


@kernel()
def cast_blocks(
    x: Array,
    codes: Array,
    scales: Array,
    block: tuple[int, int],
    power_of_two: bool,
    layout: Layout,
) -> f32:
    """Write the codes and the scales of a matrix, and return its amax.

    Each row of blocks is read twice, but the second time from the cache.
    """
    height, width = block
    largest = i32(0)
    amaxes = np.empty(scales.shape[1], f32)
    for band in range(len(scales)):
        rows = range(band * height, min((band + 1) * height, len(x)))
        amaxes[:] = 0
        for row in rows:
            for j in range(len(amaxes)):
                run = x[row, j * width : (j + 1) * width]
                amaxes[j] = max(amaxes[j], measure_run(run, True))
        scales[band] = scales_for(amaxes, layout[0], power_of_two)
        for row in rows:
            for j in range(len(amaxes)):
                span = slice(j * width, (j + 1) * width)
                amax = cast_run(x[row, span], codes[row, span], scales[band, j], layout)
                largest = max(largest, f32(amax).view(i32))
    return i32(largest).view(f32)


@kernel(parallel=True)
def cast_blocks_threaded(
    x: Array,
    codes: Array,
    scales: Array,
    block: tuple[int, int],
    power_of_two: bool,
    layout: Layout,
    threads: int,
) -> f32:
    """`cast_blocks`, with some rows of blocks for each thread."""
    amaxes = np.empty(threads, f32)
    for thread in prange(threads):
        start, stop = _share(len(scales), np.int64(thread), threads)
        top, bottom = start * block[0], stop * block[0]
        amaxes[thread] = cast_blocks(
            x[top:bottom],
            codes[top:bottom],
            scales[start:stop],
            block,
            power_of_two,
            layout,
        )
    return measure_run(amaxes.view(i32), False)
