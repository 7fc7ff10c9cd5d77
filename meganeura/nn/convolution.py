"""Convolution, pooling and upsampling layers, on (batch, channels, …)."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..ops import Tensor, conv, layout
from ..ops.arguments import argument_error, integer, integers, is_several, shape_error
from ..ops.conv import Pair, pair, single
from ..ops.core import Operand, floats
from ..ops.indexing import take
from . import init
from .module import Module


def _per_group(op: str, channels: int, other: int, groups: int) -> int:
    if channels % integer(op, "groups", groups, 1) or other % groups:
        raise argument_error(op, f"groups={groups} must divide both numbers of channels, {channels} and {other}")
    return channels // groups


class _Convolution(Module):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        op = type(self).__name__
        size = (single if self._axes == 1 else pair)(op, "kernel_size", kernel_size, 1)
        if isinstance(padding, str):
            reach = [d * (k - 1) for d, k in zip(pair(op, "dilation", dilation, 1), size)]
            if padding != "valid" and (
                padding != "same" or any(r % 2 for r in reach) or max(pair(op, "stride", stride, 1)) > 1
            ):
                raise argument_error(op, 'padding may be numbers, "valid", or "same" for an odd window and stride 1')
            padding = [r // 2 * (padding == "same") for r in reach]
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        shape = (out_channels, _per_group(op, in_channels, out_channels, groups), *size)
        self.weight, self.bias = init.weight_and_bias(shape, out_channels if bias else None)


class Conv1d(_Convolution):
    """See `mn.conv1d`. The weight is (out_channels, in_channels / groups, kernel_size)."""

    _axes = 1

    def forward(self, x: Operand) -> Tensor:
        return conv.conv1d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv2d(_Convolution):
    """See `mn.conv2d`. The weight is (out_channels, in_channels / groups, *kernel_size)."""

    _axes = 2

    def forward(self, x: Operand) -> Tensor:
        return conv.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class ConvTranspose2d(Module):
    """See `mn.conv_transpose2d`. The weight is (in_channels, out_channels / groups, *kernel_size)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Pair = 1,
    ) -> None:
        op = "ConvTranspose2d"
        self._form = stride, padding, dilation, groups, output_padding
        shape = (
            in_channels,
            _per_group(op, out_channels, in_channels, groups),
            *pair(op, "kernel_size", kernel_size, 1),
        )
        self.weight, self.bias = init.weight_and_bias(shape, out_channels if bias else None)

    def forward(self, x: Operand) -> Tensor:
        return conv.conv_transpose2d(x, self.weight, self.bias, *self._form)


class _Pool(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding


class MaxPool2d(_Pool):
    """See `mn.max_pool2d`."""

    def forward(self, x: Operand) -> Tensor:
        return conv.max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_Pool):
    """See `mn.avg_pool2d`."""

    def forward(self, x: Operand) -> Tensor:
        return conv.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


class AdaptiveAvgPool2d(Module):
    """Averages (batch, channels, H, W) down to `output_size`, whatever H and W are."""

    def __init__(self, output_size: Pair) -> None:
        self.output_size = pair("AdaptiveAvgPool2d", "output_size", output_size, 1)

    def forward(self, x: Operand) -> Tensor:
        if (x := floats(x)).ndim != 4:
            raise shape_error("AdaptiveAvgPool2d", "needs (batch, channels, height, width)", x)
        if not any(n % m for n, m in zip(x.shape[2:], self.output_size)):
            return conv.avg_pool2d(x, [n // m for n, m in zip(x.shape[2:], self.output_size)])
        x = conv.channels_last(x)
        for axis, (n, m) in enumerate(zip(x.shape[1:3], self.output_size), 1):
            spans = [(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]
            x = layout.stack([layout.narrow(x, axis, start, stop - start).mean(axis) for start, stop in spans], axis)
        return conv.channels_first(x)


class Upsample(Module):
    """Resizes the axes after batch and channels to `size`, or by a whole `scale_factor`.

    `mode` is "nearest", or "linear", "bilinear" or "trilinear", which all interpolate along each of those axes.
    """

    def __init__(
        self,
        size: Pair | None = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        op = "Upsample"
        if (size is None) == (scale_factor is None):
            raise argument_error(op, "give either size or scale_factor")
        if mode not in ("nearest", "linear", "bilinear", "trilinear"):
            raise argument_error(op, f'mode must be "nearest", "linear", "bilinear" or "trilinear", not {mode!r}')
        factors = scale_factor if is_several(scale_factor) else [scale_factor]
        factors = [int(f) if isinstance(f, float) and f.is_integer() else f for f in factors]
        self._by_factor, self.mode, self.align_corners = size is None, mode, align_corners
        self._numbers = integers(op, "scale_factor", factors, 1) if size is None else integers(op, "size", size, 1)

    def forward(self, x: Operand) -> Tensor:
        if (x := floats(x)).ndim < 3 or len(self._numbers) not in (1, x.ndim - 2):
            raise shape_error("Upsample", "needs (batch, channels, …) and one number, or one for each further axis", x)
        old = np.array(x.shape[2:])
        new = (old if self._by_factor else np.ones_like(old)) * self._numbers
        if self.mode == "nearest" and not (new % old).any():
            return conv.upsample(x, new // old)
        x = conv.channels_last(x)
        for axis, size in enumerate(new.tolist(), 1):
            x = self._resize(x, axis, size)
        return conv.channels_first(x)

    def _resize(self, x: Tensor, axis: int, size: int) -> Tensor:
        n = x.shape[axis]
        if self.mode == "nearest":  # in float32, so that a place on a border falls on the side that it does in PyTorch
            return take(x, (np.arange(size, dtype=np.float32) * np.float32(n / size)).astype(int).clip(0, n - 1), axis)
        places = np.linspace(0, n - 1, size) if self.align_corners else (np.arange(size) + 0.5) * n / size - 0.5
        share, below = np.modf(places.clip(0, n - 1))
        low, high = (take(x, np.minimum(below.astype(int) + i, n - 1), axis) for i in (0, 1))
        return low + (high - low) * share.reshape(-1, *[1] * (x.ndim - axis - 1))
