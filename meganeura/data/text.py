"""Text for character-level language models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import RangeError, UsageError
from ..formats.files import as_path, reading
from ..ir.types import INT32, as_array, as_numeric
from ..ops.arguments import integer


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """Reads the text file at `path` in that `encoding`. It drops a byte-order mark, and makes all line ends `\\n`."""
    return decoded(path, encoding, "encoding=")


def decoded(path: str | os.PathLike[str], encoding: str = "utf-8", option: str = "") -> str:
    """As `read_text`. `option` is how the user can name another encoding, if there is a way."""
    try:
        with reading(path := as_path(path, "file")):
            return path.read_text(encoding=encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        advice = "save it as UTF-8" + f", or pass {option}" * bool(option)
        raise UsageError(f"{path} is not in the encoding {encoding} ({error}); {advice}") from None
    except LookupError:
        raise UsageError(f"cannot read {path}: {encoding!r} is not a text encoding") from None


def row_of_ids(ids: Iterable[int], vocabulary: int) -> list[int]:
    """What a `decode` was given, checked."""
    row = as_array((list(ids) or np.zeros(0, int)) if np.iterable(ids) else ids, "ids", INT32)
    if row.ndim != 1:
        raise UsageError(f"decode takes one row of ids, not shape {row.shape}")
    for bad in row[(row < 0) | (row >= vocabulary)][:1]:
        raise RangeError(f"decode: the id {bad} is outside the range 0 to {vocabulary - 1}")
    return row.tolist()


class Characters:
    """A tokenizer with one token for each character that occurs in `text`. `len()` gives their number.

    Attributes:
        symbols: The characters as a string, in the order of their ids, which is sorted.
    """

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise UsageError(f"Characters takes a text as a string, such as read_text's, not {type(text).__name__}")
        self.symbols = "".join(sorted(set(text)))
        self._ids = {symbol: i for i, symbol in enumerate(self.symbols)}

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of the characters of `text`, as an int32 array. An unknown character is an error."""
        if not isinstance(text, Sized):
            raise UsageError(f"encode takes a string, not {type(text).__name__}")
        try:
            return np.fromiter(map(self._ids.__getitem__, text), np.int32, len(text))
        except KeyError as error:
            raise UsageError(f"the character {error} is not in the text that the vocabulary was made from") from None

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of a row of `ids`."""
        return "".join(self.symbols[i] for i in row_of_ids(ids, len(self)))


def windows(tokens: Any, length: int, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Cuts one long row of `tokens` into inputs and next-token targets for a language model.

    It returns two arrays with rows of `length` tokens, which `mn.fit` takes as its data. A row starts at every
    `stride`-th token. The arrays are views, so they take no memory.
    """
    ids = as_numeric(tokens, "tokens")
    if ids.ndim != 1 or len(ids) <= integer("windows", "length", length, 1):
        raise UsageError(f"windows of {length} need a row of at least {length + 1} tokens, but got shape {ids.shape}")
    runs = sliding_window_view(ids, length + 1)[:: integer("windows", "stride", stride, 1)]
    return runs[:, :-1], runs[:, 1:]
