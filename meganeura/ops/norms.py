"""Normalisation."""

from __future__ import annotations

import numpy as np

from ..ir import Op
from ..ir.op import same
from .arguments import integer, shape_error
from .conv import channels_first, channels_last
from .core import Operand, apply, expand, floats
from .elementwise import rsqrt
from .tensor import Tensor

__all__ = ["group_norm", "layer_norm", "rms_norm"]


def _reference(x: np.ndarray, eps: float, center: bool) -> np.ndarray:
    x = x - x.mean(-1, keepdims=True) if center else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def _factors(x: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    """The two factors of a norm. The mean goes first: E[x²] − E[x]² cancels."""
    x = x - x.mean(-1, keepdims=True) if center else x
    return x, rsqrt((x * x).mean(-1, keepdims=True) + eps)


def _gradient(g: Tensor, y: Tensor, x: Tensor, eps: float, center: bool) -> Tensor:
    level = g - g.mean(-1, keepdims=True) if center else g
    return (level - y * (g * y).mean(-1, keepdims=True)) * _factors(x, eps, center)[1]


NORMALIZE = Op(  # over the last axis; eps, and whether to subtract the mean
    "normalize",
    same,
    _reference,
    _gradient,
    lambda *arguments: Tensor.__mul__(*_factors(*arguments)),
    stable=True,
    carries=lambda node, _, axis: axis if axis < len(node.shape) - 1 else None,
)


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of each channel, with channels last: the mean, the deviations from it, and the variance."""
    mean = x.mean(range(x.ndim - 1))
    centered = x - mean
    return mean, centered, (centered * centered).mean(range(x.ndim - 1))


def _batch_reference(x: np.ndarray, gain: np.ndarray, eps: np.ndarray) -> np.ndarray:
    axes = tuple(range(x.ndim - 1))
    return (x - x.mean(axes)) * (gain / np.sqrt(x.var(axes) + eps))


def _lower_batch_norm(x: Tensor, gain: Tensor, eps: Tensor) -> Tensor:
    _, centered, variance = batch_moments(x)
    return centered * (rsqrt(variance + eps) * gain)


def _batch_gradients(g: Tensor, y: Tensor, x: Tensor, gain: Tensor, eps: Tensor) -> tuple[Tensor, ...]:
    """Two sums over the batch, which can share a pass. Op by op there would be a third, which waits for them."""
    _, centered, variance = batch_moments(x)
    scale, count, axes = rsqrt(variance + eps), x.size // gain.size, range(x.ndim - 1)
    of_gain = (g * centered).sum(axes) * scale
    of_x = (g - g.sum(axes) / count - centered * (of_gain * scale / count)) * (scale * gain)
    return of_x, of_gain, of_gain * gain * scale * scale * -0.5


# Over all axes but the last. The gain and eps have an element for each channel.
BATCH_NORM = Op("batch_norm", same, _batch_reference, _batch_gradients, _lower_batch_norm)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalize(op: str, x: Operand, weight: Operand, bias: Operand, eps: float, center: bool) -> Tensor:
    """Normalises the last axis, or as many as the weight or bias has."""
    x = floats(x)
    weight, bias = (None if t is None else floats(t) for t in (weight, bias))
    given = [t for t in (weight, bias) if t is not None]
    axes = max([1, *(t.ndim for t in given)])
    if x.ndim < axes or any(t.shape != x.shape[-axes:] for t in given):
        raise shape_error(op, "the weight and bias must have the shape of the last axes", x, *given)
    rows = x.reshape(*x.shape[:-axes], -1)
    return _affine(apply(NORMALIZE, [rows], float(eps), center).reshape(x.shape), weight, bias)


def layer_norm(x: Operand, weight: Operand = None, bias: Operand = None, eps: float = 1e-5) -> Tensor:
    """Layer normalisation: `(x − mean) / √(variance + eps) · weight + bias`.

    It works over the last axis, or over as many axes as `weight` has.
    """
    return _normalize("layer_norm", x, weight, bias, eps, center=True)


def rms_norm(x: Operand, weight: Operand = None, eps: float = 1e-6) -> Tensor:
    """RMS normalisation: `x / √(mean(x²) + eps) · weight`.

    It works over the last axis, or over as many axes as `weight` has.
    """
    return _normalize("rms_norm", x, weight, None, eps, center=False)


def group_norm(x: Operand, groups: int, weight: Operand = None, bias: Operand = None, eps: float = 1e-5) -> Tensor:
    """Group normalisation of (batch, channels, …).

    The channels are cut into `groups`, and each group is normalised as by `mn.layer_norm`, with `eps`. `weight` and
    `bias` have a number for each channel.
    """
    x, groups = floats(x), integer("group_norm", "groups", groups, 1)
    if x.ndim < 2 or x.shape[1] % groups:
        raise shape_error("group_norm", f"needs (batch, channels, …) with channels divisible by {groups}", x)

    weight, bias = (None if t is None else floats(t) for t in (weight, bias))
    for t in (weight, bias):
        if t is not None and t.shape != x.shape[1:2]:
            raise shape_error("group_norm", f"the weight and bias must have shape {x.shape[1:2]}", x, t)

    def group_mean(t: Tensor) -> Tensor:
        """For each channel, the mean of its group."""
        channels = t.mean(range(1, t.ndim - 1), keepdims=True)
        grouped = channels.reshape(len(t), groups, -1)
        return expand(grouped.mean(-1, keepdims=True), grouped.shape).reshape(channels.shape)

    x = channels_last(x)  # as the convolutions around it have them
    centered = x - group_mean(x)
    scale = rsqrt(group_mean(centered * centered) + float(eps))
    return channels_first(_affine(centered, _affine(scale, weight, None), bias))
