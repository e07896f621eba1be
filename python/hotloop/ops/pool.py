"""Pooling and resizing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .._alias import tensor_of
from .._errors import require
from .._native import Tensor
from .table import Call, Sizes, of_image, repeated, rule


def pooled(rank: int, at: Call, x: Tensor, window: list[Sizes], pool: Callable[[Tensor, list[list[int]]], Tensor]) -> Tensor:
    """`pool` takes images, and the size, the stride and the padding on those. A sequence is an image of one row."""
    *batch, channels = x.shape[:-rank]
    lead, options = [math.prod(batch), channels], list(zip((repeated(own, rank) for own in window), (1, 1, 0), strict=True))
    if rank < 3:
        images = x.reshape(lead + [1] * (2 - rank) + x.shape[-rank:])
        return pool(images, [of_image(own, rank, absent) for own, absent in options]).reshape(at.shape)
    # First each layer of a volume, and then along the depth.
    depth, *sides = x.shape[-3:]
    layers = pool(x.reshape([lead[0], channels * depth, *sides]), [own[1:] for own, _ in options])
    columns = layers.reshape([*lead, depth, math.prod(at.shape[-2:])])
    return pool(columns, [[own[0], absent] for own, absent in options]).reshape(at.shape)


def max_pool(
    rank: int,
    at: Call,
    x: Tensor,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    require(set(repeated(dilation, rank)) == {1}, "the option dilation")
    return pooled(rank, at, x, [size, stride or size, padding], lambda images, window: images.max_pool2d(window, ceil_mode))


def avg_pool(
    rank: int,
    at: Call,
    x: Tensor,
    size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    require(divisor_override is None, "the option divisor_override")
    window = [size, stride or size, padding]
    return pooled(rank, at, x, window, lambda images, window: images.avg_pool2d(window, ceil_mode, count_include_pad))


def adaptive_avg_pool(rank: int, at: Call, x: Tensor, output_size: Sizes) -> Tensor:
    if set(at.shape[-rank:]) == {1}:
        return x.mean_keepdim(list(range(-rank, 0)))
    for axis in range(-rank, 0):
        x = x if x.shape[axis] == at.shape[axis] else x.adaptive_avg_pool(axis, at.shape[axis])
    return x


def adaptive_max_pool(rank: int, at: Call, x: Tensor, output_size: Sizes) -> list[Tensor]:
    """Also gives the place of each maximum among the pooled axes, which a step works out only if it is used."""
    places = Tensor.arange(math.prod(x.shape[-rank:]), "f32").reshape(x.shape[-rank:]).broadcast_to(x.shape)
    for axis in range(-1, -rank - 1, -1):
        old, new = x.shape[axis], at.shape[axis]
        windows = [(own * old // new, -(-(own + 1) * old // new)) for own in range(new)]
        shape = [*x.shape[:axis], 1, *x.shape[axis:][1:]]
        firsts = [x.slice_by(axis, start, end, 1).argmax(axis).add(start).reshape(shape) for start, end in windows]
        chosen = Tensor.concat(firsts, axis)
        x, places = x.gather(axis, chosen), places.gather(axis, chosen)
    return [x, places]


def resized(filter: str, at: Call, x: Tensor, align_corners: bool, scales: list[float | None] | None) -> Tensor:
    x, scales = x if filter.startswith("nearest") else at.widened(x), scales or [None] * (len(x.shape) - 2)
    factors = [new / old for new, old in zip(at.shape[2:], x.shape[2:], strict=True)]
    is_whole = all(factor == int(factor) and scale in (None, factor) for factor, scale in zip(factors, scales, strict=True))
    if filter.startswith("nearest") and len(factors) == 2 and is_whole:
        return x.upsample_nearest2d([int(factor) for factor in factors])
    for axis, scale in enumerate(scales, 2):
        # As in PyTorch, a line or a nearest element leaves an axis alone that keeps its length.
        if x.shape[axis] != at.shape[axis] or filter == "cubic":
            x = x.resize(axis, at.shape[axis], filter, align_corners, scale)
    return x


def nearest(filter: str, at: Call, x: Tensor, size: list[int] | None, scale_factors: list[float | None] | None) -> Tensor:
    return resized(filter, at, x, False, scale_factors)


def interpolated(
    filter: str, at: Call, x: Tensor, size: list[int] | None, align_corners: bool, scale_factors: list[float | None] | None
) -> Tensor:
    return resized(filter, at, x, align_corners, scale_factors)


def antialiased(resize: Any, at: Call, x: Tensor, size: list[int] | None, align_corners: bool, *scales: Any) -> Tensor:
    """A matmul along each axis, by what PyTorch's `resize` makes of an identity matrix."""
    # The factors come as a list or None, or else one by one.
    x, factors = x.cast("f32"), [*(scales[0] if scales and isinstance(scales[0], list) else scales), None, None][:2]
    for axis in -1, -2:
        old, scale = x.shape[-1], factors[axis]
        identity = torch.eye(old, dtype=torch.float32, device="cpu").view(1, old, 1, old)
        matrix = resize(identity, [1, at.shape[axis]], align_corners, None, scale)[0, :, 0]
        x = x.matmul(tensor_of(matrix)).transpose(-1, -2)
    return x


for rank in 1, 2, 3:
    rule(f"max_pool{rank}d")(functools.partial(max_pool, rank))
    rule(f"avg_pool{rank}d")(functools.partial(avg_pool, rank))
for rank, line in enumerate(["linear", "bilinear", "trilinear"], 1):
    rule(f"adaptive_avg_pool{rank}d")(functools.partial(adaptive_avg_pool, rank))
    rule(f"adaptive_max_pool{rank}d")(functools.partial(adaptive_max_pool, rank))
    rule(f"upsample_nearest{rank}d.vec")(functools.partial(nearest, "nearest"))
    rule(f"_upsample_nearest_exact{rank}d.vec")(functools.partial(nearest, "nearest-exact"))
    rule(f"upsample_{line}{rank}d.vec")(functools.partial(interpolated, "linear"))
rule("upsample_bicubic2d.vec")(functools.partial(interpolated, "cubic"))
for name in "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa":
    rule(name)(functools.partial(antialiased, getattr(torch.ops.aten, name).default))
