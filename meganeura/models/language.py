"""What the language models share: generating, and growing their stack of blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from .. import nn
from ..errors import UsageError
from ..formats.files import Folder
from ..ir.node import user_line
from ..ir.types import FLOAT32, INT32, as_array, as_numeric
from ..ops import Tensor, layout
from ..ops.arguments import integer, integers, shape_error
from ..ops.core import Operand, tensor
from ..ops.losses import cross_entropy
from ..ops.marks import Bounds
from ..pipeline.settings import precision_of
from ..runtime import open_device
from .cache import Past
from .decoding import Text, continuations
from .generation import FILE, Generation
from .gguf import writing
from .saving import Savable


def _are_rows(prompts: Any) -> bool:
    if isinstance(prompts, list | tuple):
        return any(isinstance(x, str | list | tuple | range) or getattr(x, "ndim", 0) for x in prompts[:1])
    return getattr(prompts, "ndim", 0) == 2


class LanguageModel(Savable, ABC):
    """What every language model can do: `models.GPT`, `models.MambaLM`, and the pretrained ones.

    Attributes:
        context: How many tokens it was made to see at once. A Mamba has no such limit, and has `None`.
    """

    context: int | None  # how many tokens it was made to see at once
    _short: int | None = None  # the length past which all of a text's positions are encoded in another way
    _task = "CAUSAL_LM"  # as peft calls it
    _unadapted, _causal = ("lm_head",), True
    _generation = Generation({}, "")

    @abstractmethod
    def _embedding(self) -> nn.Embedding: ...

    @abstractmethod
    def _hidden(self, ids: Tensor, past: Past | None, mask: Tensor | None = None) -> Tensor:
        """The residual stream after the last block."""

    @abstractmethod
    def _logits(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _new_memory(self, capacity: int, rows: int = 1) -> list[Any]:
        """For each block, room for what it remembers of `rows` sequences of that many tokens."""

    @abstractmethod
    def _stack(self) -> list[Any]: ...

    @abstractmethod
    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        """A block, and its layers that write to the residual stream."""

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a text, according to a pretrained model's files."""
        return self._generation.ends()

    def _end_at(self, ids: list[int]) -> None:
        """Adds to `end_ids`, also in the files that are saved."""
        if set(ids) - set(self.end_ids):
            self._generation = self._generation.changed(eos_token_id=list(dict.fromkeys([*self.end_ids, *ids])))
            self._companions = {**self._companions, FILE: self._generation.as_json()}

    def _reach(self, length: int) -> int | None:
        """How many of a text's last tokens it can see."""
        return self.context

    def forward(self, input_ids: Operand, attention_mask: Operand = None, labels: Operand = None) -> Tensor:
        """Returns the logits of each next token, of shape (batch, time, vocabulary). With `labels` it returns the loss.

        Args:
            input_ids: Token ids of shape (batch, time).
            attention_mask: No token sees the places where it is 0, so the padding may be on either side. Positions
                count from the row's start, as in `transformers`. Padding at the end needs no mask.
            labels: As in `transformers`: the ids themselves, not shifted, with −100 at those that are not to be
                learned.

        So `mn.fit(model, loader)` trains on the batches of a Hugging Face collator as they are. `loss=mn.cross_entropy`
        is an error with such labels, because it does not shift them. Metrics need the logits, so for those pass
        `loss=lambda logits, labels: mn.cross_entropy(logits[:, :-1], labels[:, 1:])`. "accuracy" then shifts the labels
        too, but a metric of your own gets them as they are.
        """
        ids = self._batch(input_ids)
        mask = None if attention_mask is None else self._beside(ids, "attention_mask", attention_mask) != 0
        return self._result(self._hidden(ids, None, mask), ids, labels)

    def _batch(self, ids: Operand) -> Tensor:
        if (ids := tensor(ids)).ndim != 2:
            raise shape_error(type(self).__name__, "needs (batch, time)", ids)
        return ids

    def _beside(self, ids: Tensor, name: str, given: Operand) -> Tensor:
        if (given := tensor(given)).shape != ids.shape:
            raise shape_error(type(self).__name__, f"{name} must have the shape of input_ids", ids, given)
        return given

    def _result(self, x: Tensor, ids: Tensor, labels: Operand) -> Tensor:
        if labels is None:
            return self._logits(x)
        following = layout.concat([self._beside(ids, "labels", labels), np.full((len(ids), 1), -100, np.int32)], 1)
        return cross_entropy(self._logits(x), following[:, 1:])

    def generate(
        self,
        prompt_ids: Any,
        count: int,
        *,
        temperature: float | EllipsisType = ...,
        top_k: int | EllipsisType | None = ...,
        top_p: float | EllipsisType | None = ...,
        repetition_penalty: float | EllipsisType = ...,
        stop: int | Iterable[int] | EllipsisType | None = ...,
        seed: int | Iterable[int] = 0,
        device: str = "auto",
        precision: str = FLOAT32,
        batch_size: int = 16,
    ) -> Any:
        """Continues a prompt, and returns the new token ids as an array. It uses the current weights, even in training.

        An argument whose default is `...` comes from a pretrained model's [generation
        settings](support.md#generation-settings). If there are none, it has no effect.

        Args:
            prompt_ids: A row of token ids. A list of rows gives a list of results. The rows may have any lengths, so do
                not pad them. Each gets the tokens that it would get alone, apart from rounding.
            count: The most tokens to add. It stands for `max_new_tokens`.
            temperature: Divides the logits. 0 always takes the likeliest token (greedy decoding).
            top_k: Keeps only so many of the likeliest tokens. `None` keeps all.
            top_p: Of those, keeps the fewest whose probabilities add up to this. `None` keeps all.
            repetition_penalty: Above 1, makes the tokens that are in the prompt or the text already less likely.
            stop: An id, or several, that end the text. The id is not returned. By default they are `end_ids`, and with
                `None` the text goes on to `count`.
            seed: The same seed gives the same tokens. So equal prompts give equal results, unless it is a list with a
                seed for each.
            device, precision: As for `mn.compile`.
            batch_size: How many prompts are continued at a time. One that ends gives its place to the next.
        """
        several = _are_rows(prompt_ids)
        prompts = {f"prompt {i}": x for i, x in enumerate(prompt_ids)} if several else {"the prompt": prompt_ids}
        drawing, rows = (
            (temperature, top_k, top_p, repetition_penalty),
            integer("generate", "batch_size", batch_size, 1),
        )
        results: list[list[int]] = [[] for _ in prompts]
        for number, token in self._continued(prompts, count, drawing, stop, seed, device, precision, rows):
            results[number].append(token)
        return [np.array(x, np.int32) for x in results] if several else np.array(results[0], np.int32)

    def stream(
        self,
        prompt_ids: Any,
        count: int,
        *,
        temperature: float | EllipsisType = ...,
        top_k: int | EllipsisType | None = ...,
        top_p: float | EllipsisType | None = ...,
        repetition_penalty: float | EllipsisType = ...,
        stop: int | Iterable[int] | EllipsisType | None = ...,
        seed: int = 0,
        device: str = "auto",
        precision: str = FLOAT32,
    ) -> Iterator[int]:
        """Yields the ids that `generate` would return for one prompt, each as soon as it is drawn.

        A token may hold only a part of a character, so decode the ids together.

        Args:
            prompt_ids, count, temperature, top_k, top_p, repetition_penalty, stop, seed, device, precision: As for
                `generate`.
        """
        if _are_rows(prompt_ids):
            raise UsageError("stream takes one prompt, a row of token ids; generate takes several")
        drawing = temperature, top_k, top_p, repetition_penalty
        pairs = self._continued({"the prompt": prompt_ids}, count, drawing, stop, seed, device, precision, 1)
        return (token for _, token in pairs)

    def _prompt(self, name: str, given: Any) -> list[int]:
        if isinstance(given, str):
            raise UsageError(f"generate: {name} must be a row of token ids, not a text; pass tokenizer.encode(text)")
        if not np.size(prompt := as_numeric(given, name)) or prompt.ndim != 1:
            raise UsageError(f"generate: {name} must be a row of at least one token id")
        prompt = as_array(prompt, name, INT32)
        Bounds("generate", 0, len(self._embedding().weight)).verify(prompt, name, user_line())
        return prompt.tolist()

    def _continued(
        self,
        prompts: Mapping[str, Any],
        count: int,
        drawing: tuple[Any, Any, Any, Any],
        stop: Any,
        seed: Any,
        device: str,
        precision: str,
        rows: int,
    ) -> Iterator[tuple[int, int]]:
        """All arguments are checked now, not at the first token."""
        starts, count = [self._prompt(*x) for x in prompts.items()], integer("generate", "count", count, 0)
        stops = integers("generate", "stop", self.end_ids if stop is ... else () if stop is None else stop, 0)
        if len(seeds := list(seed) if np.iterable(seed) else [seed] * len(starts)) != len(starts):
            raise UsageError(f"generate: there are {len(seeds)} seeds for {len(starts)} prompts")
        open_device(device)
        texts = [
            Text(i, ids, len(ids) + count, self._generation.drawing(len(ids), *drawing[:3], seeds[i], drawing[3]))
            for i, ids in enumerate(starts)
        ]
        return continuations(self, texts, rows, stops, device, precision_of(precision))

    def save_gguf(self, path: Folder, quantize: str | None = None) -> None:
        """Writes the model to `path` as a GGUF file, for llama.cpp. It needs the extra `gguf`.

        The file has the tokenizer, the chat template, the end tokens and the sampling settings. Adapters are merged
        into the saved weights, and the model keeps them. An old file is replaced only when the new one is whole.

        `quantize` is `None` for float16, "q8_0" or "q4_0". [GGUF](support.md#gguf) lists the models that can be
        written.
        """
        writing.save(self, path, quantize, self._generation)

    def grow(self, positions: int | Iterable[int], freeze: int | Iterable[int] = ()) -> list[nn.Module]:
        """Inserts new blocks into the model's stack, and returns them. The model still computes what it did.

        That is because the new blocks' output projections are zero. Their other weights are initialised as usual, since
        a block of zeros would never get a gradient. Existing programs and trainers follow, and keep their moments. A
        trainer that was given `params` still trains only those, and a Mamba state from before is refused.

        Args:
            positions: A new block goes before each of these. They count the blocks as they are before the call, and the
                number of blocks means the end.
            freeze: The old blocks to freeze, counted in the same way.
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
        self._grown |= bool(new and self._source)
        return [block for block, _ in new]
