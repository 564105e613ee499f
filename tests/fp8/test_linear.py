"""One layer's numbers, and converting a model."""

import copy
import math

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from common import fp8
from common.fp8 import matmul

E4M3, E5M2 = fp8.E4M3, fp8.E5M2
RECIPES = {
    "delayed": {"recipe": fp8.DelayedScaling(E4M3, 4)},
    "current": {"recipe": fp8.CurrentScaling(E4M3)},
    "blocks": {
        "recipe": fp8.BlockScaling(E4M3, (1, 16)),
        "weight_recipe": fp8.BlockScaling(E4M3, (16, 16)),
    },
    "mx": {"recipe": fp8.MXScaling(E4M3)},
    "mixed": {"recipe": fp8.CurrentScaling(E4M3), "grad_recipe": fp8.MXScaling(E4M3)},
}
each_recipe = pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)


def results(layer, x, g):
    """The output, and the gradients of the input and of each parameter."""
    x = x.clone().requires_grad_()
    y = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], g)]


def assert_equal_but_for_summing(got, want):
    """The same products, added in f32 in another order."""
    for mine, theirs in zip(got, want, strict=True):
        atol = 1e-6 * theirs.abs().max().item()
        torch.testing.assert_close(mine, theirs.to(mine.dtype), rtol=0, atol=atol)


@each_recipe
def test_three_products_of_fp8_operands(options):
    layer = fp8.Linear(70, 45, **options)
    x, g, w = torch.randn(37, 70), torch.randn(37, 45) * 1e-6, layer.weight
    for_x, for_w, for_g = layer.children()

    def rounded(recipe, tensor):
        return recipe.fresh()(tensor).dequantize().double()

    want = [
        rounded(for_x, x) @ rounded(for_w, w).T + layer.bias,
        rounded(for_g, g) @ rounded(for_w, w.T).T,
        rounded(for_g, g.T) @ rounded(for_x, x.T).T,
        g.sum(0),
    ]
    assert_equal_but_for_summing(results(layer, x, g), want)


def test_against_torchao():
    plain = nn.Linear(64, 48)
    config = Float8LinearConfig(emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(plain), config=config)
    ours = fp8.convert(plain, fp8.CurrentScaling(E4M3))
    x, g = torch.randn(32, 64), torch.randn(32, 48) * 1e-4
    assert_equal_but_for_summing(results(ours, x, g), results(theirs, x, g))


@each_recipe
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("shape", "out"),
    [((33,), 5), ((2, 3, 4, 9), 1), ((1, 1), 3), ((0, 8), 5), ((3, 0), 2), ((3, 2), 0)],
)
@pytest.mark.parametrize("bias", [True, False])
def test_any_shape_is_close_to_a_plain_layer(options, shape, out, bias):
    plain = nn.Linear(shape[-1], out, bias)
    layer = fp8.convert(copy.deepcopy(plain), **options)
    with torch.no_grad():  # With one sign, nothing cancels and the error has a bound.
        plain.weight.uniform_(0.5, 1)
        layer.weight.copy_(plain.weight)
    x, g = 1 + torch.rand(shape), 1 + torch.rand(*shape[:-1], out)
    # E4M3 rounds by at most a 16th and E5M2 by an 8th.
    want = results(plain, x, g)
    torch.testing.assert_close(results(layer, x, g), want, rtol=0.2, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes_follow_a_plain_layer(dtype):
    for autocast in (False, True):
        x, dtypes = torch.randn(4, 8, dtype=dtype), []
        for make in (nn.Linear, fp8.Linear):
            with torch.autocast("cpu", enabled=autocast):
                got = results(make(8, 3, dtype=dtype), x, torch.ones(4, 3))
            dtypes.append([tensor.dtype for tensor in got])
        assert dtypes[0] == dtypes[1]


@each_recipe
def test_autocast_rounds_the_output_and_nothing_else(options):
    layer = fp8.Linear(40, 24, **options)
    x, g = torch.randn(9, 40), torch.randn(9, 24).bfloat16()
    y, *gradients = results(copy.deepcopy(layer), x, g.float())
    with torch.autocast("cpu"):
        got = results(layer, x, g)
    torch.testing.assert_close(got, [y.bfloat16(), *gradients], rtol=0, atol=0)


@each_recipe
def test_only_codes_and_scales_are_saved_for_backward(options):
    layer, x, saved = fp8.Linear(128, 64, **options), torch.randn(256, 128), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x.requires_grad_())
    values = x.numel() + layer.weight.numel()
    assert values < sum(tensor.nbytes for tensor in saved) <= 1.25 * values


@each_recipe
def test_frozen_operands_leave_the_other_gradient_alone(options):
    layer, x, g = fp8.Linear(40, 24, **options), torch.randn(9, 40), torch.randn(9, 24)
    _, for_x, for_w, _ = results(copy.deepcopy(layer), x, g)
    frozen = copy.deepcopy(layer).requires_grad_(False)
    layer(x).backward(g)
    frozen(x.requires_grad_()).backward(g)
    assert torch.equal(layer.weight.grad, for_w) and torch.equal(x.grad, for_x)


@each_recipe
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_overflow_shows_where_it_does_in_a_plain_layer(options, bad):
    layer, x, g = fp8.Linear(8, 4, **options), torch.randn(5, 8), torch.randn(5, 4)
    results(layer, x, g)
    x_bad, g_bad = x.clone(), g.clone()
    x_bad[1, 2] = g_bad[3, 0] = bad
    want = results(nn.Linear(8, 4), x_bad, g_bad)
    for mine, theirs in zip(results(layer, x_bad, g_bad), want, strict=True):
        assert torch.equal(mine.isfinite(), theirs.isfinite())
    assert all(tensor.isfinite().all() for tensor in results(layer, x, g))


@pytest.mark.parametrize("shape", [(32, 64, 16), (37, 70, 45), (1, 1, 1)], ids=str)
def test_the_gpu_path_as_far_as_a_cpu_can_run_it(shape, monkeypatch):
    rows, width, out = shape
    layer, shapes, scaled_mm = fp8.Linear(width, out), [], torch._scaled_mm
    x, g = torch.randn(rows, width), torch.randn(rows, out)
    want = results(copy.deepcopy(layer), x, g)

    def checked(*operands, out_dtype):
        # On meta tensors PyTorch applies CUDA's rules for strides and alignment.
        on_meta = scaled_mm(*(t.to("meta") for t in operands), out_dtype=out_dtype)
        shapes.append(on_meta.shape)
        return scaled_mm(*operands, out_dtype=out_dtype)

    monkeypatch.setattr(matmul, "has_fp8_units", lambda device: True)
    monkeypatch.setattr(torch, "_scaled_mm", checked)
    assert_equal_but_for_summing(results(layer, x, g), want)
    assert len(shapes) == 3
    results(layer, x[:0], g[:0])
    results(fp8.Linear(width, out, recipe=fp8.CurrentScaling(E5M2)), x, g)
    results(fp8.Linear(width, out, recipe=fp8.MXScaling(E4M3)), x, g)
    assert len(shapes) == 3, "the GPU has no kernel for these"


def test_a_compiled_model_gives_the_same_numbers():
    model = fp8.convert(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)))
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager")
    for size in (1, 5, 2):
        x, g = size * torch.randn(4, 8), torch.randn(4, 3)
        want = results(model, x, g)
        torch.testing.assert_close(results(compiled, x, g), want, rtol=0, atol=0)


def test_convert_keeps_parameters_hooks_sharing_and_mode():
    shared, head, calls = nn.Linear(4, 4), nn.Linear(4, 4), []
    attention = nn.MultiheadAttention(4, 1)
    model = nn.Sequential(shared, nn.Sequential(head), shared, attention).eval()
    shared.register_forward_hook(lambda *_: calls.append("hook"))
    parameters, saved = list(model.parameters()), model.state_dict()

    assert fp8.convert(model, skip=["1"]) is model
    assert [m for m in model.modules() if isinstance(m, fp8.Linear)] == [shared]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not model.load_state_dict(saved, strict=False).unexpected_keys
    model[:3](torch.ones(4))
    assert (calls, shared.input_recipe.calls) == (["hook", "hook"], 0)
    assert [r.format for r in shared.children()] == [E4M3, E4M3, E5M2]


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"skip": "lm_head"}, ValueError, "skip holds 'lm_head'"),
        ({"skip": ["0"]}, ValueError, "no torch.nn.Linear left"),
        ({"recipe": "delayed"}, TypeError, "recipe must be an object"),
        ({"grad_recipe": fp8.CurrentScaling}, TypeError, "recipe must be an object"),
    ],
)
def test_a_refused_conversion_changes_nothing(options, error, says):
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(error, match=says):
        fp8.convert(model, **options)
    assert type(model[0]) is nn.Linear


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"shape \(2, 5\), but .* in_features=4"):
        fp8.Linear(4, 3)(torch.ones(2, 5))


@pytest.mark.parametrize("bias", [True, False])
def test_the_output_may_be_changed_in_place(bias):
    layer, x = fp8.Linear(4, 3, bias), torch.randn(2, 5, 4)
    want = results(nn.Sequential(copy.deepcopy(layer), nn.ReLU()), x, x[..., :3])
    got = results(nn.Sequential(layer, nn.ReLU(inplace=True)), x, x[..., :3])
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("padding", [None, torch.tensor([[False, False, True]])])
def test_pytorchs_encoder_stays_in_fp8_for_inference(padding):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, num_layers=1)
    fp8.convert(model, fp8.CurrentScaling(fp8.E4M3))
    x = torch.randn(1, 3, 16)
    want = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        got = model.eval()(x, src_key_padding_mask=padding)
    torch.testing.assert_close(got, want)
