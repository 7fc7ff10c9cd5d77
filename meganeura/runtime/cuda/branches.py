"""Spreads a graph's launches over branches, so that those which share no memory may run side by side."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

Span = tuple[int, int, bool]  # an address, a length, and whether it is written


def _dependencies(launches: Sequence[Iterable[Span]]) -> list[set[int]]:
    """What each must follow: the last launch to write what it touches, and those that read what it writes."""
    spans = [list(launch) for launch in launches]
    cuts = sorted({x for launch in spans for start, length, _ in launch for x in (start, start + length)})
    writers, readers = [-1] * len(cuts), [list[int]() for _ in cuts]
    found = []
    for i, launch in enumerate(spans):
        earlier = set[int]()
        for start, length, written in launch:
            for piece in range(bisect.bisect_left(cuts, start), bisect.bisect_left(cuts, start + length)):
                earlier.add(writers[piece])
                if written:
                    earlier.update(readers[piece])
                    writers[piece], readers[piece] = i, []
                else:
                    readers[piece].append(i)
        found.append(earlier - {-1, i})
    return found


def branches(launches: Sequence[Iterable[Span]], count: int) -> list[tuple[int, list[int]]]:
    """For each launch its branch, and the launches on other branches that it waits for.

    A launch goes behind the latest that it needs, if that ends a branch; else onto the branch that is idle longest.
    """
    ends, found = [-1] * count, list[tuple[int, list[int]]]()
    known: list[list[int]] = []  # for each launch, the last on each branch that is done when it is
    for i, needed in enumerate(_dependencies(launches)):
        free = [x for x in ends if x in needed]
        branch = ends.index(max(free) if free else min(ends))
        done, waits = list(known[ends[branch]]) if ends[branch] >= 0 else [-1] * count, []
        for earlier in sorted(needed, reverse=True):
            if earlier > done[found[earlier][0]]:
                waits.append(earlier)
                done = list(map(max, done, known[earlier]))
        ends[branch] = done[branch] = i
        known.append(done)
        found.append((branch, waits))
    return found
