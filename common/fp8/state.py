"""What `DelayedScaling` remembers, how that is saved, and the checks before it loads.

Checkpoints outlive code, so the saved names, dtypes and meanings never change. A name
that is added later must be optional on loading.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from common.fp8.formats import Format

_OPTIONAL = ("unsynced_count", "unsynced_amax")


@dataclass
class State:
    """Plain numbers on the host, where neither `.half()` nor DDP can change them."""

    history: np.ndarray  # f32, newest last, 0 where unused
    scale: float = 1.0
    calls: int = 0
    unsynced_count: int = 0  # How many amaxes were recorded since the last `fp8.sync`,
    unsynced_amax: float = 0.0  # and the largest of them.

    @classmethod
    def initial(cls, history_len: int) -> "State":
        return cls(np.zeros(history_len, np.float32))

    def push(self, amax: float, count: int = 1) -> None:
        """Add `amax` to the history `count` times, and drop as many of the oldest."""
        if count:
            self.history[:-count] = self.history[count:]
            self.history[-count:] = amax

    def saved(self, format: Format) -> dict[str, torch.Tensor]:
        """A copy, as tensors on the CPU."""
        arrays = {
            "history": self.history,
            "scale": np.float32(self.scale),
            "calls": np.int64(self.calls),
            "format_max": np.float32(format.max),
            "unsynced_count": np.int64(self.unsynced_count),
            "unsynced_amax": np.float32(self.unsynced_amax),
        }
        return {name: torch.from_numpy(np.array(a)) for name, a in arrays.items()}

    @classmethod
    def loaded(cls, saved: Mapping[str, torch.Tensor]) -> "State":
        """The state that was saved, in which `misfit` must have found no fault."""
        history, calls = saved["history"].numpy(force=True).copy(), int(saved["calls"])
        return cls(
            history,
            float(saved["scale"]),
            calls,
            # With no word of a sync, none of the history is known to be shared.
            int(saved.get("unsynced_count", calls)),
            float(saved.get("unsynced_amax", history.max())),
        )


def misfit(saved: Mapping[str, Any], format: Format, history_len: int) -> str | None:
    """Why `saved` cannot be the state of such a recipe, or None if it can."""
    for name, initial in State.initial(history_len).saved(format).items():
        if name not in saved:
            if name in _OPTIONAL:
                continue
            return f"the saved state has no {name!r}"
        value = saved[name]
        kind = value.dtype if torch.is_tensor(value) else type(value).__name__
        if kind != initial.dtype:
            return f"{name!r} was saved as {kind}, but must be {initial.dtype}"
        if value.ndim != initial.ndim:
            return f"{name!r} has {value.ndim} dimensions, but must have {initial.ndim}"
        if not (value.isfinite() & (value >= 0)).all():
            return f"{name!r} holds a negative number, an inf or a NaN"
    if saved["scale"] == 0:
        return "'scale' is 0, but must be above 0"
    if len(saved["history"]) != history_len:
        return (
            f"it was saved with history_len={len(saved['history'])}, "
            f"but this module has history_len={history_len}"
        )
    if saved["format_max"] != format.max:
        return (
            f"it was saved for a format with max {saved['format_max']:g}, "
            f"but this module has format {format.name}, with {format.max:g}"
        )
    return None
