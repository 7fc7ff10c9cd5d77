"""The settings of `meganeura train`: one table, for the flags and for the keys of a TOML file."""

from __future__ import annotations

import argparse
import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from ..data.text import decoded
from ..errors import UsageError, nearest
from ..nn.quantization import ENCODED
from ..pipeline.settings import PRECISIONS


class Setting(NamedTuple):
    type: Any
    default: Any
    help: str
    choices: tuple[str, ...] | None = None
    least: float | None = None


HELD = "float32", "bfloat16", "float16"
BLOCKS = tuple(ENCODED)
DEVICES = "auto, cuda, gpu or cpu; cuda:1 and gpu:1 name one card"
SETTINGS = {
    "data": Setting(
        list, None, "text files; chats (.jsonl or .json); or token shards (.npy or .bin) and folders of them"
    ),
    "encoding": Setting(str, "utf-8", "the encoding of the texts or chats, such as utf-16 or cp1252"),
    "raw": Setting(bool, False, "train on files of records, such as JSON Lines or CSV, as text with all their syntax"),
    "dtype": Setting(str, None, "the type of the tokens in bare .bin shards, such as uint16"),
    "tokenizer": Setting(str, None, "a tokenizer's folder or Hugging Face name; by default a token is a character"),
    "vocabulary": Setting(int, None, "the number of different tokens in shards; by default it is found out", least=1),
    "model": Setting(str, "gpt", "what to train from scratch", ("gpt", "mamba")),
    "width": Setting(int, 128, "the size of each token's vector", least=1),
    "layers": Setting(int, 4, "the number of blocks", least=1),
    "heads": Setting(int, 4, "the number of a GPT's attention heads", least=1),
    "dropout": Setting(float, 0.0, "the probability of a GPT's dropout", least=0),
    "from": Setting(str, None, "the folder or Hugging Face name of a language model to fine-tune instead"),
    "lora": Setting(int, None, "with --from, train adapters of this rank in place of all weights", least=1),
    "base_dtype": Setting(str, "float32", "with --lora, the type that the frozen weights are held in", HELD),
    "quantize": Setting(str, None, "with --lora, hold the frozen linear layers in 8 or 4 bits", BLOCKS),
    "context": Setting(int, 64, "tokens in a sequence; chats are cut only if it is given", least=1),
    "batch_size": Setting(int, 12, "sequences in a batch; for chats 4", least=1),
    "accumulate": Setting(int, 1, "batches in a step, for gradient accumulation", least=1),
    "steps": Setting(int, 2000, "how many steps to train for; for chats see --epochs", least=1),
    "epochs": Setting(int, None, "for chats, in place of steps; by default 3, but at least 100 steps", least=1),
    "optimizer": Setting(str, "adamw", "the update rule", ("adamw", "muon")),
    "lr": Setting(
        float, None, "the peak learning rate; by default 1e-3, and with --from 3e-4 for LoRA and 2e-5 without", least=0
    ),
    "warmup": Setting(int, None, "steps until the peak rate; by default a twentieth of all", least=0),
    "weight_decay": Setting(float, 0.1, "the weight decay of matrices", least=0),
    "clip_norm": Setting(float, 1.0, "the bound on the gradient's norm; 0 for none", least=0),
    "validation_batches": Setting(int, 40, "batches to hold out, at most a tenth of the data; 0 for none", least=0),
    "validate_every": Setting(int, 250, "steps between validations; for chats at most an epoch", least=1),
    "patience": Setting(int, None, "stop after so many validations without a better loss", least=1),
    "sample": Setting(int, 100, "tokens to write into the log at each validation", least=0),
    "run_dir": Setting(str, "run", "the folder for checkpoints and events"),
    "resume": Setting(bool, False, "continue the run in that folder, by default with its own settings"),
    "checkpoint_every": Setting(int, None, "steps between checkpoints; by default ten minutes", least=1),
    "watch_every": Setting(int, 100, "steps between statistics of each parameter; 0 for none", least=0),
    "watch_tokens": Setting(int, 0, "rows of the embedding whose drift is logged at those steps", least=0),
    "tensorboard": Setting(bool, False, "also log for TensorBoard, in the run's folder"),
    "compare_with": Setting(str, None, "another run's folder, against which the log gets verdicts; '' for none"),
    "stop_behind": Setting(int, None, "stop after so many validations in a row behind that run; 0 for never", least=0),
    "seed": Setting(int, 0, "the seed of weights, batches and dropout", least=0),
    "device": Setting(str, "auto", DEVICES),
    "precision": Setting(str, "float32", "bfloat16 permits rounding where that is faster", PRECISIONS),
    "threads": Setting(int, None, "threads on the CPU; by default one for each core", least=1),
    "memory_limit": Setting(float, None, "the most bytes to use; values are computed again instead of kept", least=1),
    "distributed": Setting(bool, False, "train together with the other ranks under mpiexec"),
    "debug_nans": Setting(bool, False, "stop at the first NaN, and name the op that made it"),
}
FOR_CHATS = {"context": None, "batch_size": 4, "steps": None, "validate_every": None}  # in place of those defaults
_KINDS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false", list: "a list of paths"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for name, (kind, default, text, choices, _) in SETTINGS.items():
        flag, text = "--" + name.replace("_", "-"), text + f" (default: {default})" * (default not in (None, False))
        if kind is list:
            parser.add_argument(name, nargs="*", help=text)
        elif kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            parser.add_argument(flag, type=kind, choices=choices, help=text, metavar=None if choices else "X")


def _checked(given: dict[str, Any], where: str, home: Path) -> dict[str, Any]:
    """Paths are relative to `home`, and become absolute so that a run can be resumed from anywhere."""
    values = {}
    for key, item in given.items():
        if (name := key.replace("-", "_")) not in SETTINGS:
            raise UsageError(f"{where}unknown key {key!r}{nearest(name, SETTINGS)}")
        kind, _, _, choices, least = SETTINGS[name]
        value: Any = [item] if kind is list and isinstance(item, str) else item
        if kind is float and type(item) is int:
            value = item * 1.0
        if type(value) is not kind or (kind is list and not all(isinstance(x, str) for x in value)):
            raise UsageError(f"{where}{key} must be {_KINDS[kind]}, not {value!r}")
        if choices and value not in choices:
            raise UsageError(f"{where}{key} must be one of {', '.join(choices)}, not {value!r}")
        if least is not None and not value >= least:
            raise UsageError(f"{where}{key} must be at least {least}, not {value}")
        if name == "data":
            value = [os.path.abspath(home / os.path.expanduser(x)) for x in value]
        elif name == "compare_with" and not value:
            value = None
        elif name in ("run_dir", "compare_with") or (
            name in ("from", "tokenizer") and (home / os.path.expanduser(value)).exists()
        ):
            value = os.path.abspath(home / os.path.expanduser(value))
        values[name] = value
    return values


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of the config file, and over them those of the flags."""
    filed = {}
    if path := arguments.config:
        try:
            filed = _checked(tomllib.loads(decoded(path)), f"{path}: ", Path(path).parent)
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{path} is not TOML: {error}") from None
    flags = {name: value for name in SETTINGS if (value := getattr(arguments, name)) not in (None, [])}
    return filed | _checked(flags, "", Path())
