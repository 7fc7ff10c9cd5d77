"""`save_gguf`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UsageError
from ...formats import files
from ...formats.config import Config
from ...ir.types import Shape
from ...nn.lora import Unread, unread_weights
from ...process import lock
from ...staging import move, staging
from ..generation import Generation
from ..llama_settings import form_of
from ..saving import Savable, described
from ..source import CONFIG
from . import sampling, tokens
from .header import library
from .settings import ARCHITECTURE, architecture_of, settings_of
from .weights import EMBEDDING, HEAD, Layout

_KINDS = {None: "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
_LARGEST = {"F32": math.inf, "F16": 65504, "Q8_0": 65504 * 127, "Q4_0": 65504 * 8}  # their scales are float16


def _kind(quantize: Any) -> str:
    if not isinstance(quantize, str | None) or (key := quantize and quantize.lower()) not in _KINDS:
        raise UsageError(f'save_gguf: quantize must be None, "q8_0" or "q4_0", not {quantize!r}')
    return _KINDS[key]


def _own_kind(kind: str, shape: Shape, gives_logits: bool) -> Any:
    """As llama-quantize does, it spends more bits on the logits, which suffer most."""
    types = library().GGMLQuantizationType
    if len(shape) == 1:
        return types.F32
    wanted = types["Q8_0" if gives_logits and kind == "Q4_0" else kind]
    return types.F16 if shape[-1] % library().GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(name: str, values: np.ndarray, kind: Any, layout: Layout) -> np.ndarray:
    if not (largest := max(values.max(), -values.min())) < _LARGEST[kind.name]:
        raise UsageError(f"save_gguf: {layout.our_name(name)!r} holds {largest:g}, which {kind.name} cannot")
    if (rows := layout.rows(name, len(values))) is not None:
        values = values[rows]
    return library().quantize(values + offset if (offset := layout.offset(name)) else values, kind)


def _write(path: Path, metadata: Mapping[str, Any], weights: Mapping[str, Unread], kind: str, layout: Layout) -> None:
    """One tensor is in memory at a time."""
    gguf, head = library(), HEAD if HEAD in weights else EMBEDDING
    kinds = {name: _own_kind(kind, x.shape, name == head) for name, x in weights.items()}
    with closing(gguf.GGUFWriter(path, metadata[ARCHITECTURE])) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            if key != ARCHITECTURE and value != []:
                unsigned = type(value) is int and not key.endswith("top_k")
                writer.add_key_value(
                    key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
                )
        for name, weight in weights.items():
            nbytes = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, kinds[name]))
            writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), nbytes, kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, weight in weights.items():
            writer.write_tensor_data(_encoded(name, weight.read(), kinds[name], layout))


def save(model: Savable, given: files.Folder, quantize: Any, generation: Generation) -> None:
    path, kind = files.as_path(given, "file"), _kind(quantize)
    library()
    config = model._saved_config(weights := unread_weights(model))
    architecture = architecture_of(config)
    described(type(model), config, {name: x.shape for name, x in weights.items()})
    layout = Layout(architecture, form_of(Config(config, "the model's config"), config["model_type"]).head_width)
    names = {layout.their_name(name): x for name, x in weights.items()}
    metadata, divisors = settings_of(config, names)
    contents = {**model._companions, CONFIG: files.as_json(config)}
    metadata |= tokens.metadata_of(contents, config["vocab_size"], generation.ends())
    metadata |= sampling.metadata_of(generation._values)
    names |= {name: Unread(x.shape, x.copy) for name, x in divisors.items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock, staging(path.parent, ".saving-") as drafts:
            _write(draft := drafts / "model", metadata, names, kind, layout)
            files.sync(draft)
            move(draft, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
