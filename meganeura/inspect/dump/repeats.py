"""Finds the layers of a model, as runs that repeat back to back in a sequence of ops or kernels."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Outline = list["int | dict[str, list[Outline]]"]  # an item, or {"repeat": the outline of each iteration}

_LONGEST = 4096  # items in one iteration; the search takes time in proportion
_WORTH = 6  # items that a fold must hide


class _Run(NamedTuple):
    start: int
    period: int
    iterations: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.iterations

    @property
    def hidden(self) -> int:
        return self.period * (self.iterations - 1)


def _runs(signs: np.ndarray) -> list[_Run]:
    """Repeats that do not overlap, in order. Those that hide the most are taken first."""
    candidates: list[tuple[int, _Run, int]] = []

    def offer(start: int, stop: int, period: int) -> None:
        run = _Run(start, period, (stop - start) // period)
        if run.hidden >= _WORTH:
            heapq.heappush(candidates, (-run.hidden, run, stop))

    def stretches(mask: np.ndarray, least: int) -> list[list[int]]:
        ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        return ends[ends[:, 1] - ends[:, 0] >= least].tolist()

    for period in range(1, min(len(signs) // 2, _LONGEST) + 1):
        for start, stop in stretches(signs[period:] == signs[:-period], max(period, _WORTH)):
            offer(start, stop + period, period)
    free, taken = np.ones(len(signs), bool), []
    while candidates:
        _, run, stop = heapq.heappop(candidates)
        if free[run.start : run.stop].all():
            free[run.start : run.stop] = False
            taken.append(run)
        else:
            for first, last in stretches(free[run.start : stop], 2 * run.period):
                offer(run.start + first, run.start + last, run.period)
    return sorted(taken)


def outline(signatures: Mapping[int, Hashable | None]) -> Outline:
    """The items in their order, with repeats nested. Items are alike if their signatures are equal.

    One whose signature is None goes with the item before it. That is for the concats which gather a value from every
    layer: they form a tree, so they fall differently in each.
    """
    groups: list[list[int]] = []
    numbers: dict[Hashable, int] = {}
    signs = []
    for item, signature in signatures.items():
        if signature is not None or not groups:
            groups.append([])
            signs.append(numbers.setdefault(signature, len(numbers)))
        groups[-1].append(item)
    sequence = np.array(signs, np.int32)
    known: dict[bytes, list[_Run]] = {}  # all iterations of a repeat have the same repeats inside

    def nested(start: int, stop: int) -> Outline:
        if (key := sequence[start:stop].tobytes()) not in known:
            known[key] = _runs(sequence[start:stop])
        result: Outline = []
        done = start
        for run in known[key]:
            result += [item for group in groups[done : start + run.start] for item in group]
            done = start + run.stop
            result.append(
                {"repeat": [nested(*ends) for ends in pairwise(range(start + run.start, done + 1, run.period))]}
            )
        return result + [item for group in groups[done:stop] for item in group]

    return nested(0, len(groups))
