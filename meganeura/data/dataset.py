"""Examples by number, and the orders in which they are taken."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

_ROUNDS = 6
_BLOCK = 4096  # positions worked out at a time
# While `fit` fetches a batch: its seed and epoch. Draws that follow from these and an example's number resume exactly.
drawing = ContextVar[tuple[int, int] | None]("drawing", default=None)


class Shuffle:
    """A permutation of 0 … n − 1 that takes no memory: a Feistel network, applied again until it lands in range."""

    def __init__(self, n: int, seed: int, epoch: int) -> None:
        self._n, self._bits = n, max(2, ((n - 1).bit_length() + 1) // 2)
        self._keys = np.random.SeedSequence([seed, epoch]).generate_state(_ROUNDS, np.uint64)
        self._start, self._block = 0, np.zeros(0, np.int64)

    def _mixed(self, x: np.ndarray) -> np.ndarray:
        left, right = x >> self._bits, x & (2**self._bits - 1)
        for key in self._keys:
            noise = (right + key) * 0x9E3779B97F4A7C15
            left, right = right, left ^ ((noise ^ noise >> 29) * 0xBF58476D1CE4E5B9 >> 64 - self._bits)
        return left << self._bits | right

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._n)
        if not self._start <= start <= stop <= self._start + len(self._block):
            x = self._mixed(np.arange(start, min(self._n, max(stop, start + _BLOCK)), dtype=np.uint64))
            while (outside := x >= self._n).any():
                x[outside] = self._mixed(x[outside])
            self._start, self._block = start, x.astype(np.int64)
        return self._block[start - self._start : stop - self._start]


class Dataset(ABC):
    """The base for a data set of your own. Subclass it, and write `__len__` and `__getitem__`.

    Unlike PyTorch's, `__getitem__` gets an array of example numbers, and returns their whole batch as a tuple or dict
    of arrays. `mn.fit` shuffles the examples, shares them among ranks, and resumes at the very example. A thread in the
    background fetches batches ahead.

    Attributes:
        classes: The names that its labels stand for, or `None`.
    """

    _prefetched = True
    _has_target: bool | None = None  # as the last array of a batch, if that is known
    classes: list[str] | None = None  # the names that its labels stand for

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, numbers: np.ndarray) -> Any:
        """The batch of those examples: a tuple or dict of arrays."""

    def _order(self, seed: int, epoch: int, size: int) -> Shuffle | np.ndarray:
        """Of one epoch, whose steps take `size` examples each."""
        return Shuffle(len(self), seed, epoch)

    def _for_inputs(self, names: Sequence[str]) -> Dataset:
        """With batches that suit a model whose arguments have those names."""
        return self

    def _flaw(self) -> str | None:
        """Where a value is not finite, if that can be told without fetching every example."""
        return None
