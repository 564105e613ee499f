"""A linear layer whose three matrix multiplications take FP8 operands."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common.fp8 import recompute
from common.fp8.casts import ScaledTensor, as_matrix
from common.fp8.delayed import DelayedScaling
from common.fp8.formats import E4M3, E5M2
from common.fp8.kernels import NAN_CODE
from common.fp8.matmul import matmul
from common.fp8.recipes import Recipe

Model = TypeVar("Model", bound=nn.Module)


class Linear(nn.Linear):
    """A `torch.nn.Linear` that multiplies in FP8, forwards and backwards.

    The input, the weight and the output's gradient are each cast by their own recipe.
    Sums are in f32, and the weight, the bias and all gradients keep their own dtypes.
    The output has the input's dtype, or autocast's. For the backward pass the layer
    saves FP8 codes only. An inf in any operand becomes NaN, where a cast would clip it,
    so that a loss scaler still sees an overflow. There is no second derivative, and
    the transforms of `torch.func` do not apply.

    With one scale a tensor, on an NVIDIA GPU that has FP8, it calls `torch._scaled_mm`.
    That path has been tested only on a CPU, and never run on a GPU. Everywhere else it
    multiplies the same codes in f32, which gives FP8's numbers but none of its speed.

    Args:
        in_features: As for `torch.nn.Linear`, and so are the next four.
        out_features: The width of the output.
        bias: Whether to add a bias.
        device: Where the parameters are made.
        dtype: The dtype of the parameters.
        recipe: How to cast the input. The default is `DelayedScaling(E4M3)`. The layer
            takes a fresh copy of each recipe, so one can serve many layers.
        weight_recipe: How to cast the weight. The default is `recipe`.
        grad_recipe: How to cast the gradient. The default is `recipe`, in E5M2.

    Attributes:
        input_recipe: The layer's own recipe for its input.
        weight_recipe: The same for its weight.
        grad_recipe: The same for the gradient of its output.

    Example:
        >>> layer = fp8.Linear(20, 3, recipe=fp8.CurrentScaling(fp8.E4M3))
        >>> layer(torch.randn(5, 7, 20)).shape
        torch.Size([5, 7, 3])
        >>> layer.grad_recipe
        CurrentScaling(E5M2)
    """

    input_recipe: Recipe
    weight_recipe: Recipe
    grad_recipe: Recipe

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
        weight_recipe: Recipe | None = None,
        grad_recipe: Recipe | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(_recipes(recipe, weight_recipe, grad_recipe))

    def _adopt(self, recipes: dict[str, Recipe]) -> None:
        for name, recipe in recipes.items():
            self.add_module(name, recipe.fresh().train(self.training))

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`, for an input of shape `[..., in_features]`."""
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but its last axis must be "
                f"in_features={self.in_features}."
            )
        recipes = self.input_recipe, self.weight_recipe, self.grad_recipe
        has_state = any(isinstance(recipe, DelayedScaling) for recipe in recipes[:2])
        if has_state and recompute.is_untaped():
            raise RuntimeError(
                "This layer is being recomputed, but not by torch.utils.checkpoint, so "
                "its original scales are unknown. Use that, or a recipe with no state."
            )
        dtype, device = input.dtype, input.device.type
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        has_backward = torch.is_grad_enabled()
        y = _Multiply.apply(as_matrix(input), self.weight, recipes, has_backward)
        if self.bias is not None:
            y = y + self.bias
        return y.to(dtype).reshape(*input.shape[:-1], self.out_features)


def convert(
    model: Model,
    recipe: Recipe | None = None,
    *,
    weight_recipe: Recipe | None = None,
    grad_recipe: Recipe | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Turn each `torch.nn.Linear` in `model` into an `fp8.Linear`, and return `model`.

    The layers change in place, so tied weights, hooks and optimisers still hold.
    Subclasses of `torch.nn.Linear` are left alone, and so are the projections in
    `torch.nn.MultiheadAttention` and a layer that is already converted. A checkpoint
    from before conversion loads with `strict=False`.

    Args:
        model: Any module, or one linear layer.
        recipe: As for `fp8.Linear`, and so are the next two.
        weight_recipe: How to cast each weight.
        grad_recipe: How to cast each gradient.
        skip: Names from `model.named_modules()`, such as `"lm_head"`. These modules and
            all inside them keep their precision.

    Raises:
        ValueError: If a name in `skip` is not in `model`, or if there is nothing to
            convert. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    recipes = _recipes(recipe, weight_recipe, grad_recipe)
    modules = dict(model.named_modules(remove_duplicate=False))
    kept: set[nn.Module] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if name not in modules:
            raise ValueError(f"skip holds {name!r}, but the model has no such module.")
        kept.update(modules[name].modules())
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and layer not in kept
    ]
    if not layers:
        raise ValueError("The model has no torch.nn.Linear left to convert.")
    for layer in layers:
        layer.__class__ = Linear
        layer._adopt(recipes)
    for module in model.modules():
        _leave_fast_path(module)
    return model


def _leave_fast_path(module: nn.Module) -> None:
    """In inference, PyTorch's encoder would use the weights and not call the layers."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0  # Only the choice of path reads this.
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _recipes(
    recipe: Recipe | None, weight_recipe: Recipe | None, grad_recipe: Recipe | None
) -> dict[str, Recipe]:
    for given in (recipe, weight_recipe, grad_recipe):
        if not isinstance(given, Recipe | None):
            raise TypeError(
                "A recipe must be an object such as fp8.DelayedScaling(fp8.E4M3), "
                f"not {given!r}."
            )
        if isinstance(given, DelayedScaling) and given.group is not None:
            raise ValueError(
                "A layer's recipe must have no group, or a rank that skips the layer "
                "would fall out of step. Call fp8.sync(model, group) once a step."
            )
    recipe = recipe or DelayedScaling(E4M3)
    return {
        "input_recipe": recipe,
        "weight_recipe": weight_recipe or recipe,
        "grad_recipe": grad_recipe or recipe.fresh(E5M2),
    }


class _Multiply(torch.autograd.Function):
    """`x @ w.T` in f32, whose gradients are `g @ w` and `g.T @ x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, recipes: tuple[Recipe, ...], has_backward: bool
    ) -> Tensor:
        x_recipe, w_recipe, ctx.grad_recipe = recipes
        x_needs, w_needs = (has_backward and n for n in ctx.needs_input_grad[:2])
        x8, x8_turned = _operands(x_recipe, x, turned=w_needs)
        w8, w8_turned = _operands(w_recipe, w, turned=x_needs)
        # Only what goes through `save_for_backward` can be dropped by a checkpoint.
        saved = [t for t in (x8_turned, w8_turned) if t is not None]
        ctx.save_for_backward(*(part for t in saved for part in (t.data, t.scale)))
        ctx.details = [(t.amax, t.block) for t in saved]
        return matmul(x8, w8)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        parts = iter(ctx.saved_tensors)
        saved = [ScaledTensor(next(parts), next(parts), *rest) for rest in ctx.details]
        x_needs, w_needs = ctx.needs_input_grad[:2]
        g8, g8_turned = _operands(ctx.grad_recipe, g, turned=w_needs)
        grad_x = matmul(g8, saved[-1]) if x_needs else None
        grad_w = matmul(g8_turned, saved[0]) if g8_turned is not None else None
        return grad_x, grad_w, None, None


def _operands(
    recipe: Recipe, x: Tensor, turned: bool
) -> tuple[ScaledTensor, ScaledTensor | None]:
    """`x` in FP8 and, if `turned`, `x.T` too."""
    x8 = _cast_keeping_overflow(recipe, x)
    if not turned:
        return x8, None
    if x8.block is None or x8.block[0] == x8.block[1]:
        return x8, ScaledTensor(x8.data.T, x8.scale.t(), x8.amax, x8.block)
    # A block must lie along the axis that is summed, so the transpose needs its own.
    return x8, _cast_keeping_overflow(recipe, x.T)


def _cast_keeping_overflow(recipe: Recipe, x: Tensor) -> ScaledTensor:
    x8 = recipe(x)
    if not x8.amax < math.inf:
        x8.data.view(torch.uint8).masked_fill_(~x.float().isfinite(), NAN_CODE)
    return x8
