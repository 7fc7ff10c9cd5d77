"""A loss or a metric as a small formula of sums over the examples, so that it can be had for many batches as for one.

Each batch gives the formula's terms. Those are added up over batches and ranks, and the formula is applied once. A term
that is no sum, because it is free of the batch or because examples interact in it, is averaged over the examples.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ..ir import Computation, Node, make, toposort
from ..ir.evaluate import evaluate
from ..ir.node import CONST, INPUT
from ..ir.types import FLOAT32, INT32
from ..ops import Tensor
from ..ops.core import BROADCAST, cast, floats, full
from ..ops.elementwise import DIV, MUL, STOP_GRADIENT
from ..ops.layout import concat
from ..passes.autodiff import differentiate
from ..passes.resolve import Feed
from ..tracing.graph import grad
from .ranks import Ranks
from .roles import Kind, Roles, is_flag, uniform


class Formula:
    """Its slots are the terms' totals. Those of all terms stand end to end in one vector."""

    def __init__(self, result: Node, slots: Sequence[Node], degrees: Sequence[float], degree: float) -> None:
        self._result, self.slots, self.degree = result, slots, degree
        self.degrees = np.repeat(degrees, [slot.size for slot in slots])
        ends = list(itertools.accumulate((slot.size for slot in slots), initial=0))
        self.spans = list(map(slice, ends, ends[1:]))
        places = {node: i for i, node in enumerate(toposort([*slots, result]))}
        text = [(x.op, x.attrs, [places[y] for y in x.inputs]) for x in places], degrees
        self.key = hashlib.sha256(repr(text).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def _slopes(self) -> list[Node]:
        floats = [slot for slot in self.slots if slot.dtype.is_float]
        marks = {str(i): g._node for i, g in enumerate(grad(Tensor(self._result), map(Tensor, floats)))}
        found = dict(zip(floats, differentiate(Computation((), marks)).roots))
        return [found.get(slot) or full(slot.shape, 0)._node for slot in self.slots]

    def needed(self, trained: Collection[int], known: Collection[int]) -> list[int]:
        """The terms whose totals must be had first, `known` among them. In all others the formula is linear."""
        nodes = toposort([self._result])
        opaque = [x for x in nodes if not x.passes_gradient]
        needed, before = set(known), None
        for others in (trained, range(len(self.slots))):
            while needed != before:
                before, slopes = set(needed), (self._slopes[i] for i in {*trained, *(set(others) - needed)})
                needed |= {x.attrs[0] for x in toposort([*opaque, *slopes]) if x.is_input}
            before = None
        return sorted(needed)

    def _evaluate(self, roots: Sequence[Node], totals: np.ndarray) -> list[np.ndarray]:
        def leaf(slot: Node) -> np.ndarray:
            total = totals[self.spans[slot.attrs[0]]].reshape(slot.shape)
            return total if slot.dtype.is_float else np.rint(total)

        return evaluate(roots, leaf, integers=np.int64)

    def value(self, totals: np.ndarray) -> np.ndarray:
        return self._evaluate([self._result], totals)[0]

    def tangent(self, totals: np.ndarray, terms: Sequence[int]) -> tuple[np.ndarray, float]:
        """Its slopes in those terms, and what must be added to slopes · totals to give its value."""
        value, *found = self._evaluate([self._result, *(self._slopes[i] for i in terms)], totals)
        slopes = np.zeros_like(totals)
        for i, slope in zip(terms, found):
            slopes[self.spans[i]] = slope.ravel()
        with np.errstate(all="ignore"):
            return slopes, float(value - slopes[used := slopes != 0] @ totals[used])


class Split(NamedTuple):
    terms: list[Node]
    formula: Formula


class _Factor(NamedTuple):
    number: Node
    power: int  # 1 or −1
    stopped: bool  # no gradient flows to it


def split(figures: Sequence[Node], roles: Roles) -> Split:
    """The terms of a scalar, or of several values end to end, and the formula that makes it of them."""

    @cache
    def unscaled(node: Node) -> tuple[Node, list[_Factor]]:
        """The value without the pooled numbers that it was multiplied by, and those."""
        operands, factors = list[Node](), list[_Factor]()
        for i, operand in enumerate(roles.operands(node)):
            role, inner = roles[operand], list[_Factor]()
            if role.kind is Kind.POOLED and node.op in (MUL, DIV):
                operand, inner = full(operand.shape, 1)._node, [_Factor(roles.origin(operand), 1, False)]
            elif role.scaled and role.kind is Kind.EACH:
                operand, inner = unscaled(operand)
            operands.append(operand)
            sign = -1 if node.op is DIV and i else 1
            factors += [_Factor(x.number, sign * x.power, x.stopped or node.op.stops_gradient) for x in inner]
        return operands[0] if node.op.mark else node.with_inputs(operands), factors

    def operands(node: Node) -> Sequence[Node]:
        role = roles[node]
        if roles.origin(node) is not node or (role.kind is Kind.POOLED and not role.total):
            return roles.operands(node)
        return [factor.number for factor in unscaled(node)[1]] if role.total and role.scaled else ()

    terms, slots, degrees = list[Node](), list[Node](), list[float]()

    def slot(term: Node, degree: float) -> Tensor:
        slots.append(make(INPUT, (), len(terms), term.shape, term.dtype))
        terms.append(term)
        degrees.append(degree)
        return Tensor(slots[-1])

    made: dict[Node, Tensor] = {}

    def operand(node: Node) -> Node:
        """A constant takes one slot, whatever its shape."""
        return made[node]._node if made[node].shape == node.shape else make(BROADCAST, [made[node]._node], node.shape)

    for node in toposort(figures, operands):
        role, degree = roles[node], roles[node].degree or 0
        if not node.inputs and (role.total or node.op is CONST) and (number := uniform(node)) is not None:
            count = full((), 1 / number if degree < 0 else number, node.dtype)._node
            made[node] = 1 / slot(count, 1) if degree < 0 else slot(count, degree)
        elif role.total and is_flag(node):
            some = node.attrs[1] == "max"
            found = slot(floats(Tensor(node) if some else 1 - Tensor(node))._node, 1)
            made[node] = cast(found > 0 if some else found == 0, INT32)
        elif not operands(node):
            made[node] = slot(node, degree if role.total else 0)
        elif role.total and role.scaled and roles.origin(node) is node:
            bare, factors = unscaled(node)
            degree -= sum((roles[x].degree or 0) * power for x, power, _ in factors)
            made[node] = slot(bare, degree)
            for number_node, power, stopped in factors:
                factor = made[number_node].reshape(())
                factor = Tensor(make(STOP_GRADIENT, [factor._node])) if stopped else factor
                made[node] = made[node] * factor if power > 0 else made[node] / factor
        else:
            inputs = [operand(x) for x in operands(node)]
            made[node] = Tensor(inputs[0] if node.op.mark else make(node.op, inputs, *node.attrs))
    if len(figures) == 1 and not figures[0].shape and figures[0].dtype.is_float:
        return Split(terms, Formula(operand(figures[0]), slots, degrees, roles[figures[0]].degree or 0))
    flat = concat([floats(Tensor(operand(x))).reshape(-1) for x in figures])
    return Split(terms, Formula(flat._node, slots, degrees, 0))


def supplied(terms: Sequence[Node], roles: Roles) -> tuple[list[Node], Node, Split]:
    """The terms with one input in place of the statistics of the labels that they use, that input, and its values."""
    flat = Feed.STATISTICS.tensor(FLOAT32, (sum(x.size for x in roles.supplied),))
    new, start = dict[Node, Node](), 0
    for node in roles.supplied:
        new[node] = cast(flat[start : (start := start + node.size)].reshape(node.shape), node.dtype)._node
    # Where a statistic is a term itself, it stays the batch's own.
    for node in toposort(terms):
        new.setdefault(node, node.with_inputs([new[x] for x in node.inputs]))
    changed = [x.with_inputs([new[y] for y in x.inputs]) for x in terms]
    return changed, flat._node, split(roles.supplied, roles)


class Tally:
    """The terms of one figure, over batches. Those whose formulas differ, as their shapes may make them, stay apart."""

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}  # by the formula's key: the examples, and then the terms
        self._own: dict[Formula, int] = {}  # this rank's examples

    def add(self, formula: Formula, examples: int, terms: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            row = np.concatenate([[examples], terms * float(examples) ** (1 - formula.degrees)])
            self._sums[formula.key] = self._sums.get(formula.key, 0) + row
        self._own[formula] = self._own.get(formula, 0) + examples

    def exchange(self, ranks: Ranks) -> None:
        self._sums = _added(ranks.gather(self._sums))

    def has(self, formula: Formula) -> bool:
        return formula.key in self._sums

    def totals(self, formula: Formula) -> np.ndarray:
        row = self._sums[formula.key]
        totals = row[1:] / row[0] ** (1 - formula.degrees)
        with np.errstate(over="ignore"):  # so that the mean of equal numbers is that number
            return np.where(formula.degrees == 0, totals.astype(np.float32), totals)

    def shares(self, formula: Formula, examples: int) -> tuple[np.ndarray, float]:
        """By how much each term of so many examples counts in the figure, and their share of their formula's value."""
        alike = self._sums[formula.key][0]
        weight = (alike / sum(row[0] for row in self._sums.values())) ** (1 - formula.degree)
        return weight * (examples / alike) ** (1 - formula.degrees), weight * examples / alike

    def own_share(self) -> float:
        """These add up to the figure, over the ranks."""
        return sum(float(x.value(self.totals(x))) * self.shares(x, examples)[1] for x, examples in self._own.items())


def _added(books: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    sums: dict[str, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for key, row in itertools.chain.from_iterable(sorted(book.items()) for book in books):
            sums[key] = sums.get(key, 0) + row
    return sums
