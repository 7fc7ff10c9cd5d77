"""Subscripts, gathers and scatters. Negative indices wrap; any other index out of range is an error."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..errors import RangeError
from ..ir import Node, Op
from ..ir.index import Index, unravel
from ..ir.kernel import Needs, Table, Value, neutral
from ..ir.node import user_line
from ..ir.types import FLOAT32, INT32, replaced
from . import elementwise, layout
from .advice import numpy_keywords
from .arguments import argument_error, axis_of, broadcasts_to, integer, joint_shape, shape_error, type_error
from .core import Operand, apply, arange, cast, expand, full, tensor
from .marks import Bounds, checked
from .tensor import Tensor

__all__ = ["one_hot", "put", "take", "take_along_axis", "tril", "triu"]


def _places(table: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(len(table))[:, None], indices.clip(0, table.shape[1] - 1)


class Combination(NamedTuple):
    kind: str  # of the reduction that does the same
    op: Op
    ufunc: np.ufunc


# The modes of a scatter other than "set".
COMBINED = {
    "add": Combination("sum", elementwise.ADD, np.add),
    "max": Combination("max", elementwise.MAX, np.maximum),
    "min": Combination("min", elementwise.MIN, np.minimum),
}


def _scatter(table: np.ndarray, indices: np.ndarray, values: np.ndarray, mode: str) -> np.ndarray:
    result = table.copy()
    if mode in COMBINED:
        COMBINED[mode].ufunc.at(result, _places(table, indices), values)
    else:
        result[_places(table, indices)] = values
    return result


def _scatter_sorted(table: np.ndarray, indices: np.ndarray, values: np.ndarray, mode: str, block: int) -> np.ndarray:
    if mode in COMBINED:
        first = np.arange(indices.shape[1]) // block * block
        whole = indices[:, first] == np.pad(indices, [(0, 0), (0, block)], constant_values=-1)[:, first + block - 1]
        start = neutral(COMBINED[mode].kind, FLOAT32 if values.dtype.kind == "f" else INT32)
        values = np.where(whole[..., None], start, values)
    return _scatter(table, indices, values, mode)


def _scatter_gradients(g: Tensor, y: Tensor, table: Tensor, indices: Tensor, values: Tensor, mode: str) -> Any:
    if mode in ("max", "min"):  # ties share the gradient
        kept, wins = cast(table == y, FLOAT32), cast(values == apply(GATHER, [y, indices]), FLOAT32)
        share = g / apply(SCATTER, [kept, indices, wins], "add")
        return kept * share, None, wins * apply(GATHER, [share, indices])
    picked = apply(GATHER, [g, indices])
    if mode == "add":
        return g, None, picked
    # Of values put in one place, only the last is in the result.
    order = expand(arange(indices.shape[1])[:, None], (*indices.shape, 1))
    last = apply(SCATTER, [full((*table.shape[:2], 1), -1, INT32), indices, order], "set")
    return (
        elementwise.where(last < 0, g, 0.0),
        None,
        elementwise.where(apply(GATHER, [last, indices]) == order, picked, 0.0),
    )


def _table(node: Node) -> tuple[Table]:
    batch, rows, width = node.inputs[0].shape
    return (Table(batch, rows, width, node.inputs[1].shape[1], *node.attrs),)


def gather_parts(value: Value, index: Index) -> tuple[Index, Index]:
    """Where a gather finds its row number, and its place in the table if that were 0."""
    table = value.attrs[0]
    pick, column = unravel(index, (table.batch * table.picks, table.width))
    return pick, (pick // table.picks) * (table.rows * table.width) + column


# Tables are (batch, rows, width), indices (batch, count), and values (batch, count, width).
GATHER = Op(
    "gather",
    lambda table, indices: ((*indices.shape, table.shape[2]), table.dtype),
    lambda table, indices: table[_places(table, indices)],
    lambda g, y, table, indices: apply(SCATTER, [full(table.shape, 0), indices, g], "add"),
    exact=True,
    homogeneous=True,
    carries=lambda node, operand, axis: axis if operand or axis != 1 else None,
    cost=4,
    flat=_table,
    needs=lambda value, index: Needs([(value.args[1], gather_parts(value, index)[0])], []),
    runs=lambda table: [table.width],
)
SCATTER: Op = Op(  # table, indices, values; "set" or one of COMBINED
    "scatter",
    lambda table, *_: (table.shape, table.dtype.computed),
    _scatter,
    _scatter_gradients,
    archetype="scatter",
    writes_itself=True,
    grows=True,
    carries=lambda node, operand, axis: None if axis == 1 else axis,
    flat=_table,
    text=lambda operands, table: [f"scatter_{table.mode}", *operands],
)
SORTED_SCATTER = Op(  # the same, for sorted indices; and `Table.block`. Only partitioning makes one
    "sorted_scatter",
    SCATTER.type,
    _scatter_sorted,
    archetype="scatter",
    writes_itself=True,
    flat=_table,
    text=lambda operands, table: [f"sorted_scatter_{table.mode}", *operands],
)


def wrapped(op: str, indices: Operand, length: int) -> Tensor:
    indices = checked(indices, Bounds(op, -length, length))
    return elementwise.where(indices < 0, indices + length, indices)


def _as_table(x: Tensor, axis: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as (batch, rows, width) with `axis` in the middle, and the indices as (batch, count)."""
    batch = math.prod(x.shape[:axis])
    return x.reshape(batch, x.shape[axis], -1), expand(indices.reshape(1, -1), (batch, indices.size))


def pick(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take`, for indices that are checked and not negative."""
    return apply(GATHER, _as_table(x, axis, indices)).reshape(replaced(x.shape, axis, *indices.shape))


def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along `axis`. Without an axis, `x` is flattened first.

    To index a NumPy array by a tensor, write `mn.take(table, ids, axis=0)`.
    """
    x = tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_of("take", x, axis)
    return pick(x, wrapped("take", indices, x.shape[axis]), axis)


def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """Picks an element along `axis` for each of the `indices`, as in NumPy. It is PyTorch's `gather`."""
    x = tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_of("take_along_axis", x, axis)
    indices = wrapped("take_along_axis", indices, x.shape[axis])
    if indices.ndim != x.ndim or any(
        i != axis and a != b and 1 not in (a, b) for i, (a, b) in enumerate(zip(x.shape, indices.shape))
    ):
        raise shape_error("take_along_axis", f"the shapes must have one rank and broadcast off axis {axis}", x, indices)
    return gather_along(x, indices, axis)


def gather_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`, for indices that are checked and not negative."""
    x, indices = layout.moveaxis(x, axis, -1), layout.moveaxis(indices, axis, -1)
    batch = np.broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    table = expand(x, (*batch, x.shape[-1])).reshape(-1, x.shape[-1], 1)
    rows = expand(indices, (*batch, indices.shape[-1])).reshape(table.shape[0], -1)
    return layout.moveaxis(apply(GATHER, [table, rows]).reshape(*batch, -1), -1, axis)


def put(x: Operand, indices: Operand, values: Operand, axis: int | None = None) -> Tensor:
    """Returns a copy of `x` with `values` at `indices` along `axis`. Use it in place of `x[i] = v`.

    It replaces what `take(x, indices, axis)` would read. If an index is repeated, its last value wins. Unlike NumPy's,
    it does not change `x`.
    """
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
    if values.dtype.is_float and not x.dtype.is_float:
        raise type_error("put", f"floats cannot be put into a tensor of {x.dtype}", x, indices, values)
    table, rows = _as_table(x, axis, indices)
    values = values if values.size == math.prod(shape) else expand(values, shape)
    return apply(SCATTER, [table, rows, cast(values, x.dtype).reshape(*rows.shape, -1)], "set").reshape(x.shape)


def one_hot(indices: Operand, num_classes: int) -> Tensor:
    """Adds a last axis of `num_classes` floats, which are 1 at each of the `indices` and 0 elsewhere."""
    num_classes = integer("one_hot", "num_classes", num_classes, 1)
    indices = checked(indices, Bounds("one_hot", 0, num_classes))
    return cast(indices[..., None] == arange(num_classes), FLOAT32)


def _triangle(op: str, x: Operand, k: int, side: int) -> Tensor:
    if (x := tensor(x)).ndim < 2:
        raise shape_error(op, "needs a matrix, or a batch of them", x)
    rows, columns = x.shape[-2:]
    edge = arange(rows)[:, None] + max(-rows, min(integer(op, "k", k), columns))
    return elementwise.where(arange(columns) >= edge if side > 0 else arange(columns) <= edge, x, full((), 0, x.dtype))


@numpy_keywords
def triu(x: Operand, k: int = 0) -> Tensor:
    """The upper triangle of the last two axes: zeros below diagonal `k`, where 0 is the main one and 1 is above it."""
    return _triangle("triu", x, k, 1)


@numpy_keywords
def tril(x: Operand, k: int = 0) -> Tensor:
    """The lower triangle of the last two axes: zeros above diagonal `k`, where 0 is the main one and 1 is above it."""
    return _triangle("tril", x, k, -1)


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
