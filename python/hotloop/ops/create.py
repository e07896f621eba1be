"""Tensors that are filled with one value or with random numbers, copies, and changes of type."""

import math
from typing import Any

import torch

from .._alias import Value, tensor_of
from .._errors import require
from .._native import Tensor
from .elementwise import as_tensor
from .reduce import check, count_before
from .table import FLOATS, Call, Operand, rule

# What is empty is zeros here, so that a run repeats.
ZEROS = [
    "zeros",
    "zeros_like",
    "new_zeros",
    "zero",
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
    "new_empty_strided",
    "empty_permuted",
]
ONES = ["ones", "ones_like", "new_ones"]
# Their results are constants that take no memory, whatever their arguments are.
FILLS = {*ZEROS, *ONES, "full", "full_like", "new_full"}
# Operators whose form without the underscore has other arguments.
IN_PLACE_ONLY = {"bernoulli_", "normal_"}


def filled(at: Call, value: Any) -> torch.Tensor:
    return torch.full((), value, dtype=at.results[0].dtype, device="cpu").expand(at.shape)


rule(*ZEROS, takes_constants=True)(lambda at, *_, **__: filled(at, 0))
rule(*ONES, takes_constants=True)(lambda at, *_, **__: filled(at, 1))
rule("full", "full_like", takes_constants=True)(lambda at, _, fill_value, **__: filled(at, fill_value))
rule("new_full", takes_constants=True)(lambda at, _, size, fill_value, **__: filled(at, fill_value))


@rule("fill")
def fill(at: Call, x: Tensor, value: Operand) -> Value:
    return at.cast(value).broadcast_to(at.shape) if isinstance(value, Tensor) else filled(at, value)


@rule("copy", takes_constants=True)
def copy(at: Call, x: Value, src: Value, non_blocking: bool = False) -> Value:
    # `src` may have more axes, of size 1.
    shape = list(src.shape)[max(len(src.shape) - len(at.shape), 0) :]
    return src.reshape(shape).broadcast_to(at.shape)


@rule(
    "to", "_to_copy", "type_as", "clone", "contiguous", "alias", "lift_fresh", "lift_fresh_copy", "positive", takes_constants=True
)
@rule("prims.convert_element_type", "resolve_conj", "resolve_neg", takes_constants=True)
def same(at: Call, x: Value, *_: Any, **__: Any) -> Value:
    """A step has one device, and chooses its own layouts."""
    return x


@rule("detach")
def detach(at: Call, x: Tensor) -> Tensor:
    return x.detach()


def uniform(at: Call) -> Tensor:
    """From 0 to below 1, where Hotloop's are above 0 and reach 1."""
    at.draws()
    return Tensor.uniform(at.shape, 0, 1).neg().add(1).minimum(1 - 2**-24)


def seeded(generator: object) -> None:
    require(generator is None, "a generator of your own")


@rule("rand", "rand_like", takes_constants=True)
def rand(at: Call, *_: Any, generator: object = None, **__: Any) -> Tensor:
    seeded(generator)
    return uniform(at).minimum(1 - torch.finfo(at.results[0].dtype).eps / 2)


@rule("uniform", takes_constants=True)
def uniform_between(at: Call, x: Value, low: float = 0, high: float = 1, generator: object = None) -> Tensor:
    return rand(at, generator=generator).mul(high - low).add(low)


@rule("randn", "randn_like", takes_constants=True)
def randn(at: Call, *_: Any, generator: object = None, **__: Any) -> Tensor:
    seeded(generator)
    at.draws()
    return Tensor.normal(at.shape, 0, 1)


@rule("normal_", takes_constants=True)
def normal(at: Call, x: Value, mean: float = 0, std: float = 1, generator: object = None) -> Tensor:
    return randn(at, generator=generator).mul(std).add(mean)


@rule("normal")
def normal_around(at: Call, mean: Operand, std: Operand = 1, *_: Any, generator: object = None, **__: Any) -> Tensor:
    """As in PyTorch, the mean and the deviation get gradients of 0."""
    drawn = randn(at, generator=generator).mul(as_tensor(std)).add(as_tensor(mean))
    return drawn.detach().with_gradient(drawn, lambda gradient: gradient.full_like(0)) if drawn.is_tracked else drawn


@rule("randint.low", "randint.low_generator")
def randint_between(at: Call, low: int, high: int, size: list[int], generator: object = None, **_: Any) -> Tensor:
    seeded(generator)
    # An f32 has 2^24 steps, which a wider range would share too unevenly.
    require(high - low <= 1 << 17, "a range of more than 131,072 integers")
    return uniform(at).mul(high - low).cast("i64").minimum(high - low - 1).add(low)


@rule("randint.default", "randint.generator")
def randint(at: Call, high: int, size: list[int], generator: object = None, **_: Any) -> Tensor:
    return randint_between(at, 0, high, size, generator)


@rule("randint_like.default", "randint_like.low_dtype", takes_constants=True)
def randint_like(at: Call, x: Value, *ends: int, **_: Any) -> Tensor:
    return randint_between(at, ends[0] if ends[1:] else 0, ends[-1], at.shape)


@rule("randperm")
def randperm(at: Call, n: int, generator: object = None, **_: Any) -> Tensor:
    seeded(generator)
    return uniform(at).top_k(0, n)[1]


@rule("multinomial")
def multinomial(at: Call, x: Tensor, num_samples: int, replacement: bool = False, generator: object = None) -> Tensor:
    seeded(generator)
    x = x.detach().cast("f32")
    is_weight, has_any = x.ge(0).minimum(x.lt(math.inf)), x.max_keepdim([-1]).gt(0)
    check(at, is_weight.minimum(has_any), "the weights of multinomial are negative, not finite or all 0")
    if replacement and num_samples > 1:
        sums = x.cumsum(-1)
        return count_before(sums, uniform(at).mul(sums.max_keepdim([-1])), True).minimum(x.shape[-1] - 1)
    # A race of exponential times, which must stay above 0.
    at.draws()
    return x.div(Tensor.uniform(x.shape, 0, 1).minimum(1 - 2**-24).ln().neg()).top_k(-1, num_samples)[1]


@rule("bernoulli_", "bernoulli.p", takes_constants=True)
def bernoulli_of(at: Call, x: Value, p: Value | float = 0.5, generator: object = None) -> Tensor:
    seeded(generator)
    return uniform(at).lt(p if isinstance(p, (int, float)) else tensor_of(p))


@rule("bernoulli.default")
def bernoulli(at: Call, x: Tensor, generator: object = None) -> Tensor:
    require(x.dtype in FLOATS, "probabilities that are not floats")
    return bernoulli_of(at, x, x, generator)
