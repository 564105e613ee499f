"""A linear layer that holds a 4-bit weight."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from common.int4 import launch, layout
from common.int4.arguments import (
    FLOATS,
    being_traced,
    check_inputs,
    check_no_gradient,
    check_tensor,
    gpu_of,
)
from common.int4.matmul import wi4a16
from common.int4.rounding import quantize
from common.int4.tiles import Tiled, tile, untile

Packed = tuple[Tensor, Tensor, Tensor]
_NAMES = "qweights", "scales", "zeros"


class Linear(nn.Module):
    """A `torch.nn.Linear` for inference, with its weight in four bits.

    Make one with :meth:`from_float` or :meth:`from_packed`. The constructor makes a
    layer of zeros for ``load_state_dict`` to fill. It holds its weight once: on a CPU
    in the order that the kernel likes, and on a GPU as it came. On every machine the
    ``state_dict`` has copies of ``qweights``, ``scales`` and ``zeros`` in the wi4a16
    layout, and ``bias`` if there is one.

    The result has the dtype of the inputs and the precision of :func:`wi4a16`.
    ``.to(device)`` and ``torch.compile`` work, and ``.to(dtype)`` changes nothing.

    Args:
        in_features: The width of the inputs.
        out_features: The width of the result, which must be even.
        bias: Whether to add a bias.
        group_size: A power of two from 32 up, or -1 for the whole row.
        int8_activations: Whether the CPU kernel rounds the inputs to 8 bits. That is
            faster, but errs by about 0.7%, and more beside an outlier. It is also an
            attribute, which may be changed at any time.
    """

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
        if in_features < 1 or out_features < 2 or out_features % 2:
            raise ValueError(
                f"in_features is {in_features} and out_features is {out_features}, but "
                "both must be positive, and out_features even: a byte holds two rows."
            )
        self.in_features, self.out_features = in_features, out_features
        self.group_size = layout.group_length(group_size, in_features)
        self.int8_activations = int8_activations
        self.register_buffer("bias", torch.zeros(out_features) if bias else None)
        qweights = torch.zeros(out_features // 2, in_features, dtype=torch.int8)
        levels = torch.zeros(-(-in_features // self.group_size), out_features)
        self._hold(qweights, levels, levels)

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
        with torch.device("meta"):  # Its zeros would be thrown away.
            layer = cls(width, out, False, group, int8_activations=int8_activations)
        layer._hold(qweights, scales, zeros)
        if bias is not None:
            _check_bias(bias, out, gpu_of(qweights))
            layer.bias = bias.detach().clone()
        return layer

    @classmethod
    def from_float(
        cls, linear: nn.Linear, group_size: int = 128, *, int8_activations: bool = False
    ) -> Self:
        """A layer with the weight of `linear`, rounded by :func:`quantize`."""
        if not isinstance(linear, nn.Linear):
            raise ValueError(
                f"linear is a {type(linear).__module__}.{type(linear).__name__}, not a "
                "torch.nn.Linear. For a tensor, use from_packed(*quantize(weight))."
            )
        packed = quantize(linear.weight, group_size)
        return cls.from_packed(
            *packed, linear.bias, group_size, int8_activations=int8_activations
        )

    def packed(self) -> Packed:
        """Copies of ``qweights``, ``scales`` and ``zeros``, in the wi4a16 layout."""
        if isinstance(self._weight, Tiled):
            qweights, scales, zeros = untile(self._weight)
            return qweights, scales.to(self._dtypes[0]), zeros.to(self._dtypes[1])
        qweights, scales, zeros = self._weight
        return qweights.clone(), scales.clone(), zeros.clone()

    def forward(self, inputs: Tensor) -> Tensor:
        """``inputs @ W.T + bias``, from ``(..., in)`` to ``(..., out)``."""
        weight, bias = self._weight, self._buffers["bias"]  # `self.bias` is slower.
        if not isinstance(weight, Tiled):
            qweights, scales, zeros = weight
            result = wi4a16(inputs, qweights, scales, zeros, self.group_size)
            return result if bias is None else result.add_(bias)
        if being_traced():
            check_no_gradient("inputs", inputs)
            return _operator(inputs, *weight, bias, self.int8_activations)
        return _product(inputs, weight, bias, self.int8_activations)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, group_size={self.group_size}, "
            f"int8_activations={self.int8_activations}"
        )

    def _hold(self, *packed: Tensor) -> None:
        qweights, scales, zeros = (tensor.detach() for tensor in packed)
        self._dtypes = scales.dtype, zeros.dtype
        self._weight: Tiled | tuple[Tensor, ...]
        if qweights.is_cpu:
            self._weight = tile(qweights, scales, zeros, self.group_size)
        else:
            self._weight = tuple(
                tensor.clone(memory_format=torch.contiguous_format)
                for tensor in (qweights, scales, zeros)
            )

    # The weight is no buffer, so nn.Module must be told how to move, save and load it.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        here = self._weight[0].device
        there = fn(torch.empty(0, dtype=torch.int8, device=here)).device

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_meta:  # It has no values, so this must be `to_empty`.
                return torch.zeros_like(tensor, device=there)
            return tensor.to(there)

        if there != here:
            self._hold(*map(move, self.packed()))
        return super()._apply(move, recurse)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        state.update(zip((prefix + n for n in _NAMES), self.packed(), strict=True))
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        # As buffers, for a moment, the three get PyTorch's own checks and messages.
        buffers = dict(zip(_NAMES, self.packed(), strict=True))
        if prefix + "qweights" in state:
            layout.check_qweights(state[prefix + "qweights"])
        for name in "scales", "zeros":  # They keep the type that they come in.
            dtype = getattr(state.get(prefix + name), "dtype", None)
            if dtype in FLOATS:
                buffers[name] = buffers[name].to(dtype)
        errors = rest[-1]
        errors_before = len(errors)
        self._buffers.update(buffers)
        try:
            super()._load_from_state_dict(state, prefix, *rest)
        finally:
            loaded: list[Any] = [self._buffers.pop(name) for name in _NAMES]
        # All three or none: new codes with old scales would be no weight at all.
        if len(errors) == errors_before:
            self._hold(*loaded)


def _check_bias(bias: Tensor, out: int, gpu: torch.device | None = None) -> None:
    check_tensor("bias", bias, FLOATS, gpu=gpu)
    if bias.shape != (out,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, not ({out},).")


def _product(inputs: Tensor, weight: Tiled, bias: Tensor | None, int8: bool) -> Tensor:
    check_inputs(inputs, weight.width)
    if bias is not None:
        _check_bias(bias, weight.out)
    return launch.from_tiles(inputs, weight, bias, int8)


@torch.library.custom_op("bytes_in_flight::int4_linear", mutates_args=())
def _operator(
    inputs: Tensor,
    words: Tensor,
    levels: Tensor,
    out: int,
    width: int,
    group: int,
    bias: Tensor | None,
    int8: bool,
) -> Tensor:
    """What torch.compile is shown in place of the kernel, which it cannot trace."""
    weight = Tiled(words.contiguous(), levels.contiguous(), out, width, group)
    return _product(inputs, weight, bias, int8)


@_operator.register_fake
def _(inputs: Tensor, words: Tensor, levels: Tensor, out: int, *rest: object) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], out)
