"""PyTorch's `DataLoader`, with its order drawn ahead, so that ranks can share it and a checkpoint can hold it."""

from __future__ import annotations

import copy
import itertools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import UsageError
from ..train.ranks import Ranks
from . import generators
from .batches import Batch, Batches, Serving, own_share
from .fingerprints import Fingerprint, sampled

Order = list[list[Any]]  # the examples' keys, by batch


def _pack(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, default=lambda x: x.tolist(), separators=(",", ":")).encode(), np.uint8)


def _unpack(packed: np.ndarray) -> Any:
    return json.loads(packed.tobytes())


def _keys(order: Order) -> Order:
    """JSON has no tuples."""
    return [[tuple(key) if isinstance(key, list) else key for key in batch] for batch in order]


def is_loader(data: Any) -> bool:
    """Whether it is one that fetches batches of examples by their keys."""
    library = sys.modules.get("torch.utils.data")
    return (
        library is not None
        and getattr(type(data), "__iter__", None) is library.DataLoader.__iter__
        and not isinstance(data.dataset, library.IterableDataset)
        and isinstance(data.batch_sampler, Sized)
        and isinstance(getattr(data.batch_sampler, "sampler", ()), Sized)
    )


class LoaderBatches(Batches):
    def __init__(self, loader: Any, what: str, ranks: Ranks) -> None:
        self._torch, self._loader, self._what, self._ranks = sys.modules["torch"], loader, what, ranks
        self._plain = type(loader.batch_sampler) is self._torch.utils.data.BatchSampler
        self._sampler = loader.batch_sampler.sampler if self._plain else loader.batch_sampler
        self._generators = generators.of(loader, self._sampler, loader.dataset)
        # A copy does the fetching, with the loader's workers. Assigning these in the usual way is refused.
        self._fetcher, self._wanted = copy.copy(loader), Order()
        vars(self._fetcher).update(batch_sampler=self._wanted, generator=self._torch.Generator(), in_order=True)
        self._fetcher._iterator = None
        self._epoch: int | None = None  # whose order is drawn
        self._order, self._start = Order(), 0  # the rest of it from that offset

    def steps(self, parts: int) -> int:
        shards = getattr(self._sampler, "num_replicas", 1) if self._ranks.size > 1 else 1
        return -(-len(self._loader) * shards // parts)

    def _fetch(self, order: Order) -> Iterator[Batch]:
        self._wanted[:] = order
        return map(Batch.of, self._fetcher)

    def fingerprint(self) -> Fingerprint:
        with generators.kept(self._generators), suppress(Exception):  # its keys need not be numbers
            return sampled(
                len(self._loader.dataset), lambda rows: (x.arrays() for x in self._fetch([[i] for i in rows]))
            )
        return {}

    def _cut(self, keys: Sequence[Any]) -> Order:
        size, whole = self._loader.batch_sampler.batch_size, self._loader.batch_sampler.drop_last
        return [list(keys[i : i + size]) for i in range(0, len(keys) - whole * (size - 1), size)]

    def _draw(self, epoch: int) -> Order:
        """It takes from the loader's generators what a loop over the loader would."""
        torch, library = self._torch, self._torch.utils.data
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        seed = torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator).item()
        self._fetcher.generator.manual_seed(seed + self._ranks.rank)
        order = [list(self._sampler)] if self._plain else list(map(list, self._sampler))
        if self._ranks.size > 1:
            whole = type(self._sampler) in (library.RandomSampler, library.WeightedRandomSampler)
            given = self._ranks.gather({} if whole and self._ranks.rank else {"order": _pack(order)})
            order = self._joined([_keys(_unpack(x["order"])) for x in given if x])
        return self._cut(order[0]) if self._plain else order

    def _joined(self, orders: Sequence[Order]) -> Order:
        """All the ranks' orders as one if each has its own examples, and otherwise the first."""
        flat = [list(itertools.chain(*order)) for order in orders]
        padding = len(orders) * (1 if self._plain else max(map(len, orders[0]), default=1))
        repeats = sum(map(len, flat)) - len(set().union(*flat))
        if len(orders) > 1 and repeats < padding and (self._plain or orders[0] != orders[1]):
            turns = itertools.zip_longest(*(flat if self._plain else orders))
            items = [x for turn in turns for x in turn if x is not None]
            return [list(dict.fromkeys(items))] if self._plain else items
        if getattr(self._sampler, "num_replicas", 1) > 1:
            raise UsageError(
                f"the ranks' samplers of {self._what} overlap, so some examples would be left out; give them one seed, "
                "or leave the sampler out, since fit shares the examples among the ranks"
            )
        return orders[0]

    def first(self) -> Batch | None:
        with generators.kept(self._generators):
            return next(self._fetch(self._draw(0)[:1]), None)

    def in_order(self) -> Iterator[tuple[int, Batch]]:
        with generators.kept(self._generators):
            order = self._draw(0)
        rank, size = self._ranks.rank, self._ranks.size
        return zip(itertools.count(rank, size), self._fetch(order[rank::size]))

    def _rest(self, offset: int) -> Order:
        ends = itertools.accumulate(map(len, self._order), initial=self._start)
        return [batch for batch, start in zip(self._order, ends) if start >= offset]

    def epoch(self, number: int, seed: int | None, offset: int, parts: int, peek: bool) -> Iterator[Serving]:
        if number != self._epoch:
            self._order, self._start, self._epoch = self._draw(number), 0, number
        rest = self._rest(offset)
        groups = [rest[i : i + parts] for i in range(0, len(rest), parts)]
        shares = [own_share(group, self._ranks) for group in groups]
        batches = self._fetch([keys for own, _ in shares for keys in own])
        batches = map(Batch.copy, batches) if parts > 1 else batches
        for group, (own, counted) in zip(groups, shares):
            offset += (examples := sum(map(len, group)))
            yield Serving(list(itertools.islice(batches, len(own))), counted, examples, offset, group is groups[-1])
        next(batches, None)  # lets the workers end

    def state(self, epoch: int, offset: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        order = self._rest(offset) if epoch == self._epoch else None
        return {}, {"loader": _pack({"order": order, "generators": generators.states(self._generators)})}

    def seek(self, position: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int | None:
        epoch, offset = position["epoch"], position["offset"]
        if "batches" in position:
            self._order, self._epoch = self._draw(epoch), epoch
            return sum(map(len, self._order[: position["batches"]]))
        if "loader" not in arrays:
            return None
        state = _unpack(arrays["loader"])
        if self._ranks.rank == 0:
            generators.restore(self._generators, state["generators"])
        if state["order"] is not None:
            order, self._start, self._epoch = _keys(state["order"]), offset, epoch
            self._order = self._cut(list(itertools.chain(*order))) if self._plain else order
            self._fetcher.generator.manual_seed(hash((epoch, offset, self._ranks.rank)) % 2**63)
        return offset
