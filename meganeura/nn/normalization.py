"""Normalisation layers. Their gains and biases are exempt from weight decay."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from ..ops import Tensor, norms
from ..ops.arguments import integer, integers, shape_error
from ..ops.conv import channels_first, channels_last
from ..ops.core import Operand, apply, expand, floats, full
from ..ops.elementwise import rsqrt
from ..ops.marks import if_gathering
from ..ops.state import Buffer, Parameter
from .module import Module


def _filled(shape: int | Sequence[int], value: float, wanted: bool) -> Parameter | None:
    return Parameter(np.full(integers("layer", "a size", shape, 1), value), decay=False) if wanted else None


class _LastAxes(Module):
    def __init__(self, normalized_shape: int | Sequence[int], eps: float, elementwise_affine: bool) -> None:
        self.normalized_shape = integers(type(self).__name__, "normalized_shape", normalized_shape, 1)
        self.eps, self.weight = eps, _filled(self.normalized_shape, 1, elementwise_affine)

    def _gain(self) -> Operand:
        """Without a weight, ones say which axes to normalise."""
        return np.ones(self.normalized_shape) if self.weight is None else self.weight


class LayerNorm(_LastAxes):
    """Applies `mn.layer_norm` over the last axes, which have the sizes `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.bias = _filled(self.normalized_shape, 0, elementwise_affine and bias)

    def forward(self, x: Operand) -> Tensor:
        return norms.layer_norm(x, self._gain(), self.bias, self.eps)


class RMSNorm(_LastAxes):
    """Applies `mn.rms_norm` over the last axes, which have the sizes `normalized_shape`.

    The default `eps` is 1e-6, which is not PyTorch's.
    """

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float = 1e-6, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, x: Operand) -> Tensor:
        return norms.rms_norm(x, self._gain(), self.eps)


class GroupNorm(Module):
    """Applies `mn.group_norm` to `num_channels` channels in `num_groups` groups."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups, self.eps = num_groups, eps
        self.weight, self.bias = _filled(num_channels, 1, affine), _filled(num_channels, 0, affine)

    def forward(self, x: Operand) -> Tensor:
        return norms.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Module):
    _further_axes: ClassVar[dict[int, str]]  # by the number of dimensions

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True) -> None:
        self.eps, self.momentum, size = eps, momentum, integer(type(self).__name__, "num_features", num_features, 1)
        self.weight, self.bias = _filled(size, 1, affine), _filled(size, 0, affine)
        self.running_mean, self.running_var = Buffer(np.zeros(size)), Buffer(np.ones(size))
        self.num_batches_tracked = Buffer(0)

    def forward(self, x: Operand) -> Tensor:
        if (x := floats(x)).ndim not in self._further_axes or x.shape[1] != self.running_mean.size:
            shapes = " or ".join(f"(batch, {self.running_mean.size}{axes})" for axes in self._further_axes.values())
            raise shape_error(type(self).__name__, f"needs {shapes}", x)
        x = channels_last(x)
        count, (mean, _, variance) = x.size // x.shape[-1], norms.batch_moments(x)
        choose = partial(if_gathering, self.running_mean, count)
        # A layer that is applied twice in one call takes in both batches, in turn.
        batches = self.num_batches_tracked._pending(x)
        self.num_batches_tracked._assign(choose(batches + 1, batches), x)
        momentum = 1 / (batches + 1) if self.momentum is None else self.momentum
        for buffer, seen in ((self.running_mean, mean), (self.running_var, variance * (count / max(count - 1, 1)))):
            old = buffer._pending(x)
            buffer._assign(choose(old + (seen - old) * momentum, old), x)

        gain = full(mean.shape, 1) if self.weight is None else self.weight
        by_batch = apply(norms.BATCH_NORM, [x, gain, expand(floats(self.eps), mean.shape)])
        y = choose(by_batch, (x - self.running_mean) * (rsqrt(self.running_var + self.eps) * gain))
        return channels_first(y if self.bias is None else y + self.bias)


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of (batch, channels) or (batch, channels, length).

    `num_features` and `momentum` are as for `nn.BatchNorm2d`.
    """

    _further_axes: ClassVar = {2: "", 3: ", length"}


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of (batch, channels, H, W).

    In training it normalises each channel by the batch's statistics, and updates its running ones. In evaluation, and
    while it is frozen, it normalises by the running ones.

    Training needs at least two values for each channel. One value is an error, except in the batch that is left over at
    the end of an epoch of `mn.fit`. That batch is normalised as in evaluation.

    Args:
        num_features: The number of channels.
        momentum: The share that each batch has in the running statistics. `None` gives the plain average of all batches
            so far.
    """

    _further_axes: ClassVar = {4: ", height, width"}
