"""The wi4a16 product: its argument checks, its reference and the choice of kernel."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common import cpu
from common.int4 import kernels, layout
from common.int4.arguments import check_no_gradient, check_tensor, check_writable
from common.int4.rounding import dequantize

_ACTIVATIONS = (torch.float16, torch.bfloat16, torch.float32)

# From checked x (batch, in), qweights, scales, zeros and group length to (batch, out).
_Product = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]


def wi4a16(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    """Compute ``inputs @ W.T`` from the packed weight, without building ``W``.

    One row of inputs goes to :func:`wi4a16_gemv`, and more to :func:`wi4a16_gemm`.
    Both add up in f32 and run on ``torch.get_num_threads()`` threads. Tensors may have
    any strides, and are read anew at every call. The first call on a machine takes some
    seconds to compile the kernels.

    Args:
        inputs: fp16, bf16 or f32, ``(..., in)``.
        qweights: int8 ``(out / 2, in)``, as from :func:`quantize` or :func:`pack`.
        scales: Floats ``(groups, out)``.
        zeros: Floats ``(groups, out)``, in units of codes. They may be fractional.
        group_size: A power of two from 32 up, or the width of a row. With -1 it is
            the whole row if ``scales`` has one row, and otherwise the one power of two
            that gives as many groups as ``scales`` has.
        format: Only ``"TN"`` exists: the weight is ``(out, in)``, as in ``nn.Linear``.
        output: Where to put the result. It may share memory with the other arguments.

    Returns:
        ``(..., out)`` in the dtype of ``inputs``. This is ``output`` if one was given.

    Raises:
        ValueError: If an argument has the wrong type, shape or device, or if it
            requires grad while gradients are enabled.
    """
    check_tensor("inputs", inputs, _ACTIVATIONS)
    one_row = inputs.shape[:-1].numel() == 1
    chosen = wi4a16_gemv if one_row else wi4a16_gemm
    return chosen(inputs, qweights, scales, zeros, group_size, format, output)


def wi4a16_gemv(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    """:func:`wi4a16` by the kernel for one row, which unpacks weights into registers.

    It takes more rows too, but unpacks every weight again for each.
    """
    product = functools.partial(_fused, tiled=False)
    return _apply(product, inputs, qweights, scales, zeros, group_size, format, output)


def wi4a16_gemm(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    """:func:`wi4a16` by the kernel for many rows, which unpacks a tile at a time.

    Each thread holds one tile of 128 KiB, whatever the size of the weight.
    """
    product = functools.partial(_fused, tiled=True)
    return _apply(product, inputs, qweights, scales, zeros, group_size, format, output)


def ref_wi4a16(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    """:func:`wi4a16` the plain way: build the whole weight in f32, then multiply."""
    return _apply(_plain, inputs, qweights, scales, zeros, group_size, format, output)


def _plain(
    x: Tensor, qweights: Tensor, scales: Tensor, zeros: Tensor, group: int
) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # It would round both to 16 bits.
        return x.float() @ dequantize(qweights, scales, zeros, group).T


def _fused(
    x: Tensor, qweights: Tensor, scales: Tensor, zeros: Tensor, group: int, tiled: bool
) -> Tensor:
    weight = _array(qweights), _array(scales.float()), _array(zeros.float()), group
    y = np.empty((x.shape[0], scales.shape[1]), np.float32)
    x_f32 = _array(x.float())
    with cpu.threads_for(y.size * x.shape[1]) as threads:
        kernels.multiply(x_f32, weight, y, tiled, threads)
    return torch.from_numpy(y)


def _array(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory if that is contiguous, and otherwise a copy."""
    return tensor.contiguous().numpy(force=True)


def _apply(
    product: _Product,
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int,
    format: str,
    output: Tensor | None,
) -> Tensor:
    """Check every argument, then run `product` on the inputs as a matrix."""
    if format != "TN":
        raise ValueError(f'format is {format!r}, but only "TN" exists.')
    group = layout.check_packed(qweights, scales, zeros, group_size)
    width = qweights.shape[1]
    _check_inputs(inputs, width)
    shape = (*inputs.shape[:-1], scales.shape[1])
    if output is not None:
        _check_output(output, shape, inputs.dtype)

    # The result is complete before `output` is touched, so the two may overlap.
    result = product(inputs.reshape(-1, width), qweights, scales, zeros, group)
    result = result.view(shape)
    return result.to(inputs.dtype) if output is None else output.copy_(result)


def _check_inputs(inputs: Tensor, width: int) -> None:
    check_tensor("inputs", inputs, _ACTIVATIONS)
    check_no_gradient("inputs", inputs)
    if inputs.shape[-1:] != (width,):
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)}, but must be (..., {width}) to "
            "match the width of qweights."
        )


def _check_output(output: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    check_tensor("output", output, (dtype,))
    check_no_gradient("output", output)
    if output.shape != shape:
        raise ValueError(
            f"output has shape {tuple(output.shape)}, but the result has {shape}."
        )
    check_writable("output", output)
