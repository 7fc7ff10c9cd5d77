"""What a trace read from Python's objects, and a quick check that all of it is still the same.

Modules report each attribute as it is read. For all else the code tells: the globals and closures that a function
names, and the attributes of those names in the objects that they hold. Noting too much costs only another trace.
"""

from __future__ import annotations

import copy
import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import repeat
from operator import call, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..ir import Variable
from ..ops import Tensor
from ..ops.state import State

_ABSENT = object()
_PLAIN = (int, float, str, bytes, type(None), np.generic)
_LIBRARIES = sys.stdlib_module_names | {__name__.partition(".")[0], "numpy", "torch"}
_MOST_ITEMS = 256  # of a container whose items are looked into
_MOST_BYTES = 2**18  # of an array that is compared whole at each call
_SAMPLES = 256

reading: ContextVar[Reads | None] = ContextVar("reading", default=None)


@lru_cache(4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it loads, and what may be the name of an attribute."""
    inner = [_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    loaded = frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    attributes = frozenset([*code.co_names, *(x for x in code.co_consts if isinstance(x, str))])
    return loaded.union(*(x for x, _ in inner)), attributes.union(*(x for _, x in inner))


def _of_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, _PLAIN):
        return type(a) is type(b) and repr(a) == repr(b)
    return a is b or (type(a) is type(b) is Tensor)  # a tensor that a trace left behind means nothing to the next


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(items) and (all(map(is_, now, items)) or all(map(_same, now, items)))


def _content(array: np.ndarray) -> bytes:
    return (array if array.nbytes <= _MOST_BYTES else array.flat[:: array.size // _SAMPLES + 1]).tobytes()


def _equals(read: Callable[[], Any], value: Any) -> bool:
    return read() == value


class _Slots:
    """The attributes of an object that has no `__dict__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str, default: Any) -> Any:
        try:
            return getattr(self._owner, name)
        except (AttributeError, ValueError):  # the second is of a closure's variable that has no value yet
            return default


class Reads:
    def __init__(self) -> None:
        self._sources: list[Any] = []  # dicts, or what stands for one
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._checks: list[Callable[[], bool]] = []
        self._containers: list[tuple[Any, list[Any]]] = []  # each with the items that it had
        self._sizes: list[tuple[dict[str, Any], int]] = []
        # While these equal their copies, nothing in them needs a closer look. That takes one call, for any model.
        self._wholes: list[Any] = []
        self._copies: list[Any] | None = None
        self._singles: list[tuple[Any, str, Any]] = []  # what was read from larger ones, such as the globals
        # The rest is needed only while tracing. It holds the objects too, so that no other gets their id.
        self._noted: dict[tuple[int, str], Any] = {}
        self._overwritten: list[tuple[dict[str, Any], str, Any]] = []

    def hold(self) -> bool:
        """Whether a new trace would read the same."""
        try:
            untouched = self._wholes == self._copies
        except Exception:  # arrays and tensors refuse to be compared, unless they are one object
            untouched = False
        for source, key, value in self._singles:
            if source.get(key, _ABSENT) is not value:
                untouched = False
        return (untouched or self._look_closer()) and (not self._checks or all(map(call, self._checks)))

    def _look_closer(self) -> bool:
        now = [source.get(key, _ABSENT) for source, key in zip(self._sources, self._keys)]
        if not all(map(_same, now, self._values)) or any(len(own) != size for own, size in self._sizes):
            return False
        if not all(_holds(container, items) for container, items in self._containers):
            return False
        small = [x for x in self._sources if type(x) is dict and len(x) <= _MOST_ITEMS and "__builtins__" not in x]
        wholes = {id(x): x for x in [*small, *(x for x, _ in (*self._containers, *self._sizes))]}
        self._wholes, self._copies = list(wholes.values()), list(map(copy.copy, wholes.values()))
        self._singles = [read for read in zip(self._sources, self._keys, now) if id(read[0]) not in wholes]
        return True

    def accept_items(self) -> None:
        """Takes the containers as they are now, after a trace for other shapes has logged or cached something there."""
        for container, items in self._containers:
            items[:] = _items(container)

    @contextmanager
    def of(self, *roots: Any) -> Iterator[None]:
        """Notes what the block reads, which calls those functions or modules."""
        token = reading.set(self)
        try:
            yield
        finally:
            reading.reset(token)
        # Only now, so that a trace which appends to a list does not outdate itself.
        self.follow(list(self._values), roots)
        self._noted = {}

    def attribute(self, owner: Any, own: dict[str, Any], name: str) -> None:
        """`own` is the owner's `__dict__`, which does not keep it alive."""
        if name == "__dict__":  # a walk over its children
            for key in list(own):
                self._note(own, own, key)
            self._sizes.append((own, len(own)))
        elif self._note(own, own, name) and name not in own:
            self._inherited(type(owner), name)

    def assignment(self, own: dict[str, Any], name: str) -> None:
        """What a trace assigns before it reads is no input of it."""
        self._noted.setdefault((id(own), name), own)
        self._overwritten.append((own, name, own.get(name)))

    @contextmanager
    def again(self) -> Iterator[None]:
        """For a second trace that is only looked at. It finds the counters that the first found, and changes none."""
        left = [(own, name, own.get(name)) for own, name, _ in self._overwritten]
        for own, name, old in reversed(self._overwritten):
            if isinstance(old, int | float):
                own[name] = old
        token = reading.set(None)
        try:
            yield
        finally:
            reading.reset(token)
            for own, name, value in left:
                own[name] = value

    def values(self, variable: Variable) -> None:
        self.check(lambda: variable.read().tobytes())

    def check(self, read: Callable[[], Any]) -> None:
        self._checks.append(partial(_equals, read, read()))

    def _note(self, owner: Any, source: Any, key: str) -> bool:
        if new := (id(owner), key) not in self._noted:
            self._noted[id(owner), key] = owner
            self._sources.append(source)
            self._keys.append(key)
            self._values.append(source.get(key, _ABSENT))
        return new

    def _inherited(self, kind: type, name: str) -> Any:
        for base in kind.__mro__[:-1]:
            if name in vars(base):
                if not (name.startswith("_") and _of_library(base)):
                    self._note(base, vars(base), name)
                return vars(base)[name]

    def follow(self, attributes: list[Any], roots: Iterable[Any]) -> Iterable[Any]:
        """Notes what lies inside the values, and inside those that this finds. Gives all that it has met."""
        names = {"__call__"}
        seen: dict[int, Any] = {}
        objects: list[Any] = []
        waiting = [*zip(roots, repeat(False)), *zip(attributes, repeat(True))]
        while waiting:
            known = len(self._values)
            while waiting:
                value, of_module = waiting.pop()
                if not isinstance(value, _PLAIN) and id(value) not in seen:
                    seen[id(value)] = value
                    waiting += zip(self._inside(value, of_module, names, objects), repeat(of_module))
            for value in objects:
                self._attributes(value, names)
            waiting = list(zip(self._values[known:], repeat(False)))
        return seen.values()

    def _inside(self, value: Any, of_module: bool, names: set[str], objects: list[Any]) -> Iterable[Any]:
        if isinstance(value, np.ndarray):
            # Comparing a large one would take longer than a step. Changing it in place becomes an error.
            if of_module and value.nbytes > _MOST_BYTES:
                value.flags.writeable = False
            elif value.flags.writeable or value.base is not None:
                self.check(partial(_content, value))
        elif isinstance(value, list | tuple | dict | set):
            items = _items(value)
            if not isinstance(value, tuple):
                self._containers.append((value, items))
            return items if len(value) <= _MOST_ITEMS else ()
        elif isinstance(value, MethodType):
            return value.__func__, value.__self__
        elif isinstance(value, partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, property):  # such as a run's step, which is its trainer's
            names.update(_names(value.fget.__code__)[1] if isinstance(value.fget, FunctionType) else ())
            return [value.fget]
        elif isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        elif isinstance(value, FunctionType):
            return self._function(value, names)
        elif isinstance(value, type | ModuleType):
            objects += [] if _of_library(value) else [value]
        elif not isinstance(value, Tensor | State) and not hasattr(type(value), "_named_state"):
            objects.append(value)
        return ()

    def _function(self, function: FunctionType, names: set[str]) -> Iterable[Any]:
        if _of_library(function):
            return [getattr(function, "__wrapped__", None)]
        loaded, attributes = _names(function.__code__)
        names.update(attributes)
        for name in loaded & function.__globals__.keys():
            self._note(function.__globals__, function.__globals__, name)
        for cell in function.__closure__ or ():
            self._note(cell, _Slots(cell), "cell_contents")
        return function.__defaults__, function.__kwdefaults__

    def _attributes(self, value: Any, names: set[str]) -> None:
        kind = value if isinstance(value, type) else type(value)
        own = vars(value) if kind.__dictoffset__ and kind is not value else {}
        for name in names & own.keys():
            self._note(own, own, name)
        for name in {name for base in kind.__mro__[:-1] for name in names & vars(base).keys()} - own.keys():
            if kind is not value and kind.__dictoffset__:  # it may come to hide the class's
                self._note(own, own, name)
            if isinstance(self._inherited(kind, name), MemberDescriptorType) and kind is not value:
                self._note(value, _Slots(value), name)
