"""Handing PyTorch's CPU tensors to the kernels, on as many threads as PyTorch uses."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from common.cpu import threads_for
from common.fp8 import kernels
from common.fp8.formats import Format

_BITS = {
    torch.float32: torch.int32,
    torch.bfloat16: torch.int16,
    torch.float16: torch.uint16,
}

# What the kernels cannot read in place is copied, this many values at a time.
_PIECE = 2**18


def takes(x: Tensor) -> bool:
    """Whether the kernels can reach the memory of `x`."""
    return x.is_cpu and type(x) in (Tensor, torch.nn.Parameter)


def measure(x: Tensor, finite_only: bool) -> float:
    """The amax of `x`, which is not empty, or of its finite values."""
    if order := _better_order(x):
        x = x.permute(order)
    amaxes = []
    for bits in _runs(x):
        with threads_for(len(bits)) as threads:
            if threads == 1:
                amaxes.append(kernels.measure_run(bits, finite_only))
            else:
                amaxes.append(kernels.measure_threaded(bits, finite_only, threads))
    return _largest(amaxes)


def cast(x: Tensor, scale: float, format: Format) -> tuple[Tensor, float]:
    """The codes of `x / scale` and the amax of `x`, which is not empty."""
    if order := _better_order(x):
        data, amax = cast(x.permute(order), scale, format)
        return data.permute(np.argsort(order).tolist()), amax
    # NumPy asks for huge pages and PyTorch does not. With small ones, the page faults
    # on a new output can take longer than the cast.
    codes = np.empty(x.shape, np.uint8)
    unwritten, amaxes = codes.ravel(), []
    for bits in _runs(x):
        job = bits, unwritten, scale, _layout(format)
        with threads_for(len(bits)) as threads:
            if threads == 1:
                amaxes.append(kernels.cast_run(*job))
            else:
                amaxes.append(kernels.cast_threaded(*job, threads))
        unwritten = unwritten[len(bits) :]
    return torch.from_numpy(codes).view(format.dtype), _largest(amaxes)


def cast_blocks(
    x: Tensor, block: tuple[int, int], power_of_two: bool, format: Format
) -> tuple[Tensor, Tensor, float]:
    """The codes, the scales and the amax of a matrix that is not empty."""
    codes = np.empty(x.shape, np.uint8)
    scales = np.empty(grid(x, block), np.float32)
    job = _bits(x), codes, scales, block, power_of_two, _layout(format)
    with threads_for(codes.size) as threads:
        if threads == 1:
            amax = kernels.cast_blocks(*job)
        else:
            amax = kernels.cast_blocks_threaded(*job, threads)
    return torch.from_numpy(codes).view(format.dtype), torch.from_numpy(scales), amax


def grid(x: Tensor, block: tuple[int, int]) -> list[int]:
    """How many blocks cover a matrix, down and across."""
    return [-(-size // side) for size, side in zip(x.shape, block, strict=True)]


def _better_order(x: Tensor) -> list[int] | None:
    """The axes from slowest to fastest, unless they are in that order already.

    In this order a transpose needs no copy.
    """
    if x.is_contiguous():
        return None
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    return None if order == sorted(order) else order


def _runs(x: Tensor) -> Iterator[np.ndarray]:
    """The bits of `x` in row-major order, as flat arrays: just one, if it can be."""
    if x.numel() <= _PIECE or _is_readable(x):
        yield _bits(x).ravel()
    else:
        for half in x.squeeze().chunk(2):
            yield from _runs(half)


def _is_readable(x: Tensor) -> bool:
    return x.dtype in _BITS and x.is_contiguous() and not x.is_neg()


def _bits(x: Tensor) -> np.ndarray:
    if not _is_readable(x):
        x = (x if x.dtype in _BITS else x.float()).contiguous().resolve_neg()
    return x.view(_BITS[x.dtype]).numpy()


def _layout(format: Format) -> kernels.Layout:
    return format.max, format.mantissa_bits, format.min_exponent


def _largest(amaxes: list[float]) -> float:
    # Python's own `max` can drop a NaN.
    return amaxes[0] if len(amaxes) == 1 else float(np.max(amaxes))
