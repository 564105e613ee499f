"""The wi4a16 product: its argument checks, its reference and the choice of kernel."""

from typing import Any

import torch
from torch import Tensor

from common.int4 import launch, layout
from common.int4.arguments import (
    being_traced,
    check_inputs,
    check_no_gradient,
    check_tensor,
    check_writable,
    gpu_of,
)
from common.int4.rounding import dequantize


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
    Tensors may have any strides, and are read anew at every call. :class:`Linear`
    rearranges the weight once instead, and is faster for a few rows.

    On a CPU, each span of up to 128 inputs is rounded to 16-bit integers, which moves
    none by more than 1/65,534 of the span's largest. Before it is rounded to its own
    type, the result is off by 3e-5 of its norm for normal inputs, and by 1e-4 beside
    outliers. A result whose terms nearly cancel is off by more, in proportion.

    The kernel runs on ``torch.get_num_threads()`` threads, and takes some seconds to
    compile at its first call on a machine. CUDA tensors go to
    :func:`common.int4.gpu.matmul`.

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
    return _apply("either", inputs, qweights, scales, zeros, group_size, format, output)


def wi4a16_gemv(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    """:func:`wi4a16` by the kernel for one row, which uses each code as it unpacks it.

    On a CPU it takes more rows too, but unpacks every code again for each.
    """
    return _apply("gemv", inputs, qweights, scales, zeros, group_size, format, output)


def wi4a16_gemm(
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int = -1,
    format: str = "TN",
    output: Tensor | None = None,
) -> Tensor:
    """:func:`wi4a16` by the kernel for many rows, which share each unpacked code."""
    return _apply("gemm", inputs, qweights, scales, zeros, group_size, format, output)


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
    return _apply("plain", inputs, qweights, scales, zeros, group_size, format, output)


def _apply(
    way: str,
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int,
    format: str,
    output: Tensor | None,
) -> Tensor:
    if format != "TN":
        raise ValueError(f'format is {format!r}, but only "TN" exists.')
    if output is not None:
        _check_output(output, inputs, qweights)
    if being_traced():
        for name, tensor in ("inputs", inputs), ("scales", scales), ("zeros", zeros):
            check_no_gradient(name, tensor)
        result = _operator(way, inputs, qweights, scales, zeros, group_size)
    else:
        result = _product(way, inputs, qweights, scales, zeros, group_size)
    # The result is complete before `output` is touched, so the two may overlap.
    return result if output is None else output.copy_(result)


def _product(
    way: str,
    inputs: Tensor,
    qweights: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_size: int,
) -> Tensor:
    gpu = gpu_of(qweights)
    if gpu is not None and way != "plain":
        return _on_gpu(way, inputs, qweights, scales, zeros, group_size)
    group = layout.check_packed(qweights, scales, zeros, group_size)
    check_inputs(inputs, qweights.shape[1], gpu)
    if way != "plain":  # The CPU's GEMM hands a single row to its GEMV.
        return launch.from_packed(inputs, qweights, scales, zeros, group, way == "gemv")
    # Autocast would round both sides to 16 bits.
    with torch.autocast(inputs.device.type, enabled=False):
        result = inputs.float() @ dequantize(qweights, scales, zeros, group).T
    return result.to(inputs.dtype)


def _on_gpu(way: str, inputs: Tensor, *weight: Any) -> Tensor:
    from common.int4 import gpu  # Triton may be absent, and is slow to import.

    gemv = {"either": None, "gemv": True, "gemm": False}[way]
    return gpu.matmul(inputs, *weight, gemv=gemv)


# torch.compile cannot look inside a kernel, so it is shown one opaque operator.
_operator = torch.library.custom_op(
    "bytes_in_flight::wi4a16", _product, mutates_args=()
)


@_operator.register_fake
def _(way: str, inputs: Tensor, qweights: Tensor, *rest: object) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], 2 * qweights.shape[0])


def _check_output(output: Tensor, inputs: Tensor, qweights: Tensor) -> None:
    layout.check_qweights(qweights)  # These two say what the result will be.
    (pairs, width), gpu = qweights.shape, gpu_of(qweights)
    check_inputs(inputs, width, gpu)
    shape = (*inputs.shape[:-1], 2 * pairs)
    check_tensor("output", output, (inputs.dtype,), gpu=gpu)
    check_no_gradient("output", output)
    if output.shape != shape:
        raise ValueError(
            f"output has shape {tuple(output.shape)}, but the result has {shape}."
        )
    check_writable("output", output)
