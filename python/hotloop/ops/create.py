"""Tensors that are filled with one value or with random numbers, copies, and changes of type."""

from typing import Any

import torch

from .._alias import Value, tensor_of
from .._errors import require
from .._native import Tensor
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


@rule("randint.low", "randint.low_generator")
def randint_between(at: Call, low: int, high: int, size: list[int], generator: object = None, **_: Any) -> Tensor:
    seeded(generator)
    # An f32 has 2^24 steps, which a wider range would share too unevenly.
    require(high - low <= 1 << 17, "a range of more than 131,072 integers")
    return uniform(at).mul(high - low).cast("i64").minimum(high - low - 1).add(low)


@rule("randint.default", "randint.generator")
def randint(at: Call, high: int, size: list[int], generator: object = None, **_: Any) -> Tensor:
    return randint_between(at, 0, high, size, generator)


@rule("bernoulli_", "bernoulli.p", takes_constants=True)
def bernoulli_of(at: Call, x: Value, p: Value | float = 0.5, generator: object = None) -> Tensor:
    seeded(generator)
    return uniform(at).lt(p if isinstance(p, (int, float)) else tensor_of(p))


@rule("bernoulli.default")
def bernoulli(at: Call, x: Tensor, generator: object = None) -> Tensor:
    require(x.dtype in FLOATS, "probabilities that are not floats")
    return bernoulli_of(at, x, x, generator)
