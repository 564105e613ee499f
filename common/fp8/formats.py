"""The two FP8 formats of Micikevicius and others (arXiv:2209.05433)."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    """An FP8 format: its name, the dtype that stores it, its largest finite value."""

    name: str
    dtype: torch.dtype
    max: float


#: Four exponent bits and three mantissa bits: finer steps, for weights and activations.
E4M3 = Format("E4M3", torch.float8_e4m3fn, max=448.0)

#: Five exponent bits and two mantissa bits: more range, for gradients.
E5M2 = Format("E5M2", torch.float8_e5m2, max=57344.0)


def check_format(format: Format) -> None:
    """Refuse a name or a dtype in the place of a `Format`."""
    if not isinstance(format, Format):
        raise TypeError(f"format must be fp8.E4M3 or fp8.E5M2, not {format!r}.")
