"""Choosing one e-node for each class so that the DAG, with shared classes paid for once, is cheap.

egglog's own extractor prices trees, which overflows on a deep network and cannot see sharing. This one starts from a
valid choice and takes local moves, pricing each exactly by reference counts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

_PASSES = 8
_MOST_SWAPPED = 3000  # classes with a choice. Swaps take several times as long as all the other moves.
_Move = tuple[int, Sequence[int]]  # a class, and the options of which it takes the best
_Undo = tuple[int, int, list[tuple[int, int]]]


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
    late: bool = False  # tried only once the others have settled; such options stand last in their class


def _contracted(classes: Sequence[Sequence[Option]], roots: Iterable[int]) -> dict[int, list[Option]]:
    """The reachable classes, parents first, without those that offer no choice and serve one option alone.

    That option takes over their cost, children and claims, so a move need not walk through them.
    """
    shared: list[Any] = []
    serves: dict[int, list[Any]] = dict.fromkeys(roots, shared)
    kept: dict[int, list[list[Any]]] = {}
    for c in reversed(range(len(classes))):
        if (parent := serves.get(c)) is None:
            continue
        absorbed = parent is not shared and len(classes[c]) == 1
        for cost, children, _, claims, _ in classes[c]:
            if not absorbed:
                kept.setdefault(c, []).append(parent := [0, [], []])
            parent[0] += cost
            parent[1] += children
            parent[2] += claims
            for child in children:
                if serves.setdefault(child, parent) is not parent:
                    serves[child] = shared
    return {
        c: [
            Option(cost, tuple({x: None for x in children if x in kept}), None, tuple(claims), option.late)
            for (cost, children, claims), option in zip(sums, classes[c])
        ]
        for c, sums in kept.items()
    }


class _Search:
    def __init__(self, classes: dict[int, list[Option]], roots: Iterable[int], start: Sequence[int]) -> None:
        self.classes = {c: [x for x in options if not x.late] for c, options in classes.items()}
        self.choice = list(start)
        self.refs = [0] * len(start)
        self.cost = self.excess = 0
        self.claimed: dict[Claim, int] = defaultdict(int)
        self.tokens: dict[Hashable, int] = defaultdict(int)
        self.readers: dict[int, dict[int, None]] = {c: {} for c in classes}  # whose options name the class
        # A move that failed is not tried again until a class that it looked at has changed.
        self.clock, self.changed = 0, [0] * len(start)
        self.failed: dict[Hashable, tuple[int, list[int]]] = {}
        self.seen: list[int] = []
        self.revived: list[tuple[int, int]] = []
        for c in classes:
            self.offer(c, self.classes[c])
        self._count(Option(0, tuple(roots), None), +1, rechoose=False)

    def offer(self, c: int, options: list[Option]) -> None:
        self.classes[c], self.changed[c] = options, self.clock
        for option in options:
            for child in option.children:
                self.readers[child][c], self.changed[child] = None, self.clock

    def _count(self, option: Option, change: int, rechoose: bool) -> None:
        """Adds an option to the DAG or takes it out, and with it the classes that it alone keeps alive."""
        refs, choice, classes, edge, pending = self.refs, self.choice, self.classes, change > 0, [option]
        for cost, children, _, claims, _ in pending:
            self.cost += change * cost
            self.seen += children
            for claim in claims:
                self._claim(claim, change)
            for child in children:
                refs[child] += change
                if refs[child] == edge:
                    options = classes[child]
                    if rechoose and len(options) > 1:
                        self.revived.append((child, choice[child]))
                        choice[child] = self._best_of(child, range(len(options)))
                    pending.append(options[choice[child]])

    def _claim(self, claim: Claim, change: int) -> None:
        self.claimed[claim] += change
        if self.claimed[claim] == (change > 0):
            before = self.tokens[claim.resource]
            self.tokens[claim.resource] = before + change
            if before + (change > 0) > claim.capacity:
                self.excess += change

    def _best_of(self, c: int, among: Sequence[int]) -> int:
        """The cheapest option that needs nothing new, or else the first."""
        options, live, best = self.classes[c], self.refs.__getitem__, None
        for i in among:
            if all(map(live, options[i].children)) and (best is None or options[i].cost < options[best].cost):
                best = i
        return among[0] if best is None else best

    def _switch(self, c: int, option: int, rechoose: bool) -> None:
        old, self.choice[c] = self.choice[c], option
        self._count(self.classes[c][option], +1, rechoose)
        self._count(self.classes[c][old], -1, rechoose=False)

    def _apply(self, moves: Iterable[_Move]) -> list[_Undo]:
        undo = []
        for c, among in moves:
            if self.refs[c]:
                self.revived = []
                undo.append((c, self.choice[c], self.revived))
                self._switch(c, self._best_of(c, among), rechoose=True)
        return undo

    def _keep(self, before: tuple[int, int], undo: list[_Undo]) -> bool:
        """Undoes the switches unless the result is better than before."""
        if (self.excess, self.cost) < before:
            return True
        seen, self.seen = self.seen, []
        for c, option, revived in reversed(undo):
            self._switch(c, option, rechoose=False)
            for child, choice in revived:
                self.choice[child] = choice
        self.seen = seen
        return False

    def _attempt(self, moves: Iterable[_Move]) -> bool:
        return self._keep((self.excess, self.cost), self._apply(moves))

    def _toggling(self, c: int) -> list[_Move]:
        live, moves = self.refs[c] > 0, list[_Move]()
        self.seen += self.readers[c]
        for reader in self.readers[c]:
            options = self.classes[reader]
            if self.refs[reader] and (c in options[self.choice[reader]].children) == live:
                among = [i for i, option in enumerate(options) if (c in option.children) != live]
                if not among:
                    return []
                moves.append((reader, among))
        return moves

    def toggle(self, c: int) -> bool:
        """Moves all of a live class's readers off it, or all who could read a dead one onto it."""
        return bool(moves := self._toggling(c)) and self._attempt(moves)

    def swap(self, c: int) -> bool:
        """Toggles a class even at a loss, if what can then be changed around it makes up for that."""
        before, undo = (self.excess, self.cost), self._apply(self._toggling(c))
        for other in sorted(set(self.seen) - {c}, reverse=True) if undo else ():
            if not self.refs[other] or len(self.readers[other]) < 2:
                continue
            changes: list[list[_Move]] = [
                [(other, [i])] for i in range(len(self.classes[other])) if i != self.choice[other]
            ]
            for moves in [self._toggling(other), *changes]:
                if self._keep((self.excess, self.cost), more := self._apply(moves)):
                    undo += more
                    break
        return self._keep(before, undo)

    def vary(self, c: int) -> bool:
        """Switches one class."""
        others = (i for i in range(len(self.classes[c])) if i != self.choice[c])
        return any(self._attempt([(c, [i])]) for i in others)

    def take(self, move: Callable[[int], bool], c: int) -> bool:
        key = move.__name__, c
        if (last := self.failed.get(key)) and max(map(self.changed.__getitem__, last[1])) <= last[0]:
            return False
        self.seen = [c]
        if not move(c):
            self.failed[key] = self.clock, self.seen
            return False
        self.clock += 1
        for x in self.seen:
            self.changed[x] = self.clock
        return True

    def improve(self, swapped: Collection[int] = ()) -> None:
        varied = {c: None for c, options in self.classes.items() if len(options) > 1}
        shared = [
            c for c, readers in self.readers.items() if len(readers) > 1 and not varied.keys().isdisjoint(readers)
        ]
        for _ in range(_PASSES):
            moved = sum(self.take(self.toggle, c) for c in shared)
            moved += sum(self.take(self.vary, c) for c in varied if self.refs[c])
            if not moved and len(varied) <= _MOST_SWAPPED:
                moved += sum(self.take(self.swap, c) for c in shared if c in swapped)
            if not moved:
                break


def extract(
    classes: Sequence[Sequence[Option]],
    roots: Sequence[int],
    start: Sequence[int],
    greedy: bool = False,
    swapped: Collection[int] = (),
) -> list[Option | None]:
    """The chosen option of each class that `roots` need, and None for the others.

    Options name their children by position in `classes`, and only earlier ones, so no choice can make a cycle.
    `start` picks an option for every class. A class that a move brings to life prefers its first.
    With `greedy`, the search only does away with classes that have a single reader. `swapped` are the classes that
    are worth a try at a loss.
    """
    contracted = _contracted(classes, roots)
    search = _Search(contracted, roots, start)
    for c in contracted:
        if search.refs[c] == 1:
            search.take(search.toggle, c)
    if not greedy:
        search.improve()
        search.clock += 1
        for c, options in contracted.items():
            if options[-1].late:
                search.offer(c, options)
        search.improve(swapped)
    assert not search.excess, "the starting choice must be within the limits"

    chosen: list[Option | None] = [None] * len(classes)
    needed = set(roots)
    for c in reversed(range(len(classes))):
        if c in needed:
            chosen[c] = option = classes[c][search.choice[c]]
            needed.update(option.children)
    return chosen
