"""The four products, against float64 and against PyTorch's own int4 kernel."""

import tracemalloc

import numpy as np
import pytest
import torch

from common import int4, lab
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


def test_the_reference_does_not_round_its_inputs():
    layer = Layer()
    x = layer.inputs(5)
    layer.assert_product(int4.ref_wi4a16(x, *layer.packed), x, bits=None)


@pytest.mark.parametrize("group", [32, 64, 128, 4000])
@pytest.mark.parametrize("outlier", [1, 30, 50_000])
def test_the_error_is_within_2e_4_of_float64(group, outlier):
    layer = Layer(256, 4000, group)
    x = layer.inputs(9)
    x[:, ::131] *= outlier
    assert layer.relative_error(int4.wi4a16(x, *layer.packed, group), x) < 2e-4


def test_the_error_on_a_real_model_is_within_2e_4_of_an_uncancelled_result():
    """The first token's values nearly cancel, so they are no yardstick."""
    model, tokenizer = lab.smollm2()
    errors = []

    def compare(linear, inputs, result):
        x, packed = inputs[0][0], int4.quantize(linear.weight[:256])
        weight = int4.dequantize(*packed).double()
        error = int4.wi4a16(x, *packed) - x.double() @ weight.T
        size = x.norm(dim=1) * weight.norm() / x.shape[1] ** 0.5
        errors.append((error.norm(dim=1) / size).max())

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(compare)
    with torch.no_grad():
        model(**tokenizer(lab.sample_text()[:100], return_tensors="pt"))
    assert len(errors) == 211
    assert max(errors) < 2e-4


@pytest.mark.parametrize("code", [-8, 7])
@pytest.mark.parametrize("sign", [-1, 1])
def test_the_largest_sums_do_not_overflow(product, code, sign):
    packed = int4.pack(torch.full((2, 8192), code)), torch.ones(1, 2), torch.zeros(1, 2)
    y = product(torch.full((5, 8192), float(sign)), *packed)
    torch.testing.assert_close(y, torch.full((5, 2), 8192.0 * code * sign))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_results_are_the_f32_ones_rounded_once(dtype):
    layer = Layer(512)
    layer.scales.view(torch.int32)[0, 3] = 0x7FFF_FFFF  # A NaN that a carry would wrap.
    x = (layer.inputs(70) * torch.logspace(-7, 4, 70)[:, None]).to(dtype)
    want = int4.wi4a16(x.float(), *layer.packed).to(dtype)
    got = int4.wi4a16(x, *layer.packed)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_row_does_not_depend_on_its_batch():
    layer = Layer()
    x = layer.inputs(2 * kernels.CHUNK + 7)
    together = int4.wi4a16(x, *layer.packed)
    layer.assert_product(together, x)
    assert torch.equal(
        together, torch.stack([int4.wi4a16(r, *layer.packed) for r in x])
    )


def test_agrees_with_pytorchs_int4_kernel(product):
    layer = Layer(64, 256, 32)
    qweights, scales, zeros = layer.packed
    x = layer.inputs(3).clamp(-2, 2).mul(2**14).round().clamp(-32767, 32767) / 2**14
    x[:, ::32] = 32767 / 2**14  # So 16 bits hold every input exactly.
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
    x = layer.inputs(5) * torch.tensor([[0], [1e-36], [1e-30], [1.0], [1e30]])
    layer.assert_product(product(x, *layer.packed), x)
    layer.scales *= 1e10
    x = layer.inputs(2) * 1e-41  # These are subnormal.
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
    ("function", "singly"), list(zip(FUSED, [False, True, False], strict=True))
)
def test_only_the_gemv_takes_many_rows_one_at_a_time(monkeypatch, function, singly):
    flags = []
    monkeypatch.setattr(kernels, "multiply", lambda *args: flags.append(args[-2]))
    layer = Layer()
    function(layer.inputs(2), *layer.packed)
    assert flags == [kernels.ONE_ROW if singly else 0]


def test_a_lazily_negated_tensor_is_read_as_negative(product):
    layer = Layer()
    x = layer.inputs(2)
    layer.assert_product(product(torch._neg_view(-x), *layer.packed), x)


def test_torch_compile_sees_one_graph(product):
    layer = Layer()
    x = layer.inputs(3)
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    layer.assert_product(compiled(x, *layer.packed), x)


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
