"""Converting a whole model."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers

from common import int4
from tests.int4 import tiny

convert = partial(int4.quantize_model, group_size=32, progress=False)
CALIBRATION = torch.randint(40, (8, 64), generator=torch.Generator().manual_seed(0))


def packed_layers(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, int4.Linear)}


def test_the_result_is_the_float_model_with_rounded_weights():
    model = tiny.llama(tie_word_embeddings=False)
    want = copy.deepcopy(model)
    for layer in want.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = int4.dequantize(*int4.quantize(layer.weight, 32))
    got = convert(model)
    assert len(packed_layers(got)) == 8
    tiny.assert_same_logits(got, want)


@pytest.mark.parametrize("calibration", [None, CALIBRATION])
def test_the_original_and_the_tied_embedding_are_untouched(calibration):
    model = tiny.llama()
    got = convert(model, calibration)
    got.tie_weights()
    assert not hasattr(got.lm_head, "weight")
    assert torch.equal(got.model.embed_tokens.weight, model.lm_head.weight)
    got.model.embed_tokens.weight.zero_()
    assert model.config.tie_word_embeddings
    assert torch.equal(model(tiny.TOKENS).logits, tiny.llama()(tiny.TOKENS).logits)


def test_skipping_the_head_keeps_the_tie():
    got = convert(tiny.llama(), CALIBRATION, skip=["lm_head", "*.mlp.*"])
    assert len(packed_layers(got)) == 4
    assert got.lm_head.weight is got.model.embed_tokens.weight
    assert got.config.tie_word_embeddings


def test_each_layer_is_calibrated_on_the_outputs_of_the_4_bit_layers_before_it():
    model = tiny.llama(num_hidden_layers=2)
    got, seen = convert(model, CALIBRATION), {}
    for layer in packed_layers(got).values():
        layer.register_forward_pre_hook(seen.__setitem__)
    got(CALIBRATION)
    for name, layer in packed_layers(got).items():
        want = int4.quantize_gptq(model.get_submodule(name).weight, *seen[layer], 32)
        assert torch.equal(layer.packed()[0], want[0]), name


def test_a_layer_that_calibration_never_reaches_goes_to_the_nearest_levels():
    model = tiny.llama()
    model.spare = torch.nn.Linear(32, 4)
    got = convert(model, CALIBRATION).spare.packed()[0]
    assert torch.equal(got, int4.quantize(model.spare.weight, 32)[0])


@pytest.mark.parametrize("kind", ["gpt2", "opt", "qwen2", "qwen3", "gemma2", "phi3"])
def test_other_architectures_convert_save_load_and_generate(kind, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": 41, "intermediate_size": 96, "num_key_value_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **ids)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    got = convert(model, CALIBRATION)
    assert isinstance(got.lm_head, torch.nn.Linear)  # It has 41 outputs.
    with torch.no_grad():
        logits, want = got(tiny.TOKENS).logits, model(tiny.TOKENS).logits
    assert 0 < (logits - want).norm() < 0.2 * want.norm()
    int4.save(got, tmp_path / "model.safetensors")
    again = int4.load(tmp_path / "model.safetensors")
    tiny.assert_same_logits(again, got)
    assert again.generate(tiny.TOKENS, max_new_tokens=2).shape[1] > 10


def test_a_plain_call_with_gradients_enabled_works():
    got = convert(tiny.llama().requires_grad_(True))
    assert got(tiny.TOKENS).logits.isfinite().all()


def test_progress_counts_layers(capsys):
    convert(tiny.llama(), CALIBRATION, progress=True)
    assert "8/8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"skip": "down_proj"}, "'down_proj', which matches no linear layer"),
        ({"skip": "*"}, "no float linear layer left"),
        ({"calibration": "some text"}, "calibration must be a torch.Tensor"),
        ({"calibration": CALIBRATION[0]}, r"\(sequences, length\)"),
        ({"calibration": CALIBRATION + 1}, "model's own tokenizer"),
        ({"group_size": 48}, "group_size is 48"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        convert(tiny.llama(), **arguments)


def test_a_bad_weight_names_its_layer():
    model = tiny.llama()
    model.model.layers[0].mlp.up_proj.weight[2, 3] = torch.inf
    with pytest.raises(ValueError, match=r"mlp\.up_proj: weight\[2, 3\] is inf"):
        convert(model, CALIBRATION)


def test_importing_the_package_does_not_import_transformers():
    code = "import sys, common.int4; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
