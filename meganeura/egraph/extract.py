"""Choosing one e-node for each class so that the DAG, with shared classes paid for once, is cheap.

egglog's own extractor prices trees, which overflows on a deep network and cannot see sharing. This one starts from a
valid choice and takes local moves, pricing each exactly by reference counts.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..ir import toposort

_PASSES = 4


class Claim(NamedTuple):
    """The chosen options together may claim at most `capacity` different tokens of one resource."""

    resource: Hashable
    token: Hashable
    capacity: int


class Option(NamedTuple):
    """An e-node. Costs are integers, so that moves and their undoing are exact."""

    cost: int
    children: tuple[Any, ...]
    label: Any
    claims: tuple[Claim, ...] = ()


def _ranked(classes: Mapping[Hashable, Sequence[Option]]) -> tuple[list[list[Option]], dict[Hashable, int]]:
    """Numbers the classes by the cost of their cheapest tree, and sorts each one's options likewise.

    Ties are broken by label, so the result does not depend on the order in which egglog lists its rows.
    """
    waiting: dict[Hashable, list[tuple[Hashable, Option]]] = defaultdict(list)
    rank: dict[Hashable, int] = {}
    tree: list[int] = []
    heap: list[tuple[int, Any, tuple[int, ...], Any]] = []

    def entry(option: Option) -> tuple[int, Any, tuple[int, ...]]:
        children = tuple(rank[child] for child in option.children)
        return option.cost + sum(tree[child] for child in children), option.label, children

    for key, options in classes.items():
        for option in options:
            for child in set(option.children):
                waiting[child].append((key, option))
            if not option.children:
                heapq.heappush(heap, (*entry(option), key))
    while heap:
        cost, _, _, key = heapq.heappop(heap)
        if key not in rank:
            rank[key] = len(tree)
            tree.append(cost)
            for parent, option in waiting[key]:
                if parent not in rank and all(child in rank for child in option.children):
                    heapq.heappush(heap, (*entry(option), parent))
    ranked = [sorted((entry(option), option.cost) for option in classes[key]) for key in rank]
    return [[Option(own, children, label) for (_, label, children), own in options] for options in ranked], rank


def acyclic(classes: Mapping[Hashable, Sequence[Option]]) -> tuple[list[list[Option]], dict[Hashable, int]]:
    """The classes with children first, and each key's position. Each class's first option is its cheapest tree.

    Options are dropped only inside a strongly connected component: those that name a class with a costlier tree.
    """
    ranked, rank = _ranked(classes)
    children = [[child for option in options for child in option.children] for options in ranked]
    parents: list[list[int]] = [[] for _ in ranked]
    for c, named in enumerate(children):
        for child in named:
            parents[child].append(c)
    position: dict[int, int] = {}
    for c in reversed(toposort(range(len(ranked)), parents.__getitem__)):  # Kosaraju's two sweeps
        if c not in position:
            for member in sorted(toposort([c], lambda c: [child for child in children[c] if child not in position])):
                position[member] = len(position)

    def kept(c: int) -> list[Option]:
        options = (option._replace(children=tuple(map(position.get, option.children))) for option in ranked[c])
        return [option for option in options if all(child < position[c] for child in option.children)]

    return [kept(c) for c in position], {key: position[c] for key, c in rank.items()}


class _Search:
    def __init__(self, classes: Sequence[Sequence[Option]], roots: Iterable[int], start: Sequence[int]) -> None:
        self.classes = classes
        self.choice = list(start)
        self.refs = [0] * len(classes)
        self.cost = self.excess = 0
        self.claimed: Counter[Claim] = Counter()
        self.tokens: Counter[Hashable] = Counter()
        # Classes with a choice to make, by the children that their options name.
        self.readers: dict[int, list[int]] = defaultdict(list)
        for reader, options in enumerate(classes):
            for child in dict.fromkeys(child for option in options for child in option.children):
                self.readers[child].append(reader)
        self.revived: list[tuple[int, int]] = []
        self._count(Option(0, tuple(roots), None), +1, rechoose=False)

    def _count(self, option: Option, change: int, rechoose: bool) -> None:
        """Adds an option to the DAG or takes it out, and with it the classes that it alone keeps alive."""
        refs, pending = self.refs, [option]
        while pending:
            option = pending.pop()
            self.cost += change * option.cost
            for claim in option.claims:
                self._claim(claim, change)
            for child in option.children:
                refs[child] += change
                if refs[child] == (change > 0):
                    if rechoose and len(self.classes[child]) > 1:
                        self.revived.append((child, self.choice[child]))
                        self.choice[child] = self._best_of(child, range(len(self.classes[child])))
                    pending.append(self.classes[child][self.choice[child]])

    def _claim(self, claim: Claim, change: int) -> None:
        self.claimed[claim] += change
        if self.claimed[claim] == (change > 0):
            before = self.tokens[claim.resource]
            self.tokens[claim.resource] = before + change
            self.excess += max(0, before + change - claim.capacity) - max(0, before - claim.capacity)

    def _best_of(self, c: int, among: Sequence[int]) -> int:
        """The cheapest option that needs nothing new, or else the first."""
        options, refs = self.classes[c], self.refs
        ready = [i for i in among if all(refs[child] for child in options[i].children)]
        return min(ready, key=lambda i: options[i].cost) if ready else among[0]

    def _switch(self, c: int, option: int, rechoose: bool) -> None:
        old, self.choice[c] = self.choice[c], option
        self._count(self.classes[c][option], +1, rechoose)
        self._count(self.classes[c][old], -1, rechoose=False)

    def attempt(self, moves: Iterable[tuple[int, Sequence[int]]]) -> bool:
        """Switches each class to the best of the given options, and keeps the result only if it is better."""
        before, undo = (self.excess, self.cost), []
        for c, among in moves:
            if self.refs[c]:
                self.revived = []
                undo.append((c, self.choice[c], self.revived))
                self._switch(c, self._best_of(c, among), rechoose=True)
        if (self.excess, self.cost) < before:
            return True
        for c, option, revived in reversed(undo):
            self._switch(c, option, rechoose=False)
            for child, choice in revived:
                self.choice[child] = choice
        return False

    def toggle(self, c: int) -> bool:
        """Moves all of a live class's readers off it, or all who could read a dead one onto it."""
        live, moves = self.refs[c] > 0, []
        for reader in self.readers.get(c, ()):
            options = self.classes[reader]
            if self.refs[reader] and (c in options[self.choice[reader]].children) == live:
                among = [i for i, option in enumerate(options) if (c in option.children) != live]
                if not among:
                    return False
                moves.append((reader, among))
        return bool(moves) and self.attempt(moves)

    def vary(self, c: int) -> bool:
        others = (i for i in range(len(self.classes[c])) if i != self.choice[c])
        return self.refs[c] > 0 and any(self.attempt([(c, [i])]) for i in others)


def extract(classes: Sequence[Sequence[Option]], roots: Sequence[int], start: Sequence[int]) -> list[Option | None]:
    """The chosen option of each class that `roots` need, and None for the others.

    Options name their children by position in `classes`, and only earlier ones, so no choice can make a cycle.
    `start` picks an option for every class. A class that a move brings to life prefers its first.
    """
    search = _Search(classes, roots, start)
    optional = [c for c in reversed(range(len(classes))) if any(len(classes[r]) > 1 for r in search.readers.get(c, ()))]
    varied = [c for c in reversed(range(len(classes))) if len(classes[c]) > 1]
    # Unshared classes go first: that much is greedy fusion, and the moves after it can only improve on it.
    for c in optional:
        if search.refs[c] == 1:
            search.toggle(c)
    for _ in range(_PASSES):
        if not sum(map(search.toggle, optional)) + sum(map(search.vary, varied)):
            break
    assert not search.excess, "the starting choice must be within the limits"
    return [options[i] if refs else None for options, i, refs in zip(classes, search.choice, search.refs)]
