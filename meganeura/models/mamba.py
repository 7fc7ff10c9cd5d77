"""A Mamba language model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..errors import UsageError
from ..formats.config import Config
from ..nn.init import normal
from ..nn.mamba import MambaState
from ..ops import Tensor
from ..ops.arguments import integer
from ..ops.core import Operand
from ..ops.elementwise import where
from ..ops.indexing import gather_along
from ..ops.sorting import argsort
from .cache import Past
from .language import LanguageModel

# Settings for initial values and for the choice of kernels, and other names for sizes.
_HARMLESS = (
    *("time_step_scale", "time_step_min", "time_step_max", "time_step_init_scheme", "time_step_floor"),
    *("rescale_prenorm_residual", "residual_in_fp32", "use_mambapy", "use_associative_scan", "fused_add_norm"),
    *("d_model", "d_inner", "n_layer", "pad_vocab_size_multiple"),
)


class _Form(NamedTuple):
    width: int
    d_state: int
    d_conv: int
    expand: int
    eps: float = 1e-5
    rank: int | None = None
    bias: bool = False
    conv_bias: bool = True


class _Block(nn.Module):
    def __init__(self, form: _Form) -> None:
        self.norm, self.mixer = nn.RMSNorm(form.width, form.eps), nn.Mamba(*form[:4])
        mixer, channels = self.mixer, form.expand * form.width
        if form.rank and form.rank != mixer.dt_proj.in_features:
            mixer.x_proj = nn.Linear(channels, form.rank + 2 * form.d_state, bias=False)
            mixer.dt_proj.weight, mixer.dt_proj.in_features = nn.Linear(form.rank, channels).weight, form.rank
        if form.bias:
            for layer in (mixer.in_proj, mixer.out_proj):
                layer.bias = nn.Parameter(np.zeros(layer.out_features), decay=False)
        if not form.conv_bias:
            mixer.conv1d.bias = None

    def forward(self, x: Tensor, state: MambaState | None, count: Tensor | None) -> Tensor:
        return x + self.mixer(self.norm(x), state, _count=count)


class _Backbone(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: list[_Block]) -> None:
        self.embeddings = nn.Embedding(vocabulary, width)
        self.embeddings.weight = normal((vocabulary, width), 0.1)
        self.layers, self.norm_f = layers, nn.RMSNorm(width, 1e-5)


class MambaLM(LanguageModel):
    """A Mamba language model, to train from scratch. It is a `LanguageModel`, and each token costs it the same.

    It loads the `state_dict` of `MambaForCausalLM` in `transformers`.

    Args:
        vocabulary: The number of different tokens.
        width: The size of each token's vector.
        layers: The number of blocks.
        d_state, d_conv, expand: As for `nn.Mamba`.
        head: The last layer, such as an `nn.PrototypeHead`, or `nn.Linear(width, vocabulary, bias=False)` for an untied
            one. By default it is tied to the embedding.
    """

    context = None
    _architecture, _body = "MambaForCausalLM", "backbone"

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
        self._form = _Form(width, d_state, d_conv, expand)
        blocks = [_Block(self._form) for _ in range(integer("MambaLM", "layers", layers, 0))]
        self.backbone = _Backbone(vocabulary, width, blocks)
        if head is None:
            head = nn.Linear(width, vocabulary, bias=False)
            head.weight = self.backbone.embeddings.weight
        self.lm_head = head

    def new_state(self, batch: int = 1) -> list[MambaState]:
        """Returns an empty state for `batch` sequences: a list with the state of each `nn.Mamba` block.

        To start new sequences, call `.reset()` on each entry.
        """
        return [block.mixer.new_state(batch) for block in self.backbone.layers]

    def forward(
        self,
        input_ids: Operand,
        attention_mask: Operand | Sequence[MambaState] = None,
        labels: Operand = None,
        state: Sequence[MambaState] | None = None,
    ) -> Tensor:
        """Takes `input_ids`, `attention_mask` and `labels` as any `LanguageModel` does.

        With a `state` from `new_state`, the call continues the one before. A state cannot go with a mask, so it may
        also be the second argument: `model(ids, state)`.
        """
        given: Any = attention_mask
        if state is None and isinstance(given, Sequence) and all(isinstance(x, MambaState) for x in given):
            attention_mask, state = None, given
        if state is None:
            return super().forward(input_ids, attention_mask, labels)
        blocks = len(self.backbone.layers)
        if not isinstance(state, Sequence) or len(state) != blocks:
            raise UsageError(f"the state must be the result of new_state, with an entry for each of {blocks} blocks")
        if attention_mask is not None:
            raise UsageError("a state would take in the padding, so it cannot go with an attention_mask")
        ids = self._batch(input_ids)
        return self._result(self._through(ids, state, None), ids, labels)

    def _through(self, ids: Tensor, state: Sequence[MambaState] | None, count: Tensor | None) -> Tensor:
        x = self.backbone.embeddings(ids)
        for i, block in enumerate(self.backbone.layers):
            x = block(x, None if state is None else state[i], count)
        return x

    def _hidden(self, ids: Tensor, past: Past | None, mask: Tensor | None = None) -> Tensor:
        if past is not None:
            return self._through(ids, past.memory, past.tokens)
        if mask is None:
            return self._through(ids, None, None)
        # The padding moves behind the tokens, where they do not see it. The blocks add nothing to its own embeddings.
        order = argsort(where(mask, 0, 1))
        x = gather_along(self._through(gather_along(ids, order, 1), None, None), argsort(order)[..., None], 1)
        return where(mask[..., None], x, self.backbone.embeddings(ids))

    def _logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.backbone.norm_f(x))

    def _new_memory(self, capacity: int, rows: int = 1) -> list[Any]:
        return self.new_state(rows)

    def _embedding(self) -> nn.Embedding:
        return self.backbone.embeddings

    def _stack(self) -> list[Any]:
        return self.backbone.layers

    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        block = _Block(self._form)
        return block, [block.mixer.out_proj]

    @classmethod
    def _of(cls, config: Config) -> MambaLM:
        width, expand = config.size("hidden_size"), config.size("expand", 2)
        rank = None if config.get("time_step_rank", "auto") == "auto" else config.size("time_step_rank")
        sizes = width, config.size("state_size", 16), config.size("conv_kernel", 4), expand
        biases = config.flag("use_bias", False), config.flag("use_conv_bias", True)
        config.choice("hidden_act", ["silu", "swish"])
        config.choice("intermediate_size", [expand * width])
        config.choice("rms_norm", [True])
        config.choice("ssm_cfg", [{}])
        config.ignore(*_HARMLESS)
        vocabulary = config.size("vocab_size")
        head = None if config.flag("tie_word_embeddings", True) else nn.Linear(width, vocabulary, bias=False)
        model = cls(vocabulary, width, 0, head=head)
        model._form = _Form(*sizes, config.number("layer_norm_epsilon", 1e-5), rank, *biases)
        model.backbone.layers = [_Block(model._form) for _ in range(config.depth("num_hidden_layers"))]
        model.backbone.norm_f.eps = model._form.eps
        return model

    def _settings(self) -> dict[str, Any]:
        width, d_state, d_conv, expand = self._form[:4]
        return {
            "model_type": "mamba",
            "vocab_size": len(self.backbone.embeddings.weight),
            "hidden_size": width,
            "state_size": d_state,
            "conv_kernel": d_conv,
            "expand": expand,
            "num_hidden_layers": len(self.backbone.layers),
        }
