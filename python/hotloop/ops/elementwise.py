"""Arithmetic, comparisons, logic, activations and dropout."""

import math
from collections.abc import Callable
from typing import Any

from .._errors import require
from .._native import Tensor
from .table import FLOATS, Call, Number, Operand, rule

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "abs absolute": Tensor.abs,
    "acos arccos": Tensor.acos,
    "asin arcsin": Tensor.asin,
    "atan arctan": Tensor.atan,
    "atanh arctanh": lambda x: x.ln_1p().sub(x.neg().ln_1p()).mul(0.5),
    "cos": Tensor.cos,
    "cosh": lambda x: x.exp().add(x.neg().exp()).mul(0.5),
    "erf special_erf": Tensor.erf,
    "erfc": lambda x: erfc(x.cast("f32")),
    "exp": Tensor.exp,
    "exp2": lambda x: x.mul(math.log(2)).exp(),
    "expm1": Tensor.exp_m1,
    "log": Tensor.ln,
    "log1p": Tensor.ln_1p,
    "log2": lambda x: x.ln().div(math.log(2)),
    "log10": lambda x: x.ln().div(math.log(10)),
    "neg negative": Tensor.neg,
    "reciprocal": Tensor.recip,
    "rsqrt": Tensor.rsqrt,
    "sin": Tensor.sin,
    "sinh": lambda x: x.exp_m1().sub(x.neg().exp_m1()).mul(0.5),
    "sqrt": Tensor.sqrt,
    "square": Tensor.square,
    "tan": lambda x: x.sin().div(x.cos()),
    "tanh": Tensor.tanh,
    "sign sgn": lambda x: x.gt(0).select(1, x.lt(0).select(-1, 0)),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.abs().eq(math.inf),
    "isposinf": lambda x: x.eq(math.inf),
    "isneginf": lambda x: x.eq(-math.inf),
    "isfinite": lambda x: x.abs().lt(math.inf),
    "logical_not": lambda x: x.eq(0),
    "relu": Tensor.relu,
    "relu6": lambda x: between(x, 0, 6),
    "sigmoid special_expit": Tensor.sigmoid,
    "silu": Tensor.silu,
    "mish": lambda x: x.mul(x.softplus().tanh()),
    "log_sigmoid": lambda x: x.neg().softplus().neg(),
    "hardsigmoid": lambda x: between(x.add(3), 0, 6).div(6),
    "hardswish": lambda x: x.mul(between(x.add(3), 0, 6).div(6)),
}
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": Tensor.floor,
    "ceil": lambda x: x.neg().floor().neg(),
    "trunc fix": lambda x: x.lt(0).select(x.neg().floor().neg(), x.floor()),
    "round.default": lambda x: to_even(x.cast("f32")),
}
PAIRS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "eq": Tensor.eq,
    "ne not_equal": Tensor.ne,
    "lt less": Tensor.lt,
    "le less_equal": Tensor.le,
    "gt greater": Tensor.gt,
    "ge greater_equal": Tensor.ge,
    "mul multiply": Tensor.mul,
    "maximum max.other": Tensor.maximum,
    "minimum min.other": Tensor.minimum,
    "logical_and": lambda a, b: a.cast("bool").minimum(b.cast("bool")),
    "logical_or": lambda a, b: a.cast("bool").maximum(b.cast("bool")),
    "logical_xor": lambda a, b: a.cast("bool").ne(b.cast("bool")),
}
BITWISE = {"bitwise_and __and__": Tensor.minimum, "bitwise_or __or__": Tensor.maximum, "bitwise_xor __xor__": Tensor.ne}

for names, function in FUNCTIONS.items():
    rule(*names.split())(lambda at, x, *, _do=function: _do(at.widened(x)))
for names, function in ROUNDINGS.items():
    rule(*names.split())(lambda at, x, *, _do=function: _do(x) if x.dtype in FLOATS else x)
for names, pair in PAIRS.items():
    rule(*names.split())(lambda at, x, other, *, _do=pair: _do(as_tensor(x), other))
for names, pair in BITWISE.items():
    rule(*names.split())(lambda at, x, other, *, _do=pair: _do(of_bools(at, x), other))


def as_tensor(x: Operand) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor.full([], x, {bool: "bool", int: "i64", float: "f32"}[type(x)])


def of_bools(at: Call, x: Operand) -> Tensor:
    require(at.dtype == "bool", "bitwise logic on integers")
    return as_tensor(x)


def between(x: Tensor, low: Number, high: Number) -> Tensor:
    """Unlike `clamp`, it gives the ends no gradient."""
    return x.le(low).select(low, x.ge(high).select(high, x))


def erfc(x: Tensor) -> Tensor:
    """Where 1 - erf would cancel, by Laplace's continued fraction."""
    is_far = x.gt(1.5)
    fraction = far = is_far.select(x.minimum(20), 2)
    for term in range(24, 0, -1):
        fraction = fraction.recip().mul(term / 2).add(far)
    return is_far.select(far.square().neg().exp().div(fraction.mul(math.sqrt(math.pi))), x.erf().neg().add(1))


def to_even(x: Tensor) -> Tensor:
    below = x.floor()
    rest, is_odd = x.sub(below), below.mul(0.5).floor().mul(2).ne(below)
    return rest.gt(0.5).maximum(rest.eq(0.5).minimum(is_odd)).select(below.add(1), below)


def scaled(x: Operand, factor: Number) -> Operand:
    return x if factor == 1 else x.mul(factor) if isinstance(x, Tensor) else x * factor


@rule("bitwise_not")
def bitwise_not(at: Call, x: Tensor) -> Tensor:
    return x.eq(0) if x.dtype == "bool" else x.neg().sub(1)


@rule("add")
def add(at: Call, x: Operand, other: Operand, alpha: Number = 1) -> Tensor:
    return as_tensor(x).add(scaled(other, alpha))


@rule("sub", "subtract")
def sub(at: Call, x: Operand, other: Operand, alpha: Number = 1) -> Tensor:
    return as_tensor(x).sub(scaled(other, alpha))


@rule("rsub")
def rsub(at: Call, x: Tensor, other: Operand, alpha: Number = 1) -> Tensor:
    return as_tensor(scaled(x, alpha)).neg().add(other)


@rule("div", "divide", "true_divide")
def div(at: Call, x: Operand, other: Operand, rounding_mode: str | None = None) -> Tensor:
    x = as_tensor(x)
    if rounding_mode is None:
        return x if other == 1 else x.div(other)
    if at.dtype in FLOATS:
        return ROUNDINGS["floor" if rounding_mode == "floor" else "trunc fix"](x.cast("f32").div(other))
    x, other = x.cast("i64"), as_tensor(other).cast("i64")
    quotient = x.quotient(other)
    if rounding_mode == "trunc":
        return quotient
    return quotient.sub(quotient.mul(other).ne(x).minimum(x.lt(0).ne(other.lt(0))))


@rule("floor_divide")
def floor_divide(at: Call, x: Operand, other: Operand) -> Tensor:
    return div(at, x, other, "floor")


@rule("remainder")
def remainder(at: Call, x: Operand, other: Operand) -> Tensor:
    return as_tensor(x).sub(div(at, x, other, "floor").detach().mul(other))


@rule("fmod")
def fmod(at: Call, x: Tensor, other: Operand) -> Tensor:
    return x.sub(div(at, x, other, "trunc").detach().mul(other))


@rule("pow")
def power(at: Call, x: Operand, exponent: Operand) -> Tensor:
    x = at.widened(as_tensor(x))
    if not isinstance(exponent, Tensor) and exponent in (1, 2, 3):
        return x if exponent == 1 else x.square() if exponent == 2 else x.square().mul(x)
    require(at.dtype in FLOATS, "an integer's power above 3")
    return x.pow(exponent)


@rule("atan2", "arctan2")
def atan2(at: Call, y: Tensor, x: Tensor) -> Tensor:
    """By the arctangent of the smaller over the larger."""
    y, x = y.cast("f32"), x.cast("f32")
    # A reciprocal also has the sign of a zero.
    is_left, is_below = (own.lt(0).maximum(own.detach().recip().lt(0)) for own in (x, y))
    is_steep, half_turn = y.abs().gt(x.abs()), is_below.select(-math.pi, math.pi)
    larger = is_steep.select(y, x)
    angle = is_steep.select(x, y).div(larger.eq(0).select(1, larger)).atan()
    return is_steep.select(half_turn.mul(0.5).sub(angle), is_left.select(angle.add(half_turn), angle))


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "prims.where")
def where(at: Call, condition: Tensor, x: Operand, other: Operand) -> Tensor:
    return condition.select(x, other)


@rule("masked_fill")
def masked_fill(at: Call, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return mask.select(at.cast(value) if isinstance(value, Tensor) else value, x)


@rule("clamp", "clip")
def clamp(at: Call, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = at.cast(x)
    if not x.is_tracked and not any(isinstance(own, Tensor) and own.is_tracked for own in (min, max)):
        # As a maximum, a count that is kept from 0 still gives a loss its weight.
        x = x if min is None else x.maximum(min)
        return x if max is None else x.minimum(max)
    x = x if min is None else x.ge(min).maximum(x.ne(x)).select(x, min)
    return x if max is None else x.le(max).maximum(x.ne(x)).select(x, max)


@rule("clamp_min")
def clamp_min(at: Call, x: Tensor, min: Operand) -> Tensor:
    return clamp(at, x, min)


@rule("clamp_max")
def clamp_max(at: Call, x: Tensor, max: Operand) -> Tensor:
    return clamp(at, x, None, max)


@rule("hardtanh")
def hardtanh(at: Call, x: Tensor, min_val: Number = -1, max_val: Number = 1) -> Tensor:
    return between(x, min_val, max_val)


@rule("gelu")
def gelu(at: Call, x: Tensor, approximate: str = "none") -> Tensor:
    return x.gelu_tanh() if approximate == "tanh" else x.gelu()


@rule("leaky_relu")
def leaky_relu(at: Call, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return x.leaky_relu(negative_slope)


@rule("prelu")
def prelu(at: Call, x: Tensor, weight: Tensor) -> Tensor:
    shape = [math.prod(weight.shape)] + [1] * (len(x.shape) - 2) if len(x.shape) > 1 else []
    return at.cast(x).prelu(at.cast(weight).reshape(shape))


@rule("elu")
def elu(at: Call, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    # The exponential never sees the positive side, where it could overflow and spoil the gradient.
    negative = x.gt(0).select(0, x).mul(input_scale).exp_m1().mul(alpha * scale)
    return x.gt(0).select(scaled(x, scale), negative)


@rule("celu")
def celu(at: Call, x: Tensor, alpha: float = 1) -> Tensor:
    return elu(at, x, alpha, 1, 1 / alpha)


@rule("softplus")
def softplus(at: Call, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    x = at.widened(x)
    return x.mul(beta).gt(threshold).select(x, x.mul(beta).softplus().div(beta))


@rule("dropout")
def dropout(at: Call, x: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return x
    at.draws()
    return x.dropout(p)


@rule("feature_dropout")
def feature_dropout(at: Call, x: Tensor, p: float, train: bool) -> Tensor:
    channels = Tensor.full(x.shape[:2] + [1] * (len(x.shape) - 2), 1, x.dtype)
    return x.mul(dropout(at, channels, p, train)) if train and p > 0 else x
