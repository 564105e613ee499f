"""Rounding with error feedback."""

import numpy as np
import pytest
import torch

from common import int4
from tests.int4.oracle import codes_of, weight_of


def problem(out=12, width=150, rows=600, seed=0):
    """A weight, and inputs whose columns are correlated and differ in size."""
    torch.manual_seed(seed)
    mixing = torch.randn(20, width)
    inputs = torch.randn(rows, 20) @ mixing + torch.randn(rows, width)
    return torch.randn(out, width), inputs * (0.5 + torch.rand(width))


def by_least_squares(weight, inputs, scales, zeros, group, damping):
    """Before each column is rounded, solve afresh for all those that are still free."""
    w, x, scales, zeros = (t.double().numpy() for t in (weight, inputs, scales, zeros))
    h = x.T @ x
    h += damping * h.diagonal().mean() * np.eye(len(h))
    order = np.argsort(-h.diagonal())
    codes, errors = np.zeros(w.shape, int), np.zeros_like(w)
    for count, k in enumerate(order):
        fixed, free = order[:count], order[count:]
        shift = np.linalg.solve(h[free][:, free], h[free][:, fixed] @ errors.T[fixed])
        scale, zero = scales[k // group], zeros[k // group]
        codes[:, k] = np.clip(np.rint((w[:, k] + shift[0]) / scale + zero), -8, 7)
        errors[:, k] = w[:, k] - scale * (codes[:, k] - zero)
    return codes


@pytest.mark.parametrize(("group", "damping"), [(32, 0.01), (128, 0.1), (150, 0.01)])
def test_codes_are_those_of_repeated_least_squares(group, damping):
    weight, inputs = problem(seed=group)
    qweights, scales, zeros = int4.quantize_gptq(weight, inputs, group, damping)
    want = by_least_squares(weight, inputs, scales, zeros, group, damping)
    # A near tie may fall the other way in f32, and then the rest of its row differs.
    assert (codes_of(qweights) != want).any(axis=1).sum() <= 1


def test_outputs_on_unseen_inputs_are_closer_though_weights_are_further():
    weight, inputs = problem(rows=2000)
    nearest = weight_of(*int4.quantize(weight), 128) - weight.numpy()
    gptq = weight_of(*int4.quantize_gptq(weight, inputs[:1000]), 128) - weight.numpy()
    unseen, norm = inputs[1000:].numpy(), np.linalg.norm
    assert norm(gptq) > norm(nearest)
    assert norm(unseen @ gptq.T) < 0.5 * norm(unseen @ nearest.T)


@pytest.mark.parametrize("inputs", [torch.eye(150), torch.zeros(3, 150)])
def test_inputs_with_no_correlation_give_the_nearest_levels(inputs):
    weight, _ = problem()
    pairs = zip(int4.quantize_gptq(weight, inputs), int4.quantize(weight), strict=True)
    assert all(torch.equal(got, want) for got, want in pairs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_one_row_and_dead_columns_are_enough_and_arguments_are_unchanged(dtype):
    weight, inputs = (t.to(dtype) for t in problem(rows=1))
    inputs[:, ::3] = 0
    weight[4] = 0
    before = weight.clone()
    with torch.autocast("cpu"):
        packed = int4.quantize_gptq(torch.nn.Parameter(weight), inputs[None])
    assert torch.equal(weight, before)
    error = int4.dequantize(*packed) - weight.float()
    assert error.norm() < 0.2 * weight.float().norm()
    assert not error[4].any()


@pytest.mark.parametrize(
    ("inputs", "damping", "message"),
    [
        (torch.ones(150, 3), 0.01, r"must be \(\.\.\., 150\)"),
        (torch.ones(0, 150), 0.01, "at least one row"),
        (torch.ones(3, 150).long(), 0.01, "dtype"),
        (torch.full((3, 150), torch.nan), 0.01, "NaN"),
        (torch.ones(3, 150), 0, "damping is 0"),
        (torch.ones(3, 150), 1e-30, "Raise damping"),
    ],
)
def test_bad_arguments_are_named(inputs, damping, message):
    with pytest.raises(ValueError, match=message):
        int4.quantize_gptq(problem()[0], inputs, damping=damping)
