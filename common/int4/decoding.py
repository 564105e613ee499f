"""A lean loop for writing text with a Llama model, in floats or in four bits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.int4 import decoding_kernels as kernels

_Product = Callable[[np.ndarray], np.ndarray]


class Decoder:
    """Runs one sequence through a ``LlamaForCausalLM``, with little overhead.

    transformers makes dozens of small PyTorch calls around each layer's products. This
    makes four calls of compiled code, in f32, and leaves the products to the model's
    own layers, whether they are float or 4-bit. Hooks on the model do not run. A
    decoder remembers one sequence, so give each thread its own.

    Args:
        model: A ``LlamaForCausalLM`` on the CPU, such as SmolLM2.

    Raises:
        ValueError: For another kind of model. Use its ``generate`` method instead.
    """

    def __init__(self, model: Any) -> None:
        kind = type(model).__name__
        if kind != "LlamaForCausalLM" or model.config.hidden_act != "silu":
            raise ValueError(
                f"model is a {kind}, but a Decoder runs only a LlamaForCausalLM with "
                "SiLU. Use model.generate."
            )
        self._model, config = model, model.config
        self._blocks = [_Block(layer) for layer in model.model.layers]
        self._gain = _array(model.model.norm.weight)
        self._head = _product(model.lm_head)
        # Axes: block, keys or values, head, position, feature.
        shape = len(self._blocks), 2, config.num_key_value_heads, 0, config.head_dim
        self._cache = np.empty(shape, np.float32)
        self._length = 0

    def reset(self) -> None:
        """Forget the sequence so far."""
        self._length = 0

    @torch.inference_mode()
    def feed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """Add token ids to the sequence, and return the next one's f32 logits."""
        ids = self._checked(tokens)
        start, end = self._length, self._length + len(ids)
        if end > self._cache.shape[3]:
            self._cache = np.pad(self._cache, [(0, 0)] * 3 + [(0, end), (0, 0)])

        body, eps = self._model.model, self._model.config.rms_norm_eps
        embedded = body.embed_tokens(ids).float()
        tables = body.rotary_emb(embedded, torch.arange(start, end)[None])
        cos, sin = (_array(table[0]) for table in tables)
        x = embedded.numpy()
        update = np.zeros_like(x)
        for block, cache in zip(self._blocks, self._cache, strict=True):
            h = kernels.add_and_norm(x, update, block.attention_gain, eps)
            q, k, v = block.q(h), block.k(h), block.v(h)
            update = block.o(kernels.attend(q, k, v, cos, sin, cache, start))
            h = kernels.add_and_norm(x, update, block.mlp_gain, eps)
            update = block.down(kernels.gated(block.gate(h), block.up(h)))
        h = kernels.add_and_norm(x[-1:], update[-1:], self._gain, eps)
        logits = torch.from_numpy(self._head(h)[0])
        self._length = end
        return logits

    def generate(
        self, prompt: Sequence[int] | Tensor, max_new_tokens: int = 64
    ) -> Iterator[int]:
        """Start a new sequence from `prompt`, and yield the likeliest token each time.

        It ends before an end-of-sequence token, or after `max_new_tokens`.
        """
        stops = np.ravel(self._model.generation_config.eos_token_id).tolist()
        self.reset()
        for _ in range(max_new_tokens):
            token = int(self.feed(prompt).numpy().argmax())
            if token in stops:
                return
            yield token
            prompt = [token]

    def _checked(self, tokens: Sequence[int] | Tensor) -> Tensor:
        ids, config = np.asarray(tokens), self._model.config
        if ids.ndim != 1 or ids.size == 0 or ids.dtype.kind not in "iu":
            raise ValueError(
                "tokens must be a flat list of one or more token ids, such as "
                f"tokenizer(text).input_ids, not {ids.dtype} of shape {ids.shape}."
            )
        if ids.min() < 0 or ids.max() >= config.vocab_size:
            raise ValueError(f"Token ids must be from 0 to {config.vocab_size - 1}.")
        if self._length + len(ids) > config.max_position_embeddings:
            raise ValueError(
                f"The sequence would have {self._length + len(ids)} tokens, but this "
                f"model takes at most {config.max_position_embeddings}."
            )
        return torch.from_numpy(ids.astype(np.int64))


class _Block:
    """One transformer block's parts, where Python can reach them quickly."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_gain = _array(layer.input_layernorm.weight)
        self.mlp_gain = _array(layer.post_attention_layernorm.weight)
        self.q, self.k = _product(attention.q_proj), _product(attention.k_proj)
        self.v, self.o = _product(attention.v_proj), _product(attention.o_proj)
        self.gate, self.up = _product(mlp.gate_proj), _product(mlp.up_proj)
        self.down = _product(mlp.down_proj)


def _product(layer: nn.Module) -> _Product:
    """A linear layer as a function of f32 arrays."""
    forward = layer.forward
    if isinstance(layer, nn.Linear) and layer.weight.dtype != torch.float32:
        dtype = layer.weight.dtype
        return lambda x: forward(torch.from_numpy(x).to(dtype)).float().numpy()
    return lambda x: forward(torch.from_numpy(x)).numpy()


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
