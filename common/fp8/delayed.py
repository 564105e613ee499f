"""Delayed scaling: cast each tensor with a scale learnt from the ones before it."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import torch
import torch.distributed as dist

from common.fp8.casts import ScaledTensor, amax, cast, scale_for
from common.fp8.formats import Format, check_format
from common.fp8.state import initial_state, misfit


class DelayedScaling(torch.nn.Module):
    """Casts a series of tensors to FP8, each with a scale from earlier calls.

    The first call has no history, so it measures its own tensor. Every later call
    casts with the scale from before the call, then records its own amax and updates
    the scale to `amax * 2**margin / format.max`. In eval mode a call only casts.

    A tensor that is empty, or holds an inf or a NaN, is cast but not recorded, so the
    next finite amax counts at once. (Flax records an inf, and keeps its old scale for
    as long as the inf is in the history.) An amax of 0 is recorded, but if `algo` picks
    it the old scale stays. Until some amax has given a scale, the scale is 1.

    The four attributes below are the whole `state_dict`. They follow a model to
    another device, but never to another dtype. Saved state loads only with the same
    `format` and `history_len`; the other arguments may change between runs, and a new
    `algo` or `margin` shows at the next update.

    Args:
        format: `fp8.E4M3` or `fp8.E5M2`.
        history_len: How many recorded amaxes to keep.
        algo: Which of them sets the scale: `"max"` or `"most_recent"`.
        margin: Headroom above that amax, in powers of two.
        interval: Only calls 0, `interval`, `2 * interval` and so on record.
        group: A `torch.distributed` process group, or None to stay local. Each
            recording call then takes the amax of all the ranks' tensors together, in
            one all-reduce. Every rank must make the same calls in the same order; a
            rank with no data passes an empty tensor.

    Attributes:
        history: f32[history_len], the recorded amaxes, newest last, 0 where unused.
        scale: f32[], the scale for the next call.
        calls: int64[], how many calls were made in training mode.
        format_max: f32[], the `format.max` that the scale was computed for.

    Example:
        >>> recipe = fp8.DelayedScaling(fp8.E4M3, history_len=16)
        >>> recipe(torch.tensor([896.0, -3.0])).scale
        tensor(2.)
        >>> recipe(torch.tensor([1000.0, 5.0])).dequantize()
        tensor([896.,   5.])
    """

    history: torch.Tensor
    scale: torch.Tensor
    calls: torch.Tensor
    format_max: torch.Tensor

    def __init__(
        self,
        format: Format,
        history_len: int = 1024,
        algo: str = "max",
        margin: int = 0,
        interval: int = 1,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_format(format)
        if algo not in ("max", "most_recent"):
            raise ValueError(f'algo must be "max" or "most_recent", not {algo!r}.')
        if group is not None and not hasattr(group, "allreduce"):
            raise TypeError(
                f"group must be a process group that this rank is in, not {group!r}."
            )
        self.format = format
        self.history_len = _whole_number("history_len", history_len, least=1)
        self.algo = algo
        # With a larger margin even E5M2 would round every value to zero.
        self.margin = _whole_number("margin", margin, least=0, most=32)
        self.interval = _whole_number("interval", interval, least=1)
        self.group = group
        for name, value in initial_state(format, self.history_len).items():
            self.register_buffer(name, value)

    def forward(self, x: torch.Tensor) -> ScaledTensor:
        """Cast `x`, which is f16, bf16, f32 or f64 and of any shape."""
        calls = int(self.calls)
        if not self.training:
            scale = self.scale if calls else self._scale_for(amax(x))
            return cast(x, scale, self.format)

        if calls == 0:
            self._record(x)
        result = cast(x, self.scale, self.format)
        if calls > 0 and calls % self.interval == 0:
            self._record(x)
        self.calls += 1
        return result

    def _record(self, x: torch.Tensor) -> None:
        # Given a NaN, MAX can return any rank's amax. Given an inf, it returns inf.
        newest = amax(x).nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
        if self.group is not None:
            dist.all_reduce(newest, dist.ReduceOp.MAX, self.group)
        # Decided only after the reduction, so that all ranks decide alike.
        if not newest.isfinite():
            return
        self.history.copy_(self.history.roll(-1))
        self.history[-1] = newest
        chosen = self.history.max() if self.algo == "max" else self.history[-1]
        self.scale.copy_(self._scale_for(chosen))

    def _scale_for(self, chosen: torch.Tensor) -> torch.Tensor:
        return scale_for(chosen, self.format, self.margin, fallback=self.scale)

    def extra_repr(self) -> str:
        return (
            f"{self.format.name}, history_len={self.history_len}, algo={self.algo!r}, "
            f"margin={self.margin}, interval={self.interval}"
        )

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> Self:
        """PyTorch's route for `.to()` and `.half()`, which would round the state."""

        def keeping_dtype(buffer: torch.Tensor) -> torch.Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        """PyTorch's route for `load_state_dict`. Takes all of the state or none."""
        saved = {
            name: state_dict[prefix + name]
            for name in self._buffers
            if prefix + name in state_dict
        }
        # With none of it saved, `strict` decides, as for any module added to a model.
        if saved and (problem := misfit(saved, self.format, self.history_len)):
            where = f" {prefix.removesuffix('.')!r}" if prefix else ""
            raise RuntimeError(f"Cannot load DelayedScaling{where}: {problem}.")
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _whole_number(name: str, value: int, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not least <= value <= most:
        allowed = f"at least {least}" if most == math.inf else f"{least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
    return int(value)
