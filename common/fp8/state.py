"""The saved state of `DelayedScaling`, and the checks that it passes before it loads.

Checkpoints outlive code, so these names, dtypes and meanings never change. A name that
is added later must be optional on loading.
"""

from collections.abc import Mapping
from typing import Any

import torch

from common.fp8.formats import Format


def initial_state(format: Format, history_len: int) -> dict[str, torch.Tensor]:
    """The state before the first call."""
    return {
        "history": torch.zeros(history_len, dtype=torch.float32),
        "scale": torch.ones((), dtype=torch.float32),
        "calls": torch.zeros((), dtype=torch.int64),
        "format_max": torch.tensor(format.max, dtype=torch.float32),
    }


def misfit(saved: Mapping[str, Any], format: Format, history_len: int) -> str | None:
    """Why `saved` cannot be the state of such a recipe, or None if it can."""
    for name, initial in initial_state(format, history_len).items():
        if name not in saved:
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
