"""The checks that arguments pass, each with an error that names the cause."""

import math
from numbers import Integral

import torch

from common.fp8.formats import E4M3, E5M2, Format

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_format(format: Format) -> None:
    if format not in (E4M3, E5M2):
        raise TypeError(f"format must be fp8.E4M3 or fp8.E5M2, not {format!r}.")


def check_castable(x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}.")
    if x.dtype not in _CASTABLE:
        raise TypeError(f"x is {x.dtype}, but must be f16, bf16, f32 or f64.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError("x is sparse or nested, but must be a dense tensor.")
    if x.is_meta:
        raise ValueError("x is on the meta device, so it has no values to cast.")


def check_group(group: object) -> None:
    if group is not None and not hasattr(group, "allreduce"):
        raise TypeError(
            f"group must be a process group that this rank is in, not {group!r}."
        )


def whole_number(name: str, value: int, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    if not least <= value <= most:
        allowed = f"at least {least}" if most == math.inf else f"{least} to {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
    return int(value)
