"""Building a Hugging Face model around the tensors of a 4-bit checkpoint."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from common.int4.foreign import Format, Tensors
from common.int4.models import float_weight, forget_broken_ties

# Old checkpoints store this table, which a model now computes.
_OBSOLETE = r"rotary_emb\.inv_freq$"


def assemble(
    config: dict[str, Any],
    generation: dict[str, Any],
    tensors: Tensors,
    layers: Format,
    dtype: torch.dtype,
) -> Any:
    """The model that `config` describes. Every one of `tensors` must find its place."""
    model = _empty_model(config, generation, dtype)
    packed = _take_layers(model, tensors, layers)
    _fill_floats(model, tensors, packed)
    for name, layer in packed.items():
        model.set_submodule(name, layer)
    forget_broken_ties(model)
    return model.eval().requires_grad_(False)


def _empty_model(
    config: dict[str, Any], generation: dict[str, Any], dtype: torch.dtype
) -> Any:
    """A model whose weights are never written, and so take up no real memory."""
    import transformers
    from huggingface_hub.errors import StrictDataclassError
    from transformers.initialization import no_init_weights

    kind = config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"model_type is {kind!r}, which transformers {transformers.__version__} "
            "does not have. Code that comes with a checkpoint is never run."
        )
    # This setting can name a kernel to download and run.
    config = {k: v for k, v in config.items() if "_implementation" not in k}
    try:
        settings = transformers.CONFIG_MAPPING[kind].from_dict(config)
        with no_init_weights():
            model = transformers.AutoModelForCausalLM.from_config(
                settings, dtype=dtype, trust_remote_code=False
            )
    except StrictDataclassError as error:
        raise ValueError(f"Its config is not valid: {error}") from error
    except KeyError as error:
        raise ValueError(f"Its config has {error}, unknown to transformers.") from error
    if generation:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model


def _take_layers(model: Any, tensors: Tensors, layers: Format) -> dict[str, nn.Module]:
    """Read each 4-bit layer, and remove its tensors from `tensors`."""
    packed: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        weight, prefix = float_weight(module), f"{name}."
        if weight is None or not any(prefix + m in tensors for m in layers.markers):
            continue
        keys = [key for key in tensors if key.startswith(prefix)]
        own = {key.removeprefix(prefix): tensors.pop(key) for key in keys}
        if module.bias is not None and not any(key.endswith("bias") for key in own):
            raise KeyError(prefix + "bias")
        try:
            packed[name] = layers.read(own, *weight.shape)
        except KeyError as error:
            raise KeyError(prefix + error.args[0]) from None
        except ValueError as error:
            raise ValueError(f"In {name}, {error}") from None
        tensors |= {prefix + key: unused for key, unused in own.items()}
    return packed


def _fill_floats(model: Any, tensors: Tensors, packed: Collection[str]) -> None:
    places = {
        name: place
        for name, place in model.state_dict(keep_vars=True).items()
        if name.rpartition(".")[0] not in packed
    }
    ignored = [_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    for name, tensor in tensors.items():
        if name in places:
            if tensor.shape != places[name].shape:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but the config needs "
                    f"{tuple(places[name].shape)}."
                )
            places[name].detach().copy_(tensor)
        elif not any(re.search(pattern, name) for pattern in ignored):
            raise ValueError(f"A {type(model).__name__} has no place for {name}.")

    missing = places.keys() - tensors.keys()
    for pair in model.all_tied_weights_keys.items():  # A file may hold either of them.
        for absent, present in pair, pair[::-1]:
            if absent in missing and present in tensors:
                owner, _, attribute = absent.rpartition(".")
                setattr(model.get_submodule(owner), attribute, places[present])
                missing.remove(absent)
    if missing:
        raise KeyError(min(missing))
