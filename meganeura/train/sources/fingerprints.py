"""Checksums that tell whether data is the same on another rank, or when a run is resumed."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

Fingerprint = dict[str, list[int]]  # checksums of rows or of whole arrays, by the array's place in a batch
_ROWS = 16
_MOST_VALUES = 2**24  # of an array in memory


def checksum(arrays: Iterable[np.ndarray]) -> int:
    """The same for equal numbers of another type."""
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array, np.float32).data, total)
    return total


def of_arrays(arrays: Sequence[np.ndarray]) -> Fingerprint:
    with np.errstate(over="ignore"):
        return {str(i): [checksum([x[:: 1 + x.size // _MOST_VALUES]])] for i, x in enumerate(arrays)}


def sampled(count: int, fetch: Callable[[list[int]], Iterable[Iterable[np.ndarray]]]) -> Fingerprint:
    """Of some rows, each fetched twice. An array that then differs is augmented at random, and is left out."""
    rows = sorted({(count - 1) * i // (_ROWS - 1) for i in range(_ROWS)})
    columns = zip(*([checksum([array]) for array in example] for example in fetch(rows * 2)))
    stable = {str(i): list(x[: len(rows)]) for i, x in enumerate(columns) if x[: len(rows)] == x[len(rows) :]}
    return {"examples": [count], **stable}


def differ(a: Fingerprint, b: Fingerprint) -> bool:
    """A few rows may, by an augmentation that is too rare to have shown."""
    pairs = [(a[key], b[key]) for key in a.keys() & b.keys() if len(a[key]) == len(b[key])]
    return any(4 * sum(p != q for p, q in zip(x, y)) > len(x) for x, y in pairs)
