"""The transformer block of BERT and its kin, ViT and Whisper. They differ in a few switches, and in their names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from .. import nn
from ..formats.config import Config
from ..nn.memory import Attend
from ..ops import Tensor
from ..ops.arguments import shape_error
from ..ops.attention import attention
from ..ops.core import Operand, tensor
from ..ops.random import dropout
from .activations import Activation, activation


def place(module: nn.Module, path: str, layer: Any, adapted: bool = True) -> None:
    """Puts a layer at a dotted path, making empty modules on the way. `add_lora` passes over it unless `adapted`."""
    *above, name = path.split(".")
    for part in above:
        module = vars(module).setdefault(part, nn.Module())
    setattr(module, name, layer)
    if not adapted:
        module._unadapted += (name,)


def at(module: nn.Module, path: str) -> Any:
    return attrgetter(path)(module)


class AttentionNames(NamedTuple):
    query: str
    key: str
    value: str
    output: str
    norm: str


class Names(NamedTuple):
    """The paths of a block's layers."""

    attention: AttentionNames
    up: str
    down: str
    norm: str
    cross: AttentionNames | None = None  # a decoder's attention to the encoder


class Form(NamedTuple):
    names: Names
    width: int
    hidden: int
    heads: int
    eps: float
    activation: Activation
    norm_first: bool  # before each branch, instead of after its sum with the residual
    score_dropout: float
    attention_dropout: float  # of attention's result
    mlp_dropout: float
    hidden_dropout: float = 0
    biases: tuple[bool, bool, bool] = True, True, True  # of queries, keys and values


def heads_of(config: Config, key: str, width: int) -> int:
    if width % (heads := config.size(key)):
        raise config.error(key, f"it must divide the model's width, {width}")
    return heads


def bert_form(config: Config, names: Names, usual_dropout: float) -> Form:
    """From the settings as BERT names them, which ViT does too."""
    width, rate = config.size("hidden_size"), config.probability("hidden_dropout_prob", usual_dropout)
    return Form(
        names,
        width,
        config.size("intermediate_size"),
        heads_of(config, "num_attention_heads", width),
        config.number("layer_norm_eps", 1e-12),
        activation(config, "hidden_act", "gelu"),
        norm_first=False,
        score_dropout=config.probability("attention_probs_dropout_prob", usual_dropout),
        attention_dropout=rate,
        mlp_dropout=rate,
    )


def token_ids(model: str, ids: Operand, longest: int) -> Tensor:
    if (ids := tensor(ids)).ndim != 2 or ids.shape[1] > longest:
        raise shape_error(model, f"needs (batch, time) token ids with time at most {longest}", ids)
    return ids


def beside(model: str, name: str, given: Operand, ids: Tensor) -> Tensor:
    if (given := tensor(given)).shape != ids.shape:
        raise shape_error(model, f"{name} must have the shape of the token ids", given, ids)
    return given


def real_tokens(model: str, name: str, mask: Operand, ids: Tensor) -> Tensor | None:
    """An attention mask of any type as bools."""
    return None if mask is None else beside(model, name, mask, ids) != 0


class Block(nn.Module):
    def __init__(self, form: Form) -> None:
        self.form, names, width = form, form.names, form.width
        for part in filter(None, (names.attention, names.cross)):
            for path, bias in zip(part, (*form.biases, True)):
                place(self, path, nn.Linear(width, width, bias))
            place(self, part.norm, nn.LayerNorm(width, form.eps))
        place(self, names.up, nn.Linear(width, form.hidden))
        place(self, names.down, nn.Linear(form.hidden, width))
        place(self, names.norm, nn.LayerNorm(width, form.eps))

    def forward(self, x: Tensor, attend: Attend, encoded: Sequence[Tensor] = (), first_only: bool = False) -> Tensor:
        """`encoded` is from `keys_and_values`. With `first_only` the result is that of the first position alone."""
        form, names = self.form, self.form.names

        def own(x: Tensor) -> Tensor:
            queries = x[:, :1] if first_only else x
            return self._attended(names.attention, attend, queries, self.keys_and_values(names.attention, x))

        def mlp(x: Tensor) -> Tensor:
            hidden = dropout(form.activation(at(self, names.up)(x)), form.hidden_dropout)
            return dropout(at(self, names.down)(hidden), form.mlp_dropout)

        x = self._residual(x, names.attention.norm, own)
        if cross := names.cross:
            x = self._residual(x, cross.norm, lambda x: self._attended(cross, attention, x, encoded))
        return self._residual(x, names.norm, mlp)

    def keys_and_values(self, names: AttentionNames, x: Tensor) -> list[Tensor]:
        return [self._heads(path, x) for path in (names.key, names.value)]

    def _heads(self, path: str, x: Tensor) -> Tensor:
        return at(self, path)(x).reshape(*x.shape[:2], self.form.heads, -1).swapaxes(1, 2)

    def _attended(self, names: AttentionNames, attend: Attend, x: Tensor, seen: Sequence[Tensor]) -> Tensor:
        y = attend(self._heads(names.query, x), *seen, dropout=self.form.score_dropout)
        return dropout(at(self, names.output)(y.swapaxes(1, 2).reshape(x.shape)), self.form.attention_dropout)

    def _residual(self, x: Tensor, path: str, branch: Callable[[Tensor], Tensor]) -> Tensor:
        norm, first = at(self, path), self.form.norm_first
        y = branch(norm(x) if first else x)
        y = y + (x if x.shape == y.shape else x[:, :1])
        return y if first else norm(y)


def through(
    blocks: Sequence[Block], x: Tensor, attends: Iterable[Attend] | None = None, first_only: bool = False
) -> Tensor:
    """A classifier reads the first position alone, so its last block need not compute the others."""
    for i, (block, attend) in enumerate(zip(blocks, attends or repeat(attention)), 1):
        x = block(x, attend, first_only=first_only and i == len(blocks))
    return x
