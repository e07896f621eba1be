"""What Hotloop lacks is named, and nothing is changed."""

import copy
import functools
import inspect
import itertools
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import hotloop

STATISTIC = torch.ones(4)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Odd(nn.Module):
    def forward(self, x):
        x = torch.lgamma(x)
        if x.sum() > 0:
            x = x * 2
        x = Reverse.apply(x)
        return x + x[x > 0].sum()


def test_one_exception_names_everything_with_its_place():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Odd(), nn.Tanh())
    model[3].register_forward_hook(lambda *_: None)
    before, optimizer = copy.deepcopy(model.state_dict()), optim.RMSprop(model.parameters())
    with pytest.raises(hotloop.UnsupportedError) as raised:
        hotloop.compile(lambda x: model(x).sum(), optimizer)(torch.randn(3, 4))
    first, lines = inspect.getsourcelines(Odd.forward)[1], str(raised.value).splitlines()
    for what, offset in ("aten.lgamma", 1), ("a branch", 2), ("Reverse", 4), ("shape depends on data", 5):
        assert any(what in line and f"in model.2, {__file__}:{first + offset})" in line for line in lines), (what, lines)
    assert any("forward hook (in model.3" in line for line in lines) and any("RMSprop" in line for line in lines)
    assert len(lines) == 7
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def counting(model, x):
    model.calls += 1
    return model(x).sum()


def caching(model, x):
    model.calls = model(x)
    return model.calls.sum()


def hooking(model, x):
    (out := model(x)).register_hook(torch.neg)
    return out.sum()


@pytest.mark.parametrize(
    "loss, message",
    [
        (counting, "changes model.calls"),
        (caching, "changes model.calls"),
        (hooking, "register_hook"),
        (lambda model, x: (model(x).sum(), SimpleNamespace(logits=model(x))), "a result of class SimpleNamespace"),
        (lambda model, x: model.requires_grad_(False)(x).sum(), "requires_grad"),
        (
            lambda model, x: nn.functional.batch_norm(model(x), STATISTIC.clone(), STATISTIC.clone(), training=True).sum(),
            "buffers",
        ),
        (lambda model, x: model(x).sum() * x.max().item(), r"by item\(\)"),
        (lambda model, x: model(x).sum() * float(x.cpu().numpy().sum()), r"by numpy\(\)"),
        (lambda model, x: model(x).sum() * torch.tensor([x.max(), x.min()]).sum(), r"by torch.tensor\(\)"),
        (lambda model, x: (model(x).sum(), f"{x.sum():.3f}"), "to format it"),
        (lambda model, x: model(x)[x[:, 0].argmax()].sum(), "a tensor's value"),
        (lambda model, x: model(x.to_sparse().to_dense()).sum(), "layout torch.sparse_coo"),
        (lambda model, x: model(x).sum() * STATISTIC.unsqueeze_(0).sum(), r"by unsqueeze_\(\)"),
        (lambda model, x: max(model(x).sum(), x.sum()), "a branch"),
        (lambda model, x: torch.vmap(torch.sin)(model(x)).sum(), r"such as vmap \(.*test_refusals.py"),
        (lambda model, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (model(x),)).sum(), "the higher-order operator cond"),
        (lambda model, x: model(x).sum() * random.random(), "Python's random"),
        (lambda model, x: model(x.mul_(2)).sum(), "changing an input in place"),
        (lambda model, x: model(x).double().sum().float(), "torch.float64"),
        (lambda model, x: model.weight.data.clamp_(0, 1).sum() + model(x).sum(), "in place"),
        (lambda model, x: nn.functional.max_pool1d(model(x), 2, dilation=2).sum(), "the option dilation"),
        (lambda model, x: torch.autograd.grad(model(x).sum(), model.weight, create_graph=True)[0].sum(), r"grad\(\)"),
    ],
)
def test_refused(loss, message):
    model = nn.Linear(4, 4)
    model.calls, optimizer = 0, optim.AdamW(model.parameters())
    with pytest.raises(hotloop.UnsupportedError, match=message):
        hotloop.compile(lambda x: loss(model, x), optimizer)(torch.randn(3, 4))
    assert model.calls == 0 and not optimizer.state


def test_no_fake_tensor_is_left_behind():
    model, log, recent, history = nn.Linear(4, 4), SimpleNamespace(), deque([0.0]), [0.0] * 2000
    table = functools.cache(lambda size: torch.arange(size))

    def loss(x):
        global LAST
        LAST = log.last = (model(x) * table(4)).sum()
        recent.append(LAST)
        history.append(LAST)
        return LAST

    with pytest.raises(hotloop.UnsupportedError) as raised:
        hotloop.compile(loss, optim.SGD(model.parameters()))(torch.randn(3, 4))
    assert all(f"changes {name}," in str(raised.value) for name in ("LAST", "log.last", "recent", "the length of history"))
    assert "LAST" not in globals() and not vars(log) and list(recent) == [0] and len(history) == 2000
    assert table(4).tolist() == [0, 1, 2, 3]


def test_generators_and_iterators_of_your_own_are_not_frozen():
    numpy = pytest.importorskip("numpy")
    model, counter = nn.Linear(4, 4), itertools.count()
    plain, new, old, idle = random.Random(0), numpy.random.default_rng(0), numpy.random.RandomState(0), random.Random(0)

    def loss(x):
        return model(x).sum() * plain.random() * new.beta(1, 1) * old.rand() * next(counter) * (idle is not None)

    with pytest.raises(hotloop.UnsupportedError) as raised:
        hotloop.compile(loss, optim.SGD(model.parameters()))(torch.randn(3, 4))
    assert all(what in str(raised.value) for what in ("from plain", "from new", "from old", "the iterator counter"))
    assert len(raised.value.problems) == 4


def test_lazy_module_needs_a_first_call():
    model, x = nn.LazyLinear(4), torch.randn(3, 4)
    step = hotloop.compile(lambda x: model(x).sum(), optim.SGD(model.parameters()))
    with pytest.raises(hotloop.UnsupportedError, match="a lazy module"):
        step(x)
    expected = model(x).sum()
    assert_close(step(x), expected)


def test_an_address_is_not_made_up():
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="data pointer"):
        hotloop.compile(lambda x: model(x).sum() * x.data_ptr(), optim.SGD(model.parameters()))(torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_trains_or_is_named():
    model, x = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Tanh())), torch.randn(3, 4)
    expected = model(x).sum()
    try:
        assert_close(hotloop.compile(lambda x: model(x).sum(), optim.SGD(model.parameters()))(x), expected)
    except hotloop.UnsupportedError as error:
        assert "a TorchScript module (in model.1" in str(error)


@pytest.mark.parametrize(
    "register, message",
    [
        (lambda model, _: model.register_forward_pre_hook(lambda *_: None), "forward pre hook"),
        (lambda model, _: model.weight.register_hook(torch.neg), "a hook on model.weight"),
        (lambda _, optimizer: optimizer.register_step_post_hook(lambda *_: None), "optimizer's step"),
    ],
)
def test_hook_that_comes_later(register, message):
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    optimizer = optim.SGD(model.parameters())
    step = hotloop.compile(lambda x: model(x).sum(), optimizer)
    step(x)
    with register(model, optimizer), pytest.raises(hotloop.UnsupportedError, match=message):
        step(x)
    expected = model(x).sum()
    assert_close(step(x), expected)


def test_parameters_in_bf16_or_overlapping():
    half, whole = nn.Parameter(torch.ones(4, dtype=torch.bfloat16)), nn.Parameter(torch.ones(4))
    part = whole.detach()[1:]
    with pytest.raises(hotloop.UnsupportedError, match="(?s)torch.bfloat16.*overlap"):
        hotloop.compile(lambda: (half * whole).sum() + part.sum(), optim.SGD([half, whole]))()


def test_changed_optimizer_does_not_drop_parts_in_silence():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    optimizer = optim.SGD(model.parameters())
    step = hotloop.compile(lambda x: model(x).mean(), optimizer)
    step.accumulate(x)
    optimizer.param_groups[0]["momentum"] = 0.5
    with pytest.raises(hotloop.Error, match="parts since the last update are dropped"):
        step(x)


def test_parameters_of_another_optimizer_are_named():
    model = nn.Linear(4, 4)
    with pytest.warns(UserWarning, match="such as model.bias, get no gradient"):
        hotloop.compile(lambda x: model(x).sum(), optim.SGD([model.weight]))(torch.randn(3, 4))


def test_mistakes_keep_their_own_errors():
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(ZeroDivisionError):
        hotloop.compile(lambda x: model(x).sum() * (1 / 0), optimizer)(torch.randn(3, 4))
    with pytest.raises(hotloop.Error, match="a loss has one element"):
        hotloop.compile(model, optimizer)(torch.randn(3, 4))
    with pytest.raises(TypeError, match="must return the loss"):
        hotloop.compile(lambda x: None, optimizer)(torch.randn(3, 4))
    with pytest.raises(TypeError, match="not set"):
        hotloop.compile(model, optimizer)({1})
    with pytest.raises(ValueError, match="precision"):
        hotloop.compile(model, optimizer, precision="f16")
