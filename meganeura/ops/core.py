"""What every family of ops needs: making records, turning arguments into tensors, and building nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np

from ..errors import DTypeError
from ..ir import DType, Node, Op, Shape, Variable, make
from ..ir.kernel import row_major
from ..ir.node import CONST, IOTA, RESULT, STATE, user_line
from ..ir.op import same
from ..ir.types import BFLOAT16, DTYPES, FLOAT32, INT32, as_array
from .tensor import Tensor

Operand = Any  # a Tensor, a number, or anything np.asarray accepts


def apply(op: Op, inputs: Iterable[Tensor], *attrs: Any) -> Tensor:
    return Tensor(make(op, [x._node for x in inputs], *attrs))


def with_results(name: str, results: Callable[..., list[Shape]], *rules: Any, **traits: Any) -> Op:
    """An op with several results, all of its first operand's type."""
    return Op(name, lambda *x: ((sum(map(math.prod, results(*x))),), x[0].dtype), *rules, results=results, **traits)


def results_of(whole: Tensor) -> list[Tensor]:
    """Those of an op that has several."""
    node = whole._node
    assert node.op.results
    shapes = node.op.results(*node.inputs, *node.attrs)
    starts = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [apply(RESULT, [whole], i, start, shape) for i, (start, shape) in enumerate(zip(starts, shapes))]


def view(name: str, type: Any, reference: Any, derivative: Any, strides: Any, **traits: Any) -> Op:
    """An op whose index map is a stride for each axis and an offset."""
    return Op(name, type, reference, derivative, strides=strides, exact=True, homogeneous=True, **traits)


def elementwise(name: str, reference: Any, derivative: Any = None, gives: DType | None = None, **traits: Any) -> Op:
    """By default it takes one float, and one instruction. Its operands have one shape."""
    traits.setdefault("takes", (FLOATS,))
    traits.setdefault("cost", 1)
    return Op(
        name, lambda *x: (x[0].shape, gives or x[-1].dtype.computed), reference, derivative, elementwise=True, **traits
    )


def _unbroadcast(g: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Tensor:
    aligned = (1,) * (y.ndim - x.ndim) + x.shape
    return g.sum([axis for axis, n in enumerate(aligned) if n == 1]).reshape(x.shape)


def _repeating(strides: list[int], node: Node) -> tuple[list[int], int]:
    source = node.inputs[0].shape
    return [0] * (len(node.shape) - len(source)) + [s if n > 1 else 0 for s, n in zip(strides, source)], 0


FLOATS, NUMBERS, ANY = (FLOAT32,), (INT32, FLOAT32), tuple(DTYPES.values())
RESHAPE = view(
    "reshape",
    lambda x, shape: (shape, x.dtype),
    np.reshape,
    lambda g, y, x, shape: g.reshape(x.shape),
    lambda _, node: (row_major(node.shape), 0),
    shown=0,
)
BROADCAST = view(
    "broadcast",
    RESHAPE.type,
    np.broadcast_to,
    _unbroadcast,
    _repeating,
    shown=0,
    carries=lambda node, _, axis: axis + len(node.shape) - len(node.inputs[0].shape),
)
CASTS = {
    to: elementwise(
        f"to_{to}", to.convert, None, to, takes=(tuple(x for x in ANY if x is not to),), homogeneous=to.is_float
    )
    for to in ANY
}
ROUND = elementwise("to_bfloat16", BFLOAT16.convert, None, BFLOAT16, takes=((),), cost=3)  # only a pass makes one
# Its operand, stored, because it passes between two devices or is to be bound as one tensor.
HANDOVER = Op("handover", same, lambda x: x)


def alias(node: Node) -> Node:
    """The same value as a node of its own, which may then be the variable of a gradient."""
    return make(RESHAPE, [node], node.shape)


def full(shape: Shape, value: float, dtype: DType = FLOAT32) -> Tensor:
    with np.errstate(over="ignore") if abs(value) > 1e38 else nullcontext():
        return apply(CONST, (), np.dtype(dtype).type(value).item(), shape, dtype)


def arange(n: int) -> Tensor:
    return apply(IOTA, (), n)


def tensor(x: Operand) -> Tensor:
    """`x` as a tensor. An array becomes a constant that holds a copy of it."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, tuple | list) and x and isinstance(x[0], Tensor):
        raise DTypeError(
            f"expected one tensor, not a {type(x).__name__} of {len(x)} (at {user_line()}); "
            "pick one, or join them with mn.stack"
        )
    array = as_array(x, f"an operand (at {user_line()})")
    if array.size == 1:
        return apply(CONST, (), array.item(), array.shape, array.dtype.name)
    return apply(STATE, (), Variable(array, "constant"))


def expand(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to a shape that is known to fit."""
    return x if x.shape == shape else apply(BROADCAST, [x], shape)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    if x._node.number is not None and not x.dtype.is_float:
        return full(x.shape, x._node.attrs[0], dtype)
    return apply(CASTS[dtype], [x])


def floats(x: Operand) -> Tensor:
    return cast(tensor(x), FLOAT32)
