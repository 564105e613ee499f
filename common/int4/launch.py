"""From checked tensors to the CPU kernel, in as few microseconds as Python allows."""

from torch import Tensor

from common import cpu
from common.int4 import kernels
from common.int4.matrices import NOTHING, describe, readable
from common.int4.tiles import Tiled


def from_packed(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group: int,
    one_row: bool,
) -> Tensor:
    """``inputs @ W.T`` for a weight in the wi4a16 layout."""
    qweights, scales, zeros = qweights.contiguous(), readable(scales), readable(zeros)
    (groups, out), width = scales.shape, qweights.shape[1]
    levels = describe(scales, groups, out), describe(zeros, groups, out)
    weight = qweights.data_ptr(), *levels, (group - 1).bit_length()
    return _launch(inputs, weight, out, width, None, kernels.ONE_ROW * one_row)


def from_tiles(inputs: Tensor, tiled: Tiled, bias: Tensor | None, int8: bool) -> Tensor:
    """``inputs @ W.T + bias`` for a weight in tiles."""
    words, levels, out, width, group = tiled
    scales = levels.data_ptr(), -(-width // group), out, 0
    weight = words.data_ptr(), scales, NOTHING, (group - 1).bit_length()
    flags = kernels.TILED | kernels.INT8 if int8 else kernels.TILED
    return _launch(inputs, weight, out, width, bias, flags)


def _launch(
    inputs: Tensor,
    weight: kernels.Weight,
    out: int,
    width: int,
    bias: Tensor | None,
    flags: int,
) -> Tensor:
    x = readable(inputs)
    *batch, _ = x.shape
    y = x.new_empty(*batch, out)
    rows = x.numel() // width
    offsets = NOTHING
    if bias is not None:
        bias = readable(bias)
        offsets = describe(bias, 1, out)
    with cpu.threads_for(rows * out * width // 2) as threads:  # Two go as one.
        source, target = describe(x, rows, width), describe(y, rows, out)
        kernels.multiply(source, *weight, offsets, target, flags, threads)
    return y if x is inputs else y.to(inputs.dtype)
