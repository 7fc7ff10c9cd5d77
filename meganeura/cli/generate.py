"""Continue a text with a trained or a pretrained model."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import models, nn
from ..errors import UsageError
from ..models.language import LanguageModel
from ..nn import adapter_files
from ..pipeline.settings import PRECISIONS
from ..train.fit.folder import find_checkpoint, put_weights
from .language import KEY, build_model, pretrained, vocabulary_of
from .settings import DEVICES, HELD


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a run's folder or checkpoint, or a pretrained model's folder or Hugging Face name"
    )
    parser.add_argument("--prompt", help="the text to continue; for a model without a vocabulary, token ids")
    parser.add_argument("--tokens", type=int, default=200, help="the most to write (default: 200)")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest token (default: the model's, or 0.8)")
    parser.add_argument("--top-k", type=int, help="draw only among so many likeliest")
    parser.add_argument("--top-p", type=float, help="draw only among the likeliest that reach this probability")
    parser.add_argument("--adapter", metavar="FOLDER", help="LoRA weights to add to a pretrained model")
    parser.add_argument("--base-dtype", choices=HELD, default="float32", help="to hold a pretrained model's weights in")
    parser.add_argument("--seed", type=int, default=0, help="of the draws (default: 0)")
    parser.add_argument("--device", default="auto", help=DEVICES)
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")


def _load(name: str, adapter: str | None, dtype: str = "float32") -> tuple[LanguageModel, Any]:
    if Path(name, adapter_files.CONFIG).exists() and not Path(name, "config.json").exists():
        raise UsageError(f"{name} holds only an adapter; name its base model, and pass this folder as --adapter")
    if Path(name).is_file() or (Path(name).is_dir() and not Path(name, "config.json").exists()):
        saved = find_checkpoint(name)
        if (settings := saved.header.get("run", {}).get("config", {}).get(KEY)) is None:
            raise UsageError(f"{name} was not made by `meganeura train`; build its model and use mn.load_weights")
        put_weights(model := build_model(settings), saved, name, averaged=False)
        vocabulary = vocabulary_of(settings)
        if settings["lora"]:
            nn.merge_lora(model)
    else:
        model, vocabulary = pretrained(name, dtype), models.load_tokenizer(name)
    if adapter:
        nn.load_lora(model, adapter)
        nn.merge_lora(model)
    return model, vocabulary


def _texts(vocabulary: Any, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
    """What each id adds to the text. A character may take several ids, and a word's space may depend on the last."""
    recent = prompt[-8:]
    shown = vocabulary.decode(recent)
    for token in (x for x in ids if x < len(vocabulary)):  # an embedding may be padded past the vocabulary
        if not (text := vocabulary.decode(recent := [*recent, token])).endswith("\ufffd"):
            yield text[len(shown) :]
            shown = vocabulary.decode(recent := recent[-8:])
    yield vocabulary.decode(recent)[len(shown) :]


def run(arguments: argparse.Namespace) -> None:
    model, vocabulary = _load(arguments.model, arguments.adapter, arguments.base_dtype)
    text, end = arguments.prompt or "", getattr(vocabulary, "end_of_text", None)
    if vocabulary is None and not all(word.isdecimal() for word in text.split()):
        raise UsageError("the model was trained on shards without a tokenizer, so the prompt must be token ids")
    prompt = list(map(int, text.split() if vocabulary is None else vocabulary.encode(text))) or [end or 0]
    given = {
        name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed", "device", "precision")
    }
    drawing = {name: x for name, x in given.items() if x is not None}
    drawing.setdefault("temperature", model._generation.temperature(0.8))
    ids = model.stream(prompt, arguments.tokens, stop={*model.end_ids, *([] if end is None else [end])}, **drawing)
    print(text, end="")
    for piece in (f" {token}" for token in ids) if vocabulary is None else _texts(vocabulary, prompt, ids):
        print(piece, end="", flush=True)
    print()
