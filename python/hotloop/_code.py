"""Which code is the user's, and which attributes and globals it names."""

import dis
import functools
import glob
import inspect
import os
import sys
import sysconfig
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

INSTALLED = (sysconfig.get_path("stdlib"), "<frozen")
# The type of what `functools.cache` and `lru_cache` return.
CACHED = functools._lru_cache_wrapper


class Names(NamedTuple):
    """What some code names."""

    used: frozenset[str]
    globals: frozenset[str]
    # The attributes and globals that need not exist: those that it sets, or asks for by a string.
    optional: frozenset[str]


@functools.cache
def installed_folders() -> tuple[str, ...]:
    """With those that `pip install --target` has filled."""
    folders = (os.path.abspath(folder) for folder in sys.path[1:])
    return *INSTALLED, *(own + os.sep for own in folders if own != os.getcwd() and glob.glob("*.dist-info", root_dir=own))


def is_installed(file: str) -> bool:
    return file.startswith(installed_folders()) or "-packages" in file


def is_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not is_installed(function.__code__.co_filename)


@functools.lru_cache(maxsize=1024)
def users_bases(kind: type) -> list[type]:
    files = ((base, getattr(sys.modules.get(base.__module__), "__file__", None) or "") for base in kind.__mro__)
    return [base for base, file in files if base.__module__ not in sys.builtin_module_names and not is_installed(file)]


def is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names and not users_bases(kind)


@functools.lru_cache(maxsize=4096)
def reached(kind: type, names: frozenset[str]) -> tuple[list[Any], frozenset[str]]:
    """The methods and properties of a class that `names` lead to, also through one another; and all the names on the way."""
    bases, methods, pending, found = [own for own in kind.__mro__ if own is not nn.Module], [], set(names), set(names)
    while pending:
        name = pending.pop()
        for member in (vars(base)[name] for base in bases if name in vars(base)):
            member = member.fget if isinstance(member, property) else member
            member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
            if isinstance(member, (FunctionType, CACHED)) and isinstance(method := inspect.unwrap(member), FunctionType):
                methods.append(member)
                pending |= names_in(method.__code__).used - found
                found |= pending
    return methods, frozenset(found)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = list(dis.get_instructions(code))

    def named_by(*kinds: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in kinds)

    by_string = not {"getattr", "hasattr", "setattr"}.isdisjoint(code.co_names)
    strings = frozenset(own for own in code.co_consts if by_string and isinstance(own, str) and own.isidentifier())
    own = strings.union(code.co_names), named_by("LOAD_GLOBAL", "STORE_GLOBAL"), strings | named_by("STORE_ATTR", "STORE_GLOBAL")
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return Names(*(frozenset[str]().union(*parts) for parts in zip(own, *inner, strict=True)))
