"""Reading and writing by index."""

import math
from typing import NamedTuple

import torch

from .._alias import Value, tensor_of
from .._errors import require
from .._native import Tensor
from .reduce import count_before
from .table import FLOATS, Call, Operand, at_least_1d, axis_of, narrow, rule


class Located(NamedTuple):
    """Advanced indexing, as a choice of rows."""

    # The indexed axes and then the others.
    order: list[int]
    # The tensor in that order, with the indexed axes merged.
    table: Tensor
    rows: Tensor
    # For each axis of the result, the one that it is of the chosen rows.
    result: list[int]


def is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in ("bool", "u8", torch.bool, torch.uint8)


def wrapped(index: Value, size: int) -> Value:
    """With negative positions counted from the end. One that is out of range is an error."""
    if isinstance(index, torch.Tensor):
        require(bool(((index >= -size) & (index < size)).all()), f"an index outside an axis of {size}")
        return index.long() % max(size, 1)
    return Tensor.arange(size, "i64").gather_rows(index.lt(0).select(index.add(size), index))


def located(x: Tensor, indices: list[Value | None]) -> Located:
    spread: list[Value | None] = []
    for index in indices:
        if is_mask(index):
            require(isinstance(index, torch.Tensor) and index.ndim > 0, "indexing by a mask that depends on data")
            spread += index.nonzero().unbind(1)  # type: ignore[union-attr, unused-ignore]
        else:
            spread.append(index)
    given = {axis: index for axis, index in enumerate(spread) if index is not None}
    axes, rest = list(given), [axis for axis in range(len(x.shape)) if axis not in given]
    terms = [(wrapped(given[axis], x.shape[axis]), math.prod(x.shape[own] for own in axes if own > axis)) for axis in axes]
    known = [index * step for index, step in terms if isinstance(index, torch.Tensor)]
    parts = [index.mul(step) if step != 1 else index for index, step in terms if isinstance(index, Tensor)]
    parts += [tensor_of(sum(known[1:], known[0]))] if known else []
    rows = parts[0]
    for part in parts[1:]:
        rows = rows.add(part)
    table = x.permute(axes + rest).reshape([math.prod(x.shape[axis] for axis in axes), *(x.shape[axis] for axis in rest)])
    # The indices' axes stay in place if those were neighbours, and else come first.
    rank, before = len(rows.shape), axes[0] if axes[-1] - axes[0] < len(axes) else 0
    result = [*range(rank, rank + before), *range(rank), *range(rank + before, rank + len(rest))]
    return Located(axes + rest, table, rows, result)


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule("index.Tensor", "_unsafe_index", takes_constants=True)
def index(at: Call, x: Value, indices: list[Value | None]) -> Tensor:
    found = located(tensor_of(x), indices)
    return found.table.gather_rows(found.rows).permute(found.result)


@rule("index_put", "_unsafe_index_put", takes_constants=True)
def index_put(at: Call, x: Value, indices: list[Value | None], values: Value, accumulate: bool = False) -> Tensor:
    x, values = at.cast(tensor_of(x)), at.cast(tensor_of(values))
    *skipped, last = indices
    if last is not None and is_mask(last) and all(own is None for own in skipped) and math.prod(values.shape) == 1:
        mask = tensor_of(last).reshape([*last.shape, *[1] * (len(x.shape) - len(skipped) - len(last.shape))])
        return mask.select(x.add(values.reshape([])) if accumulate else values.reshape([]), x)
    _, table, rows, result = found = located(x, indices)
    chosen = rows.shape + table.shape[1:]
    values = values.reshape(values.shape[max(len(values.shape) - len(chosen), 0) :])
    values = values.broadcast_to([chosen[axis] for axis in result]).permute(inverse(result))
    count = math.prod(rows.shape)
    if accumulate:
        require(x.dtype in FLOATS, "adding integers by index")
        table = table.add(values.scatter_add_rows(rows, table.shape[0]))
    elif count > 0:
        origins = last_writers(Tensor.full(table.shape[:1], 0, "f32"), 0, rows.reshape([count]))
        written = values.reshape([count, *table.shape[1:]]).gather_rows(origins.maximum(0))
        table = origins.ge(0).reshape(table.shape[:1] + [1] * (len(table.shape) - 1)).select(written, table)
    return table.reshape([x.shape[axis] for axis in found.order]).permute(inverse(found.order))


def last_writers(like: Tensor, axis: int, positions: Tensor) -> Tensor:
    """For each element of `like`, the row-major place in `positions` of one that names it along `axis`, or -1.

    PyTorch leaves open which of several is written. Here that is the last, which is found by digits that an f32 holds.
    """
    count = math.prod(positions.shape)
    places, zeros = Tensor.arange(count, "i64").reshape(positions.shape).add(1), like.full_like(0)
    best = zeros.cast("i64")
    for unit in (1 << shift for shift in reversed(range(0, count.bit_length(), 24))):
        digits = places.sub(best.gather(axis, positions)).quotient(Tensor.full([], unit, "i64"))
        best = best.add(zeros.scatter_max(axis, positions, digits.cast("f32")).cast("i64").mul(unit))
    return best.sub(1)


@rule("index_select")
def index_select(at: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return at_least_1d(x).transpose(0, dim).gather_rows(at_least_1d(index)).transpose(0, dim).reshape(at.shape)


@rule("embedding")
def embedding(
    at: Call, weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    require(not scale_grad_by_freq, "the option scale_grad_by_freq")
    require(not sparse, "the option sparse")
    return weight.embedding(indices, padding_idx if padding_idx >= 0 else None)


@rule("embedding_bag")
def embedding_bag(
    at: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """The modes are a sum, a mean and a maximum. The further results only serve PyTorch's backward pass."""
    require(mode != 2, "the mode max")
    count, bags = indices.shape[0], at.shape[0]
    rows = embedding(at, weight, indices, -1, scale_grad_by_freq, sparse).cast("f32")
    rows = rows if per_sample_weights is None else rows.mul(per_sample_weights.reshape([count, 1]))
    # Padding, and what follows the last offset, go to a further bag.
    owners = count_before(offsets, Tensor.arange(count, "i64"), True).sub(1)
    owners = owners if padding_idx is None else indices.eq(padding_idx % weight.shape[0]).select(bags, owners)
    sums, sizes = (
        narrow(own.scatter_add_rows(owners, bags + 1), 0, 0, bags) for own in (rows, Tensor.full([count, 1], 1, "f32"))
    )
    return [sums.div(sizes.maximum(1)) if mode == 1 else sums, *(Tensor.full(own.shape, 0, "i64") for own in at.results[1:])]


@rule("masked_scatter")
def masked_scatter(at: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    is_set = mask.broadcast_to(at.shape).reshape([math.prod(at.shape)])
    positions = is_set.select(is_set.cast("i64").cumsum(0).sub(1), 0)
    source = source.reshape([math.prod(source.shape)]) if 0 not in source.shape else Tensor.full([1], 0, at.dtype)
    return mask.select(source.gather_rows(positions).reshape(at.shape), x)


@rule("gather")
def gather(at: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    require(not sparse_grad, "the option sparse_grad")
    if 0 in index.shape:
        return Tensor.full(at.shape, 0, at.dtype)
    return at_least_1d(x).gather(dim, at_least_1d(index)).reshape(at.shape)


def fitted(at: Call, values: Operand, index: Tensor) -> Tensor:
    """The part of `values` that a scatter by `index` reads."""
    if not isinstance(values, Tensor):
        return Tensor.full(index.shape, values, at.dtype)
    values = at.cast(at_least_1d(values))
    for axis, size in enumerate(index.shape):
        values = narrow(values, axis, 0, size)
    return values


@rule("scatter.src", "scatter.value")
def scatter(at: Call, x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    if 0 in index.shape:
        return x
    x, index, zeros = at_least_1d(x), at_least_1d(index), Tensor.full(x.shape or [1], 0, "f32")
    if not isinstance(src, Tensor):
        is_named = zeros.scatter_add(dim, index, Tensor.full(index.shape, 1, "f32")).gt(0)
        return is_named.select(Tensor.full([], src, at.dtype), x).reshape(at.shape)
    origins = last_writers(zeros, axis_of(dim, x), index)
    written = fitted(at, src, index).reshape([math.prod(index.shape)]).gather_rows(origins.maximum(0))
    return origins.ge(0).select(written, x).reshape(at.shape)


@rule("scatter_add")
def scatter_add(at: Call, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    require(x.dtype in FLOATS, "adding integers by index")
    if 0 in index.shape:
        return x
    return at_least_1d(x).scatter_add(dim, at_least_1d(index), fitted(at, src, at_least_1d(index))).reshape(at.shape)


@rule("scatter_reduce")
def scatter_reduce(at: Call, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    require(x.dtype in FLOATS, "reducing integers by index")
    require(reduce != "prod", "the reduction prod")
    if 0 in index.shape:
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    values = fitted(at, src, index)
    counts = Tensor.full(x.shape, 0, "f32").scatter_add(dim, index, Tensor.full(index.shape, 1, "f32"))
    if not include_self:
        x = counts.gt(0).select({"amax": -math.inf, "amin": math.inf}.get(reduce, 0), x)
    if reduce in ("sum", "mean"):
        sums = x.scatter_add(dim, index, values)
        return (sums.div(counts.add(include_self).maximum(1)) if reduce == "mean" else sums).reshape(at.shape)
    return (
        x.scatter_max(dim, index, values) if reduce == "amax" else x.neg().scatter_max(dim, index, values.neg()).neg()
    ).reshape(at.shape)


@rule("index_reduce")
def index_reduce(at: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    source = at_least_1d(source)
    shape = [size if axis == axis_of(dim, source) else 1 for axis, size in enumerate(source.shape)]
    return scatter_reduce(at, x, dim, index.reshape(shape).broadcast_to(source.shape), source, reduce, include_self)


@rule("histc")
def histc(at: Call, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    require(min < max, "a range that depends on data")
    x = x.detach().cast("f32").reshape([math.prod(x.shape)])
    is_inside = x.ge(min).minimum(x.le(max))
    places = is_inside.select(x.sub(min).mul(bins).div(max - min), 0).cast("i64").minimum(bins - 1)
    return is_inside.cast("f32").scatter_add_rows(places, bins)


@rule("one_hot")
def one_hot(at: Call, x: Tensor, num_classes: int = -1) -> Tensor:
    return x.one_hot(at.shape[-1], at.dtype)
