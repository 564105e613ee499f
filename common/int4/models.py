"""Turning every linear layer of a language model into a 4-bit one."""

import copy
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from common.int4.arguments import check_tensor
from common.int4.gptq import quantize_gptq
from common.int4.linear import Linear
from common.int4.rounding import quantize

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    calibration: Tensor | None = None,
    *,
    group_size: int = 128,
    skip: Collection[str] = (),
    progress: bool = True,
) -> Model:
    """A copy of a Hugging Face language model, with its linear layers in four bits.

    `model` is left as it is, and its float weights are not copied on the way. Layers
    of type ``nn.Linear`` and GPT-2's ``Conv1D`` become :class:`Linear`, unless they
    have an odd number of outputs. An output head that is tied to the embedding gets
    a 4-bit weight of its own, and the embedding stays in floats. The result is frozen
    and in eval mode. Store it with :func:`save`, since ``from_pretrained`` cannot read
    it.

    Args:
        model: A model on the CPU. A layer whose ``weight`` is read by its parent, and
            not by calling it, must be named in `skip`.
        calibration: Token ids ``(sequences, length)`` without padding: some thousands,
            of text like that which the model will meet. With them each layer is rounded
            by :func:`quantize_gptq`, on the outputs of the 4-bit layers before it. They
            run as one batch. Without them, and in a layer that they never reach, each
            weight goes to the nearest level.
        group_size: A power of two from 32 up, or -1 for the whole row.
        skip: Names of layers to keep in floats, such as ``"lm_head"``, or patterns,
            such as ``"*.down_proj"``.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: If a name in `skip` matches no layer, if no layer is left, or if
            a weight or the calibration cannot be used.
    """
    layers = _choose(model, [skip] if isinstance(skip, str) else skip)
    if calibration is not None:
        _check_tokens(calibration, model)
    done: dict[str, Linear] = {}

    def convert(name: str, inputs: Tensor | None = None) -> Linear:
        if name not in done:
            done[name] = _quantize_layer(name, layers[name], inputs, group_size)
            bar.update()
        if len(done) == len(layers) and inputs is not None:
            raise _Finished  # The logits would be the largest tensor of all.
        return done[name]

    bar = tqdm(desc="Quantising", total=len(layers), unit="layer", disable=not progress)
    with bar, torch.no_grad():
        if calibration is not None:
            stand_ins = {name: _StandIn(partial(convert, name)) for name in layers}
            with suppress(_Finished):
                _copy_with(model, stand_ins).eval()(calibration)
        result = _copy_with(model, {name: convert(name) for name in layers})
    forget_broken_ties(result)
    return result.eval().requires_grad_(False)


def float_weight(module: nn.Module) -> Tensor | None:
    """The weight ``(out, in)`` of a plain linear layer, and None for anything else."""
    if type(module) is nn.Linear:  # A subclass may do more than multiply.
        return module.weight
    if type(module).__name__ == "Conv1D":
        return module.get_parameter("weight").T
    return None


def forget_broken_ties(model: nn.Module) -> None:
    """Stop transformers from tying a weight that is no longer the embedding's."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {})
    for target, source in list(ties.items()):
        if parameters.get(target) is not parameters.get(source):
            del ties[target]
            model.config.tie_word_embeddings = False  # type: ignore[union-attr]


class _Finished(Exception):
    """Ends the calibration run once every layer has seen its inputs."""


class _StandIn(nn.Module):
    """Makes its layer from the inputs that it is given, and then applies it."""

    def __init__(self, make: Callable[[Tensor], Linear]) -> None:
        super().__init__()
        self.make = make

    def forward(self, inputs: Tensor) -> Tensor:
        return self.make(inputs)(inputs)


def _copy_with(model: Model, replacements: Mapping[str, nn.Module]) -> Model:
    # deepcopy takes whatever is in its memo as copied already.
    memo = {id(model.get_submodule(name)): new for name, new in replacements.items()}
    return copy.deepcopy(model, memo)


def _choose(model: nn.Module, skip: Collection[str]) -> dict[str, nn.Module]:
    weights = {
        name: weight
        for name, module in model.named_modules()
        if (weight := float_weight(module)) is not None
    }
    chosen = [name for name, weight in weights.items() if len(weight) % 2 == 0]
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in weights):
            raise ValueError(
                f"skip has {pattern!r}, which matches no linear layer. Give a whole "
                f"name, such as those in {list(weights)[-2:]}, or use * for a part."
            )
        chosen = [name for name in chosen if not fnmatchcase(name, pattern)]
    if not chosen:
        raise ValueError(
            "The model has no float linear layer left with an even number of outputs. "
            "Is it quantised already?"
        )
    return {name: model.get_submodule(name) for name in chosen}


def _check_tokens(calibration: Tensor, model: nn.Module) -> None:
    integers = torch.int64, torch.int32
    check_tensor("calibration", calibration, integers, "(sequences, length)")
    size = model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    lowest, highest = int(calibration.min()), int(calibration.max())
    if lowest < 0 or highest >= size:
        raise ValueError(
            f"calibration has ids from {lowest} to {highest}, but this model's run "
            f"from 0 to {size - 1}. Use the model's own tokenizer."
        )


def _quantize_layer(
    name: str, layer: nn.Module, inputs: Tensor | None, group_size: int
) -> Linear:
    weight = float_weight(layer)
    assert weight is not None
    try:
        if inputs is None or inputs.numel() == 0:
            packed = quantize(weight, group_size)
        else:
            packed = quantize_gptq(weight, inputs, group_size)
    except ValueError as error:
        raise ValueError(f"Cannot quantise {name}: {error}") from None
    return Linear.from_packed(*packed, layer.bias, group_size)  # type: ignore[arg-type]
