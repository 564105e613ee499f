"""From floats to the nearest of sixteen levels, and back."""

import torch
from torch import Tensor

from common.int4 import layout
from common.int4.arguments import FLOATS, check_tensor

# Under this bound, the distance between two weights is finite in f32.
_LARGEST_WEIGHT = 1e38


def quantize(weight: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """Round each weight to the nearest of its group's sixteen levels.

    The levels are evenly spaced from the group's smallest weight to its largest. That
    range is first widened to include 0, which keeps every zero point between -8 and 7,
    even in a constant group. No weight moves by more than half of its group's scale.

    Args:
        weight: Finite floats ``(out, in)``, with ``out`` even. No gradient flows back.
        group_size: A power of two from 32 up, or -1 for the whole row.

    Returns:
        ``qweights``, int8 ``(out / 2, in)``, then ``scales`` and ``zeros``, f32
        ``(groups, out)``. Cast those two to 16 bits to halve their size.

    Raises:
        ValueError: If an argument is not as described.
    """
    check_tensor("weight", weight, FLOATS, "(out, in)")
    layout.check_rows_pair_up("weight", weight)
    length = layout.group_length(group_size, weight.shape[1])
    weight = weight.detach()
    _check_finite(weight)

    codes, scales, zeros = [], [], []
    for group in weight.float().split(length, dim=1):
        low = group.amin(dim=1).clamp(max=0)
        high = group.amax(dim=1).clamp(min=0)
        scale = (high - low) / (layout.CODE_MAX - layout.CODE_MIN)
        scale = scale.clamp(min=torch.finfo(torch.float32).tiny)  # for all-zero groups
        zero = layout.CODE_MIN - low / scale
        codes.append((group / scale[:, None] + zero[:, None]).round().to(torch.int8))
        scales.append(scale)
        zeros.append(zero)
    return layout.pack(torch.cat(codes, dim=1)), torch.stack(scales), torch.stack(zeros)


def dequantize(
    qweights: Tensor, scales: Tensor, zeros: Tensor, group_size: int = -1
) -> Tensor:
    """Build the weight that the three tensors stand for, as f32 ``(out, in)``.

    The arguments are those of :func:`wi4a16`.
    """
    length = layout.check_packed(qweights, scales, zeros, group_size)
    weight = layout.unpack(qweights).float()
    for g, group in enumerate(weight.split(length, dim=1)):
        group.sub_(zeros[g, :, None].float()).mul_(scales[g, :, None].float())
    return weight


def _check_finite(weight: Tensor) -> None:
    usable = weight.float().abs() <= _LARGEST_WEIGHT  # False for NaN
    if not usable.all():
        row, column = (~usable).nonzero()[0].tolist()
        raise ValueError(
            f"weight[{row}, {column}] is {weight[row, column].item():g}, but every "
            f"weight must be finite and at most {_LARGEST_WEIGHT:g} in size."
        )
