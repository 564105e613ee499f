"""The wi4a16 product on an NVIDIA GPU, in Triton, which exists only for Linux.

The kernels are tested in Triton's interpreter, and compiled for sm_80 and sm_90. They
have never run on a GPU, and are untimed. Their tile sizes were chosen by reading the
compiled code. ``python -m benchmarks.bench_gpu`` checks and times them on a GPU.
"""

from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from common.int4 import gpu_kernels, layout
from common.int4.arguments import check_inputs, gpu_of

__all__ = ["matmul"]

_WARPS_PER_PROCESSOR = 12  # As many as its registers hold, for up to 16 rows.
_MIN_PART_STEPS = 4  # A shorter part would end before its prefetching had paid.
_MAX_PARTS = 16
_SUM_BLOCK = 512
_INTERPRETED_PROCESSORS = 132  # An H100's, so that tests cut the work as it would.


@dataclass(frozen=True)
class _Tile:
    """What one program takes in one step, and how many warps share it."""

    rows: int  # of the inputs
    pairs: int  # rows of qweights
    step: int  # columns
    warps: int


_GEMV = _Tile(rows=1, pairs=16, step=128, warps=4)
_F32 = _Tile(rows=16, pairs=32, step=32, warps=4)
# Four warps would get Hopper's `wgmma`, for which Triton fetches codes two bytes at a
# time. That pays only when many rows share them.
_FEW_ROWS = _Tile(rows=8, pairs=32, step=128, warps=2)
_MANY_ROWS = _Tile(rows=64, pairs=64, step=64, warps=4)


def matmul(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    *,
    gemv: bool | None = None,
) -> Tensor:
    """Compute ``inputs @ W.T`` from the packed weight, on the GPU that holds it.

    No weight is rounded, sums are in f32, and equal calls give equal bits. The first
    call with each shape of weight compiles a kernel. A tensor that is not contiguous is
    copied at every call.

    If ``TRITON_INTERPRET=1`` was set before Triton was first imported, the tensors may
    be on the CPU. That is slow, and only one thread at a time may use it.

    Args:
        inputs: fp16, bf16 or f32, ``(..., in)``. Only 16 bits use the tensor cores.
        qweights: As for :func:`common.int4.wi4a16`, and so are the next three.
        scales: Floats ``(groups, out)``.
        zeros: Floats ``(groups, out)``.
        group_size: A power of two from 32 up, the width of a row, or -1.
        gemv: Whether to use the kernel for one row. By default only f32 does, since for
            16 bits the GEMM compiles to fewer instructions, even with a single row.

    Returns:
        ``(..., out)``, with the dtype and the device of ``inputs``.

    Raises:
        ValueError: As :func:`common.int4.wi4a16` does, and if the device is not an
            NVIDIA GPU of compute capability 8.0 or more.
    """
    group = layout.check_packed(qweights, scales, zeros, group_size)
    width, out = qweights.shape[1], scales.shape[1]
    check_inputs(inputs, width, gpu_of(qweights))
    processors = _count_processors(inputs.device)
    x = inputs.reshape(-1, width)
    if gemv is None:
        gemv = len(x) == 1 and x.dtype == torch.float32
    if gemv and len(x) != 1:
        raise ValueError(f"gemv=True takes one row, but inputs has {len(x)}.")
    if gpu_kernels.INTERPRETED and x.dtype == torch.bfloat16:
        x = x.float()  # The interpreter would do integer arithmetic on bf16's bits.

    y = x.new_empty(len(x), out)
    if len(x):
        tensors = [tensor.contiguous() for tensor in (x, qweights, scales, zeros)]
        with torch.cuda.device_of(x):  # Triton launches on the current device.
            _launch(tensors, y, group, _GEMV if gemv else _gemm_tile(x), processors)
    return y.view(*inputs.shape[:-1], out).to(inputs.dtype)


def _count_processors(device: torch.device) -> int:
    """The number of streaming multiprocessors, if the kernels can run on `device`."""
    if gpu_kernels.INTERPRETED:
        return _INTERPRETED_PROCESSORS
    if device.type != "cuda":
        raise ValueError(
            f"inputs is on {device}, but gpu.matmul needs a CUDA device. Call "
            "int4.wi4a16, or set TRITON_INTERPRET=1 before Python starts."
        )
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise ValueError(
            f"inputs is on a {properties.name}, but the kernels need an NVIDIA GPU of "
            "compute capability 8.0 (Ampere) or more. Move the tensors to the CPU."
        )
    return properties.multi_processor_count


def _gemm_tile(x: Tensor) -> _Tile:
    if x.dtype == torch.float32:
        return _F32
    if len(x) > 32:
        return _MANY_ROWS
    return replace(_FEW_ROWS, rows=max(_FEW_ROWS.rows, triton.next_power_of_2(len(x))))


def _split(steps: int, warps: int, processors: int) -> tuple[int, int]:
    """Parts of the width, and steps in each, so that `warps` a part fill the GPU."""
    wanted = _WARPS_PER_PROCESSOR * processors // warps
    parts = max(1, min(wanted, steps // _MIN_PART_STEPS, _MAX_PARTS))
    part_steps = triton.cdiv(steps, parts)
    return triton.cdiv(steps, part_steps), part_steps


def _launch(
    tensors: list[Tensor], y: Tensor, group: int, tile: _Tile, processors: int
) -> None:
    """Fill `y` from contiguous x, qweights, scales and zeros."""
    (batch, out), width = y.shape, tensors[0].shape[1]
    # A group is a power of two or the whole row, so no step straddles two groups.
    step = tile.step if group == width else min(tile.step, group)
    tiles = triton.cdiv(batch, tile.rows) * triton.cdiv(out // 2, tile.pairs)
    parts, part_steps = _split(triton.cdiv(width, step), tiles * tile.warps, processors)
    sums = y if parts == 1 else y.new_empty(parts, batch, out, dtype=torch.float32)

    settings = {
        "OUT": out,
        "WIDTH": width,
        "GROUP_STEPS": triton.cdiv(group, step),
        "PAIRS": tile.pairs,
        "STEP": step,
        "num_warps": tile.warps,
    }
    if tile is _GEMV:
        gpu_kernels.gemv[tiles, parts](*tensors, sums, part_steps, **settings)
    else:
        gpu_kernels.gemm[tiles, parts](
            *tensors, sums, part_steps, batch, ROWS=tile.rows, **settings
        )
    if parts > 1:
        blocks = triton.cdiv(y.numel(), _SUM_BLOCK)
        gpu_kernels.add_parts[(blocks,)](sums, y, y.numel(), parts, _SUM_BLOCK)
