"""A one-block Llama whose weights lie exactly on 4-bit levels that we know."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

CHECKPOINTS = Path(__file__).parent / "checkpoints"
TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 26, 5, 35, 8]])


def llama(seed=0, **changes):
    settings = {
        "vocab_size": 40,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "attention_bias": True,
        "tie_word_embeddings": True,
    }
    model = LlamaForCausalLM(LlamaConfig(**settings | changes))
    rng = np.random.RandomState(seed)  # NumPy promises never to change this stream.
    for name, parameter in sorted(model.named_parameters()):
        values = rng.randint(-32, 33, parameter.shape) / 128 + ("norm" in name)
        parameter.data = torch.tensor(values, dtype=torch.float32)
    return model.eval().requires_grad_(False)


@dataclass
class Levels:
    scales: torch.Tensor  # (out, groups), exact in fp16
    zeros: torch.Tensor  # (out, groups), from 0 to 15
    g_idx: torch.Tensor  # (in,)


def on_levels(group=32, act_order=False, zeros=(0, 15)):
    """The float model, and the `Levels` of each linear layer in its block."""
    model, rng, levels = llama(), np.random.RandomState(1), {}
    for name, layer in sorted(model.named_modules()):
        if name.endswith("_proj"):
            out, width = layer.weight.shape
            columns = rng.permutation(width) if act_order else np.arange(width)
            g_idx = torch.tensor(columns // (width if group == -1 else group))
            shape = out, int(g_idx.max()) + 1
            scale = torch.tensor(rng.randint(8, 32, shape) / 1024).float()
            zero = torch.tensor(rng.randint(zeros[0], zeros[1] + 1, shape)).float()
            codes = torch.tensor(rng.randint(0, 16, (out, width)))
            layer.weight.data = scale[:, g_idx] * (codes - zero[:, g_idx])
            levels[name] = Levels(scale, zero, g_idx.int())
    return model, levels


# The arguments of `on_levels` behind each folder in checkpoints/.
FOLDERS = {
    "autogptq": {"zeros": (1, 15)},  # AutoGPTQ cannot store a zero point of 0.
    "gptqmodel_v1_act_order": {"group": 64, "act_order": True},
    "gptqmodel_v2": {"group": -1},
    "autoawq": {},
}


def assert_same_logits(got, want):
    """The kernel errs by at most 2e-4 a layer. One wrong code costs far more."""
    with torch.no_grad():
        got, want = got(TOKENS).logits, want(TOKENS).logits
    assert (got - want).norm() < 1e-3 * want.norm()
