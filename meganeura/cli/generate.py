"""Continue a text, or chat, with a trained or a pretrained model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import models, nn
from ..errors import UsageError
from ..ir.blocks import BlockFormat
from ..models.language import LanguageModel
from ..models.tokenizer import Tokenizer
from ..nn import adapter_files
from ..pipeline.settings import PRECISIONS
from ..train.fit.folder import find_checkpoint, put_weights
from .language import KEY, build_model, pretrained, vocabulary_of
from .settings import BLOCKS, DEVICES, HELD, SETTINGS

_PASSED_ON = "temperature", "top_k", "top_p", "repetition_penalty", "seed", "device", "precision"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a run's folder or checkpoint, or a pretrained model's folder, GGUF file or Hugging Face name"
    )
    parser.add_argument("--prompt", help="the text to continue; for a model without a vocabulary, token ids")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="answer the prompt as a message, or without one each line of the input (default: for a run on chats)",
    )
    parser.add_argument("--system", metavar="TEXT", help="a chat's system message")
    parser.add_argument("--tokens", type=int, default=200, help="the most tokens to write (default: 200)")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token (default: the model's, or 0.8)")
    parser.add_argument("--top-k", type=int, help="draw only among so many likeliest")
    parser.add_argument("--top-p", type=float, help="draw only among the likeliest that reach this probability")
    parser.add_argument("--repetition-penalty", type=float, help="above 1, makes tokens that came already less likely")
    parser.add_argument("--adapter", metavar="FOLDER", help="LoRA weights to add to a pretrained model")
    parser.add_argument("--base-dtype", choices=HELD, default="float32", help="the type to hold pretrained weights in")
    parser.add_argument("--quantize", choices=BLOCKS, help="hold a pretrained model's linear layers in 8 or 4 bits")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the draws (default: 0)")
    parser.add_argument("--device", default="auto", help=DEVICES)
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help=SETTINGS["precision"].help)


def _load(
    name: str, adapter: str | None, dtype: str = "float32", quantize: str | None = None
) -> tuple[LanguageModel, Any, bool]:
    """The model, its vocabulary, and whether it is of a run on chats."""
    path, settings = Path(name), {}
    if (path / adapter_files.CONFIG).exists() and not (path / "config.json").exists():
        raise UsageError(f"{name} holds only an adapter; name its base model, and pass this folder as --adapter")
    if (path.is_file() and path.suffix.lower() != ".gguf") or (path.is_dir() and not (path / "config.json").exists()):
        saved = find_checkpoint(name)
        if (settings := saved.header.get("run", {}).get("config", {}).get(KEY)) is None:
            raise UsageError(f"{name} was not made by `meganeura train`; build its model and use mn.load_weights")
        if quantize and quantize != settings.get("quantize"):
            raise UsageError(f"--quantize is for a pretrained model, such as {path / 'model'}, not for a run")
        put_weights(model := build_model(settings), saved, name, averaged=False)
        vocabulary = vocabulary_of(settings)
    else:
        model, vocabulary = pretrained(name, dtype, quantize), models.load_tokenizer(name)
    if adapter:
        nn.load_lora(nn.merge_lora(model) if settings.get("lora") else model, adapter)
    in_blocks = any(isinstance(x._variable.stored, BlockFormat) for x in model.parameters())
    if (adapter or settings.get("lora")) and not in_blocks:  # merging would turn blocks into floats
        nn.merge_lora(model)
    return model, vocabulary, settings.get("chats", False)


def _texts(vocabulary: Any, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
    """What each id adds to the text. A character may take several ids, and a word's space may depend on the last."""
    recent = prompt[-8:]
    shown = vocabulary.decode(recent)
    for token in (x for x in ids if x < len(vocabulary)):  # an embedding may be padded past the vocabulary
        if not (text := vocabulary.decode(recent := [*recent, token])).endswith("\ufffd"):
            yield text[len(shown) :]
            shown = vocabulary.decode(recent := recent[-8:])
    yield vocabulary.decode(recent)[len(shown) :]


def _stream(
    model: LanguageModel, prompt: list[int], ends: list[int | None], arguments: argparse.Namespace
) -> Iterator[int]:
    drawing = {name: x for name in _PASSED_ON if (x := getattr(arguments, name)) is not None}
    drawing.setdefault("temperature", model._generation.temperature(0.8))
    stop = {*model.end_ids, *(x for x in ends if x is not None)}
    return model.stream(prompt, arguments.tokens, stop=stop, **drawing)


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)


def _questions() -> Iterator[str]:
    """A line each, until the input ends."""
    with suppress(EOFError):
        while True:
            if line := input("> " * sys.stdin.isatty()).strip():
                yield line


def _chat(model: LanguageModel, tokenizer: Any, arguments: argparse.Namespace) -> None:
    if not isinstance(tokenizer, Tokenizer):
        raise UsageError("--chat needs a model whose tokenizer has a chat template")
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    ends = [tokenizer.end_of_text, *tokenizer._ends_of_turn()]
    for question in _questions() if arguments.prompt is None else [arguments.prompt]:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.chat(messages, add_generation_prompt=True).tolist()
        answer = _show(_texts(tokenizer, [], _stream(model, prompt, ends, arguments)))
        messages.append({"role": "assistant", "content": answer})


def _continue(model: LanguageModel, vocabulary: Any, arguments: argparse.Namespace) -> None:
    text, end = arguments.prompt or "", getattr(vocabulary, "end_of_text", None)
    if vocabulary is None and not all(word.isdecimal() for word in text.split()):
        raise UsageError("the model was trained on shards without a tokenizer, so the prompt must be token ids")
    prompt = list(map(int, text.split() if vocabulary is None else vocabulary.encode(text))) or [end or 0]
    ids = _stream(model, prompt, [end], arguments)
    print(text, end="")
    _show((f" {token}" for token in ids) if vocabulary is None else _texts(vocabulary, prompt, ids))


def run(arguments: argparse.Namespace) -> None:
    if arguments.chat is False and arguments.system is not None:
        raise UsageError("--system is for a chat")
    model, vocabulary, of_chats = _load(arguments.model, arguments.adapter, arguments.base_dtype, arguments.quantize)
    chatting = (of_chats or arguments.system is not None) if arguments.chat is None else arguments.chat
    (_chat if chatting else _continue)(model, vocabulary, arguments)
