"""Multiplying two FP8 matrices: on a GPU that can, and by emulation elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.fp8.casts import ScaledTensor
from common.fp8.formats import E5M2

_ALIGNMENT = 16  # What `torch._scaled_mm` asks of the depth and the columns.


def matmul(a: ScaledTensor, b: ScaledTensor) -> Tensor:
    """`a @ b.T` as f32[m, n], for `a` of shape [m, k] and `b` of shape [n, k]."""
    with torch.autocast(a.data.device.type, enabled=False):
        if a.block or b.block:
            return a.dequantize() @ b.dequantize().T
        both_e5m2 = a.data.dtype == b.data.dtype == E5M2.dtype  # cuBLAS has no kernel.
        is_empty = not (a.data.numel() and b.data.numel())
        if has_fp8_units(a.data.device) and not both_e5m2 and not is_empty:
            return _scaled_mm(a, b)
        # The product of two codes is exact in f32, so only the sums are rounded.
        return (a.data.float() @ b.data.float().T).mul_(a.scale).mul_(b.scale)


def has_fp8_units(device: torch.device) -> bool:
    """Whether `device` is an NVIDIA GPU of the Ada or Hopper generation, or newer."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 9)
    )


def _scaled_mm(a: ScaledTensor, b: ScaledTensor) -> Tensor:
    # The first operand must be row-major, and the second column-major.
    left, right = _aligned(a.data), _aligned(b.data).T
    product = torch._scaled_mm(left, right, a.scale, b.scale, out_dtype=torch.float32)
    return product[: len(a.data), : len(b.data)].contiguous()


def _aligned(data: Tensor) -> Tensor:
    """A row-major matrix, filled out with the code for zero."""
    rows, columns = (-size % _ALIGNMENT for size in data.shape)
    if rows or columns:
        data = F.pad(data.view(torch.uint8), (0, columns, 0, rows)).view(data.dtype)
    return data.contiguous()
