"""PyTorch's own decompositions, for the operators that have no rule here."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ._capture import tracing
from ._memory import Meta
from ._nodes import Node, Site, copy_call


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor among a call's arguments."""

    position: int
    meta: Meta


@dataclass
class Decomposition:
    # Its sources are constants, or the positions of operands.
    nodes: list[Node]
    result: Any


@functools.lru_cache(maxsize=1024)
def decompose(
    target: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...], device: torch.device, autocast: torch.dtype | None
) -> Decomposition | None:
    """One level of simpler calls, or None if PyTorch has none for these arguments."""
    operands: list[Operand] = []
    fx.node.map_aggregate((args, kwargs), lambda own: operands.append(own) if isinstance(own, Operand) else None)

    def call(*tensors: torch.Tensor) -> Any:
        def filled(own: Any) -> Any:
            return tensors[own.position] if isinstance(own, Operand) else own

        with torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False):
            return target(*fx.node.map_aggregate(args, filled), **dict(fx.node.map_aggregate(kwargs, filled)))

    table = {target: decomposition_table[target]} if target in decomposition_table else {}
    try:
        with tracing(), FakeTensorMode(), torch.no_grad():
            tensors = [torch.empty(own.meta.shape, dtype=own.meta.dtype, device=device) for own in operands]
            module = make_fx(call, table)(*tensors)
    except Exception:  # noqa: BLE001
        # Such as one that reads a tensor's value.
        return None
    known: dict[fx.Node, Node] = {}
    *calls, output = module.graph.nodes
    for own in calls:
        node = known[own] = copy_call(own, known, Site())
        if own.op == "placeholder":
            node.target, node.source = None, len(known) - 1
        elif own.op == "get_attr":
            node.target, node.source, node.is_constant = None, getattr(module, own.target), True
        elif node.target is target:
            return None
    return Decomposition([node for node in known.values() if node.meta is not None], fx.node.map_arg(output.args[0], known.get))
