"""The formats and the cast, with ml_dtypes as the oracle."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from common import fp8

ORACLE = {fp8.E4M3: ml_dtypes.float8_e4m3fn, fp8.E5M2: ml_dtypes.float8_e5m2}
each_format = pytest.mark.parametrize("format", ORACLE, ids=lambda f: f.name)
pytestmark = pytest.mark.usefixtures("backend")


def assert_casts_like_ml_dtypes(x, scale, format):
    with np.errstate(all="ignore"):
        scaled = x.float().numpy(force=True) / np.float32(scale)
        want = scaled.clip(-format.max, format.max).astype(ORACLE[format])
    result = fp8.cast(x, scale, format)
    largest = x.float().abs().max().item()
    np.testing.assert_array_equal([result.amax, fp8.amax(x)], [largest, largest])
    got = result.data
    assert got.dtype == format.dtype
    is_nan = np.isnan(scaled)
    np.testing.assert_array_equal(got.float().isnan(), is_nan)
    bits = got.view(torch.uint8).numpy()
    np.testing.assert_array_equal(bits[~is_nan], want.view(np.uint8)[~is_nan])


@each_format
def test_max_is_the_largest_finite_value(format):
    assert format.max == float(ml_dtypes.finfo(ORACLE[format]).max)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 0.0123, 7.3])
def test_every_16_bit_value(format, dtype, scale):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_casts_like_ml_dtypes(x, scale, format)


@each_format
def test_f32_at_and_beside_every_tie(format):
    values = torch.arange(128).to(torch.uint8).view(format.dtype).float()
    values = values[values.isfinite()]
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    assert_casts_like_ml_dtypes(torch.cat([x, -x]), 1.0, format)


@each_format
@pytest.mark.parametrize("seed", range(5))
def test_random_f32(format, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(37, 101)) * 2.0 ** rng.uniform(-25, 25, size=(37, 101))
    x = torch.from_numpy(x).float().T
    assert_casts_like_ml_dtypes(x, 2.0 ** rng.uniform(-8, 8), format)


@each_format
@pytest.mark.parametrize("scale", [1.0, 1e-38, 3e-41, 7e35])
def test_random_bit_patterns(format, scale):
    bits = np.random.default_rng(0).integers(2**32, size=50_001, dtype=np.uint32)
    assert_casts_like_ml_dtypes(torch.from_numpy(bits.view(np.float32)), scale, format)


VIEWS = {
    "whole": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x.flatten()[1:],
    "sliced": lambda x: x[:, 1:, :-3],
    "stepped": lambda x: x.transpose(0, 2)[None, ::2],
    "expanded": lambda x: x[:1].expand(4, -1, -1),
    "negated": lambda x: x._neg_view(),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_large_tensors_in_any_layout(view, dtype):
    x = torch.randn(3, 401, 457, generator=torch.Generator().manual_seed(0))
    assert_casts_like_ml_dtypes(VIEWS[view](x.to(dtype)), 0.007, fp8.E4M3)


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("position", [0, 300_000, 300_002, -1])
@pytest.mark.parametrize("value", [-9.0, math.inf, math.nan])
def test_the_amax_is_found_in_every_thread_and_piece(step, position, value):
    x = torch.ones(600_003)
    x[position] = value
    got = fp8.cast(x[::step], 1.0, fp8.E4M3).amax, fp8.amax(x[::step])
    np.testing.assert_array_equal(got, [abs(value)] * 2)


def test_dequantize_is_data_times_scale_in_f32():
    result = fp8.cast(torch.tensor([3.0, -1e4], dtype=torch.bfloat16), 0.5, fp8.E4M3)
    assert result.data.tolist() == [6, -448]
    assert result.dequantize().tolist() == [3, -224]
    assert result.dequantize().dtype == torch.float32


def test_amax():
    assert fp8.amax(torch.tensor([[1.0, -7.0], [3.0, 0.0]])) == 7
    assert math.isnan(fp8.amax(torch.tensor([1.0, math.nan, math.inf])))
    assert fp8.amax(torch.tensor([-2.0, math.nan, math.inf]), finite_only=True) == 2
    assert fp8.amax(torch.empty(0, 3)) == -math.inf


@pytest.mark.parametrize(
    ("x", "says"),
    [
        ([1.0], "not list"),
        (torch.arange(3), "torch.int64"),
        (torch.ones(3).to(fp8.E4M3.dtype), "float8_e4m3fn"),
        (torch.eye(3).to_sparse(), "sparse"),
    ],
)
def test_what_cannot_be_cast_is_named(x, says):
    with pytest.raises(TypeError, match=says):
        fp8.amax(x)
    with pytest.raises(TypeError, match=says):
        fp8.cast(x, 1.0, fp8.E4M3)


@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-50, math.inf, torch.tensor(math.nan)])
def test_a_scale_that_would_destroy_the_data_is_refused(scale):
    with pytest.raises(ValueError, match="scale must be finite and above 0"):
        fp8.cast(torch.ones(3), scale, fp8.E4M3)


def test_a_dtype_is_not_a_format():
    with pytest.raises(TypeError, match=r"format must be .* not torch\.float8_e5m2"):
        fp8.cast(torch.ones(3), 1.0, torch.float8_e5m2)


def test_many_scales_are_refused():
    with pytest.raises(ValueError, match=r"shape \(3,\), but must be one number"):
        fp8.cast(torch.ones(3), torch.ones(3), fp8.E4M3)


def test_a_tensor_with_no_values_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        fp8.cast(torch.ones(3, device="meta"), 1.0, fp8.E4M3)
