"""Turns the loss function into a list of ATen calls, with no real tensor.

The function may reach any tensor, through any module or none. So a function mode gives each a stand-in when it is first used.
The model is never touched, and tied weights are one tensor by themselves. The mode also copies the calls from PyTorch's graph
as they are made, with what was in force then.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only

from ._capture import Stop, capture
from ._errors import Problem, UnsupportedError
from ._memory import Meta
from ._nodes import Node, Site, copy_call
from ._shards import whole_meta
from ._substitutes import substitute
from ._watch import PLAIN, Watch

TORCH, OWN = (os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
FUNCTION, CHECKPOINT = (os.path.join(TORCH, *file) for file in (["autograd", "function.py"], ["utils", "checkpoint.py"]))
TRANSFORMS = os.path.join(TORCH, "_functorch", "apis.py")

# Calls that bring a tensor's value to Python, each with an answer that lets the trace go on and find more.
READS: dict[str, Callable[[torch.Tensor], Any]] = {
    **dict.fromkeys(["__bool__", "is_nonzero", "equal", "allclose", "__contains__"], lambda _: False),
    **dict.fromkeys(["__int__", "__index__"], lambda _: 1),
    "__float__": lambda _: 1.0,
    "item": lambda tensor: 1.0 if tensor.is_floating_point() else 1,
    "tolist": lambda tensor: ones(tensor.shape),
    **dict.fromkeys(["numpy", "__array__"], lambda tensor: importlib.import_module("numpy").ones(tensor.shape, "float32")),
}
DATA_DEPENDENT = ("GuardOnDataDependent", "DataDependent", "DynamicOutputShape", "PendingUnbacked")
RESHAPING = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_")
ASSERTIONS = ("_assert", "_assert_async")
AUTOGRAD = {"backward", "grad", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}


def ones(shape: Sequence[int]) -> Any:
    return [ones(shape[1:]) for _ in range(shape[0])] if shape else 1


@dataclass
class Trace:
    watch: Watch
    nodes: list[Node] = field(default_factory=list)
    # The leaves of what the function returned, with a node for each tensor. None if it did not get that far.
    outputs: list[Any] | None = None
    structure: TreeSpec | None = None
    problems: list[Problem] = field(default_factory=list)
    # A plain value that the function has set, as on a first call. The next call may do otherwise, so it is traced too.
    side_effect: str | None = None


class Tracer(TorchFunctionMode):
    def __init__(self, trace: Trace, device: torch.device, stand_ins: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.trace, self.device, self.stand_ins = trace, device, stand_ins
        self.proxies: Any = get_proxy_mode().tracer  # type: ignore[union-attr, unused-ignore]
        self.known: dict[fx.Node, Node] = {}
        self.checkpoints: dict[FrameType, int] = {}
        # Scalars from `torch.rand`, and comparisons of those that cannot hold.
        self.uniform: dict[int, torch.Tensor] = {}
        self.false: dict[int, torch.Tensor] = {}
        # Results of `_is_all_true`, which PyTorch has only for conditions whose failure is an error.
        self.asserted: dict[int, torch.Tensor] = {}

    def site(self, frames: Iterator[FrameType]) -> Site:
        modules, line, checkpoint, custom = [], "", None, []
        for frame in frames:
            code = frame.f_code
            if code.co_filename == __file__ and code.co_name == "run":
                break
            if not line and not code.co_filename.startswith((TORCH, OWN)):
                line = f"{code.co_filename}:{frame.f_lineno}"
            if code.co_filename == CHECKPOINT:
                checkpoint = self.checkpoints.setdefault(frame, len(self.checkpoints))
            elif code.co_filename == FUNCTION and code.co_name == "apply":
                custom.append(frame.f_locals["cls"].__name__)
            elif code.co_varnames[:1] == ("self",) and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                # One that is still being made has no attributes.
                modules += [owner] if code.co_name != "__init__" else []
        paths, path = self.trace.watch.paths, ""
        for module in reversed(modules):
            if module not in paths:
                self.trace.watch.add_module(f"{path}.{type(module).__name__}".lstrip("."), module)
            path = paths[module]
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        site = Site(path, line, torch.is_grad_enabled(), autocast, checkpoint)
        # With this one, older releases of PyTorch keep a checkpoint's inputs.
        for name in set(custom) - {"_NoopSaveInputs"}:
            self.trace.problems.append(Problem(f"{name}, an autograd.Function with its own backward", site.module, self.caller()))
        return site

    @staticmethod
    def stack() -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(1)
        while frame:
            yield frame
            frame = frame.f_back

    def caller(self) -> str:
        """The user's line that applies the innermost autograd.Function."""
        frames = list(self.stack())
        frames = frames[[frame.f_code.co_filename for frame in frames].index(FUNCTION) :]
        return next((f"{f.f_code.co_filename}:{f.f_lineno}" for f in frames if not f.f_code.co_filename.startswith(TORCH)), "")

    def refuse(self, what: str) -> None:
        self.trace.problems.append(self.site(self.stack()).problem(what))

    def explain(self, error: Exception) -> list[Problem]:
        """What Hotloop lacks, if that is why the trace ended with `error`."""
        frames = list(frames_of(error))
        for depth, frame in enumerate(frames):
            if frame.f_code.co_filename == TRANSFORMS:
                return [self.site(reversed(frames[:depth])).problem("a transform of torch.func, such as vmap")]
            if isinstance(frame.f_locals.get("self"), torch.jit.ScriptModule):
                return [self.site(reversed(frames[: depth + 1])).problem("a TorchScript module")]
        if type(error).__name__.startswith(DATA_DEPENDENT):
            return [self.site(reversed(frames)).problem("a size or a branch that depends on a tensor's value")]
        return []

    def collect(self) -> None:
        """Copies the calls that the graph has gained."""
        fresh = []
        for call in reversed(self.proxies.graph.nodes):
            if call in self.known:
                break
            fresh.append(call)
        site = self.site(self.stack()) if fresh else Site()
        for call in reversed(fresh):
            node = self.known[call] = copy_call(call, self.known, site)
            # What follows from an unknown shape is no further problem.
            is_known = all(self.known[own].meta is not None for own in call.all_input_nodes)
            if call.op == "get_attr":
                node.target, node.source, node.is_constant = None, getattr(self.proxies.root, call.target, None), True
                if not isinstance(node.source, torch.Tensor) or isinstance(node.source, FakeTensor):
                    node.source, node.meta = None, None
                    self.refuse("a value that PyTorch's tracer cannot follow")
                self.trace.nodes.append(node)
            elif isinstance(call.meta.get("val"), (torch.Tensor, list, tuple)):
                if node.meta is None and is_known:
                    self.refuse(f"{call.target}, whose result's shape depends on data")
                self.trace.nodes.append(node)
            elif hasattr(call.target, "_schema") and not is_remark(call.target) and is_known:
                is_read = str(call.target) in ("aten.item.default", "aten._local_scalar_dense.default")
                self.refuse("a tensor's value as an index, a size or an option" if is_read else f"the operator {call.target}")

    def source(self, source: int | torch.Tensor, meta: Meta, device: torch.device, requires_grad: bool) -> torch.Tensor:
        self.collect()
        with torch.inference_mode(False), torch.set_grad_enabled(torch.is_grad_enabled()):
            stand_in = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=device, requires_grad=requires_grad)
            self.collect()
        node = next(node for node in reversed(self.trace.nodes) if node.target is torch.ops.aten.empty_strided.default)
        node.target, node.source = None, source
        return stand_in

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.stand_ins:
            if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
                self.refuse(f"a tensor of class {type(tensor).__name__} and layout {tensor.layout}")
                raise Stop
            self.stand_ins[id(tensor)] = self.source(tensor, whole_meta(tensor), tensor.device, tensor.requires_grad)
        return self.stand_ins[id(tensor)]

    def is_stand_in(self, tensor: torch.Tensor) -> bool:
        return any(tensor is own for own in self.stand_ins.values())

    def node_of(self, tensor: torch.Tensor) -> Node:
        torch.ops.aten.alias.default(self.stand_in(tensor))
        self.collect()
        return self.trace.nodes[-1]

    def check_requires_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> None:
        if tensor.requires_grad != requires_grad and self.is_stand_in(tensor):
            self.refuse("changing a parameter's requires_grad inside the loss function")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # PyTorch's tracer calls in when it notes an operator that passed this mode by, as `from_numpy` does.
        if get_proxy_mode() is None:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self.stand_in, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "data" and name == "__get__":
                # PyTorch's tracer loses sight of what `.data` gives.
                func = torch.Tensor.detach
            elif attribute in ("data", "grad"):
                return self.refuse(f"{'reading' if name == '__get__' else 'assigning'} a tensor's .{attribute}")
            elif attribute == "requires_grad" and name == "__set__":
                self.check_requires_grad(*args)
        elif name in RESHAPING and self.is_stand_in(args[0]):
            self.refuse(f"changing the shape of a tensor that outlives the step, by {name}()")
        elif name == "requires_grad_":
            self.check_requires_grad(*args, **kwargs)
        elif isinstance(func, torch._ops.HigherOrderOperator):
            self.refuse(f"the higher-order operator {name}")
            raise Stop
        elif name in AUTOGRAD:
            self.refuse(f"{name}() inside the loss function")
            return tree_map_only(torch.Tensor, torch.zeros_like, args[1]) if name == "grad" else None
        elif func is torch.tensor and args and not isinstance(args[0], torch.Tensor) and has_tensor(args[0]):
            self.refuse("reading tensors' values by torch.tensor(); use torch.stack")
            args = (tree_map_only(torch.Tensor, READS["item"], args[0]), *args[1:])
        elif name in ASSERTIONS and has_tensor(args[:1]) or name in ("__bool__", "item") and id(args[0]) in self.asserted:
            torch.ops.hotloop.check(args[0], f"a check on a tensor's values failed at {self.site(self.stack()).line}")
            self.collect()
            return None if name in ASSERTIONS else True
        elif name == "__deepcopy__":
            return args[0].detach().clone()
        elif name == "__format__" and args[1]:
            self.refuse("reading a tensor's value to format it")
            return format(READS["item"](args[0]), args[1])
        elif name in READS and not all(leaf.constant is not None for leaf in args if isinstance(leaf, FakeTensor)):
            if name != "__bool__" or id(args[0]) not in self.false:
                self.refuse("a branch on a tensor's value" if name == "__bool__" else f"reading a tensor's value by {name}()")
            return READS[name](args[0])
        result = substitute(func, args, kwargs)(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.layout != torch.strided:
            self.refuse(f"a tensor of layout {result.layout}")
            raise Stop
        if name == "_is_all_true":
            self.asserted[id(result)] = result
        elif func is torch.rand:
            # For layer drop with a probability of 0.
            self.uniform[id(result)] = result
        elif name in ("lt", "__lt__") and len(args) == 2 and id(args[0]) in self.uniform and is_zero(args[1]):
            self.false[id(result)] = result
        self.collect()
        return result


def has_tensor(value: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


def is_zero(value: object) -> bool:
    return isinstance(value, (int, float)) and value == 0


def is_remark(target: Any) -> bool:
    """Whether a call with no result only restates what the trace knows, or marks a range for PyTorch's profiler."""
    return str(target).startswith(
        ("aten._assert_tensor_metadata", "aten.sym_", "aten.promote_types", "aten.result_type", "profiler.")
    )


def undo_side_effects(trace: Trace, stand_ins: dict[int, torch.Tensor]) -> None:
    """A replay would repeat none of them. A flag or a plain value may stay, for one call."""
    for label, old, new, undo in list(trace.watch.changes()):
        is_counter = type(old) in (int, float)
        if id(old) in stand_ins and new is stand_ins[id(old)]:
            # After `self.count += 1` or `self.table = self.table.to(device)`, it is the same tensor.
            undo()
        elif is_counter or has_tensor(new):
            is_alike = (
                isinstance(old, torch.Tensor)
                and isinstance(new, torch.Tensor)
                and (old.device, old.shape) == (new.device, new.shape)
            )
            advice = "; change it in place" if is_alike else ""
            trace.problems.append(Problem(f"the loss function changes {label}, which a replay would not{advice}"))
            undo()
        else:
            trace.side_effect = label
    trace.problems += trace.watch.after_trace()
    trace.watch.settle()


def trace(
    watch: Watch, call: Callable[[list[torch.Tensor]], Any], inputs: list[torch.Tensor], device: torch.device, bf16: bool
) -> Trace:
    """Traces `call` on stand-ins for dense `inputs`."""
    result, raised = Trace(watch), []
    given: dict[int, torch.Tensor] = {}
    metas = [Meta.of(torch.empty(own.shape, dtype=own.dtype, device="meta")) for own in inputs]

    def run() -> None:
        tracer = Tracer(result, device, given)
        stand_ins = [tracer.source(position, meta, device, False) for position, meta in enumerate(metas)]
        try:
            with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False), tracer:
                returned = call(stand_ins)
            leaves, result.structure = tree_flatten(returned)
            for kind in {type(leaf).__name__ for leaf in leaves if not isinstance(leaf, (torch.Tensor, *PLAIN, Enum))}:
                result.problems.append(Problem(f"a result of class {kind}; return tensors, also in lists and dictionaries"))
            result.outputs = [tracer.node_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        except Exception as error:  # noqa: BLE001
            raised.append(error)
            result.problems += tracer.explain(error)

    if wrapped := [path for module, path in watch.paths.items() if isinstance(module, nn.parallel.DistributedDataParallel)]:
        raise UnsupportedError([Problem("DistributedDataParallel; a step averages by itself, so call the .module", wrapped[0])])
    for module, path in watch.paths.items():
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            raise UnsupportedError([Problem("a lazy module that has no shapes yet; call the model once before", path)])
    try:
        capture(run)
    finally:
        undo_side_effects(result, given)
    # After a made-up answer, an error may only be its consequence.
    if raised and not result.problems:
        raise raised[0]
    if raised:
        result.problems.append(Problem(f"the trace ended early, with {type(raised[0]).__name__}: {raised[0]}".splitlines()[0]))
    result.problems += watch.hooks()
    watch.read = {id(node.source) for node in result.nodes if node.target is None}
    return result


def frames_of(error: BaseException) -> Iterator[FrameType]:
    step = error.__traceback__
    while step:
        yield step.tb_frame
        step = step.tb_next
