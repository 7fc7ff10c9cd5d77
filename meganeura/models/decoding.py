"""Running a language model a token at a time, with two programs that are compiled once and kept.

A model here is a `LanguageModel`, which calls this.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterator
from typing import Any

import numpy as np

from ..ir.types import FLOAT32
from ..nn.memory import Past
from ..ops import Tensor
from ..ops.indexing import pick
from ..program import compile
from .generation import Draw

_CHUNK = 32  # tokens of a prompt in one call
_SMALLEST = 256  # of the caches' capacities, each of which is four times the one before


class Decoder:
    """The memory of one sequence, and the programs that fill it."""

    def __init__(self, model: Any, capacity: int, device: str, precision: str = FLOAT32) -> None:
        self._chunk = min(_CHUNK, capacity)
        self._memory = memory = model._new_memory(-(-capacity // self._chunk) * self._chunk)
        weak: Any = weakref.proxy(model)  # or `_idle` would keep it for ever

        def logits(ids: Tensor, positions: Tensor, count: Tensor | None = None) -> Tensor:
            x = weak._hidden(ids, Past(memory, positions, count))
            return weak._logits(x if count is None else pick(x, count[None] - 1, 1))[0, 0]

        self.program = compile(logits, device, precision=precision)

    def reset(self) -> None:
        """Also for keys and values, because a NaN among them would get past the mask."""
        for block in self._memory:
            block.reset()

    def read(self, ids: list[int]) -> np.ndarray:
        """The logits after a sequence's first ids."""
        for start in range(0, len(ids), self._chunk):
            part = ids[start : start + self._chunk]
            padded = part + part[-1:] * (self._chunk - len(part))
            logits = self._logits([padded], range(start, start + self._chunk), len(part))
        return logits

    def step(self, token: int, position: int) -> np.ndarray:
        return self._logits([[token]], [position])

    def _logits(self, *arguments: Any) -> np.ndarray:
        """As int32, since a check for overflow would select the whole cache."""
        return self.program(*(np.array(x, np.int32) for x in arguments))


_Decoders = dict[tuple[str, str, int], Decoder]  # by device, precision and capacity
# Of each model: what it was made of when they were traced, and its decoders. They are not its
# attributes, so that it is saved and copied without them.
_idle: weakref.WeakKeyDictionary[Any, tuple[Hashable, _Decoders]] = weakref.WeakKeyDictionary()


def _decoders(model: Any) -> _Decoders:
    parts = tuple(state._variable for state in model._named_state().values())
    if model not in _idle or _idle[model][0] != parts:
        _idle[model] = parts, {}
    return _idle[model][1]


def _capacity(context: int | None, length: int) -> int:
    capacity = _SMALLEST
    while context and capacity < length:
        capacity *= 4
    return min(capacity, context or capacity)


def continuation(
    model: Any, ids: list[int], count: int, draw: Draw, stops: Container[int], device: str, precision: str
) -> Iterator[int]:
    end = len(ids) + count
    context = model._reach(end - 1)
    while len(ids) < end:  # again when the cache is outgrown or the model is rebuilt
        # A large count is often only a limit, and attention over a large cache is slow.
        capacity = _capacity(context, min(end, len(ids) + _SMALLEST) - 1)
        idle = _decoders(model)
        decoder = idle.pop((device, precision, capacity), None) or Decoder(model, capacity, device, precision)
        try:
            decoder.reset()
            logits = decoder.read(ids[-context:] if context else ids)
            while (token := draw(logits, ids)) not in stops:
                ids.append(token)
                yield token
                outgrown = context and capacity < min(len(ids), context)
                if len(ids) == end or outgrown or not decoder.program._is_current():
                    break
                # Past the context every token moves to another position, so nothing in the cache holds.
                slides = context and len(ids) > context
                logits = decoder.read(ids[-capacity:]) if slides else decoder.step(token, len(ids) - 1)
            else:
                return
        finally:
            idle[device, precision, capacity] = decoder
