"""A GPT-2 style language model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import nn
from ..nn.init import normal
from ..ops import Tensor
from ..ops.core import Operand, shape_error, tensor
from ..ops.elementwise import gelu
from ..ops.random import dropout
from ..program import compile
from .language import LanguageModel


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, dropout: float, bias: bool, approximate: str) -> None:
        self.dropout, self.approximate = dropout, approximate
        self.norm1 = nn.LayerNorm(width, bias=bias)
        self.attention = nn.Attention(width, heads, causal=True, dropout=dropout, bias=bias)
        self.norm2 = nn.LayerNorm(width, bias=bias)
        self.up, self.down = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)
        # What is added to the residual stream starts smaller the more often it is added.
        small = 0.02 / (2 * layers) ** 0.5
        for layer, std in (
            (self.attention.qkv, 0.02),
            (self.attention.proj, small),
            (self.up, 0.02),
            (self.down, small),
        ):
            layer.weight = normal(layer.weight.shape, std)
            layer.bias = nn.Parameter(np.zeros(layer.out_features), decay=False) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = x + dropout(self.attention(self.norm1(x)), self.dropout)
        return x + dropout(self.down(gelu(self.up(self.norm2(x)), self.approximate)), self.dropout)


class GPT(LanguageModel):
    """Maps (batch, time) token ids to (batch, time, vocabulary) logits: pre-norm blocks, learned positions, tied head.

    `context` is the longest time. `approximate` is GELU's.
    """

    def __init__(
        self,
        vocabulary: int,
        context: int,
        width: int = 128,
        layers: int = 4,
        heads: int = 4,
        dropout: float = 0.0,
        bias: bool = False,
        approximate: str = "none",
    ) -> None:
        self.context, self.dropout = context, dropout
        self.tokens = nn.Embedding(vocabulary, width)
        self.tokens.weight = normal((vocabulary, width), 0.02)
        self.positions = normal((context, width), 0.02)
        self._sizes = width, heads, layers, dropout, bias, approximate
        self.blocks = [_Block(*self._sizes) for _ in range(layers)]
        self.norm = nn.LayerNorm(width, bias=bias)

    def forward(self, ids: Operand) -> Tensor:
        if (ids := tensor(ids)).ndim != 2 or ids.shape[1] > self.context:
            raise shape_error("GPT", f"needs (batch, time) with time at most {self.context}", ids)
        x = dropout(self.tokens(ids) + self.positions[: ids.shape[1]], self.dropout)
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ self.tokens.weight.T

    def _stack(self) -> list[Any]:
        return self.blocks

    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        block = _Block(*self._sizes)
        return block, [block.attention.proj, block.down]

    def _predictor(self, device: str) -> Callable[[list[int]], np.ndarray]:
        program = compile(self, device)

        def predict(ids: list[int]) -> np.ndarray:
            recent = ids[-self.context :]
            # Padding after the end changes nothing before it, so one program serves every length.
            return program([recent + [0] * (self.context - len(recent))])[0, len(recent) - 1]

        return predict
