"""What can be known of the compiled kernels with no GPU to run them on."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.int4.oracle import NIBBLES, Layer

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")

from triton.backends.compiler import GPUTarget  # noqa: E402

from common.int4 import gpu, gpu_kernels  # noqa: E402

SHARED_BYTES = 99 * 1024  # The least that a GPU from Ampere on allows a program.


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Gives the kernels that `gpu.matmul` would launch, with their grids, by name."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    launches, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        assert f".target sm_{request.param}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES
        launches[kernel.name] = SimpleNamespace(grid=grid, ptx=kernel.asm["ptx"])

    def launch(batch, dtype, out=8192, width=8192, group=128):
        x = torch.empty(batch, width, dtype=dtype)
        qweights = torch.empty(out // 2, width, dtype=torch.int8)
        scales = torch.empty(-(-width // group), out)
        gpu.matmul(x, qweights, scales, scales, group)
        return launches

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(gpu, "_count_processors", lambda device: 132)
    return launch


@pytest.mark.parametrize(
    ("batch", "dtype", "name"),
    [
        (1, torch.bfloat16, "bf16"),
        (16, torch.float16, "f16"),
        (32, torch.bfloat16, "bf16"),
        (512, torch.bfloat16, "bf16"),
    ],
)
def test_16_bits_use_tensor_cores_with_f32_sums(compiled, batch, dtype, name):
    launches = compiled(batch, dtype)
    ptx = launches["gemm"].ptx
    assert re.search(rf"mma\S*\.f32\.{name}\.{name}", ptx)
    assert "cp.async" in ptx, "loads are not prefetched"
    assert not re.search(r"cvt\.rn\.\w+\.s(8|16|32)", ptx), "codes are converted slowly"
    tiles, parts = launches["gemm"].grid
    assert tiles * parts >= 2 * 132
    assert ("add_parts" in launches) == (parts > 1) == (batch <= 32)


@pytest.mark.parametrize(("batch", "name"), [(1, "gemv"), (5, "gemm")])
def test_f32_is_not_rounded_for_tensor_cores(compiled, batch, name):
    ptx = compiled(batch, torch.float32)[name].ptx
    assert "fma.rn.f32" in ptx
    assert not re.search(r"mma\.sync|wgmma\.|tf32", ptx)


@pytest.mark.parametrize(
    ("batch", "dtype", "out", "width", "group"),
    [
        (3, torch.bfloat16, 38, 201, 32),
        (1, torch.float32, 2, 1, 1),
        (40, torch.float16, 130, 576, 576),
    ],
)
def test_ragged_layers_compile(compiled, batch, dtype, out, width, group):
    assert compiled(batch, dtype, out, width, group)


def evaluate(ptx, word):
    """The four results of the unpacking, by PTX's definitions of its instructions."""
    values = {"$4": word}
    for name, operands in re.findall(r"^ *(\w+)\.b32 (.*);", ptx, re.M):
        target, *sources = operands.split(", ")
        a, b, *rest = (values[s] if s in values else int(s, 0) for s in sources)
        if name == "shr":
            values[target] = a >> b
        elif name == "prmt":
            pool = (b << 32 | a).to_bytes(8, "little")
            picked = bytes(pool[rest[0] >> 4 * i & 15] for i in range(4))
            values[target] = int.from_bytes(picked, "little")
        else:
            assert name == "lop3"
            c, table = rest
            cases = [
                (a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1) for i in range(32)
            ]
            values[target] = sum((table >> n & 1) << i for i, n in enumerate(cases))
    return np.array([values[f"${i}"] for i in range(4)], np.uint32)


@pytest.mark.parametrize(
    ("ptx", "offset", "dtype"),
    [
        (gpu_kernels.UNPACK_BF16, gpu_kernels.OFFSET_BF16, torch.bfloat16),
        (gpu_kernels.UNPACK_FP16, gpu_kernels.OFFSET_FP16, torch.float16),
    ],
    ids=["bf16", "fp16"],
)
def test_the_ptx_unpacks_every_byte_in_every_place(ptx, offset, dtype):
    """The interpreter skips these lines, so they are evaluated here."""
    rng = np.random.default_rng(0)
    for four in np.stack([rng.permutation(256) for _ in range(4)], axis=1):
        word = int.from_bytes(bytes(four.tolist()), "little")
        got = torch.from_numpy(evaluate(ptx.value, word)).view(dtype) - offset.value
        assert got.tolist() == [*NIBBLES[four % 16], *NIBBLES[four // 16]]


def test_cpu_tensors_need_the_interpreter():
    layer = Layer()
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        gpu.matmul(layer.inputs(2), *layer.packed)


def test_an_old_gpu_is_refused_by_name(monkeypatch):
    t4 = SimpleNamespace(name="Tesla T4", major=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: t4)
    with pytest.raises(ValueError, match=r"Tesla T4.* 8\.0"):
        gpu._count_processors(torch.device("cuda"))
