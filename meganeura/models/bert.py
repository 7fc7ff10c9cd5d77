"""BERT, DistilBERT, RoBERTa and XLM-RoBERTa, with the weight names of transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .. import nn
from ..formats import files
from ..formats.config import Config
from ..ops import Tensor
from ..ops.core import Operand
from ..ops.elementwise import gelu, relu, tanh, where
from ..ops.losses import cross_entropy
from ..ops.random import dropout
from ..ops.reductions import cumsum
from .activations import activation
from .blocks import (
    AttentionNames,
    Block,
    Form,
    Names,
    at,
    bert_form,
    beside,
    heads_of,
    place,
    real_tokens,
    through,
    token_ids,
)
from .cache import attenders
from .encoder import Classifier, Encoder, Pooler, chosen
from .saving import Savable, architecture_of


class _Family(NamedTuple):
    name: str  # the start of transformers' classes
    body: str
    masked: tuple[str, str, str]  # the paths of a masked language model's hidden layer, norm and output layer
    classifier: tuple[str, str]  # those of a sequence classifier's two layers

    @property
    def distilled(self) -> bool:
        return self.body == "distilbert"

    @property
    def roberta(self) -> bool:
        return self.body == "roberta"


_ROBERTA = _Family(
    "Roberta",
    "roberta",
    ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"),
    ("classifier.dense", "classifier.out_proj"),
)
FAMILIES = {
    "bert": _Family(
        "Bert",
        "bert",
        ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.decoder"),
        ("bert.pooler.dense", "classifier"),
    ),
    "distilbert": _Family(
        "DistilBert",
        "distilbert",
        ("vocab_transform", "vocab_layer_norm", "vocab_projector"),
        ("pre_classifier", "classifier"),
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta"),
}
_NAMES = Names(
    AttentionNames(
        *(f"attention.{x}" for x in ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"))
    ),
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_DISTILLED_NAMES = Names(
    AttentionNames("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"),
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
# Of other heads, of the first values, of other libraries, and left over from the original code.
_HARMLESS = (
    *("classifier_dropout", "seq_classif_dropout", "qa_dropout", "sinusoidal_pos_embds", "sentence_transformers"),
    *("sbert_ce_default_activation_function", "tie_weights_", "eos_token_ids", "directionality", "pooler_type"),
    *("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head"),
)


def _family(config: Config) -> _Family:
    return FAMILIES[config.choice("model_type", FAMILIES)]


def _distilled_form(config: Config) -> Form:
    return Form(
        _DISTILLED_NAMES,
        width := config.size("dim"),
        config.size("hidden_dim"),
        heads_of(config, "n_heads", width),
        1e-12,
        activation(config, "activation", "gelu"),
        norm_first=False,
        score_dropout=config.probability("attention_dropout", 0.1),
        attention_dropout=0,
        mlp_dropout=config.probability("dropout", 0.1),
    )


class _Embeddings(nn.Module):
    def __init__(self, config: Config, family: _Family, form: Form) -> None:
        vocabulary, positions = config.size("vocab_size"), config.size("max_position_embeddings", 512)
        unpadded = config.values.get("pad_token_id", 0) is None and not family.roberta
        most = min(vocabulary - 1, positions - 2) if family.roberta else vocabulary - 1
        pad = None if unpadded else config.size("pad_token_id", int(family.roberta), 0, most)
        self.word_embeddings = nn.Embedding(vocabulary, form.width, pad)
        # RoBERTa gives padding the position of its id, and counts the other tokens on from there.
        self._start = pad if family.roberta else None
        self.position_embeddings = nn.Embedding(positions, form.width, self._start)
        types = None if family.distilled else config.size("type_vocab_size", 2)
        self.token_type_embeddings = nn.Embedding(types, form.width) if types else None
        self.LayerNorm, self._dropout = nn.LayerNorm(form.width, form.eps), form.mlp_dropout
        self.context = positions if self._start is None else positions - self._start - 1

    def forward(self, ids: Tensor, types: Tensor | None) -> Tensor:
        x = self.word_embeddings(ids)
        if table := self.token_type_embeddings:
            x = x + (table.weight[0] if types is None else table(types))
        if self._start is None:
            x = x + self.position_embeddings.weight[: ids.shape[1]]
        else:
            real = ids != self._start
            x = x + self.position_embeddings(where(real, cumsum(real, 1), 0) + self._start)
        return dropout(self.LayerNorm(x), self._dropout)


class _Body(nn.Module):
    """Maps (batch, time) token ids to (batch, time, width) hidden states."""

    def __init__(self, config: Config) -> None:
        self._family = family = _family(config)
        self._form = form = _distilled_form(config) if family.distilled else bert_form(config, _NAMES, 0.1)
        self.embeddings = _Embeddings(config, family, form)
        self._stack, depth = (
            ("transformer.layer", "n_layers") if family.distilled else ("encoder.layer", "num_hidden_layers")
        )
        place(self, self._stack, [Block(form) for _ in range(config.depth(depth))])
        config.choice("is_decoder", [False])
        config.choice("position_embedding_type", ["absolute"])
        config.ignore(*_HARMLESS)

    def forward(self, input_ids: Operand, attention_mask: Operand = None, token_type_ids: Operand = None) -> Tensor:
        return self._hidden(input_ids, attention_mask, token_type_ids)

    def _hidden(self, ids: Operand, mask: Operand, types: Operand, first_only: bool = False) -> Tensor:
        name = self._family.name
        ids = token_ids(name, ids, self.embeddings.context)
        x = self.embeddings(ids, None if types is None else beside(name, "token_type_ids", types, ids))
        attends = attenders(None, real_tokens(name, "attention_mask", mask, ids))
        return through(at(self, self._stack), x, attends, first_only)


class TextEncoder(Encoder):
    """A pretrained BERT, DistilBERT, RoBERTa or XLM-RoBERTa. Its result depends on its [head](support.md#heads).

    Call it as `model(input_ids, attention_mask=None, token_type_ids=None)`. All three have the shape (batch, time). No
    token sees the places where the mask is 0, and the mask takes no memory of time × time. A model with a head also
    takes `labels`, and then returns the loss.

    Attributes:
        context: The most tokens that it takes.
        pooler: Of a model without a head: `model.pooler(hidden)` gives the `pooler_output` of `transformers`. It is
            `None` if the file has no pooler.
    """

    context: int  # the most tokens that it takes
    _ending: str  # of transformers' class

    @classmethod
    def _with_head(cls, config: Config, relabelled: bool) -> type[Savable]:
        if relabelled:
            return TokenClassifier if architecture_of(config).endswith(TokenClassifier._ending) else SequenceClassifier
        own = _family(config)
        # The two RoBERTas are one model, and some files name the other's class.
        names = dict.fromkeys(x.name for x in (own, *FAMILIES.values()) if x.body == own.body)
        kinds = Bert, MaskedLM, SequenceClassifier, TokenClassifier
        return chosen(config, {name + kind._ending: kind for name in names for kind in kinds})

    def _describe(self, body: _Body) -> None:
        self._family, self.context = body._family, body.embeddings.context
        self._architecture, self._body = self._family.name + self._ending, self._family.body

    def _add_body(self, config: Config) -> _Body:
        self._describe(body := _Body(config))
        setattr(self, self._body, body)
        return body


class Bert(_Body, TextEncoder):
    """Without a head: its result is the last hidden states."""

    _ending = "Model"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._describe(self)
        self.pooler = None if self._family.distilled else Pooler(self._form.width, self._form.width)


class MaskedLM(TextEncoder):
    """Its result is (batch, time, vocabulary) logits."""

    _ending = "ForMaskedLM"

    def __init__(self, config: Config) -> None:
        body = self._add_body(config)
        form, table, (dense, norm, self._output) = body._form, body.embeddings.word_embeddings, self._family.masked
        self._activation = gelu if self._family.roberta else form.activation
        output = nn.Linear(form.width, table.num_embeddings)
        if config.flag("tie_word_embeddings", True):
            output.weight = table.weight
        # But in DistilBERT, the output layer's bias also stands beside the layer, and is stored under that name.
        self._bias = f"{self._output}.bias".replace(".decoder", "")
        if not self._family.distilled:
            place(self, self._bias, output.bias)
        place(self, dense, nn.Linear(form.width, form.width))
        place(self, norm, nn.LayerNorm(form.width, form.eps))
        place(self, self._output, output, adapted=False)

    def forward(
        self, input_ids: Operand, attention_mask: Operand = None, token_type_ids: Operand = None, labels: Operand = None
    ) -> Tensor:
        dense, norm, output = (at(self, path) for path in self._family.masked)
        x = at(self, self._body)(input_ids, attention_mask, token_type_ids)
        logits = output(norm(self._activation(dense(x))))
        return logits if labels is None else cross_entropy(logits, labels)

    def _own_names(self, found: Mapping[str, files.Stored]) -> dict[str, files.Stored]:
        """Where an untied head has both biases, transformers uses the layer's."""
        stored, body = super()._own_names(found), at(self, self._body)
        untied = at(self, self._output).weight is not body.embeddings.word_embeddings.weight
        return stored | {self._bias: stored[own]} if untied and (own := f"{self._output}.bias") in stored else stored

    def _as_stored(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        untied = f"{self._output}.weight" in weights
        return weights | {f"{self._output}.bias": weights[self._bias]} if untied else weights


class SequenceClassifier(TextEncoder, Classifier):
    """Its result is (batch, classes) logits."""

    _ending, _task = "ForSequenceClassification", "SEQ_CLS"

    def __init__(self, config: Config) -> None:
        form = self._add_body(config)._form
        self._add_head(config, form.width, *self._family.classifier)
        key, usual = (
            ("seq_classif_dropout", 0.2) if self._family.distilled else ("classifier_dropout", form.mlp_dropout)
        )
        self._dropout = config.probability(key, usual)

    def forward(
        self, input_ids: Operand, attention_mask: Operand = None, token_type_ids: Operand = None, labels: Operand = None
    ) -> Tensor:
        family, (dense, output) = self._family, (at(self, path) for path in self._head)
        x = at(self, self._body)._hidden(input_ids, attention_mask, token_type_ids, first_only=True)[:, 0]
        x = dense(dropout(x, self._dropout) if family.roberta else x)
        return self._result(output(dropout(relu(x) if family.distilled else tanh(x), self._dropout)), labels)


class TokenClassifier(TextEncoder, Classifier):
    """Its result is (batch, time, classes) logits."""

    _ending, _task = "ForTokenClassification", "TOKEN_CLS"

    def __init__(self, config: Config) -> None:
        form = self._add_body(config)._form
        self._add_head(config, form.width, "classifier")
        self._dropout = config.probability(
            "dropout" if self._family.distilled else "classifier_dropout", form.mlp_dropout
        )

    def forward(
        self, input_ids: Operand, attention_mask: Operand = None, token_type_ids: Operand = None, labels: Operand = None
    ) -> Tensor:
        x = at(self, self._body)(input_ids, attention_mask, token_type_ids)
        logits = self.classifier(dropout(x, self._dropout))
        return logits if labels is None else cross_entropy(logits, labels)
