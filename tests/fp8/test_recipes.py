"""Current scaling, block scaling and MXFP8, with torchao and NumPy as the oracles."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import LinearMMConfig
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

from common import fp8

pytestmark = pytest.mark.usefixtures("backend")
each_format = pytest.mark.parametrize(
    "format", [fp8.E4M3, fp8.E5M2], ids=lambda f: f.name
)
each_stateless = pytest.mark.parametrize(
    "recipe",
    [
        fp8.CurrentScaling(fp8.E4M3),
        fp8.BlockScaling(fp8.E5M2),
        fp8.BlockScaling(fp8.E4M3, (128, 128)),
        fp8.MXScaling(fp8.E4M3),
    ],
    ids=repr,
)


def wide(*shape):
    """Rows of very different sizes."""
    return torch.randn(shape) * 10 ** (12 * torch.rand(*shape[:-1], 1) - 6)


def codes(data):
    return data.view(torch.uint8).int()


@each_format
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_current_scaling_against_torchao(format, size):
    x = torch.randn(64, 96) * size
    theirs = hp_tensor_to_float8_dynamic(x, format.dtype, LinearMMConfig())
    ours = fp8.CurrentScaling(format)(x)
    # torchao multiplies by the reciprocal, so each side has one rounding of its own,
    assert ours.scale.item() * theirs._scale.item() == pytest.approx(1, rel=2**-23)
    # and a value within those of a tie may go to the neighbouring code.
    distance = (codes(ours.data) - codes(theirs._data)).abs()
    assert distance.max() <= 1 and distance.sum() <= 1


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp8_equals_torchao_bit_for_bit(format, dtype):
    x = wide(3, 50, 128).to(dtype)
    x[0, 0, :32] = format.max / 8  # This scale is a power of two before rounding.
    scales, data = to_mx(x, format.dtype, 32, ScaleCalculationMode.RCEIL)
    ours = fp8.MXScaling(format)(x)
    assert torch.equal(ours.scale, scales.float().flatten(0, 1))
    assert torch.equal(codes(ours.data), codes(data))


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (128, 1), (3, 7), (1, 10**9)])
@pytest.mark.parametrize("shape", [(1, 1), (5, 127), (2, 65, 129), (700, 300)])
def test_each_block_is_scaled_alone(block, shape):
    x = wide(*shape).mT.contiguous().mT
    got = fp8.BlockScaling(fp8.E4M3, block)(x)
    matrix = x.reshape(-1, shape[-1]).numpy()
    amaxes = np.abs(matrix)
    for axis in (0, 1):
        starts = range(0, matrix.shape[axis], block[axis])
        amaxes = np.maximum.reduceat(amaxes, starts, axis)
    scales = amaxes / np.float32(448)
    rows, columns = np.indices(matrix.shape)
    each = scales[rows // block[0], columns // block[1]]
    values = (matrix / each).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(got.scale, scales)
    np.testing.assert_array_equal(got.data.float(), values.reshape(shape))
    np.testing.assert_array_equal(got.dequantize(), (values * each).reshape(shape))
    assert got.amax == amaxes.max()


@each_stateless
@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38, torch.finfo().max])
def test_extreme_sizes_give_a_usable_scale(recipe, size):
    result = recipe(torch.tensor([size, -size / 2, 0.0]))
    assert torch.finfo().tiny <= result.scale < math.inf
    assert result.dequantize().isfinite().all()


@each_stateless
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_value_does_not_harm_its_neighbours(recipe, bad):
    x = torch.randn(4, 200) * 1e-6
    x[1, 5] = 0
    want = recipe(x)
    x[1, 5] = bad
    got = recipe(x)
    assert torch.equal(got.scale, want.scale)
    assert (codes(got.data) != codes(want.data)).nonzero().tolist() == [[1, 5]]
    np.testing.assert_array_equal(got.amax, abs(bad))


@each_stateless
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 200), (130,), (2, 3, 5)])
def test_any_shape_and_float_dtype(recipe, dtype, shape):
    x = torch.full(shape, -7.0, dtype=dtype, requires_grad=True)
    result = recipe(x)
    assert (result.data.shape, result.data.dtype) == (shape, recipe.format.dtype)
    assert result.scale.dtype == torch.float32
    assert torch.equal(result.dequantize(), x.float())
    assert not result.dequantize().requires_grad and not recipe.state_dict()


def test_a_fresh_recipe_keeps_the_settings_and_drops_the_past():
    recipe = fp8.DelayedScaling(fp8.E4M3, history_len=3, margin=1)
    recipe(torch.tensor(1e6))
    assert recipe.fresh(fp8.E5M2)(torch.tensor(57344.0)).scale == 2
    assert (recipe.calls, recipe.format) == (1, fp8.E4M3)


@pytest.mark.parametrize(
    ("block", "error", "says"),
    [
        (128, TypeError, "block must be a pair"),
        ((1, 2, 3), TypeError, "block must be a pair"),
        ((0, 32), ValueError, "side must be 1 to .*, not 0"),
        ((1, 32.0), TypeError, "side must be an int"),
    ],
)
def test_a_bad_block_is_named(block, error, says):
    with pytest.raises(error, match=says):
        fp8.BlockScaling(fp8.E4M3, block)
