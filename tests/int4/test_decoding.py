"""The lean loop, against transformers' own forward pass."""

import pytest

from common import int4
from tests.int4 import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}

# Each with its tolerance: f32 sums, the kernel's 2e-4 a layer, or bf16's 8 bits.
MODELS = {
    "f32": (lambda: tiny.llama(num_hidden_layers=3), 1e-5),
    "unshared heads": (lambda: tiny.llama(num_key_value_heads=4, head_dim=10), 1e-5),
    "scaled positions": (lambda: tiny.llama(rope_parameters=dict(LLAMA3)), 1e-5),
    "int4": (lambda: int4.quantize_model(tiny.llama(), progress=False), 1e-3),
    "act-order": (lambda: int4.load(tiny.CHECKPOINTS / "version_1.safetensors"), 1e-3),
    "bf16": (lambda: tiny.llama().bfloat16(), 5e-2),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_however_the_tokens_are_fed(name):
    make, tolerance = MODELS[name]
    model = make()
    want = model(tiny.TOKENS).logits[0].float()
    decoder = int4.Decoder(model)
    for lengths in [1] * 10, [3, 1, 6], [10]:
        decoder.reset()
        position = -1
        for piece in tiny.TOKENS[0].split(lengths):
            position += len(piece)
            error = decoder.feed(piece) - want[position]
            assert error.norm() < tolerance * want[position].norm()


def test_generate_matches_and_stops():
    model = tiny.llama(tie_word_embeddings=False)
    model.generation_config.eos_token_id = None
    want = model.generate(tiny.TOKENS, max_new_tokens=12)[0, 10:].tolist()
    decoder, prompt = int4.Decoder(model), tiny.TOKENS[0].tolist()
    assert list(decoder.generate(prompt, 12)) == want
    model.generation_config.eos_token_id = [want[5], 99]
    assert list(decoder.generate(prompt, 12)) == want[: want.index(want[5])]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "one or more token ids"),
        ("text", "one or more token ids"),
        (tiny.TOKENS, "flat list"),
        ([40], "from 0 to 39"),
        ([-1], "from 0 to 39"),
        ([1] * 2049, "at most 2048"),
    ],
)
def test_bad_tokens(tokens, message):
    with pytest.raises(ValueError, match=message):
        int4.Decoder(tiny.llama()).feed(tokens)


def test_other_models_are_refused():
    with pytest.raises(ValueError, match=r"Use model\.generate"):
        int4.Decoder(tiny.llama(hidden_act="gelu"))
