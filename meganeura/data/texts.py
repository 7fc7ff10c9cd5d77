"""Texts with labels, for a model that reads token ids under an attention mask."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from ..errors import UsageError
from ..ir.types import INT32, as_array, as_numeric, not_finite
from ..ops.arguments import integer, is_several
from .classes import numbered
from .lengths import IGNORED, ByLength

_INPUTS = "input_ids", "attention_mask"


def _column(values: Any, what: str) -> list[Any]:
    if not is_several(values) or isinstance(values, Mapping | set | bytes) or hasattr(values, "columns"):
        raise UsageError(f"Texts: {what} must be a list or one column of a table, not {type(values).__name__}")
    return list(values)


def _encoded(texts: Sequence[Any], tokenizer: Any) -> list[np.ndarray]:
    if isinstance(tokenizer, str) or not hasattr(tokenizer, "encode"):
        raise UsageError(f"Texts needs a tokenizer, such as models.load_tokenizer gives, not {tokenizer!r:.60}")
    rows = []
    for i, text in enumerate(texts):
        if not isinstance(text, str):
            raise UsageError(f"texts[{i}] must be a string, not {text!r:.60}")
        if not len(ids := tokenizer.encode(text)):
            raise UsageError(f"texts[{i}] has no tokens")
        rows.append(as_array(ids, f"the ids of texts[{i}]", INT32))
    return rows


def _cuts(rows: Sequence[np.ndarray], tokenizer: Any, max_length: int | None) -> dict[int, np.ndarray]:
    """For each row that is too long, the positions that stay. A token such as BERT's [SEP] still ends it."""
    limit = getattr(tokenizer, "model_max_length", None) if max_length is None else max_length
    if limit is None or not (long := [i for i, row in enumerate(rows) if len(row) > limit]):
        return {}
    if max_length is None:
        message = f"{len(long):,} of {len(rows):,} texts are cut to the {limit:,} tokens that the model can read"
        warnings.warn(f"{message}; pass max_length= to choose a length", RuntimeWarning, stacklevel=3)
    frame, example = list(tokenizer.encode("")), rows[long[0]].tolist()
    integer("Texts", "max_length", limit, len(frame) + 1)
    ending = next((len(frame) - i for i, (x, y) in enumerate(zip(frame, example)) if x != y), 0)
    return {i: np.r_[: limit - ending, len(rows[i]) - ending : len(rows[i])] for i in long}


class Texts(ByLength):
    """A data set of texts with labels, for text classification, regression or token classification.

    A batch is a dict of `input_ids`, `attention_mask` and `labels`, padded at the end. So with `loss=`, the model is
    called as `model(input_ids, attention_mask)`.

    Args:
        texts: The strings.
        labels: For each text a number, the name of a class, a row of numbers, or a row with a class for each token.
            `None` gives only the inputs, as for `mn.predict`.
        tokenizer: One from `models.load_tokenizer` or from `transformers`, or any object with `.encode`.
        max_length: Cuts longer texts to so many tokens, but keeps an end token such as BERT's `[SEP]`. By default it is
            the tokenizer's `model_max_length`, and a warning counts the texts that are cut.
        lengths: As for `data.Padded`.
        classes: The names of the classes, in the order of their numbers. By default they are sorted. `mn.fit` refuses a
            validation set or a pretrained classifier that numbers them differently.

    Attributes:
        classes: Those names, or `None` if the labels are numbers.
    """

    _named = True

    def __init__(
        self,
        texts: Iterable[str],
        labels: Iterable[Any] | None,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        lengths: Iterable[int] | None = None,
        classes: Iterable[str] | None = None,
    ) -> None:
        max_length = None if max_length is None else integer("Texts", "max_length", max_length, 1)
        texts, labels = _column(texts, "texts"), None if labels is None else _column(labels, "labels")
        if not texts or (labels is not None and len(labels) != len(texts)):
            found = f"{len(texts):,} texts and {len(labels or ()):,} labels"
            raise UsageError(f"Texts needs at least one text, and a label for each, but got {found}")
        self._rows, self._pad = _encoded(texts, tokenizer), getattr(tokenizer, "pad_token_id", None) or 0
        self._labels = None if labels is None else self._checked(labels, classes)
        self._has_target = labels is not None
        for i, kept in _cuts(self._rows, tokenizer, max_length).items():
            self._rows[i] = self._rows[i][kept]
            if isinstance(self._labels, list):
                self._labels[i] = self._labels[i][kept]
        super().__init__([len(row) for row in self._rows], lengths, "texts")

    def _checked(self, labels: list[Any], classes: Iterable[str] | None) -> np.ndarray | list[np.ndarray]:
        """One array, or a list if there are labels for each token."""
        if classes is not None or any(isinstance(x, str) for x in labels):
            for i in (i for i, x in enumerate(labels) if not isinstance(x, str)):
                raise UsageError(f"labels[{i}] must be the name of a class, not {labels[i]!r:.60}")
            self.classes, numbers = numbered(labels, classes)
            return numbers
        sizes = [len(x) if isinstance(x, Sized) and is_several(x) else None for x in labels]
        unlike = [i for i, row in enumerate(self._rows) if sizes[i] != len(row)]
        if len(set(sizes)) > 1 and None not in sizes:
            for i in unlike:
                raise UsageError(f"texts[{i}] has {len(self._rows[i])} tokens, but labels[{i}] has {sizes[i]} labels")
            return [as_array(row, f"labels[{i}]", INT32) for i, row in enumerate(labels)]
        array = as_numeric(labels, "labels")
        if array.dtype.kind == "f" and (flaw := not_finite(array)):
            raise UsageError(f"labels holds {flaw}")
        return list(array) if not unlike and array.dtype.kind == "i" and array.ndim == 2 else array

    def __getitem__(self, numbers: np.ndarray) -> Any:
        rows = [self._rows[i] for i in np.ravel(numbers)]
        arrays = [self._padded(numbers, rows, self._pad), self._padded(numbers, map(np.ones_like, rows), 0)]
        if isinstance(self._labels, list):
            arrays.append(self._padded(numbers, (self._labels[i] for i in np.ravel(numbers)), IGNORED))
        elif self._labels is not None:
            arrays.append(self._labels[numbers])
        return dict(zip((*_INPUTS, "labels"), arrays)) if self._named else tuple(arrays)

    def _for_inputs(self, names: Sequence[str]) -> Texts:
        """A model that has other names for them gets the arrays by position."""
        suited = copy.copy(self)
        suited._named = len(names) < len(_INPUTS) or set(_INPUTS) <= set(names)
        return suited
