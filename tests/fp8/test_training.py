"""A model under what training does to it: resuming, evaluating and recomputing."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from common import fp8

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
each_kind = pytest.mark.parametrize("reentrant", [False, True])


def new_model(history_len=3):
    model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6))
    return fp8.convert(model, fp8.DelayedScaling(fp8.E4M3, history_len))


def batches(count):
    """Of very different sizes, so that the scales change at nearly every call."""
    return [torch.randn(5, 6) * 10 ** (2 * torch.rand(()) - 1) for _ in range(count)]


def train(model, optimizer, data):
    for x in data:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()


def test_resuming_continues_bit_for_bit():
    steady, resumed, data = new_model(), new_model(), batches(12)
    first, second = (torch.optim.Adam(m.parameters()) for m in (steady, resumed))
    train(steady, first, data[:5])
    torch.save([steady.state_dict(), first.state_dict()], file := io.BytesIO())
    weights, moments = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    second.load_state_dict(moments)
    train(steady, first, data[5:])
    train(resumed, second, data[5:])
    assert_same(resumed.state_dict(), steady.state_dict())


def test_state_that_does_not_fit_names_its_layer():
    with pytest.raises(RuntimeError, match=r"'0\.input_recipe'.*history_len=3"):
        new_model(history_len=4).load_state_dict(new_model().state_dict())


def test_eval_mode_and_idleness_leave_the_history_alone():
    model = new_model()
    model(torch.randn(5, 6)).sum().backward()
    fp8.sync(model)
    before = model.state_dict()
    model.eval()(1e3 * torch.randn(5, 6)).sum().backward()
    fp8.sync(model.train())
    assert_same(model.state_dict(), before)


def test_gradient_accumulation_loses_no_amax():
    layer = fp8.Linear(2, 2, recipe=fp8.DelayedScaling(fp8.E4M3, history_len=4))
    for size in (1.0, 900.0, 2.0):
        layer(torch.full((1, 2), size)).backward(torch.full((1, 2), 2 * size))
    assert layer.input_recipe.history.tolist() == [0, 1, 900, 2]
    assert layer.grad_recipe.history.tolist() == [0, 2, 1800, 4]


def one_at_a_time(run, model, data):
    for x in data:
        run(model, x).square().sum().backward()


def all_at_once(run, model, data):
    sum(run(model, x).square().sum() for x in data).backward()


def pipelined(run, model, data):
    waiting = []
    for x in data:
        waiting.append(run(model, x).square().sum())
        if len(waiting) == 3:
            waiting.pop(0).backward()


def shared_layers(run, model, data):
    for x in data:
        run(lambda x: model(3 * model(x)), run(model, x)).square().sum().backward()


def nested(run, model, data):
    def region(x):
        return model(run(model, 2 * model(x)))

    for x in data:
        run(region, x).square().sum().backward()


def twice_backward(run, model, data):
    for x in data:
        y = run(model, x)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()


def evaluated_in_between(run, model, data):
    for x in data:
        y = run(model, x)
        with torch.no_grad():
            model(7 * x)
        y.square().sum().backward()


@each_kind
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "schedule",
    [
        one_at_a_time,
        all_at_once,
        pipelined,
        shared_layers,
        nested,
        twice_backward,
        evaluated_in_between,
    ],
)
def test_recompute_gives_the_same_gradients_and_records_once(schedule, reentrant):
    start, data, outcomes = new_model(), batches(6), []
    for run in (lambda fn, x: fn(x), partial(checkpoint, use_reentrant=reentrant)):
        model = copy.deepcopy(start)
        inputs = [x.clone().requires_grad_() for x in data]
        schedule(run, model, inputs)
        for_inputs = [x.grad for x in inputs if x.grad is not None]
        outcomes.append((for_inputs, model.state_dict(), model[0].weight.grad))
    (*want, want_sum), (*got, got_sum) = outcomes
    assert_same(got, want)
    # A weight's gradient adds up those of its calls, and the order is the engine's.
    torch.testing.assert_close(got_sum, want_sum, rtol=1e-5, atol=1e-4)


@each_kind
def test_a_bare_recipe_is_replayed_too(reentrant):
    recipe, scales = fp8.DelayedScaling(fp8.E4M3), []

    def region(x):
        scales.append(recipe(x).scale.item())
        return x.square()

    for size in (448.0, 896.0):
        x = torch.tensor(size, requires_grad=True)
        checkpoint(region, x, use_reentrant=reentrant).backward()
    assert (scales, recipe.calls, recipe.scale) == ([1, 1, 1, 1], 2, 2)


@each_kind
def test_a_region_that_changes_its_mind_is_reported(reentrant):
    layers = [fp8.Linear(2, 2), fp8.Linear(2, 2)]
    x = torch.ones(2, requires_grad=True)
    y = checkpoint(lambda x: layers.pop()(x), x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="made other FP8 casts"):
        y.sum().backward()


def test_another_kind_of_checkpoint_is_refused_unless_there_is_no_state():
    def recompute_in_backward(layer):
        x = torch.ones(2, requires_grad=True)
        x.register_hook(lambda grad: layer(grad).detach())
        x.sum().backward()

    recompute_in_backward(fp8.Linear(2, 2, recipe=fp8.CurrentScaling(fp8.E4M3)))
    with pytest.raises(RuntimeError, match=r"not by torch\.utils\.checkpoint"):
        recompute_in_backward(fp8.Linear(2, 2))
