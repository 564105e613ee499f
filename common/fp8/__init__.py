"""Eight-bit floats: the formats, the cast, recipes for its scale, and a layer."""

from common.fp8.casts import ScaledTensor, amax, cast
from common.fp8.delayed import DelayedScaling
from common.fp8.formats import E4M3, E5M2, Format
from common.fp8.linear import Linear, convert
from common.fp8.ranks import RankError, run_ranks
from common.fp8.recipes import BlockScaling, CurrentScaling, MXScaling, Recipe
from common.fp8.syncing import sync

__all__ = [
    "E4M3",
    "E5M2",
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "Format",
    "Linear",
    "MXScaling",
    "RankError",
    "Recipe",
    "ScaledTensor",
    "amax",
    "cast",
    "convert",
    "run_ranks",
    "sync",
]
