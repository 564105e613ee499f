"""The layers of GPTQ, AWQ and compressed-tensors checkpoints, in the wi4a16 layout.

All three hold eight unsigned codes in an int32 word, lowest nibble first. Nothing is
rounded again: a layer stands for exactly the weight that was in the file.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.int4 import layout
from common.int4.linear import Linear
from common.int4.permuted import Permuted

# Output i of an AWQ word is in this nibble. It undoes the order 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_NIBBLE = [0, 4, 1, 5, 2, 6, 3, 7]

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Format:
    """How to find and read the 4-bit layers of one kind of checkpoint."""

    markers: set[str]
    """A layer is in four bits if it has a tensor with one of these names."""
    read: Callable[[Tensors, int, int], Linear | Permuted]
    """From a layer's tensors, ``out`` and ``in``. It removes the tensors it uses."""


def format_of(settings: dict[str, Any]) -> Format:
    """The format that a ``quantization_config`` describes, if we can run it."""
    method = settings.get("quant_method", "gptq")  # The oldest files do not say.
    _require("quant_method", method, "gptq", "awq", "compressed-tensors")
    if method == "compressed-tensors":
        _check_compressed(settings)
        schemes = settings["config_groups"].values()
        symmetric = any(scheme["weights"].get("symmetric", True) for scheme in schemes)
        return Format({"weight_packed"}, partial(_read_compressed, symmetric=symmetric))

    _require("bits", settings.get("bits", settings.get("w_bit")), 4)
    _check_group_size(settings.get("group_size", settings.get("q_group_size")))
    for key in "is_marlin_format", "rotation", "adapter":
        _require(key, settings.get(key) or None, None)
    variant = settings.get("checkpoint_format") or settings.get("format")
    if method == "awq":
        version = settings.get("version") or variant or "gemm"
        _require("version", version.lower(), "gemm")
        return Format({"qweight"}, _read_awq)
    _require("checkpoint_format", variant or "gptq", "gptq", "gptq_v2")
    return Format({"qweight"}, partial(_read_gptq, settings=settings))


def _require(setting: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise ValueError(f"{setting} is {value!r}, but only {choices} can be read.")


def _check_group_size(size: object) -> None:
    # Among these, a layer's width and its number of groups leave only one choice.
    if size not in (None, -1, *(layout.MIN_GROUP_SIZE << n for n in range(16))):
        raise ValueError(
            f"group_size is {size!r}, but only -1 and powers of two from "
            f"{layout.MIN_GROUP_SIZE} up can be read."
        )


def _check_compressed(settings: dict[str, Any]) -> None:
    # Each of these would change what the model computes.
    for key in "kv_cache_scheme", "transform_config":
        _require(key, settings.get(key) or None, None)
    for scheme in settings["config_groups"].values():
        weights = scheme["weights"]
        _require("num_bits", weights["num_bits"], 4)
        _require("type", weights.get("type", "int"), "int")
        _check_group_size(weights.get("group_size"))
        _require("strategy", weights.get("strategy") or "group", "group", "channel")
        _require("format", scheme.get("format") or settings["format"], "pack-quantized")
        for key in "input_activations", "output_activations":
            _require(key, scheme.get(key), None)


def _read_gptq(
    tensors: Tensors, out: int, width: int, settings: dict[str, Any]
) -> Linear | Permuted:
    codes = _nibbles(_words(tensors, "qweight", _eighth(width), out).T)[:, :width]
    scales = tensors.pop("scales")
    words = _words(tensors, "qzeros", len(scales), _eighth(out))
    if "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format")):
        if "meta" not in settings and (_nibbles(words) == 15).any():
            warnings.warn(
                "This GPTQ v1 checkpoint has zero points of 0. GPTQModel stores those "
                "safely, but AutoGPTQ overwrites their neighbours, so a few groups may "
                "be wrong. Check the model's perplexity.",
                stacklevel=1,
            )
        # Version 1 stores each zero point less one. GPTQModel subtracts from the whole
        # word, so a 0 borrows from its neighbour, and this addition carries it back.
        words = words + 0x11111111
    if settings.get("desc_act") and "g_idx" not in tensors:
        raise ValueError("desc_act is set, but g_idx is missing.")
    zeros = _nibbles(words)[:, :out]
    return _layer(codes, scales, zeros, tensors, tensors.pop("g_idx", None))


def _read_awq(tensors: Tensors, out: int, width: int) -> Linear | Permuted:
    def outputs(name: str, rows: int) -> Tensor:
        nibbles = _nibbles(_words(tensors, name, rows, _eighth(out)))
        return nibbles.view(rows, -1, 8)[:, :, _AWQ_NIBBLE].flatten(1)[:, :out]

    codes, scales = outputs("qweight", width).T, tensors.pop("scales")
    return _layer(codes, scales, outputs("qzeros", len(scales)), tensors, None)


def _read_compressed(
    tensors: Tensors, out: int, width: int, symmetric: bool
) -> Linear | Permuted:
    _require("weight_shape", tensors.pop("weight_shape").tolist(), [out, width])
    codes = _nibbles(_words(tensors, "weight_packed", out, _eighth(width)))[:, :width]
    scales = tensors.pop("weight_scale").T
    if symmetric and "weight_zero_point" not in tensors:
        zeros = torch.full(scales.shape, 8)
    else:
        words = _words(tensors, "weight_zero_point", _eighth(out), len(scales))
        zeros = _nibbles(words.T)[:, :out]
    return _layer(codes, scales, zeros, tensors, tensors.pop("weight_g_idx", None))


def _eighth(count: int) -> int:
    return (count + 7) // 8


def _words(tensors: Tensors, name: str, *shape: int) -> Tensor:
    words = tensors.pop(name)
    if words.dtype != torch.int32 or words.shape != shape:
        raise ValueError(
            f"{name} is {words.dtype} {tuple(words.shape)}, but 4-bit codes for this "
            f"layer are torch.int32 {shape}. It has another bit width or layout."
        )
    return words


def _nibbles(words: Tensor) -> Tensor:
    """From int32 ``(rows, n)`` to int8 ``(rows, 8 * n)``, from 0 to 15."""
    nibbles = [((words >> shift) & 15).to(torch.int8) for shift in range(0, 32, 4)]
    return torch.stack(nibbles, dim=-1).flatten(1)


def _layer(
    codes: Tensor, scales: Tensor, zeros: Tensor, rest: Tensors, g_idx: Tensor | None
) -> Linear | Permuted:
    """From unsigned codes ``(out, in)`` and zero points ``(groups, out)``."""
    width = codes.shape[1]
    if g_idx is not None and g_idx.shape != (width,):
        raise ValueError(f"g_idx has shape {tuple(g_idx.shape)}, not ({width},).")
    in_place = torch.arange(width)
    order = in_place if g_idx is None else g_idx.argsort(stable=True)
    qweights = layout.pack(codes[:, order] - 8)
    zeros = (zeros - 8).to(scales.dtype)
    linear = Linear.from_packed(qweights, scales, zeros, rest.pop("bias", None))
    if g_idx is not None and (g_idx[order] != in_place // linear.group_size).any():
        raise ValueError(f"g_idx does not make groups of {linear.group_size} columns.")
    return linear if torch.equal(order, in_place) else Permuted(linear, order)
