"""Shapes, slices, joins and padding."""

import itertools
from typing import Any

import torch

from .._alias import Value, tensor_of
from .._errors import require
from .._native import Tensor
from .table import Call, Number, at_least_1d, axis_of, narrow, rule

RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
# These only pick or rearrange the elements of their first argument, and have no other tensor.
VIEWS = RESHAPES | {"permute", "transpose", "t", "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"}
MOVES = VIEWS | {"roll", "flip"}


@rule("view.default", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel", takes_constants=True)
@rule("view_as", "reshape_as", "prims.squeeze", "prims.collapse_view", "prims.split_dim", takes_constants=True)
def reshape(at: Call, x: Value, *_: Any, **__: Any) -> Value:
    return x.reshape(at.shape)


@rule("expand", "expand_as", "broadcast_to", takes_constants=True)
def expand(at: Call, x: Value, *_: Any, **__: Any) -> Value:
    return x if list(x.shape) == at.shape else x.broadcast_to(at.shape)


@rule("prims.broadcast_in_dim")
def broadcast_in_dim(at: Call, x: Tensor, shape: list[int], axes: list[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).broadcast_to(shape)


@rule("permute", "prims.transpose")
def permute(at: Call, x: Tensor, dims: list[int]) -> Tensor:
    return x.permute(dims)


@rule("transpose", "swapaxes", "swapdims")
def transpose(at: Call, x: Tensor, dim0: int, dim1: int) -> Tensor:
    return x.transpose(dim0, dim1) if x.shape else x


@rule("t", "numpy_T")
def reverse_axes(at: Call, x: Tensor) -> Tensor:
    return x.permute(list(reversed(range(len(x.shape)))))


@rule("slice")
def sliced(at: Call, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return x if at.shape == x.shape else x.slice_by(dim, start, max(start, end), step)


@rule("narrow.default")
def narrowed(at: Call, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return narrow(x, dim, start + x.shape[dim] * (start < 0), length)


@rule("select")
def select(at: Call, x: Tensor, dim: int, index: int) -> Tensor:
    return narrow(x, dim, index % x.shape[dim], 1).reshape(at.shape)


@rule("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes")
def split(at: Call, x: Tensor, _sizes: object, dim: int = 0) -> list[Tensor]:
    sizes = [part.shape[dim] for part in at.results]
    return x.split(dim, sizes)


@rule("unbind")
def unbind(at: Call, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.reshape(at.shape) for part in x.split(dim, [1] * x.shape[dim])]


@rule("cat", "concat", "concatenate", takes_constants=True)
def cat(at: Call, tensors: list[Value], dim: int = 0) -> Tensor:
    # An empty vector may join tensors of any shape.
    parts = [at.cast(tensor_of(own)) for own in tensors if len(own.shape) == len(at.shape) and own.shape[dim] > 0]
    if len(at.shape) < 4 and not any(own.is_tracked for own in parts):
        # The result lies as the first part does. A table, such as RoPE's, is read by rows.
        parts[:1] = [own.contiguous() for own in parts[:1]]
    return Tensor.concat(parts, dim) if len(parts) > 1 else parts[0] if parts else Tensor.full(at.shape, 0, at.dtype)


@rule("stack")
def stack(at: Call, tensors: list[Tensor], dim: int = 0) -> Tensor:
    shape = at.shape
    shape[dim] = 1
    return Tensor.concat([at.cast(own).reshape(shape) for own in tensors], dim)


@rule("repeat")
def repeat(at: Call, x: Tensor, repeats: list[int]) -> Tensor:
    sizes = [1] * (len(repeats) - len(x.shape)) + x.shape
    apart = x.reshape([own for size in sizes for own in (1, size)])
    return apart.broadcast_to(list(itertools.chain(*zip(repeats, sizes, strict=True)))).reshape(at.shape)


@rule("repeat_interleave.self_int")
def repeat_interleave(at: Call, x: Tensor, repeats: int, dim: int | None = None, output_size: int | None = None) -> Tensor:
    after = len(x.shape) if dim is None else axis_of(dim, x) + 1
    before, rest = x.shape[:after], x.shape[after:]
    return x.reshape([*before, 1, *rest]).broadcast_to([*before, repeats, *rest]).reshape(at.shape)


@rule("flip", "prims.rev")
def flip(at: Call, x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims if x.shape else []:
        x = x.flip(dim)
    return x


@rule("roll")
def roll(at: Call, x: Tensor, shifts: list[int], dims: list[int] | None = None) -> Tensor:
    x = at_least_1d(x) if dims else x.reshape([torch.Size(x.shape).numel()])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        if (size := x.shape[dim]) and (shift := shift % size):
            x = Tensor.concat(x.split(dim, [size - shift, shift])[::-1], dim)
    return x.reshape(at.shape)


@rule("pad")
def pad(at: Call, x: Tensor, pad: list[int], mode: str = "constant", value: Number | None = None) -> Tensor:
    for axis, before, after in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        sizes, size = [max(before, 0), max(after, 0)], x.shape[axis]
        if mode == "circular":
            require(min(before, after) >= 0, "circular padding that is negative")
            x = Tensor.concat([narrow(x, axis, size - before, before), x, narrow(x, axis, 0, after)], axis)
        elif any(sizes):
            methods = {"reflect": x.pad_reflect, "replicate": x.pad_replicate}
            x = x.pad(axis, sizes, value or 0) if mode == "constant" else methods[mode](axis, sizes)
        x = narrow(x, axis, max(-before, 0), size + before + after)
    return x


@rule("constant_pad_nd")
def constant_pad_nd(at: Call, x: Tensor, sizes: list[int], value: Number = 0) -> Tensor:
    return pad(at, x, sizes, "constant", value)


@rule("tril")
def tril(at: Call, x: Tensor, diagonal: int = 0) -> Tensor:
    return distances(x).le(diagonal).select(x, x.full_like(0))


@rule("triu")
def triu(at: Call, x: Tensor, diagonal: int = 0) -> Tensor:
    return distances(x).ge(diagonal).select(x, x.full_like(0))


@rule("fill_diagonal_")
def fill_diagonal(at: Call, x: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    require(len(x.shape) == 2 and not wrap, "more than two axes, or the option wrap")
    return distances(x).eq(0).select(Tensor.full([], fill_value, at.dtype), x)


def distances(x: Tensor) -> Tensor:
    """How far each element of the last two axes is above the diagonal."""
    rows, columns = x.shape[-2:]
    return Tensor.arange(columns, "i64").sub(Tensor.arange(rows, "i64").reshape([rows, 1]))


@rule("diagonal")
def diagonal(at: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    axes = [axis_of(dim1, x), axis_of(dim2, x)]
    rows, columns = (x.shape[axis] for axis in axes)
    matrices = x.permute([own for own in range(len(x.shape)) if own not in axes] + axes)
    if (length := at.shape[-1]) == 0:
        return narrow(matrices.reshape([*at.shape[:-1], rows * columns]), -1, 0, 0)
    start = offset if offset >= 0 else -offset * columns
    return matrices.reshape([*at.shape[:-1], rows * columns]).slice_by(
        -1, start, start + (length - 1) * (columns + 1) + 1, columns + 1
    )


@rule("unfold")
def unfold(at: Call, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis, x = axis_of(dimension, x), at_least_1d(x)
    positions = torch.arange(x.shape[axis], device="cpu").unfold(0, size, step)
    rest = [own for own in range(len(x.shape)) if own != axis]
    windows = x.permute([axis, *rest]).gather_rows(tensor_of(positions))
    order = list(range(2, len(windows.shape)))
    return windows.permute([*order[:axis], 0, *order[axis:], 1]).reshape(at.shape)
