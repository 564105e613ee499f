"""How a kernel reads and writes a tensor of any float type, 32 numbers at a time.

A kernel is handed a tensor's address and not an array, since making a NumPy view takes
as long as a small layer, and NumPy has no bf16.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.cpu import HAS_FLOAT16, inline
from common.cpu import vectors as v

Block = Any  # A matrix in registers: see `common.cpu.vectors`.
Matrix = tuple[int, int, int, int]  # address, rows, columns, kind

RUN = 32
_F32, _BF16, _FP16 = range(3)
KINDS = {torch.float32: _F32, torch.bfloat16: _BF16}
if HAS_FLOAT16:
    KINDS[torch.float16] = _FP16

#: Reads as zeros.
NOTHING: Matrix = (0, 0, 0, _F32)


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if a kernel can read its memory, and otherwise a copy."""
    if tensor.dtype not in KINDS:
        tensor = tensor.float()
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def describe(tensor: Tensor, rows: int, columns: int) -> Matrix:
    """A readable tensor as a matrix. The caller must keep the tensor alive."""
    return tensor.data_ptr(), rows, columns, KINDS[tensor.dtype]


@inline
def read(matrix: Matrix, row: int, column: int) -> Block:
    """A run of numbers as f32. What lies past the edge reads as zero."""
    address, rows, columns, kind = matrix
    if kind == _F32:
        floats = v.array_at(address, (rows, columns), np.float32)
        return v.load_padded(floats, (row, column), (1, RUN))
    halves = v.array_at(address, (rows, columns), np.uint16)
    bits = v.load_padded(halves, (row, column), (1, RUN))
    if HAS_FLOAT16 and kind == _FP16:
        return v.from_float16(bits)
    return v.bitcast(v.convert(bits, np.int32) << 16, np.float32)


@inline
def write(matrix: Matrix, row: int, column: int, run: Block) -> None:
    """Round a run of f32 to the matrix's type. What lies past the edge is dropped."""
    address, rows, columns, kind = matrix
    if kind == _F32:
        v.store(v.array_at(address, (rows, columns), np.float32), (row, column), run)
        return
    bits = v.to_float16(run) if HAS_FLOAT16 and kind == _FP16 else _to_bfloat16(run)
    v.store(v.array_at(address, (rows, columns), np.uint16), (row, column), bits)


@inline
def prefetch(matrix: Matrix, row: int, column: int) -> None:
    """Start to fetch the run there, which may lie past the edge."""
    address, _, columns, kind = matrix
    size = 4 if kind == _F32 else 2
    for offset in range(0, RUN * size, 64):
        v.prefetch(address + (row * columns + column) * size + offset)


@inline
def _to_bfloat16(run: Block) -> Block:
    """The top 16 bits, rounded to nearest even. A carry could turn a NaN into 0."""
    bits = v.bitcast(run, np.int32)
    not_nan = ((bits & 0x7FFF_FFFF) - 0x7F80_0001) >> 31  # All ones, or all zeros.
    bits += (0x7FFF + ((bits >> 16) & 1)) & not_nan
    return v.convert(bits >> 16, np.uint16)
