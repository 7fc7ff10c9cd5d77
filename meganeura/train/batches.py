"""Whatever `fit` is given as data, as batches."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..ir.types import as_numeric


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class ArrayBatches:
    """Arrays with an example in each row. They are never copied whole, so memory maps and strided views will do."""

    def __init__(self, data: Any, what: str, size: int, fixed: bool) -> None:
        self._keys = list(data) if isinstance(data, Mapping) else None
        named = data.items() if isinstance(data, Mapping) else enumerate(data)
        arrays = {key: as_numeric(array, f"{what}[{key!r}]") for key, array in named}
        lengths = {len(array) if array.ndim else 0 for array in arrays.values()}
        if len(lengths) != 1 or 0 in lengths:
            shapes = ", ".join(f"{what}[{key!r}] is {array.shape}" for key, array in arrays.items()) or "there are none"
            raise UsageError(
                f"the arrays of {what} must have one and the same number of rows, at least 1, but {shapes}"
            )
        self._arrays, self._size, self._fixed = list(arrays.values()), size, fixed
        self.examples = lengths.pop()
        self.steps: int | None = -(-self.examples // size)

    def _batch(self, rows: slice | np.ndarray) -> Batch:
        arrays = [array[rows] for array in self._arrays]
        return Batch(tuple(arrays), {}) if self._keys is None else Batch((), dict(zip(self._keys, arrays)))

    def in_order(self) -> Iterator[Batch]:
        return (self._batch(slice(start, start + self._size)) for start in range(0, self.examples, self._size))

    def epoch(self, number: int, seed: int | None) -> Iterator[Batch]:
        """Every example once, shuffled unless `seed` is None. A fixed size is filled from the epochs that follow."""
        orders = (
            np.arange(self.examples)
            if seed is None
            else np.random.default_rng([seed, epoch]).permutation(self.examples)
            for epoch in itertools.count(number)
        )
        order = next(orders)
        for start in range(0, self.examples, self._size):
            rows = order[start : start + self._size]
            while self._fixed and len(rows) < self._size:
                rows = np.concatenate([rows, next(orders)[: self._size - len(rows)]])
            yield self._batch(rows)


class GivenBatches:
    """An iterable whose items are batches: tuples or dicts of arrays, or single arrays."""

    def __init__(self, data: Iterable[Any]) -> None:
        self._data = data
        self.once = isinstance(data, Iterator)
        self.steps = operator.length_hint(data) or None  # a loader of a stream has a `__len__` that raises

    def in_order(self) -> Iterator[Batch]:
        for item in self._data:
            if isinstance(item, Mapping):
                yield Batch((), item)
            else:
                yield Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})

    def epoch(self, number: int, seed: int | None) -> Iterator[Batch]:
        return self.in_order()


def as_batches(data: Any, what: str, size: int, fixed: bool, several: bool) -> ArrayBatches | GivenBatches:
    """`several` says that a batch has more than one array, so a list of arrays cannot be a list of batches."""
    if hasattr(data, "__array__"):
        data = (data,)
    columns = isinstance(data, list) and several and all(hasattr(item, "__array__") for item in data)
    if columns or isinstance(data, tuple | Mapping):
        return ArrayBatches(data, what, size, fixed)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise UsageError(
            f"{what} must be a tuple or dict of arrays, or an iterable of batches, not {type(data).__name__}"
        )
    return GivenBatches(data)
