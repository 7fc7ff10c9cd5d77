"""Train a GPT or a Mamba, or fine-tune a pretrained model, on text files, chats or token shards."""

from __future__ import annotations

import argparse
import json
import math
import sys
from typing import Any

import numpy as np

from .. import nn
from ..data.lengths import IGNORED
from ..errors import UsageError
from ..models.language import LanguageModel
from ..ops.losses import cross_entropy
from ..optim import AdamW, Muon, warmup_cosine
from ..train.fit import Callback, Run, TensorBoard, fit, load_weights
from ..train.fit.events import FILE, read_events
from ..train.fit.folder import Folder
from ..train.ranks import Ranks, world
from .corpus import Corpus, are_shards, read_corpus
from .language import KEY, build_model, vocabulary_of
from .settings import FOR_CHATS, SETTINGS, add_flags, given_settings
from .texts import are_chats

_LINES = 10  # of progress, in a run without validations
_SHAPE = ("model", "width", "layers", "heads")
_IDENTITY = (*_SHAPE, "from", "lora", "quantize", "tokenizer", "context", "characters", "validation_batches")
_OF_ONE_START = ("run_dir", "resume", "device", "threads", "distributed", "debug_nans")
_PASSED_ON = (
    *_OF_ONE_START,
    "batch_size",
    "accumulate",
    "steps",
    "checkpoint_every",
    "watch_tokens",
    "compare_with",
    "seed",
    "memory_limit",
    "precision",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings; flags override it")
    add_flags(parser)


class _Reporter(Callback):
    """Writes a sample at each validation, and a line where there is no progress bar."""

    def __init__(self, model: LanguageModel, corpus: Corpus, settings: dict[str, Any]) -> None:
        self._model, self._corpus, self._settings = model, corpus, settings
        self._vocabulary = vocabulary_of(settings) if settings["sample"] else None

    def on_start(self, run: Run) -> None:
        if run.trainer.rank == 0:
            where = run.trainer._settings.device.name + f", from step {run.step}" * bool(run.step)
            chats = f" of {len(self._corpus.training):,} chats and {self._settings['held_out']:,} that are held out"
            print(
                f"{self._model!r} on {self._corpus.tokens:,} tokens{chats * self._settings['chats']}, on {where}",
                flush=True,
            )

    def on_step(self, run: Run) -> None:
        if not self._corpus.held_out and run.step % math.ceil(self._settings["steps"] / _LINES) == 0:
            self._say(run, f"loss {run.loss:.4f}")

    def _say(self, run: Run, text: str) -> None:
        if run.trainer.rank == 0 and not sys.stderr.isatty():
            print(f"step {run.step}: {text}", flush=True)

    def on_validation(self, run: Run, figures: dict[str, float]) -> None:
        self._say(run, f"held-out loss {figures['loss']:.4f}")
        if run.trainer.rank == 0 and self._vocabulary and self._corpus.held_out:
            [inputs], [targets] = self._corpus.held_out[np.zeros(1, int)]
            prompt = inputs[: (targets != IGNORED).argmax() + 1 if self._settings["chats"] else 8]
            ids = self._model.generate(
                prompt, self._settings["sample"], temperature=0.8, device=self._settings["device"]
            )
            run.sample(self._vocabulary.decode([*prompt, *ids[ids < len(self._vocabulary)]]))


def _earlier(folder: Folder) -> dict[str, Any]:
    """The settings of the run's last start, which may have ended before it saved anything."""
    events = read_events(folder.path) if (folder.path / FILE).exists() else ()
    configs = [event.get("config", {}) for event in events if event["kind"] == "run_start"]
    if not configs and (saved := folder.newest()):
        configs = [saved.header["run"]["config"]]
    settings = {name: x for config in configs[-1:] for name, x in config.get(KEY, {}).items()}
    if settings:
        settings.setdefault("raw", True)  # a run from before this setting read any file as text
    # Without a checkpoint the run starts over, and what the data decided may be decided anew.
    dropped = _OF_ONE_START if folder.steps() else (*_OF_ONE_START, "held_out", "characters")
    return {name: x for name, x in settings.items() if name not in dropped}


def _refuse_unused(given: dict[str, Any], settings: dict[str, Any]) -> None:
    unused = {
        name: "does not apply to a pretrained model" for name in (*_SHAPE, "dropout", "vocabulary") if settings["from"]
    }
    unused |= {name: "does not apply to a Mamba" for name in ("heads", "dropout") if settings["model"] == "mamba"}
    if are_shards(settings["data"]):
        unused |= dict.fromkeys(("encoding", "raw"), "is for text, not shards")
    else:
        unused |= dict.fromkeys(("dtype", "vocabulary"), "is for shards, not text")
    unused |= {} if settings["from"] else {"lora": "adapts a pretrained model; name one with --from"}
    unused |= (
        {} if settings["lora"] else dict.fromkeys(("base_dtype", "quantize"), "is for the frozen weights under --lora")
    )
    unused |= {} if settings["chats"] else {"epochs": "is for chats; give steps"}
    unused |= {"epochs": "and steps say the same; give one of them"} if settings["chats"] and "steps" in given else {}
    unused |= {} if settings["validation_batches"] else {"patience": "needs validation_batches above 0"}
    unused |= {} if settings["watch_every"] else {"watch_tokens": "needs watch_every above 0"}
    unused |= {} if settings["compare_with"] else {"stop_behind": "needs another run; name one with --compare-with"}
    for name in sorted(unused.keys() & given.keys()):
        raise UsageError(f"{name} {unused[name]}")


def _fit_to_chats(settings: dict[str, Any], given: dict[str, Any], corpus: Corpus, ranks: int) -> None:
    epoch = -(-len(corpus.training) // (settings["batch_size"] * settings["accumulate"] * ranks))
    if "epochs" in given or not settings["steps"]:
        settings["steps"] = settings["epochs"] * epoch if settings["epochs"] else max(3 * epoch, 100)
    settings["validate_every"] = settings["validate_every"] or min(epoch, SETTINGS["validate_every"].default)
    if settings["patience"] and not corpus.held_out:
        raise UsageError(f"patience needs a validation, but {len(corpus.training)} chats are too few to hold any out")


def _check_length(model: LanguageModel, settings: dict[str, Any], corpus: Corpus) -> None:
    limit = f"{settings['from']} was made for {model.context}"
    if model.context and (settings["context"] or 0) > model.context:
        raise UsageError(f"context is {settings['context']}, but {limit}")
    if model.context and (chat := corpus.longest) and len(chat.ids) - 1 > model.context:
        raise UsageError(f"{chat.place}: it has {len(chat.ids)} tokens, but {limit}; pass --context to cut the chats")


def _optimizer(settings: dict[str, Any]) -> AdamW:
    usual = (3e-4 if settings["lora"] else 2e-5) if settings["from"] else 1e-3
    peak, steps = usual if settings["lr"] is None else settings["lr"], settings["steps"]
    rate = warmup_cosine(peak, steps // 20 if settings["warmup"] is None else settings["warmup"], steps, peak / 10)
    kind: Any = Muon if settings["optimizer"] == "muon" else AdamW
    return kind(rate, betas=(0.9, 0.99), weight_decay=settings["weight_decay"])


def run(arguments: argparse.Namespace) -> None:
    given = given_settings(arguments)
    ranks = world() if given.get("distributed") else Ranks()  # first, so that they hear if one lacks a file
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    folder = Folder((defaults | given)["run_dir"])
    own = [_earlier(folder), bool(folder.steps())] if given.get("resume") and ranks.rank == 0 else [{}, False]
    earlier, saved = json.loads(ranks.share(json.dumps(own).encode()))
    settings = defaults | earlier | given
    if not settings["data"]:
        lacking = f"{folder.path} holds no run of this command to resume; " * settings["resume"]
        raise UsageError(f"{lacking}name the text files, chats or shards to train on")
    settings = defaults | (FOR_CHATS if (chats := are_chats(settings)) else {}) | earlier | given | {"chats": chats}
    _refuse_unused(given, settings)
    if saved and earlier.get("chats", False) != chats:
        raise UsageError(f"the run in {folder.path} is {'not ' * chats}on chats")
    corpus = read_corpus(settings)
    settings |= corpus.found
    if chats:
        _fit_to_chats(settings, given, corpus, ranks.size)
    optimizer = _optimizer(settings)
    for name in (name for name in _IDENTITY if saved and earlier and earlier.get(name) != settings.get(name)):
        raise UsageError(f"the run in {folder.path} has {name} {earlier.get(name)!r}, not {settings.get(name)!r}")
    model = build_model(settings)
    if settings["sample"] and corpus.held_out:
        model.stream([0], 0, device=settings["device"])  # which checks now what the first validation will need
    _check_length(model, settings, corpus)

    boards = [TensorBoard(folder.path / "tensorboard")] if settings["tensorboard"] else []
    validating = {"validate_every": settings["validate_every"], "early_stopping": settings["patience"]}
    try:
        history = fit(
            model,
            corpus.training,
            loss=cross_entropy,
            optimizer=optimizer,
            clip_norm=settings["clip_norm"] or None,
            watch_every=settings["watch_every"] or None,
            stop_behind=(settings["compare_with"] and settings["stop_behind"]) or None,
            validation=corpus.held_out,
            callbacks=[_Reporter(model, corpus, settings), *boards],
            config={KEY: settings},
            **(validating if corpus.held_out else {}),
            **{name: settings[name] for name in _PASSED_ON},
        )
    except KeyboardInterrupt:
        if ranks.rank == 0 and (steps := folder.steps()):
            print(f"stopped; --resume continues from step {steps[0]}", file=sys.stderr)
        raise
    if history.trainer.rank == 0:
        best = min((figures["loss"] for figures in history.validation), default=None)
        held_out = "" if best is None else f", best held-out loss {best:.4f}"
        course = f"loss {history.loss[0]:.4f} -> {history.loss[-1]:.4f}"
        print(f"{len(history.loss)} steps: {course}{held_out}; in {folder.path}")
        if history.reason == "behind":
            print(f"it stayed behind {settings['compare_with']}; --resume --stop-behind 0 goes on")
        if settings["from"]:
            _export(model, folder, bool(settings["lora"]))


def _export(model: LanguageModel, folder: Folder, adapted: bool) -> None:
    load_weights(model, folder.path)
    if adapted:
        nn.save_lora(model, folder.path / "adapter")
    model.save_pretrained(folder.path / "model")
    print(f"for transformers: {folder.path / 'model'}" + f"; for peft: {folder.path / 'adapter'}" * adapted)
