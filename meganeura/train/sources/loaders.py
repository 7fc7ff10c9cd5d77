"""PyTorch's `DataLoader`, with its order drawn ahead, so that ranks can share it and a checkpoint can hold it."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import UsageError
from ..ranks import Ranks
from . import generators
from .batches import Batch, Batches, Serving, own_share
from .fingerprints import Fingerprint, sampled
from .generators import pack, unpack

Order = list[list[Any]]  # the examples' keys, by batch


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
        self._inner = getattr(self._sampler, "sampler", self._sampler)
        self._inner = self._sampler if hasattr(self._sampler, "set_epoch") else self._inner
        self._first_epoch, self.generators = int(getattr(self._inner, "epoch", 0)), generators.of(loader)
        # A copy does the fetching, with the loader's workers. Assigning these in the usual way is refused.
        self._fetcher, self._wanted = copy.copy(loader), Order()
        vars(self._fetcher).update(batch_sampler=self._wanted, generator=self._torch.Generator(), in_order=True)
        self._fetcher._iterator = None
        self._epoch: int | None = None  # whose order is drawn
        self._order, self._start = Order(), 0  # the rest of it from that offset

    def steps(self, parts: int) -> int:
        shards = getattr(self._inner, "num_replicas", 1) if self._ranks.size > 1 else 1
        return -(-len(self._loader) * shards // parts)

    def _fetch(self, order: Order) -> Iterator[Batch]:
        self._wanted[:] = order
        return map(Batch.of, self._fetcher)

    def fingerprint(self) -> Fingerprint:
        with generators.kept(self.generators), suppress(Exception):  # its keys need not be numbers
            return sampled(
                len(self._loader.dataset), lambda rows: (x.arrays() for x in self._fetch([[i] for i in rows]))
            )
        return {}

    def _cut(self, keys: Sequence[Any]) -> Order:
        size, whole = self._loader.batch_sampler.batch_size, self._loader.batch_sampler.drop_last
        return [list(keys[i : i + size]) for i in range(0, len(keys) - whole * (size - 1), size)]

    def _draw(self, epoch: int | None) -> Order:
        """It takes from the loader's generators what a loop over the loader would."""
        torch = self._torch
        if epoch is not None and hasattr(self._inner, "set_epoch"):
            self._inner.set_epoch(self._first_epoch + epoch)
        seed = torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator).item()
        self._fetcher.generator.manual_seed(seed + self._ranks.rank)
        order = [[key] for key in self._sampler] if self._plain else list(map(list, self._sampler))
        if self._ranks.size > 1:
            whole = type(self._inner) is torch.utils.data.RandomSampler
            given = self._ranks.gather({} if whole and self._ranks.rank else {"order": pack(order)})
            order = self._joined([_keys(unpack(x["order"])) for x in given if x])
        return self._cut([key for [key] in order]) if self._plain else order

    def _joined(self, orders: Sequence[Order]) -> Order:
        """All the ranks' orders as one if each has its own examples, and otherwise the first."""
        owned, owners = [set(itertools.chain(*order)) for order in orders], dict[Any, int]()
        # A DistributedSampler repeats a few, so that all ranks have as many.
        if sum(map(len, owned)) - len(set().union(*owned)) < min(len(orders), 1 + sum(map(len, owned)) // 3):
            turns = ((rank, x) for turn in itertools.zip_longest(*orders, fillvalue=[]) for rank, x in enumerate(turn))
            return list(
                filter(None, ([x for x in batch if owners.setdefault(x, rank) == rank] for rank, batch in turns))
            )
        if getattr(self._inner, "num_replicas", 1) > 1:
            raise UsageError(
                f"the ranks' samplers of {self._what} overlap, so some examples would be left out; give them one seed, "
                "or leave the sampler out, since fit shares the examples among the ranks"
            )
        return orders[0]

    def first(self) -> Batch | None:
        with generators.kept(self.generators):
            return next(self._fetch(self._draw(None)[:1]), None)

    def in_order(self) -> Iterator[tuple[int, Batch]]:
        with generators.kept(self.generators):
            order = self._draw(None)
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
        return {"first_epoch": self._first_epoch}, {"order": pack(self._rest(offset))} if epoch == self._epoch else {}

    def seek(self, position: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int | None:
        epoch, offset = position["epoch"], position["offset"]
        if "batches" in position:  # its order was not saved, but a seeded one comes again
            for _ in range(epoch + 1):
                self._order, self._epoch = self._draw(None), epoch
            return sum(map(len, self._order[: position["batches"]]))
        if "first_epoch" not in position:
            return None
        self._first_epoch = position["first_epoch"]
        if not all(type(x).__module__.startswith("torch.") for x in (self._sampler, self._inner)):
            for _ in range(epoch + ("order" in arrays)):  # it may count its epochs itself
                list(self._sampler)
        if "order" in arrays:
            order, self._start, self._epoch = _keys(unpack(arrays["order"])), offset, epoch
            self._order = self._cut(list(itertools.chain(*order))) if self._plain else order
            self._fetcher.generator.manual_seed(hash((epoch, offset, self._ranks.rank)) % 2**63)
        return offset
