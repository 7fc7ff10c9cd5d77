"""Images in a folder for each class."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..formats.files import Folder, as_path, reading
from ..ir.types import as_array, as_numeric
from ..ops.arguments import integers
from ..process import usable_threads
from .classes import numbered
from .dataset import Dataset, drawing
from .pixels import Box, is_image, pillow, read_pixels

# A file with one of these must be an image. Any other is one if its content says so.
_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif"
_HIDDEN = ".", "__MACOSX", "@eaDir"
_SPLITS = frozenset(["val", "valid", "validation", "test"])
_LEAST_AREA, _WIDEST, _TRIES = 0.08, 4 / 3, 10  # of a random crop, as for ImageNet
_MOST_THREADS, _LARGEST = 16, 2**14


def _entries(folder: Folder) -> list[os.DirEntry[str]]:
    with reading(Path(folder)), os.scandir(folder) as entries:
        return sorted((x for x in entries if not x.name.startswith(_HIDDEN)), key=lambda x: x.name)


def _counts(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_SUFFIXES) or (entry.is_file() and is_image(entry.path))


def _images(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """At any depth. A link back to a folder above is not followed."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in _entries(folder):
            if entry.is_dir():
                yield from _images(entry.path, (*above, real))
            elif _counts(entry):
                yield entry.path


def _by_class(folder: Path, named: bool) -> dict[str, list[str]]:
    """`named` says that the caller has listed the classes."""
    entries = _entries(folder)
    names = [x.name for x in entries if x.is_dir()]
    if not named and "train" in map(str.lower, names) and not _SPLITS.isdisjoint(map(str.lower, names)):
        raise UsageError(f"{folder} holds the splits {', '.join(names)}; pass one of those folders, or classes=")
    found = {name: list(_images(os.path.join(folder, name), (os.path.realpath(folder),))) for name in names}
    if not any(found.values()):
        raise UsageError(f"{folder} must hold a folder of images for each class, as in {folder / 'cat' / '1.jpg'}")
    for name in (name for name in names if not found[name] and not named):
        raise UsageError(f"{folder / name} holds no images; remove it, or pass classes=")
    if loose := [x.path for x in entries if not x.is_dir() and _counts(x)]:
        message = f"images that are in no class's folder are left out: {len(loose):,}, such as {loose[0]}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return found


def _per_channel(values: Any, name: str) -> np.ndarray:
    array = as_array(as_numeric(values, name) * 255.0, name)
    if array.shape not in ((), (1,), (3,)) or not np.isfinite(array).all() or (name == "std" and (array <= 0).any()):
        raise UsageError(f"ImageFolder: {name} must be one {'positive ' * (name == 'std')}number or three: {values!r}")
    return array.reshape(-1, 1, 1)


def _central(aspect: float, share: float, width: int, height: int) -> Box:
    """That share of the sides of the largest box which is `aspect` times as wide as high."""
    across, down = share * min(width, height * aspect), share * min(height, width / aspect)
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def _random(aspect: float, generator: np.random.Generator, width: int, height: int) -> Box:
    for _ in range(_TRIES):
        area, ratio = width * height * generator.uniform(_LEAST_AREA, 1), aspect * _WIDEST ** generator.uniform(-1, 1)
        if (across := math.sqrt(area * ratio)) <= width and (down := math.sqrt(area / ratio)) <= height:
            left, top = generator.uniform(0, [width - across, height - down]).tolist()
            return left, top, left + across, top + down
    return _central(aspect, 1, width, height)


class ImageFolder(Dataset):
    """A data set of images, for image classification. It needs the extra `images`.

    A batch is a pair: float32 images of shape (batch, 3, height, width), and their classes. For a pretrained model,
    write `ImageFolder(folder, **model.preprocessing)`. Images are decoded ahead, on several threads. [Image
    files](files.md#images) says which are read, and how.

    Args:
        folder: Holds a folder for each class.
        size: One number, or (height, width). Images are cropped and resized to it, bilinearly. They are never
            stretched, as some are in `transformers`.
        augment: Data augmentation: takes a random part with 8 to 100% of the area, and mirrors it half of the time. In
            `mn.fit` the draws follow from the seed, the epoch and the image, so a resumed run gets the same ones.
        classes: The names of the classes, in the order of their numbers. By default they are the folders' names,
            sorted. A class that is named here need not have a folder.
        mean, std: Normalise the values, which go from 0 to 1 before that. The defaults are ImageNet's.
        crop: Without `augment`, the share of the shorter side that is kept, about the centre. The default keeps 224 of
            256 pixels.

    Attributes:
        classes: The names of the classes.
        paths, labels: The file and the class of each image.
    """

    _has_target = True

    def __init__(
        self,
        folder: Folder,
        size: int | tuple[int, int],
        augment: bool = False,
        *,
        classes: Iterable[str] | None = None,
        mean: Any = (0.485, 0.456, 0.406),
        std: Any = (0.229, 0.224, 0.225),
        crop: float = 0.875,
    ) -> None:
        pillow()
        if len(sides := integers("ImageFolder", "size", size, 1)) not in (1, 2) or max(sides) > _LARGEST:
            raise UsageError(f"ImageFolder: size must be one number or (height, width), up to {_LARGEST}, not {size}")
        if not isinstance(crop, int | float) or not 0 < crop <= 1:
            raise UsageError(f"ImageFolder: crop must be above 0 and at most 1, not {crop!r}")
        if not isinstance(augment, bool | np.bool_):
            raise UsageError(f"ImageFolder: augment must be True or False, not {augment!r}")
        self.size, self.augment, self._crop = (sides[0], sides[-1]), augment, crop
        self._mean, self._std = _per_channel(mean, "mean"), _per_channel(std, "std")
        found = _by_class(as_path(folder).absolute(), classes is not None)
        self.paths = [path for paths in found.values() for path in paths]
        self.classes, self.labels = numbered([name for name, paths in found.items() for _ in paths], classes)
        self._calls = 0

    def __len__(self) -> int:
        return len(self.paths)

    def _fill(self, key: tuple[int, ...], number: int, image: np.ndarray) -> None:
        aspect, path = self.size[1] / self.size[0], self.paths[number]
        if self.augment:
            generator = np.random.default_rng([*key, number % len(self)])
            mirrored, least = generator.random() < 0.5, math.sqrt(_LEAST_AREA / _WIDEST)
            pixels = read_pixels(path, self.size, partial(_random, aspect, generator), max(self.size) / least)
            pixels = pixels[:, ::-1] if mirrored else pixels
        else:
            pixels = read_pixels(
                path, self.size, partial(_central, aspect, self._crop), 2 * max(self.size) / self._crop
            )
        np.subtract(pixels.transpose(2, 0, 1), self._mean, out=image)
        image /= self._std

    def __getitem__(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Outside of `fit`, each call has new draws."""
        key, self._calls = drawing.get() or (self._calls,), self._calls + 1
        images = np.empty((np.size(numbers), 3, *self.size), np.float32)
        with ThreadPoolExecutor(min(usable_threads(), _MOST_THREADS)) as pool:  # Pillow releases the GIL
            list(pool.map(partial(self._fill, key), np.ravel(numbers).tolist(), images))
        return images.reshape(*np.shape(numbers), *images.shape[1:]), self.labels[numbers]
