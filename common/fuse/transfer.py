"""Moving a kernel's operands from PyTorch to JAX, and its results back."""

import numpy as np
import torch

from common.fuse.graph import Node
from common.fuse.whitelist import Unsupported


def gather(tensor: torch.Tensor, load: Node) -> np.ndarray:
    """The elements that a Load reads, packed densely and still in memory order.

    This stands for the upload to HBM. Transposes and broadcasts are the kernel's work.
    """
    part = torch.empty(load.size, dtype=tensor.dtype, device="cpu")
    part.copy_(tensor.detach().as_strided(load.size, load.strides, load.offset))
    if part.dtype in (torch.float32, torch.bfloat16):
        tiny = part.abs() < torch.finfo(part.dtype).tiny
        if part[tiny].any():
            raise Unsupported("an input holds subnormal numbers, which XLA reads as 0")
    # By way of bytes, since PyTorch cannot hand NumPy its bf16 or FP8.
    return part.view(-1).view(torch.uint8).numpy().view(load.dtype).reshape(load.size)


def to_tensor(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """A tensor with the size and strides of `like`, whose memory holds `array`."""
    size, strides = like.shape, like.stride()
    tensor = torch.empty_strided(size, strides, dtype=like.dtype, device="cpu")
    memory = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    memory.copy_(torch.from_numpy(array.reshape(-1).view(np.uint8)))
    return tensor
