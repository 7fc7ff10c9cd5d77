"""What the encoders of text and images share: a body that comes with one of several heads, or with none."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from .. import nn
from ..errors import UsageError
from ..formats import files
from ..formats.config import Config
from ..nn import init
from ..ops import Tensor
from ..ops.core import Operand, tensor
from ..ops.elementwise import tanh
from ..ops.losses import binary_cross_entropy, cross_entropy, mse_loss
from .blocks import at, place
from .saving import Savable, architecture_of

# The starts of the weights' names in transformers' heads. A file may have several, of which a model needs one.
_HEADS = ("pooler.", "classifier.", "pre_classifier.", "qa_outputs.", "cls.", "lm_head.", "vocab_")
_PROBLEMS = ("single_label_classification", "multi_label_classification", "regression")


def chosen(config: Config, heads: Mapping[str, type[Savable]]) -> type[Savable]:
    """The model that the config's `architectures` names; without one, the first."""
    if (name := architecture_of(config) or next(iter(heads))) not in heads:
        problem = f"meganeura implements only {', '.join(heads)}. Pass num_labels=, or architectures=[one of those]"
        raise config.error("architectures", problem)
    return heads[name]


class Pooler(nn.Module):
    """Maps (batch, time, width) hidden states to transformers' `pooler_output`."""

    _unadapted = ("dense",)

    def __init__(self, width: int, outputs: int) -> None:
        self.dense = nn.Linear(width, outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        return tanh(self.dense(hidden[:, 0]))


class Encoder(Savable):
    _derived = ("embeddings.position_ids", "embeddings.token_type_ids")
    pooler: Pooler | None  # of a model without a head

    def _renamed(self, name: str) -> str:
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def _own_names(self, found: Mapping[str, files.Stored]) -> dict[str, files.Stored]:
        """A file with a head serves a model without one, and the other way round."""
        own, stored = self._named_state(), {}
        for given, x in found.items():
            short = self._renamed(given).removeprefix(f"{self._body}.")
            name = next((name for name in (f"{self._body}.{short}", short) if name in own), None)
            if name or not (short.startswith(_HEADS) or short.endswith(self._derived)):
                stored[name or given] = x
        return stored

    def _leave_out(self, stored: Container[str]) -> None:
        if "pooler" in vars(self) and "pooler.dense.weight" not in stored:
            self.pooler = None


class Labelled(Savable):
    """A pretrained model with a logit for each class: a classifier of texts, tokens or images.

    If it is called with `labels=`, it returns the loss that `transformers` would. That is the cross-entropy, without
    the labels that are −100. A classifier of whole texts or images takes the mean squared error if it has one class,
    and the binary cross-entropy if the labels are floats. `problem_type` in its config overrides that.

    So `mn.fit(model, loader)` trains on the batches of a Hugging Face collator as they are. Metrics need the logits, so
    for those pass `loss=`.
    """

    def _read_classes(self, config: Config) -> int:
        self._named = named = config.section("id2label").values
        self._classes = config.size("num_labels", len(named) or 2)
        if len(named) not in (0, self._classes):
            raise config.error("num_labels", f"id2label names {len(named)} classes")
        self._problem = config.get("problem_type") and config.choice("problem_type", _PROBLEMS)
        return self._classes

    def _result(self, logits: Tensor, labels: Operand) -> Tensor:
        """With labels, the loss that transformers would choose for them."""
        if labels is None:
            return logits
        labels = tensor(labels)
        if self._problem == "regression" or (self._problem is None and self._classes == 1):
            return mse_loss(logits[:, 0] if labels.ndim == self._classes == 1 else logits, labels)
        several = self._problem == "multi_label_classification" if self._problem else labels.dtype.is_float
        return (binary_cross_entropy if several else cross_entropy)(logits, labels)

    @property
    def _class_names(self) -> list[str]:
        """`fit` compares a data set's with these."""
        return [str(self._named.get(str(i), f"LABEL_{i}")) for i in range(self._classes)]

    @property
    def labels(self) -> list[str]:
        """The names of the classes, in the order of the logits. They come from the config's `id2label`."""
        if odd := self._named.keys() - map(str, range(self._classes)):
            raise UsageError(f"id2label must number the classes from 0 to {self._classes - 1}, but has {min(odd)!r}")
        return self._class_names

    def _settings(self) -> dict[str, Any]:
        """transformers does not derive one of the two tables from the other."""
        return {"label2id": {str(x): int(i) for i, x in self._named.items() if i.isdecimal()}} if self._named else {}


class Classifier(Encoder, Labelled):
    classifier: nn.Module

    def _add_head(self, config: Config, width: int, *paths: str) -> None:
        """Linear layers, the last of which gives the logits."""
        classes, self._head = self._read_classes(config), paths
        self._spread = config.number("initializer_range", 0.02)
        self._trained_whole = tuple(path.partition(".")[0] for path in paths if not path.startswith(f"{self._body}."))
        for path in paths:
            place(self, path, nn.Linear(width, classes if path == paths[-1] else width), adapted=False)

    def _new_head(self, stored: Container[str]) -> tuple[str, ...]:
        new = [path for path in self._head if path == self._head[-1] or f"{path}.weight" not in stored]
        for layer in (at(self, path) for path in new):
            layer.weight = init.normal(layer.weight.shape, self._spread)
            layer.bias = nn.Parameter(np.zeros(layer.bias.shape), decay=False)
        self._trained_whole += tuple(new)
        return tuple(f"{path}." for path in new)
