"""Matmuls."""

import math

from .._native import Tensor
from .elementwise import scaled
from .table import Call, Number, rule


@rule("matmul", "mm.default", "bmm.default", "mv", "dot", "linalg_matmul")
def matmul(at: Call, x: Tensor, other: Tensor) -> Tensor:
    return at.cast(x).matmul(at.cast(other))


@rule("linear")
def linear(at: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, weight, bias = at.cast(x), at.cast(weight), at.cast_given(bias)
    if len(weight.shape) == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return x.linear(weight, bias)
    product = x.matmul(weight.t() if len(weight.shape) == 2 else weight)
    return product if bias is None else product.add(bias)


@rule("bilinear")
def bilinear(at: Call, first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, rows, columns = weight.shape
    halves = linear(at, second, weight.reshape([outputs * rows, columns])).reshape([*at.shape, rows])
    result = halves.mul(first.reshape([*at.shape[:-1], 1, rows])).sum_keepdim([-1]).reshape(at.shape)
    return result if bias is None else result.add(bias)


@rule("_cdist_forward")
def cdist(at: Call, x: Tensor, other: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """PyTorch itself turns many Euclidean distances into a matmul."""
    x, other = x.reshape([*x.shape[:-1], 1, x.shape[-1]]), other.reshape([*other.shape[:-2], 1, *other.shape[-2:]])
    return at.cast(x).sub(at.cast(other)).vector_norm_keepdim(p, [-1]).reshape(at.shape)


@rule("addmm.default", "baddbmm.default", "addmv")
def addmm(at: Call, x: Tensor, first: Tensor, second: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    if beta == alpha == 1 and len(second.shape) == 2 and x.shape == second.shape[1:] and math.prod(second.shape) > 0:
        return at.cast(first).linear(at.cast(second).t(), at.cast(x))
    product = matmul(at, first, second)
    product = product if alpha == 1 else product.mul(alpha)
    # With a factor of 0, even NaN is not read.
    return product if beta == 0 else product.add(scaled(at.cast(x), beta))
