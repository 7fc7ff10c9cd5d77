"""Functions that rearrange elements. They are index maps, and copy nothing once fused."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..ir.node import user_line
from ..ir.shapes import replaced
from ..ir.types import as_array, promote
from .core import (
    Operand,
    apply,
    argument_error,
    axes_of,
    axis_of,
    broadcasts_to,
    cast,
    expand,
    integer,
    integers,
    is_several,
    shape_error,
    tensor,
)
from .habits import numpy_keywords
from .identity import may_be_identity
from .tensor import Tensor

Span = tuple[int, int, int]


@may_be_identity
def reshape(x: Operand, shape: int | Iterable[int]) -> Tensor:
    """The same elements in row-major order under another shape. One size may be −1."""
    x = tensor(x)
    asked = sizes = integers("reshape", "a size", shape, -1)
    if asked.count(-1) == 1 and 0 not in asked:
        sizes = replaced(asked, asked.index(-1), x.size // -math.prod(asked))
    if -1 in sizes or math.prod(sizes) != x.size:
        raise shape_error("reshape", f"{x.size} elements do not make shape {asked}", x)
    return x if sizes == x.shape else apply("reshape", [x], sizes)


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
    """`x` without those axes of size 1; by default without all of them."""
    x = tensor(x)
    axes = axes_of("squeeze", x, axis)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise shape_error("squeeze", f"axis {axis} must have size 1", x)
    return reshape(x, [n for i, n in enumerate(x.shape) if n != 1 or i not in axes])


@may_be_identity
@numpy_keywords
def expand_dims(x: Operand, axis: int | Iterable[int]) -> Tensor:
    """`x` with new axes of size 1, which stand at `axis` in the result."""
    x, given = tensor(x), integers("expand_dims", "axis", axis)
    ndim, sizes = x.ndim + len(given), iter(x.shape)
    if len(axes := {axis_of("expand_dims", x, one, ndim) for one in given}) < len(given):
        raise shape_error("expand_dims", f"an axis is repeated in {axis}", x)
    return reshape(x, [1 if i in axes else next(sizes) for i in range(ndim)])


@may_be_identity
def transpose(x: Operand, axes: Iterable[int] | None = None) -> Tensor:
    """The axes in the order `axes`; by default reversed."""
    x = tensor(x)
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of("transpose", x, axes)
    if len(order) != x.ndim:
        raise shape_error("transpose", f"axes {axes} must name all {x.ndim} axes; to exchange two use .swapaxes", x)
    return x if order == tuple(range(x.ndim)) else apply("transpose", [x], order)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    first, second = axis_of("swapaxes", x, first), axis_of("swapaxes", x, second)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return transpose(x, order)


@may_be_identity
def broadcast_to(x: Operand, shape: int | Iterable[int]) -> Tensor:
    """`x` repeated along new leading axes and axes of size 1."""
    x, sizes = tensor(x), integers("broadcast_to", "a size", shape, 0)
    if not broadcasts_to(x.shape, sizes):
        raise shape_error("broadcast_to", f"it does not broadcast to {sizes}", x)
    return expand(x, sizes)


def sliced(x: Tensor, spans: Sequence[Span]) -> Tensor:
    """(start, count, step) of each axis."""
    spans = tuple((start, count, step if count > 1 else 1) for start, count, step in spans)
    return x if spans == tuple((0, n, 1) for n in x.shape) else apply("slice", [x], spans)


def narrow(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    return sliced(x, [(start, count, step) if i == axis % x.ndim else (0, n, 1) for i, n in enumerate(x.shape)])


def padded(x: Tensor, spans: Sequence[Span], value: float = 0) -> Tensor:
    """(before, after, step) of each axis: the elements stand `step` apart, and all else is `value`."""
    if all(span == (0, 0, 1) for span in spans):
        return x
    return apply("pad", [x], tuple(spans), np.dtype(x.dtype).type(value).item())


def pad_axis(x: Tensor, axis: int, before: int, after: int, step: int = 1, value: float = 0) -> Tensor:
    return padded(x, [(before, after, step) if i == axis % x.ndim else (0, 0, 1) for i in range(x.ndim)], value)


@may_be_identity
def pad(x: Operand, widths: Any, value: float = 0) -> Tensor:
    """`x` with `value` around it. `widths` is a number, a (before, after) pair, or a pair for each axis."""
    x = tensor(x)
    given = as_array(widths, f"pad's widths (at {user_line()})", "int32")
    if not broadcasts_to(given.shape, (x.ndim, 2)) or (given < 0).any():
        raise shape_error("pad", f"widths {widths} must give a (before, after) pair, both ≥ 0, for each axis", x)
    spans = [(before, after, 1) for before, after in np.broadcast_to(given, (x.ndim, 2)).tolist()]
    if is_several(value):
        raise argument_error("pad", f"the value must be one number, not {value!r}")
    return padded(x, spans, as_array(value, f"pad's value (at {user_line()})", x.dtype if value else None).item())


@may_be_identity
@numpy_keywords
def flip(x: Operand, axis: int | Iterable[int] | None = None) -> Tensor:
    """The elements in reverse order along the axes; by default all of them."""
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
    """The tensors end to end along `axis`."""
    parts = _several("concat", xs)
    axis = axis_of("concat", parts[0], axis)
    if len({(x.ndim, replaced(x.shape, axis)) for x in parts}) > 1:
        raise shape_error("concat", f"the shapes may differ only in axis {axis}", *parts)
    dtype = promote(*(x.dtype for x in parts))
    parts = [cast(x, dtype) for x in parts]
    while len(parts) > 1:
        pairs = [parts[i : i + 2] for i in range(0, len(parts), 2)]
        parts = [apply("concat", pair, axis) if len(pair) == 2 else pair[0] for pair in pairs]
    return parts[0]


@numpy_keywords
def stack(xs: Iterable[Operand], axis: int = 0) -> Tensor:
    """Tensors of one shape along a new axis."""
    parts = _several("stack", xs)
    shape = parts[0].shape
    if any(x.shape != shape for x in parts):
        raise shape_error("stack", "the shapes must be equal", *parts)
    axis = axis_of("stack", parts[0], axis, len(shape) + 1)
    return concat([reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


@may_be_identity
@numpy_keywords
def split(x: Operand, sections_or_indices: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`x` in that many equal parts, or cut at those positions."""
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
    return apply("windows", [x], axis, size, stride, dilation)
