"""What training scripts do around a model: samplers, distributions, schedules and buffers of their own."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from beside import Pair
from torch import distributions, nn, optim
from torch.testing import assert_close

import hotloop


def results_of(function, *inputs):
    anchor = torch.ones(1, requires_grad=True)
    step = hotloop.compile(lambda *own: (anchor.sum(), function(*own)), optim.SGD([anchor]))
    results = step(*inputs)[1]
    step.synchronize()
    return results


def test_noise_scheduler_keeps_its_table_and_is_read_anew():
    scheduler, model = pytest.importorskip("diffusers").DDPMScheduler(), nn.Linear(4, 4)
    pair = Pair(model, lambda model, x, times: model(scheduler.add_noise(x, x.flip(0), times)).square().mean())
    table, batch = scheduler.alphas_cumprod, (torch.randn(2, 4), torch.tensor([3, 700]))
    pair.train(*batch)
    assert scheduler.alphas_cumprod is table
    scheduler.alphas_cumprod = table / 2
    pair.train(*batch)


def test_values_behind_a_library_method_or_a_string_are_not_frozen():
    model, x, settings = nn.Linear(4, 4), torch.randn(3, 4), type("Settings", (), {})()
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)

    def loss(x):
        return model(x).sum() * schedule.get_last_lr()[0] * getattr(settings, "weight", 1)

    step = hotloop.compile(loss, optimizer)
    for change in step.synchronize, schedule.step, lambda: setattr(settings, "weight", 3):
        change()
        expected = loss(x)
        assert_close(step(x), expected)


def test_tensor_that_is_assigned_to_its_own_name(traces):
    def loss(model, x):
        model.calls += 1
        return model(x).sum() * model.calls

    model = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model.register_buffer("calls", torch.zeros(()))
    Pair(model, loss).train(torch.randn(3, 4), steps=3)
    assert len(traces) == 1


def test_distributions_check_their_arguments_in_each_step():
    def loss(model, x, scale, choices):
        # Any use of torch.compile turns the default off.
        normal = distributions.Normal(model(x), scale, validate_args=True)
        divergence = distributions.kl_divergence(normal, distributions.Normal(0.0, 1.0))
        return divergence.mean() - distributions.Categorical(logits=normal.mean).log_prob(choices).mean()

    pair, x, choices = Pair(nn.Linear(4, 4), loss), torch.randn(2, 4), torch.tensor([0, 3])
    pair.train(x, torch.ones(4), choices)
    with pytest.raises(hotloop.DataError, match="a check on a tensor's values failed at .*test_recipes.py"):
        # The loss would be finite.
        pair.step(x, -torch.ones(4), choices)
        pair.step.synchronize()
    pair.train(x, torch.ones(4), choices)


def test_results_that_share_an_operands_memory():
    def loss(model, x):
        hidden = model(x)
        kept, turned = F.dropout(hidden, 0.5, training=False), torch.einsum("ij->ji", hidden)
        _, same = torch.broadcast_tensors(x[0], hidden)
        kept += 1
        same[0] *= 2
        return (hidden * turned.T).mean()

    Pair(nn.Linear(4, 4), loss).train(torch.randn(3, 4))


def test_small_calls():
    def loss(model, x):
        scores = (model(x) @ model(x).T).fill_diagonal_(-9.0).to(torch.promote_types(x.dtype, torch.int64))
        resized = F.interpolate(scores[None, None], scale_factor=(0.7, 1.3), mode="bicubic", antialias=True)
        identity = torch.eye(6, out=torch.empty_like(scores))
        return resized.square().mean() + (scores * identity * copy.deepcopy(x).sum()).cos().mean()

    Pair(nn.Linear(4, 4), loss).train(torch.randn(6, 4))


@pytest.mark.parametrize("descending", [False, True])
def test_integers_sort_exactly_and_stably(descending):
    x = torch.randint(-2, 3, (3, 2, 40)) * torch.tensor([1, 1 << 24, 1 << 61]).view(3, 1, 1)
    x = x.sum(0)
    assert_close(
        results_of(lambda x: tuple(x.sort(descending=descending, stable=True)), x), x.sort(descending=descending, stable=True)
    )


def test_samplers():
    def draw(weights):
        return (
            torch.multinomial(weights, 4000, replacement=True),
            torch.multinomial(weights.expand(4000, 4), 3),
            torch.randperm(50),
            torch.normal(weights.expand(4000, 4), 2.0),
            torch.randint_like(weights.expand(100, 4), 2, 5),
        )

    weights = torch.tensor([1.0, 0.0, 6.0, 3.0])
    repeated, distinct, order, normal, integers = results_of(draw, weights)
    for drawn in repeated, distinct[:, 0]:
        assert_close(drawn.bincount() / 4000, weights / 10, rtol=0.15, atol=0)
    assert (distinct.sort().values == torch.tensor([0, 2, 3])).all()
    assert order.tolist() != sorted(order.tolist()) == list(range(50))
    assert_close(torch.std_mean(normal, 0), (torch.full((4,), 2.0), weights), rtol=0, atol=0.15)
    assert integers.unique().tolist() == [2, 3, 4]
    with pytest.raises(hotloop.DataError, match="the weights of multinomial"):
        results_of(lambda x: x.multinomial(1), torch.tensor([1.0, math.nan]))
