"""The vision transformer, with the weight names of transformers."""

from __future__ import annotations

import re

import numpy as np

from .. import nn
from ..formats.config import Config
from ..nn import init
from ..ops import Tensor, layout
from ..ops.arguments import shape_error
from ..ops.core import Operand, expand, tensor
from ..ops.random import dropout
from .blocks import AttentionNames, Block, Form, Names, bert_form, through
from .encoder import Classifier, Encoder, Pooler, chosen
from .preprocessing import ImageModel
from .saving import Savable

_NAMES = Names(
    AttentionNames("attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.o_proj", "layernorm_before"),
    "mlp.fc1",
    "mlp.fc2",
    "layernorm_after",
)
# Files keep the names that a block's layers had before transformers 5.
_STORED = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
_OWN = {stored: own for own, stored in _STORED.items()}


def _translated(name: str, stack: str, other: str, layers: dict[str, str]) -> str:
    pattern = rf"\b{re.escape(stack)}\.(\d+)\.(.+)\."
    return re.sub(pattern, lambda found: f"{other}.{found[1]}.{layers.get(found[2], found[2])}.", name)


def _pair(config: Config, key: str, default: int) -> tuple[int, ...]:
    sizes = config.sizes(key) if isinstance(config.get(key), list) else [config.size(key, default)] * 2
    if len(sizes) != 2:
        raise config.error(key, "it must be one size, or a height and a width")
    return tuple(sizes)


class _Embeddings(nn.Module):
    def __init__(self, config: Config, form: Form) -> None:
        size, patch = _pair(config, "image_size", 224), _pair(config, "patch_size", 16)
        self._image, self._dropout = (config.size("num_channels", 3), *size), form.mlp_dropout
        self.cls_token = init.normal((1, 1, form.width))
        self.position_embeddings = init.normal((1, 1 + (size[0] // patch[0]) * (size[1] // patch[1]), form.width))
        self.patch_embeddings = {"projection": nn.Conv2d(self._image[0], form.width, patch, patch)}

    def forward(self, images: Operand) -> Tensor:
        if (images := tensor(images)).shape[1:] != self._image:
            raise shape_error("ViT", f"needs images of shape (batch, {', '.join(map(str, self._image))})", images)
        patches = self.patch_embeddings["projection"](images).transpose(0, 2, 3, 1)
        batch, width = len(patches), patches.shape[-1]
        x = layout.concat([expand(self.cls_token, (batch, 1, width)), patches.reshape(batch, -1, width)], 1)
        return dropout(x + self.position_embeddings, self._dropout)


class _Body(nn.Module):
    """Maps images to (batch, 1 + patches, width) hidden states."""

    def __init__(self, config: Config) -> None:
        bias = config.flag("qkv_bias", True)
        form = bert_form(config, _NAMES, 0)._replace(norm_first=True, biases=(bias, bias, bias))
        self._width = width = form.width
        self.embeddings = _Embeddings(config, form)
        self.layers = [Block(form) for _ in range(config.depth("num_hidden_layers"))]
        self.layernorm = nn.LayerNorm(width, form.eps)
        config.ignore("encoder_stride", "pooler_act", "pooler_output_size")  # of other heads

    def forward(self, pixel_values: Operand) -> Tensor:
        return self._hidden(pixel_values)

    def _hidden(self, images: Operand, first_only: bool = False) -> Tensor:
        return self.layernorm(through(self.layers, self.embeddings(images), first_only=first_only))


class ImageEncoder(Encoder, ImageModel):
    """It is called with (batch, channels, height, width) `pixel_values`."""

    _body = "vit"

    @classmethod
    def _with_head(cls, config: Config, relabelled: bool) -> type[Savable]:
        return ImageClassifier if relabelled else chosen(config, {x._architecture: x for x in (ViT, ImageClassifier)})

    def _renamed(self, name: str) -> str:
        return _translated(name, "encoder.layer", "layers", _OWN)

    def _as_stored(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {_translated(name, "layers", "encoder.layer", _STORED): x for name, x in weights.items()}


class ViT(_Body, ImageEncoder):
    """Without a head: its result is the last hidden states."""

    _architecture = "ViTModel"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pooler = Pooler(self._width, config.size("pooler_output_size", self._width))
        config.choice("pooler_act", ["tanh"])


class ImageClassifier(ImageEncoder, Classifier):
    """Its result is (batch, classes) logits."""

    _architecture = "ViTForImageClassification"

    def __init__(self, config: Config) -> None:
        self.vit = _Body(config)
        self._add_head(config, self.vit._width, "classifier")

    def forward(self, pixel_values: Operand, labels: Operand = None) -> Tensor:
        return self._result(self.classifier(self.vit._hidden(pixel_values, first_only=True)[:, 0]), labels)
