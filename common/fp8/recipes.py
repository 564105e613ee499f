"""What all recipes share, and the ones that take a scale from the tensor itself."""

import copy
from typing import Self

import torch
from torch import Tensor

from common.fp8.arguments import check_format, whole_number
from common.fp8.casts import ScaledTensor, amax, cast, cast_blocks
from common.fp8.formats import Format
from common.fp8.kernels import scale_for


class Recipe(torch.nn.Module):
    """A way to choose scales, and the base of the four below.

    Call a recipe on an f16, bf16, f32 or f64 tensor of any shape to get a
    `ScaledTensor`. Every scale is a normal f32 number, whatever the tensor holds.
    """

    def __init__(self, format: Format) -> None:
        super().__init__()
        check_format(format)
        self.format = format

    # `torch.compile` cannot trace a Numba kernel, or state that lives in Python.
    @torch.compiler.disable
    def forward(self, x: Tensor) -> ScaledTensor:
        """Cast `x` to FP8."""
        return self._cast(x)

    def _cast(self, x: Tensor) -> ScaledTensor:
        raise NotImplementedError("Use one of the recipes, such as fp8.DelayedScaling.")

    def reset_parameters(self) -> None:
        """Forget all earlier calls."""

    def fresh(self, format: Format | None = None) -> Self:
        """A new recipe with these settings and no past, for `format` if it is given."""
        twin = copy.deepcopy(self)
        if format is not None:
            check_format(format)
            twin.format = format
        twin.reset_parameters()
        return twin

    def extra_repr(self) -> str:
        return self.format.name


class CurrentScaling(Recipe):
    """Measures each tensor and then casts it: two passes, and no state.

    The scale is `amax / format.max`, for the amax of the finite values. It is 1 if
    they are all 0.

    Args:
        format: `fp8.E4M3` or `fp8.E5M2`.
    """

    def _cast(self, x: Tensor) -> ScaledTensor:
        scale = scale_for(amax(x, finite_only=True), self.format.max, 1.0)
        return cast(x, scale, self.format)


class BlockScaling(Recipe):
    """Current scaling for each block of a tensor, so an outlier harms only its block.

    The last axis is the columns, and all other axes together are the rows. Blocks at
    the bottom and right edges may be short. The result's `scale` has the shape
    `[ceil(rows / block[0]), ceil(columns / block[1])]`.

    Args:
        format: `fp8.E4M3` or `fp8.E5M2`.
        block: The rows and columns of a block. `(1, 128)` is usual for activations and
            gradients, and `(128, 128)` for weights.
        power_of_two: Whether to round each scale up to a power of two.

    Example:
        >>> recipe = fp8.BlockScaling(fp8.E4M3, block=(1, 2))
        >>> recipe(torch.tensor([[896.0, 1.0, 7.0, -112.0]])).scale
        tensor([[2.0000, 0.2500]])
    """

    def __init__(
        self,
        format: Format,
        block: tuple[int, int] = (1, 128),
        power_of_two: bool = False,
    ) -> None:
        super().__init__(format)
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise TypeError(f"block must be a pair such as (1, 128), not {block!r}.")
        rows, columns = (whole_number("block's side", n, 1, 2**31 - 1) for n in block)
        self.block = rows, columns
        self.power_of_two = bool(power_of_two)

    def _cast(self, x: Tensor) -> ScaledTensor:
        return cast_blocks(x, self.block, self.power_of_two, self.format)

    def extra_repr(self) -> str:
        return (
            f"{self.format.name}, block={self.block}, power_of_two={self.power_of_two}"
        )


class MXScaling(BlockScaling):
    """MXFP8: blocks of 1 x 32, each with a scale rounded up to a power of two.

    The scales are f32, like every recipe's. `scale.to(torch.float8_e8m0fnu)` gives the
    one byte that MXFP8 stores, exactly.

    Args:
        format: `fp8.E4M3` or `fp8.E5M2`.
    """

    def __init__(self, format: Format) -> None:
        super().__init__(format, block=(1, 32), power_of_two=True)
