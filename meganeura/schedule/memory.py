"""Addresses in a few large chunks of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Target

_SLACK = 1.02  # gaps that are not worth closing


class Region(NamedTuple):
    chunk: int
    offset: int
    nbytes: int


class Block(NamedTuple):
    """Bytes that are in use from one step to another, or by default always."""

    nbytes: int
    first: float = -math.inf
    last: float = math.inf


class Layout(NamedTuple):
    regions: list[Region]  # of each block
    chunks: list[int]  # their sizes in bytes


def lay_out(blocks: Sequence[Block], target: Target) -> Layout:
    """Blocks that are in use together do not overlap. Those that always are come first, in their order.

    The others go by their first use, so that a new tensor takes memory that is still in the cache. If that leaves
    gaps, the largest go first.
    """
    by_use = sorted(range(len(blocks)), key=lambda i: blocks[i].first)
    by_size = sorted(by_use, key=lambda i: -blocks[i].nbytes if blocks[i].first > -math.inf else -math.inf)
    usual = _first_fit(blocks, by_use, target)
    tight = usual if by_size == by_use else _first_fit(blocks, by_size, target)
    return usual if sum(usual.chunks) <= _SLACK * sum(tight.chunks) else tight


def _first_fit(blocks: Sequence[Block], order: Iterable[int], target: Target) -> Layout:
    """Gives each block the lowest gap that fits. No chunk outgrows what the device can bind."""
    regions, chunks = dict[int, Region](), dict[int, int]()
    pitch = 2 * target.max_bytes // target.alignment * target.alignment  # of the chunks, in one range of addresses
    (firsts, lasts), (lows, highs) = np.empty((2, len(blocks))), np.empty((2, len(blocks)), np.int64)
    for done, i in enumerate(order):
        nbytes, first, last = blocks[i]
        length = -(-nbytes // target.alignment) * target.alignment
        others = np.flatnonzero((firsts[:done] <= last) & (lasts[:done] >= first))
        others = others[np.argsort(lows[others], kind="stable")]
        starts = np.maximum.accumulate(np.append(0, highs[others]))
        starts += np.where(starts % pitch + length > target.max_bytes, -starts % pitch, 0)
        start = int(starts[np.append(starts[:-1] + length <= lows[others], True).argmax()])
        firsts[done], lasts[done], lows[done], highs[done] = first, last, start, start + length
        chunk, offset, _ = regions[i] = Region(*divmod(start, pitch), nbytes)
        chunks[chunk] = max(chunks.get(chunk, 0), offset + length)
    return Layout([regions[i] for i in range(len(blocks))], list(chunks.values()))
