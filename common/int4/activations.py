"""Rounding activations to integers, so that the kernel can use integer dot products.

A row is cut into *spans* of at most 128 numbers, none of which straddles two groups.
Each span is scaled so that its largest number becomes 32,767, or 127 for eight bits.
"""

import numpy as np

from common.cpu import inline
from common.cpu import vectors as v
from common.int4 import matrices
from common.int4.matrices import RUN, Block, Matrix

# The integers, packed into int32 (spans, rows, words). Then f32 (spans, rows, 2), with
# each span's amax and the sum of its integers over `top_code`. Then log2 of the number
# of spans in a group.
Rounded = tuple[np.ndarray, np.ndarray, int]

# A span has from 2**5 to 2**7 numbers. A longer one would round more coarsely.
_SHORTEST, _LONGEST = 5, 7

# A mask takes columns 0 and 2 from a word, and then 1 and 3. Their inputs pair up too.
_PAIRED = tuple(4 * word + k for word in range(RUN // 4) for k in (0, 2, 1, 3))
# An f32 of this size has no fraction, so adding it rounds. The low bits are the result.
_ROUNDER = np.float32(1.5 * 2**23)
_ROUNDER_BITS = _ROUNDER.view(np.int32)


@inline
def top_code(bits: int) -> np.float32:
    """What the largest number of a span becomes."""
    return np.float32(2 ** (bits - 1) - 1)


@inline
def allocate(rows: int, width: int, group_shift: int, bits: int) -> Rounded:
    """Room for `rows` rounded rows, to meet groups of ``2**group_shift``."""
    shift = min(max(group_shift, _SHORTEST), _LONGEST)
    spans = ((width - 1) >> shift) + 1
    codes = np.empty((spans, rows, (bits << shift) // 32), np.int32)
    return codes, np.empty((spans, rows, 2), np.float32), max(group_shift - shift, 0)


@inline
def round_rows(x: Matrix, top: int, rows: int, bits: int, into: Rounded) -> None:
    """Round `rows` rows of `x`, from row `top` on."""
    for slot in range(rows):
        for span in range(len(into[0])):
            _round_span(x, top + slot, span, bits, into, slot)


@inline
def _round_span(
    x: Matrix, row: int, span: int, bits: int, into: Rounded, slot: int
) -> None:
    """A NaN or inf makes the amax one too, and so reaches every result in its row."""
    codes, facts, _ = into
    length = codes.shape[2] * 32 // bits
    start, stop = span * length, min((span + 1) * length, x[2])

    # Floats without their signs compare as their bits do, and NaN is the largest.
    sizes = v.zeros((1, RUN), np.int32)
    for k in range(start, stop, RUN):
        run = v.bitcast(matrices.read(x, row, k), np.int32)
        sizes = v.maximum(sizes, run & 0x7FFF_FFFF)
    v.store(facts, (span, slot, 0), v.bitcast(v.largest(sizes), np.float32))

    # One factor would overflow for a tiny span. An amax of 0 may take any factor.
    amax = max(facts[span, slot, 0], np.float32(1e-45))
    boost = np.float32(2.0**64 if amax < 1e-30 else 1)
    factor = top_code(bits) / (amax * boost)
    sums = v.zeros((1, RUN), np.int32)
    for k in range(start, stop, RUN):
        whole = _nearest(matrices.read(x, row, k) * boost * factor)
        sums += whole
        corner = span, slot, (k - start) * bits // 32
        if bits == 8:
            v.store(codes, corner, v.bitcast(v.convert(whole, np.int8), np.int32))
        else:
            paired = v.shuffle(v.convert(whole, np.int16), _PAIRED)
            v.store(codes, corner, v.bitcast(paired, np.int32))
    total = v.convert(v.total(sums), np.float32)
    v.store(facts, (span, slot, 1), total / top_code(bits))


@inline
def _nearest(run: Block) -> Block:
    return v.bitcast(run + _ROUNDER, np.int32) - _ROUNDER_BITS
