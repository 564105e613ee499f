"""The four products, against float64 and against PyTorch's own int4 kernel."""

import tracemalloc

import numpy as np
import pytest
import torch

from common import int4
from common.int4 import kernels
from tests.int4.oracle import Layer, codes_of

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FUSED = [int4.wi4a16, int4.wi4a16_gemv, int4.wi4a16_gemm]


@pytest.fixture(params=[*FUSED, int4.ref_wi4a16], ids=lambda f: f.__name__)
def product(request):
    return request.param


def test_random_shapes_groups_and_dtypes(product):
    rng = np.random.default_rng(0)
    for seed in range(80):
        width = int(rng.integers(1, rng.choice([40, 300, 3000])))
        group = int(rng.choice([32, 64, 128, 2048, width]))
        layer = Layer(2 * int(rng.integers(1, 70)), width, group, seed)
        layer.scales = layer.scales.to(DTYPES[rng.integers(3)])
        layer.zeros = layer.zeros.to(DTYPES[rng.integers(3)])
        x = layer.inputs(int(rng.integers(1, 11)), dtype=DTYPES[seed % 3])
        layer.assert_product(product(x, *layer.packed, group), x)
        layer.assert_product(product(x, *layer.packed), x)


def test_agrees_with_pytorchs_int4_kernel(product):
    layer = Layer(64, 256, 32)
    qweights, scales, zeros = layer.packed
    x = layer.inputs(3)
    unsigned = torch.from_numpy(codes_of(qweights)).int() + 8
    want = torch.ops.aten._weight_int4pack_mm_for_cpu(
        x,
        torch.ops.aten._convert_weight_to_int4pack_for_cpu(unsigned, 1),
        32,
        torch.stack((scales, -scales * zeros), dim=-1),
    )
    torch.testing.assert_close(product(x, *layer.packed), want, rtol=0, atol=2e-5)


def test_a_width_of_960_in_8_groups_means_128_not_120(product):
    layer = Layer(width=960, group=128)
    x = layer.inputs(2)
    layer.assert_product(product(x, *layer.packed), x)


@pytest.mark.parametrize("batch", [(), (1, 1), (2, 3, 2), (0,), (3, 0)])
def test_any_leading_shape(product, batch):
    layer = Layer()
    x = layer.inputs(*batch)
    layer.assert_product(product(x, *layer.packed), x)


def test_any_strides(product):
    layer = Layer()
    packed = [tensor.T.contiguous().T for tensor in layer.packed]
    for x in (
        layer.inputs(3, 5).transpose(0, 1),
        layer.inputs(6)[1::2],
        layer.inputs(2).repeat_interleave(2, dim=1)[:, ::2],
        layer.inputs(1).expand(3, -1),
    ):
        assert not x.is_contiguous()
        layer.assert_product(product(x, *packed), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_output_is_filled_and_nothing_around_it(product, dtype):
    layer = Layer()
    x = layer.inputs(3, dtype=dtype)
    around = torch.full((3, 2 * layer.out), torch.nan, dtype=dtype)
    output = around[:, ::2]
    assert product(x, *layer.packed, output=output) is output
    layer.assert_product(output, x)
    assert around[:, 1::2].isnan().all()


def test_output_may_be_the_inputs(product):
    layer = Layer(128, 128)
    x = layer.inputs(5)
    before = x.clone()
    layer.assert_product(product(x, *layer.packed, output=x), before)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("row", [0, 5])
def test_nan_and_inf_stay_in_their_row(product, poison, row):
    layer = Layer()
    x = layer.inputs(6)
    x[row, 77] = poison
    y = product(x, *layer.packed)
    assert not y[row].isfinite().any()
    others = torch.arange(6) != row
    layer.assert_product(y[others], x[others])


def test_a_nan_scale_stays_in_its_column(product):
    layer = Layer()
    layer.scales[1, 6] = torch.nan
    y = product(layer.inputs(5), *layer.packed)
    assert torch.equal(y.isnan(), (torch.arange(layer.out) == 6).expand(5, -1))


def test_tiny_and_huge_rows_keep_their_precision(product):
    layer = Layer()
    x = layer.inputs(3) * torch.tensor([[1e-30], [1.0], [1e30]])
    layer.assert_product(product(x, *layer.packed), x)


def test_fp16_sums_may_pass_the_largest_fp16_on_the_way(product):
    x = torch.full((2, 256), 60_000, dtype=torch.float16)
    x[:, 128:] *= -1
    qweights = int4.pack(torch.full((2, 256), 7))
    assert (product(x, qweights, torch.ones(2, 2), torch.zeros(2, 2)) == 0).all()


def test_autocast_and_the_default_dtype_change_nothing(product):
    layer = Layer()
    x = layer.inputs(2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            y = product(x, *layer.packed)
    finally:
        torch.set_default_dtype(torch.float32)
    layer.assert_product(y, x)


def test_tensors_are_read_anew_at_every_call(product):
    layer = Layer()
    x = layer.inputs(2)
    product(x, *layer.packed)
    for tensor in layer.packed:
        tensor.numpy()[0] += 1  # Behind PyTorch's back: no version counter moves.
    layer.assert_product(product(x, *layer.packed), x)


@pytest.mark.parametrize(
    ("batch", "tiled"), [((), False), ((1, 1), False), ((2,), True), ((1, 2), True)]
)
def test_one_row_goes_to_the_gemv_and_more_to_the_gemm(monkeypatch, batch, tiled):
    chosen = []
    monkeypatch.setattr(kernels, "multiply", lambda *args: chosen.append(args[3]))
    layer = Layer()
    int4.wi4a16(layer.inputs(*batch), *layer.packed)
    assert chosen == [tiled]


def allocated_bytes(call):
    """What PyTorch allocates in all, plus the most that NumPy and Numba hold."""
    call()
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        call()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak + sum(max(e.self_cpu_memory_usage, 0) for e in profile.events())


def test_only_the_reference_builds_the_weight(product):
    layer = Layer(2048, 4096, 128)
    x = layer.inputs(2)
    used = allocated_bytes(lambda: product(x, *layer.packed))
    if product in FUSED:
        assert used < 2**19 + torch.get_num_threads() * 2**18
    else:
        assert used >= 4 * layer.out * layer.width
