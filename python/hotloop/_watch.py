"""The Python values that a trace has frozen, so that a step can notice when one changes.

They are found by walking from the loss function: its closure, the globals and attributes that its code names, and
every attribute of every module on the way. The same walk finds the modules' names.
"""

import dis
import functools
import inspect
import operator
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ._errors import Problem

ABSENT = object()
PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
# A longer list or dictionary holds data, not settings.
LONGEST = 1024
INSTALLED = (sysconfig.get_path("stdlib"), "<frozen")
HOOKS = ["forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"]
# transformers adds these by itself, to collect the layers' outputs and for checkpointing. All that they do is in the trace.
TRACED_HOOKS = ("transformers.utils.output_capturing.", "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.")


class Cell:
    """A closure's variable, as a dictionary of one entry."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def get(self, _key: str, default: object) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return default

    def __setitem__(self, _key: str, value: object) -> None:
        self.cell.cell_contents = value


class Change(NamedTuple):
    label: str
    old: Any
    new: Any
    undo: Callable[[], None]


def is_users(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    file = function.__code__.co_filename
    return not (file.startswith(INSTALLED) or "-packages" in file)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All names that the code uses, and the globals among them."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    loaded = frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return frozenset(code.co_names).union(*(own[0] for own in inner)), loaded.union(*(own[1] for own in inner))


def entries(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container)) if isinstance(container, list) else dict(container)


def refill(container: Any, old: dict[Any, Any]) -> None:
    container.clear()
    container.extend(old.values()) if isinstance(container, list) else container.update(old)


def is_equal(old: object, new: object) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(is_equal, old, new))
    return isinstance(old, PLAIN) and old == new


class Watch:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.paths: dict[nn.Module, str] = {}
        # The ids of the tensors that the trace reads. Any other may be replaced by another.
        self.read: set[int] = set()
        self._wholes: list[tuple[str, Any, dict[Any, Any]]] = []
        self._fields: list[tuple[str, Any, str, Any]] = []
        self._seen: dict[object, object] = {}
        for kind in HOOKS:
            self._whole("the global hooks", getattr(nn.modules.module, f"_global_{kind}"))
        self._visit("loss_fn", function, frozenset())
        self.settle()

    def settle(self) -> None:
        """Takes the present values for the right ones."""
        self._wholes = [(label, own, entries(own)) for label, own, _ in self._wholes]
        self._fields = [(label, owner, key, owner.get(key, ABSENT)) for label, owner, key, _ in self._fields]
        self._empty = [own for _, own, old in self._wholes if not old]
        self._views = [own if isinstance(own, list) else own.values() for _, own, old in self._wholes if old]
        self._values = self._present()

    def _present(self) -> list[object]:
        return [*chain.from_iterable(self._views), *(owner.get(key, ABSENT) for _, owner, key, _ in self._fields)]

    def first_change(self) -> str | None:
        """The name of a value that has changed. Each step asks this, so the usual case only compares addresses."""
        present = self._present()
        if len(present) == len(self._values) and all(map(operator.is_, present, self._values)) and not any(self._empty):
            return None
        for label, old, new, _ in self.changes():
            if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and id(old) not in self.read):
                return label
        self._values = present
        return None

    def changes(self) -> Iterator[Change]:
        for label, owner, key, old in self._fields:
            if not is_equal(old, new := owner.get(key, ABSENT)):
                yield Change(label, old, new, functools.partial(owner.__setitem__, key, old))
        for label, own, olds in self._wholes:
            news = entries(own)
            if isinstance(own, list) and len(news) != len(olds):
                yield Change(f"the length of {label}", len(olds), len(news), functools.partial(refill, own, olds))
                continue
            for key in olds | news:
                if not is_equal(old := olds.get(key, ABSENT), new := news.get(key, ABSENT)):
                    yield Change(f"{label}.{key}", old, new, functools.partial(refill, own, olds))

    def hooks(self) -> Iterator[Problem]:
        for kind in HOOKS:
            what = kind.removesuffix("s").replace("_", " ")
            if getattr(nn.modules.module, f"_global_{kind}"):
                yield Problem(f"a global {what}")
            for module, path in self.paths.items():
                for hook in getattr(module, f"_{kind}").values():
                    hook = getattr(hook, "hook", hook)
                    if not f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}".startswith(TRACED_HOOKS):
                        yield Problem(f"a {what}", path, line_of(hook))

    def add_module(self, label: str, root: nn.Module) -> None:
        for path, module in root.named_modules(prefix=label):
            if module in self.paths:
                continue
            self.paths[module] = path
            self._whole(path, vars(module))
            forward = getattr(inspect.unwrap(type(module).forward), "__code__", None)
            names = names_in(forward)[0] if forward else frozenset()
            for name, value in vars(module).items():
                if isinstance(value, (dict, list)):
                    # A module's own dictionaries hold its attributes.
                    self._whole(path if name in ("_parameters", "_buffers", "_modules") else f"{path}.{name}", value)
                elif name in names:
                    self._visit(f"{path}.{name}", value, names)
        for kind in {type(module) for module in root.modules()}:
            for method in chain.from_iterable(vars(base).values() for base in kind.__mro__[:-2]):
                if is_users(method):
                    self._visit(method.__name__, method, frozenset())

    def _is_new(self, key: object, kept: object) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = kept
        return True

    def _whole(self, label: str, container: Any) -> None:
        if self._is_new(id(container), container):
            self._wholes.append((label, container, entries(container)))

    def _field(self, label: str, owner: Any, key: str, names: frozenset[str]) -> None:
        value = owner.get(key, ABSENT)
        if self._is_new((id(owner), key), owner):
            self._fields.append((label, owner, key, value))
        self._visit(label, value, names)

    def _visit(self, label: str, value: Any, names: frozenset[str]) -> None:
        """`names` are the attributes that the code which holds `value` may read."""
        if isinstance(value, (*PLAIN, torch.Tensor)) or not self._is_new((id(value), names), value):
            return
        if isinstance(value, nn.Module):
            self.add_module(label, value)
        elif isinstance(value, (dict, list, tuple)):
            if len(value) <= LONGEST:
                if not isinstance(value, tuple):
                    self._whole(label, value)
                items: Iterable[Any] = list(value.items()) if isinstance(value, dict) else enumerate(value)
                for key, item in items:
                    self._visit(f"{label}.{key}", item, names)
        elif isinstance(value, functools.partial):
            code = getattr(inspect.unwrap(value.func), "__code__", None)
            self._visit(label, (value.func, *value.args, value.keywords), names_in(code)[0] if code else names)
        elif isinstance(value, MethodType):
            code = getattr(inspect.unwrap(value.__func__), "__code__", None)
            self._visit(label, value.__func__, names)
            self._visit("self", value.__self__, names_in(code)[0] if code else names)
        elif isinstance(value, FunctionType):
            self._function(inspect.unwrap(value), names)
        elif isinstance(getattr(value, "__dict__", None), dict):
            self._object(label, value, names)

    def _function(self, function: Any, names: frozenset[str]) -> None:
        if not is_users(function):
            return
        own, globals_ = names_in(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._field(name, Cell(cell), name, names | own)
        for name in sorted(globals_ & function.__globals__.keys()):
            self._field(name, function.__globals__, name, names | own)
        self._visit(function.__name__, (function.__defaults__, function.__kwdefaults__), names | own)

    def _object(self, label: str, value: Any, names: frozenset[str]) -> None:
        if inspect.ismodule(value):
            file = vars(value).get("__file__")
            if not file or file.startswith(INSTALLED) or "-packages" in file:
                return
        for name in sorted(names | {"__call__"}):
            if name in vars(value):
                self._field(f"{label}.{name}", vars(value), name, names)
                continue
            method = getattr(type(value), name, None)
            method = method.fget if isinstance(method, property) else method
            if isinstance(method, FunctionType) and is_users(inspect.unwrap(method)):
                self._visit(label, method, frozenset())
                self._visit(label, value, names_in(inspect.unwrap(method).__code__)[0])


def line_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
