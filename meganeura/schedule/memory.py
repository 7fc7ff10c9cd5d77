"""Addresses in a few large chunks of memory."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from ..ir import Target


class Region(NamedTuple):
    chunk: int
    offset: int
    nbytes: int


class Arena:
    """Gives each request the lowest gap that fits. No chunk outgrows what the device can bind."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._taken: list[list[tuple[int, int]]] = []
        self.sizes: list[int] = []
        self.closed = 0  # the first chunks, which take no more

    def take(self, nbytes: int) -> Region:
        length = -(-nbytes // self._target.alignment) * self._target.alignment
        for chunk, taken in enumerate(self._taken[self.closed :], self.closed):
            start = 0
            for low, high in taken:
                if low - start >= length:
                    break
                start = high
            if start + length <= self._target.max_bytes:
                bisect.insort(taken, (start, start + length))
                self.sizes[chunk] = max(self.sizes[chunk], start + length)
                return Region(chunk, start, nbytes)
        self._taken.append([(0, length)])
        self.sizes.append(length)
        return Region(len(self.sizes) - 1, 0, nbytes)

    def release(self, region: Region) -> None:
        taken = self._taken[region.chunk]
        del taken[bisect.bisect_left(taken, (region.offset, 0))]
