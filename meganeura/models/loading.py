"""`from_pretrained`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..formats import files
from ..formats.config import Config
from ..ir.types import BFLOAT16, FLOAT16, FLOAT32
from ..nn import adapter_files, init
from ..nn.quantization import format_named
from . import bert, generation, tokenizer_settings
from .filling import fill
from .gguf.reading import source_of
from .gpt2 import GPT2
from .language import LanguageModel
from .llama import FAMILIES, Llama
from .mamba import MambaLM
from .resnet import ResNet
from .saving import Savable
from .source import CONFIG, PREPROCESSOR, Source
from .vit import ImageEncoder
from .whisper import Whisper

_TYPES: dict[str, type[Savable]] = {
    **dict.fromkeys(FAMILIES, Llama),
    "gpt2": GPT2,
    "mamba": MambaLM,
    **dict.fromkeys(bert.FAMILIES, bert.TextEncoder),
    "resnet": ResNet,
    "vit": ImageEncoder,
    "whisper": Whisper,
}
_OF_TOKENIZER = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "vocab.txt", "sentencepiece.bpe.model"),
    *("normalizer.json", *(name for name in tokenizer_settings.FILES if name != CONFIG)),
)
_COMPANIONS = (*_OF_TOKENIZER, generation.FILE, PREPROCESSOR, "processor_config.json")
# What any config may hold that has no bearing on the logits or their gradients.
_HARMLESS = (
    *("architectures", "transformers_version", "transformers.js_config", "dtype", "torch_dtype", "use_bfloat16"),
    *("name_or_path", "tokenizer_class", "finetuning_task", "task_specific_params", "prefix", "problem_type"),
    *("id2label", "label2id", "num_labels", "bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id"),
    *("initializer_range", "use_cache", "gradient_checkpointing", "chunk_size_feed_forward", "attn_implementation"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_past", "torchscript", "tf_legacy_loss"),
    *("is_decoder", "tie_encoder_decoder", "tie_word_embeddings", "unsloth_version", "unsloth_fixed"),
    *generation.KEYS,
)


def _through_torch(config: Config, source: Source) -> str:
    """Advice for a model that is not implemented here."""
    named = config.values.get("architectures")
    kind = named[0] if isinstance(named, list) and named and "auto_map" not in config.values else None
    kind = kind if isinstance(kind, str) and kind.isidentifier() else "AutoModel"
    revision = f", revision={source.revision!r}" if source.revision else ""
    return (
        "With PyTorch and transformers installed, write\n"
        f'mn.from_torch(transformers.{kind}.from_pretrained({source.name!r}{revision}, dtype="float32"))'
    )


def _build(config: Config, source: Source, relabelled: bool) -> Savable:
    try:
        family = _TYPES[config.choice("model_type", _TYPES, default="")]._with_head(config, relabelled)
    except UsageError as error:
        raise UsageError(f"{error}. {_through_torch(config, source)}") from None
    with init.skipped():
        model = family._of(config)
    for key, value in {"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}}.items():
        if key not in config.used:
            config.choice(key, [value])
    config.ignore(*_HARMLESS, *(key for key in config.values if key.startswith("_")))
    config.finish(". If you know that a setting changes nothing, pass it to from_pretrained as None")
    return model


def _contents(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Read now, because the folder may be gone by the time that the model is saved."""
    with files.reading(folder):
        return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def replace_tokenizer(model: Savable, name_or_folder: files.Folder) -> None:
    """The model is saved with this tokenizer from now on."""
    source = source_of(name_or_folder, needs_tokenizer=True)
    kept = {name: content for name, content in model._companions.items() if name not in _OF_TOKENIZER}
    model._companions = kept | _contents(source.fetch(_OF_TOKENIZER), _OF_TOKENIZER)


def _read_generation(model: LanguageModel | Whisper, folder: Path, settings: dict[str, Any]) -> None:
    """As in transformers, config.json counts only if there is no file of these settings."""
    name = generation.FILE if (folder / generation.FILE).exists() else CONFIG
    stored = files.read_json(folder / name)
    stored = {key: x for key, x in stored.items() if name != CONFIG or key in generation.KEYS}
    given = {key: x for key, x in settings.items() if key in stored or key in generation.KEYS}
    values = {key: x for key, x in (stored | given).items() if x is not None}
    model._generation = generation.Generation(values, f"the {name} of {model._source}")
    if given:
        model._companions = {**model._companions, generation.FILE: files.as_json(values)}


def from_pretrained(
    name_or_folder: files.Folder, /, *, revision: str | None = None, quantize: str | None = None, **settings: Any
) -> Any:
    """Loads a pretrained model, as an `nn.Module` with the weight names of `transformers`.

    It needs the extra `hub`, but not PyTorch. [Pretrained models](support.md#pretrained-models) lists the
    architectures. The model has the head that its config names, and returns logits. A model without a head returns its
    hidden states.

    Args:
        name_or_folder: A name on the Hugging Face Hub, a folder, or a GGUF file.
        revision: A branch, tag or commit on the Hub.
        quantize: "int8" or "nf4" applies `nn.quantize` to each weight as it is read, so the whole model is never in
            memory as floats. Pass `dtype` too, or the embedding alone may outweigh all other weights.
        settings: Keywords that replace entries of `config.json` and `generation_config.json`, such as `attn_pdrop=0`.
            `None` drops an entry. Dropout is as the config says, in training only.

    These settings are the most useful:

    - `num_labels=3` gives BERT, ViT, ResNet and their like a new, untrained classifier. A token classifier stays one.
    - `id2label={0: "bad", 1: "good"}` names the classes.
    - `architectures=["BertForTokenClassification"]` chooses another head, and `["BertModel"]` none.
    - `dtype="bfloat16"` or `"float16"` holds the weights in half the memory, on every device and with no copy on the
      host. The arithmetic does not change. A weight becomes float32 again when it is trained, or gets a value that does
      not fit, as from `nn.merge_lora`. So it pays for generating, and for the base of adapters. Without it, a parameter
      takes 4 bytes, and a GPU's frozen weights stay in the host's memory too.
    - `image_size=64` changes the size in a ResNet's `preprocessing`, also in the saved model.
    """
    blocks = None if quantize is None else format_named("from_pretrained: quantize", quantize)
    source = source_of(name_or_folder, revision)
    folder = source.fetch([CONFIG, adapter_files.CONFIG, *_COMPANIONS])
    if not (folder / CONFIG).exists():
        adapter = ", only an adapter; load its base model, and then nn.load_lora"
        advice = adapter if (folder / adapter_files.CONFIG).exists() else "; if it has GGUF files, add one's name"
        raise UsageError(f"{source.name} has no {CONFIG}{advice}")
    if (folder / adapter_files.CONFIG).exists():
        raise UsageError(
            f"{source.name} holds both a model and an adapter, which the model may or may not contain already; "
            "put the adapter's files in a folder of their own, for nn.load_lora"
        )
    try:
        settings = json.loads(json.dumps(settings, default=np.generic.item))
    except TypeError:
        raise UsageError(f"from_pretrained: settings must be values that JSON can hold, not {settings}") from None
    # In the file these keys only say how the weights are stored.
    types = FLOAT32, BFLOAT16, FLOAT16
    held = {
        Config(settings, "from_pretrained").choice(key, types) for key in ("dtype", "torch_dtype") if key in settings
    }
    if len(held) > 1:
        raise UsageError("from_pretrained: dtype and torch_dtype differ; pass only dtype")
    values = files.read_json(folder / CONFIG)
    relabelled = {"id2label", "label2id", "problem_type"} if settings.get("num_labels") is not None else set()
    values = {key: value for key, value in values.items() if key not in relabelled | settings.keys()}
    model = _build(config := Config(values | settings, f"the config of {source.name}"), source, bool(relabelled))
    if relabelled and isinstance(model, LanguageModel):
        raise UsageError(f"from_pretrained: num_labels is for a classifier, but {source.name} is a language model")
    stored = model._own_names(source.tensors())
    model._leave_out(stored)
    model._fresh = model._new_head(stored) if relabelled else ()
    fill(model, stored, source.name, model._fresh, min(held, default=None), blocks)
    # transformers refuses a null or an integer where it expects a float, so the caller's settings are kept as read.
    values |= {key: value for key, value in settings.items() if value is not None}
    values |= {key: value for key, value in config.used.items() if key in settings}
    model._source, model._config, model._companions = source.name, values, _contents(folder, _COMPANIONS)
    if isinstance(model, LanguageModel | Whisper):
        _read_generation(model, folder, settings)
    if isinstance(model, ResNet) and settings.get("image_size") is not None:
        model._take_images_of(config.size("image_size"))
    return model
