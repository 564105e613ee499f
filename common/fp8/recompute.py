"""Giving a recomputed cast the scale that it had in the forward pass.

`torch.utils.checkpoint` runs a region of a model twice: in the forward pass, and again
in the backward pass. By then the scales have moved on. So the first run leaves its
scales on a tape, and the second plays that tape back.

PyTorch has no public way to ask which region is running. This file alone knows how to
read that from the call stack, which is one reason why the course pins PyTorch exactly.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import checkpoint

# For each function that runs a region: whether it is the second run, and how its local
# variables lead to the object that both runs share.
_RUNNERS: dict[str, tuple[bool, Callable[[dict[str, Any]], Any]]] = {
    "CheckpointFunction.forward": (False, lambda local: local["ctx"]),
    "CheckpointFunction.backward": (True, lambda local: local["ctx"]),
    "checkpoint": (
        False,
        lambda local: "gen" in local and local["gen"].gi_frame.f_locals["new_frame"],
    ),
    "_checkpoint_hook.__init__.<locals>.unpack_hook": (
        True,
        lambda local: local["frame"],
    ),
}
_CHECKPOINT = vars(checkpoint)
_START_OF_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


@dataclass
class Tape:
    """The scales of one region's casts, in order. It lives as long as the region."""

    casts: list[tuple[object, float]] = field(default_factory=list)
    position: int = 0
    backward_pass: int | None = None

    def play(self, recipe: object) -> float:
        # With `retain_graph`, each backward pass recomputes the region from its start.
        if self.backward_pass != (now := torch._C._current_graph_task_id()):
            self.backward_pass, self.position = now, 0
        position = self.position
        if position >= len(self.casts) or self.casts[position][0] is not recipe:
            raise RuntimeError(
                "A checkpointed function made other FP8 casts when it was recomputed "
                "than in the forward pass. It must do the same work both times."
            )
        self.position += 1
        return self.casts[position][1]


def tapes() -> tuple[list[Tape], Tape | None]:
    """The tapes that a cast must go on, and the one that it must come from, if any.

    Regions can nest, so a first run may lie within other first runs or a second one.
    """
    recording: list[Tape] = []
    for is_second_run, region in _running_regions():
        tape = vars(region).setdefault("fp8_tape", Tape())
        if is_second_run:
            return recording, tape
        recording.append(tape)
    return recording, None


def is_untaped() -> bool:
    """Whether a forward pass is being run again by some other kind of checkpoint."""
    return torch._C._current_graph_task_id() != -1 and tapes()[1] is None


def _running_regions() -> Iterator[tuple[bool, Any]]:
    """From the inside out. A backward pass is no part of the region that starts it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _START_OF_BACKWARD:
        if frame.f_globals is _CHECKPOINT and frame.f_code.co_qualname in _RUNNERS:
            is_second_run, find = _RUNNERS[frame.f_code.co_qualname]
            if region := find(frame.f_locals):
                yield is_second_run, region
        frame = frame.f_back
