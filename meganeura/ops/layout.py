"""Functions that rearrange elements. They are index maps, and copy nothing once fused."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..ir import Node, Op
from ..ir.index import Index, ravel, unravel
from ..ir.kernel import Needs, Value, tails
from ..ir.node import user_line
from ..ir.op import Type, along
from ..ir.types import INT32, as_array, promote, replaced
from .advice import numpy_keywords
from .arguments import argument_error, axes_of, axis_of, broadcasts_to, integer, integers, is_several, shape_error
from .core import RESHAPE, Operand, apply, cast, expand, tensor, view
from .identity import may_be_identity
from .tensor import Tensor

__all__ = ["broadcast_to", "concat", "expand_dims", "flip", "pad", "reshape", "split", "squeeze", "stack", "transpose"]
Span = tuple[int, int, int]  # of each axis: a slice's start, count and step; a pad's before, after and step


def window_count(length: int, size: int, stride: int, dilation: int) -> int:
    return (length - dilation * (size - 1) - 1) // stride + 1


TRANSPOSE = view(
    "transpose",
    lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    np.transpose,
    lambda g, y, x, axes: g.transpose([axes.index(axis) for axis in range(x.ndim)]),
    lambda strides, node: ([strides[axis] for axis in node.attrs[0]], 0),
    carries=lambda node, _, axis: node.attrs[0].index(axis),
)


def _slice(x: np.ndarray, spans: Sequence[tuple[int, int, int]]) -> np.ndarray:
    return x[tuple(slice(start, None, step) for start, _, step in spans)][tuple(slice(n) for _, n, _ in spans)]


def _slice_gradient(g: Tensor, y: Tensor, x: Tensor, spans: Sequence[Span]) -> Tensor:
    ends = [sorted((start, start + (count - 1) * step)) for start, count, step in spans]
    g = flip(g, [axis for axis, (_, _, step) in enumerate(spans) if step < 0])
    return padded(g, [(low, n - 1 - high, abs(span[2])) for (low, high), n, span in zip(ends, x.shape, spans)])


def _slice_strides(strides: list[int], node: Node) -> tuple[list[int], int]:
    starts, _, steps = zip(*node.attrs[0])
    return [a * b for a, b in zip(steps, strides)], sum(a * b for a, b in zip(starts, strides))


SLICE = view(
    "slice",
    lambda x, spans: (tuple(count for _, count, _ in spans), x.dtype),
    _slice,
    _slice_gradient,
    _slice_strides,
    carries=lambda node, _, axis: axis if node.attrs[0][axis] == (0, node.inputs[0].shape[axis], 1) else None,
)


def _windows(x: np.ndarray, axis: int, size: int, stride: int, dilation: int) -> np.ndarray:
    spans = sliding_window_view(x, dilation * (size - 1) + 1, axis)[..., ::dilation]
    return np.moveaxis(spans[(slice(None),) * axis + (slice(None, None, stride),)], -1, axis + 1)


def _windows_gradient(g: Tensor, y: Tensor, x: Tensor, axis: int, size: int, stride: int, dilation: int) -> Tensor:
    length, count = x.shape[axis], y.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if stride == size and dilation == 1:  # the windows tile the axis
        return pad_axis(g.reshape(*before, -1, *after), axis, 0, length - count * size)
    spare = length - (count - 1) * stride - 1
    taps = (narrow(g, axis + 1, i, 1).reshape(*before, count, *after) for i in range(size))
    spread = (pad_axis(tap, axis, i * dilation, spare - i * dilation, stride) for i, tap in enumerate(taps))
    return reduce(Tensor.__add__, spread)


def _windows_strides(strides: list[int], node: Node) -> tuple[Sequence[int], int]:
    axis, _, step, dilation = node.attrs
    return replaced(tuple(strides), axis, strides[axis] * step, strides[axis] * dilation), 0


WINDOWS = view(
    "windows",
    lambda x, axis, size, *steps: (replaced(x.shape, axis, window_count(x.shape[axis], size, *steps), size), x.dtype),
    _windows,
    _windows_gradient,
    _windows_strides,
    carries=lambda node, _, axis: None if axis == node.attrs[0] else axis + (axis > node.attrs[0]),
)


def _pad_type(x: Node, spans: Sequence[Span], _value: float) -> Type:
    return tuple(before + (n - 1) * step + 1 + after for n, (before, after, step) in zip(x.shape, spans)), x.dtype


def _pad(x: np.ndarray, spans: Sequence[tuple[int, int, int]], value: float) -> np.ndarray:
    ends = [before + (n - 1) * step + 1 for n, (before, _, step) in zip(x.shape, spans)]
    result = np.full([end + after for end, (_, after, _) in zip(ends, spans)], value, x.dtype)
    result[tuple(slice(before, end, step) for end, (before, _, step) in zip(ends, spans))] = x
    return result


def _pad_needs(value: Value, index: Index) -> Needs:
    axes: list[tuple[int, int, int, int]] = []  # size, source's size, before, step
    for size, length, (before, _, step) in zip(*value.attrs[:3]):
        if axes and size == length and axes[-1][3] == 1:  # an axis with no padding is part of the one before
            outer = axes.pop()
            axes.append((outer[0] * size, outer[1] * size, outer[2] * size, 1))
        else:
            axes.append((size, length, before, step))
    coordinates, tests = [], []
    for coordinate, (_, length, before, step) in zip(unravel(index, [axis[0] for axis in axes]), axes):
        safe, inside = (coordinate - before).within((length - 1) * step + 1)
        coordinates.append(safe // step)
        tests += [*inside, (safe % step) * -1]
    return Needs([(value.args[0], ravel(coordinates, [axis[1] for axis in axes]))], [t for t in tests if t.low < 0])


PAD = Op(
    "pad",
    _pad_type,
    _pad,
    lambda g, y, x, spans, value: sliced(g, [(s[0], n, s[2]) for s, n in zip(spans, x.shape)]),
    exact=True,
    homogeneous=True,
    carries=lambda node, _, axis: axis if node.attrs[0][axis] == (0, 0, 1) else None,
    cost=3,
    flat=lambda node: (node.shape, node.inputs[0].shape, node.attrs[0], repr(node.attrs[1])),
    needs=_pad_needs,
    runs=lambda shape, *_: tails(shape),
)


def _concat_needs(value: Value, index: Index) -> Needs:
    outer, first, second = value.attrs
    row, column = unravel(index, (outer, first + second))
    (left, tests), (right, _) = column.within(first), (column - first).within(second)
    return Needs([(value.args[0], row * first + left), (value.args[1], row * second + right)], tests)


CONCAT: Op = Op(
    "concat",
    lambda a, b, axis: (replaced(a.shape, axis, a.shape[axis] + b.shape[axis]), a.dtype),
    lambda a, b, axis: np.concatenate([a, b], axis),
    lambda g, y, a, b, axis: (narrow(g, axis, 0, a.shape[axis]), narrow(g, axis, a.shape[axis], b.shape[axis])),
    exact=True,
    homogeneous=True,
    carries=along(0),
    cost=4,
    flat=lambda x: (math.prod(x.shape[: x.attrs[0]]), *(math.prod(y.shape[x.attrs[0] :]) for y in x.inputs)),
    needs=_concat_needs,
    runs=lambda outer, first, second: [first + second],
)


@may_be_identity
def reshape(x: Operand, shape: int | Iterable[int]) -> Tensor:
    """Gives the elements another `shape`, in row-major order. One size may be −1. It is also PyTorch's `view`."""
    x = tensor(x)
    asked = sizes = integers("reshape", "a size", shape, -1)
    if asked.count(-1) == 1 and 0 not in asked:
        sizes = replaced(asked, asked.index(-1), x.size // -math.prod(asked))
    if -1 in sizes or math.prod(sizes) != x.size:
        raise shape_error("reshape", f"{x.size} elements do not make shape {asked}", x)
    return x if sizes == x.shape else apply(RESHAPE, [x], sizes)


@may_be_identity
def flatten(op: str, x: Tensor, start: int, end: int) -> Tensor:
    x = x if x.ndim else reshape(x, 1)
    first, last = axis_of(op, x, start), axis_of(op, x, end)
    if first > last:
        raise shape_error(op, f"start_dim={start} comes after end_dim={end}", x)
    return reshape(x, (*x.shape[:first], -1, *x.shape[last + 1 :]))


@may_be_identity
@numpy_keywords
def squeeze(x: Operand, axis: int | Iterable[int] | None = None) -> Tensor:
    """Removes axes of size 1: those in `axis`, or by default all of them."""
    x = tensor(x)
    axes = axes_of("squeeze", x, axis)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise shape_error("squeeze", f"axis {axis} must have size 1", x)
    return reshape(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


@may_be_identity
@numpy_keywords
def expand_dims(x: Operand, axis: int | Iterable[int]) -> Tensor:
    """Adds an axis of size 1 at each position in `axis`. It is PyTorch's `unsqueeze`."""
    x, given = tensor(x), integers("expand_dims", "axis", axis)
    ndim, sizes = x.ndim + len(given), iter(x.shape)
    if len(axes := {axis_of("expand_dims", x, one, ndim) for one in given}) < len(given):
        raise shape_error("expand_dims", f"an axis is repeated in {axis}", x)
    return reshape(x, [1 if i in axes else next(sizes) for i in range(ndim)])


@may_be_identity
def transpose(x: Operand, axes: Iterable[int] | None = None) -> Tensor:
    """Puts the axes in the order `axes`, or by default reverses them. It is PyTorch's `permute`."""
    x = tensor(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of("transpose", x, axes)
    if len(order) != x.ndim:
        raise shape_error("transpose", f"axes {axes} must name all {x.ndim} axes; to exchange two use .swapaxes", x)
    return x if order == tuple(range(x.ndim)) else apply(TRANSPOSE, [x], order)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    """Exchanges the axes `first` and `second`. It is PyTorch's `transpose`."""
    first, second = axis_of("swapaxes", x, first), axis_of("swapaxes", x, second)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return transpose(x, order)


@may_be_identity
def broadcast_to(x: Operand, shape: int | Iterable[int]) -> Tensor:
    """Repeats `x` along new leading axes and axes of size 1, to fill `shape`. It is PyTorch's `expand`."""
    x, sizes = tensor(x), integers("broadcast_to", "a size", shape, 0)
    if not broadcasts_to(x.shape, sizes):
        raise shape_error("broadcast_to", f"it does not broadcast to {sizes}", x)
    return expand(x, sizes)


def sliced(x: Tensor, spans: Sequence[Span]) -> Tensor:
    spans = tuple((start, count, step if count > 1 else 1) for start, count, step in spans)
    return x if spans == tuple((0, n, 1) for n in x.shape) else apply(SLICE, [x], spans)


def narrow(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    return sliced(x, [(start, count, step) if i == axis % x.ndim else (0, n, 1) for i, n in enumerate(x.shape)])


def padded(x: Tensor, spans: Sequence[Span], value: float = 0) -> Tensor:
    """The elements stand `step` apart, and all else is `value`."""
    if all(span == (0, 0, 1) for span in spans):
        return x
    return apply(PAD, [x], tuple(spans), x.dtype.numpy.type(value).item())


def pad_axis(x: Tensor, axis: int, before: int, after: int, step: int = 1, value: float = 0) -> Tensor:
    return padded(x, [(before, after, step) if i == axis % x.ndim else (0, 0, 1) for i in range(x.ndim)], value)


def continued(x: Tensor, axis: int, before: int, after: int, mode: Any) -> Tensor:
    """The axis padded with its own elements, in one of `np.pad`'s modes. Each evenly spaced stretch is a view."""
    places = np.pad(np.arange(x.shape[axis]), (before, after), mode)

    def stretches(places: np.ndarray) -> Iterator[Tensor]:
        while places.size:
            steps = np.diff(places)
            step = int(steps[0]) if steps.size else 1
            count = int(np.append(steps != step, True).argmax()) + 1
            part = narrow(x, axis, int(places[0]), count if step else 1, step)
            yield expand(part, replaced(x.shape, axis, count))
            places = places[count:]

    return concat([*stretches(places[:before]), x, *stretches(places[len(places) - after :])], axis)


def pad_mode(op: str, name: str, mode: str, plain: str) -> str:
    """NumPy's name for it. `plain` is what the caller calls a constant."""
    modes = {plain: "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    if mode not in (*modes, "edge", "wrap"):
        raise argument_error(op, f"{name} must be one of {', '.join(map(repr, modes))}, not {mode!r}")
    return modes.get(mode, mode)


@may_be_identity
def pad(x: Operand, widths: Any, value: float = 0, mode: str = "constant") -> Tensor:
    """Adds elements before and after `x` along its axes.

    Args:
        widths: A (before, after) pair for each axis. As in NumPy, and unlike in PyTorch, the first axis comes first.
            One pair or one number applies to all axes.
        value: What to pad with, in the mode "constant".
        mode: "constant", or a way to make the padding from `x`. "reflect" mirrors it about its ends, "replicate" (or
            "edge") repeats its ends, and "circular" (or "wrap") repeats all of it.
    """
    x, mode = tensor(x), pad_mode("pad", "mode", mode, "constant")
    given = as_array(widths, f"pad's widths (at {user_line()})", INT32)
    if not broadcasts_to(given.shape, (x.ndim, 2)) or (given < 0).any():
        raise shape_error("pad", f"widths {widths} must give a (before, after) pair, both ≥ 0, for each axis", x)
    spans = [(before, after, 1) for before, after in np.broadcast_to(given, (x.ndim, 2)).tolist()]
    if isinstance(value, str):
        raise argument_error("pad", f"the third argument is the value; write mode={value!r}")
    if is_several(value):
        raise argument_error("pad", f"the value must be one number, not {value!r}")
    if mode != "constant":
        if value:
            raise argument_error("pad", 'only mode="constant" takes a value')
        for axis, (before, after, _) in enumerate(spans):
            x = continued(x, axis, before, after, mode)
        return x
    return padded(x, spans, as_array(value, f"pad's value (at {user_line()})", x.dtype if value else None).item())


@may_be_identity
@numpy_keywords
def flip(x: Operand, axis: int | Iterable[int] | None = None) -> Tensor:
    """Reverses the order of the elements along `axis`, or by default along all axes."""
    x = tensor(x)
    axes = axes_of("flip", x, axis)
    return sliced(x, [(n - 1, n, -1) if i in axes else (0, n, 1) for i, n in enumerate(x.shape)])


def _several(op: str, xs: Iterable[Operand]) -> list[Tensor]:
    if not (parts := [tensor(x) for x in xs]):
        raise argument_error(op, "there is nothing to join")
    return parts


@may_be_identity
@numpy_keywords
def concat(xs: Iterable[Operand], axis: int = 0) -> Tensor:
    """Joins the tensors `xs` end to end along `axis`. It is NumPy's `concatenate` and PyTorch's `cat`."""
    parts = _several("concat", xs)
    axis = axis_of("concat", parts[0], axis)
    if len({(x.ndim, replaced(x.shape, axis)) for x in parts}) > 1:
        raise shape_error("concat", f"the shapes may differ only in axis {axis}", *parts)
    dtype = promote(*(x.dtype for x in parts))
    parts = [cast(x, dtype) for x in parts]
    while len(parts) > 1:
        pairs = [parts[i : i + 2] for i in range(0, len(parts), 2)]
        parts = [apply(CONCAT, pair, axis) if len(pair) == 2 else pair[0] for pair in pairs]
    return parts[0]


@numpy_keywords
def stack(xs: Iterable[Operand], axis: int = 0) -> Tensor:
    """Joins the tensors `xs`, which have one shape, along a new axis."""
    parts = _several("stack", xs)
    shape = parts[0].shape
    if any(x.shape != shape for x in parts):
        raise shape_error("stack", "the shapes must be equal", *parts)
    axis = axis_of("stack", parts[0], axis, len(shape) + 1)
    return concat([reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


@may_be_identity
@numpy_keywords
def split(x: Operand, sections_or_indices: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cuts `x` along `axis`, and returns a list of the parts.

    `sections_or_indices` is the number of equal parts, or a list of the positions to cut at. So `split(x, 3)` gives
    three parts, as in NumPy, where PyTorch gives parts of three.
    """
    x = tensor(x)
    axis = axis_of("split", x, axis)
    length = x.shape[axis]
    if is_several(sections_or_indices):
        cuts = list(integers("split", "a position", sections_or_indices))
    else:
        sections = integer("split", "the number of sections", sections_or_indices, 1)
        if length % sections:
            raise shape_error("split", f"axis {axis} does not divide into {sections} equal parts", x)
        cuts = [i * length // sections for i in range(1, sections)]
    spans = [range(length)[start:stop] for start, stop in pairwise([0, *cuts, length])]
    if not all(spans):
        raise shape_error("split", f"cutting axis {axis} at positions {cuts} leaves an empty part", x)
    return [narrow(x, axis, span.start, len(span)) for span in spans]


def windows(x: Tensor, axis: int, size: int, stride: int, dilation: int = 1) -> Tensor:
    """`axis` replaced by two: which window, and the place in it."""
    return apply(WINDOWS, [x], axis, size, stride, dilation)
