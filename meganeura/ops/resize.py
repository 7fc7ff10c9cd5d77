"""Resizing, one axis at a time. Where each element comes from, and with what weights, is worked out on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np

from .advice import numpy_keywords
from .arguments import argument_error, integers, is_several, shape_error
from .conv import Pair, channels_first, channels_last
from .core import Operand, expand, tensor
from .indexing import pick
from .tensor import Tensor

__all__ = ["upsample"]
Coordinates = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
_MODES = "nearest", "linear", "bilinear", "trilinear", "bicubic"


def sources_of(mode: Coordinates, old: int, new: int, scale: float) -> np.ndarray:
    """Where in the input each element of the output lies."""
    i = np.arange(new)
    if mode == "asymmetric":
        return i / scale
    if mode == "align_corners":
        return i * (old - 1) / max(new - 1, 1)
    if mode == "pytorch_half_pixel" and new == 1:
        return np.zeros(1)
    return (i + 0.5) / scale - 0.5 + ((old - new / scale) / 2 if mode == "half_pixel_symmetric" else 0)


def _taps(sources: np.ndarray, cubic: float | None, stretch: float) -> tuple[np.ndarray, np.ndarray]:
    """(output, tap): the neighbours of each source, and their weights under a tent or under Keys' cubic."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    places = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
    d = np.abs(places - sources[:, None]) / stretch
    if cubic is None:
        return places, np.maximum(1 - d, 0)
    near, far = (d - 1) * ((cubic + 2) * d * d - d - 1), cubic * (d - 1) * (d - 2) ** 2
    return places, np.select([d <= 1, d < 2], [near, far])


def interpolated(
    x: Tensor, axis: int, sources: np.ndarray, cubic: float | None = None, stretch: float = 1, inside: bool = False
) -> Tensor:
    """The values at `sources`. Neighbours past the axis's ends repeat them, unless only those `inside` count."""
    (places, weights), length = _taps(sources, cubic, stretch), x.shape[axis]
    weights = weights * ((places >= 0) & (places < length)) if inside else weights
    weights = (weights / weights.sum(1, keepdims=True)).reshape(*places.shape, *[1] * (x.ndim - 1 - axis))
    return (pick(x, tensor(places.clip(0, length - 1)), axis) * weights).sum(axis + 1)


def _repeated(x: Tensor, factors: Sequence[int]) -> Tensor:
    """With channels last. It is a view."""
    batch, *sizes, channels = x.shape
    x = x.reshape(batch, *(k for n in sizes for k in (n, 1)), channels)
    x = expand(x, (batch, *(k for both in zip(sizes, factors) for k in both), channels))
    return x.reshape(batch, *(n * f for n, f in zip(sizes, factors)), channels)


def resize_settings(op: str, factor: Any, size: Pair | None, mode: str) -> Sequence[float]:
    """The factors or the sizes, whichever are given."""
    if (factor is None) == (size is None):
        raise argument_error(op, "give either a size or a factor")
    if mode not in _MODES:
        raise argument_error(op, f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if size is not None:
        return integers(op, "size", size, 1)
    factors = list(factor) if is_several(factor) else [factor]
    if not all(isinstance(f, Real) and 0 < float(f) < math.inf for f in factors):
        raise argument_error(op, f"a factor must be a positive number, not {factor!r}")
    return factors


def resized(op: str, x: Operand, factor: Any, size: Pair | None, mode: str, align_corners: bool) -> Tensor:
    x, numbers = tensor(x), resize_settings(op, factor, size, mode)
    if x.ndim < 3 or len(numbers) not in (1, x.ndim - 2):
        raise shape_error(op, "needs (batch, channels, …) and one number, or one for each further axis", x)
    old, given = np.array(x.shape[2:]), np.broadcast_to(numbers, x.ndim - 2)
    new, scales = ((old * given).astype(int), given) if size is None else (given, given / old)
    if not new.all():
        raise shape_error(op, f"a factor of {factor} leaves nothing of an axis", x)
    if mode != "bicubic":  # PyTorch then goes by the lengths, though a factor such as 1.05 was only rounded to them
        scales = np.where((new == old) | ((new == 2 * old) & (mode == "nearest")), new / old, scales)
    x = channels_last(x)
    if mode == "nearest" and not (scales % 1).any():
        return channels_first(_repeated(x, (new // old).tolist()))
    for axis, (n, m, scale) in enumerate(zip(old.tolist(), new.tolist(), scales.tolist()), 1):
        if mode == "nearest":  # in float32, so that a place on a border falls on the side that it does in PyTorch
            places = np.arange(m, dtype=np.float32) * np.float32(1 / scale)
            x = pick(x, tensor(places.astype(int).clip(0, n - 1)), axis)
        elif scale != 1:
            sources = sources_of("align_corners" if align_corners else "half_pixel", n, m, scale)
            x = interpolated(x, axis, sources, -0.75 if mode == "bicubic" else None)
    return channels_first(x)


@numpy_keywords
def upsample(
    x: Operand,
    factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    size: Pair | None = None,
) -> Tensor:
    """Resizes the axes after batch and channels, up or down. It is PyTorch's `interpolate`.

    Args:
        factor: By how much to resize: one number, or one for each axis.
        mode: "nearest", "bicubic", or one of "linear", "bilinear" and "trilinear", which all mean the same here.
        align_corners: Whether the corner elements of the input and of the result lie on each other.
        size: The result's sizes, in place of `factor`.
    """
    return resized("upsample", x, factor, size, mode, align_corners)
