"""Eight-bit floats: the formats, the cast, and the recipe that chooses its scale."""

from common.fp8.casts import ScaledTensor, amax, cast, scale_for
from common.fp8.delayed import DelayedScaling
from common.fp8.formats import E4M3, E5M2, Format
from common.fp8.ranks import RankError, run_ranks

__all__ = [
    "E4M3",
    "E5M2",
    "DelayedScaling",
    "Format",
    "RankError",
    "ScaledTensor",
    "amax",
    "cast",
    "run_ranks",
    "scale_for",
]
