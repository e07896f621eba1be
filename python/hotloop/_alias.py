"""PyTorch's views and in-place operators, on tensors that never change.

A slot holds the present value of one PyTorch tensor. A view's slot derives its value again when its base has a new one, and
a write to it makes a new value for the base.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch

from ._errors import Lacking, require
from ._memory import Meta, upload
from ._native import State, Tensor

# A constant is still PyTorch's, on the CPU.
Value: TypeAlias = Tensor | torch.Tensor


def is_tracked(value: Value) -> bool:
    return isinstance(value, Tensor) and value.is_tracked


def tensor_of(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else upload(value)


class Slot:
    def __init__(self, value: Value, refusal: str = "") -> None:
        """With a `refusal`, which says what the tensor is, it cannot be written."""
        self.value, self.refusal = value, refusal

    def read(self) -> Value:
        return self.value

    def write(self, value: Value) -> None:
        require(not self.refusal, f"changing {self.refusal} in place")
        self.value = value


class StateSlot(Slot):
    """One of the user's tensors, which a write changes for good."""

    def __init__(self, state: State, is_written: Callable[[], None]) -> None:
        self.state, self.is_written = state, is_written

    def read(self) -> Value:
        return self.state.get()

    def write(self, value: Value) -> None:
        require(not is_tracked(value), "storing a tensor that has a gradient in a buffer; detach it")
        self.state.assign(tensor_of(value))
        self.is_written()


class ViewSlot(Slot):
    def __init__(self, base: Slot, whole: Meta, part: Meta, derive: Callable[[Value], Value]) -> None:
        self.base, self.whole, self.part, self.derive = base, whole, part, derive
        self.seen = base.read()
        self.value = derive(self.seen)

    def read(self) -> Value:
        if (base := self.base.read()) is not self.seen:
            self.seen, self.value = base, self.derive(base)
        return self.value

    def write(self, value: Value) -> None:
        old = self.base.read()
        require(is_tracked(self.read()) or not is_tracked(old), "changing a tensor in place behind autograd's back")
        if isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor):
            self.base.write(pasted_on_host(self.whole, self.part, old, value))
        else:
            self.base.write(pasted(self.whole, self.part, old, tensor_of(value)))


def pasted_on_host(whole: Meta, part: Meta, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if any(step == 0 for step, _ in whole.axes + part.axes):
        raise Lacking("changing an expanded tensor in place")
    memory = old.new_empty(max(whole.offset + whole.span, part.offset + part.span))
    result = memory.as_strided(whole.shape, whole.strides, whole.offset).copy_(old)
    memory.as_strided(part.shape, part.strides, part.offset).copy_(new)
    return result


def pasted(whole: Meta, part: Meta, old: Value, new: Tensor) -> Tensor:
    """`old`, with `new` in the place of its view `part`. Only the strides say where that is."""
    if math.prod(part.shape) == 0:
        return tensor_of(old)
    is_dense = whole.is_packed(in_any_order=False) and part.is_packed(in_any_order=False)
    if math.prod(whole.shape) == math.prod(part.shape) and (is_dense or whole.axes == part.axes):
        return new.reshape(whole.shape)
    for axis, (size, step) in enumerate(zip(whole.shape, whole.strides, strict=True)):
        length = math.prod(part.shape) * size // math.prod(whole.shape)
        start, rest = divmod(part.offset - whole.offset, step or 1)
        sliced = whole._replace(shape=(*whole.shape[:axis], length, *whole.shape[axis + 1 :]))
        if sliced.axes == part.axes and rest == 0 and 0 <= start <= size - length:
            return tensor_of(old).with_slice(axis, start, new.reshape(sliced.shape))
    count = math.prod(part.shape)
    origins = pasted_on_host(
        whole, part, torch.full(whole.shape, -1, device="cpu"), torch.arange(count, device="cpu").view(part.shape)
    )
    return upload(origins >= 0).select(new.reshape([count]).gather_rows(upload(origins.clamp(min=0))), tensor_of(old))
