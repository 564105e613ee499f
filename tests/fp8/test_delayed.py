"""The recipe on one rank."""

import math

import numpy as np
import pytest
import torch
from flax.linen import fp8_ops

from common import fp8

INF, NAN = math.inf, math.nan
each_format = pytest.mark.parametrize(
    "format", [fp8.E4M3, fp8.E5M2], ids=lambda f: f.name
)


def with_amax(amax):
    """A tensor whose amax is a negative value, or an empty tensor for None."""
    return torch.empty(0, 4) if amax is None else torch.tensor([amax / 2, -amax, 0.0])


def ceilings(recipe, amaxes):
    """`format.max * scale` as used at each call, read only after the last call."""
    results = [recipe(with_amax(amax)) for amax in amaxes]
    return [recipe.format.max * result.scale.item() for result in results]


@pytest.mark.parametrize(
    ("options", "amaxes", "want"),
    [
        ({}, [100, 1, 1, 1, 1], [100, 100, 100, 100, 1]),
        ({}, [1, 1, 1, 100, 1, 1, 1, 1], [1, 1, 1, 1, 100, 100, 100, 1]),
        ({}, [0, 1, 1], [448, 448, 1]),
        ({}, [5, 0, 0, 0, 0, 2, 2], [5, 5, 5, 5, 5, 5, 2]),
        ({}, [1, INF, 1, 1, 1], [1, 1, 1, 1, 1]),
        ({}, [1, NAN, 1, 1, 1], [1, 1, 1, 1, 1]),
        ({}, [1, INF, 100, 1], [1, 1, 1, 100]),
        ({}, [9, 1, 1, NAN, None, INF, 1, 1], [9, 9, 9, 9, 9, 9, 9, 1]),
        ({}, [NAN, 2, 2], [448, 448, 2]),
        ({}, [None, 2, 2], [448, 448, 2]),
        ({"history_len": 1}, [4, 9, 2, 1], [4, 4, 9, 2]),
        ({"algo": "most_recent"}, [4, 9, 2, 0, 1], [4, 4, 9, 2, 2]),
        ({"margin": 3}, [1, 5, 1], [8, 8, 40]),
        ({"interval": 2}, [1, 100, 2, 100, 1], [1, 1, 1, 2, 2]),
        ({"interval": 2}, [9, 1, 1, 1, 1, 1, 1, 1], [9, 9, 9, 9, 9, 9, 9, 1]),
    ],
    ids=str,
)
def test_scale_used_at_each_call(options, amaxes, want):
    recipe = fp8.DelayedScaling(fp8.E4M3, **{"history_len": 3, **options})
    assert ceilings(recipe, amaxes) == pytest.approx(want, rel=2**-23)


@each_format
@pytest.mark.parametrize("history_len", [1, 3, 16])
def test_equal_to_flax_from_the_second_call(format, history_len):
    rng = np.random.default_rng(history_len)
    dtype = np.dtype(str(format.dtype).removeprefix("torch."))
    recipe = fp8.DelayedScaling(format, history_len)
    scale, history = np.float32(1), np.zeros(history_len, np.float32)
    for call in range(60):
        size = 0 if rng.random() < 0.2 else 10 ** rng.uniform(-6, 6)
        x = (rng.normal(size=(5, 7)) * size).astype(np.float32)
        scale, history = fp8_ops.update_fp8_meta(x, dtype, scale, history)
        got = recipe(torch.from_numpy(x)).scale
        if call > 0:
            # flax rounds three times on its way through the reciprocal, and we once.
            assert got.item() == pytest.approx(float(scale), rel=4 * 2**-24, abs=0)
        assert sorted(recipe.history.tolist()) == sorted(history.tolist())


@pytest.mark.parametrize("margin", [1, 4])
def test_margin_means_what_it_does_in_flax(margin):
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=1, margin=margin)
    for amax in 10 ** np.random.default_rng(margin).uniform(-6, 6, size=20):
        recipe(with_amax(amax))
        want = fp8_ops.compute_scale(np.float32(amax), 1.0, 448.0, margin)
        assert recipe.scale.item() == pytest.approx(float(want), rel=4 * 2**-24, abs=0)


def test_an_inf_freezes_the_scale_in_flax_but_not_here():
    amaxes, theirs = [1, INF, 100, 100], []
    scale, history = np.float32(1), np.zeros(3, np.float32)
    for amax in amaxes:
        x, dtype = with_amax(amax).numpy(), np.dtype("float8_e4m3fn")
        scale, history = fp8_ops.update_fp8_meta(x, dtype, scale, history)
        theirs.append(448 * float(scale))
    assert theirs[1:] == pytest.approx([1, 1, 1])
    ours = ceilings(fp8.DelayedScaling(fp8.E4M3, history_len=3), amaxes)
    assert ours[1:] == pytest.approx([1, 1, 100])


@pytest.mark.parametrize("seed", range(24))
def test_every_option_against_the_definition(seed):
    """Each scale from the whole series of amaxes, with no state carried along."""
    rng = np.random.default_rng(seed)
    history_len, margin, interval = rng.integers([1, 0, 1], [7, 4, 5]).tolist()
    algo = ["max", "most_recent"][seed % 2]
    amaxes = (10 ** rng.uniform(-6, 6, size=40)).astype(np.float32).tolist()
    want = []
    for call in range(len(amaxes)):
        window = amaxes[: max(call, 1) : interval][-history_len:]
        want.append((max(window) if algo == "max" else window[-1]) * 2**margin)
    recipe = fp8.DelayedScaling(fp8.E5M2, history_len, algo, margin, interval)
    assert ceilings(recipe, amaxes) == pytest.approx(want, rel=2**-23, abs=0)


@each_format
@pytest.mark.parametrize("seed", range(10))
def test_nothing_poisons_a_scale(format, seed):
    rng = np.random.default_rng(seed)
    algo = ["max", "most_recent"][seed % 2]
    recipe = fp8.DelayedScaling(format, 2, algo, margin=int(rng.choice([0, 1, 32])))
    awkward = [0.0, 1e-44, 1e-38, 1.0, torch.finfo().max, INF, NAN, None]
    for amax in rng.choice(np.array(awkward), size=40):
        x = with_amax(amax)
        result = recipe(x)
        assert torch.finfo().tiny <= result.scale < INF
        assert torch.equal(result.dequantize().isfinite(), ~x.isnan())
    assert ceilings(recipe, [3, 3, 3])[-1] == pytest.approx(3 * 2**recipe.margin)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
@pytest.mark.parametrize("shape", [(), (1,), (3, 0), (2, 3, 5)])
def test_any_shape_and_float_dtype(dtype, shape):
    x = torch.full(shape, -3.0, dtype=dtype, requires_grad=True)
    recipe = fp8.DelayedScaling(fp8.E5M2)
    result = recipe(x)
    assert (result.data.shape, result.data.dtype) == (shape, torch.float8_e5m2)
    assert result.scale.dtype == torch.float32
    torch.testing.assert_close(result.dequantize(), x.float())
    assert not result.data.requires_grad and not result.scale.requires_grad


def test_a_returned_scale_is_cut_off_from_the_module():
    recipe = fp8.DelayedScaling(fp8.E4M3)
    first, second = recipe(with_amax(448)), recipe.eval()(with_amax(448))
    recipe.train()(with_amax(896))
    assert (first.scale, second.scale, recipe.scale) == (1, 1, 2)
    recipe(with_amax(1)).scale.zero_()
    assert recipe.scale == 2


def test_eval_mode_casts_but_changes_nothing():
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=2, interval=2).eval()
    assert ceilings(recipe, [7, 14, 0]) == [7, 14, 448]
    assert ceilings(recipe.train(), [28]) == [28]
    assert ceilings(recipe.eval(), [900, 900, 900]) == [28, 28, 28]
    assert (recipe.history.tolist(), recipe.calls) == ([0, 28], 1)


def test_a_rejected_tensor_is_not_a_call():
    recipe = fp8.DelayedScaling(fp8.E4M3)
    with pytest.raises(TypeError, match="int64"):
        recipe(torch.arange(3))
    assert ceilings(recipe, [7]) == [7]


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"format": "E4M3"}, TypeError, "format must be fp8.E4M3 or fp8.E5M2"),
        ({"history_len": 0}, ValueError, "history_len must be at least 1, not 0"),
        ({"history_len": 2.5}, TypeError, "history_len must be an int"),
        ({"algo": "mean"}, ValueError, "algo must be .* not 'mean'"),
        ({"margin": -1}, ValueError, "margin must be 0 to 32, not -1"),
        ({"margin": 200}, ValueError, "margin must be 0 to 32, not 200"),
        ({"interval": 0}, ValueError, "interval must be at least 1"),
        ({"interval": True}, TypeError, "interval must be an int"),
        ({"group": [0, 1]}, TypeError, "group must be a process group"),
    ],
)
def test_bad_arguments_are_named(options, error, says):
    with pytest.raises(error, match=says):
        fp8.DelayedScaling(**{"format": fp8.E4M3, **options})
