"""Delayed scaling: cast each tensor with a scale learnt from the ones before it."""

import copy
import math
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from common.fp8 import recompute
from common.fp8.arguments import check_group, whole_number
from common.fp8.casts import ScaledTensor, amax, cast
from common.fp8.formats import Format
from common.fp8.kernels import scale_for
from common.fp8.recipes import Recipe
from common.fp8.state import State, misfit


class DelayedScaling(Recipe):
    """Casts a series of tensors to FP8, each with a scale from earlier calls.

    The first call has no history, so it measures its own tensor. Every later call
    casts with the scale from before the call, then records its own amax and updates
    the scale to `amax * 2**margin / format.max`. In eval mode a call only casts. A call
    that `torch.utils.checkpoint` repeats gets its original scale, and records nothing.

    A tensor that is empty, or holds an inf or a NaN, is cast but not recorded, so the
    next finite amax counts at once. (Flax records an inf, and keeps its old scale for
    as long as the inf is in the history.) An amax of 0 is recorded, but if `algo` picks
    it the old scale stays. Until some amax has given a scale, the scale is 1.

    All state is in `state_dict`, but none of it is a buffer: `.to()`, `.to_empty()` and
    DDP's broadcast leave it alone. It stays on the host, so on a GPU each call waits
    for its amax. Saved state loads only with the same `format` and `history_len`; the
    other arguments may change between runs, and a new `algo` or `margin` shows at the
    next update.

    Args:
        format: `fp8.E4M3` or `fp8.E5M2`.
        history_len: How many recorded amaxes to keep.
        algo: Which of them sets the scale: `"max"` or `"most_recent"`.
        margin: Headroom above that amax, in powers of two.
        interval: Only calls 0, `interval`, `2 * interval` and so on record.
        group: A `torch.distributed` process group, or None to stay local. Each
            recording call then takes the amax of all the ranks' tensors together, in
            one all-reduce. Every rank must make the same calls in the same order; a
            rank with no data passes an empty tensor. For a model, use `fp8.sync`.

    Example:
        >>> recipe = fp8.DelayedScaling(fp8.E4M3, history_len=16)
        >>> recipe(torch.tensor([896.0, -3.0])).scale
        tensor(2.)
        >>> recipe(torch.tensor([1000.0, 5.0])).dequantize()
        tensor([896.,   5.])
    """

    def __init__(
        self,
        format: Format,
        history_len: int = 1024,
        algo: str = "max",
        margin: int = 0,
        interval: int = 1,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(format)
        if algo not in ("max", "most_recent"):
            raise ValueError(f'algo must be "max" or "most_recent", not {algo!r}.')
        check_group(group)
        self.history_len = whole_number("history_len", history_len, least=1)
        self.algo = algo
        # With a larger margin even E5M2 would round every value to zero.
        self.margin = whole_number("margin", margin, least=0, most=32)
        self.interval = whole_number("interval", interval, least=1)
        self.group = group
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forget all earlier calls."""
        self.state = State.initial(self.history_len)

    @property
    def history(self) -> Tensor:
        """A copy of the recorded amaxes, f32[history_len]: newest last, 0 if unused."""
        return self.state.saved(self.format)["history"]

    @property
    def scale(self) -> Tensor:
        """A copy of the scale for the next call, f32[]."""
        return self.state.saved(self.format)["scale"]

    @property
    def calls(self) -> int:
        """How many calls were made in training mode."""
        return self.state.calls

    def _cast(self, x: Tensor) -> ScaledTensor:
        recording, playing = recompute.tapes()
        result = cast(x, playing.play(self), self.format) if playing else self._call(x)
        for tape in recording:
            tape.casts.append((self, result.scale.item()))
        return result

    def _call(self, x: Tensor) -> ScaledTensor:
        state = self.state
        if not self.training:
            scale = state.scale if state.calls else self._scale_for(amax(x))
            return cast(x, scale, self.format)

        if state.calls == 0:
            self._record(amax(x), x.device)
        result = cast(x, state.scale, self.format)
        if state.calls > 0 and state.calls % self.interval == 0:
            self._record(result.amax, x.device)
        state.calls += 1
        return result

    def _record(self, newest: float, device: torch.device) -> None:
        if self.group is not None:
            # Given a NaN, MAX can return any rank's amax. Given an inf, it returns inf.
            mine = math.inf if math.isnan(newest) else newest
            message = torch.tensor(mine, dtype=torch.float32, device=device)
            dist.all_reduce(message, dist.ReduceOp.MAX, self.group)
            newest = message.item()
        # Decided only after the reduction, so that all ranks decide alike.
        if math.isfinite(newest):
            self.state.push(newest)
            self.state.unsynced_count += 1
            self.state.unsynced_amax = max(self.state.unsynced_amax, newest)
            self._update()

    def _update(self) -> None:
        history = self.state.history
        newest_or_largest = history.argmax() if self.algo == "max" else -1
        self.state.scale = self._scale_for(history.item(newest_or_largest))

    def _scale_for(self, chosen: float) -> float:
        return scale_for(chosen * 2**self.margin, self.format.max, self.state.scale)

    def _summary(self) -> list[float]:
        """What `fp8.sync` sends. It takes the maximum of each number over the ranks."""
        state = self.state
        return [state.unsynced_count, state.unsynced_amax, state.scale, state.calls]

    def _agree(self, count: float, largest: float, scale: float, calls: float) -> None:
        """Replace what this rank recorded since the last sync with what all did."""
        state, entries = self.state, int(count)
        state.scale, state.calls = scale, int(calls)
        if entries:
            state.push(largest, entries - state.unsynced_count)
            state.history[-entries:] = largest
            state.unsynced_count, state.unsynced_amax = 0, 0.0
            self._update()

    def extra_repr(self) -> str:
        return (
            f"{self.format.name}, history_len={self.history_len}, algo={self.algo!r}, "
            f"margin={self.margin}, interval={self.interval}"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.group)] = self.group  # A connection can be shared, but not copied.
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, value in self.state.saved(self.format).items():
            destination[prefix + name] = value

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        """PyTorch's route for `load_state_dict`. Takes all of the state or none."""
        names = {prefix + name: name for name in self.state.saved(self.format)}
        others = {key: v for key, v in state_dict.items() if key not in names}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, *rest
        )
        saved = {n: state_dict[key] for key, n in names.items() if key in state_dict}
        if not saved:  # `strict` decides, as for any module added to a model.
            missing_keys.extend(names)
        elif problem := misfit(saved, self.format, self.history_len):
            where = f" {prefix.removesuffix('.')!r}" if prefix else ""
            raise RuntimeError(f"Cannot load DelayedScaling{where}: {problem}.")
        else:
            self.state = State.loaded(saved)
