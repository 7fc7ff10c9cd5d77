"""A pretrained model's tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..data.text import decoded, row_of_ids
from ..errors import UsageError
from ..formats import files
from ..resources import extra, refuse_other_versions
from . import tokenizer_settings
from .chat_template import Answer, ChatTemplate
from .gguf.reading import source_of
from .source import CONFIG

_TOKENIZER, _NAMING_TOKENS = "tokenizer.json", ("tokenizer_config.json", "special_tokens_map.json", CONFIG)
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")  # for clean_up_tokenization_spaces


class Tokenizer:
    """Turns text into token ids and back. `len()` gives the number of tokens.

    It encodes one text at a time. For pairs of texts, or to align tokens with words, use the tokenizer of
    `transformers`, which needs no PyTorch either.

    Attributes:
        end_of_text: The id that ends a document, or `None`.
    """

    # As in transformers, for `data.Texts`.
    pad_token_id: int | None = None
    model_max_length: int | None = None
    _template = ChatTemplate({}, {})

    def __init__(self, inner: Any, end_of_text: int | None, tidies: bool) -> None:
        self._inner, self.end_of_text, self._tidies = inner, end_of_text, tidies
        self._size = max(inner.get_vocab().values(), default=-1) + 1

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of `text` as an int32 array, with the special tokens that the model expects around a text."""
        if not isinstance(text, str):
            raise UsageError(f"encode takes a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"encode: the text is not valid Unicode: {error}") from None
        # Unlike encode, this does not work out where each token lies in the text.
        return np.array(self._inner.encode_batch_fast([text])[0].ids, np.int32)

    def chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False, **variables: Any
    ) -> np.ndarray:
        """Returns the ids of a chat in the model's chat template, as `apply_chat_template` of `transformers` does.

        A base model often has no template. In that case, load the tokenizer of its chat model. The name of a special
        token in a message becomes that token.

        The template is code from the model's publisher, so it runs in Jinja's sandbox. There it reaches no files and
        none of your objects, but its time and memory are not limited. If it refuses a chat, the error gives its reason.

        Args:
            messages: A list of dicts, each with a "role" and a "content".
            add_generation_prompt: Adds the start of the assistant's turn, so that the model answers next.
            variables: Further keywords for the template, such as `tools=[...]` or `enable_thinking=False`.
        """
        text = self._chat_template().text(messages, bool(add_generation_prompt), variables)
        return np.array(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)

    def _chat_template(self) -> ChatTemplate:
        if not self._template.sources:
            raise UsageError(
                "the tokenizer has no chat template; take the model that was tuned for chats, whose name often ends in "
                '"Instruct", or that model\'s tokenizer'
            )
        return self._template

    @cached_property
    def _added(self) -> dict[int, bool]:
        """The tokens that were added to the vocabulary, and whether each is special."""
        return {number: token.special for number, token in self._inner.get_added_tokens_decoder().items()}

    def _taught(self, messages: Any, turns: list[int], tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """A chat's ids, and which of them are those turns' answers, up to the token that ends each."""
        text, answers = self._chat_template().answers(messages, turns, {"tools": tools})
        encoding = self._inner.encode(text, add_special_tokens=False)
        ids, (starts, stops) = encoding.ids, np.reshape(encoding.offsets, (-1, 2)).T

        def added_at(place: int) -> bool | None:
            token = encoding.char_to_token(max(place, 0))
            return None if token is None else self._added.get(ids[token])

        def end(answer: Answer) -> int:
            last, following = len(text[: answer.stop].rstrip()) - 1, len(text) - len(text[answer.stop :].lstrip())
            if answer.closed:  # without the line break after the end token, which a model never gets to write
                return answer.stop if added_at(last) is None else last + 1
            ended = last >= answer.start and added_at(last)
            return answer.stop if ended or added_at(following) is None else following + 1

        learned = np.zeros(len(ids), bool)
        for answer in answers:
            learned |= (stops > answer.start) & (starts < end(answer))
        return np.array(ids, np.int32), learned

    def _ends_of_turn(self) -> list[int]:
        """The token with which the template ends an answer, if it has one."""
        ids, learned = self._taught([{"role": role, "content": "a"} for role in ("user", "assistant")], [1])
        answer = ids[learned].tolist()
        closing = takewhile(lambda x: x in self._added or not self.decode([x]).strip(), reversed(answer))
        return [x for x in closing if x in self._added][-1:]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of a row of `ids`, with any special tokens. An incomplete character becomes U+FFFD."""
        text = self._inner.decode(row_of_ids(ids, len(self)), skip_special_tokens=False)
        for spaced in _SPACED if self._tidies else ():
            text = text.replace(spaced, spaced.strip())
        return text


def _special_id(folder: Path, inner: Any, key: str) -> int | None:
    for values in (files.read_json(folder / name) for name in _NAMING_TOKENS if (folder / name).exists()):
        token, ids = values.get(key), values.get(f"{key}_id")
        token = token.get("content") if isinstance(token, dict) else token
        first = ids[0] if isinstance(ids, list) and ids else ids
        if type(found := inner.token_to_id(token) if isinstance(token, str) else first) is int and found >= 0:
            return found
    return None


def load_tokenizer(name_or_folder: files.Folder, *, revision: str | None = None) -> Tokenizer:
    """Loads a model's `Tokenizer`. `name_or_folder` and `revision` are as for `models.from_pretrained`."""
    tokenizers, source = extra("tokenizers", "hub"), source_of(name_or_folder, revision, needs_tokenizer=True)
    refuse_other_versions("tokenizers", "hub")
    folder = source.fetch([_TOKENIZER, *tokenizer_settings.FILES])
    if not (folder / _TOKENIZER).exists():
        raise UsageError(f"{source.name} has no {_TOKENIZER}; saving its tokenizer with transformers writes one")
    text = decoded(folder / _TOKENIZER)
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise UsageError(f"{folder / _TOKENIZER} is not a tokenizer: {error}") from None
    inner.no_truncation()
    inner.no_padding()
    tidies = tokenizer_settings.apply(inner, folder)
    tokenizer = Tokenizer(inner, _special_id(folder, inner, "eos_token"), tidies)
    tokenizer.pad_token_id = _special_id(folder, inner, "pad_token")
    tokenizer.model_max_length = tokenizer_settings.longest(folder)
    tokenizer._template = tokenizer_settings.chat_template(inner, folder)
    return tokenizer
