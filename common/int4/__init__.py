"""Matrix multiplication with 4-bit weights, in the wi4a16 format.

A weight of shape ``(out, in)`` is held as three tensors:

- ``qweights``, int8 ``(out / 2, in)``. Byte ``[r, k]`` holds the code of row ``2r`` in
  its low four bits and that of row ``2r + 1`` in its high four, each from -8 to 7.
- ``scales`` and ``zeros``, floats ``(groups, out)``. A group is a run of ``group_size``
  weights in one row, and the last group of a row may be shorter.

They stand for ``W[n, k] = scales[g, n] * (code[n, k] - zeros[g, n])``, where
``g = k // group_size``.
"""

from common.int4.checkpoints import load, save
from common.int4.decoding import Decoder
from common.int4.gptq import quantize_gptq
from common.int4.layout import pack, unpack
from common.int4.linear import Linear
from common.int4.matmul import ref_wi4a16, wi4a16, wi4a16_gemm, wi4a16_gemv
from common.int4.models import quantize_model
from common.int4.permuted import Permuted
from common.int4.rounding import dequantize, quantize

__all__ = [
    "Decoder",
    "Linear",
    "Permuted",
    "dequantize",
    "load",
    "pack",
    "quantize",
    "quantize_gptq",
    "quantize_model",
    "ref_wi4a16",
    "save",
    "unpack",
    "wi4a16",
    "wi4a16_gemm",
    "wi4a16_gemv",
]
