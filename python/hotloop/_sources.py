"""The user's tensors in one recording: inputs, parameters, buffers, and whatever else the loss function holds."""

import itertools
from collections.abc import Iterator

import torch

from ._alias import Slot, StateSlot
from ._errors import Problem, require
from ._lower import Lowering
from ._memory import Meta, can_be_state, memory
from ._native import Stream, Tensor
from ._optimizer import Updater


class Sources:
    def __init__(
        self,
        stream: Stream,
        device: torch.device,
        optimized: set[torch.Tensor],
        updater: Updater | None,
        names: dict[torch.Tensor, str],
        inputs: list[Tensor],
    ) -> None:
        self.stream, self.device, self.optimized, self.updater = stream, device, optimized, updater
        self.names, self.inputs = names, inputs
        self.lowering = Lowering(device, self.slot)
        # Tensors with the same elements are one state. The first of them stands for all.
        self.shared: dict[object, tuple[torch.Tensor, Slot]] = {}
        self.trained = {place_of(own): own for own in (updater.params if updater else [])}
        self.written: set[torch.Tensor] = set()
        self.read: list[torch.Tensor] = []

    def name(self, tensor: torch.Tensor) -> str:
        return self.names.get(tensor, f"a tensor of shape {list(tensor.shape)}")

    def slot(self, source: int | torch.Tensor) -> Slot:
        if isinstance(source, int):
            return Slot(self.inputs[source], "an input")
        name = self.name(source)
        require(source.device == self.device, f"{name} is on {source.device}, and the step on {self.device}")
        require(source.grad_fn is None, f"{name} was computed from a parameter outside the loss function")
        require(not has_hooks(source), f"a hook on {name}")
        self.read.append(source)
        if source.requires_grad and source in self.optimized and source.numel() > 0:
            require(source.dtype == torch.float32, f"training a parameter of type {source.dtype}; keep it in float32")
            return self._parameter(source)
        if (place := place_of(source)) not in self.shared:
            self.shared[place] = source, self._untrained(source)
        return self.shared[place][1]

    def _parameter(self, source: torch.Tensor) -> Slot:
        if self.updater is None:
            return Slot(memory(self.stream, source).tensor(), "a trained parameter")
        require(self.trained[place_of(source)] is source, f"{self.name(source)} shares its memory with another parameter")
        param = self.updater.natives[source]
        master = param.master()
        if self.updater.bf16:
            self.lowering.origins.cast(self.lowering.origins.rounds_by(master, param.value), "bf16")
        self.written.add(source)
        return Slot(master, "a trained parameter")

    def _untrained(self, source: torch.Tensor) -> Slot:
        if self.updater and place_of(source) in self.trained:
            return Slot(self.updater.states[self.trained[place_of(source)]].get(), "a parameter")
        if not can_be_state(self.stream, source):
            return Slot(memory(self.stream, source).tensor(), f"{self.name(source)}, a view with gaps or an odd start,")
        return StateSlot(memory(self.stream, source).state(), lambda: self.written.add(source))

    def overlaps(self) -> Iterator[Problem]:
        """The compiler orders reads and writes by state, so it would miss those of another view of the same memory."""
        written = {place_of(own) for own in self.written}
        distinct = {place_of(own): own for own in self.read if own.numel() > 0}
        ordered = sorted(distinct.values(), key=torch.Tensor.data_ptr)
        for index, first in enumerate(ordered):
            end = first.data_ptr() + Meta.of(first).span * first.element_size()
            for second in itertools.takewhile(lambda own, end=end: own.data_ptr() < end, ordered[index + 1 :]):  # type: ignore[misc, unused-ignore]
                if written & {place_of(first), place_of(second)}:
                    yield Problem(f"{self.name(first)} and {self.name(second)} overlap in memory, and the step changes one")


def place_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
