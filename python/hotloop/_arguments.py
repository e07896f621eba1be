"""The tensors among a step's arguments, and a key for all the rest."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch

from ._watch import PLAIN


def describe(value: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """What a trace holds for. The tensors in `value` are appended to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.dtype
    if isinstance(value, (tuple, list)):
        return type(value), *(describe(own, tensors) for own in value)
    if isinstance(value, Mapping):
        return type(value), *((key, describe(own, tensors)) for key, own in value.items())
    if isinstance(value, (*PLAIN, Enum)):
        return type(value), value
    raise TypeError(f"a step takes tensors, plain values, and lists and dictionaries of those, not {type(value).__name__}")


def replaced(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """`value` with other tensors, in the order of `describe`."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([replaced(own, tensors) for own in value])
    if isinstance(value, Mapping):
        return type(value)({key: replaced(own, tensors) for key, own in value.items()})  # type: ignore[call-arg]
    return value
