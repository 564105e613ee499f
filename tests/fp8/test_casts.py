"""The formats and the cast, with ml_dtypes as the oracle."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from common import fp8

ORACLE = {fp8.E4M3: ml_dtypes.float8_e4m3fn, fp8.E5M2: ml_dtypes.float8_e5m2}
each_format = pytest.mark.parametrize("format", ORACLE, ids=lambda f: f.name)


def assert_casts_like_ml_dtypes(x, scale, format):
    with np.errstate(all="ignore"):
        scaled = x.float().numpy() / np.float32(scale)
        want = scaled.clip(-format.max, format.max).astype(ORACLE[format])
    got = fp8.cast(x, scale, format).data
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


def test_dequantize_is_data_times_scale_in_f32():
    result = fp8.cast(torch.tensor([3.0, -1e4], dtype=torch.bfloat16), 0.5, fp8.E4M3)
    assert result.data.tolist() == [6, -448]
    assert result.dequantize().tolist() == [3, -224]
    assert result.dequantize().dtype == torch.float32


def test_amax():
    assert fp8.amax(torch.tensor([[1.0, -7.0], [3.0, 0.0]])) == 7
    assert fp8.amax(torch.tensor([1.0, math.nan, math.inf])).isnan()
    assert fp8.amax(torch.empty(0, 3)) == -math.inf


@pytest.mark.parametrize(
    ("x", "says"),
    [
        ([1.0], "not list"),
        (torch.arange(3), "torch.int64"),
        (torch.ones(3).to(fp8.E4M3.dtype), "float8_e4m3fn"),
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
