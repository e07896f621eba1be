"""Reductions, softmax, running sums and ranking."""

import math
from collections.abc import Callable
from typing import Any

from .._errors import index_of_check
from .._native import State, Tensor
from .elementwise import as_tensor
from .table import FLOATS, Call, Operand, at_least_1d, axis_of, narrow, rule

Dims = list[int] | int | None


def axes_of(x: Tensor, dim: Dims) -> list[int]:
    """None, and an empty list, mean all."""
    dims = [dim] if isinstance(dim, int) else dim
    return [axis_of(own, x) for own in dims] if dims and x.shape else list(range(len(x.shape)))


REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "sum prims.sum": Tensor.sum_keepdim,
    "mean": Tensor.mean_keepdim,
    "prod": Tensor.prod_keepdim,
    "amax max.default prims.amax": Tensor.max_keepdim,
    "amin min.default prims.amin": Tensor.min_keepdim,
    "logsumexp": Tensor.log_sum_exp_keepdim,
}


def reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def reduced(at: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        # Hotloop's sums are f32 already.
        x = x if dtype is None or (at.dtype == "f32" and x.dtype in FLOATS) else at.cast(x)
        return function(x, axes_of(x, dim)).reshape(at.shape)

    return reduced


for names, function in REDUCTIONS.items():
    rule(*names.split())(reduction(function))


@rule("any")
def any_of(at: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.ne(0).sum_keepdim([] if dim == [] else axes_of(x, dim)).gt(0).reshape(at.shape)


@rule("all", "_is_all_true")
def all_of(at: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return any_of(at, x.eq(0), dim).eq(0)


@rule("hotloop.check")
def check(at: Call, condition: Tensor, failure: str) -> Tensor:
    """A failure is an index out of range, which stops the update. A state takes the result, or it would be dropped."""
    holds = condition.detach().eq(0).sum().eq(0)
    index = holds.select(0, Tensor.full([], index_of_check(failure), "i64"))
    State.zeros([], "i64").assign(Tensor.arange(1, "i64").gather_rows(index))
    return holds


@rule("var.correction")
def var(at: Call, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (1 if correction is None else correction)
    variance = x.variance_keepdim(axes).reshape(at.shape)
    return variance if freedom == count else variance.mul(count / freedom if freedom > 0 else math.inf)


@rule("std.correction")
def std(at: Call, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    variance = var(at, x, dim, correction)
    # As in PyTorch, equal elements get no gradient.
    return variance.eq(0).select(0, variance.eq(0).select(1, variance).sqrt())


@rule("var_mean.correction")
def var_mean(at: Call, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> list[Tensor]:
    return [var(at, x, dim, correction), x.mean_keepdim(axes_of(x, dim)).reshape(at.shape)]


@rule("linalg_vector_norm")
def vector_norm(at: Call, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.vector_norm_keepdim(ord, axes_of(x, dim)).reshape(at.shape)


@rule("norm")
def norm(at: Call, x: Tensor, p: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return vector_norm(at, x, 2 if p is None else p, dim)


def position(at: Call, find: Callable[[Tensor, int], Tensor], x: Tensor, dim: int | None) -> Tensor:
    return find(x.reshape([math.prod(x.shape)]) if dim is None else at_least_1d(x), dim or 0).reshape(at.shape)


def extreme(at: Call, find: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> list[Tensor]:
    """Through a gather, since only the first of equal elements gets the gradient."""
    x, positions = at_least_1d(x), position(at, find, x, dim)
    shape = x.shape
    shape[dim] = 1
    return [x.gather(dim, positions.reshape(shape)).reshape(at.shape), positions]


rule("argmax")(lambda at, x, dim=None, keepdim=False: position(at, Tensor.argmax, x, dim))
rule("argmin")(lambda at, x, dim=None, keepdim=False: position(at, Tensor.argmin, x, dim))
rule("max.dim")(lambda at, x, dim, keepdim=False: extreme(at, Tensor.argmax, x, dim))
rule("min.dim")(lambda at, x, dim, keepdim=False: extreme(at, Tensor.argmin, x, dim))


@rule("softmax", "_softmax", "special_softmax", "_safe_softmax")
def softmax(at: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return at.cast(at_least_1d(x)).softmax(dim).reshape(at.shape)


@rule("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(at: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return at.cast(at_least_1d(x)).log_softmax(dim).reshape(at.shape)


@rule("cumsum")
def cumsum(at: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return at.cast(at_least_1d(x)).cumsum(dim).reshape(at.shape)


@rule("cumprod")
def cumprod(at: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Over spans that double. With no division, zeros get their gradients too."""
    x = at.cast(at_least_1d(x))
    x, size = x.cast("f32") if x.dtype in FLOATS else x, x.shape[dim]
    for span in (1 << shift for shift in range(max(size - 1, 0).bit_length())):
        x = x.mul(narrow(x, dim, 0, size - span).pad(dim, [span, 0], 1))
    return x.reshape(at.shape)


def integer_order(x: Tensor, dim: int, largest: bool) -> Tensor:
    """The positions that sort `x`, by digits that an f32 holds, the lowest first. Equal elements keep their order."""
    rest, base, order = x.cast("i64"), Tensor.full([], 1 << 24, "i64"), None
    for _ in range({"i64": 3, "i32": 2}.get(x.dtype, 1)):
        higher = rest.quotient(base)
        digits, rest = rest.sub(higher.mul(base)).cast("f32").mul(1 if largest else -1), higher
        moves = (digits if order is None else digits.gather(dim, order)).top_k(dim, x.shape[dim])[1]
        order = moves if order is None else order.gather(dim, moves)
    assert order is not None
    return order


@rule("topk")
def topk(at: Call, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    if x.dtype not in FLOATS:
        positions = narrow(integer_order(at_least_1d(x), dim, largest), dim, 0, k)
        return [at_least_1d(x).gather(dim, positions).reshape(at.shape), positions.reshape(at.shape)]
    values, positions = at_least_1d(x if largest else x.neg()).top_k(dim, k)
    return [(values if largest else values.neg()).reshape(at.shape), positions.reshape(at.shape)]


@rule("sort")
def sort(at: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Tensor]:
    return topk(at, x, at_least_1d(x).shape[dim], dim, descending)


@rule("argsort")
def argsort(at: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return sort(at, x, dim, descending)[1]


def count_before(edges: Tensor, values: Tensor, with_equal: bool) -> Tensor:
    """How many of the sorted `edges` along the last axis come before each value, by bisection. One row may serve all."""
    size, counts = edges.shape[-1], Tensor.full(values.shape, 0, "i64")
    for step in (1 << shift for shift in reversed(range(size.bit_length()))):
        last = counts.add(step - 1).minimum(size - 1)
        edge = edges.gather_rows(last) if len(edges.shape) == 1 else edges.gather(-1, last)
        counts = (edge.gt(values) if with_equal else edge.ge(values)).select(counts, last.add(1))
    return counts


@rule("searchsorted")
def searchsorted(
    at: Call,
    edges: Tensor,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges = edges if sorter is None else edges.gather(-1, sorter)
    return count_before(edges.detach(), as_tensor(values).detach(), right or side == "right")
