"""Formulas that become one operation give what they would have, and those that only look alike stay as they are."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from beside import Pair
from torch import nn

import hotloop


def listing_of(formula, precision="f32", width=8):
    """After a step that agrees with PyTorch's. `formula` takes a linear layer's `[2, 6, width]` result."""
    x, factors = torch.randn(2, 6, 5), torch.randn(12 * width)

    def loss(model, x):
        result = formula(model(x)).flatten()
        return (result * factors[: len(result)]).sum() + 100

    pair = Pair(nn.Linear(5, width), loss, lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.5), precision=precision)
    share = 1e-5 if precision == "f32" else 2e-2
    assert pair.step(x).item() == pytest.approx(pair.eager(x).item(), rel=share)
    pair.check_gradients(share)
    return pair.step.listing(x)


@pytest.fixture
def found(monkeypatch):
    """Gains the name of each call that completes an idiom."""
    names, idiom_of = [], hotloop.ops.idiom_of

    def spy(at, origin):
        result = idiom_of(at, origin)
        names.extend([origin.name] * (result is not None))
        return result

    monkeypatch.setattr(hotloop.ops, "idiom_of", spy)
    return names


def turned(x, first, second, dim=-1, table=lambda own: own):
    angles = torch.arange(48.0).view(6, 8)
    return x * table(angles.cos()) + torch.cat([first, second], dim) * angles.sin()


FORMULAS = {
    "gelu-new": (True, lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))),
    "gelu-fast": (True, lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))),
    "gelu": (True, lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "silu": (True, lambda x: x.sigmoid() * x),
    "another constant": (False, lambda x: 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.0447 * x**3)))),
    "a detached gate": (False, lambda x: x * x.detach().sigmoid()),
    "another gate": (False, lambda x: x * x.flip(0).sigmoid()),
    "rms": (True, lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)),
    "rms of another axis": (False, lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1)),
    "rms with an alpha": (False, lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).add(0.1, alpha=3))),
    "a detached rms": (False, lambda x: x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 0.1)),
    "rope": (True, lambda x: turned(x, -x[..., 4:], x[..., :4])),
    "rope by chunks": (True, lambda x: turned(x, -(halves := x.chunk(2, -1))[1], halves[0])),
    "halves in order": (False, lambda x: turned(x, -x[..., :4], x[..., 4:])),
    "every other element": (False, lambda x: turned(x, -x[..., 1::2], x[..., ::2])),
    "halves of another axis": (False, lambda x: turned(x, -x[:, 3:], x[:, :3], 1)),
    "shifted windows": (True, lambda x: x.view(2, 2, 3, 8).roll((1, -1), (1, -2)).permute(0, 2, 1, 3).reshape(12, 8)),
    "a roll of the columns": (False, lambda x: x.roll((1, 2), (0, -1))),
    "a roll of all elements": (False, lambda x: x.roll(3)),
    "a trained table": (False, lambda x: turned(x, -x[..., 4:], x[..., :4], table=lambda own: own * x[0])),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name, found):
    listing_of(FORMULAS[name][1])
    assert bool(found) == FORMULAS[name][0]


def attention(qkv, scores, axis=-1):
    q, k, v = qkv.view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
    return scores(q @ k.transpose(-2, -1), qkv[0, :, :6]).softmax(axis).to(v.dtype) @ v


@pytest.mark.parametrize(
    "scores, axis, is_fused",
    [
        (lambda own, bias: own / 3, -1, True),
        (lambda own, bias: ((own * 0.3 + bias).view(1, 2, 2, 6, 6) + torch.eye(6)).view(2, 2, 6, 6), -1, True),
        (lambda own, bias: (own + bias) * 0.3, -1, False),
        (lambda own, bias: own / 3, -2, False),
    ],
)
def test_attention_that_is_spelled_out(scores, axis, is_fused):
    listing = listing_of(lambda qkv: attention(qkv, scores, axis), "bf16", 48)
    assert bool(re.search(r"\[2, 6, 3, 2, 8\].* = attention_backward", listing)) == is_fused


@pytest.mark.parametrize("order, is_packed", [((0, 1, 2), True), ((1, 0, 2), False)])
def test_parts_of_one_projection_get_one_gradient(order, is_packed):
    def formula(qkv):
        parts = [own.view(2, 6, 2, 8).transpose(1, 2) for own in qkv.split(16, -1)]
        return F.scaled_dot_product_attention(*(parts[own] for own in order))

    assert ("[2, 6, 3, 2, 8] = attention_backward(" in listing_of(formula, width=48)) == is_packed


def norms_of(kind):
    return nn.ModuleList((nn.RMSNorm if kind == "rms" else nn.LayerNorm)(64) for _ in range(4))


@pytest.mark.parametrize("kind", ["pre", "rms", "post"])
def test_a_residual_stream_keeps_sixteen_bits_and_its_gradient_is_rounded(kind):
    norms, (x, slope), shift = norms_of(kind), torch.randn(2, 1, 1, 64), nn.Parameter(torch.zeros(64))

    def loss(x):
        stream, branches = norms[0](x) if kind == "post" else x + shift, []
        for norm in norms[1:]:
            branches.append((stream if kind == "post" else norm(stream)).detach().bfloat16())
            stream = norm(stream + branches[-1]) if kind == "post" else stream + branches[-1]
        return (stream * slope).sum(), stream, branches

    optimizer = torch.optim.SGD([*norms.parameters(), shift], 0.0, 0.5)
    _, stream, branches = hotloop.compile(loss, optimizer, precision="bf16")(x)
    expected = norms[0](x) if kind == "post" else x
    for norm, branch in zip(norms[1:], branches, strict=True):
        expected = norm(expected + branch) if kind == "post" else expected + branch
    torch.testing.assert_close(stream, expected, rtol=0, atol=2**-16 * expected.abs().max().item())
    # With one row, a bias has the stream's gradient.
    gradient = optimizer.state[norms[3].bias if kind == "post" else shift]["momentum_buffer"]
    assert torch.equal(gradient, slope.flatten().bfloat16().float())


@pytest.mark.parametrize("precision, tolerance", [("bf16", 0.02), ("f32", 1e-3)])
def test_a_streams_mean_takes_no_bits_from_its_norms(precision, tolerance):
    norms, (x, *branches) = norms_of("pre"), torch.randn(5, 2, 3, 64)

    def loss(x):
        stream, results = x + 300, []
        for norm, branch in zip(norms, branches, strict=True):
            stream = stream + branch.bfloat16()
            results.append(norm(stream))
        return results[-1].square().mean(), torch.stack(results), stream

    _, *found = hotloop.compile(loss, torch.optim.SGD(norms.parameters(), 0.0), precision=precision)(x)
    torch.testing.assert_close(found, list(loss(x)[1:]), rtol=0, atol=tolerance)


def test_terms_of_a_loss_in_two_types_keep_their_weight():
    model, x = nn.Linear(4, 4), torch.randn(6, 3, 4)

    def loss(x):
        y = model(x)
        return (y.float().square().mean((0, 1), keepdim=True) + y.mean((0, 1), keepdim=True)).sum()

    optimizer = torch.optim.SGD(model.parameters(), 0.0, 0.5)
    step = hotloop.compile(loss, optimizer, precision="bf16")
    step.accumulate(x[:1])
    step(x[1:])
    loss(x).backward()
    torch.testing.assert_close(optimizer.state[model.weight]["momentum_buffer"], model.weight.grad, rtol=0, atol=0.02)


def test_bias_under_a_mask():
    def formula(x):
        mask = torch.ones(6, 6, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(x, x, x, torch.where(mask, x[0, :, :6].t(), torch.finfo(torch.float32).min))

    assert "select" not in listing_of(formula)


def test_classes_are_padded_to_an_aligned_number():
    x, labels = torch.randn(2, 3, 8), torch.tensor([1026, 0, -100, 5, 1000, 7])
    pair = Pair(
        nn.Linear(8, 1027),
        lambda model, x, y: F.cross_entropy(model(x).float().view(-1, 1027), y),
        lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.5),
        precision="bf16",
    )
    assert pair.step(x, labels).item() == pytest.approx(pair.eager(x, labels).item(), rel=2e-3)
    pair.check_gradients(2e-2)
    assert "[6, 1088]" in pair.step.listing(x, labels)
    with pytest.raises(hotloop.DataError, match="1027 at position 0 is outside 0..1027"):
        pair.step(x, labels.where(labels != 1026, 1027))
        pair.step.synchronize()
