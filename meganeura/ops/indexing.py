"""Subscripts, gathers and scatters. Negative indices wrap; any other index out of range is an error."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import RangeError
from ..ir.node import user_line
from ..ir.shapes import replaced
from ..ir.types import as_array, extremes
from . import elementwise, layout
from .core import (
    Operand,
    apply,
    arange,
    argument_error,
    axis_of,
    broadcasts_to,
    cast,
    expand,
    integer,
    joint_shape,
    shape_error,
    tensor,
    type_error,
)
from .tensor import Tensor


class Bounds(NamedTuple):
    """The values that indices may have: low … high − 1, and `ignored`."""

    op: str
    low: int
    high: int
    ignored: int | None = None

    def error(self, what: str, value: int, source: str) -> RangeError:
        also = "" if self.ignored is None else f" (or {self.ignored}, which is ignored)"
        allowed = f"{self.low} to {self.high - 1}{also}"
        return RangeError(f"{self.op}: {what} holds {value}, outside the range {allowed} (at {source})")

    def verify(self, values: np.ndarray, what: str, source: str) -> None:
        least, greatest = extremes(values)
        if least < self.low or greatest >= self.high:
            bad = values[((values < self.low) | (values >= self.high)) & (values != self.ignored)]
            if bad.size:
                raise self.error(what, int(bad[0]), source)


def checked(indices: Operand, bounds: Bounds) -> Tensor:
    """`indices` as a tensor that is known to be in bounds: constants are checked now, all others at each call."""
    result = tensor(indices)
    if result.dtype != "int32":
        hint = "; a mask would give a shape that depends on the data, so use mn.where" * (result.dtype == "bool")
        raise type_error(bounds.op, f"indices must be integers{hint}", result)
    if isinstance(indices, Tensor):
        return apply("checked", [result], bounds)
    bounds.verify(as_array(indices, "indices"), "the index array", user_line())
    return result


def wrapped(op: str, indices: Operand, length: int) -> Tensor:
    indices = checked(indices, Bounds(op, -length, length))
    return elementwise.where(indices < 0, indices + length, indices)


def _as_table(x: Tensor, axis: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as (batch, rows, width) with `axis` in the middle, and the indices as (batch, count)."""
    batch = math.prod(x.shape[:axis])
    return x.reshape(batch, x.shape[axis], -1), expand(indices.reshape(1, -1), (batch, indices.size))


def pick(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, for indices that are checked and not negative."""
    return apply("gather", _as_table(x, axis, indices)).reshape(replaced(x.shape, axis, *indices.shape))


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`; by default of the flattened tensor."""
    x = tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_of("take", x, axis)
    return pick(x, wrapped("take", indices, x.shape[axis]), axis)


def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """For each element of `indices`, the element of `x` at that position along `axis` and its own along the others."""
    x = tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_of("take_along_axis", x, axis)
    indices = wrapped("take_along_axis", indices, x.shape[axis])
    if indices.ndim != x.ndim or any(
        i != axis and a != b and 1 not in (a, b) for i, (a, b) in enumerate(zip(x.shape, indices.shape))
    ):
        raise shape_error("take_along_axis", f"the shapes must have one rank and broadcast off axis {axis}", x, indices)
    x, indices = layout.moveaxis(x, axis, -1), layout.moveaxis(indices, axis, -1)
    batch = np.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    table = expand(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1], 1)
    rows = expand(indices, (*batch, indices.shape[-1])).reshape(table.shape[0], -1)
    return layout.moveaxis(apply("gather", [table, rows]).reshape(*batch, -1), -1, axis)


def put(x: Operand, indices: Operand, values: Operand, axis: int | None = None) -> Tensor:
    """A new tensor: `x` with what `take(x, indices, axis)` would read replaced by `values`. The last repeat wins."""
    x, values = tensor(x), tensor(values)
    if axis is None:
        return put(x.reshape(-1), indices, values, 0).reshape(x.shape)
    axis = axis_of("put", x, axis)
    indices = wrapped("put", indices, x.shape[axis])
    shape = replaced(x.shape, axis, *indices.shape)
    if not broadcasts_to(values.shape, shape) and not (
        indices.ndim == 0 and values.shape == replaced(x.shape, axis, 1)
    ):
        raise shape_error("put", f"the values must broadcast to {shape}", x, indices, values)
    if values.dtype == "float32" and x.dtype != "float32":
        raise type_error("put", f"floats cannot be put into a tensor of {x.dtype}", x, indices, values)
    table, rows = _as_table(x, axis, indices)
    values = values if values.size == math.prod(shape) else expand(values, shape)
    return apply("scatter", [table, rows, cast(values, x.dtype).reshape(*rows.shape, -1)], "set").reshape(x.shape)


def one_hot(indices: Operand, num_classes: int) -> Tensor:
    """Floats with a new last axis that is 1 at the index and 0 elsewhere."""
    num_classes = integer("one_hot", "num_classes", num_classes, 1)
    indices = checked(indices, Bounds("one_hot", 0, num_classes))
    return cast(indices[..., None] == arange(num_classes), "float32")


def _is_int(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _span(x: Tensor, axis: int, item: Any) -> layout.Span:
    length = x.shape[axis]
    if _is_int(item):
        if not -length <= item < length:
            raise RangeError(f"index {item} is out of range for axis {axis} of shape {x.shape} (at {user_line()})")
        return int(item) % length, 1, 1
    if not isinstance(item, slice):
        return 0, length, 1
    try:
        chosen = range(length)[item]
    except (TypeError, ValueError):
        problem = f"{item} needs fixed integers and a step other than 0; for computed positions use mn.take"
        raise argument_error("index", problem) from None
    return chosen.start, len(chosen), chosen.step


def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, by NumPy's rules."""
    items = list(key) if isinstance(key, tuple) else [key]
    # Beside an array, an integer counts as one too when NumPy decides where the arrays' axes go.
    advanced = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    adjacent = not advanced or advanced[-1] - advanced[0] == len(advanced) - 1
    dots = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(dots) > 1:
        raise shape_error("index", "too many indices" if spare < 0 else "only one ... is allowed", x)
    items[dots[0] : dots[0] + 1] = [slice(None)] * spare

    result = layout.sliced(x, [_span(x, *pair) for pair in enumerate(item for item in items if item is not None)])
    sizes = iter(result.shape)
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    for item in items:
        size = 1 if item is None else next(sizes)
        if not _is_int(item):
            if not (item is None or isinstance(item, slice)):
                arrays[len(shape)] = wrapped("index", item, size)
            shape.append(size)
    result = result.reshape(shape)
    if not arrays:
        return result

    joint_shape("index", *arrays.values())
    first, *others = arrays
    flat = arrays[first]
    for axis in others:
        flat = flat * shape[axis] + arrays[axis]
    place = first if adjacent else 0
    rest = [axis for axis in range(len(shape)) if axis not in arrays]
    result = layout.transpose(result, [*rest[:place], *arrays, *rest[place:]])
    return pick(result.reshape(*result.shape[:place], -1, *result.shape[place + len(arrays) :]), flat, place)
