"""The user's tensors in one recording: inputs, parameters, buffers, and whatever else the loss function holds."""

import itertools
from collections.abc import Iterator

import torch

from ._alias import Slot, StateSlot
from ._errors import Problem, require
from ._lower import Lowering, leaves
from ._memory import Meta, can_be_state, memory, name_of
from ._native import Param, Stream, Tensor
from ._nodes import Node
from ._optimizer import Updater
from ._shards import mark_of, whole_meta

# Under autocast, these round all their operands.
ROUNDING = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d", "convolution")


class Sources:
    def __init__(
        self,
        stream: Stream,
        device: torch.device,
        optimized: set[torch.Tensor],
        updater: Updater | None,
        names: dict[torch.Tensor, str],
        inputs: list[Tensor],
        shards: dict[torch.Tensor, Param],
        nodes: list[Node],
    ) -> None:
        self.stream, self.device, self.optimized, self.updater = stream, device, optimized, updater
        self.names, self.inputs, self.shards = names, inputs, shards
        self.read_unrounded = read_unrounded(nodes) if shards else set()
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
        if source.requires_grad and source in self.optimized and 0 not in whole_meta(source).shape:
            require(source.dtype == torch.float32, f"training a parameter of type {source.dtype}; keep it in float32")
            return self._parameter(source)
        if (place := place_of(source)) not in self.shared:
            self.shared[place] = source, self._untrained(source)
        return self.shared[place][1]

    def _parameter(self, source: torch.Tensor) -> Slot:
        if self.updater is None:
            return (
                self._gathered(source)
                if source in self.shards
                else Slot(memory(self.stream, source).tensor(), "a trained parameter")
            )
        require(self.trained[place_of(source)] is source, f"{self.name(source)} shares its memory with another parameter")
        self.written.add(source)
        param = self.updater.natives[source]
        if mark_of(source):
            return self._gathered(source, param)
        master = param.master()
        if self.updater.bf16:
            self.lowering.origins.cast(self.lowering.origins.rounds_by(master, param.value), "bf16")
        return Slot(master, "a trained parameter")

    def _gathered(self, source: torch.Tensor, trained: Param | None = None) -> Slot:
        """Each form that is asked for travels, whether or not it is read. So the trace decides, which all ranks have alike."""
        param, origins = trained or self.shards[source], self.lowering.origins
        is_rounded = source.dtype == torch.float32 and self.updater is not None and self.updater.bf16
        if source.dtype == torch.bfloat16 or (is_rounded and source not in self.read_unrounded):
            whole = param.value()
        else:
            whole = origins.rounds_by(param.master(), param.value) if is_rounded else param.master()
        return Slot(origins.cast(whole, name_of(source.dtype)), "a sharded parameter")

    def _untrained(self, source: torch.Tensor) -> Slot:
        if mark_of(source):
            return self._gathered(source)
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


def read_unrounded(nodes: list[Node]) -> set[torch.Tensor]:
    """The user's tensors that any call reads without rounding them to bf16, also through a view."""
    found, bases = set(), {node: node.source for node in nodes if isinstance(node.source, torch.Tensor)}
    for node in nodes:
        name = node.target.overloadpacket.__name__ if hasattr(node.target, "overloadpacket") else ""
        for base in [bases[own] for own in leaves((node.args, node.kwargs), Node) if own in bases]:
            if node.is_view and name != "alias":
                bases[node] = base
            elif name not in ROUNDING or node.site.autocast != torch.bfloat16:
                found.add(base)
    return found


def place_of(tensor: torch.Tensor) -> object:
    # An empty shard has no address.
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
