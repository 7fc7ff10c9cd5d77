"""The base of the models that are stored as transformers stores them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .. import nn
from ..errors import UsageError
from ..formats import files
from ..formats.config import Config
from ..ir.types import Shape
from ..nn import adapter_files, init
from ..nn.lora import merged_weights
from . import source

# The ends of the classes whose heads only some models have.
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForAudioClassification")


def architecture_of(config: Config) -> str:
    """The class of transformers that the config names, if any."""
    names = config.values.get("architectures") or [""]
    if not isinstance(names, list) or not isinstance(names[0], str):
        raise config.error("architectures", "it must be a list with the name of a class of transformers")
    return names[0]


class Export(NamedTuple):
    family: type[Savable]
    config: dict[str, Any]
    weights: dict[str, np.ndarray]


class Savable(nn.Module):
    """What every model on this page can do, except those that come from PyTorch, ONNX or NNEF."""

    _architecture: str  # transformers' class
    _body = ""  # the attribute with all but the head. Files of the body alone leave it out of their names.
    _output = "lm_head"  # the path of a layer that may be tied to the embedding
    _derived: tuple[str, ...] = ()  # ends of the names of constants that old files hold
    # Of one that was loaded: its name or folder, its config.json, and files such as its tokenizer's.
    _source: str | None = None
    _config: Mapping[str, Any] = {}
    _companions: Mapping[str, bytes] = {}
    # The weights that its source lacks: the starts of a new head's names, and whether it has since got blocks.
    _fresh: tuple[str, ...] = ()
    _grown = False

    @classmethod
    def _with_head(cls, config: Config, relabelled: bool) -> type[Savable]:
        """The class with the head that the config names, or, if it is `relabelled`, with a classifier."""
        if architecture_of(config).endswith(_OTHER_HEADS):
            raise config.error("architectures", f"meganeura has no such head for {config.get('model_type')}")
        return cls

    @classmethod
    def _of(cls, config: Config) -> Savable:
        return cls(config)  # type: ignore[call-arg]

    def _own_names(self, found: Mapping[str, files.Stored]) -> dict[str, files.Stored]:
        """A file's tensors under the model's names, without those that it is known not to need."""
        own, body = self._named_state(), f"{self._body}."
        prefix = "" if any(name.startswith(body) for name in found) else body
        needed = {name: x for name, x in found.items() if not name.endswith(self._derived)}
        return {prefix + name if prefix + name in own else name: x for name, x in needed.items()}

    def _as_stored(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The model's weights under the names that files give them."""
        return weights

    def _leave_out(self, stored: Container[str]) -> None:
        """Removes the parts that a file need not have, unless they are `stored`."""

    def _new_head(self, stored: Container[str]) -> tuple[str, ...]:
        """Draws an untrained classifier, and the layers before it that are not `stored`. Gives their names' starts."""
        raise UsageError(f"from_pretrained: num_labels is for a classifier, but this is a {self._architecture}")

    def _settings(self) -> dict[str, Any]:
        """The entries of config.json that may have changed since the model was made."""
        return {}

    def _saved_config(self, weights: Container[str]) -> dict[str, Any]:
        has_output = self._output in self._named_modules()
        tied = {"tie_word_embeddings": f"{self._output}.weight" not in weights} if has_output else {}
        return {**self._config, **self._settings(), **tied}

    def _export(self) -> Export:
        weights = merged_weights(self)
        return Export(type(self), self._saved_config(weights), weights)

    def save_pretrained(self, folder: files.Folder) -> None:
        """Writes the model into `folder`, for `models.from_pretrained` and for `transformers`.

        The [folder](files.md#saved-models) gets the weights in float32, and the tokenizer that the model came with. It
        may be the one that the model was loaded from. Adapters are merged into the saved weights, and the model keeps
        them. If writing fails, the folder is as it was.

        Saving takes 4 bytes a parameter on the host while it lasts, even for a quantized model. A model with layers
        that its config cannot describe is refused.
        """
        path = files.as_path(folder)
        if (path / adapter_files.CONFIG).exists():
            raise UsageError(f"{path} holds an adapter, which transformers would add to the model; use another folder")
        family, config, weights = self._export()
        twin = described(family, config, {name: x.shape for name, x in weights.items()})
        config = {key: value for key, value in config.items() if key != "transformers_version"}
        config |= {"architectures": [twin._architecture], "dtype": "float32", "torch_dtype": "float32"}
        others = {source.CONFIG: files.as_json(config), **self._companions}
        files.write_folder(path, source.WEIGHTS, twin._as_stored(weights), others)
        # Shards of the weights that were here are out of date. Readers prefer the single file, so they may also stay.
        with suppress(OSError, UsageError):
            for name in (*set(source.shards(path / source.INDEX).values()) - {source.WEIGHTS}, source.INDEX):
                (path / name).unlink(missing_ok=True)


def described(family: type[Savable], config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Savable:
    """The model that the config describes. It must have weights of just those shapes, or nothing could load them."""
    with init.skipped():
        twin = family._of(Config(config, "the model's config"))
    twin._leave_out(shapes)
    first = {id(state): (name, state.shape) for name, state in reversed(twin._named_state().items())}
    differing = set(first.values()) ^ set(shapes.items())
    if names := sorted({repr(name) for name, _ in differing}):
        raise UsageError(
            f"the model has been changed in a way that config.json cannot describe, at {files.listed(names)}; "
            "save its state_dict instead"
        )
    return twin
