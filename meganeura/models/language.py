"""What the language models share: generating, and growing their stack of blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from types import EllipsisType
from typing import Any

import numpy as np

from .. import nn
from ..errors import UsageError
from ..ir.node import user_line
from ..ir.types import FLOAT32, INT32, as_array, as_numeric
from ..nn.memory import Past
from ..ops import Tensor
from ..ops.arguments import integer, integers, shape_error
from ..ops.core import Operand, tensor
from ..ops.marks import Bounds
from ..pipeline.settings import precision_of
from ..runtime import open_device
from .decoding import continuation
from .generation import Generation
from .saving import Savable


class LanguageModel(Savable, ABC):
    """Maps (batch, time) token ids to (batch, time, vocabulary) logits through a stack of residual blocks."""

    context: int | None  # how many tokens it was made to see at once
    _task = "CAUSAL_LM"  # as peft calls it
    _unadapted = ("lm_head",)
    _generation = Generation({}, "")

    @abstractmethod
    def _embedding(self) -> nn.Embedding: ...

    @abstractmethod
    def _hidden(self, ids: Tensor, past: Past | None) -> Tensor:
        """The residual stream after the last block."""

    @abstractmethod
    def _logits(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _new_memory(self, capacity: int) -> list[Any]:
        """For each block, room for what it remembers of that many tokens."""

    @abstractmethod
    def _stack(self) -> list[Any]: ...

    @abstractmethod
    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        """A block, and its layers that write to the residual stream."""

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a text according to a pretrained model's files, for `stop`."""
        return self._generation.ends()

    def _reach(self, length: int) -> int | None:
        """How many of a text's last tokens it can see."""
        return self.context

    def forward(self, ids: Operand) -> Tensor:
        return self._logits(self._hidden(self._batch(ids), None))

    def _batch(self, ids: Operand) -> Tensor:
        if (ids := tensor(ids)).ndim != 2:
            raise shape_error(type(self).__name__, "needs (batch, time)", ids)
        return ids

    def generate(
        self,
        prompt_ids: Any,
        count: int,
        *,
        temperature: float | EllipsisType = ...,
        top_k: int | EllipsisType | None = ...,
        top_p: float | EllipsisType | None = ...,
        seed: int = 0,
        device: str = "auto",
        precision: str = FLOAT32,
        stop: int | Iterable[int] | None = None,
    ) -> np.ndarray:
        """Up to `count` token ids that continue the prompt. An id in `stop` ends them, and is not among them.

        Each is drawn from softmax(logits / temperature), cut to the `top_k` likeliest and then to the fewest whose
        probabilities reach `top_p`. Temperature 0 takes the likeliest. Those that are left out are as a pretrained
        model's generation_config.json says, or else 1, None and None. That file's penalties and bans apply too.
        """
        ids = self.stream(
            prompt_ids,
            count,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            device=device,
            precision=precision,
            stop=stop,
        )
        return np.fromiter(ids, np.int32)

    def stream(
        self,
        prompt_ids: Any,
        count: int,
        *,
        temperature: float | EllipsisType = ...,
        top_k: int | EllipsisType | None = ...,
        top_p: float | EllipsisType | None = ...,
        seed: int = 0,
        device: str = "auto",
        precision: str = FLOAT32,
        stop: int | Iterable[int] | None = None,
    ) -> Iterator[int]:
        """The ids of `generate`, each as soon as it is drawn."""
        if (
            isinstance(prompt_ids, str)
            or not np.size(prompt := as_numeric(prompt_ids, "the prompt"))
            or prompt.ndim != 1
        ):
            raise UsageError("generate needs a prompt that is a row of at least one token id")
        prompt = as_array(prompt, "the prompt", INT32)
        Bounds("generate", 0, len(self._embedding().weight)).verify(prompt, "the prompt", user_line())
        count, stops = (
            integer("generate", "count", count, 0),
            integers("generate", "stop", () if stop is None else stop, 0),
        )
        open_device(device)  # so that a wrong one is an error now, not at the first token
        draw = self._generation.drawing(len(prompt), temperature, top_k, top_p, seed)
        return continuation(self, prompt.tolist(), count, draw, stops, device, precision_of(precision))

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
        new = [self._new_block() for _ in places]
        for i in frozen:
            stack[i].freeze()
        for inserted, (place, (block, writers)) in enumerate(zip(sorted(places), new)):
            for layer in writers:
                layer.load_state_dict({name: np.zeros_like(value) for name, value in layer.state_dict().items()})
            stack.insert(place + inserted, block)
        self._extended |= bool(new and self._source)
        return [block for block, _ in new]
