"""The layer: its results, its state, and what PyTorch does to modules."""

import copy
import io
import tracemalloc

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from common import int4
from tests.int4.oracle import Layer

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def linear_of(layer, **options):
    return int4.Linear.from_packed(*layer.packed, group_size=layer.group, **options)


def assert_same(tensors, others):
    torch.testing.assert_close(tuple(tensors), tuple(others), rtol=0, atol=0)


@pytest.mark.parametrize("bits", [16, 8])
def test_random_shapes_groups_and_dtypes(bits):
    rng = np.random.default_rng(bits)
    for seed in range(80):
        width = int(rng.integers(1, rng.choice([40, 300, 3000])))
        group = int(rng.choice([32, 64, 128, 512, width]))
        layer = Layer(2 * int(rng.integers(1, 70)), width, group, seed)
        layer.scales = layer.scales.to(DTYPES[rng.integers(3)])
        bias = torch.randn(layer.out, generator=layer.rng).to(DTYPES[rng.integers(3)])
        linear = linear_of(layer, bias=bias, int8_activations=bits == 8)
        x = layer.inputs(int(rng.integers(0, 20)), dtype=DTYPES[seed % 3])
        layer.assert_product(linear(x), x, bits, bias)
        assert_same(linear.packed(), layer.packed)


def test_it_gives_the_bits_that_wi4a16_gives():
    layer = Layer(70, 1000, 128)
    x = layer.inputs(2, 40)
    assert torch.equal(linear_of(layer)(x), int4.wi4a16(x, *layer.packed))


def test_eight_bits_are_opt_in_and_err_by_under_one_percent():
    layer = Layer(256, 1024, 128)
    x, linear = layer.inputs(16), linear_of(layer)
    assert layer.relative_error(linear(x), x) < 5e-5
    linear.int8_activations = True
    assert 1e-3 < layer.relative_error(linear(x), x) < 1e-2


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_the_largest_8_bit_sums_do_not_overflow(sign):
    packed = int4.pack(torch.full((2, 512), 7)), torch.ones(1, 2), torch.zeros(1, 2)
    linear = int4.Linear.from_packed(*packed, int8_activations=True)
    y = linear(torch.full((7, 512), sign))
    torch.testing.assert_close(y, torch.full((7, 2), 512 * 7 * sign))


def test_from_float_is_close_to_the_float_layer():
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(300, 50).requires_grad_(False), torch.randn(4, 300)
    got = int4.Linear.from_float(plain, 32)(x)
    assert (got - plain(x)).norm() < 0.1 * plain(x).norm()


@pytest.mark.parametrize("shape", [(2, 1, 1), (32, 32, 32), (38, 200, 64)])
def test_it_shares_no_memory_with_what_it_takes_or_gives(shape):
    layer = Layer(*shape)
    x, linear = layer.inputs(2), linear_of(layer)
    before = linear(x)
    for tensor in *layer.packed, *linear.packed(), *linear.state_dict().values():
        tensor += 1
    assert torch.equal(linear(x), before)


def test_it_holds_its_weight_once_and_needs_little_scratch():
    layer = Layer(2048, 4096, 128)
    x = layer.inputs(1000)
    linear = linear_of(layer)
    linear(x[:1])
    torch.save(linear, everything := io.BytesIO())
    assert everything.tell() < 1.01 * sum(t.nbytes for t in layer.packed)
    tracemalloc.start()  # It sees what Numba allocates.
    linear(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**19 < peak < torch.get_num_threads() * 2**20


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_is_the_wi4a16_layout_and_loads_again(assign):
    layer, bias = Layer(), torch.randn(38)
    layer.scales = layer.scales.half()
    state = torch.nn.Sequential(linear_of(layer, bias=bias)).state_dict()
    assert list(state) == ["0.qweights", "0.scales", "0.zeros", "0.bias"]
    assert_same(state.values(), (*layer.packed, bias))

    with torch.device("meta" if assign else "cpu"):
        fresh = torch.nn.Sequential(int4.Linear(200, 38, group_size=64))
    fresh.load_state_dict(state, assign=assign)
    assert_same(fresh.state_dict().values(), state.values())
    x = layer.inputs(3)
    layer.assert_product(fresh(x), x, bias=bias)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(scales=state["scales"].T), "mismatch for scales"),
        (lambda state: state.update(qweights=state["qweights"].byte()), "signed"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_nothing_is_lost(change, message):
    layer = Layer()
    linear, state = linear_of(layer), linear_of(Layer(seed=1)).state_dict()
    change(state)
    with pytest.raises((RuntimeError, ValueError), match=message):
        linear.load_state_dict(state)
    assert_same(linear.packed(), layer.packed)


def test_copies_and_casts_change_nothing():
    layer = Layer()
    x, linear = layer.inputs(3), linear_of(layer, bias=torch.randn(38))
    want, other = linear(x), copy.deepcopy(linear)
    del linear
    assert torch.equal(other.half().to("cpu", torch.bfloat16)(x), want)


def test_a_layer_from_the_meta_device_can_be_filled():
    layer = Layer()
    linear = linear_of(layer).to("meta").to_empty(device="cpu")
    linear.load_state_dict(linear_of(layer).state_dict())
    assert_same(linear.packed(), layer.packed)


def test_on_a_gpu_it_calls_the_triton_kernel_with_the_wi4a16_layout(monkeypatch):
    """Fake tensors have a device and a shape but no values, so this needs no GPU."""
    gpu = pytest.importorskip("common.int4.gpu")
    layer, launches = Layer(), []
    monkeypatch.setattr(gpu, "_count_processors", lambda device: 1)
    monkeypatch.setattr(gpu, "_launch", lambda tensors, *_: launches.append(tensors))
    monkeypatch.setattr(torch.cuda, "device_of", lambda x: torch.no_grad())
    with FakeTensorMode():
        x, *packed = (
            torch.empty(t.shape, dtype=t.dtype, device="cuda")
            for t in (torch.ones(3, 200).half(), *layer.packed)
        )
        y = int4.Linear.from_packed(*packed)(x)
        with pytest.raises(ValueError, match="inputs is on cpu, but must be on cuda"):
            int4.wi4a16(torch.ones(3, 200), *packed)
    assert (y.shape, y.dtype, y.device.type) == ((3, 38), torch.float16, "cuda")
    assert [t.shape for t in launches[0]] == [t.shape for t in (x, *packed)]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_sees_one_graph_at_any_batch(backend):
    first, second = Layer(), Layer(10, 38, 32)
    model = torch.nn.Sequential(
        linear_of(first, bias=torch.ones(38)), linear_of(second)
    )
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for batch in (3,), (5,), (2, 1):
        x = first.inputs(*batch)
        assert torch.equal(compiled(x), model(x))


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
def test_tracing_and_exporting_record_the_product():
    layer = Layer()
    linear, x, other = linear_of(layer), layer.inputs(2), layer.inputs(2)
    assert torch.equal(torch.jit.trace(linear, x)(other), linear(other))
    assert torch.equal(torch.export.export(linear, (x,)).module()(other), linear(other))


def test_a_gradient_is_refused_under_torch_compile_too():
    layer = Layer()
    linear, x = linear_of(layer), layer.inputs(2).requires_grad_()
    for run in linear, torch.compile(linear, backend="aot_eager"):
        with pytest.raises(ValueError, match="inputs requires grad"):
            run(x)


def test_bad_arguments_are_named():
    linear = linear_of(Layer())
    with pytest.raises(ValueError, match=r"inputs has shape \(2, 201\)"):
        linear(torch.ones(2, 201))
    with pytest.raises(ValueError, match="out_features is 3"):
        int4.Linear(32, 3)
    with pytest.raises(ValueError, match=r"linear is a torch\.Tensor"):
        int4.Linear.from_float(torch.ones(2, 32))
    linear.bias = torch.ones(2)
    with pytest.raises(ValueError, match=r"bias has shape \(2,\)"):
        linear(torch.ones(200))
