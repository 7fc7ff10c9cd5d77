"""Puts e-classes in an order with children first, dropping the few e-nodes that close a cycle."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..ir import toposort
from .extract import Option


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
