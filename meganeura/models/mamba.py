"""A Mamba language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import nn
from ..errors import UsageError
from ..nn.init import normal
from ..nn.mamba import MambaState
from ..ops import Tensor
from ..ops.core import Operand, shape_error, tensor
from ..program import compile
from .language import LanguageModel


class _Block(nn.Module):
    def __init__(self, width: int, d_state: int, d_conv: int, expand: int) -> None:
        self.norm, self.mixer = nn.RMSNorm(width, 1e-5), nn.Mamba(width, d_state, d_conv, expand)

    def forward(self, x: Tensor, state: MambaState | None) -> Tensor:
        return x + self.mixer(self.norm(x), state)


class _Backbone(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: list[_Block]) -> None:
        self.embeddings = nn.Embedding(vocabulary, width)
        self.embeddings.weight = normal((vocabulary, width), 0.1)
        self.layers, self.norm_f = layers, nn.RMSNorm(width, 1e-5)


class MambaLM(LanguageModel):
    """Maps (batch, time) token ids to (batch, time, vocabulary) logits through pre-norm Mamba blocks.

    Its weights have the names of `transformers`' MambaForCausalLM. The head is tied to the embedding, unless `head`
    is another layer, such as an `nn.PrototypeHead`. With a state from `new_state`, a call continues the last one.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int = 128,
        layers: int = 4,
        d_state: int = 16,
        d_conv: int = 4,
        expand: int = 2,
        head: nn.Module | None = None,
    ) -> None:
        self._sizes = width, d_state, d_conv, expand
        self.backbone = _Backbone(vocabulary, width, [_Block(*self._sizes) for _ in range(layers)])
        if head is None:
            head = nn.Linear(width, vocabulary, bias=False)
            head.weight = self.backbone.embeddings.weight
        self.lm_head = head

    def new_state(self, batch: int = 1) -> list[MambaState]:
        return [block.mixer.new_state(batch) for block in self.backbone.layers]

    def forward(self, ids: Operand, state: Sequence[MambaState] | None = None) -> Tensor:
        if (ids := tensor(ids)).ndim != 2:
            raise shape_error("MambaLM", "needs (batch, time)", ids)
        blocks = self.backbone.layers
        if state is not None and (not isinstance(state, Sequence) or len(state) != len(blocks)):
            raise UsageError(
                f"the state must be the result of new_state, with an entry for each of {len(blocks)} blocks"
            )
        x = self.backbone.embeddings(ids)
        for i, block in enumerate(blocks):
            x = block(x, None if state is None else state[i])
        return self.lm_head(self.backbone.norm_f(x))

    def _stack(self) -> list[Any]:
        return self.backbone.layers

    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        block = _Block(*self._sizes)
        return block, [block.mixer.out_proj]

    def _predictor(self, device: str) -> Callable[[list[int]], np.ndarray]:
        state, seen = self.new_state(), 0
        step = compile(lambda token: self(token, state), device)

        def predict(ids: list[int]) -> np.ndarray:
            nonlocal seen
            for token in ids[seen:]:
                logits = step([[token]])
            seen = len(ids)
            return logits[0, 0]

        return predict
