"""Rows combined by their ids, as a graph network combines the messages to each node."""

from __future__ import annotations

from ..ir.kernel import neutral
from ..ir.types import INT32, promote
from .arguments import integer, shape_error
from .core import Operand, apply, cast, full, tensor
from .indexing import COMBINED, SCATTER
from .marks import Bounds, checked
from .tensor import Tensor

__all__ = ["segment_max", "segment_sum"]


def _segments(op: str, mode: str, x: Operand, ids: Operand, count: int) -> Tensor:
    x, count = tensor(x), integer(op, "count", count, 1)
    x, ids = cast(x, promote(x.dtype, INT32)), checked(ids, Bounds(op, 0, count))
    if ids.shape != x.shape[: ids.ndim]:
        raise shape_error(op, "there must be one id for each row, so the shape of x must start with the ids'", x, ids)
    rows = x.reshape(1, ids.size, -1)
    start = full((1, count, rows.shape[2]), neutral(COMBINED[mode].kind, x.dtype), x.dtype)
    return apply(SCATTER, [start, ids.reshape(1, -1), rows], mode).reshape(count, *x.shape[ids.ndim :])


def segment_sum(x: Operand, ids: Operand, count: int) -> Tensor:
    """Adds up the rows of `x` that have the same id, as a graph network does with its messages.

    The result has `count` rows, and row i is the sum of the rows whose entry in `ids` is i. The ids may come in any
    order, and a device gives the same bits in every run. It stands for PyTorch's `index_add` and `scatter_add`.
    """
    return _segments("segment_sum", "add", x, ids, count)


def segment_max(x: Operand, ids: Operand, count: int) -> Tensor:
    """The maximum of the rows of `x` that have the same id. `ids` and `count` are as for `mn.segment_sum`.

    An id that does not occur gets −inf, or for integers the least int32. Ties share the gradient.
    """
    return _segments("segment_max", "max", x, ids, count)
