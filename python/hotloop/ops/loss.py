"""Losses. Each ends in a mean, or in a sum over a count, so that parts of a batch get their weights."""

from .._errors import require
from .._native import Tensor
from .table import FLOATS, Call, rule

NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def classes_last(x: Tensor) -> Tensor:
    return x.permute([0, *range(2, len(x.shape)), 1]) if len(x.shape) > 2 else x


def narrowest(at: Call, logits: Tensor) -> Tensor:
    """The logits from before a cast to f32, which the loss does by itself as it reads them."""
    name, args = at.origin(logits)
    if name in ("view", "reshape", "flatten") and isinstance(args[0], Tensor):
        return narrowest(at, args[0]).reshape(logits.shape)
    is_widened = name in ("to", "_to_copy") and logits.dtype == "f32" and isinstance(args[0], Tensor) and args[0].dtype in FLOATS
    return args[0] if is_widened and args[0].is_tracked == logits.is_tracked else logits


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
    require(weight is None or not label_smoothing, "class weights together with label_smoothing")
    losses = logits.cross_entropy(target.reshape(logits.shape[:-1]), weight, ignore_index, label_smoothing, reduction == MEAN)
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
    if reduction != MEAN:
        return reduced(losses, reduction)
    total = shares.sum()
    return losses.sum().mul(total.lt(0).select(-1, 1)).div(total.abs().maximum(2.0**-126))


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
