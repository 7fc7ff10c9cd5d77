"""Chats as a data set, with the loss on the assistant's turns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..ops.arguments import integer
from .conversations import conversation, records
from .lengths import IGNORED
from .padded import Padded
from .text import decoded


class Chat(NamedTuple):
    place: str  # for errors
    ids: np.ndarray
    labels: np.ndarray


def _records(source: Any, encoding: str, option: str) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        return records(decoded(source, encoding, option), os.fspath(source))
    if isinstance(source, Mapping | bytes) or not np.iterable(source):
        raise UsageError(f"Chats takes a file's path or a list of chats, not {type(source).__name__}")
    return ((f"chats[{i}]", record) for i, record in enumerate(source))


def read_chats(source: Any, tokenizer: Any, encoding: str, option: str) -> list[Chat]:
    """`option` is how the user names another encoding."""
    if not hasattr(tokenizer, "_taught"):
        raise UsageError(f"Chats needs a tokenizer from models.load_tokenizer, not {type(tokenizer).__name__}")
    tokenizer._chat_template()  # the lack of one is no line's fault
    chats = []
    for place, record in _records(source, encoding, option):
        try:
            ids, learned = tokenizer._taught(*conversation(record))
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
        if not learned[1:].any():
            raise UsageError(f"{place}: the model's chat template leaves no token of its answers")
        chats.append(Chat(place, ids, np.where(learned, ids, IGNORED)))
    if not chats:
        raise UsageError(f"there are no chats in {source if isinstance(source, str | os.PathLike) else 'the list'}")
    return chats


def cut_chats(chats: list[Chat], length: int) -> list[Chat]:
    """So that the model reads at most so many tokens of each. The last target is one more."""
    short = [Chat(place, ids[: length + 1], labels[: length + 1]) for place, ids, labels in chats]
    if not (kept := [chat for chat in short if (chat.labels[1:] != IGNORED).any()]):
        raise UsageError(f"no chat has an answer within its first {length} tokens")
    if long := [chat.place for chat in chats if len(chat.ids) > length + 1]:
        lost = f", and {len(chats) - len(kept)} of those are left out for lack of an answer" * (len(kept) < len(chats))
        warnings.warn(
            f"{len(long)} of {len(chats)} chats are cut to {length} tokens{lost}; the first is {long[0]}", stacklevel=3
        )
    return kept


class Chats(Padded):
    """A data set of chats, for instruction tuning with `loss=mn.cross_entropy`.

    Each chat is written in the model's own chat template. The model learns the assistant's answers, and the token that
    ends each, so it also learns to stop. All other targets are −100.

    Args:
        source: The path of a JSON Lines or JSON file, or a list of chats such as `{"messages": [...]}`. [Several
            layouts](files.md#chats) are read.
        tokenizer: From `models.load_tokenizer`, with a chat template.
        max_length: Cuts longer chats to so many tokens, and leaves out those that then have no answer. A warning counts
            both.
        lengths: As for `data.Padded`.
        encoding: That of the file.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[Any],
        tokenizer: Any,
        max_length: int | None = None,
        lengths: Iterable[int] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        limit = None if max_length is None else integer("Chats", "max_length", max_length, 1)
        chats = read_chats(source, tokenizer, encoding, "encoding=")
        chats = chats if limit is None else cut_chats(chats, limit)
        super().__init__([chat.ids for chat in chats], [chat.labels for chat in chats], lengths)
