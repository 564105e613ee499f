"""Checkpoints that other libraries packed. checkpoints/make.py made the stored ones."""

import json
import shutil

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
)
from safetensors.torch import load_file, save_file

from common import int4
from tests.int4 import tiny

UP = "model.layers.0.mlp.up_proj"


def assert_exact(got, want, levels):
    for name in levels:
        layer, weight = got.get_submodule(name), want.get_submodule(name).weight
        if isinstance(layer, int4.Permuted):
            layer, weight = layer.linear, weight[:, layer.order]
        assert torch.equal(int4.dequantize(*layer.packed()), weight), name
    tiny.assert_same_logits(got, want)


def copy_of(name, tmp_path):
    return shutil.copytree(tiny.CHECKPOINTS / name, tmp_path / name)


def edit_settings(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def write_compressed(folder, group=32, symmetric=False, bits=4, shard="1GB"):
    """Let compressed-tensors pack a model, and transformers write it in shards."""
    grid = {"group": group, "zeros": (8, 8) if symmetric else (0, 15)}
    model, levels = tiny.on_levels(**grid)
    weights = {"num_bits": bits, "symmetric": symmetric, "group_size": group}
    weights["strategy"] = "channel" if group == -1 else "group"
    scheme = {"targets": ["Linear"], "weights": weights}
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, level in levels.items():
        layer = model.get_submodule(name)
        layer.weight_scale.data = level.scales
        if not symmetric:
            layer.weight_zero_point.data = (level.zeros - 8).to(torch.int8)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard)
    compressor.update_config(folder)
    return tiny.on_levels(**grid)


@pytest.mark.filterwarnings("error:This GPTQ")
@pytest.mark.parametrize("name", tiny.FOLDERS)
def test_gptq_and_awq_weights_are_read_exactly(name):
    got = int4.load(tiny.CHECKPOINTS / name)
    assert_exact(got, *tiny.on_levels(**tiny.FOLDERS[name]))
    assert got.lm_head.weight is got.model.embed_tokens.weight


@pytest.mark.parametrize("group", [32, -1])
@pytest.mark.parametrize("symmetric", [False, True])
def test_compressed_tensors_weights_are_read_exactly(group, symmetric, tmp_path):
    want = write_compressed(tmp_path, group, symmetric)
    assert_exact(int4.load(tmp_path), *want)


def test_act_order_in_older_compressed_tensors_files(tmp_path):
    want, levels = write_compressed(tmp_path)
    g_idx = torch.arange(64).int() % 2
    edit_tensors(tmp_path, lambda t: t.update({f"{UP}.weight_g_idx": g_idx}))
    weight, level = want.get_submodule(UP).weight, levels[UP]
    codes = weight / level.scales[:, level.g_idx] + level.zeros[:, level.g_idx]
    weight.copy_(level.scales[:, g_idx] * (codes - level.zeros[:, g_idx]))
    assert_exact(int4.load(tmp_path), want, levels)


def test_shards_that_split_a_layer_then_one_truncated_then_one_missing(tmp_path):
    want = write_compressed(tmp_path, shard="2KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len({v for k, v in index["weight_map"].items() if k.startswith(UP)}) > 1
    assert_exact(int4.load(tmp_path), *want)

    shard = sorted(tmp_path.glob("*.safetensors"))[2]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        int4.load(tmp_path)
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name}, which is not in the folder"):
        int4.load(tmp_path)


def test_eight_bits_are_refused_even_if_the_config_says_four(tmp_path):
    write_compressed(tmp_path, bits=8)
    with pytest.raises(ValueError, match="num_bits is 8, but only 4"):
        int4.load(tmp_path)
    edit_settings(
        tmp_path, lambda s: s["config_groups"]["group_0"]["weights"].update(num_bits=4)
    )
    with pytest.raises(ValueError, match="another bit width"):
        int4.load(tmp_path)


def test_asymmetric_weights_need_their_zero_points(tmp_path):
    write_compressed(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{UP}.weight_zero_point"))
    with pytest.raises(ValueError, match=f"lacks '{UP}.weight_zero_point'"):
        int4.load(tmp_path)


def test_quantised_activations_are_refused(tmp_path):
    write_compressed(tmp_path)
    change = {"input_activations": {"num_bits": 8}}
    edit_settings(tmp_path, lambda s: s["config_groups"]["group_0"].update(change))
    with pytest.raises(ValueError, match="input_activations"):
        int4.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptqmodel_v2", {"bits": 3}, "bits is 3, but only 4"),
        ("gptqmodel_v2", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptqmodel_v2", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("gptqmodel_v2", {"rotation": "hadamard"}, "rotation"),
        ("autoawq", {"bits": 8}, "bits is 8"),
        ("autoawq", {"version": "GEMV"}, "version is 'gemv'"),
        ("autoawq", {"group_size": 48}, "group_size is 48"),
    ],
)
def test_settings_that_we_cannot_honour(name, change, message, tmp_path):
    folder = copy_of(name, tmp_path)
    edit_settings(folder, lambda settings: settings.update(change))
    with pytest.raises(ValueError, match=message):
        int4.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.g_idx"), "g_idx is missing"),
        (lambda t: t.pop(f"{UP}.qzeros"), f"lacks '{UP}.qzeros'"),
        (lambda t: t.pop(f"{UP}.qweight"), f"no place for {UP}"),
        (lambda t: t[f"{UP}.g_idx"].fill_(1), "does not make groups of 64"),
    ],
)
def test_damaged_layers(change, message, tmp_path):
    folder = copy_of("gptqmodel_v1_act_order", tmp_path)
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        int4.load(folder)


def test_a_zero_point_that_autogptq_may_have_mangled_gets_a_warning(tmp_path):
    folder = copy_of("autogptq", tmp_path)
    edit_tensors(folder, lambda t: t[f"{UP}.qzeros"][0, 0].fill_(-1))
    with pytest.warns(UserWarning, match="zero points of 0"):
        int4.load(folder)


def test_an_older_layout_with_a_byte_order_mark(tmp_path):
    folder = copy_of("autoawq", tmp_path)
    edit_settings(folder, dict.clear)
    settings = {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings), "utf-8-sig")
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(folder, lambda tensors: tensors.update(table))
    (folder / "model.safetensors").rename(folder / "awq-4bit-32g.safetensors")
    assert_exact(int4.load(folder), *tiny.on_levels())


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"model_type": "lla', "config.json is truncated"),
        ("config.json", '{"model_type": "llama"}', "no quantization_config"),
        ("model.safetensors", "version https://git-lfs", "git lfs pull"),
        ("other.safetensors", "", "Expected one file"),
    ],
)
def test_folders_that_are_not_whole(file, content, message, tmp_path):
    folder = copy_of("autoawq", tmp_path)
    (folder / file).write_text(content)
    with pytest.raises(ValueError, match=message):
        int4.load(folder)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('"hidden_act": "SILU"', "'SILU', unknown"),
        ('"vocab_size": "n/a"', "vocab_size"),
    ],
)
def test_a_config_that_transformers_rejects(setting, message, tmp_path):
    folder = copy_of("autogptq", tmp_path)
    (folder / "config.json").write_text(f'{{"model_type": "llama", {setting}}}')
    with pytest.raises(ValueError, match=message):
        int4.load(folder)


def test_pickles_and_custom_code_are_refused(tmp_path):
    folder = copy_of("autogptq", tmp_path)
    (folder / "config.json").write_text('{"model_type": "homemade"}')
    with pytest.raises(ValueError, match=r"'homemade'.*never run"):
        int4.load(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickle"):
        int4.load(folder)


def test_permuted_checks_its_order_and_its_inputs():
    with pytest.raises(ValueError, match="each number from 0 to 31 once"):
        int4.Permuted(int4.Linear(32, 2), torch.zeros(32).long())
    with pytest.raises(ValueError, match=r"\(\.\.\., 32\)"):
        int4.Permuted(int4.Linear(32, 2), torch.arange(32))(torch.ones(33))
