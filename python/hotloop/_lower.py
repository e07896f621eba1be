"""Follows a trace inside a recorded step, and makes Hotloop's calls for it."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from . import _native, ops
from ._alias import Slot, StateSlot, Value, ViewSlot, is_tracked, tensor_of
from ._decompose import Operand, decompose
from ._errors import Lacking, Problem, require
from ._memory import Meta, name_of
from ._native import State, Tensor
from ._nodes import Node, Site, is_getitem
from ._origins import Origin, Origins
from .ops.residual import Residual

# The most elements of a constant that is worked out on the host; a mask may have more.
LARGEST_CONSTANT, LARGEST_MASK = 1 << 24, 1 << 28
# Their results depend on the layout in memory, which a constant does not keep, or are not defined.
NEVER_FOLDED = ("as_strided", "empty", "new_empty", "resize", "set")
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def each(arguments: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """`arguments`, with each that is a `kind` changed, in lists too."""
    if isinstance(arguments, kind):
        return change(arguments)
    if isinstance(arguments, dict):
        return {key: each(own, kind, change) for key, own in arguments.items()}
    if isinstance(arguments, (list, tuple)) and not isinstance(arguments, Meta):
        return [each(own, kind, change) for own in arguments]
    return arguments


def leaves(arguments: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    each(arguments, kind, found.append)
    return found


@functools.cache
def out_of_place(target: Any) -> Any:
    """The operator that an in-place one stands for: itself if there is none, and None if `target` is not in place."""

    def types(overload: Any) -> list[str]:
        return [str(own.type) for own in overload._schema.arguments]

    name = target.overloadpacket.__name__
    if not (name.endswith("_") and target._schema.is_mutable):
        return None
    packet = getattr(getattr(torch.ops, target.namespace), "__" + name[3:] if name.endswith("__") else name[:-1], None)
    overloads = [getattr(packet, own) for own in packet.overloads()] if packet and name not in ops.IN_PLACE_ONLY else []
    return next((own for own in overloads if types(own) == types(target)), target)


@functools.cache
def without_out(target: Any) -> Any:
    """The overload that returns what `target` writes to its argument `out`, or None."""

    def kinds(overload: Any) -> list[tuple[str, str]]:
        # Without `out`, an operator that makes a tensor takes its type and place as options.
        arguments = overload._schema.arguments
        options = ("dtype", "layout", "device", "pin_memory") if any(own.name == "layout" for own in arguments) else ()
        return [(own.name, str(own.type)) for own in arguments if own.name not in options]

    overloads = (getattr(target.overloadpacket, own) for own in target.overloadpacket.overloads())
    return next((own for own in overloads if [*kinds(own), ("out", "Tensor")] == kinds(target)), None)


class Lowering:
    """The state of one recording."""

    def __init__(self, device: torch.device, source: Callable[[int | torch.Tensor], Slot]) -> None:
        self.device, self.source = device, source
        self.problems: list[Problem] = []
        self.is_random = False
        self.origins = Origins()
        # What autocast rounds to at the present call, and the residual streams that norms have read.
        self.autocast: torch.dtype | None = None
        self.residuals: dict[Tensor, Residual] = {}
        # By the ids of values, which this keeps alive.
        self.states: dict[int, tuple[Value, StateSlot]] = {}
        self._expanding: list[Any] = []

    def run(self, nodes: list[Node], outputs: list[Node]) -> list[Tensor]:
        """What is lacking joins `problems`, and zeros take its place so that the rest is found too."""
        slots: dict[Node, Any] = {}
        read = {own for node in nodes for own in leaves((node.args, node.kwargs), Node)} | set(outputs)

        def follow(group: list[Node]) -> None:
            for node in group:
                if node in slots or node.meta is None or (node.target is None and node not in read):
                    continue
                try:
                    if all(own in slots for own in leaves((node.args, node.kwargs), Node)):
                        slots[node] = _native.in_layer(node.site.module, functools.partial(self._slot, node, slots, self.source))
                except Lacking as lacking:
                    self.problems.append(node.site.problem(str(lacking)))
                if node not in slots:
                    slots[node] = each(node.meta, Meta, lambda meta: Slot(Tensor.full(meta.shape, 0, placeholder_type(meta))))

        # Sources come first, and with them the weights' casts. Those would stand between matmuls that could be merged.
        follow([node for node in nodes if node.target is None and node.site.checkpoint is None])
        for checkpoint, group in itertools.groupby(nodes, lambda node: node.site.checkpoint):
            part = functools.partial(follow, list(group))
            part() if checkpoint is None else _native.checkpoint(part)
        return [tensor_of(slots[node].read()) for node in outputs if node in slots]

    def _read(self, slot: Slot) -> Value:
        value = slot.read()
        if isinstance(slot, StateSlot):
            self.states[id(value)] = value, slot
        return value

    def _slot(self, node: Node, slots: dict[Node, Any], source: Callable[[Any], Slot], site: Site | None = None) -> Any:
        """A slot for the node's result, or a list of them. A decomposition's nodes are at the `site` of what they stand for."""
        if node.target is None:
            return Slot(node.source.cpu()) if node.is_constant else source(node.source)  # type: ignore[union-attr, unused-ignore]
        if is_getitem(node):
            return slots[node.args[0]][node.args[1]]
        require(hasattr(node.target, "_schema"), f"the operator {node.target}")
        site, pure = site or node.site, out_of_place(node.target)
        # A copy of a state has the same value, so only what this call reads from one counts.
        self.states.clear()
        args, kwargs = each((node.args, node.kwargs), Node, lambda own: self._read(slots[own]))
        first: Any = node.args[0] if node.args else None
        if pure is not None and torch.Tag.inplace_view not in node.target.tags and pure.overloadpacket.__name__ != "detach":
            require(isinstance(first, Node), f"the operator {node.target}")
            require(site.grad or not is_tracked(args[0]), "changing a tensor in place behind autograd's back")
            slots[first].write(self._call(pure, args, kwargs, node, site))
            return slots[first]
        target = pure or node.target
        if any(own.is_out for own in target._schema.arguments):
            out, pure = node.kwargs.get("out"), without_out(target)
            require(pure and isinstance(out, Node) and out.meta == node.meta, f"the option out= of {target.overloadpacket}")
            require(not is_tracked(kwargs.pop("out")), "changing a tensor in place behind autograd's back")
            plain = replace(node, kwargs={key: node.kwargs[key] for key in kwargs})
            if any(own.name == "layout" for own in pure._schema.arguments):
                kwargs["dtype"] = node.meta.dtype
            slots[node.kwargs["out"]].write(self._call(pure, args, kwargs, plain, site))
            return slots[node.kwargs["out"]]
        if any(node.bases):

            def from_base(index: int, base: Node | None, value: Value | None) -> Any:
                own = each(node.args, Node, lambda operand: value if operand is base else slots[operand].read())
                return leaves(self._call(target, own, kwargs, node, site), Value)[index]

            parts = [
                ViewSlot(slots[base], base.meta, meta, functools.partial(from_base, index, base))
                if base
                else Slot(from_base(index, None, None))
                for index, (base, meta) in enumerate(zip(node.bases, leaves(node.meta, Meta), strict=True))
            ]
            return parts[0] if isinstance(node.meta, Meta) else parts
        if not node.is_view:
            return each(self._call(target, args, kwargs, node, site), Value, Slot)

        # All parts of a split are derived at once.
        derive = functools.lru_cache(maxsize=1)(lambda base: self._call(target, [base, *args[1:]], kwargs, node, site))
        base, whole = slots[first], first.meta
        if isinstance(node.meta, Meta):
            return ViewSlot(base, whole, node.meta, derive)
        return [ViewSlot(base, whole, meta, functools.partial(part_of, derive, index)) for index, meta in enumerate(node.meta)]

    def _call(self, target: Any, args: list[Any], kwargs: dict[str, Any], node: Node, site: Site) -> Any:
        if self._is_constant(target, (args, kwargs), node):
            return self._folded(target, args, kwargs, node, site)
        if not site.grad:
            args, kwargs = each((args, kwargs), Tensor, lambda own: own.detach() if own.is_tracked else own)
        origin = Origin(target.overloadpacket.__name__, args, kwargs, target)
        rule, self.autocast = ops.find(target), site.autocast
        try:
            if rule is None:
                result = self._decomposed(target, args, kwargs, node, site)
            else:
                result = self._by_rule(rule, origin, leaves(node.meta, Meta))
        except Lacking as lacking:
            raise Lacking(f"{lacking} in {target}" if rule else f"the operator {target}") from None
        except _native.Error as error:
            raise Lacking(f"{target}: {error}") from None
        traced = self._as_traced(result, node.meta, target)
        if isinstance(traced, list):
            for part, own in enumerate(traced):
                if isinstance(own, Tensor) and own not in leaves(args, Tensor):
                    self.origins.add(own, origin._replace(part=part))
        elif isinstance(result, Tensor) and result not in leaves(args, Tensor):
            self.origins.add(result, origin)
            self.origins.add(traced, origin)
            if rule and origin.name in ops.MOVES and result.dtype == "f32":
                self.origins.rounds_by(result, functools.partial(self._moved_in_bf16, rule, origin, node.meta))
        return traced

    def _moved_in_bf16(self, rule: ops.Rule, origin: Origin, meta: Meta) -> Any:
        """Rounding first halves what is moved, and joins the kernel that made it."""
        args = [self.origins.cast(tensor_of(origin.args[0]), "bf16"), *origin.args[1:]]
        result = self._by_rule(rule, origin := origin._replace(args=args), [meta._replace(dtype=torch.bfloat16)])
        if result is not args[0]:
            self.origins.add(result, origin)
        return result

    def _by_rule(self, rule: ops.Rule, origin: Origin, results: list[Meta]) -> Any:
        call, args, kwargs = ops.Call(self, results), origin.args, origin.kwargs
        if (fused := ops.idiom_of(call, origin)) is not None:
            return fused
        if not rule.takes_constants:
            args, kwargs = each((args, kwargs), torch.Tensor, tensor_of)
        try:
            return rule.function(call, *args, **kwargs)
        except TypeError:
            try:
                inspect.signature(rule.function).bind(call, *args, **kwargs)
            except TypeError as error:
                raise Lacking(f"these arguments: {error}") from None
            raise

    def _as_traced(self, result: Any, meta: Any, target: Any) -> Any:
        """Gives each result the type that PyTorch gave it. That is all that autocast and type promotion need."""
        if not isinstance(meta, Meta):
            return meta and [self._as_traced(own, part, target) for own, part in zip(result, meta, strict=True)]
        if tuple(result.shape) != meta.shape:
            raise AssertionError(f"the rule for {target} gave shape {result.shape}, not {meta.shape}")
        if isinstance(result, torch.Tensor):
            return result.to(meta.dtype)
        return self.origins.cast(result, name_of(meta.dtype))

    def state(self, value: Value) -> State | None:
        """The state that `value` was read from, which the caller is going to assign."""
        if id(value) not in self.states:
            return None
        slot = self.states[id(value)][1]
        slot.is_written()
        return slot.state

    def _is_constant(self, target: Any, arguments: Any, node: Node) -> bool:
        def is_small(meta: Meta) -> bool:
            return math.prod(meta.shape) <= (LARGEST_MASK if meta.dtype == torch.bool else LARGEST_CONSTANT)

        name = target.overloadpacket.__name__
        return (
            not leaves(arguments, Tensor)
            and torch.Tag.nondeterministic_seeded not in target.tags
            and target.namespace in ("aten", "prims")
            and not name.startswith(NEVER_FOLDED)
            and name not in ops.FILLS
            and out_of_place(target) is None
            and (node.is_view or all(map(is_small, leaves(node.meta, Meta))))
        )

    def _folded(self, target: Any, args: list[Any], kwargs: dict[str, Any], node: Node, site: Site) -> Any:
        """Masks, positions and tables that follow from shapes alone are worked out once, by PyTorch."""
        args, kwargs = each((args, kwargs), torch.device, lambda _: torch.device("cpu"))
        if any(own.name == "device" and own.kwarg_only for own in target._schema.arguments):
            kwargs |= {"device": torch.device("cpu")}
        with torch.no_grad(), torch.autocast("cpu", site.autocast, site.autocast is not None):
            result = (torch.ops.aten.reshape.default if target in RESHAPES else target)(*args, **kwargs)
        return self._as_traced(result, node.meta, target)

    def _decomposed(self, target: Any, args: list[Any], kwargs: dict[str, Any], node: Node, site: Site) -> Any:
        require(target not in self._expanding and not target._schema.is_mutable, "a rule")
        values = leaves((args, kwargs), Value)
        metas, positions = [own.meta for own in leaves((node.args, node.kwargs), Node)], itertools.count()
        marked = each((args, kwargs), Value, lambda _: Operand(position := next(positions), metas[position]))
        found = decompose(target, frozen(marked[0]), frozen(list(marked[1].items())), self.device, site.autocast)
        if found is None:
            raise Lacking("a rule")
        slots: dict[Node, Any] = {}
        inner = Site(site.module, site.line, site.grad)
        self._expanding.append(target)
        try:
            for own in found.nodes:
                slots[own] = self._slot(own, slots, lambda position: Slot(values[position], "an operand"), inner)
        finally:
            self._expanding.pop()
        return each(found.result, Node, lambda own: slots[own].read())


def part_of(derive: Callable[[Value], list[Value]], index: int, base: Value) -> Value:
    return derive(base)[index]


def frozen(arguments: Any) -> Any:
    return tuple(map(frozen, arguments)) if isinstance(arguments, (list, tuple)) else arguments


def placeholder_type(meta: Meta) -> str:
    try:
        return name_of(meta.dtype)
    except Lacking:
        return "f32" if meta.dtype.is_floating_point or meta.dtype.is_complex else "i64"
