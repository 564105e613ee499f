"""Saving a 4-bit language model, and loading ours or another library's."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from common.int4 import files, foreign
from common.int4.arguments import ACTIVATIONS
from common.int4.assembly import assemble
from common.int4.linear import Linear
from common.int4.permuted import Permuted

# Raise this when the meaning of a file changes, and keep a reader for every old one.
FORMAT_VERSION = 1
_VERSION_KEY = "wi4a16_version"


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model from :func:`quantize_model` or :func:`load` to one file.

    The file appears whole or not at all: after a failure, what was at `path` is still
    there. It is in the safetensors format, and holds the model's ``state_dict``, with
    tied weights once. Its metadata holds our format's version, as ``wi4a16_version``,
    and the model's ``config`` and ``generation_config`` as JSON. The tokenizer is not
    included, and nor is ``int8_activations``, which is a way to run a layer.

    Raises:
        ValueError: If `model` is not one that :func:`load` could build again.
        OSError: If the file cannot be written.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config_class: Any = type(getattr(model, "config", None))
    if type(model) is not MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None):
        raise ValueError(
            f"model is a {type(model).__name__}, which AutoModelForCausalLM does not "
            "build. Save its state_dict() with safetensors instead."
        )
    tensors, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[name] = tensor.detach().contiguous()
    # Every setting is written out, since the defaults of transformers may change.
    config = model.config.to_dict() | {"_name_or_path": ""}
    metadata = {
        _VERSION_KEY: str(FORMAT_VERSION),
        "config": json.dumps(config),
        "generation_config": model.generation_config.to_json_string(),
    }
    files.write_tensors(Path(path).expanduser(), tensors, metadata)


def load(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> Any:
    """A Hugging Face causal language model whose 4-bit layers are :class:`Linear`.

    No float copy of a 4-bit weight is made, nothing is unpickled, and no code from the
    checkpoint runs.

    Args:
        path: A file from :func:`save`, of this or any earlier version. Or a folder
            with ``config.json`` and safetensors weights, sharded or not, in 4-bit GPTQ
            (v1 or v2, with or without act-order), AWQ (GEMM) or compressed-tensors
            (pack-quantized, weights only). To fetch one from the Hub, use
            ``huggingface_hub.snapshot_download``.
        dtype: The type of the activations and of the weights that are not quantised.

    Raises:
        FileNotFoundError: If there is nothing at `path`.
        ValueError: If the checkpoint is truncated, incomplete or of another kind.
    """
    if dtype not in ACTIVATIONS:
        allowed = " or ".join(map(str, ACTIVATIONS))
        raise ValueError(f"dtype is {dtype!r}, but must be {allowed}.")
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder at {path}.")
    try:
        return _load_foreign(path, dtype) if path.is_dir() else _load_own(path, dtype)
    except KeyError as error:
        raise ValueError(f"Cannot load {path}. It lacks {error}.") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from error


def _load_own(path: Path, dtype: torch.dtype) -> Any:
    tensors, metadata = files.read_tensors(path)
    if _VERSION_KEY not in metadata:
        raise ValueError(
            "It was not written by int4.save. For a GPTQ, AWQ or compressed-tensors "
            "checkpoint, give the folder that holds it."
        )
    if metadata[_VERSION_KEY] != str(FORMAT_VERSION):
        raise ValueError(
            f"It has format version {metadata[_VERSION_KEY]}, and this library reads "
            f"up to {FORMAT_VERSION}. Upgrade bytes-in-flight."
        )
    config, generation = (
        json.loads(metadata[key]) for key in ("config", "generation_config")
    )
    own = foreign.Format({"qweights", "order"}, _read_own)
    return assemble(config, generation, tensors, own, dtype)


def _read_own(tensors: foreign.Tensors, out: int, width: int) -> Linear | Permuted:
    inner = "linear." if "order" in tensors else ""
    qweights, scales, zeros = (
        tensors.pop(inner + name) for name in ("qweights", "scales", "zeros")
    )
    bias = tensors.pop(inner + "bias", None)
    linear = Linear.from_packed(qweights, scales, zeros, bias)
    shape = linear.out_features, linear.in_features
    if shape != (out, width):
        raise ValueError(f"its shape is {shape}, but the config needs {out, width}.")
    return Permuted(linear, tensors.pop("order")) if inner else linear


def _load_foreign(folder: Path, dtype: torch.dtype) -> Any:
    def optional(name: str) -> dict[str, Any]:
        return files.read_json(folder / name) if (folder / name).exists() else {}

    config = optional("config.json")
    if not config:
        raise ValueError(
            "It has no config.json. For a model from int4.save, give the file itself."
        )
    # AutoGPTQ and early AutoAWQ keep their settings in a file of their own.
    awq = optional("quant_config.json")
    settings = (
        ({"quant_method": "awq"} | awq if awq else {})
        | optional("quantize_config.json")
        | (config.pop("quantization_config", None) or {})
    )
    if not settings:
        raise ValueError(
            "Its config.json has no quantization_config. Load a float model with "
            "transformers, and give it to int4.quantize_model."
        )
    layers = foreign.format_of(settings)
    generation = optional("generation_config.json")
    return assemble(config, generation, files.read_shards(folder), layers, dtype)
