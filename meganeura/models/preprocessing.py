"""The images that a pretrained model expects."""

from __future__ import annotations

import json
from typing import Any

from ..errors import UsageError
from ..formats.config import Config
from ..formats.files import as_json
from .saving import Savable
from .source import PREPROCESSOR

_USUAL = 224
_UNCROPPED = 384  # from this size on, transformers ignores crop_pct


def _sides(settings: Config, key: str) -> tuple[int, int]:
    if not isinstance(settings.get(key), dict):
        return (side := settings.size(key, _USUAL)), side
    given = settings.section(key)
    height, width = ["shortest_edge"] * 2 if given.get("shortest_edge") else ["height", "width"]
    return given.size(height), given.size(width)


class ImageModel(Savable):
    """A pretrained ResNet or ViT. Call it with normalised images (`pixel_values`) of shape (batch, channels, height,
    width).

    A ResNet takes images of any size, and a ViT those of the `image_size` in its config.
    """

    @property
    def preprocessing(self) -> dict[str, Any]:
        """A dict of the `size`, `crop`, `mean` and `std` that the model expects, for `data.ImageFolder`."""
        if PREPROCESSOR not in self._companions:
            raise UsageError(f"{self._source} has no {PREPROCESSOR}, which would say how its images are prepared")
        settings = Config(json.loads(self._companions[PREPROCESSOR]), f"the {PREPROCESSOR} of {self._source}")
        settings.choice("do_rescale", [True])
        settings.choice("rescale_factor", [1 / 255])
        size = resized = _sides(settings, "size")
        crop = settings.number("crop_pct", 1) if min(size) < _UNCROPPED else 1.0
        if settings.flag("do_center_crop", False):
            crop = min(size := _sides(settings, "crop_size")) / min(resized)
        scaled = settings.flag("do_normalize", True)
        mean, std = (settings.get("image_mean", 0.5), settings.get("image_std", 0.5)) if scaled else (0, 1)
        return {"size": size, "crop": crop, "mean": mean, "std": std}

    def _take_images_of(self, side: int) -> None:
        """Scales the sizes in its preprocessor's file, which keep their form for transformers."""
        if PREPROCESSOR in self._companions:
            values, old = {"size": _USUAL} | json.loads(self._companions[PREPROCESSOR]), min(self.preprocessing["size"])

            def scaled(size: Any) -> Any:
                return (
                    {key: scaled(x) for key, x in size.items()}
                    if isinstance(size, dict)
                    else size and round(size * side / old)
                )

            values |= {key: scaled(values[key]) for key in ("size", "crop_size") if key in values}
            self._companions = {**self._companions, PREPROCESSOR: as_json(values)}
