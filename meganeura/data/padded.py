"""Token sequences of many lengths, with their next tokens as targets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import UsageError
from ..ir.types import INT32, as_array, as_numeric
from ..ops.arguments import integer
from .lengths import IGNORED, ByLength


def _rows(sequences: Iterable[Any], what: str) -> list[np.ndarray]:
    if not np.iterable(sequences):
        raise UsageError(f"{what} must be rows of token ids, not {type(sequences).__name__}")
    rows = [as_numeric(row, f"{what}[{i}]") for i, row in enumerate(sequences)]
    for i, row in enumerate(rows):
        if row.ndim != 1 or len(row) < 2:
            raise UsageError(f"{what}[{i}] must be a row of at least two token ids, not of shape {row.shape}")
    return [as_array(row, f"{what}[{i}]", INT32) for i, row in enumerate(rows)]


class Padded(ByLength):
    """A data set of token sequences of many lengths, for a language model.

    A batch is a pair of inputs and next-token targets, padded at their ends. The targets are −100 in the padding, so
    `mn.cross_entropy` skips them. Shuffling keeps sequences of like length together.

    Args:
        sequences: Rows of token ids.
        labels: A row for each sequence, with its tokens, but −100 at those that are not to be learned, such as a
            prompt's. By default all are learned.
        lengths: The few lengths that batches are padded to, since each is compiled anew. A batch gets the shortest that
            holds it. By default they are the powers of two from 32, and the longest sequence's length.
        pad: The id that the inputs are padded with.

    Attributes:
        lengths: The lengths in use.
    """

    _has_target = True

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
        super().__init__([len(row) - 1 for row in self._rows], lengths, "sequences")

    def __getitem__(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = self._padded(numbers, (self._rows[i][:-1] for i in np.ravel(numbers)), int(self._pad))
        return inputs, self._padded(numbers, (self._labels[i][1:] for i in np.ravel(numbers)), IGNORED)
