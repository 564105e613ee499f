"""What `fused.py` does, in separate PyTorch operations that run on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.fp8 import kernels
from common.fp8.formats import Format


def measure(x: Tensor, finite_only: bool) -> float:
    """The amax of `x`, which is not empty, or of its finite values."""
    return _magnitudes(x, finite_only).max().item()


def cast(x: Tensor, scale: float, format: Format) -> tuple[Tensor, float]:
    """The codes of `x / scale` and the amax of `x`, which is not empty."""
    # Given a Python number, CUDA would multiply by its rounded reciprocal.
    divisor = x.new_full((), scale, dtype=torch.float32)
    return _round(x, divisor, format), measure(x, finite_only=False)


def cast_blocks(
    x: Tensor, block: tuple[int, int], power_of_two: bool, format: Format
) -> tuple[Tensor, Tensor, float]:
    """The codes, the scales and the amax of a matrix that is not empty."""
    magnitudes = _magnitudes(x, finite_only=True)
    amaxes = F.max_pool2d(magnitudes[None], block, ceil_mode=True)[0]
    on_host = kernels.scales_for(
        amaxes.flatten().cpu().numpy(), format.max, power_of_two
    )
    scales = torch.from_numpy(on_host).view(amaxes.shape).to(x.device)
    data = _round(x, spread(scales, block, x.shape), format)
    return data, scales, measure(x, finite_only=False)


def spread(scales: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    """The scale of each value of a matrix, from the scale of each block."""
    for axis, (size, side) in enumerate(zip(shape, block, strict=True)):
        scales = scales.repeat_interleave(min(side, size), axis).narrow(axis, 0, size)
    return scales


def _magnitudes(x: Tensor, finite_only: bool) -> Tensor:
    magnitudes = x.detach().float().abs()
    return magnitudes.nan_to_num_(0.0, posinf=0.0) if finite_only else magnitudes


def _round(x: Tensor, scale: Tensor, format: Format) -> Tensor:
    # Widen first: bf16 divided by an f32[] stays bf16, and would be rounded twice.
    scaled = x.detach().float() / scale
    # Libraries disagree on overflow (largest code, inf or NaN), so leave them none.
    return scaled.clamp_(-format.max, format.max).to(format.dtype)
