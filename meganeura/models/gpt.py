"""A GPT-2 style language model."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import nn
from ..errors import UsageError
from ..nn.init import normal
from ..nn.lora import merged_weights
from ..nn.memory import Attend
from ..ops import Tensor
from ..ops.arguments import integer
from ..ops.elementwise import gelu
from ..ops.random import dropout
from .cache import KeyValues, Past, attenders
from .gpt2 import GPT2, learned_positions
from .language import LanguageModel
from .saving import Export

_AS_GPT2 = {
    "norm1": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.proj": "attn.c_proj",
    "norm2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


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

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = x + dropout(self.attention(self.norm1(x), _attend=attend), self.dropout)
        return x + dropout(self.down(gelu(self.up(self.norm2(x)), self.approximate)), self.dropout)


class GPT(LanguageModel):
    """A transformer language model in the style of GPT-2, to train from scratch. It is a `LanguageModel`.

    It has pre-norm blocks, learned positions, and a head that is tied to the embedding. `save_pretrained` writes it as
    a GPT-2.

    Args:
        vocabulary: The number of different tokens.
        context: The most tokens that it sees at once.
        width: The size of each token's vector.
        layers, heads: The number of blocks, and of attention heads in each.
        dropout: The probability of dropout, in training.
        bias: Whether the linear layers and norms have biases.
        approximate: As for `mn.gelu`.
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
        self.blocks = [_Block(*self._sizes) for _ in range(integer("GPT", "layers", layers, 0))]
        self.norm = nn.LayerNorm(width, bias=bias)

    def _hidden(self, ids: Tensor, past: Past | None, mask: Tensor | None = None) -> Tensor:
        x = dropout(self.tokens(ids) + learned_positions("GPT", self.positions, ids, past), self.dropout)
        for block, attend in zip(self.blocks, attenders(past, mask)):
            x = block(x, attend)
        return x

    def _logits(self, x: Tensor) -> Tensor:
        return self.norm(x) @ self.tokens.weight.T

    def _new_memory(self, capacity: int, rows: int = 1) -> list[Any]:
        width, heads = self._sizes[:2]
        return [KeyValues(heads, capacity, width // heads, rows) for _ in self.blocks]

    def _embedding(self) -> nn.Embedding:
        return self.tokens

    def _stack(self) -> list[Any]:
        return self.blocks

    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        block = _Block(*self._sizes)
        return block, [block.attention.proj, block.down]

    def _export(self) -> Export:
        """As a GPT-2, whose linear layers are transposed and always have biases."""
        width, heads, _, _, _, approximate = self._sizes
        own = merged_weights(self)
        weights = {"wte.weight": own.pop("tokens.weight"), "wpe.weight": own.pop("positions")}
        layers = {f"blocks.{i}.{a}": f"h.{i}.{b}" for i in range(len(self.blocks)) for a, b in _AS_GPT2.items()}
        for ours, theirs in {**layers, "norm": "ln_f"}.items():
            weights[f"{theirs}.weight"] = weight = own.pop(f"{ours}.weight").T
            weights[f"{theirs}.bias"] = own.pop(f"{ours}.bias", np.zeros(weight.shape[-1], np.float32))
        if own:
            raise UsageError(f"cannot save the model as a GPT-2, which has no {', '.join(own)}")
        config = {
            "model_type": "gpt2",
            "vocab_size": len(self.tokens.weight),
            "n_positions": self.context,
            "n_embd": width,
            "n_layer": len(self.blocks),
            "n_head": heads,
            "activation_function": "gelu" if approximate == "none" else "gelu_new",
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), self.dropout),
            **dict.fromkeys(("bos_token_id", "eos_token_id")),
        }
        return Export(GPT2, config, {f"transformer.{name}": value for name, value in weights.items()})
