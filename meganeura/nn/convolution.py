"""Convolution, pooling and upsampling layers, on (batch, channels, …)."""

from __future__ import annotations

from typing import Any

from ..ops import Tensor, conv, layout
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.conv import Pair, per_axis
from ..ops.core import Operand, floats
from ..ops.resize import resize_settings, resized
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
        padding_mode: str = "zeros",
    ) -> None:
        op, axes = type(self).__name__, self._axes
        size = per_axis(op, "kernel_size", kernel_size, 1, axes)
        if isinstance(padding, str):
            reach = [d * (k - 1) for d, k in zip(per_axis(op, "dilation", dilation, 1, axes), size)]
            if padding != "valid" and (
                padding != "same" or any(r % 2 for r in reach) or max(per_axis(op, "stride", stride, 1, axes)) > 1
            ):
                raise argument_error(op, 'padding may be numbers, "valid", or "same" for an odd window and stride 1')
            padding = [r // 2 * (padding == "same") for r in reach]
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self._mode = layout.pad_mode(op, "padding_mode", padding_mode, "zeros")
        shape = (out_channels, _per_group(op, in_channels, out_channels, groups), *size)
        self.weight, self.bias = init.weight_and_bias(shape, out_channels if bias else None)

    def forward(self, x: Operand) -> Tensor:
        op, padding = f"conv{self._axes}d", self.padding
        x, weight = conv.conv_operands(op, self._axes, x, self.weight)
        if self._mode != "constant":
            widths = [(p, p) for p in (0, *per_axis(op, "padding", padding, 0, self._axes), 0)]
            x, padding = conv.channels_first(layout.pad(conv.channels_last(x), widths, mode=self._mode)), 0
        return conv.convolve(op, x, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """A convolution of (batch, channels, length). The weight is (out_channels, in_channels / groups, kernel_size)."""

    _axes = 1


class Conv2d(_Convolution):
    """A convolution of (batch, channels, H, W). The weight is (out_channels, in_channels / groups, kH, kW)."""

    _axes = 2


class Conv3d(_Convolution):
    """A convolution of (batch, channels, D, H, W). The weight is (out_channels, in_channels / groups, kD, kH, kW)."""

    _axes = 3


class ConvTranspose2d(Module):
    """Applies `mn.conv_transpose2d`. The weight is (in_channels, out_channels / groups, kH, kW).

    `output_padding` adds rows and columns at the end of the result. `padding` must be numbers.
    """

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
            *per_axis(op, "kernel_size", kernel_size, 1, 2),
        )
        self.weight, self.bias = init.weight_and_bias(shape, out_channels if bias else None)

    def forward(self, x: Operand) -> Tensor:
        return conv.conv_transpose2d(x, self.weight, self.bias, *self._form)


class _Pool(Module):
    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding


class MaxPool1d(_Pool):
    """Applies `mn.max_pool1d`."""

    def forward(self, x: Operand) -> Tensor:
        return conv.max_pool1d(x, self.kernel_size, self.stride, self.padding)


class AvgPool1d(_Pool):
    """Applies `mn.avg_pool1d`."""

    def forward(self, x: Operand) -> Tensor:
        return conv.avg_pool1d(x, self.kernel_size, self.stride, self.padding)


class MaxPool2d(_Pool):
    """Applies `mn.max_pool2d`."""

    def forward(self, x: Operand) -> Tensor:
        return conv.max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_Pool):
    """Applies `mn.avg_pool2d`."""

    def forward(self, x: Operand) -> Tensor:
        return conv.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


class _AdaptivePool(Module):
    _axes: int

    def __init__(self, output_size: Pair) -> None:
        self.output_size = per_axis(type(self).__name__, "output_size", output_size, 1, self._axes)

    def forward(self, x: Operand) -> Tensor:
        if (x := floats(x)).ndim != 2 + self._axes:
            raise shape_error(type(self).__name__, f"needs (batch, channels, {conv.AXES[self._axes]})", x)
        if not any(n % m for n, m in zip(x.shape[2:], self.output_size)):
            pool = conv.avg_pool1d if self._axes == 1 else conv.avg_pool2d
            return pool(x, [n // m for n, m in zip(x.shape[2:], self.output_size)])
        x = conv.channels_last(x)
        for axis, (n, m) in enumerate(zip(x.shape[1:-1], self.output_size), 1):
            spans = [(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]
            x = layout.stack([layout.narrow(x, axis, start, stop - start).mean(axis) for start, stop in spans], axis)
        return conv.channels_first(x)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages (batch, channels, length) down to `output_size`, whatever the length is."""

    _axes = 1


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (batch, channels, H, W) down to `output_size`, whatever H and W are."""

    _axes = 2


class Upsample(Module):
    """Resizes to `size` or by `scale_factor`. `mode` and `align_corners` are as for `mn.upsample`."""

    def __init__(
        self,
        size: Pair | None = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        resize_settings("Upsample", scale_factor, size, mode)
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, x: Operand) -> Tensor:
        return resized("Upsample", floats(x), self.scale_factor, self.size, self.mode, bool(self.align_corners))
