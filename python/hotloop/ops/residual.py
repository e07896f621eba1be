"""The residual stream, which autocast leaves in f32 between branches in bf16.

It keeps at least 16 of its 24 bits, but the norms beside it and its gradient move half the bytes.
"""

from .._native import Tensor
from .._origins import Origin
from .table import Call


def is_residual(origin: Origin) -> bool:
    """Whether a call adds a branch in bf16 to activations in f32."""
    if origin.name != "add" or origin.kwargs or not all(isinstance(own, Tensor) for own in origin.args):
        return False
    first, second = origin.args
    return {first.dtype, second.dtype} == {"f32", "bf16"} and first.shape == second.shape and len(first.shape) >= 3


def with_bf16_gradient(x: Tensor) -> Tensor:
    return x.detach().with_gradient(x, lambda gradient: gradient.cast("bf16"))


def residual(at: Call, origin: Origin) -> Tensor | None:
    """The sum, if it is one. The branch's gradient is rounded anyway, and the stream shares it."""
    if not is_residual(origin):
        return None
    first, second = map(at.lowering.origins.cheapest, origin.args)
    return with_bf16_gradient(first.add(second))


def is_post_norm(at: Call, x: Tensor) -> bool:
    """Whether `x` is a sum in a stream that passes through its norms, as BERT's does."""
    origin = at.origin(x)
    return is_residual(origin) and any(own.dtype == "f32" and at.origin(own).name == "layer_norm" for own in origin.args)


def for_norm(at: Call, x: Tensor) -> Tensor:
    """What a norm reads for `x`. A stream is stored as its value in bf16, which the norm gets, and the rest in bf16."""
    if not is_residual(at.origin(x)) or is_post_norm(at, x):
        return x
    high, low = x.detach().high_and_low()
    rounded, whole = high.cast("f32"), high.cast("f32").add(low)
    at.lowering.origins.stands_for(x, whole.with_gradient(x, lambda gradient: gradient))
    return rounded.with_gradient(x, lambda gradient: gradient)
