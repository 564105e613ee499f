"""Saving, loading and converting the state of the recipe."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch

from common import fp8


def required_state():
    """What every checkpoint holds, after amaxes of 896 and 7. It must always load."""
    return {
        "history": torch.tensor([0.0, 896.0, 7.0]),
        "scale": torch.tensor(2.0),
        "calls": torch.tensor(2),
        "format_max": torch.tensor(448.0),
    }


def released_state():
    """The same with the optional names, as it is saved."""
    return required_state() | {
        "unsynced_count": torch.tensor(2),
        "unsynced_amax": torch.tensor(896.0),
    }


def assert_same(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


@pytest.mark.parametrize("saved", [required_state, released_state])
def test_the_released_layout_is_saved_and_loads(saved):
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3)
    recipe(torch.tensor(896.0))
    recipe(torch.tensor(7.0))
    assert_same(recipe.state_dict(), released_state())

    resumed = fp8.DelayedScaling(fp8.E4M3, history_len=3)
    resumed.load_state_dict(saved())
    assert_same(resumed.state_dict(), released_state())
    assert [resumed(torch.tensor(7.0)).scale for _ in range(3)] == [2, 2, 1 / 64]


def test_a_restart_after_the_first_call():
    recipe, resumed = (fp8.DelayedScaling(fp8.E4M3, history_len=3) for _ in range(2))
    results = [recipe(torch.tensor(100.0))]
    resumed.load_state_dict(recipe.state_dict())
    results += [resumed(torch.tensor(1.0)), resumed(torch.tensor(50.0))]
    assert [448 * r.scale.item() for r in results] == pytest.approx([100, 100, 100])


@pytest.mark.parametrize("seed", range(12))
def test_resuming_before_every_call_changes_no_bit(seed):
    rng = np.random.default_rng(seed)
    options = {
        "format": [fp8.E4M3, fp8.E5M2][rng.integers(2)],
        "history_len": rng.integers(1, 6),
        "algo": ["max", "most_recent"][rng.integers(2)],
        "margin": rng.integers(3),
        "interval": rng.integers(1, 4),
    }
    steady, restarted = fp8.DelayedScaling(**options), fp8.DelayedScaling(**options)
    for _ in range(25):
        saved = safetensors.torch.save(restarted.state_dict())
        restarted = fp8.DelayedScaling(**options)
        restarted.load_state_dict(safetensors.torch.load(saved))
        size = rng.choice([0, math.inf, *10 ** rng.uniform(-5, 5, size=6)])
        x = torch.from_numpy(rng.normal(size=9) * size)
        want, got = steady(x), restarted(x)
        assert torch.equal(got.data.view(torch.uint8), want.data.view(torch.uint8))
        assert got.scale == want.scale
    assert_same(restarted.state_dict(), steady.state_dict())


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"history": torch.ones(5)}, "history_len=5, but .* history_len=3"),
        ({"format_max": torch.tensor(57344.0)}, "max 57344, but .* E4M3"),
        ({"scale": torch.tensor(2.0).half()}, "'scale' was saved as torch.float16"),
        ({"scale": 2.0}, "'scale' was saved as float"),
        ({"history": np.ones(3, np.float32)}, "'history' was saved as ndarray"),
        ({"history": torch.ones(3, 1)}, "'history' has 2 dimensions"),
        ({"history": torch.tensor([1, math.nan, 1])}, "'history' holds .* NaN"),
        ({"calls": torch.tensor(-1)}, "'calls' holds a negative"),
        ({"scale": torch.tensor(0.0)}, "'scale' is 0"),
        ({"calls": None}, "has no 'calls'"),
    ],
)
def test_state_that_does_not_fit_is_refused_whole(change, says):
    model = torch.nn.ModuleDict({"inputs": fp8.DelayedScaling(fp8.E4M3, 3)})
    saved = {
        f"inputs.{name}": value
        for name, value in (released_state() | change).items()
        if value is not None
    }
    with pytest.raises(RuntimeError, match=f"DelayedScaling 'inputs': .*{says}"):
        model.load_state_dict(saved, strict=False)
    assert_same(model.inputs.state_dict(), fp8.DelayedScaling(fp8.E4M3, 3).state_dict())


def test_a_new_margin_shows_at_the_next_update():
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3, margin=2)
    recipe.load_state_dict(released_state())
    assert [recipe(torch.tensor(7.0)).scale for _ in range(2)] == [2, 8]


def test_a_checkpoint_from_before_fp8_loads_unless_strict():
    recipe = fp8.DelayedScaling(fp8.E4M3)
    assert "scale" in recipe.load_state_dict({}, strict=False).missing_keys
    with pytest.raises(RuntimeError, match="Missing key"):
        recipe.load_state_dict({})


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.half(),
        lambda model: model.double(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.float16),
        lambda model: model.to("meta", torch.float16).to_empty(device="cpu"),
    ],
)
def test_converting_a_parent_leaves_the_state_alone(convert):
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3)
    for amax in (1.2345678e-9, 1.2345678e9):
        recipe(torch.tensor(amax))
    before = {name: value.clone() for name, value in recipe.state_dict().items()}
    model = convert(torch.nn.Sequential(torch.nn.Linear(2, 2), recipe))
    assert model[0].weight.dtype != torch.float32
    assert_same(recipe.state_dict(), before)


def test_a_recipe_built_on_the_meta_device_starts_like_any_other():
    with torch.device("meta"):
        recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3)
    recipe.to_empty(device="cpu")
    recipe(torch.tensor(896.0))
    recipe(torch.tensor(7.0))
    assert_same(recipe.state_dict(), released_state())


def test_saved_state_and_the_recipe_do_not_share_memory():
    recipe, loaded = fp8.DelayedScaling(fp8.E4M3, history_len=3), released_state()
    recipe.load_state_dict(loaded, assign=True)
    saved = recipe.state_dict()
    recipe(torch.tensor(1e4))
    assert_same(saved, released_state())
    assert_same(loaded, released_state())


def test_an_unknown_name_is_reported():
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*amax_history"):
        recipe.load_state_dict(released_state() | {"amax_history": torch.ones(3)})


def test_the_default_dtype_does_not_reach_the_state():
    torch.set_default_dtype(torch.bfloat16)
    try:
        recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3)
        recipe(torch.tensor(896.0))
        recipe(torch.tensor(7.0))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(recipe.state_dict(), released_state())
