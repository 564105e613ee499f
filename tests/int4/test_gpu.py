"""The Triton kernels against float64: in the interpreter, and on a GPU if there is one.

Triton chooses between interpreting and compiling as it is imported, which another test
may already have caused. So the interpreter has a process of its own.
"""

import copy
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from common import int4
from tests.int4.oracle import Layer, weight_of

pytest.importorskip("triton", reason="Triton exists only for Linux")

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def call(*args, **options):
    from common.int4 import gpu

    return gpu.matmul(*args, **options)


@pytest.fixture(scope="module")
def interpreter():
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(os.getpid).result()  # The process starts now.
        yield lambda fn, *args, **options: pool.submit(fn, *args, **options).result()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=needs_cuda)])
def matmul(request):
    """`gpu.matmul`, from CPU tensors to a CPU tensor."""

    def on_gpu(*args, **options):
        moved = [to_gpu(arg) if torch.is_tensor(arg) else arg for arg in args]
        return call(*moved, **options).cpu()

    if request.param == "cuda":
        return on_gpu
    run = request.getfixturevalue("interpreter")
    return lambda *args, **options: run(call, *args, **options)


def to_gpu(tensor):
    """Unlike `.cuda()`, this keeps gaps and offsets."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).cuda()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def assert_product(layer, got, inputs):
    """`got` is the true product, but for f32 sums and one rounding to its dtype."""
    x = inputs.double().numpy()
    want = x @ weight_of(*layer.packed, layer.group).T
    assert (got.dtype, got.shape) == (inputs.dtype, want.shape)
    # Codes and zero points are summed apart, so the error follows the sizes of both.
    sizes = layer.scales.double().abs() * (8 + layer.zeros.double().abs())
    summing = 2e-6 * np.abs(x) @ sizes.numpy()[np.arange(layer.width) // layer.group]
    info = torch.finfo(got.dtype)
    rounding = info.eps / 2 * np.maximum(np.abs(want), info.tiny)
    assert (np.abs(got.double().numpy() - want) <= summing + rounding).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [1, 2, 9, 17, 33, 70])
@pytest.mark.parametrize("width", [200, 1100], ids=["whole", "split"])
def test_every_tile_with_every_edge_ragged(matmul, dtype, batch, width):
    layer = Layer(out=134 if width == 200 else 6, width=width, group=128)
    x = layer.inputs(batch, dtype=dtype)
    assert_product(layer, matmul(x, *layer.packed, 128), x)


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(matmul, seed):
    rng = random.Random(seed)
    width = rng.choice([1, 31, 128, 576, 960, 1024, rng.randrange(1, 1500)])
    group = rng.choice([32, 64, 128, 256, 512, width])
    layer = Layer(rng.choice([2, 30, 64, 66]), width, group, seed)
    layer.scales = layer.scales.to(rng.choice([*DTYPES, torch.float64]))
    layer.zeros = layer.zeros.to(rng.choice([*DTYPES, torch.float64]))
    batch = rng.choice([1, 1, 3, 8, 16])
    x = layer.inputs(batch, dtype=rng.choice(DTYPES))
    gemv = batch == 1 and rng.random() < 0.5
    got = matmul(x, *layer.packed, rng.choice([-1, group]), gemv=gemv)
    assert_product(layer, got, x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_byte_is_read_exactly(matmul, dtype):
    codes = torch.cartesian_prod(torch.arange(-8, 8), torch.arange(-8, 8))
    weight = codes.view(16, 16, 2).transpose(1, 2).reshape(32, 16)
    packed = int4.pack(weight), torch.ones(1, 32), torch.zeros(1, 32)
    identity = torch.eye(16, dtype=dtype)
    assert torch.equal(matmul(identity, *packed), weight.T.to(dtype))
    assert torch.equal(matmul(identity[5], *packed, gemv=True), weight[:, 5].to(dtype))


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3)])
def test_any_leading_axes(matmul, batch):
    layer = Layer()
    x = layer.inputs(*batch)
    assert_product(layer, matmul(x, *layer.packed), x)


def test_strided_and_unaligned_tensors(matmul):
    layer = Layer(width=256)
    x = layer.inputs(3, 4, dtype=torch.float16).transpose(0, 1)[:, ::2]
    turned = [tensor.T.contiguous().T for tensor in layer.packed]
    assert_product(layer, matmul(x, *turned), x)
    shifted = [t.flatten().repeat(2).roll(1)[1:][: t.numel()] for t in layer.packed]
    shifted = [new.view_as(old) for new, old in zip(shifted, layer.packed, strict=True)]
    assert_product(layer, matmul(x, *shifted), x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_row_spoils_no_other(matmul, bad):
    layer = Layer(width=1100)
    x = layer.inputs(3, dtype=torch.float16)
    x[1, 0] = bad  # Just past the ragged end of row 0.
    got = matmul(x, *layer.packed)
    assert not got[1].isfinite().any()
    assert_product(layer, got[::2], x[::2])


@pytest.mark.parametrize("gemv", [False, True])
def test_sums_may_pass_the_largest_fp16(matmul, gemv):
    """Each half of the row sums to 215 million, in a part of its own."""
    x = torch.full((1, 1024), 60_000, dtype=torch.float16)
    x[0, 512:] *= -1
    x[0, 0] = 59_968
    packed = int4.pack(torch.full((2, 1024), 7)), torch.ones(8, 2), torch.zeros(8, 2)
    assert matmul(x, *packed, gemv=gemv).tolist() == [[-224, -224]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tiny_inputs_keep_their_precision(matmul, dtype):
    layer = Layer()
    x = layer.inputs(2, dtype=dtype) * 1e-25
    assert_product(layer, matmul(x, *layer.packed), x)


def test_bad_arguments_are_named(matmul):
    layer = Layer()
    x, (qweights, scales, zeros) = layer.inputs(2), layer.packed
    for arguments, message in [
        ((x[:, 1:], qweights, scales, zeros), r"must be \(\.\.\., 200\)"),
        ((x.double(), qweights, scales, zeros), "inputs has dtype torch.float64"),
        ((x.clone().requires_grad_(), qweights, scales, zeros), "requires grad"),
        ((x, qweights.view(torch.uint8), scales, zeros), "codes are signed"),
        ((x, qweights, scales.T, zeros), "scales.T"),
        ((x, qweights, scales, zeros, 128), "group_size=128"),
    ]:
        with pytest.raises(ValueError, match=message):
            matmul(*arguments)
    with pytest.raises(ValueError, match="takes one row"):
        matmul(x, *layer.packed, gemv=True)


@needs_cuda
@pytest.mark.parametrize("batch", [1, 16, 200])
def test_wi4a16_takes_cuda_tensors_and_repeats_itself(batch):
    layer = Layer(out=1024, width=4096, group=128)
    x = layer.inputs(batch, dtype=torch.bfloat16)
    on_gpu = [tensor.cuda() for tensor in (x, *layer.packed)]
    got = int4.wi4a16(*on_gpu)
    assert_product(layer, got.cpu(), x)
    assert torch.equal(int4.wi4a16(*on_gpu, output=torch.empty_like(got)), got)
    with pytest.raises(ValueError, match="cpu"):
        int4.wi4a16(on_gpu[0], *layer.packed)


@needs_cuda
def test_a_layer_goes_to_the_gpu_and_back():
    layer = Layer()
    x, linear = layer.inputs(3), int4.Linear.from_packed(*layer.packed)
    before, state = linear(x), copy.deepcopy(linear.state_dict())
    assert_product(layer, linear.to("cuda")(x.cuda()).cpu(), x)
    torch.testing.assert_close(linear.state_dict(), state, check_device=False)
    assert torch.equal(linear.to("cpu")(x), before)
