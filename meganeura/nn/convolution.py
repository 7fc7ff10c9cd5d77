"""Convolution and pooling layers, on (batch, channels, …)."""

from __future__ import annotations

from ..ops import Tensor, conv
from ..ops.conv import Pair, pair, single
from ..ops.core import Operand, argument_error, integer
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
