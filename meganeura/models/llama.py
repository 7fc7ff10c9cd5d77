"""The Llama family, with the weight names of transformers."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import nn
from ..formats.config import Config
from ..nn.memory import Attend, KeyValues, Past, attenders
from ..ops import Tensor
from ..ops.core import arange
from ..ops.elementwise import stop_gradient, where
from .activations import Activation, activation
from .language import LanguageModel
from .rotary import Rotary, rotated

# Each model type's default context.
FAMILIES = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}


class _Form(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    eps: float
    dropout: float
    activation: Activation
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool


def _form(config: Config, kind: str) -> _Form:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if heads % (kv_heads := config.size("num_key_value_heads", heads)):
        raise config.error("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
    if (head_width := config.size("head_dim", 128 if kind == "qwen3" else width // heads)) % 2:
        raise config.error("head_dim", f"rotary positions need heads of an even width, not {head_width}")
    bias = config.choice("attention_bias", [False, True] if kind in ("llama", "qwen3") else [kind == "qwen2"])
    return _Form(
        width,
        config.size("intermediate_size"),
        heads,
        kv_heads,
        head_width,
        config.number("rms_norm_eps", 1e-6),
        config.probability("attention_dropout", 0),
        activation(config, "hidden_act", "silu"),
        qkv_bias=bias,
        out_bias=bias and kind != "qwen2",
        mlp_bias=config.choice("mlp_bias", [False, True] if kind == "llama" else [False]),
        head_norms=kind == "qwen3",
    )


def _windows(config: Config, kind: str) -> tuple[int | None, list[int | None]]:
    """The window of a layer that is added later, and of each that there is."""
    layers = config.depth("num_hidden_layers")
    if kind == "llama":
        return None, [None] * layers
    unlimited = config.get("sliding_window") is None and "sliding_window" in config.values
    unlimited |= kind != "mistral" and not config.flag("use_sliding_window", False)
    window = None if unlimited else config.size("sliding_window", 4096)
    if kind == "mistral":
        return window, [window] * layers
    first, known = config.size("max_window_layers", 28, 0), {"full_attention": None, "sliding_attention": window}
    types = config.get("layer_types", [list(known)[bool(window) and i >= first] for i in range(layers)])
    allowed = list(known)[: 1 + bool(window)]
    if not isinstance(types, list) or len(types) != layers or any(x not in allowed for x in types):
        raise config.error("layer_types", f"it must hold {' or '.join(allowed)} for each of {layers} layers")
    return None, [known[x] for x in types]


class _Attention(nn.Module):
    def __init__(self, form: _Form, window: int | None) -> None:
        self.head_width, self.dropout, self.window = form.head_width, form.dropout, window
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(form.width, heads * form.head_width, form.qkv_bias)
            for heads in (form.heads, form.kv_heads, form.kv_heads)
        )
        self.o_proj = nn.Linear(form.heads * form.head_width, form.width, form.out_bias)
        self.q_norm, self.k_norm = (nn.RMSNorm(form.head_width, form.eps) if form.head_norms else None for _ in "qk")

    def forward(self, x: Tensor, turn: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        batch, time, _ = x.shape
        q, k, v = (
            layer(x).reshape(batch, time, -1, self.head_width).swapaxes(1, 2)  # (batch, heads, time, head width)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        y = attend(rotated(q, turn), rotated(k, turn), v, causal=True, window=self.window, dropout=self.dropout)
        return self.o_proj(y.swapaxes(1, 2).reshape(batch, time, -1))


class _Block(nn.Module):
    def __init__(self, form: _Form, window: int | None) -> None:
        self.self_attn, self.activation = _Attention(form, window), form.activation
        self.mlp = nn.SwiGLU(form.width, form.hidden, form.mlp_bias)
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(form.width, form.eps) for _ in range(2))

    def forward(self, x: Tensor, turn: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), turn, attend)
        h = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(self.activation(self.mlp.gate_proj(h)) * self.mlp.up_proj(h))


class _Body(nn.Module):
    def __init__(self, vocabulary: int, form: _Form, windows: list[int | None]) -> None:
        self.embed_tokens = nn.Embedding(vocabulary, form.width)
        self.layers = [_Block(form, window) for window in windows]
        self.norm = nn.RMSNorm(form.width, form.eps)


class Llama(LanguageModel):
    """Pre-norm blocks of grouped attention with rotary positions, and gated feed-forward layers."""

    _body, _derived = "model", ("rotary_emb.inv_freq",)

    def __init__(self, config: Config) -> None:
        self._kind = kind = config.choice("model_type", FAMILIES)
        self._architecture = f"{kind.title()}ForCausalLM"
        self._form, (self._window, windows) = _form(config, kind), _windows(config, kind)
        self._rotary = Rotary(config, self._form.head_width, config.size("max_position_embeddings", FAMILIES[kind]))
        self.context = self._rotary.context
        vocabulary, padded = config.size("vocab_size"), config.get("pad_token_id") is not None
        self._padding = config.size("pad_token_id", None, -vocabulary, vocabulary - 1) % vocabulary if padded else None
        self.model = _Body(vocabulary, self._form, windows)
        self.lm_head = nn.Linear(self._form.width, vocabulary, bias=False)
        if config.flag("tie_word_embeddings", False):
            self.lm_head.weight = self.model.embed_tokens.weight
        config.choice("rope_interleaved", [False])
        config.choice("use_mrope", [False])
        config.ignore("pretraining_tp", "is_llama_config")

    def _hidden(self, ids: Tensor, past: Past | None) -> Tensor:
        x = self.model.embed_tokens(ids)
        if self._padding is not None:  # whose embedding is not trained
            x = where(ids[..., None] == self._padding, stop_gradient(x), x)
        turn = self._rotary.at(arange(ids.shape[1]) if past is None else past.positions)
        for block, attend in zip(self.model.layers, attenders(past)):
            x = block(x, turn, attend)
        return x

    def _logits(self, x: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(x))

    def _reach(self, length: int) -> int:
        """Rotary positions go on past the context, as in transformers."""
        reach = self.context or 1
        while reach < length:
            reach *= 2
        return reach

    def _new_memory(self, capacity: int) -> list[Any]:
        return [KeyValues(self._form.kv_heads, capacity, self._form.head_width) for _ in self.model.layers]

    def _embedding(self) -> nn.Embedding:
        return self.model.embed_tokens

    def _stack(self) -> list[Any]:
        return self.model.layers

    def _new_block(self) -> tuple[nn.Module, list[nn.Linear]]:
        block = _Block(self._form, self._window)
        return block, [block.self_attn.o_proj, block.mlp.down_proj]

    def _settings(self) -> dict[str, Any]:
        types = ["sliding_attention" if x.self_attn.window else "full_attention" for x in self.model.layers]
        return {"num_hidden_layers": len(types), **({"layer_types": types} if "qwen" in self._kind else {})}
