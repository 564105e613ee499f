"""What falls back and why, and rules of the user's own."""

import pytest
import torch
from torch import randn

from common import fuse, tpu
from common.fuse import whitelist
from tests.fuse.running import assert_same, checked, compiled, only_graph

aten = torch.ops.aten


def with_rule(*args, **kwargs):
    return [*fuse.WHITELIST, fuse.Rule(*args, **kwargs)]


@pytest.mark.parametrize(
    ("fn", "x", "reason"),
    [
        (lambda x: x.cumsum(0), torch.ones(3), "not in the whitelist"),
        (lambda x: x + 1e-12, torch.ones(3).double(), "float64 to float64"),
        (lambda x: x + 1, torch.tensor([2**40]), "int64 to int64"),
        (lambda x: x.sum(), torch.tensor([2**30] * 4).int(), "int32 to int64"),
        (lambda x: x.int(), torch.tensor([-1.5]), "float32 to int32"),
        (lambda x: x.add(x, alpha=3), torch.ones(3), "`alpha`"),
        (lambda x: x**3, torch.ones(3) * 2, "these arguments"),
        (lambda x: x > 300, torch.ones(3).to(torch.int8), "300 does not fit"),
        (lambda x: x * (2**62 + 2**38 + 1), torch.ones(3), "does not fit"),
        (lambda x: x * 1e30, torch.tensor([1e-40]), "subnormal"),
        (lambda x: torch.add(2.0, 3.0), torch.ones(3), "plain numbers"),
    ],
)
def test_a_fallback_is_exact_and_has_a_reason(fn, x, reason):
    run, backend = compiled(fn)
    assert_same(run(x), fn(x))
    assert reason in str(*backend.fallbacks) and backend.kernels == []


def test_kernels_form_on_both_sides_of_a_fallback():
    backend = checked(lambda x: (x * 2 + 1).flip(0).exp(), randn(5))
    assert [fallback.op for fallback in backend.fallbacks] == ["aten.flip.default"]
    assert [kernel.graph.ops[-3] for kernel in backend.kernels] == ["Add", "Exp"]


@pytest.mark.parametrize(
    ("chip", "fuses"), [("v4", False), ("v5e", True), ("v6e", True), (None, True)]
)
def test_fp8_waits_for_v5e(chip, fuses):
    backend = checked(lambda x: (x * 2).to(torch.float8_e5m2), randn(9), chip=chip)
    assert ("Cast" in backend.kernels[0].graph.ops) == fuses
    reasons = [] if fuses else ["it needs v5e or newer, and the chip is v4"]
    assert [fallback.reason for fallback in backend.fallbacks] == reasons


def test_a_new_rule_reaches_mosaic():
    rules = with_rule(aten.tanh.default, "Tanh", "jnp.tanh({0})")
    (kernel,) = checked(lambda x: x.tanh() * 2, randn(9), rules=rules).kernels
    assert "math.tanh" in tpu.listing(kernel.function, *kernel.shapes)


def test_a_new_test_of_one_operand_sees_its_value():
    rules = with_rule(aten.isnan.default, "IsNan", "{0} != {0}", outputs=whitelist.BOOL)
    x = torch.tensor([1.0, torch.nan, 0.0])
    assert "IsNan" in only_graph(torch.isnan, x, rules=rules).ops


def test_a_rule_that_does_not_lower_falls_back_alone():
    rules = with_rule(aten.atan.default, "Atan", "jnp.arctan({0})")
    backend = checked(lambda x: (x * 2).atan() + 1, randn(9), rules=rules)
    (fallback,) = backend.fallbacks
    assert fallback.op == "aten.atan.default" and "Mosaic" in fallback.reason
    assert [kernel.graph.ops[-3] for kernel in backend.kernels] == ["Mul", "Add"]


def test_depth_1_turns_fusion_off():
    backend = checked(lambda x: (-x).exp(), randn(9), depth=1)
    assert [kernel.graph.ops[2] for kernel in backend.kernels] == ["Neg", "Exp"]


def test_other_compilations_are_left_alone():
    def fn(x):
        return x + 1

    config = torch._dynamo.config.get_config_copy()
    run, backend = compiled(fn)
    run(randn(3))
    torch.compile(fn, backend="aot_eager")(randn(4))
    assert len(backend.kernels) == 1
    assert torch._dynamo.config.get_config_copy() == config


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: fuse.Backend(chip="v9"), "one of v4, v5e"),
        (lambda: fuse.Backend(depth=0), "from 1 to 64"),
        (lambda: fuse.Backend(rules=["add"]), "fuse.Rule"),
        (lambda: fuse.Backend(dump_dir=__file__), "not a folder"),
        (lambda: fuse.Rule(aten.tanh, "Tanh", "{0}"), "one overload"),
        (lambda: fuse.Rule(aten.tanh.default, "A\nimport os", "{0}"), "name is"),
        (lambda: fuse.Rule(aten.tanh.default, "Load", "{0}"), "name is"),
        (lambda: fuse.Rule(aten.tanh.default, "Tanh"), "formula is"),
        (lambda: fuse.Rule(aten.tanh.default, "Tanh", "{0}", since="5"), "one of v4"),
    ],
)
def test_bad_arguments(make, says):
    with pytest.raises(ValueError, match=says):
        make()
