"""Keeps what was built from traces, for as long as a new trace would give the same graph.

When something that a trace read has changed, the function is traced again. If the graph differs only in its numbers,
those become inputs, so a number that keeps changing is compiled for twice and then never again.
"""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..ir import Computation, Node, make, toposort
from ..ir.node import INPUT, user_line
from ..ops import Tensor
from ..ops.core import expand
from ..ops.marks import IF_TRAINING
from ..ops.random import RANDOM_KEY
from .calls import Arguments
from .reads import Reads

T = TypeVar("T")
_MANY = 16  # compilations, before a warning
_KEPT = 8  # graphs for one set of shapes, so that switching back and forth compiles nothing
_FIXED = -1


class Recorded(NamedTuple):
    computation: Computation
    extras: dict[str, Node]  # further nodes that whoever builds from it needs
    about: Any  # and all else, comparable with ==


class Changing(NamedTuple):
    """The name of an input that stands for a number in the code."""

    group: int

    def __str__(self) -> str:
        return f"<changing number {self.group}>"


def number_of(node: Node) -> np.ndarray | None:
    """What an input could supply in its place."""
    if node.op.tunable:
        return np.array(node.op.tunable[0](*node.attrs)[0], np.float32)
    if node.number is not None:
        return np.array(node.number, node.dtype)
    return node.attrs[0].read() if node.reads("constant") else None


def _fed(node: Node, number: Node) -> Node:
    """The node, with its number taken from an input."""
    return node.op.tunable[1](node, Tensor(number)) if node.op.tunable else expand(Tensor(number), node.shape)._node


def _digest(number: np.ndarray) -> Hashable:
    return number.dtype, number.shape, hashlib.sha256(number.tobytes()).digest() if number.ndim else number.tobytes()


class _Outline:
    """A graph as its structure and its numbers."""

    def __init__(self, recorded: Recorded, reads: Reads) -> None:
        computation = recorded.computation
        roots = [*computation.roots, *recorded.extras.values()]
        self.nodes = toposort([*computation.inputs, *roots])
        places = {node: i for i, node in enumerate(self.nodes)}
        draws = {x: i for i, x in enumerate(sorted(x.attrs for x in self.nodes if x.op is RANDOM_KEY))}
        self.numbers = {node: number for node in self.nodes if (number := number_of(node)) is not None}
        self.digests = [_digest(number) for number in self.numbers.values()]

        def attrs(node: Node) -> Any:
            if node.op is IF_TRAINING:
                for variable in (x.variable for x in node.attrs if x.variable):
                    reads.frozen(variable)
                return [(x, x.frozen) for x in node.attrs]
            if node in self.numbers:
                return node.op.tunable and node.op.tunable[0](*node.attrs)[1]
            return draws[node.attrs] if node.op is RANDOM_KEY else node.exact_attrs

        self.structure = (
            [(x.op, attrs(x), x.shape, x.dtype, [places[y] for y in x.inputs]) for x in self.nodes],
            [places[x] for x in roots],
            [*computation.outputs, *recorded.extras, *map(list, computation.updates)],
            dict(computation.names),
            recorded.about,
        )
        # The same for other shapes, and in another process.
        self.key = hashlib.sha256(" ".join(x.op for x in self.nodes).encode()).hexdigest()[:16]

    def lifted(self, recorded: Recorded, groups: Sequence[int]) -> Recorded:
        """With an input for each group of numbers."""
        inputs: dict[int, Node] = {}
        new: dict[Node, Node] = {}
        group_of = dict(zip(self.numbers, groups))
        for node in self.nodes:
            new[node] = node.with_inputs([new[x] for x in node.inputs])
            if (group := group_of.get(node, _FIXED)) != _FIXED:
                if group not in inputs:
                    number = self.numbers[node]
                    inputs[group] = make(INPUT, (), Changing(group), number.shape, number.dtype.name)
                new[node] = _fed(new[node], inputs[group])
        computation = recorded.computation.with_roots([new[x] for x in recorded.computation.roots])
        computation = replace(computation, inputs=(*computation.inputs, *inputs.values()))
        return Recorded(computation, {name: new[x] for name, x in recorded.extras.items()}, recorded.about)

    def values(self, groups: Sequence[int]) -> list[np.ndarray]:
        return list({group: x for group, x in zip(groups, self.numbers.values()) if group != _FIXED}.values())


def _regrouped(groups: Sequence[int], before: Sequence[Hashable], now: Sequence[Hashable]) -> list[int]:
    """Numbers share an input for as long as they are equal. Those that have never changed stay fixed."""
    found: dict[Hashable, int] = {}
    return [
        _FIXED if group == _FIXED and old == new else found.setdefault((group, new), len(found))
        for group, old, new in zip(groups, before, now)
    ]


@dataclass(eq=False)
class Trace(Generic[T]):
    built: T
    numbers: list[np.ndarray]  # the present values of the inputs that follow the arguments
    reads: Reads
    structure: Any
    digests: list[Hashable]
    groups: list[int]


class Traces(Generic[T]):
    def __init__(self, *roots: Any) -> None:
        """`roots` are the functions or modules that are traced."""
        self._roots, self._builds = roots, 0
        self._traces: dict[Hashable, list[Trace[T]]] = {}  # the one used last comes first
        self.changing: dict[str, list[int]] = {}  # checkpoints keep it, so that a resumed run has the same programs

    def __iter__(self) -> Iterator[T]:
        return (trace.built for traces in self._traces.values() for trace in traces)

    def start_from(self, changing: Mapping[str, list[int]]) -> None:
        self._traces, self._builds, self.changing = {}, 0, dict(changing)

    def current(self, key: Hashable) -> Trace[T] | None:
        for trace in (traces := self._traces.get(key, [])):
            if trace.reads.hold():
                if trace is not traces[0]:
                    traces.insert(0, traces.pop(traces.index(trace)))
                return trace
        return None

    def renew(
        self,
        key: Hashable,
        arguments: Arguments,
        record: Callable[[Arguments], Recorded],
        build: Callable[[Recorded], T],
    ) -> Trace[T]:
        """For when there is no current trace."""
        held = [trace.reads for traces in self._traces.values() for trace in traces if trace.reads.hold()]
        with (reads := Reads()).of(*self._roots):
            recorded = record(arguments)
        for other in held:
            other.accept_items()
        outline, traces = _Outline(recorded, reads), self._traces.get(key, [])
        like = next((trace for trace in traces if trace.structure == outline.structure), None)
        known = like.groups if like else self.changing.get(outline.key, [])
        known = known if len(known) == len(outline.digests) else [_FIXED] * len(outline.digests)
        groups = _regrouped(known, like.digests if like else outline.digests, outline.digests)
        changing = any(group != _FIXED for group in groups)
        if like and groups == like.groups:
            built = like.built
        else:
            self._count(arguments.arrays)
            built = build(outline.lifted(recorded, groups) if changing else recorded)
        if changing:
            self.changing[outline.key] = groups
        trace = Trace(built, outline.values(groups), reads, outline.structure, outline.digests, groups)
        self._traces[key] = [trace, *(other for other in traces if other is not like)][:_KEPT]
        return trace

    def _count(self, arrays: Iterable[np.ndarray]) -> None:
        self._builds += 1
        if self._builds == _MANY + 1:
            advice = (
                "Each set of shapes takes seconds; pad to a few lengths, as mn.data.Padded does"
                if len(self._traces) > _MANY // 2
                else "Something that the model reads keeps changing its graph, not only the numbers in it"
            )
            shapes = ", ".join(str(array.shape) for array in arrays)
            message = f"this is compiled for the {self._builds}th time, now for the shapes {shapes} (at {user_line()})"
            warnings.warn(f"{message}. {advice}", RuntimeWarning, stacklevel=2)
