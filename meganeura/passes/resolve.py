"""Resolves what a graph leaves open until a program is built: the mode, random keys and index checks."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import RangeError, UsageError
from ..ir import Computation, DType, Node, Variable, make, toposort
from ..ir.evaluate import evaluate
from ..ir.loops import LOOP, STACK, has_loops, open_steps
from ..ir.node import INPUT
from ..ir.op import Op
from ..ir.types import INT32, INT_MIN, Shape
from ..ops import Tensor
from ..ops.core import BROADCAST, RESHAPE, alias, apply, full
from ..ops.elementwise import where
from ..ops.layout import TRANSPOSE
from ..ops.marks import CHECKED, IF_TRAINING, PLAINLY, Bounds, branch
from ..ops.random import HASH, RANDOM_KEY, hash_bits
from .constants import generated
from .overflow import with_overflow_checks

_WHOLE_VIEWS = RESHAPE, TRANSPOSE, BROADCAST  # which show every element


class Feed(Enum):
    """Numbers that the host supplies at each call. They are inputs that no user's name can collide with."""

    KEY = "random key"
    RATE = "learning rate"
    SLOT = "log position"
    FIRST = "first batch of the step"
    SLOPES = "slopes of the loss"
    STATISTICS = "statistics of the labels"
    SETTINGS = "settings of the optimizer"

    def __str__(self) -> str:
        return f"<{self.value}>"

    def tensor(self, dtype: DType, shape: Shape = ()) -> Tensor:
        return Tensor(make(INPUT, (), self, shape, dtype))


def viewed(node: Node, views: Container[Op] | None = None) -> Node:
    while node.op.view if views is None else node.op in views:
        node = node.inputs[0]
    return node


def _unchanged(group: Mapping[Variable, Node]) -> bool:
    return all(viewed(node, [RESHAPE]).variable is variable for variable, node in group.items())


def _refuse_leaks(computation: Computation) -> None:
    if has_loops(order := toposort(computation.roots)):
        steps = open_steps(order)
        for step in (step for root in computation.roots for step in steps[root]):
            raise UsageError(f"scan: a tensor is used outside the step that made it; return it (at {step.source})")


def of_all_steps(nodes: Sequence[Node], computation: Computation) -> list[Node]:
    """For each node that is inside loops, the stack of its values."""
    if not nodes or not has_loops(order := toposort([*computation.roots, *nodes])):
        return list(nodes)
    loops, found = {x.inputs[0]: x for x in order if x.op is LOOP}, []
    for node in nodes:
        while steps := open_steps(toposort([node]))[node]:
            innermost = max(steps, key=lambda step: abs(step.attrs[0].name[0]))
            node = make(STACK, [node, innermost, loops[innermost]])
        found.append(node)
    return found


class Resolved:
    """A computation with its marks taken out, and what must be done at each call in their place."""

    def __init__(self, traced: Computation, training: bool, optimize: bool = False) -> None:
        self._lone: str | None = None

        def choose(node: Node) -> Node:
            if node.op is not IF_TRAINING:
                return alias(node.inputs[0]) if node.op is PLAINLY else node
            if training and any(x.lone and not x.frozen for x in node.attrs):
                self._lone = node.source
            return alias(branch(node, training))

        _refuse_leaks(traced)
        chosen = with_overflow_checks(traced.rebuild(choose))
        # An assignment that is only for training may have become the buffer's own value.
        chosen = replace(chosen, updates=tuple(group for group in chosen.updates if not _unchanged(group)))
        serials = sorted(node.attrs[0] for node in toposort(chosen.roots) if node.op is RANDOM_KEY)
        places = {serial: place for place, serial in enumerate(serials)}
        key = Feed.KEY.tensor(INT32)
        self._draws = bool(serials)
        self._on_host: list[tuple[Node, Bounds, str]] = []
        self._on_device: list[tuple[Node, Bounds, str]] = []

        constants: dict[tuple[Any, ...], Node] = {}

        def shared(node: Node) -> Node:
            """Equal arrays become one, so that what each layer derives from its own copy is computed once."""
            array = node.attrs[0].read()
            content = node.shape, node.dtype, hashlib.sha256(array).digest()
            if content not in constants:
                constants[content] = generated(node, array)
            return alias(constants[content])

        def resolve(node: Node) -> Node:
            if node.op is RANDOM_KEY:
                return apply(HASH, [key, full((), places[node.attrs[0]], INT32)])._node
            if node.op is CHECKED:
                checks = self._on_host if viewed(node.inputs[-1]).is_input else self._on_device
                checks.append((viewed(node.inputs[-1], _WHOLE_VIEWS), node.attrs[0], node.source))
                return node.inputs[0]
            return shared(node) if optimize and node.reads("constant") else node

        self.traced, self.training = traced, training
        self.computation = replace(chosen.rebuild(resolve), inputs=(*traced.inputs, *[key._node][: self._draws]))
        found = of_all_steps([node for node, *_ in self._on_device], self.computation)
        self._on_device = [(node, bounds, at) for node, (_, bounds, at) in zip(found, self._on_device)]

    @cached_property
    def _host_checks(self) -> list[tuple[Node, int, Bounds, str, str]]:
        """Each with the place and the name of its input."""
        places = {node: i for i, node in enumerate(self.traced.inputs)}
        return [(x, places[viewed(x)], bounds, f"input {viewed(x).attrs[0]!r}", at) for x, bounds, at in self._on_host]

    def refuse_lone(self) -> None:
        if self._lone is not None:
            raise UsageError(
                f"a batch norm (at {self._lone}) gets one value for each channel, which has no variance. Train with "
                "larger batches, or call .eval() on the layer"
            )

    def feed(self, arrays: Sequence[np.ndarray], seed: int, calls: int, part: int = 0) -> list[np.ndarray]:
        """The computation's inputs for one call, once the indices among the arrays are known to be in range.

        `part` tells apart the draws of the batches that make up one step, on one rank or on several.
        """
        for node, place, bounds, name, source in self._host_checks:
            values = arrays[place] if node.is_input else evaluate([node], {viewed(node): arrays[place]}.__getitem__)[0]
            bounds.verify(values, name, source)
        if not self._draws:
            return list(arrays)
        key = hash_bits(hash_bits(seed >> 32, seed), calls)
        return [*arrays, hash_bits(key, -part) if part else key]

    def fault(self) -> tuple[Tensor, Tensor] | None:
        """For indices that are computed: the number of a check that fails (0 if none), and an offending value."""
        number, value = full((), 0, INT32), full((), 0, INT32)
        for i, (node, bounds, _) in reversed(list(enumerate(self._on_device, 1))):
            indices = Tensor(node)
            bad = (indices < bounds.low) | (indices >= bounds.high)
            bad = bad if bounds.ignored is None else bad & (indices != bounds.ignored)
            failed = bad.max()
            number, value = where(failed, i, number), where(failed, where(bad, indices, INT_MIN).max(), value)
        return (number, value) if self._on_device else None

    def error(self, number: int, value: int) -> RangeError:
        _, bounds, source = self._on_device[number - 1]
        return bounds.error("a computed index", value, source)
