"""The calls of a trace, as they are copied from PyTorch's graph."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ._errors import Problem
from ._memory import Meta


@dataclass(frozen=True)
class Site:
    """Where a call was made, and what was in force there."""

    module: str = ""
    line: str = ""
    grad: bool = True
    autocast: torch.dtype | None = None
    checkpoint: int | None = None

    def problem(self, what: str) -> Problem:
        return Problem(what, self.module, self.line)


@dataclass(eq=False, repr=False)
class Node:
    """A call of an ATen operator or of `getitem`; or a source, which has no target."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # A `Meta`, a list of them, or None if there is no result whose shape is known.
    meta: Any
    site: Site
    # Whether the result shares the memory of the first argument.
    is_view: bool = False
    # The position of an input, one of the user's tensors, or a constant.
    source: int | torch.Tensor | None = None
    is_constant: bool = False
    # For each result, the element of a list of operands whose memory it shares, as in `broadcast_tensors`.
    bases: list["Node | None"] = field(default_factory=list)


def meta_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        is_known = all(isinstance(size, int) for size in (*value.shape, *value.stride(), value.storage_offset()))
        return Meta.of(value) if is_known else None
    if isinstance(value, (list, tuple)):
        metas = [meta_of(part) for part in value]
        return metas if all(meta is not None or part is None for meta, part in zip(metas, value, strict=True)) else None
    return None


def copy_call(call: fx.Node, known: dict[fx.Node, Node], site: Site) -> Node:
    def storage(node: Any) -> object:
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        value = value[0] if isinstance(value, (list, tuple)) and value else value
        return value.untyped_storage() if isinstance(value, torch.Tensor) else object()

    args, kwargs = fx.node.map_arg((call.args, call.kwargs), known.__getitem__)
    is_view = bool(call.args) and storage(call) is storage(call.args[0])
    node = Node(call.target, args, dict(kwargs), meta_of(value := call.meta.get("val")), site, is_view)
    if not is_view and (listed := [own for part in call.args if isinstance(part, (list, tuple)) for own in part]):
        for part in value if isinstance(value, (list, tuple)) else [value]:
            memory = part.untyped_storage() if isinstance(part, torch.Tensor) else None
            node.bases.append(next((known[own] for own in listed if storage(own) is memory), None))
    return node


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem
