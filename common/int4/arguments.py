"""Checks on a single tensor argument."""

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
ACTIVATIONS = (torch.float32, torch.bfloat16, torch.float16)


def check_tensor(
    name: str,
    value: object,
    dtypes: tuple[torch.dtype, ...],
    axes: str = "",
    gpu: torch.device | None = None,
) -> None:
    """Raise `ValueError` unless `value` is a dense tensor of one of `dtypes`.

    If `axes` names two axes, as in "(out, in)", it must also be a matrix, not empty.
    It must be on `gpu` if that is given, and otherwise on the CPU.
    """
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    if not (value.is_cpu if gpu is None else value.device == gpu):
        place = gpu or "the CPU"
        raise ValueError(f"{name} is on {value.device}, but must be on {place}.")
    if value.layout != torch.strided or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor, not a sparse or nested one.")
    if value.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} has dtype {value.dtype}, but must be {allowed}.")
    if axes and (value.ndim != 2 or value.numel() == 0):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must be a matrix {axes} "
            "with at least one row and one column."
        )
    # Sharding and offloading libraries free a tensor's memory and leave its shape, or
    # wrap the real tensor in one that has no memory.
    empty = not value.untyped_storage().nbytes() or (
        gpu is None and not value.data_ptr()
    )
    if empty and value.numel() > 0:
        raise ValueError(
            f"{name} has a shape but no data: its storage was freed, or it only stands "
            "for another tensor, as a DTensor does."
        )


def being_traced() -> bool:
    """Whether PyTorch is recording operators, and would miss a kernel's own work."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def gpu_of(value: object) -> torch.device | None:
    """The CUDA device that holds `value`, if one does."""
    return value.device if isinstance(value, Tensor) and value.is_cuda else None


def check_inputs(inputs: Tensor, width: int, gpu: torch.device | None = None) -> None:
    """Raise `ValueError` unless `inputs` can meet a weight that is `width` wide."""
    check_tensor("inputs", inputs, ACTIVATIONS, gpu=gpu)
    check_no_gradient("inputs", inputs)
    shape = inputs.shape
    if not shape or shape[-1] != width:
        raise ValueError(
            f"inputs has shape {tuple(shape)}, but must be (..., {width}) to match "
            "the width of the weight."
        )


def check_no_gradient(name: str, tensor: Tensor) -> None:
    """Raise `ValueError` rather than drop a gradient that the caller expects."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but int4 functions have no backward pass. Call "
            "them under torch.no_grad(). For a gradient with respect to the inputs, "
            "multiply by the result of int4.dequantize."
        )


def check_writable(name: str, tensor: Tensor) -> None:
    """Raise `ValueError` if two elements of `tensor` may share one address."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span and tensor.numel() > 0:
            raise ValueError(
                f"{name} overlaps itself (strides {tensor.stride()}), as the result "
                "of expand() does. Pass a tensor from torch.empty."
            )
        span += stride * (size - 1)
