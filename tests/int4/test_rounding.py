"""Quantising and dequantising."""

import numpy as np
import pytest
import torch

from common import int4
from tests.int4.oracle import Layer, codes_of, weight_of


def test_a_group_worked_by_hand():
    weight = torch.tensor([[-0.7, -0.22, 0.04, 0.8], [0.0, 1.0, 2.1, 3.0]])
    qweights, scales, zeros = int4.quantize(weight, -1)
    assert codes_of(qweights).tolist() == [[-8, -3, -1, 7], [-8, -3, 2, 7]]
    torch.testing.assert_close(scales, torch.tensor([[0.1, 0.2]]))
    torch.testing.assert_close(zeros, torch.tensor([[-1.0, -8.0]]))


@pytest.mark.parametrize("seed", range(30))
def test_every_weight_goes_to_its_nearest_level(seed):
    rng = np.random.default_rng(seed)
    out, width = 2 * rng.integers(1, 9), int(rng.integers(1, 400))
    group = int(rng.choice([32, 64, 128, width]))
    values = rng.standard_t(3, (out, width)) + rng.choice([0, 0, 50])
    weight = torch.tensor(values * 10.0 ** rng.integers(-25, 25))
    weight = weight.to([torch.float32, torch.bfloat16, torch.float64][seed % 3])

    packed = int4.quantize(weight, group)

    exact = weight.double().numpy()
    error = np.abs(weight_of(*packed, group) - exact)
    for start in range(0, width, group):
        part = exact[:, start : start + group]
        step = (part.max(1, initial=0) - part.min(1, initial=0)) / 15
        assert (error[:, start : start + group].max(1) <= 0.50001 * step).all()


@pytest.mark.parametrize("value", [0.0, 3.0, -3.0, 1e-42, 1e38])
def test_a_constant_group_survives(value):
    weight = torch.full((2, 64), value)
    back = int4.dequantize(*int4.quantize(weight, 32))
    torch.testing.assert_close(back, weight, rtol=1e-6, atol=1e-38)


def test_the_default_group_is_128_and_the_last_may_be_short():
    qweights, scales, zeros = int4.quantize(torch.nn.Linear(576, 6).weight)
    assert qweights.shape == (3, 576)
    assert scales.shape == zeros.shape == (5, 6)
    assert not scales.requires_grad


@pytest.mark.parametrize(("width", "group"), [(960, 128), (33, 32), (100, 100)])
def test_dequantize_follows_the_formula(width, group):
    packed = Layer(width=width, group=group).packed
    got = int4.dequantize(*packed)
    # Two f32 roundings: the difference, then the product.
    np.testing.assert_allclose(got, weight_of(*packed, group), rtol=2e-7)


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), 3e38])
def test_quantize_points_at_a_weight_that_it_cannot_hold(value):
    weight = torch.zeros(4, 64)
    weight[3, 40] = value
    with pytest.raises(ValueError, match=r"weight\[3, 40\] is"):
        int4.quantize(weight)


@pytest.mark.parametrize(
    ("weight", "group_size", "message"),
    [
        (torch.ones(3, 64), 32, "3 rows"),
        (torch.ones(64), 32, "must be a matrix"),
        (torch.ones(2, 0), 32, "at least one row and one column"),
        (torch.ones(2, 64, dtype=torch.int8), 32, "dtype torch.int8"),
        (torch.ones(2, 96), 48, "group_size is 48"),
    ],
)
def test_quantize_refuses_bad_arguments(weight, group_size, message):
    with pytest.raises(ValueError, match=message):
        int4.quantize(weight, group_size)
