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


@rule("addmm.default", "baddbmm.default", "addmv")
def addmm(at: Call, x: Tensor, first: Tensor, second: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    if beta == alpha == 1 and len(second.shape) == 2 and x.shape == second.shape[1:] and math.prod(second.shape) > 0:
        return at.cast(first).linear(at.cast(second).t(), at.cast(x))
    product = matmul(at, first, second)
    product = product if alpha == 1 else product.mul(alpha)
    # With a factor of 0, even NaN is not read.
    return product if beta == 0 else product.add(scaled(at.cast(x), beta))
