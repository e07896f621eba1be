"""The step: finds the trace that fits a call, and replays its recording."""

import contextlib
import functools
import itertools
import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.utils._pytree import tree_unflatten

from . import _native, _ranks
from ._arguments import describe, replaced
from ._errors import Problem, UnsupportedError, name_failed_check
from ._memory import NAMES, Meta, current_stream, gpu_of, memory
from ._native import Error, Memory, Param, Tensor
from ._nodes import Node
from ._optimizer import Updater, problems_of
from ._shards import Splitter, mark_of, shards_states
from ._sources import Sources, has_hooks, place_of
from ._trace import Trace, trace
from ._watch import Watch

# The traces that are kept for one signature, such as one for `train()` and one for `eval()`; and the signatures.
MOST_VARIANTS, MOST_SIGNATURES = 8, 256
# After so many new traces for one Python value, a warning names it.
MANY_TRACES = 8


class Body(NamedTuple):
    key: int
    tf32: bool
    fp8: bool
    record: Callable[[list[Tensor]], list[Tensor]]


@dataclass
class Recording:
    """What recording a trace has shown."""

    key: int
    is_ready: bool = False
    is_random: bool = False
    reached: frozenset[int] = frozenset()
    written: list[torch.Tensor] = field(default_factory=list)


class Variant:
    """A trace, for as long as the Python values and the tensors that it read stay as they are."""

    def __init__(self, traced: Trace) -> None:
        self.trace = traced
        self.outputs = [own for own in traced.outputs or [] if isinstance(own, Node)]
        sources = (node.source for node in traced.nodes if not node.is_constant)
        self.tensors = [own for own in sources if isinstance(own, torch.Tensor)]
        self.names = {
            tensor: f"{path}.{name}"
            for module, path in reversed(traced.watch.paths.items())
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        }
        # By whether they accumulate.
        self.recordings: dict[bool, Recording] = {}
        self.places = self.present_places()
        self.is_spent = False
        self.shards: dict[torch.Tensor, Param] = {}

    def tracked(self) -> set[torch.Tensor]:
        """The tensors that PyTorch's loop would probably give a `.grad`."""
        sources = (node.source for node in self.trace.nodes if node.site.grad)
        return {own for own in sources if isinstance(own, torch.Tensor) and own.requires_grad}

    def present_places(self) -> list[object]:
        return [(place_of(own), own.requires_grad, has_hooks(own)) for own in self.tensors]

    def first_change(self) -> str | None:
        if self.is_spent:
            return self.trace.side_effect
        return self.trace.watch.first_change() or (None if self.present_places() == self.places else "a tensor's memory")


class Step:
    """One training step. `compile` makes it."""

    def __init__(
        self, loss_fn: Callable[..., Any], optimizer: torch.optim.Optimizer, clip_norm: float | None, precision: str, shard: str
    ) -> None:
        if not callable(loss_fn) or not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"expected a function and an optimizer, not {type(loss_fn).__name__} and {type(optimizer).__name__}")
        if precision not in ("f32", "bf16", "fp8"):
            raise ValueError(f'the precision is {precision!r}; it must be "f32", "bf16" or "fp8"')
        if shard not in ("none", "state", "all"):
            raise ValueError(f'shard is {shard!r}; it must be "none", "state" or "all"')
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm is {clip_norm}; it must be above 0")
        self._loss_fn, self._optimizer, self._clip_norm, self._bf16 = loss_fn, optimizer, clip_norm, precision != "f32"
        self._fp8, self._shard = precision == "fp8", shard
        # The sharded parameters, as the steps that do not train them read them.
        self._frozen: dict[object, Param] = {}
        # The parameters that stay whole, since the loss function changes them.
        self._written: set[torch.Tensor] = set()
        shards_states(optimizer, shard != "none")
        self._variants: dict[Hashable, list[Variant]] = {}
        self._causes = Counter[str]()
        self._keys = itertools.count()
        self._device: torch.device | None = None
        self._updater: Updater | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the forward pass, the backward pass, clipping and the update. Returns what the loss function does."""
        return self._run(args, kwargs, accumulates=False)

    def accumulate(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a part of a batch, and leaves the update to the next call of the step.

        Each part counts by what its loss averaged over, so parts of any sizes give the whole batch's gradient. Do not divide
        the loss by their number.
        """
        return self._run(args, kwargs, accumulates=True)

    def synchronize(self) -> None:
        """Waits for the steps so far, and raises `DataError` if one met bad data that no call has reported yet."""
        if not self._updater:
            return
        with self._recounting(accumulates=True):
            self._updater.report()
            if not (self._rank and self._updater.pending):
                self._stream.synchronize()
            elif self._device and self._device.type == "cuda":
                # A bad part's error stays on the device, where the update passes it to the other ranks.
                torch.cuda.current_stream(self._device).synchronize()

    def peak_memory(self) -> int:
        """The most bytes that Hotloop has held on the step's device, in this process. PyTorch's allocator does not count them."""
        return self._stream.peak_memory() if self._device else 0

    def memory(self, *args: Any, **kwargs: Any) -> str:
        """What such arguments would take of memory, and what would be recomputed to fit. The format may change."""
        with self._selected(args, kwargs, accumulates=False) as (_, _, body, inputs):
            return self._recorded.prepare(body, inputs, self._their_stream())[0]

    def listing(self, *args: Any, **kwargs: Any) -> str:
        """The operations that such arguments would run, one to a line. The format may change."""
        with self._selected(args, kwargs, accumulates=False) as (_, _, body, inputs):
            return self._recorded.listing(body, inputs, self._their_stream())

    def _run(self, args: Any, kwargs: Any, accumulates: bool) -> Any:
        with self._selected(args, kwargs, accumulates) as (variant, recording, body, inputs):
            if not recording.is_ready:
                report, recomputes = self._recorded.prepare(body, inputs, self._their_stream())
                if recomputes:
                    logging.getLogger("hotloop").info("to fit on %s, %s", self._device, report)
                recording.is_ready = True
            updater, traced = self._updater, variant.trace
            assert updater and self._device and traced.outputs and traced.structure is not None
            if updater.awaits_broadcast:
                whole = (own for own in dict.fromkeys([*updater.params, *variant.names]) if not mark_of(own))
                _ranks.broadcast(self._stream, whole, self._device, self._their_stream())
                updater.awaits_broadcast = False
            results = [torch.empty(own.meta.shape, dtype=own.meta.dtype, device=self._device) for own in variant.outputs]
            outputs = [memory(self._stream, own, dense=True) for own in results]
            # From PyTorch's generator, so that `manual_seed` and `set_rng_state` decide it.
            seed = int(torch.randint(1 << 62, (), device="cpu")) if recording.is_random else 0
            updater.send()
            with self._recounting(accumulates):
                updater.report()
                if self._rank and not updater.pending:
                    # Ranks must all raise in the same call, or their collectives no longer pair up. Only an update gives
                    # each of them the error, so the call after one waits for it.
                    updater.read_counts()
                self._recorded.run(body, inputs, outputs, self._their_stream(), seed)
                updater.count(recording.reached, accumulates)
            variant.is_spent = traced.side_effect is not None
            torch.autograd.graph.increment_version(recording.written)
        given = iter(results)
        return tree_unflatten([next(given) if isinstance(own, Node) else own for own in traced.outputs], traced.structure)

    @contextlib.contextmanager
    def _recounting(self, accumulates: bool) -> Iterator[None]:
        assert self._updater
        try:
            yield
        except (_native.DataError, KeyboardInterrupt) as error:
            name_failed_check(error)
            self._updater.recount()
            if not accumulates:
                self._updater.pending = frozenset()
            raise

    def _their_stream(self) -> int:
        assert self._device
        return current_stream(self._device)

    @contextlib.contextmanager
    def _selected(self, args: Any, kwargs: Any, accumulates: bool) -> Iterator[tuple[Variant, Recording, Body, list[Memory]]]:
        tensors: list[torch.Tensor] = []
        signature = describe((args, kwargs), tensors)
        device = self._placed(tensors)
        is_elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
        with torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext():
            variant, inputs = self._variant(signature, args, kwargs, tensors), [memory(self._stream, own) for own in tensors]
            if not variant.recordings and self._rank and self._split(variant, inputs):
                variant = self._variant(signature, args, kwargs, tensors)
            if not variant.recordings:
                variant.shards = self._shards_of(variant)
            if not (self._updater and self._updater.is_current()):
                self._renew(variant)
            if accumulates not in variant.recordings:
                variant.recordings[accumulates] = Recording(next(self._keys))
            recording = variant.recordings[accumulates]
            tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
            record = functools.partial(self._record, variant, recording, accumulates)
            yield variant, recording, Body(recording.key, tf32, self._fp8, record), inputs

    def _split(self, variant: Variant, inputs: list[Memory]) -> bool:
        """Shards the large parameters that the trace reads, if that is asked for and it compiles. Returns whether to trace again."""
        assert self._device
        splitter, modules = Splitter(self._stream, self._device), variant.trace.watch.paths
        read = {own for own in variant.tensors if own in variant.names and isinstance(own, torch.nn.Parameter)}
        if self._shard != "all" or not any(not mark_of(own) and splitter.takes(Meta.of(own)) for own in read - self._written):
            return False

        def trial(given: list[Tensor]) -> list[Tensor]:
            sources, outputs = self._lower(variant, shards, given)
            self._written |= sources.written
            return outputs

        self._drop_updater()
        shards = self._shards_of(variant)
        self._recorded.listing(Body(next(self._keys), False, False, trial), inputs, self._their_stream())
        self._variants.clear()
        # Recording will refuse a change to what the optimizer holds.
        if not any(own.dtype == torch.float32 for own in self._written & self._optimized()):
            chosen = read - self._written
            splitter.split(modules, {own: name for own, name in variant.names.items() if own in chosen})
        return True

    def _shards_of(self, variant: Variant) -> dict[torch.Tensor, Param]:
        found = {}
        for own in variant.tensors:
            if mark := mark_of(own):
                if mark.is_gathered:
                    raise Error("a step cannot run inside gathered()")
                if place_of(own) not in self._frozen:
                    bf16 = own.dtype == torch.bfloat16 or (own.dtype == torch.float32 and self._bf16)
                    state, whole = memory(self._stream, own).state(), (mark.whole.shape, mark.whole.strides)
                    self._frozen[place_of(own)] = Param.frozen_shard(
                        self._stream, variant.names.get(own, "frozen"), state, whole, bf16
                    )
                found[own] = self._frozen[place_of(own)]
        return found

    def _placed(self, inputs: list[torch.Tensor]) -> torch.device:
        """The step's device, which is that of the parameters."""
        params = (param for group in self._optimizer.param_groups for param in group["params"])
        device = next((param.device for param in params if param.requires_grad), None)
        if device is None:
            raise Error("none of the optimizer's parameters requires a gradient")
        problems = [] if device.type in ("cpu", "cuda") else [Problem(f"the device {device}")]
        for position, own in enumerate(inputs):
            if own.device != device:
                raise Error(f"input {position} is on {own.device}, and the parameters are on {device}")
            if own.requires_grad:
                problems.append(Problem(f"input {position} requires a gradient, which a step does not pass back"))
            if own.dtype not in NAMES or own.layout != torch.strided or type(own) not in (torch.Tensor, torch.nn.Parameter):
                problems.append(Problem(f"input {position} is a {type(own).__name__} of {own.dtype} and {own.layout}"))
        if torch.is_autocast_enabled(device.type) and not (
            self._bf16 and torch.get_autocast_dtype(device.type) == torch.bfloat16
        ):
            problems.append(Problem('autocast around the step; use precision="bf16", or put it inside the loss function'))
        if problems:
            raise UnsupportedError(problems)
        if device != self._device:
            self._drop_updater()
            self._variants.clear()
            self._frozen.clear()
            self._rank = _ranks.own(device)
            self._stream = _native.Stream(gpu_of(device), self._rank)
            self._recorded, self._device = _native.Step(self._stream), device
        return device

    def _variant(self, signature: Hashable, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Variant:
        assert self._device
        variants = self._variants[signature] = self._variants.pop(signature, [])
        changes = []
        for index, variant in enumerate(variants):
            if (change := variant.first_change()) is None:
                variants.insert(0, variants.pop(index))
                return variant
            changes.append(change)
        for cause in changes[:1]:
            self._causes[cause] += 1
            if self._causes[cause] == MANY_TRACES and not cause.endswith(".training"):
                warnings.warn(
                    f"{cause} keeps changing, and each change compiles the step again; pass it as a tensor", stacklevel=2
                )

        def call(stand_ins: list[torch.Tensor]) -> Any:
            own_args, own_kwargs = replaced((args, kwargs), iter(stand_ins))
            return self._loss_fn(*own_args, **own_kwargs)

        variant = Variant(trace(Watch(self._loss_fn), call, tensors, self._device, self._bf16))
        variants[:] = [variant, *variants[: MOST_VARIANTS - 1]]
        if len(self._variants) > MOST_SIGNATURES:
            del self._variants[next(iter(self._variants))]
        kept = itertools.chain.from_iterable(self._variants.values())
        self._recorded.retain({recording.key for own in kept for recording in own.recordings.values()})
        return variant

    def _drop_updater(self) -> None:
        updater, self._updater = self._updater, None
        if updater is None:
            return
        # Its recordings hold the old tensors' memory.
        self._recorded = _native.Step(self._stream)
        for variant in itertools.chain.from_iterable(self._variants.values()):
            variant.recordings.clear()
        try:
            updater.report()
            self._stream.synchronize()
        except _native.DataError as error:
            name_failed_check(error)
            updater.recount()
            raise
        updater.close()
        if updater.pending:
            raise Error("the optimizer or its tensors changed after accumulate(), so the parts since the last update are dropped")

    def _renew(self, variant: Variant) -> None:
        assert self._device
        previous = self._updater
        self._drop_updater()
        if not any(problems_of(self._optimizer)) and any(own.dtype == torch.float32 for own in self._optimized()):
            shards = shards_states(self._optimizer, self._shard != "none")
            settings = variant.names, self._clip_norm, self._bf16, self._rank is not None, shards
            self._updater = Updater(self._optimizer, self._stream, self._device, *settings, previous)
            # A parameter that Hotloop could not write where it lay has moved.
            variant.places = variant.present_places()

    def _optimized(self) -> set[torch.Tensor]:
        return {param for group in self._optimizer.param_groups for param in group["params"]}

    def _lower(self, variant: Variant, shards: dict[torch.Tensor, Param], inputs: list[Tensor]) -> tuple[Sources, list[Tensor]]:
        """Records the forward pass, or raises all that Hotloop lacks for it."""
        assert self._device
        traced = variant.trace
        sources = Sources(
            self._stream, self._device, self._optimized(), self._updater, variant.names, inputs, shards, traced.nodes
        )
        outputs = sources.lowering.run(traced.nodes, variant.outputs)
        problems = [*traced.problems, *sources.lowering.problems, *sources.overlaps(), *problems_of(self._optimizer)]
        problems += [
            Problem(f"a result of type {own.meta.dtype}") for own in variant.outputs if own.meta and own.meta.dtype not in NAMES
        ]
        if problems or not any(own.dtype == torch.float32 for own in self._optimized()):
            raise UnsupportedError(problems or [Problem("the optimizer has no float32 parameter")])
        if not traced.outputs or not isinstance(traced.outputs[0], Node):
            raise TypeError("the loss function must return the loss as a tensor, or a tuple that begins with it")
        return sources, outputs

    def _record(self, variant: Variant, recording: Recording, accumulates: bool, inputs: list[Tensor]) -> list[Tensor]:
        sources, outputs = self._lower(variant, variant.shards, inputs)
        assert self._updater
        if others := variant.tracked() - self._optimized():
            first = min(map(sources.name, others))
            warnings.warn(f"{len(others)} tensors that the optimizer lacks, such as {first}, get no gradient", stacklevel=1)
        recording.reached = self._updater.record(outputs[0].backward(), accumulates)
        if accumulates:
            # An update may now need more state. PyTorch fills that on its own stream, so not in the call that runs it.
            for other in itertools.chain.from_iterable(self._variants.values()):
                if False in other.recordings:
                    other.recordings[False].is_ready = False
        recording.is_random = sources.lowering.is_random
        recording.written = [own for own in sources.written if not (accumulates and own.requires_grad)]
        return outputs


def set_memory_limit(gib: float | None, device: torch.device | str | int) -> None:
    """Caps what Hotloop holds on `device` beside PyTorch's tensors, so that steps recompute activations. None lifts the cap."""
    if gib is not None and not 0 < gib < math.inf:
        raise ValueError(f"the limit is {gib} GiB; it must be finite and above 0")
    place = torch.empty(0, device=device).device
    _native.set_memory_limit(gpu_of(place), None if gib is None else int(gib * 2**30))


def compile(
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    *,
    clip_norm: float | None = None,
    precision: Literal["f32", "bf16", "fp8"] = "f32",
    shard: Literal["none", "state", "all"] = "none",
) -> Step:
    """A step that does what `zero_grad`, `loss_fn(...).backward()`, `clip_grad_norm_` and `optimizer.step()` do.

    `loss_fn` takes tensors, and returns the loss or a tuple that begins with it. It is traced at the first call, and for each
    new set of shapes. The optimizer is AdamW, Adam or SGD; its parameters and its state are changed in place. "bf16" is
    `torch.autocast` around the function, and "fp8" also runs its large matmuls in fp8.

    Under a launcher, `shard="state"` splits the optimizer's state and the gradients over the ranks, and "all" the parameters too.

    A call raises `UnsupportedError`, and changes nothing, if the step needs anything that Hotloop lacks.
    """
    return Step(loss_fn, optimizer, clip_norm, precision, shard)
