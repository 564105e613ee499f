"""The two FP8 formats of Micikevicius and others (arXiv:2209.05433)."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    """An FP8 format. There are two, `fp8.E4M3` and `fp8.E5M2`.

    Attributes:
        name: `"E4M3"` or `"E5M2"`.
        dtype: The PyTorch dtype that stores it.
        max: Its largest finite value.
        mantissa_bits: Each doubling holds `2**mantissa_bits` codes.
        min_exponent: Values below `2**min_exponent` are subnormal.
    """

    name: str
    dtype: torch.dtype
    max: float
    mantissa_bits: int
    min_exponent: int


#: Four exponent bits and three mantissa bits: finer steps, for weights and activations.
E4M3 = Format("E4M3", torch.float8_e4m3fn, 448.0, mantissa_bits=3, min_exponent=-6)

#: Five exponent bits and two mantissa bits: more range, for gradients.
E5M2 = Format("E5M2", torch.float8_e5m2, 57344.0, mantissa_bits=2, min_exponent=-14)
