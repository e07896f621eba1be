"""The residual stream, which autocast leaves in f32 between branches in bf16.

Where a norm reads it, it is stored as two bf16, which keep 16 of its 24 bits. The norm reads only the first, and the gradient is one
bf16. All that waits for a norm, since other sums of those types may be terms of the loss.
"""

from typing import NamedTuple

import torch

from .._native import Tensor
from .._origins import Origin
from .table import Call


class Residual(NamedTuple):
    """A tensor as `values + offset`. A layer norm does not see the offset, which would take the bits of a rounded value."""

    values: Tensor
    offset: Tensor | None
    # What a norm has read for it.
    rounded: Tensor | None = None


def parts_of(origin: Origin) -> tuple[Tensor, Tensor] | None:
    """The activations in f32 and the branch in bf16, if a call adds such."""
    if origin.name != "add" or origin.kwargs or not all(isinstance(own, Tensor) for own in origin.args):
        return None
    branch, stream = sorted(origin.args, key=lambda own: own.dtype)
    is_residual = (stream.dtype, branch.dtype) == ("f32", "bf16") and stream.shape == branch.shape and len(stream.shape) >= 3
    return (stream, branch) if is_residual else None


def with_bf16_gradient(x: Tensor) -> Tensor:
    return x.detach().with_gradient(x, lambda gradient: gradient.cast("bf16"))


def residual(at: Call, origin: Origin) -> Tensor | None:
    """A sum that goes on from a stream as it is stored."""
    if (parts := parts_of(origin)) is None or (stream := at.lowering.residuals.get(parts[0])) is None:
        return None
    values = stream.values.add(parts[1])
    result = values if stream.offset is None else values.add(stream.offset)
    at.lowering.residuals[result] = Residual(values, stream.offset)
    return result


def is_post_norm(at: Call, x: Tensor) -> bool:
    """Whether `x` is a sum in a stream that passes through its norms, as BERT's does. That stays in f32."""
    parts = parts_of(at.origin(x))
    return at.lowering.autocast == torch.bfloat16 and parts is not None and at.origin(parts[0]).name == "layer_norm"


def for_norm(at: Call, x: Tensor, centres: bool) -> Tensor:
    """What a norm along the last axis reads for `x`. One that `centres` its input may get it with another mean."""
    if at.lowering.autocast != torch.bfloat16 or (parts := parts_of(at.origin(x))) is None:
        return x
    if is_post_norm(at, x):
        return with_bf16_gradient(x)
    stream = at.lowering.residuals.get(x)
    if stream is None or (stream.offset is not None) != centres:
        # From here on only branches move the mean, and those are rounded at their own size.
        offset = parts[0].detach().mean_keepdim([len(x.shape) - 1]) if centres else None
        stream = Residual(x if offset is None else x.sub(offset), offset)
    if stream.rounded is not None:
        return stream.rounded
    values = with_bf16_gradient(stream.values)
    high, low = values.detach().high_and_low()
    rounded, whole = (
        own.with_gradient(values, lambda gradient: gradient) for own in (high.cast("f32"), low.add(high.cast("f32")))
    )
    at.lowering.residuals[x] = Residual(whole, stream.offset, rounded)
    return rounded
