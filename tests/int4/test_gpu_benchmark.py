"""The GPU benchmark's own logic, on small layers, with the CPU standing in."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks import bench_gpu, report
from common import int4

CPU = torch.device("cpu")


@pytest.fixture
def on_cpu(monkeypatch):
    def repack(pairs, inner_k_tiles):
        """In the order of nibbles that torchao gives the CUDA operator."""
        codes = torch.stack((pairs >> 4, pairs & 15), dim=-1).flatten(1)
        return torch._convert_weight_to_int4pack_for_cpu(codes.int(), inner_k_tiles)

    def two_milliseconds(run, **options):
        run()
        return 2.0

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", repack)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    testing = SimpleNamespace(do_bench_cudagraph=two_milliseconds)
    monkeypatch.setitem(sys.modules, "triton.testing", testing)
    for name, value in {
        "INT4_LAYERS": [(64, 256)],
        "INT4_BATCHES": [3],
        "FP8_WIDTHS": [64],
        "FP8_BATCH": 48,
        "COLD_BYTES": 64 * 256 * 2,  # One copy in bf16, and four in int4.
    }.items():
        monkeypatch.setattr(bench_gpu, name, value)


def test_int4_is_checked_and_timed_for_each_copy(on_cpu):
    in_graph = bench_gpu.int4_paragraphs(CPU)[1]
    assert "| 64 x 256 | 3 | 500.0 | 2,000.0 (4.00) | 500.0 (1.00) |" in in_graph


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_wrong_product_is_not_timed(on_cpu, monkeypatch, factor):
    monkeypatch.setattr(int4, "wi4a16", lambda *args: factor * int4.ref_wi4a16(*args))
    with pytest.raises(RuntimeError, match="`wi4a16` at batch 3 is"):
        bench_gpu.int4_paragraphs(CPU)


def test_fp8_is_timed_only_where_it_exists(on_cpu, monkeypatch):
    assert "was not timed" in bench_gpu.fp8_paragraphs(CPU)[0]
    monkeypatch.setattr(bench_gpu, "has_fp8_units", lambda device: True)
    table = bench_gpu.fp8_paragraphs(CPU)[1]
    assert "| 64 x 64 | forward |" in table
    assert "| 64 x 64 | both |" in table


def test_the_cuda_operators_accept_our_shapes_and_dtypes(monkeypatch):
    monkeypatch.setattr(int4, "unpack", lambda q: q.repeat(2, 1))
    with FakeTensorMode():
        scales, x = torch.empty(8, 64), torch.empty(3, 1024, dtype=torch.bfloat16)
        packed = torch.empty(32, 1024, dtype=torch.int8), scales, scales
        peer = bench_gpu.pytorch_int4(packed, CPU)
        assert peer.multiply(x, *peer.weight).shape == (3, 64)


@pytest.mark.parametrize(
    ("available", "reason"), [(False, "no NVIDIA GPU"), (True, "Tesla T4 is older")]
)
def test_with_no_fit_gpu_it_says_so_and_writes_nothing(
    available, reason, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    bench_gpu.main()
    (sentence,) = capsys.readouterr().out.splitlines()
    assert reason in sentence
    assert not any(tmp_path.iterdir())
