"""Updates the parameters and the state of a PyTorch optimizer, in their own memory."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from . import _native
from ._errors import Problem
from ._memory import Meta, can_be_state, memory
from ._native import Gradients, Group, Stream, Tensor
from ._shards import Splitter, mark_of, whole_meta
from ._watch import line_of

KINDS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
# The floats in a group's row of the table of options. Each row can then be a state on a GPU.
ROW = 64


def problems_of(optimizer: torch.optim.Optimizer) -> Iterator[Problem]:
    if type(optimizer) not in KINDS:
        yield Problem(f"the optimizer {type(optimizer).__name__}; there are AdamW, Adam and SGD")
        return
    if any(group.get("differentiable") for group in optimizer.param_groups):
        yield Problem("the optimizer's option differentiable")
    for hook in hooks_of(optimizer):
        yield Problem("a hook on the optimizer's step", line=line_of(hook))


def hooks_of(optimizer: torch.optim.Optimizer) -> list[object]:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    hooks = (hook for kind in (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks) for hook in kind.values())
    # PyTorch's profiler counts steps with one.
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("torch.profiler")]


def flags_of(group: dict[str, Any]) -> frozenset[str]:
    """The options that decide which arithmetic a group has."""
    flags = ("betas", "amsgrad", "maximize", "decoupled_weight_decay", "momentum", "nesterov", "differentiable")
    return frozenset(flag for flag in flags if group.get(flag))


def numbers_of(group: dict[str, Any]) -> tuple[float, ...]:
    """The group's other options, but for the rate."""
    own = (*group["betas"], group["eps"]) if "betas" in group else (group["momentum"], group["dampening"])
    return tuple(map(float, (group["weight_decay"], *own)))


def states_of(flags: frozenset[str]) -> list[str]:
    if "betas" in flags:
        return ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * ("amsgrad" in flags)
    return ["momentum_buffer"] * ("momentum" in flags)


def row_of(group: dict[str, Any]) -> list[float]:
    """What the rules read. f32 would lose the digits of 1 - beta, so the host subtracts."""
    decay, first, second, *epsilon = numbers_of(group)
    logarithms = [math.log(beta) if beta > 0 else -math.inf for beta in (first, second)]
    return [float(group["lr"]), decay, first, second, 1 - first, 1 - second, *logarithms, sum(epsilon)]


def general_rule(
    flags: frozenset[str], row: _native.Memory, weights: Tensor, gradient: Tensor, count: Tensor, lr: Tensor, states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Adam and SGD with every option, and with numbers that may change in each step. It is not one kernel."""
    table = row.tensor()
    decay, first, second, first_rest, second_rest, first_ln, second_ln, epsilon = (
        table.slice_by(0, index, index + 1, 1).reshape([]) for index in range(1, 9)
    )
    gradient = gradient.neg() if "maximize" in flags else gradient
    if "decoupled_weight_decay" in flags:
        weights = weights.sub(weights.mul(lr.mul(decay)))
    else:
        gradient = gradient.add(weights.mul(decay))
    if "betas" in flags:
        mean = states[0].mul(first).add(gradient.mul(first_rest))
        square = states[1].mul(second).add(gradient.mul(second_rest).mul(gradient))
        states = [mean, square, *(largest.maximum(square) for largest in states[2:])]
        first_correction, second_correction = (count.mul(own).exp_m1().neg() for own in (first_ln, second_ln))
        direction = mean.div(first_correction).div(states[-1].sqrt().div(second_correction.sqrt()).add(epsilon))
    elif "momentum" in flags:
        # The first velocity is the gradient itself, with no dampening.
        states = [count.eq(1).select(gradient, states[0].mul(first).add(gradient.mul(second_rest)))]
        direction = gradient.add(states[0].mul(first)) if "nesterov" in flags else states[0]
    else:
        direction = gradient
    return weights.sub(direction.mul(lr)), states


class Updater:
    """Hotloop's optimizer for one arrangement of PyTorch's. Another takes its place when that changes."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        stream: Stream,
        device: torch.device,
        names: dict[torch.Tensor, str],
        clip_norm: float | None,
        bf16: bool,
        has_ranks: bool,
        shards: bool,
        previous: "Updater | None",
    ) -> None:
        self.optimizer, self.stream, self.bf16, self.has_ranks = optimizer, stream, bf16, has_ranks
        self.awaits_broadcast, self.splitter = has_ranks, Splitter(stream, device) if shards else None
        groups = optimizer.param_groups
        self.numbers = [numbers_of(group) for group in groups]
        # The groups whose numbers a scheduler moves. The fused kernels hold theirs as constants.
        self.varying: set[int] = previous.varying | previous.moved() if previous else set()
        self.table = torch.zeros(len(groups), ROW, dtype=torch.float32, device=device)
        self.rows: list[list[float]] = []

        members = {
            param: index
            for index, group in enumerate(groups)
            for param in group["params"]
            if param.dtype == torch.float32 and param.device == device and 0 not in whole_meta(param).shape
        }
        self.params: list[torch.Tensor] = list(members)
        self.flags = [flags_of(groups[index]) for index in members.values()]
        for param in self.params:
            if not can_be_state(stream, param):
                param.data = param.detach().clone()
        labels = [names.get(param, f"parameter {position}") for position, param in enumerate(self.params)]
        labels = labels if len(set(labels)) == len(labels) else [f"{label} ({at})" for at, label in enumerate(labels)]
        self.states = {param: memory(stream, param).state() for param in self.params}
        chosen = [{label for label, own in zip(labels, members.values(), strict=True) if own == at} for at in range(len(groups))]
        rules = [self._rule(index, group, chosen[index]) for index, group in enumerate(groups)]
        wholes = [(mark.whole.shape, mark.whole.strides) if (mark := mark_of(param)) else None for param in self.params]
        weights = list(zip(labels, self.states.values(), wholes, strict=True))
        self.native = _native.Optimizer(stream, weights, rules, clip_norm, bf16, shards)
        self.natives = dict(zip(self.params, self.native.params, strict=True))
        # What ranks exchange depends only on which parameters are frozen, since each rank may reach others.
        self.exchanged = {at for at, param in enumerate(self.params) if has_ranks and param.requires_grad}
        for param, native in self.natives.items():
            if has_ranks and not param.requires_grad:
                native.freeze()
        self.hook = (
            optimizer.register_state_dict_pre_hook(functools.partial(read_counts, weakref.ref(self))) if has_ranks else None
        )
        self.unreported: _native.DataError | None = None

        # Each `step` of PyTorch's state is a view of this, so that one addition keeps them all right.
        on_device = any(group.get("fused") or group.get("capturable") for group in groups)
        counts = [self._count(param) for param in self.params]
        self.steps = torch.tensor(counts, dtype=torch.float32, device=device if on_device else "cpu")
        # By position: the tensors of the state that Hotloop updates.
        self.adopted: dict[int, dict[str, torch.Tensor]] = {}
        for position, param in enumerate(self.params):
            if "step" in optimizer.state.get(param, {}):
                optimizer.state[param]["step"] = self.steps[position]
        self.version = -1
        # The positions that an accumulated part has ever reached, and those that one has since the last update.
        self.accumulated: set[int] = set()
        self.pending: frozenset[int] = frozenset()
        self.increment = functools.lru_cache(maxsize=64)(functools.partial(increment, self.steps))
        self.settle()

    def _rule(self, index: int, group: dict[str, Any], names: set[str]) -> Group:
        flags, (decay, first, second, *epsilon) = flags_of(group), self.numbers[index]
        lr = memory(self.stream, self.table[index, 0]).state()
        if index not in self.varying and not flags & {"amsgrad", "maximize"}:
            if "betas" in flags and (decay == 0 or "decoupled_weight_decay" in flags):
                return Group.adamw(names, lr, decay, (first, second), *epsilon)
            if "betas" not in flags and second == 0:
                return Group.sgd(names, lr, decay, first, "nesterov" in flags)
        rule = functools.partial(general_rule, flags, memory(self.stream, self.table[index]))
        return Group.custom(names, lr, states_of(flags), rule)

    def _count(self, param: torch.Tensor) -> float:
        state = self.optimizer.state.get(param, {})
        return float(state.get("step", state.get("momentum_buffer") is not None))

    def _state_tensors(self) -> list[torch.Tensor]:
        return [own for state in self.optimizer.state.values() for own in state.values() if isinstance(own, torch.Tensor)]

    def _arrangement(self) -> list[object]:
        found: list[object] = [len(hooks_of(self.optimizer)), *map(torch.Tensor.data_ptr, self._state_tensors())]
        for group in self.optimizer.param_groups:
            found += flags_of(group), *map(id, group["params"]), *map(torch.Tensor.data_ptr, group["params"])
        return found + [param.requires_grad for param in self.params if self.has_ranks]

    def settle(self) -> None:
        self.arrangement = self._arrangement()
        # While these live, no other tensor gets their addresses.
        self.kept = [own.untyped_storage() for own in self._state_tensors()]

    def moved(self) -> set[int]:
        groups = enumerate(zip(self.optimizer.param_groups, self.numbers, strict=False))
        return {index for index, (group, numbers) in groups if numbers_of(group) != numbers}

    def is_current(self) -> bool:
        return self._arrangement() == self.arrangement and self.moved() <= self.varying

    def record(self, gradients: Gradients, accumulates: bool) -> frozenset[int]:
        """Records the update, or the part that waits for it. Returns the positions that have a gradient."""
        reached = frozenset(at for at, own in enumerate(self.natives.values()) if own.has_gradient(gradients))
        needed = sorted(reached | self.accumulated | self.exchanged)
        for position in needed:
            self._adopt(position)
        if accumulates:
            self.accumulated |= reached
            self.native.accumulate(gradients)
            return reached
        # As in PyTorch, only an update makes the state appear.
        for position in needed:
            counts = {"step": self.steps[position]} if "betas" in self.flags[position] else {}
            if state := counts | self.adopted[position]:
                self.optimizer.state[self.params[position]].update(state)
        self.settle()
        self.native.update(gradients)
        return reached

    def _adopt(self, position: int) -> None:
        param, adopted = self.params[position], self.adopted.setdefault(position, {})
        whole, splitter = whole_meta(param), self.splitter or Splitter(self.stream, param.device)
        is_sharded = bool(mark_of(param) or self.splitter and splitter.takes(whole))
        like = splitter.own(param.detach(), whole) if is_sharded and not mark_of(param) else param.detach()
        for name in states_of(self.flags[position]):
            if name in adopted:
                continue
            own = self.optimizer.state.get(param, {}).get(name)
            if own is None:
                own = torch.zeros_like(like)
            elif is_sharded and own.shape == whole.shape:
                own = torch.empty_like(like).copy_(splitter.own(own, whole))
            elif (own.dtype, own.device) != (param.dtype, param.device) or not self._is_laid_out_as(own, like):
                own = torch.empty_like(like).copy_(own)
            self.native.adopt_state(self.natives[param], name, memory(self.stream, own).state())
            adopted[name] = own

    def _is_laid_out_as(self, state: torch.Tensor, param: torch.Tensor) -> bool:
        return state.shape == param.shape and Meta.of(state).axes == Meta.of(param).axes and can_be_state(self.stream, state)

    def send(self) -> None:
        """Brings the options, and counts that PyTorch has changed, to the device."""
        rows = [row_of(group) for group in self.optimizer.param_groups]
        if rows != self.rows:
            if not all(0 <= row[0] < math.inf for row in rows):
                raise ValueError(f"the learning rates are {[row[0] for row in rows]}; each must be finite and not negative")
            padded = [row + [0.0] * (ROW - len(row)) for row in rows]
            self.table.copy_(torch.tensor(padded, dtype=torch.float32, device="cpu"), non_blocking=True)
            self.rows = rows
        if self.steps._version != self.version:
            self.native.set_counts([int(count) for count in self.steps.tolist()])
            self.version = self.steps._version

    def count(self, reached: frozenset[int], accumulates: bool) -> None:
        """After a run that has been queued."""
        self.pending = self.pending | reached if self.pending else reached
        if not accumulates:
            self.steps.add_(self.increment(self.pending))
            self.version, self.pending = self.steps._version, frozenset()
            # A scheduler warns unless it sees this.
            self.optimizer._opt_called = True  # type: ignore[attr-defined, unused-ignore]

    def recount(self) -> None:
        """After an error, when only the device knows which updates were made."""
        with contextlib.suppress(_native.DataError):
            self.stream.synchronize()
        self.read_counts()

    def report(self) -> None:
        """Raises the error that `state_dict` has met, if it has."""
        error, self.unreported = self.unreported, None
        if error:
            raise error

    def close(self) -> None:
        if self.hook:
            self.hook.remove()
            self.read_counts()

    def read_counts(self) -> None:
        if self.steps._version == self.version:
            self.steps.copy_(torch.tensor(self.native.counts(), device="cpu"))
            self.version = self.steps._version


def read_counts(updater: Callable[[], Updater | None], _optimizer: object) -> None:
    """Only the device knows which parameters the other ranks have reached.

    One rank may save alone, so an error is kept for the call in which all ranks raise it. While parts are pending, a read
    would take a bad part's error before the other ranks have it, so the counts are read before the first part.
    """
    if (own := updater()) and not own.pending:
        try:
            own.read_counts()
        except _native.DataError as error:
            own.unreported = error
            own.read_counts()


def increment(steps: torch.Tensor, positions: frozenset[int]) -> torch.Tensor:
    return steps.new_tensor([position in positions for position in range(len(steps))])
