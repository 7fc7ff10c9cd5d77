"""Adapters on disk, in the format of the peft library."""

from __future__ import annotations

import math
import re
from typing import Any

from ..errors import UsageError
from ..formats import files
from ..formats.config import Config
from ..ops.state import Parameter, State, load_values
from ..process import lock
from . import init
from .layers import TransposedLinear
from .lora import MOST_RANK, Adapter, M, adapters, attach, base_states, linear_layers, trained_whole
from .module import Module
from .whole import Whole, ending_in, is_within, paths_above

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# Which layers are adapted, and their ranks, are taken from the weights.
_HARMLESS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "megatron_core"),
    *("qalora_group_size", "eva_config"),
)
# What peft adds to modules_to_save for a task_type.
_HEADS = dict.fromkeys(["SEQ_CLS", "TOKEN_CLS"], ("classifier", "score", "pre_classifier"))


def _named(found: dict[str, Adapter]) -> dict[str, State]:
    return {f"{_PREFIX}{name}.lora_{part}.weight": x for name in found for part, x in found[name].named_parameters()}


def save_lora(model: Module, folder: files.Folder) -> None:
    """Writes the `model`'s adapters and `modules_to_save` into `folder`, in [peft's format](files.md#adapters).

    It refuses a folder that holds a model. It also refuses a model whose other changes would be lost: one with further
    weights that are not frozen, or with blocks from `grow`.
    """
    if not (found := adapters(model)):
        raise UsageError("save_lora: the model has no adapters; add_lora gives it some")
    if ((path := files.as_path(folder)) / "config.json").exists():
        raise UsageError(f"{path} holds a model, to which transformers would add the adapter; use another folder")
    states, whole, task = base_states(model), trained_whole(model), getattr(model, "_task", None)
    left = {name: x for name, x in states.items() if not is_within(name, whole)}
    if getattr(model, "_grown", False) or any(name.startswith(getattr(model, "_fresh", ())) for name in left):
        raise UsageError(
            "save_lora would lose the model's new head or blocks, which its source lacks. "
            "Use save_pretrained instead, or adapt a model that is loaded from what it wrote"
        )
    if others := [repr(name) for name, x in left.items() if isinstance(x, Parameter) and not x.frozen]:
        raise UsageError(
            f"save_lora would lose what was trained beside the adapters: {files.listed(others)}. "
            "Save the whole model instead, name those in add_lora's modules_to_save, or freeze them"
        )
    named = _named(found) | {_PREFIX + name: x for name, x in states.items() if name not in left}
    first, layers = next(iter(found.values())), linear_layers(model)
    # peft takes a name to mean every layer whose name ends in it, and a lone string to be a pattern.
    ambiguous = any(name.endswith(f".{target}") for name in model._named_modules() for target in found)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(model, "_source", None),
        "task_type": None
        if ending_in(paths_above(left), _HEADS.get(str(task), ()))
        else task,  # or peft would miss a head
        "modules_to_save": whole or None,
        "target_modules": "|".join(map(re.escape, found)) if ambiguous else list(found),
        "r": first.rank,
        "lora_alpha": first.alpha,
        "lora_dropout": first.dropout,
        "rank_pattern": {f"^{re.escape(name)}": x.rank for name, x in found.items() if x.rank != first.rank},
        "alpha_pattern": {f"^{re.escape(name)}": x.alpha for name, x in found.items() if x.alpha != first.alpha},
        "fan_in_fan_out": all(isinstance(layers[name], TransposedLinear) for name in found),
    }
    with lock:
        tensors = {name: x.numpy() for name, x in named.items()}
    files.write_folder(path, _WEIGHTS, tensors, {CONFIG: files.as_json(config)})


def _for_layer(name: str, config: Config, key: str, patterns: str) -> tuple[Config, str]:
    """Where a layer's setting stands: under the first pattern that fits the end of its name, or else under `key`."""
    section = config.section(patterns)
    try:
        return next(((section, x) for x in section.values if re.fullmatch(rf"(.*\.)?({x})", name)), (config, key))
    except re.error as error:
        raise config.error(patterns, f"its keys must be regular expressions: {error}") from None


def _adapter(name: str, layer: Any, config: Config) -> Adapter:
    rank = Config.size(*_for_layer(name, config, "r", "rank_pattern"), most=MOST_RANK)
    alpha = Config.number(*_for_layer(name, config, "lora_alpha", "alpha_pattern"))
    alpha *= math.sqrt(rank) if config.flag("use_rslora", False) else 1
    with init.skipped():
        return Adapter(layer._matrix().shape, rank, alpha, config.probability("lora_dropout", 0))


def _whole(model: Module, config: Config) -> Whole:
    """As for peft, a name need not be the model's."""
    ends, states = config.get("modules_to_save") or [], base_states(model)
    if not isinstance(ends, list) or not all(isinstance(end, str) for end in ends):
        raise config.error("modules_to_save", "it must be a list of names")
    paths = ending_in(paths_above(states), [*ends, *_HEADS.get(str(config.get("task_type")), ())])
    if kept := [repr(path) for path in trained_whole(model) if not is_within(path, paths)]:
        raise UsageError(
            f"load_lora: the model's present adapter has trained {files.listed(kept)}, which the new one would not "
            "replace; load the base model again"
        )
    return Whole("load_lora", model, states, paths)


def load_lora(model: M, folder: files.Folder) -> M:
    """Gives the `model` the adapters in `folder`, which `nn.save_lora` or peft wrote. Returns the model.

    They replace any adapters that it has. They and their `modules_to_save` can be trained further, and all else is
    frozen. If the adapter has a new classifier, load the base with the same `num_labels`. After an error, nothing has
    changed.
    """
    path, layers = files.as_path(folder), linear_layers(model)
    config = Config(files.read_json(path / CONFIG), str(path / CONFIG))
    config.choice("peft_type", ["LORA"])
    config.choice("bias", ["none"])
    config.choice("init_lora_weights", [True, False, "gaussian", "eva", "orthogonal"])  # the others change the base
    config.ignore("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", *_HARMLESS)
    config.ignore(*(key for key, value in config.values.items() if not value))  # peft lists every feature that is off
    whole = _whole(model, config)
    config.finish()
    if not (path / _WEIGHTS).exists():
        raise UsageError(f"{path} has no {_WEIGHTS}; pickles such as adapter_model.bin are never read")
    stored = files.read_header(path / _WEIGHTS)
    new = {
        name: _adapter(name, layer, config)
        for name, layer in layers.items()
        if any(f"{_PREFIX}{name}.lora_{part}.weight" in stored for part in "AB")
    }
    wanted = _named(new) | {_PREFIX + name: x for name, x in whole.states.items()}
    # Beside the adapter of a model's head, peft stores the head.
    wanted |= {key: layers[name].weight for name in new if (key := f"{_PREFIX}{name}.base_layer.weight") in stored}
    problems = files.listed(
        files.misfits(stored, wanted),
        [f"{name!r} is missing" for name in wanted if name not in stored],
        [f"{name!r} belongs to no linear layer" for name in stored if name not in wanted],
    )
    if problems or not new:
        raise UsageError(f"the adapter in {path} does not fit the model: {problems or 'it is empty'}")
    load_values({name: x._variable for name, x in wanted.items()}, {name: x.read() for name, x in stored.items()})
    attach(model, new, whole)
    return model
