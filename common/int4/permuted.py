"""A 4-bit layer whose groups are not runs of neighbouring inputs."""

import torch
from torch import Tensor, nn

from common.int4.linear import Linear


class Permuted(nn.Module):
    """A :class:`Linear` that takes its inputs in another order.

    GPTQ's act-order scatters each group over the row. :func:`load` sorts the columns so
    that groups are runs again, and this layer sorts the inputs to match.

    Args:
        linear: The layer with sorted columns.
        order: Integers ``(in,)``. Column ``k`` of `linear` meets input ``order[k]``.
    """

    order: Tensor

    def __init__(self, linear: Linear, order: Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        if not torch.equal(order.sort().values, torch.arange(self.in_features)):
            raise ValueError(
                f"order must hold each number from 0 to {self.in_features - 1} once."
            )
        self.linear = linear
        self.register_buffer("order", order.to(torch.int64, copy=True))

    def forward(self, inputs: Tensor) -> Tensor:
        """From ``(..., in)``, in the original order, to ``(..., out)``."""
        if inputs.shape[-1:] != (self.in_features,):  # Indexing would hide a surplus.
            raise ValueError(
                f"inputs has shape {tuple(inputs.shape)}, but must be "
                f"(..., {self.in_features})."
            )
        return self.linear(inputs.index_select(-1, self.order))
