"""The table of rules, and what a rule is given."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .._alias import Value
from .._memory import Meta, name_of
from .._native import Tensor
from .._origins import Origin

if TYPE_CHECKING:
    from .._lower import Lowering

Function = TypeVar("Function", bound=Callable[..., Any])
Number = bool | int | float
Operand = Tensor | Number
FLOATS = ("f16", "bf16", "f32")


class Rule(NamedTuple):
    function: Callable[..., Any]
    # Whether constants come as PyTorch's tensors, whose elements the rule can look at.
    takes_constants: bool


RULES: dict[str, Rule] = {}


def rule(*names: str, takes_constants: bool = False) -> Callable[[Function], Function]:
    """A name is one overload, such as `max.dim`, or all that have no rule of their own, such as `max`."""

    def register(function: Function) -> Function:
        for name in names:
            assert name not in RULES, name
            RULES[name] = Rule(function, takes_constants)
        return function

    return register


def find(target: Any) -> Rule | None:
    name = ("" if target.namespace == "aten" else f"{target.namespace}.") + target.overloadpacket.__name__
    return RULES.get(f"{name}.{target._overloadname}") or RULES.get(name)


class Call:
    """One call, with the shape and the type that PyTorch gave its first result."""

    def __init__(self, lowering: "Lowering", results: list[Meta]) -> None:
        self.lowering, self.results = lowering, results

    @property
    def shape(self) -> list[int]:
        return list(self.results[0].shape)

    @property
    def dtype(self) -> str:
        return name_of(self.results[0].dtype)

    def cast(self, tensor: Tensor) -> Tensor:
        """In the result's type. Under autocast, that is how a matmul gets its operands."""
        return self.lowering.origins.cast(tensor, self.dtype)

    def cast_given(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.cast(tensor)

    def widened(self, tensor: Tensor) -> Tensor:
        """In f32, if the result is."""
        return self.cast(tensor) if self.dtype == "f32" else tensor

    def origin(self, value: Any) -> Origin:
        return self.lowering.origins.of(value)

    def narrowest(self, tensor: Tensor) -> Tensor:
        return self.lowering.origins.narrowest(tensor)

    def draws(self) -> None:
        """Says that the step needs a seed."""
        self.lowering.is_random = True


def axis_of(dim: int, x: Tensor | Value) -> int:
    """PyTorch lets a scalar have an axis 0."""
    return dim % max(len(x.shape), 1)


def at_least_1d(x: Tensor) -> Tensor:
    return x.reshape(x.shape or [1])


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return x.slice_by(axis, start, start + length, 1)


Sizes = list[int] | int


def repeated(sizes: Sequence[int] | int, count: int) -> list[int]:
    """One size stands for all axes."""
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return sizes * count if len(sizes) == 1 else sizes


def of_image(sizes: Sizes, rank: int, absent: int) -> list[int]:
    """For both axes of an image. A sequence is an image of one row, and has `absent` down it."""
    return [absent] * (2 - rank) + repeated(sizes, rank)
