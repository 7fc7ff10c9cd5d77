"""Sequences of many lengths, in batches of few."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import UsageError
from ..ir.types import INT32, as_array, as_numeric
from ..ops.arguments import integer, integers
from .dataset import Dataset

_IGNORED = -100
_POOL = 64  # steps whose examples are sorted by length together


def _rows(sequences: Iterable[Any], what: str) -> list[np.ndarray]:
    if not np.iterable(sequences):
        raise UsageError(f"{what} must be rows of token ids, not {type(sequences).__name__}")
    rows = [as_numeric(row, f"{what}[{i}]") for i, row in enumerate(sequences)]
    for i, row in enumerate(rows):
        if row.ndim != 1 or len(row) < 2:
            raise UsageError(f"{what}[{i}] must be a row of at least two token ids, not of shape {row.shape}")
    return [as_array(row, f"{what}[{i}]", INT32) for i, row in enumerate(rows)]


class Padded(Dataset):
    """Token sequences for a causal language model, with next-token targets that are −100 in the padding.

    A batch is padded at its end to the least of `lengths` that holds it; by default those are the powers of two from
    32, and the longest sequence's. Shuffling keeps sequences of like length together. `labels` has a row for each
    sequence, with −100 at the tokens that are not to be learned, such as a prompt's.
    """

    _prefetched = False

    def __init__(
        self,
        sequences: Iterable[Any],
        labels: Iterable[Any] | None = None,
        lengths: Iterable[int] | None = None,
        pad: int = 0,
    ) -> None:
        self._rows, self._pad = _rows(sequences, "sequences"), as_array(integer("Padded", "pad", pad), "pad", INT32)
        self._labels = self._rows if labels is None else _rows(labels, "labels")
        if not self._rows or list(map(len, self._rows)) != list(map(len, self._labels)):
            raise UsageError("Padded needs at least one sequence, and if there are labels, one for each token")
        needed = np.array([len(row) - 1 for row in self._rows])
        longest = int(needed.max())
        usual = [*(2**i for i in range(5, (longest - 1).bit_length())), longest]
        self.lengths = sorted(usual if lengths is None else integers("Padded", "a length", lengths, 1))
        if longest > max(self.lengths, default=0):
            raise UsageError(
                f"sequences[{needed.argmax()}] needs a length of {longest}, but lengths are {self.lengths}"
            )
        self._widths = np.array(self.lengths)[np.searchsorted(self.lengths, needed)]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shape = np.size(numbers), self._widths[numbers].max()
        inputs, targets = np.full(shape, self._pad, np.int32), np.full(shape, _IGNORED, np.int32)
        for i, number in enumerate(np.ravel(numbers)):
            count = len(self._rows[number]) - 1
            inputs[i, :count], targets[i, :count] = self._rows[number][:-1], self._labels[number][1:]
        return inputs.reshape(*np.shape(numbers), -1), targets.reshape(*np.shape(numbers), -1)

    def _order(self, seed: int, epoch: int, size: int) -> np.ndarray:
        generator = np.random.default_rng([seed, epoch])
        order, whole = generator.permutation(len(self)), len(self) // size * size
        for start in range(0, whole, size * _POOL):
            pool = order[start : min(whole, start + size * _POOL)]
            pool[:] = generator.permutation(pool[self._widths[pool].argsort(kind="stable")].reshape(-1, size)).ravel()
        return order
