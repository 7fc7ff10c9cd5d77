"""What layers remember of a sequence from one call to the next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..ops import Tensor
from ..ops.attention import attention
from ..ops.core import arange
from ..ops.indexing import put
from ..ops.state import Buffer
from .module import Module

Attend = Callable[..., Tensor]  # causal `mn.attention`, or what stands in for it


class Memory(Module):
    def reset(self) -> None:
        """Forgets the sequence."""
        self.load_state_dict({name: np.zeros(state.shape, np.float32) for name, state in self._named_state().items()})


class KeyValues(Memory):
    """An attention layer's keys and values, for one sequence of up to `capacity` tokens."""

    def __init__(self, heads: int, capacity: int, width: int) -> None:
        self.keys, self.values = (Buffer(np.zeros((1, heads, capacity, width), np.float32)) for _ in range(2))

    def attend(
        self,
        positions: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor:
        """Stores `k` and `v` at the positions, and attends to all that is stored up to each."""
        keys, values = put(self.keys, positions, k, 2), put(self.values, positions, v, 2)
        self.keys.assign(keys)
        self.values.assign(values)
        age = positions[:, None] - arange(keys.shape[2])
        return attention(q, keys, values, mask=age >= 0 if window is None else (age >= 0) & (age < window), scale=scale)


class Past(NamedTuple):
    """How a call's tokens continue a sequence."""

    memory: Sequence[Any]  # of each block
    positions: Tensor  # (time,). It must be an input: a computed index would be checked by selecting the whole cache.
    tokens: Tensor | None  # how many are not padding, unless all


def attenders(past: Past | None) -> Iterable[Attend]:
    """For each block."""
    return itertools.repeat(attention) if past is None else [partial(x.attend, past.positions) for x in past.memory]
