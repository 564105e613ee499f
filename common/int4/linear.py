"""A linear layer that holds a 4-bit weight."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from common.int4 import layout
from common.int4.arguments import FLOATS, check_tensor
from common.int4.matmul import wi4a16
from common.int4.rounding import quantize


class Linear(nn.Module):
    """A `torch.nn.Linear` for inference, with its weight in four bits.

    Make one with :meth:`from_float` or :meth:`from_packed`. The constructor makes a
    layer of zeros for ``load_state_dict`` to fill. The ``state_dict`` holds
    ``qweights``, ``scales`` and ``zeros`` in the wi4a16 layout, and ``bias`` if there
    is one. :meth:`packed` is the other way to read the weight: the tensors that the
    layer holds are private. The result has the dtype of the inputs, and ``.to(dtype)``
    changes nothing in the layer.

    Args:
        in_features: The width of the inputs.
        out_features: The width of the result, which must be even.
        bias: Whether to add a bias.
        group_size: A power of two from 32 up, or -1 for the whole row.
        int8_activations: Whether the CPU kernel may round the inputs to 8 bits. It is
            also an attribute, which may be changed at any time.
    """

    qweights: Tensor
    scales: Tensor
    zeros: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        group_size: int = 128,
        *,
        int8_activations: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.group_size = layout.group_length(group_size, in_features)
        self.int8_activations = int8_activations
        groups = -(-in_features // self.group_size)
        shape = out_features // 2, in_features
        self.register_buffer("qweights", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("scales", torch.zeros(groups, out_features))
        self.register_buffer("zeros", torch.zeros(groups, out_features))
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)

    @classmethod
    def from_packed(
        cls,
        qweights: Tensor,
        scales: Tensor,
        zeros: Tensor,
        bias: Tensor | None = None,
        group_size: int = -1,
        *,
        int8_activations: bool = False,
    ) -> Self:
        """A layer with a copy of these tensors, which are those of :func:`wi4a16`."""
        with torch.no_grad():
            group = layout.check_packed(qweights, scales, zeros, group_size)
        out, width = scales.shape[1], qweights.shape[1]
        layer = cls(width, out, False, group, int8_activations=int8_activations)
        layer.qweights, layer.scales, layer.zeros = (
            tensor.detach().contiguous().clone() for tensor in (qweights, scales, zeros)
        )
        if bias is not None:
            check_tensor("bias", bias, FLOATS)
            if bias.shape != (out,):
                raise ValueError(f"bias has shape {tuple(bias.shape)}, not ({out},).")
            layer.bias = bias.detach().clone()
        return layer

    @classmethod
    def from_float(
        cls, linear: nn.Linear, group_size: int = 128, *, int8_activations: bool = False
    ) -> Self:
        """A layer with the weight of `linear`, rounded by :func:`quantize`."""
        packed = quantize(linear.weight, group_size)
        return cls.from_packed(
            *packed, linear.bias, group_size, int8_activations=int8_activations
        )

    def packed(self) -> tuple[Tensor, Tensor, Tensor]:
        """``qweights``, ``scales`` and ``zeros``, in the wi4a16 layout."""
        return self.qweights.clone(), self.scales.clone(), self.zeros.clone()

    def forward(self, inputs: Tensor) -> Tensor:
        """``inputs @ W.T + bias``, from ``(..., in)`` to ``(..., out)``."""
        packed = self.qweights, self.scales, self.zeros
        if self.bias is None:
            return wi4a16(inputs, *packed, self.group_size)
        result = wi4a16(inputs.float(), *packed, self.group_size) + self.bias
        return result.to(inputs.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(self.qweights[:0]).device
        return super()._apply(lambda tensor: tensor.to(device), recurse)
