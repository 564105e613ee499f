"""What every recipe does: measure a tensor, turn that into a scale, and cast."""

import math
from dataclasses import dataclass

import torch

from common.fp8.formats import Format, check_format

_F32 = torch.finfo(torch.float32)
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False)
class ScaledTensor:
    """A tensor in FP8, which stands for `data * scale`.

    Attributes:
        data: The FP8 codes, in the shape of the original.
        scale: The f32 scale that they were made with. It never changes.
    """

    data: torch.Tensor
    scale: torch.Tensor

    def dequantize(self) -> torch.Tensor:
        """`data * scale`, in f32."""
        return self.data.float() * self.scale


def amax(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in `x`, as f32[].

    It is NaN if `x` holds a NaN. For an empty `x` it is -inf, which loses to every
    other amax in a maximum.
    """
    _check_castable(x)
    if x.numel() == 0:
        return torch.tensor(-math.inf, dtype=torch.float32, device=x.device)
    return x.detach().abs().max().float()


def scale_for(
    amax: torch.Tensor, format: Format, margin: int, fallback: torch.Tensor
) -> torch.Tensor:
    """`amax * 2**margin / format.max` in f32, or `fallback` if amax is 0 or not finite.

    The result is held within the range where it is a normal f32 number, which no
    hardware flushes to zero, and where the largest code times the scale is finite.
    """
    scale = amax * 2.0**margin / format.max
    scale = scale.clamp(_F32.tiny, _F32.max / format.max)
    return torch.where(amax.isfinite() & (amax > 0), scale, fallback)


def cast(x: torch.Tensor, scale: torch.Tensor | float, format: Format) -> ScaledTensor:
    """Round `x / scale` to `format`, for a finite `scale` above 0.

    Whatever is too large, inf included, becomes the largest code of its sign. NaN stays
    NaN. The result has its own copy of `scale`, and carries no gradient.
    """
    _check_castable(x)
    check_format(format)
    snapshot = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    snapshot = snapshot.detach().clone()
    if not (snapshot.isfinite() & (snapshot > 0)).all():
        raise ValueError(f"scale must be finite and above 0 in f32, not {scale}.")
    # Widen first: bf16 divided by an f32[] stays bf16, and would be rounded twice.
    scaled = x.detach().float() / snapshot
    # Libraries disagree on overflow (largest code, inf or NaN), so leave them none.
    clamped = scaled.clamp(-format.max, format.max)
    return ScaledTensor(clamped.to(format.dtype), snapshot)


def _check_castable(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}.")
    if x.dtype not in _CASTABLE:
        raise TypeError(f"x is {x.dtype}, but must be f16, bf16, f32 or f64.")
