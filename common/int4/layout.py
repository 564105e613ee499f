"""The wi4a16 layout: two codes to a byte, and a scale and a zero point to a group."""

from numbers import Integral

import torch
from torch import Tensor

from common.int4.arguments import FLOATS, check_no_gradient, check_tensor, gpu_of

CODE_MIN = -8
CODE_MAX = 7
MIN_GROUP_SIZE = 32

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


def pack(codes: Tensor) -> Tensor:
    """Put two codes in each byte: even rows in the low four bits, odd in the high.

    Args:
        codes: Signed integers from -8 to 7, ``(out, in)``, with ``out`` even.

    Returns:
        ``qweights``, int8 ``(out / 2, in)``.
    """
    check_tensor("codes", codes, _INTEGERS, "(out, in)")
    check_rows_pair_up("codes", codes)
    lowest, highest = int(codes.min()), int(codes.max())
    if lowest < CODE_MIN or highest > CODE_MAX:
        raise ValueError(
            f"codes run from {lowest} to {highest}, but four bits hold {CODE_MIN} to "
            f"{CODE_MAX}. Subtract 8 from unsigned codes, and from their zero points."
        )
    codes = codes.to(torch.int8)
    return (codes[0::2] & 0x0F) | (codes[1::2] << 4)


def unpack(qweights: Tensor) -> Tensor:
    """Undo :func:`pack`: int8 ``(out / 2, in)`` to int8 codes ``(out, in)``."""
    check_qweights(qweights)
    # A right shift of a signed byte copies its top bit, which restores the sign.
    low, high = (qweights << 4) >> 4, qweights >> 4
    return torch.stack((low, high), dim=1).flatten(0, 1)


def check_rows_pair_up(name: str, matrix: Tensor) -> None:
    """Raise `ValueError` unless `matrix` has an even number of rows."""
    if len(matrix) % 2:
        raise ValueError(
            f"{name} has {len(matrix)} rows, but a byte holds two rows, so their "
            "number must be even. Add a row of zeros."
        )


def group_length(group_size: int, width: int) -> int:
    """The number of weights in a full group of a row that is `width` long."""
    if isinstance(group_size, (int, Integral)):
        size = int(group_size)
        if size in (-1, width):
            return width
        if size >= MIN_GROUP_SIZE and size.bit_count() == 1:
            return min(size, width)
    raise ValueError(
        f"group_size is {group_size!r}, but must be a power of two from "
        f"{MIN_GROUP_SIZE} up, the width of a row ({width}), or -1."
    )


def check_packed(
    qweights: Tensor, scales: Tensor, zeros: Tensor, group_size: int
) -> int:
    """Check that the tensors make up one weight, and return its `group_length`."""
    check_qweights(qweights)
    (pairs, width), gpu = qweights.shape, gpu_of(qweights)
    out = 2 * pairs
    for name, tensor in ("scales", scales), ("zeros", zeros):
        check_tensor(name, tensor, FLOATS, "(groups, out)", gpu)
        check_no_gradient(name, tensor)
        if tensor.shape[1] != out:
            advice = f" Pass {name}.T instead." if len(tensor) == out else ""
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but must be (groups, {out}) "
                f"for the {out} rows in qweights.{advice}"
            )
    groups = scales.shape[0]
    if zeros.shape[0] != groups:
        raise ValueError(f"scales has {groups} groups, but zeros has {len(zeros)}.")

    length = group_length(group_size, width)
    if group_size == -1 and groups > 1:
        return _infer_group_length(width, groups)
    if _count_groups(width, length) != groups:
        raise ValueError(
            f"group_size={group_size} cuts a row of {width} into "
            f"{_count_groups(width, length)} groups, but scales has {groups}."
        )
    return length


def _count_groups(width: int, length: int) -> int:
    return (width + length - 1) // length


def _infer_group_length(width: int, groups: int) -> int:
    # Not width / groups: 960 in groups of 128 makes 8 groups, and would read as 120.
    length = MIN_GROUP_SIZE
    while _count_groups(width, length) > groups:
        length *= 2
    if _count_groups(width, length) != groups:
        raise ValueError(
            f"scales has {groups} groups, but no group_size that is a power of two "
            f"from {MIN_GROUP_SIZE} up cuts a row of {width} into that many."
        )
    return length


def check_qweights(qweights: Tensor) -> None:
    if isinstance(qweights, Tensor) and qweights.dtype == torch.uint8:
        raise ValueError(
            "qweights has dtype torch.uint8, but codes are signed. If the bytes hold "
            "codes from -8 to 7, pass qweights.view(torch.int8). If they hold 0 to 15, "
            "pass (qweights ^ 0x88).view(torch.int8) and zeros - 8."
        )
    check_tensor("qweights", qweights, (torch.int8,), "(out / 2, in)", gpu_of(qweights))
