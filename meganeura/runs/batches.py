"""Whatever `fit` is given as data, as the batches of each step."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..data.arrays import Arrays, Examples
from ..data.dataset import Dataset
from ..errors import UsageError
from ..ir.types import as_numeric
from ..train.ranks import Ranks

_AHEAD = 4  # steps fetched in the background


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(item: Any) -> Batch:
        if isinstance(item, (tuple, list)):
            return Batch(tuple(item), {})
        return Batch((), item) if isinstance(item, Mapping) else Batch((item,), {})

    def _arrays(self) -> Iterator[np.ndarray]:
        for i, x in enumerate(self.args):
            yield as_numeric(x, f"argument {i}")
        for name, x in self.kwargs.items():
            yield as_numeric(x, repr(name))

    @property
    def examples(self) -> int:
        if self.args and (shape := getattr(self.args[0], "shape", None)):
            return shape[0]
        for array in self._arrays():
            if array.ndim:
                return len(array)
        return 1

    def copy(self) -> Batch:
        arrays, count = [array.copy() for array in self._arrays()], len(self.args)
        return Batch(tuple(arrays[:count]), dict(zip(self.kwargs, arrays[count:])))


class Serving(NamedTuple):
    """This rank's part of a step."""

    batches: list[Batch]
    share: float  # 0 if the data ran short, and its batch is another rank's
    examples: int  # of all ranks
    offset: int  # in the epoch, after the step
    final: bool  # whether the epoch is expected to end here


def _own(items: list[Any], ranks: Ranks) -> tuple[list[Any], float]:
    own = items[ranks.rank :: ranks.size]
    return own or items[:1], float(bool(own))


def _prefetched(servings: Iterator[Serving]) -> Iterator[Serving]:
    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(next, servings, None) for _ in range(_AHEAD))
        while serving := coming.popleft().result():
            coming.append(pool.submit(next, servings, None))
            yield serving
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class NumberedBatches:
    """A data set in batches of `size`. The offset counts examples."""

    def __init__(self, data: Dataset, size: int, fixed: bool) -> None:
        self._data, self._size, self._fixed = data, size, fixed
        self.examples, self.flaw = len(data), data._flaw

    def steps(self, parts: int) -> int | None:
        return -(-self.examples // (self._size * parts))

    def in_order(self, first: int = 0, every: int = 1) -> Iterator[Batch]:
        for start in range(first * self._size, self.examples, every * self._size):
            yield Batch.of(self._data[np.arange(start, min(start + self._size, self.examples))])

    def epoch(
        self, number: int, seed: int | None, offset: int, parts: int, ranks: Ranks, peek: bool
    ) -> Iterator[Serving]:
        """Every example once, shuffled unless `seed` is None. A fixed size is filled from the epochs that follow."""
        servings = self._servings(number, seed, offset, parts * self._size, ranks)
        return _prefetched(servings) if self._data._prefetched else servings

    def _servings(self, number: int, seed: int | None, offset: int, size: int, ranks: Ranks) -> Iterator[Serving]:
        orders = (
            range(self.examples) if seed is None else self._data._order(seed, epoch, size)
            for epoch in itertools.count(number)
        )
        order = next(orders)
        for start in range(offset, self.examples, size):
            rows, stop = np.asarray(order[start : start + size]), min(start + size, self.examples)
            while self._fixed and len(rows) < size:
                rows = np.concatenate([rows, next(orders)[: size - len(rows)]])
            own, share = _own([rows[i : i + self._size] for i in range(0, len(rows), self._size)], ranks)
            yield Serving([Batch.of(self._data[part]) for part in own], share, len(rows), stop, stop == self.examples)


class GivenBatches:
    """An iterable whose items are batches: tuples or dicts of arrays, or single arrays. The offset counts those."""

    examples = None

    def __init__(self, data: Iterable[Any]) -> None:
        self._data = data
        self.once = isinstance(data, Iterator)
        self._count = operator.length_hint(data) or None  # a loader of a stream has a `__len__` that raises

    def flaw(self) -> str | None:
        """None is known: the batches are gone."""
        return None

    def steps(self, parts: int) -> int | None:
        return self._count and -(-self._count // parts)

    def in_order(self, first: int = 0, every: int = 1) -> Iterator[Batch]:
        return map(Batch.of, itertools.islice(self._data, first, None, every))

    def epoch(
        self, number: int, seed: int | None, offset: int, parts: int, ranks: Ranks, peek: bool
    ) -> Iterator[Serving]:
        """With `peek` it reads one step ahead if only that shows which step is the last."""
        peek = peek and self._count is None
        batches = self.in_order(offset) if number == 0 or not self.once else iter(())
        if not peek and parts == 1:  # the usual case, and a small model's step on a GPU is bound by the host
            for taken, batch in enumerate(batches, offset + 1):
                yield Serving([batch], 1.0, batch.examples, taken, taken == self._count)
            return
        batches = map(Batch.copy, batches)  # an iterator may fill the same arrays each time
        groups = iter(lambda: list(itertools.islice(batches, parts)), [])
        for group, following in (
            itertools.pairwise(itertools.chain(groups, [[]])) if peek else ((x, None) for x in groups)
        ):
            offset += len(group)
            final = following == [] or offset == self._count
            yield Serving(*_own(group, ranks), sum(batch.examples for batch in group), offset, final)


Batches = NumberedBatches | GivenBatches


def noting_flaw(batches: Batches) -> str:
    """The end of a message about numbers that are not finite."""
    return f". Note that {flaw}" if (flaw := batches.flaw()) else ""


def as_batches(data: Any, what: str, size: int, fixed: bool, several: bool) -> Batches:
    """`several` says that a batch has more than one array, so a list of arrays cannot be a list of batches."""
    if hasattr(data, "__array__"):
        data = (data,)
    columns = isinstance(data, list) and several and all(hasattr(item, "__array__") for item in data)
    if columns or isinstance(data, tuple | Mapping):
        data = Arrays(data, what)
    elif not isinstance(data, Iterable | Dataset) and isinstance(data, Sized) and hasattr(data, "__getitem__"):
        data = Examples(data, what)
    if isinstance(data, Dataset):
        if not len(data):
            raise UsageError(f"{what} has no examples")
        return NumberedBatches(data, size, fixed)
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise UsageError(
            f"{what} must be a tuple or dict of arrays, a data set or an iterable of batches, not {type(data).__name__}"
        )
    return GivenBatches(data)
