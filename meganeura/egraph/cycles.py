"""Puts e-classes in an order with children first, dropping the few e-nodes that close a cycle."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from ..ir import toposort
from .extract import Option

_Priced = tuple[int, Any, tuple[int, ...], int]  # an option's cheapest tree, label, children and own cost


def _ranked(classes: Sequence[Sequence[Option]]) -> tuple[list[list[_Priced]], dict[int, int]]:
    """Numbers the classes by the cost of their cheapest tree, and sorts each one's options likewise.

    Ties are broken by label, so the result does not depend on the order in which egglog lists its rows.
    """
    waiting: list[list[list[Any]]] = [[] for _ in classes]
    priced: list[list[_Priced]] = [[] for _ in classes]
    rank: dict[int, int] = {}
    tree: list[int] = []
    heap: list[_Priced] = []  # with the class in place of the option's own cost

    def ready(c: int, option: Option) -> None:
        children = tuple(map(rank.__getitem__, option.children))
        total = sum(map(tree.__getitem__, children), option.cost)
        priced[c].append((total, option.label, children, option.cost))
        if c not in rank:
            heapq.heappush(heap, (total, option.label, children, c))

    for c, options in enumerate(classes):
        for option in options:
            entry: list[Any] = [len(option.children), c, option]
            for child in option.children:
                waiting[child].append(entry)
            if not option.children:
                ready(c, option)
    while heap:
        total, _, _, c = heapq.heappop(heap)
        if c not in rank:
            rank[c] = len(tree)
            tree.append(total)
            for entry in waiting[c]:
                entry[0] -= 1
                if not entry[0]:
                    ready(entry[1], entry[2])
    return [sorted(priced[c]) for c in rank], rank


def acyclic(classes: Sequence[Sequence[Option]]) -> tuple[list[list[Option]], dict[int, int]]:
    """The classes with children first, and where each went. Each class's first option is its cheapest tree.

    Options are dropped only inside a strongly connected component: those that name a class with a costlier tree.
    """
    ranked, rank = _ranked(classes)
    children = [[child for option in options for child in option[2]] for options in ranked]
    parents: list[list[int]] = [[] for _ in ranked]
    for c, named in enumerate(children):
        for child in named:
            parents[child].append(c)
    position: dict[int, int] = {}
    for c in reversed(toposort(range(len(ranked)), parents.__getitem__)):  # Kosaraju's two sweeps
        if c not in position:
            alone = all(map(position.__contains__, children[c]))
            for member in [c] if alone else sorted(toposort([c], lambda c: [*set(children[c]).difference(position)])):
                position[member] = len(position)
    kept: list[list[Option]] = [[] for _ in ranked]
    for c, at in position.items():
        for _, label, operands, cost in ranked[c]:
            if not (moved := tuple(map(position.__getitem__, operands))) or max(moved) < at:
                kept[at].append(Option(cost, moved, label))
    return kept, {old: position[c] for old, c in rank.items()}
