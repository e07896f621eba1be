"""Losses. Each ends in a mean, or in a sum over a count, so that parts of a batch get their weights."""

import math

from .._alias import tensor_of
from .._native import Tensor
from .table import FLOATS, Call, rule
from .view import RESHAPES

NONE, MEAN, SUM = range(3)
FEWEST_PADDED_CLASSES = 1024


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def weighted(losses: Tensor, shares: Tensor, reduction: int) -> Tensor:
    """As `reduced`, but a mean is over the sum of `shares`."""
    if reduction != MEAN:
        return reduced(losses, reduction)
    total = shares.sum()
    return losses.sum().mul(total.lt(0).select(-1, 1)).div(total.abs().maximum(2.0**-126))


def classes_last(x: Tensor) -> Tensor:
    return x.permute([0, *range(2, len(x.shape)), 1]) if len(x.shape) > 2 else x


def narrowest(at: Call, logits: Tensor) -> Tensor:
    """The logits from before a cast to f32, which the loss does by itself as it reads them."""
    name, args, *_ = at.origin(logits)
    if name in RESHAPES and isinstance(args[0], Tensor):
        return narrowest(at, args[0]).reshape(logits.shape)
    return at.narrowest(logits)


def with_aligned_classes(at: Call, logits: Tensor) -> Tensor | None:
    """The rows of a linear layer's 16-bit `logits` with further classes of -inf, since tensor cores need aligned rows."""
    narrow, classes = at.narrowest(logits), logits.shape[-1]
    name, args, kwargs, *_ = at.origin(narrow)
    if name in RESHAPES and isinstance(args[0], Tensor) and args[0].shape[-1:] == [classes]:
        return with_aligned_classes(at, args[0])
    if name != "linear" or kwargs or narrow.dtype == "f32" or classes % 8 == 0 or classes < FEWEST_PADDED_CLASSES:
        return None
    x, weight, bias = (
        own if own is None else at.lowering.origins.cast(tensor_of(own), narrow.dtype) for own in [*args, None][:3]
    )
    bias = bias or Tensor.full([classes], 0, narrow.dtype)
    if not (x and weight and len(weight.shape) == 2 and bias.shape == [classes]):
        return None
    padding = [(weight, 0), (bias, -math.inf)]
    return x.linear(
        *(Tensor.concat([own, Tensor.full([-classes % 64, *own.shape[1:]], fill, own.dtype)], 0) for own, fill in padding)
    )


@rule("cross_entropy_loss")
def cross_entropy(
    at: Call,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    logits = classes_last(narrowest(at, x))
    if target.dtype in FLOATS:
        shares = classes_last(target).cast("f32")
        shares = shares.mul(1 - label_smoothing).add(label_smoothing / logits.shape[-1]) if label_smoothing else shares
        terms = logits.cast("f32").log_softmax(-1).mul(shares if weight is None else shares.mul(weight))
        return reduced(terms.sum_keepdim([-1]).neg().reshape(logits.shape[:-1]), reduction)
    labels = target.reshape(logits.shape[:-1])
    if weight is not None and label_smoothing:
        counts, losses = labels.ne(ignore_index), logits.cross_entropy(labels, weight, ignore_index, 0, False)
        spread = logits.cast("f32").log_softmax(-1).mul(weight).mean_keepdim([-1]).reshape(labels.shape)
        losses = losses.mul(1 - label_smoothing).sub(counts.select(spread, 0).mul(label_smoothing))
        return weighted(losses, counts.select(weight.gather_rows(counts.select(labels, 0)), 0), reduction)
    if len(x.shape) == 2 and weight is None and not label_smoothing and (padded := with_aligned_classes(at, x)):
        # Through a gather, which reports a label that is one of the further classes.
        is_ignored, classes = labels.eq(ignore_index), Tensor.arange(x.shape[1], "i64")
        labels = is_ignored.select(labels, classes.gather_rows(is_ignored.select(0, labels)))
        logits = padded.reshape([x.shape[0], padded.shape[-1]])
    losses = logits.cross_entropy(labels, weight, ignore_index, label_smoothing, reduction == MEAN)
    return losses.sum() if reduction == SUM else losses


@rule("nll_loss", "nll_loss_nd", "nll_loss2d")
def nll_loss(
    at: Call, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN, ignore_index: int = -100
) -> Tensor:
    x = classes_last(x)
    counts = target.reshape(x.shape[:-1]).ne(ignore_index)
    labels = counts.select(target.reshape(counts.shape), 0)
    shares = counts.cast("f32") if weight is None else counts.select(weight.gather_rows(labels), 0)
    losses = counts.select(x.gather(-1, labels.reshape([*labels.shape, 1])).reshape(labels.shape).mul(shares).neg(), 0)
    return weighted(losses, shares, reduction)


def difference(x: Tensor, target: Tensor) -> Tensor:
    return x.cast("f32").sub(target)


@rule("mse_loss")
def mse_loss(at: Call, x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(difference(x, target).square(), reduction)


@rule("l1_loss")
def l1_loss(at: Call, x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return reduced(difference(x, target).abs(), reduction)


def huber(x: Tensor, target: Tensor, delta: float) -> Tensor:
    distance = difference(x, target).abs()
    return distance.lt(delta).select(distance.square().mul(0.5), distance.sub(0.5 * delta).mul(delta))


@rule("huber_loss")
def huber_loss(at: Call, x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    return reduced(huber(x, target, delta), reduction)


@rule("smooth_l1_loss")
def smooth_l1_loss(at: Call, x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    return reduced(huber(x, target, beta).div(beta), reduction) if beta else l1_loss(at, x, target, reduction)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    at: Call, x: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    # PyTorch takes targets outside 0 to 1, which Hotloop's own loss refuses.
    x = x.cast("f32")
    positive = target if pos_weight is None else target.mul(pos_weight)
    losses = x.neg().softplus().mul(positive).add(x.softplus().mul(target.neg().add(1)))
    return reduced(losses if weight is None else losses.mul(weight), reduction)


@rule("binary_cross_entropy")
def binary_cross_entropy(at: Call, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    x = x.cast("f32")
    # As in PyTorch, a logarithm stops at -100, and the gradient's divisor at 1e-12.
    plain = x.detach()
    value = plain.ln().maximum(-100).mul(target).add(plain.neg().ln_1p().maximum(-100).mul(target.neg().add(1))).neg()
    slope = plain.sub(target.detach()).div(plain.mul(plain.neg().add(1)).maximum(1e-12))
    losses = value.add(x.sub(plain).mul(slope))
    return reduced(losses if weight is None else losses.mul(weight), reduction)


@rule("kl_div")
def kl_div(at: Call, x: Tensor, target: Tensor, reduction: int = MEAN, log_target: bool = False) -> Tensor:
    x, target = x.cast("f32"), target.cast("f32")
    logarithm = target if log_target else target.eq(0).select(1, target).ln()
    return reduced(logarithm.sub(x).mul(target.exp() if log_target else target), reduction)


@rule("hotloop.ctc_loss")
def ctc_loss(
    at: Call, x: Tensor, labels: Tensor, steps: Tensor, counts: Tensor, blank: int, reduction: int, zero_infinity: bool
) -> Tensor:
    x = (x if len(x.shape) == 3 else x.reshape([x.shape[0], 1, x.shape[1]])).transpose(0, 1).cast("f32")
    (batch, longest, _), steps, counts = x.shape, *(own.reshape([x.shape[0]]) for own in (steps, counts))
    if len(labels.shape) == 1:
        # The samples' labels follow one another. A row has room for one more than there are steps, which no path gives.
        width, starts = min(labels.shape[0], longest + 1), counts.cumsum(0).sub(counts).reshape([batch, 1])
        places = Tensor.arange(width, "i64")
        is_own = places.lt(counts.reshape([batch, 1]))
        rows, kept = (
            labels.gather_rows(is_own.select(places.add(starts), 0)),
            counts.minimum(width) if width > longest else counts,
        )
    else:
        rows, kept = labels, counts
    losses = x.ctc_loss(rows, [steps, kept], blank)
    # PyTorch adds the probabilities to the gradient, which the log-softmax before it takes off again.
    is_step = Tensor.arange(longest, "i64").lt(steps.reshape([batch, 1])).reshape([batch, longest, 1])
    total = is_step.select(x, -math.inf).exp().sum_keepdim([1, 2]).reshape([batch])
    losses = losses.add(total.sub(total.detach()))
    losses = losses.eq(math.inf).select(0, losses) if zero_infinity else losses
    return reduced(losses.div(counts.maximum(1)) if reduction == MEAN else losses, reduction).reshape(at.shape)
