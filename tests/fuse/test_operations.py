"""Each operation and view fuses, appears in the graph, and equals eager."""

import itertools

import pytest
import torch
from torch import randn
from torch.nn.functional import silu

from benchmarks import fuse_cases
from common import int4
from tests.fuse.running import assert_same, checked, compiled, only_graph, whole_numbers

INF, NAN = float("inf"), float("nan")
AWKWARD = [0.0, -0.0, 1, -1, 0.1, -0.1, 0.5, 2, -3, 7.5, -80, 88.5, 1e4, INF, -INF, NAN]

POINTWISE = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Pow": torch.pow,
    "Remainder": torch.remainder,
    "FloorDivide": torch.floor_divide,
    "Sqrt": lambda a, _: a.sqrt(),
    "Rsqrt": lambda a, _: a.rsqrt(),
    "Abs": lambda a, _: a.abs(),
    "Exp": lambda a, _: a.exp(),
    "Sigmoid": lambda a, _: a.sigmoid(),
    "Relu": lambda a, _: a.relu(),
    "Neg": lambda a, _: -a,
    "Sgn": lambda a, _: a.sgn(),
    "Log1p": lambda a, _: a.log1p(),
    "Silu": lambda a, _: silu(a),
    "Ge": lambda a, b: (a >= b).float(),
    "Le": lambda a, b: (a <= b).float(),
    "Gt": lambda a, b: (a > b).float(),
    "Lt": lambda a, b: (a < b).float(),
    "Eq": lambda a, b: (a == b).float(),
    "Ne": lambda a, b: (a != b).float(),
}


def all_pairs(values, dtype):
    pairs = torch.tensor(list(itertools.product(values, values)))
    return pairs.to(dtype).t().contiguous().unbind()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_pointwise_operations_on_awkward_values(dtype):
    ops = dict(POINTWISE)
    if dtype != torch.float32:
        del ops["FloorDivide"]
    graph = only_graph(
        lambda a, b: [op(a, b) for op in ops.values()], *all_pairs(AWKWARD, dtype)
    )
    assert ops.keys() <= set(graph.ops)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8])
def test_shifts_and_masks(dtype):
    def fn(a, b):
        return a << b, a >> b, a & b, a | b, a ^ b, (a >> 4) & 15, (a * b + 1).float()

    values = [0, 1, 4, 7, 8, 31, 32, 127, -1, -128, 2**31 - 1]
    graph = only_graph(fn, *all_pairs(values, dtype))
    assert {"ShiftLeft", "ShiftRight", "And", "Or", "Xor"} <= set(graph.ops)


def test_casts_round_as_eager_does_at_and_beside_every_tie():
    types = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)

    def fn(x):
        return [x.to(dtype).float() for dtype in types]

    ties = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.stack([ties * (1 + nudge) for nudge in (0, 2**-23, -(2**-23), 2**-11)])
    run, backend = compiled(fn)
    assert_same(run(x), fn(x))
    assert len(backend.kernels[0].graph.find("Cast")) == 2 * len(types)


def test_16_bit_steps_are_rounded_as_in_eager():
    def fn(a, b):
        return (a * 0.1 + b) / 3 - 0.7, a * b - a

    args = randn(2, 16, 128).bfloat16().unbind()
    run, backend = compiled(fn)
    assert_same(run(*args), fn(*args))
    assert len(backend.kernels) == 1


@pytest.mark.parametrize(
    ("fn", "node"),
    [
        (lambda x: x.sum(), "Sum"),
        (lambda x: x.sum((0, 2)), "Sum"),
        (lambda x: x.mean(1, keepdim=True), "Sum"),
        (lambda x: (-x.abs() - 1).max(), "Max"),
        (lambda x: (x.abs() + 1).min(), "Min"),
        (lambda x: x - x.amax(-1, keepdim=True), "Max"),
    ],
)
def test_reductions_over_ragged_blocks(fn, node, small_blocks):
    assert node in only_graph(fn, whole_numbers(2, 11, 130)).ops


def test_a_sum_is_broadcast_back_over_a_large_array():
    only_graph(lambda x: x - x.sum(0), whole_numbers(40, 9, 128))


def test_a_mean_is_rounded_only_at_its_end():
    x = torch.tensor([1e5, -1e5, 2049, -2048])
    only_graph(lambda x: x.mean(dtype=torch.float16), x)


def test_max_and_min_of_a_large_array_see_its_nan():
    x = randn(256, 512)
    x[3, 5] = NAN
    graph = only_graph(lambda x: (x.amax(1), x.amin(1)), x)
    assert {"Max", "Min"} <= set(graph.ops)


def test_a_long_sum_is_within_its_bound():
    x = randn(3000, 200) + 1
    run, backend = compiled(lambda x: x.sum(0))
    error = (run(x) - x.double().sum(0)).abs()
    assert (error <= 1e-5 * x.abs().sum(0)).all()
    assert "arbitrary" in backend.kernels[0].source


def test_underflow_is_that_of_eager_when_it_flushes_too():
    def fn(x):
        return x.exp() / x.exp()

    x = torch.tensor([-80.0, -90.0])
    got = compiled(fn)[0](x)
    torch.set_flush_denormal(True)
    try:
        assert_same(got, fn(x))
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("fn", "strides", "offset", "nodes"),
    [
        (lambda x, y: y + x.permute(2, 0, 1)[:3, :, :], (20, 5, 1), 0, ["Transpose"]),
        (lambda x, y: y + x.transpose(0, 1)[:3, :, :4], (20, 5, 1), 0, ["Transpose"]),
        (lambda x, y: y + x.select(0, 2)[:, 1:], (0, 5, 1), 41, ["Broadcast"]),
        (lambda x, y: y + x[1:, :, 3].unsqueeze(2), (20, 5, 0), 23, ["Broadcast"]),
        (lambda x, y: y + x[1:2, :1, 1:].squeeze(), (0, 0, 1), 21, ["Broadcast"]),
        (lambda x, y: y[:2] + x[1::2, :, 1:], (40, 5, 1), 21, []),
        (lambda x, y: y + x[0, :, :1].expand(3, 4, 4), (0, 5, 0), 0, ["Broadcast"]),
    ],
)
@pytest.mark.parametrize("of_a_result", [False, True])
def test_a_view_ends_up_in_a_load(fn, strides, offset, nodes, of_a_result):
    program = (lambda x, y: fn(-x, y)) if of_a_result else fn
    graph = only_graph(program, randn(4, 4, 5), randn(3, 4, 4))
    load = graph.find("Load")[1]
    assert (load.strides, load.offset) == (strides, offset)
    assert [node.op for node in graph.find("Transpose", "Broadcast")] == nodes


def test_a_transpose_comes_first_and_then_a_broadcast():
    y, x = randn(32, 64, 5, 56), randn(64, 32, 5, 1)
    graph = only_graph(lambda y, x: y * x.permute(1, 0, 2, 3), y, x)
    assert [(node.op, node.size) for node in graph.nodes[3:6]] == [
        ("Load", (64, 32, 5, 1)),
        ("Transpose", (32, 64, 5, 1)),
        ("Broadcast", (32, 64, 5, 56)),
    ]


def test_a_reshape_that_no_strides_describe_ends_the_kernel():
    backend = checked(lambda x, y: (x + y).flatten() * 2, randn(3, 5), randn(5))
    assert [kernel.graph.ops[-3] for kernel in backend.kernels] == ["Add", "Mul"]


@pytest.mark.parametrize("case", fuse_cases.layers(), ids=lambda case: case.name)
def test_a_layer_is_one_kernel_that_moves_each_byte_once(case):
    backend = case.checked()
    (kernel,) = backend.kernels
    results = case.eager()
    tensors = [*case.args, *(results if isinstance(results, tuple) else [results])]
    assert kernel.hbm_bytes == sum(tensor.nbytes for tensor in tensors)
    assert kernel.cycles > 0 and backend.fallbacks == []


def test_the_int4_program_reads_the_real_format():
    packed = int4.quantize(randn(6, 256), group_size=128)
    got = fuse_cases.int4_dequantize(*packed, torch.tensor([28, 24]).int())
    torch.testing.assert_close(got, int4.dequantize(*packed).bfloat16())


@pytest.mark.parametrize("case", fuse_cases.layouts()[-5:], ids=lambda case: case.name)
def test_programs_that_other_backends_get_wrong(case):
    only_graph(case.fn, *case.args)
