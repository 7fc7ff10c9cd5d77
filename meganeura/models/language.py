"""What the language models share: sampling, and growing their stack of blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import nn
from ..errors import UsageError
from ..ir.types import as_array
from ..ops.core import integer, integers
from ..program.tracing import Traces


class LanguageModel(nn.Module, ABC):
    """Maps (batch, time) token ids to (batch, time, vocabulary) logits through a stack of residual blocks."""

    @abstractmethod
    def _stack(self) -> list[Any]: ...

    @abstractmethod
    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        """A block, and its layers that write to the residual stream."""

    @abstractmethod
    def _predictor(self, device: str) -> Callable[[list[int]], np.ndarray]:
        """A function from the ids so far to the next one's logits. Each call's ids continue the last's."""

    def generate(
        self, prompt: Any, count: int, *, temperature: float = 1.0, seed: int = 0, device: str = "auto"
    ) -> np.ndarray:
        """`count` more token ids after the ids in `prompt`. Temperature 0 takes the likeliest each time."""
        if np.ndim(prompt) != 1 or not len(prompt) or not temperature >= 0:
            raise UsageError("generate needs a prompt that is a row of at least one token id, and a temperature ≥ 0")
        ids = as_array(prompt, "the prompt", "int32").tolist()
        predict, generator = self._predictor(device), np.random.default_rng(seed)
        for _ in range(integer("generate", "count", count, 0)):
            logits = predict(ids)
            ids.append(int(np.argmax(logits + temperature * generator.gumbel(size=len(logits)))))
        return np.array(ids[len(prompt) :], np.int32)

    def grow(self, positions: int | Iterable[int], freeze: int | Iterable[int] = ()) -> list[nn.Module]:
        """Inserts a new block before each of `positions`, freezes the blocks at `freeze`, and returns the new blocks.

        Both count the blocks as they are before the call; their number is the position after the last. The model
        computes what it did, because the new blocks' output projections are zero. All else in them is initialised
        as usual, since a block of zeros would never get a gradient.
        """
        stack = self._stack()
        places, frozen = integers("grow", "a position", positions, 0), integers("grow", "a block to freeze", freeze, 0)
        if max(places, default=0) > len(stack) or max(frozen, default=-1) >= len(stack):
            raise UsageError(f"grow: there are {len(stack)} blocks, but positions are {places} and freeze is {frozen}")
        for i in frozen:
            stack[i].freeze()
        added = []
        for inserted, place in enumerate(sorted(places)):
            block, writers = self._new_block()
            for layer in writers:
                layer.load_state_dict({name: np.zeros_like(value) for name, value in layer.state_dict().items()})
            stack.insert(place + inserted, block)
            added.append(block)
        Traces.version += 1
        return added
