"""Our own files."""

import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from common import int4
from common.int4 import files
from tests.int4 import tiny


@pytest.fixture
def model():
    return int4.quantize_model(tiny.llama(), group_size=32, progress=False)


@pytest.fixture
def path(model, tmp_path):
    int4.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, tensors=(), metadata=()):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | dict(metadata)
    merged = load_file(path) | dict(tensors)
    save_file({k: v for k, v in merged.items() if v is not None}, path, metadata)


@pytest.mark.parametrize("skip", [(), "lm_head"])
@pytest.mark.parametrize("group_size", [32, 64, -1])
def test_a_round_trip_changes_no_bit(skip, group_size, tmp_path):
    options = {"group_size": group_size, "skip": skip, "progress": False}
    model = int4.quantize_model(tiny.llama(), **options)
    model.generation_config.eos_token_id = [2, 7]
    path = tmp_path / "new folder" / "modèle.safetensors"
    int4.save(model, str(path))
    got = int4.load(str(path))
    assert "lm_head.weight" not in load_file(path)
    path.write_bytes(b"")  # The model must not depend on the file any more.
    assert torch.equal(got(tiny.TOKENS).logits, model(tiny.TOKENS).logits)
    assert got.generation_config.eos_token_id == [2, 7]
    assert not got.training
    if skip:
        assert got.lm_head.weight is got.model.embed_tokens.weight


def test_a_file_of_version_1_still_loads_and_can_be_saved_again(tmp_path):
    want, _ = tiny.on_levels(**tiny.FOLDERS["gptqmodel_v1_act_order"])
    got = int4.load(tiny.CHECKPOINTS / "version_1.safetensors")
    tiny.assert_same_logits(got, want)
    int4.save(got, tmp_path / "again")
    tiny.assert_same_logits(int4.load(tmp_path / "again"), want)


def test_dtype_is_that_of_the_activations(path):
    assert int4.load(path, torch.bfloat16)(tiny.TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_alone(model, path, failure, monkeypatch):
    def write_half(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(files, "save_file", write_half)
    with pytest.raises(type(failure)):
        int4.save(model, path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_permissions_are_the_usual_ones_or_the_old_file_s(model, path):
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    before = path.stat().st_mode
    int4.save(model, path)
    assert path.stat().st_mode == before


def test_save_refuses_what_load_could_not_read(model, tmp_path):
    with pytest.raises(ValueError, match="LlamaModel"):
        int4.save(model.model, tmp_path / "file")
    with pytest.raises(IsADirectoryError):
        int4.save(model, tmp_path)


@pytest.mark.parametrize("length", [0, 5, 100, 10_000, -1])
def test_a_truncated_file(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        int4.load(path)


def test_files_of_other_kinds(path):
    save_file({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match=r"not written by int4\.save"):
        int4.load(path)
    torch.save({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        int4.load(path)
    with pytest.raises(ValueError, match="give the file itself"):
        int4.load(path.parent)
    with pytest.raises(FileNotFoundError):
        int4.load(path.with_name("absent"))


def test_a_newer_version(path):
    rewrite(path, metadata={"wi4a16_version": "2"})
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        int4.load(path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks 'model.norm.weight'"),
        ("model.embed_tokens.weight", None, "lacks 'model.embed_tokens.weight'"),
        ("lm_head.scales", None, "lacks 'lm_head.scales'"),
        ("model.layers.0.self_attn.q_proj.bias", None, "lacks .*q_proj.bias"),
        ("model.norm.weight", torch.ones(1), r"shape \(1,\), but the config needs"),
        ("lm_head.qweights", torch.ones(20, 60).char(), r"In lm_head, its shape"),
        ("lm_head.extra", torch.ones(1), "no place for lm_head.extra"),
    ],
)
def test_tensors_that_do_not_fit_the_model(path, name, tensor, message):
    rewrite(path, {name: tensor})
    with pytest.raises(ValueError, match=message):
        int4.load(path)


@pytest.mark.parametrize("dtype", ["auto", torch.float64])
def test_a_dtype_that_the_kernel_lacks_is_refused(tmp_path, dtype):
    with pytest.raises(ValueError, match=r"but must be torch\.float32 or"):
        int4.load(tmp_path, dtype)
