"""Convolution and pooling.

Users' tensors have channels first. Each function works with channels last, where they fill a vector or a matmul's
columns, between two transposes; the rewrite rules cancel those between neighbouring layers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..ir import Shape
from . import layout, reductions
from .arguments import argument_error, integer, integers, shape_error
from .conv_ops import CONV, CONV_INPUT, Conv
from .core import Operand, apply, floats
from .layout import window_count
from .pool_ops import MAX_POOL, pool_windows
from .reductions import FIRST_MAX
from .tensor import Tensor

__all__ = ["avg_pool1d", "avg_pool2d", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "max_pool1d", "max_pool2d"]
Pair = int | Sequence[int]
_Pool = Callable[[Tensor, Shape, Conv], Tensor]  # of two axes, with channels last
AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def per_axis(op: str, name: str, value: Pair, least: int, axes: int) -> tuple[int, ...]:
    """A setting for each spatial axis, given as one number or as one for each."""
    values = integers(op, name, value, least)
    if len(values) not in (1, axes):
        more = {1: "", 2: " or two", 3: " or three"}.get(axes, f" or {axes}")
        raise argument_error(op, f"{name} must be one integer{more}, not {value!r}")
    return values * (axes // len(values))


def channels_last(x: Tensor) -> Tensor:
    return layout.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return layout.moveaxis(x, -1, 1)


def _form(op: str, axes: int, stride: Pair, padding: Pair, dilation: Pair, groups: int) -> Conv:
    strides, pads = per_axis(op, "stride", stride, 1, axes), per_axis(op, "padding", padding, 0, axes)
    return Conv(strides, pads, per_axis(op, "dilation", dilation, 1, axes), integer(op, "groups", groups, 1))


def _of_one_row(form: Conv) -> Conv:
    """One axis becomes two inside the transposes, where a reshape does not keep them apart."""
    return Conv((1, *form.stride), (0, *form.padding), (1, *form.dilation), form.groups)


def _check_window(op: str, x: Tensor, size: Sequence[int], form: Conv, *shown: Tensor) -> None:
    for length, n, stride, padding, dilation in zip(x.shape[2:], size, *form[:3]):
        if window_count(length + 2 * padding, n, stride, dilation) < 1:
            raise shape_error(op, "the window is larger than the padded input", *shown)


def _with_bias(op: str, y: Tensor, bias: Operand) -> Tensor:
    if bias is not None:
        if (bias := floats(bias)).shape != y.shape[-1:]:
            raise shape_error(op, f"the bias must have shape {y.shape[-1:]}", bias)
        y = y + bias
    return channels_first(y)


def _convolved(x: Tensor, w: Tensor, form: Conv) -> Tensor:
    """With channels last."""
    if x.ndim == 3:
        return apply(CONV, [x[:, None], w[:, :, None]], _of_one_row(form))[:, 0]
    if x.ndim == 4:
        return apply(CONV, [x, w], form)
    # The windows of the first axis join the batch, and their elements each group's channels.
    (stride, *_), (padding, *_), (dilation, *_), groups = form
    rest = Conv(form.stride[1:], form.padding[1:], form.dilation[1:], groups)
    x = layout.windows(layout.pad_axis(x, 1, padding, padding), 1, w.shape[2], stride, dilation)
    grouped = layout.moveaxis(x.reshape(*x.shape[:-1], groups, -1), 2, -2)
    flat = grouped.reshape(x.shape[0] * x.shape[1], *x.shape[3:-1], -1)
    y = _convolved(flat, w.swapaxes(1, 2).reshape(len(w), -1, *w.shape[3:]), rest)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def convolve(
    op: str, x: Tensor, w: Tensor, bias: Operand, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    """Over any number of spatial axes."""
    form = _form(op, x.ndim - 2, stride, padding, dilation, groups)
    if x.shape[1] != (channels := w.shape[1] * form.groups):
        problem = f"the weight takes {channels} channels, but the input has {x.shape[1]} on axis 1, where they must be"
        raise shape_error(op, problem, x, w)
    if w.shape[0] % form.groups:
        raise shape_error(op, f"groups={form.groups} must divide the weight's {w.shape[0]} filters", x, w)
    _check_window(op, x, w.shape[2:], form, x, w)
    return _with_bias(op, _convolved(channels_last(floats(x)), floats(w), form), bias)


def conv_operands(op: str, axes: int, x: Operand, weight: Operand) -> tuple[Tensor, Tensor]:
    x, weight = floats(x), floats(weight)
    if not x.ndim == weight.ndim == 2 + axes:
        raise shape_error(op, f"needs (batch, in, {AXES[axes]}) and (out, in / groups, {AXES[axes]})", x, weight)
    return x, weight


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `x` of (batch, in, H, W) with a `weight` of (out, in / groups, kH, kW)."""
    return convolve("conv2d", *conv_operands("conv2d", 2, x, weight), bias, stride, padding, dilation, groups)


def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `x` of (batch, in, length) with a `weight` of (out, in / groups, size)."""
    return convolve("conv1d", *conv_operands("conv1d", 1, x, weight), bias, stride, padding, dilation, groups)


def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves `x` of (batch, in, D, H, W) with a `weight` of (out, in / groups, kD, kH, kW)."""
    return convolve("conv3d", *conv_operands("conv3d", 3, x, weight), bias, stride, padding, dilation, groups)


def conv_transpose2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    output_padding: Pair = 0,
) -> Tensor:
    """The transposed convolution of `x` of (batch, in, H, W) with a `weight` of (in, out / groups, kH, kW).

    `output_padding` adds rows and columns at the end of the result. It must be less than the stride.
    """
    op = "conv_transpose2d"
    x, weight, form = floats(x), floats(weight), _form(op, 2, stride, padding, dilation, groups)
    if x.ndim != 4 or weight.ndim != 4 or x.shape[1] != weight.shape[0] or x.shape[1] % form.groups:
        raise shape_error(op, "needs (batch, in, height, width) and (in, out / groups, height, width)", x, weight)
    extra = per_axis(op, "output_padding", output_padding, 0, 2)
    if any(e >= s for e, s in zip(extra, form.stride)):
        raise argument_error(op, f"output_padding {extra} must be less than the stride {form.stride}")
    sizes = [
        (n - 1) * step - 2 * p + d * (k - 1) + 1 + e
        for n, k, step, p, d, e in zip(x.shape[2:], weight.shape[2:], *form[:3], extra)
    ]
    if min(sizes) < 1:
        raise shape_error(op, f"padding {form.padding} leaves nothing of the result", x, weight)
    shape = (x.shape[0], *sizes, weight.shape[1] * form.groups)
    return _with_bias(op, apply(CONV_INPUT, [channels_last(x), weight], form, shape), bias)


def _pool(op: str, axes: int, pool: _Pool, x: Operand, size: Pair, stride: Pair | None, padding: Pair) -> Tensor:
    x, window = floats(x), per_axis(op, "size", size, 1, axes)
    form = _form(op, axes, window if stride is None else stride, padding, 1, 1)
    if x.ndim != 2 + axes:
        raise shape_error(op, f"needs (batch, channels, {AXES[axes]})", x)
    if any(2 * p > n for p, n in zip(form.padding, window)):
        raise argument_error(op, f"padding {form.padding} must be at most half the window {window}")
    _check_window(op, x, window, form, x)
    if axes == 1:
        return channels_first(pool(channels_last(x)[:, None], (1, *window), _of_one_row(form))[:, 0])
    return channels_first(pool(channels_last(x), window, form))


def _maxima(x: Tensor, window: Shape, form: Conv) -> Tensor:
    if 1 < math.prod(-(-n // step) for n, step in zip(window, form.stride)) <= 9:  # the windows that hold an element
        return apply(MAX_POOL, [x], window, form)
    x = pool_windows(x, window, form, -math.inf)
    return apply(FIRST_MAX, [x], 3).reshape(*x.shape[:3], -1)


def _means(x: Tensor, window: Shape, form: Conv) -> Tensor:
    return reductions.mean(pool_windows(x, window, form, 0), 3)


def max_pool1d(x: Operand, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The maximum of each window of (batch, channels, length). The gradient goes to the first maximum."""
    return _pool("max_pool1d", 1, _maxima, x, size, stride, padding)


def max_pool2d(x: Operand, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The maximum of each window of (batch, channels, H, W). The gradient goes to the first maximum."""
    return _pool("max_pool2d", 2, _maxima, x, size, stride, padding)


def avg_pool1d(x: Operand, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The mean of each window of (batch, channels, length). Padding counts as zeros."""
    return _pool("avg_pool1d", 1, _means, x, size, stride, padding)


def avg_pool2d(x: Operand, size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The mean of each window of (batch, channels, H, W). Padding counts as zeros."""
    return _pool("avg_pool2d", 2, _means, x, size, stride, padding)
