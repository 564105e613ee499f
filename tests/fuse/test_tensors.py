"""Mutation, aliasing, offsets, changing shapes and backward."""

import pytest
import torch
from torch import randn
from torch.autograd import forward_ad

from benchmarks.fuse_cases import rms_norm
from tests.fuse.running import assert_same, checked, compiled, only_graph, whole_numbers


def add_to_columns(a, b):
    a[:, 1:3] += 1
    return a * b


def read_then_overwrite(a, b):
    before = a * 2
    a.mul_(b)
    return before + a


def swap_through_a_view(a, b):
    view = a.t()
    view.sub_(b)
    return view, a + 1


@pytest.mark.parametrize(
    "fn", [add_to_columns, read_then_overwrite, swap_through_a_view]
)
def test_mutation(fn):
    a, b = randn(4, 4), randn(4, 4)
    ours, theirs = a.clone(), a.clone()
    run, backend = compiled(fn)
    assert_same((run(ours, b), ours), (fn(theirs, b), theirs))
    assert backend.kernels


@pytest.mark.parametrize("apart_at_first", [False, True])
def test_a_changed_input_that_overlaps_another(apart_at_first):
    def fn(a, b):
        a.add_(1)
        return a * b

    run, backend = compiled(fn)
    if apart_at_first:
        run(randn(5), randn(5))
    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    assert_same((run(ours[:5], ours[2:7]), ours), (fn(theirs[:5], theirs[2:7]), theirs))
    assert "share memory" in backend.fallbacks[-1].reason


def test_results_alias_as_in_eager():
    def fn(x):
        y = x + 1
        return y, y.t()[1], x[1:], x + 1, x.clone()

    def after_writes(fn):
        x = torch.arange(6.0).view(2, 3)
        results = fn(x)
        results[0].mul_(10)
        x.neg_()
        return results

    assert_same(after_writes(compiled(fn)[0]), after_writes(fn))


def test_a_result_has_the_strides_of_eager():
    x = randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert compiled(lambda x: x * 2)[0](x).stride() == (x * 2).stride()


def test_a_view_that_was_traced_on_other_strides():
    @torch.library.custom_op("fuse_tests::by_columns", mutates_args=())
    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    by_columns.register_fake(torch.empty_like)
    assert checked(lambda x: (by_columns(x) + 1).flatten() * 2, randn(3, 5)).kernels


def test_each_call_reads_at_its_own_storage_offset():
    def fn(x):
        return x[1:] * 2, x[2:]

    memory = torch.arange(20.0)
    run, backend = compiled(fn)
    for start in (3, 0, 11):
        assert_same(run(memory[start : start + 6]), fn(memory[start : start + 6]))
    assert len(backend.kernels) == 1


def test_as_strided_on_a_stepped_slice():
    backend = checked(lambda x: (x + 1)[1::2].as_strided((2, 2), (3, 1)) * 2, randn(12))
    assert "memory directly" in backend.fallbacks[0].reason


@pytest.mark.parametrize("traced_at", [0, 2])
def test_an_operation_that_is_as_strided_inside(traced_at):
    def fn(x):
        return x.fill_diagonal_(0) * 2

    ours, theirs, (run, _) = torch.ones(3, 4, 4), torch.ones(3, 4, 4), compiled(fn)
    for row in (traced_at, 1):
        assert_same((run(ours[row]), ours), (fn(theirs[row]), theirs))


def test_a_sum_over_transposed_and_expanded_inputs():
    def fn(a, b):
        return (a.t() + b.expand(5, 3)).sum(0), b.expand(5, 3).sum(0)

    assert checked(fn, whole_numbers(3, 5), whole_numbers(1, 3)).fallbacks == []


def test_empty_tensors():
    backend = checked(
        lambda x, y: (x + 1, x.sum(0), (y * 2)[:0]), randn(0, 3), randn(3)
    )
    assert {fallback.reason for fallback in backend.fallbacks} == {"an input is empty"}


def test_tensors_of_rank_0():
    assert "Sum" not in only_graph(lambda a, b: (a * b).sum(), randn(()), randn(())).ops


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes_and_numbers(dynamic):
    def fn(x, factor):
        return (x * factor).sum(1) + x.shape[1]

    run, backend = compiled(fn, dynamic)
    for shape, factor in [((3, 5), 0.5), ((9, 2), 0.25), ((9, 2), -3.0)]:
        x = whole_numbers(*shape)
        assert_same(run(x, factor), fn(x, factor))
    assert sum("Sum" in kernel.graph.ops for kernel in backend.kernels) >= 2


def test_backward():
    args = randn(5, 40, requires_grad=True), randn(40, requires_grad=True)
    run, backend = compiled(rms_norm)
    result, seed = run(*args), randn(5, 40)
    forward_kernels = len(backend.kernels)
    torch.testing.assert_close(
        torch.autograd.grad(result, args, seed),
        torch.autograd.grad(rms_norm(*args), args, seed),
    )
    assert len(backend.kernels) > forward_kernels > 0


def test_a_second_derivative_is_refused_and_not_taken_for_zero():
    run, _ = compiled(lambda x: (x * 2).exp().sum())
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.functional.hessian(run, randn(3))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_other_kinds_of_derivative():
    def derivatives(fn):
        x = torch.arange(3.0)
        with forward_ad.dual_level():
            result = fn(forward_ad.make_dual(x, torch.ones(3)))
            tangent = forward_ad.unpack_dual(result).tangent
        return tangent, torch.autograd.functional.jacobian(fn, x, vectorize=True)

    def fn(x):
        return x * x

    assert_same(derivatives(compiled(fn)[0]), derivatives(fn))


def test_a_module_with_random_numbers_and_running_statistics():
    def step(compile):
        torch.manual_seed(1)
        layers = [torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.SiLU()]
        model = torch.nn.Sequential(*layers, torch.nn.Dropout())
        return compile(model)(randn(8, 6)), model.state_dict()

    torch.testing.assert_close(step(lambda m: compiled(m)[0]), step(lambda m: m))


def test_views_of_views_do_not_multiply_the_loads():
    def fn(x):
        for _ in range(8):
            x = x[::2] + x[1::2]
        return x

    kernels = checked(fn, randn(512)).kernels
    assert [len(kernel.graph.find("Load")) for kernel in kernels] == [32, 8]


def test_a_chain_longer_than_one_kernel_holds():
    def fn(x):
        for _ in range(130):
            x = x + 1
        return x

    backend = checked(fn, randn(3))
    assert [len(kernel.graph.find("Add")) for kernel in backend.kernels] == [64, 2]
