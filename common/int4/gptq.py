"""Rounding that keeps a layer's outputs close, rather than its weights.

The method is GPTQ, by Frantar, Ashkboos, Hoefler and Alistarh.
"""

import math

import numpy as np
import torch
from torch import Tensor

from common import cpu
from common.int4 import layout
from common.int4.arguments import FLOATS, check_tensor
from common.int4.rounding import quantize

# Columns that are rounded before the later ones hear of it, in one matrix product.
_BLOCK = 64


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def quantize_gptq(
    weight: Tensor, inputs: Tensor, group_size: int = 128, damping: float = 0.01
) -> tuple[Tensor, Tensor, Tensor]:
    """Round a column at a time, and let the columns still to come cancel its error.

    The scales and zero points are those of :func:`quantize`, and only the codes differ.
    Columns with large inputs go first. Groups stay where they are, so the result needs
    no permutation when it is used.

    Args:
        weight: Finite floats ``(out, in)``, with ``out`` even.
        inputs: Finite floats ``(..., in)``: a sample of what the layer will be given.
            It should have several times as many rows as columns.
        group_size: A power of two from 32 up, or -1 for the whole row.
        damping: How much to distrust the sample, as a fraction of its mean square.
            A very large value rounds every weight to the nearest level.

    Returns:
        ``qweights``, ``scales`` and ``zeros``, as from :func:`quantize`.

    Raises:
        ValueError: If an argument is not as described.
    """
    _, scales, zeros = quantize(weight, group_size)
    width = weight.shape[1]
    hessian = _damped_hessian(inputs, width, damping)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    shares = _shares(hessian[order][:, order])
    groups = order // layout.group_length(group_size, width)

    columns = weight.T[order].float().contiguous()  # a copy, with a row for a column
    codes = torch.empty(columns.shape, dtype=torch.int8)
    for start in range(0, width, _BLOCK):
        now, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        levels = scales[groups[now]], zeros[groups[now]]
        block = columns[now], *levels, shares[now, now].contiguous(), codes[now]
        _round_block(*(tensor.numpy() for tensor in block))
        columns[later].addmm_(shares[now, later].T, columns[now])
    return layout.pack(codes[order.argsort()].T.contiguous()), scales, zeros


@cpu.kernel()
def _round_block(
    columns: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    shares: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Fill in `codes`, and leave each column's rounding error in its place."""
    for k in range(len(columns)):
        column, scale, zero = columns[k], scales[k], zeros[k]
        for n in range(len(column)):
            code = min(max(np.rint(column[n] / scale[n] + zero[n]), -8), 7)
            codes[k, n] = code
            column[n] -= scale[n] * (code - zero[n])
        for j in range(k + 1, len(columns)):
            later, share = columns[j], shares[k, j]
            for n in range(len(column)):
                later[n] += share * column[n]


def _damped_hessian(inputs: Tensor, width: int, damping: float) -> Tensor:
    """``X.T @ X`` in f64, scaled to a diagonal that averages 1, plus the damping."""
    check_tensor("inputs", inputs, FLOATS)
    if inputs.shape[-1:] != (width,) or inputs.numel() == 0:
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)}, but must be (..., {width}) to "
            "match the weight, with at least one row."
        )
    if not 0 < damping < math.inf:
        raise ValueError(f"damping is {damping}, but must be positive and finite.")
    x = inputs.reshape(-1, width).float()
    hessian = (x.T @ x).double()
    if not hessian.isfinite().all():
        raise ValueError("inputs holds NaN, inf or values too large to square in f32.")
    hessian /= float(hessian.diagonal().mean()) or 1.0
    hessian.diagonal().add_(damping)
    return hessian


def _shares(hessian: Tensor) -> Tensor:
    """Entry ``[k, j]``, for ``j > k``, is the share of error k that column j takes.

    Row k needs the inverse of ``hessian[k:, k:]``. The upper Cholesky factor of the
    whole inverse holds the first row of every one of those, up to a multiple. It is
    also the inverse of the factor that comes from working backwards through `hessian`.
    """
    try:
        backwards = torch.linalg.cholesky(hessian.flip(0, 1)).float().flip(0, 1)
    except torch.linalg.LinAlgError:
        raise ValueError(
            "The columns of inputs depend on each other too closely for this damping. "
            "Raise damping, or give more rows."
        ) from None
    identity = torch.eye(len(hessian), dtype=torch.float32)
    factor = torch.linalg.solve_triangular(backwards, identity, upper=True)
    return -factor / factor.diagonal()[:, None]
