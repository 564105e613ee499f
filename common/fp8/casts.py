"""What every recipe does: measure a tensor, and cast it with one scale or many."""

import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from common.fp8 import eager, fused
from common.fp8.arguments import check_castable, check_format
from common.fp8.formats import Format

# What rounds to 0 and to inf in f32.
_F32_UNDERFLOW, _F32_OVERFLOW = 2.0**-150, 2.0**128 - 2.0**103


@dataclass(frozen=True, eq=False)
class ScaledTensor:
    """A tensor in FP8, which stands for `data * scale`. It carries no gradient.

    Attributes:
        data: The FP8 codes, in the shape of the original.
        scale: The f32 scale that they were made with, which never changes. It is
            f32[], or with a `block` a matrix that has one entry for each block.
        amax: The largest magnitude in the original, as `fp8.amax` gives it. With one
            scale, values were clipped if this is above `format.max * scale`.
        block: The rows and columns that share a scale, or None if all values do.
    """

    data: Tensor
    scale: Tensor
    amax: float
    block: tuple[int, int] | None = None

    def dequantize(self) -> Tensor:
        """Each code times its scale, in f32."""
        values = self.data.float()
        if self.block is None:
            return values.mul_(self.scale)
        scales = eager.spread(self.scale, self.block, as_matrix(values).shape)
        return values.mul_(scales.reshape(values.shape))


def amax(x: Tensor, *, finite_only: bool = False) -> float:
    """The largest magnitude in `x`, rounded to f32.

    It is NaN if `x` holds a NaN, unless `finite_only` counts NaN and inf as 0. For an
    empty `x` it is -inf, which loses to every other amax in a maximum.
    """
    check_castable(x)
    return _backend(x).measure(x, finite_only) if x.numel() else -math.inf


def cast(x: Tensor, scale: Tensor | float, format: Format) -> ScaledTensor:
    """Round `x / scale` to `format`, for one finite `scale` above 0.

    The division is in f32, and ties go to the even code. Whatever is too large, inf
    included, becomes the largest code of its sign. NaN stays NaN. On a CPU, one pass
    over `x` makes both the codes and the amax, and only the codes take new memory.
    """
    check_castable(x)
    check_format(format)
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}, but must be one number. "
            "For a scale to each block, use fp8.BlockScaling."
        )
    scale = float(scale)
    if not _F32_UNDERFLOW < scale < _F32_OVERFLOW:
        raise ValueError(f"scale must be finite and above 0 in f32, not {scale}.")
    if x.numel():
        data, largest = _backend(x).cast(x, scale, format)
    else:
        data, largest = torch.empty_like(x, dtype=format.dtype), -math.inf
    snapshot = torch.from_numpy(np.array(scale, np.float32))
    return ScaledTensor(data, snapshot if x.is_cpu else snapshot.to(x.device), largest)


def cast_blocks(
    x: Tensor, block: tuple[int, int], power_of_two: bool, format: Format
) -> ScaledTensor:
    """Cast each block of `as_matrix(x)` with a scale from its own finite values."""
    check_castable(x)
    matrix = as_matrix(x)
    if not x.numel():
        grid = fused.grid(matrix, block)
        scales = x.new_ones(grid, dtype=torch.float32)
        data = torch.empty_like(x, dtype=format.dtype)
        return ScaledTensor(data, scales, -math.inf, block)
    data, scales, largest = _backend(x).cast_blocks(matrix, block, power_of_two, format)
    return ScaledTensor(data.reshape(x.shape), scales, largest, block)


def as_matrix(x: Tensor) -> Tensor:
    """`x` with all axes but the last joined into rows."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)


def _backend(x: Tensor) -> ModuleType:
    return fused if fused.takes(x) else eager
