"""Stable sorting. Kernels only find orders of integer keys; gathers then move the values and carry the gradient."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..ir import Op, Target
from ..ir.kernel import Runs
from ..ir.op import along
from ..ir.types import INT32, INT_MAX
from . import core, layout
from .advice import numpy_keywords
from .arguments import axis_of, integer, shape_error
from .core import Operand, apply, cast, tensor
from .elementwise import where
from .indexing import gather_along
from .tensor import Tensor

__all__ = ["argsort", "sort", "topk"]

_FIRST_SPAN = 32  # keys that a GPU orders by comparing all pairs
_MERGED = 8  # runs in each further pass


def _merge_order(keys: np.ndarray, run: int, span: int) -> np.ndarray:
    starts = range(0, keys.shape[1], span)
    return np.concatenate([start + np.argsort(keys[:, start : start + span], kind="stable") for start in starts], 1)


BITS = core.elementwise("bits", lambda x: x.astype(np.float32).view(np.int32), gives=INT32)
MERGE = Op(  # rows of keys; the length of their runs that are sorted already, and of the spans that it sorts
    "merge",
    lambda keys, run, span: (keys.shape, INT32),
    _merge_order,
    archetype="sort",
    writes_itself=True,
    flat=lambda node: (Runs(*node.shape, *node.attrs),),
    text=lambda operands, x: ["merge", *operands, f"run={x.run}", f"span={x.span}"],
)


def _keys(x: Tensor) -> Tensor:
    """Integers in the same order. The two zeros are equal, and so are all NaNs, which are the greatest."""
    if not x.dtype.is_float:
        return cast(x, INT32)
    bits = apply(BITS, [x])
    size = bits & INT_MAX
    return where(size > 0x7F800000, INT_MAX, where(bits < 0, -size, size))


def order_of(keys: Tensor, target: Target) -> Tensor:
    """The positions that sort each row of a matrix of integers, in primitives."""
    length = keys.shape[1]
    span = min(length, _FIRST_SPAN) if target.parallel_sort else length
    order = moves = apply(MERGE, [keys], 1, span)
    while span < length:
        keys, run, span = gather_along(keys, moves, 1), span, min(length, span * _MERGED)
        moves = apply(MERGE, [keys], run, span)
        order = gather_along(order, moves, 1)
    return order


def _reference(x: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def _lowered(x: Tensor, axis: int, descending: bool, target: Target) -> Tensor:
    keys = layout.moveaxis(~_keys(x) if descending else _keys(x), axis, -1)
    return layout.moveaxis(order_of(keys.reshape(-1, x.shape[axis]), target).reshape(keys.shape), -1, axis)


ARGSORT = Op(
    "argsort",
    lambda x, axis, descending: (x.shape, INT32),
    _reference,
    lowering=_lowered,
    stops_gradient=True,
    targeted=True,
    carries=along(0),
)


def _ordered(op: str, x: Operand, axis: int | None, descending: bool) -> tuple[Tensor, Tensor, int]:
    x = tensor(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = axis_of(op, x, axis)
    return x, apply(ARGSORT, [x], axis, bool(descending)), axis


@numpy_keywords
def argsort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The positions that sort `x` along `axis`, with the largest first if `descending`.

    Equal elements keep their order. NaN counts as greater than all numbers.
    """
    return _ordered("argsort", x, axis, descending)[1]


@numpy_keywords
def sort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The elements sorted along `axis`, with the largest first if `descending`.

    The order is that of `mn.argsort`. Unlike PyTorch's, it gives no positions.
    """
    return gather_along(*_ordered("sort", x, axis, descending))


class Top(NamedTuple):
    values: Tensor
    indices: Tensor


@numpy_keywords
def topk(x: Operand, k: int, axis: int = -1, largest: bool = True) -> Top:
    """The `k` largest elements along `axis`, the largest first. Returns the pair `(values, indices)`.

    With `largest=False` it takes the smallest. Among equal elements it takes the first.
    """
    x, order, axis = _ordered("topk", x, axis, largest)
    if integer("topk", "k", k, 1) > x.shape[axis]:
        raise shape_error("topk", f"k={k} is more than the {x.shape[axis]} elements along axis {axis}", x)
    order = layout.narrow(order, axis, 0, int(k))
    return Top(gather_along(x, order, axis), order)
