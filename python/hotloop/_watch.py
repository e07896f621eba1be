"""The Python values that a trace has frozen, so that a step can notice when one changes.

They are found by walking from the loss function: its closure, the globals and attributes that its code names, and
every attribute of every module on the way. The same walk finds the modules' names.
"""

import functools
import inspect
import io
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ._code import CACHED, INSTALLED, is_installed, is_standard, is_users, names_in, reached, users_bases
from ._errors import Problem

ABSENT = object()
PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
# A longer list or dictionary holds data, not settings.
LONGEST = 1024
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

    def __delitem__(self, _key: str) -> None:
        del self.cell.cell_contents


class Attributes:
    """Those of a class, or an object's slots, as a dictionary."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def get(self, key: str, default: object) -> Any:
        return getattr(self.owner, key, default)

    def __setitem__(self, key: str, value: object) -> None:
        setattr(self.owner, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self.owner, key)


class Contents:
    """The elements of a set, a deque or a NumPy array, as a dictionary of one entry. An array's cannot be put back."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.last: object = None

    def get(self, _key: str, _default: object) -> Any:
        present = tuple(self.owner) if isinstance(self.owner, (set, deque)) else self.owner.tobytes()
        self.last = self.last if is_equal(self.last, present) else present
        return self.last

    def __setitem__(self, _key: str, value: Any) -> None:
        if isinstance(self.owner, (set, deque)):
            self.owner.clear()
            self.owner.update(value) if isinstance(self.owner, set) else self.owner.extend(value)


class Change(NamedTuple):
    label: str
    old: Any
    new: Any
    undo: Callable[[], None]


def random_state(generator: Any) -> object:
    """That of one of Python's or NumPy's generators, in a form that can be compared. None for any other object."""
    if isinstance(generator, random.Random):
        return object() if isinstance(generator, random.SystemRandom) else generator.getstate()
    if (numpy := sys.modules.get("numpy.random")) and isinstance(generator, (numpy.Generator, numpy.RandomState)):
        return pickle.dumps(generator)
    return None


def global_generators() -> Iterator[tuple[str, Any]]:
    """Those behind the functions of `random` and `numpy.random`, which are their bound methods."""
    yield "Python's random", random.getstate.__self__  # type: ignore[attr-defined]
    if numpy := sys.modules.get("numpy"):
        yield "NumPy's random", numpy.random.get_state.__self__


def entries(container: Any) -> dict[Any, Any]:
    return dict(enumerate(container)) if isinstance(container, list) else dict(container)


def refill(container: Any, old: dict[Any, Any]) -> None:
    container.clear()
    container.extend(old.values()) if isinstance(container, list) else container.update(old)


def put_back(owner: Any, key: Any, old: object) -> None:
    if old is not ABSENT:
        owner[key] = old
    elif owner.get(key, ABSENT) is not ABSENT:
        del owner[key]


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
        self._followed: dict[int, set[str]] = {}
        self._optional: set[str] = set()
        # What only a trace is checked against, each with how it was before.
        self._generators = [(label, own, random_state(own)) for label, own in global_generators()]
        self._long: list[tuple[str, list[Any], int]] = []
        self._caches: list[tuple[Any, int]] = []
        self._iterators: list[str] = []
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
                yield Change(label, old, new, functools.partial(put_back, owner, key, old))
        for label, own, olds in self._wholes:
            news = entries(own)
            if isinstance(own, list) and len(news) != len(olds):
                yield Change(f"the length of {label}", len(olds), len(news), functools.partial(refill, own, olds))
                continue
            for key in olds | news:
                if not is_equal(old := olds.get(key, ABSENT), new := news.get(key, ABSENT)):
                    yield Change(f"{label}.{key}", old, new, functools.partial(put_back, own, key, old))

    def after_trace(self) -> Iterator[Problem]:
        """What the trace has used up or added to, among the values that may change between steps."""
        for function, misses in self._caches:
            # It would give the trace's fake tensors to whoever calls next.
            if function.cache_info().misses != misses:
                function.cache_clear()
        for label, own, length in self._long:
            if len(own) != length:
                del own[length:]
                yield Problem(f"the loss function changes the length of {label}, which a replay would not")
        for label, generator, state in self._generators:
            if random_state(generator) != state:
                yield Problem(f"the loss function draws from {label}")
        for label in self._iterators:
            yield Problem(f"the loss function takes from the iterator {label}, which a replay would not")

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
        added = []
        for path, module in root.named_modules(prefix=label):
            if module in self.paths:
                continue
            self.paths[module] = path
            self._whole(path, vars(module))
            for name, value in vars(module).items():
                if isinstance(value, (dict, list)):
                    # A module's own dictionaries hold its attributes.
                    self._whole(path if name in ("_parameters", "_buffers", "_modules") else f"{path}.{name}", value)
            added.append(module)
        for module in added:
            self._visit(self.paths[module], module, frozenset(["forward"]))

    def _class(self, kind: type, names: frozenset[str]) -> frozenset[str]:
        """Follows the methods and the class attributes that `names` lead to. Returns those names with the methods' own."""
        methods, names = reached(kind, names)
        for method in methods:
            self._optional |= names_in(inspect.unwrap(method).__code__).optional
            self._visit(method.__name__, method, frozenset())
        for base in users_bases(kind):
            for name in sorted(vars(base).keys() & names):
                if not hasattr(vars(base)[name], "__get__") and not name.startswith("__"):
                    self._field(f"{kind.__name__}.{name}", self._adapter(kind), name, names)
        return names

    def _adapter(self, owner: object) -> Any:
        return self._seen.setdefault((id(owner), Attributes), Attributes(owner))

    def _is_new(self, key: object, kept: object) -> bool:
        if key in self._seen:
            return False
        self._seen[key] = kept
        return True

    def _whole(self, label: str, container: Any) -> None:
        if self._is_new((id(container), Watch), container):
            self._wholes.append((label, container, entries(container)))

    def _field(self, label: str, owner: Any, key: str, names: frozenset[str]) -> None:
        value = owner.get(key, ABSENT)
        if self._is_new((id(owner), key), owner):
            self._fields.append((label, owner, key, value))
        self._visit(label, value, names)

    def _visit(self, label: str, value: Any, names: frozenset[str]) -> None:
        """`names` are the attributes that the code which holds `value` may read."""
        if isinstance(value, (*PLAIN, torch.Tensor)):
            return
        # Each name is followed once from each value, or the walk would take exponential time.
        is_new, followed = self._is_new(id(value), value), self._followed.setdefault(id(value), set())
        names -= followed
        if not (is_new or names):
            return
        followed |= names
        if "next" in names and isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._iterators.append(label)
        if (state := random_state(value)) is not None:
            self._generators.append((label, value, state))
        elif isinstance(value, nn.Module):
            if value not in self.paths:
                self.add_module(label, value)
            # The entries of its own dictionaries are watched already.
            names, own = self._class(type(value), names), vars(value) | dict(value._modules.items())
            for name in sorted(names & own.keys()):
                self._visit(f"{self.paths[value]}.{name}", own[name], names)
        elif isinstance(value, (dict, list, tuple)):
            if len(value) <= LONGEST:
                if not isinstance(value, tuple):
                    self._whole(label, value)
                items: Iterable[Any] = list(value.items()) if isinstance(value, dict) else enumerate(value)
                for key, item in items:
                    self._visit(f"{label}.{key}", item, names)
            elif is_new and isinstance(value, list):
                self._long.append((label, value, len(value)))
        elif isinstance(value, (set, deque, getattr(sys.modules.get("numpy"), "ndarray", set))):
            if (len(value) if isinstance(value, (set, deque)) else getattr(value, "size", 0)) <= LONGEST:
                self._field(label, Contents(value), "", frozenset())
        elif isinstance(value, functools.partial):
            code = getattr(inspect.unwrap(value.func), "__code__", None)
            self._visit(label, (value.func, *value.args, value.keywords), names_in(code).used if code else names)
        elif isinstance(value, MethodType):
            code = getattr(inspect.unwrap(value.__func__), "__code__", None)
            self._visit(label, value.__func__, names)
            self._visit("self", value.__self__, names_in(code).used if code else names)
        elif isinstance(value, (FunctionType, CACHED)):
            if is_new and isinstance(value, CACHED):
                self._caches.append((value, value.cache_info().misses))
            self._function(inspect.unwrap(value), names)
        else:
            self._object(label, value, names)

    def _function(self, function: Any, names: frozenset[str]) -> None:
        if not is_users(function):
            return
        own, globals_, optional = names_in(function.__code__)
        self._optional |= optional
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._field(name, Cell(cell), name, names | own)
        for name in sorted(globals_ & function.__globals__.keys() | globals_ & optional):
            self._field(name, function.__globals__, name, names | own)
        self._visit(function.__name__, (function.__defaults__, function.__kwdefaults__), names | own)

    def _object(self, label: str, value: Any, names: frozenset[str]) -> None:
        if inspect.ismodule(value) and is_installed(vars(value).get("__file__") or INSTALLED[0]):
            return
        if isinstance(value, type):
            self._class(value, names)
            return
        kind: type = type(value)
        own = getattr(value, "__dict__", None)
        # The standard library's objects, such as loggers and locks, change all the time and hold no settings.
        names = names if is_standard(kind) else self._class(kind, names | {"__call__"})
        # What the class has may be set on the object later.
        known = chain(own if isinstance(own, dict) else (), self._optional, *map(vars, users_bases(kind)))
        for name in sorted(names.intersection(known)):
            if isinstance(getattr(kind, name, None), MemberDescriptorType):
                self._field(f"{label}.{name}", self._adapter(value), name, names)
            elif isinstance(own, dict):
                self._field(f"{label}.{name}", own, name, names)


def line_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
