"""Functions along axes. `axis` and `keepdims` are NumPy's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..ir import Node, Op
from ..ir.kernel import Reduction, row_major
from ..ir.op import Type, along, same
from ..ir.types import BOOL, FLOAT32, INT32, promote, replaced
from . import elementwise, layout
from .advice import numpy_keywords
from .arguments import axes_of, axis_of, shape_error
from .core import Operand, apply, arange, cast, expand, floats, tensor
from .identity import may_be_identity
from .marks import PLAINLY
from .tensor import Tensor

__all__ = [
    "all", "any", "argmax", "cumsum", "log_softmax", "logsumexp", "max", "mean", "min", "norm", "normalize", "prod",
    "softmax", "std", "sum", "var",
]  # fmt: skip
Axes = int | Iterable[int] | None


def _reduced(x: Node, axis: int, *_: Any) -> Type:
    return replaced(x.shape, axis, 1), x.dtype.computed


def _reduce(x: np.ndarray, axis: int, kind: str) -> np.ndarray:
    if kind == "sum":
        return x.sum(axis, np.float64 if x.dtype.kind == "f" else None, keepdims=True)
    return x.max(axis, keepdims=True) if kind == "max" else x.min(axis, keepdims=True)


def _reduce_gradient(g: Tensor, y: Tensor, x: Tensor, axis: int, kind: str) -> Tensor:
    if kind == "sum":
        return expand(g, x.shape)
    ties = (x == y).astype(FLOAT32)
    return ties * (g / ties.sum(axis, keepdims=True))


def _reduction(node: Node) -> tuple[Reduction]:
    axis, kind = node.attrs
    return (Reduction(kind, math.prod(node.shape[:axis]), node.inputs[0].shape[axis], row_major(node.shape)[axis]),)


REDUCE = Op(  # an axis, and "sum", "max" or "min"
    "reduce",
    _reduced,
    _reduce,
    _reduce_gradient,
    archetype="rows",
    homogeneous=True,
    grows=True,
    carries=along(0),
    flat=_reduction,
    text=lambda operands, x: [x.kind, *operands, f"over={x.length}"],
)


def is_sum(node: Node) -> bool:
    return node.op is REDUCE and node.attrs[1] == "sum"


def logsumexp_of_array(x: np.ndarray, axis: int) -> np.ndarray:
    top = x.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return top + np.log(np.exp(x - top).sum(axis, keepdims=True))


def _log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - logsumexp_of_array(shifted, axis)


def _lower_softmax(x: Tensor, axis: int) -> Tensor:
    weights = elementwise.exp(x - x.max(axis, keepdims=True))
    return weights * (1 / weights.sum(axis, keepdims=True))


def _lower_log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - elementwise.log(elementwise.exp(shifted).sum(axis, keepdims=True))


def _lower_logsumexp(x: Tensor, axis: int) -> Tensor:
    top = x.max(axis, keepdims=True)
    top = elementwise.where(elementwise.isfinite(top), top, 0.0)
    return top + elementwise.log(elementwise.exp(x - top).sum(axis, keepdims=True))


def _lower_cumsum(x: Tensor, axis: int) -> Tensor:
    """Doubles the span that each element has summed, log₂ n times."""
    n, span = x.shape[axis], 1
    while span < n:
        x = x + layout.pad_axis(layout.narrow(x, axis, 0, n - span), axis, span, 0)
        span *= 2
    return x


# Each of these has an axis as its attribute.
SOFTMAX = Op(
    "softmax",
    same,
    lambda x, axis: np.exp(_log_softmax(x, axis)),
    lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)),
    _lower_softmax,
    stable=True,
    carries=along(0),
)
LOG_SOFTMAX = Op(
    "log_softmax",
    same,
    _log_softmax,
    lambda g, y, x, axis: g - elementwise.exp(y) * g.sum(axis, keepdims=True),
    _lower_log_softmax,
    stable=True,
    carries=along(0),
)
LOGSUMEXP = Op(
    "logsumexp",
    _reduced,
    logsumexp_of_array,
    lambda g, y, x, axis: g * apply(SOFTMAX, [x], axis),
    _lower_logsumexp,
    stable=True,
    carries=along(0),
)
CUMSUM: Op = Op(
    "cumsum",
    same,
    np.cumsum,
    lambda g, y, x, axis: layout.flip(apply(CUMSUM, [layout.flip(g, axis)], axis), axis),
    _lower_cumsum,
    grows=True,
    carries=along(0),
)
FIRST_MAX = Op(  # the maximum, whose gradient goes to the first of equals
    "first_max",
    _reduced,
    lambda x, axis: x.max(axis, keepdims=True),
    lambda g, y, x, axis: elementwise.where(positions(x, axis) == first_position(x, y, axis), g, 0.0),
    lambda x, axis: x.max(axis, keepdims=True),
    carries=along(0),
)


def _along(op: str, x: Tensor, axis: Axes, keepdims: bool, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduces each run of neighbouring axes as one, with `reduce`, which keeps its axis."""
    axes, shape = axes_of(op, x, axis), x.shape
    for last in sorted((a for a in axes if a + 1 not in axes), reverse=True):
        first = last
        while first - 1 in axes:
            first -= 1
        x = reduce(layout.reshape(x, (*x.shape[:first], -1, *x.shape[last + 1 :])), first)
    return layout.reshape(x, [1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes])


def _counted(x: Operand) -> Tensor:
    x = tensor(x)
    return cast(x, promote(x.dtype, INT32))


def _at_once(op: str, x: Tensor, axis: Axes, keepdims: bool, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """`_along` as one reduction, not one for each run of axes, for ops whose gradient would differ in stages."""
    axes = sorted(axes_of(op, x, axis))
    if not axes or axes[-1] - axes[0] < len(axes):
        return _along(op, x, axes, keepdims, reduce)
    kept = [i for i in range(x.ndim) if i not in axes]
    result = _along(op, layout.transpose(x, [*kept, *axes]), range(len(kept), x.ndim), False, reduce)
    return layout.reshape(result, [n if i in kept else 1 for i, n in enumerate(x.shape) if keepdims or i in kept])


def _extreme(kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return cast(_at_once(kind, x, axis, keepdims, lambda x, axis: apply(REDUCE, [_counted(x)], axis, kind)), x.dtype)


@may_be_identity
@numpy_keywords
def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum. Of bools, it counts those that are true."""
    return _along("sum", _counted(x), axis, keepdims, lambda x, axis: apply(REDUCE, [x], axis, "sum"))


@numpy_keywords
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The average."""
    x = floats(x)
    total = sum(x, axes_of("mean", x, axis), keepdims)
    return total / (x.size // total.size)


@may_be_identity
@numpy_keywords
def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product."""

    # A tree of multiplications, whose derivatives of every order are right at zeros too.
    def halve(x: Tensor, axis: int) -> Tensor:
        while (n := x.shape[axis]) > 1:
            x, half = layout.pad_axis(x, axis, 0, n % 2, value=1), (n + 1) // 2
            x = layout.narrow(x, axis, 0, half) * layout.narrow(x, axis, half, half)
        return x

    return _along("prod", _counted(x), axis, keepdims, halve)


@may_be_identity
@numpy_keywords
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient. It gives only values, not positions."""
    return _extreme("max", tensor(x), axis, keepdims)


@may_be_identity
@numpy_keywords
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient. It gives only values, not positions."""
    return _extreme("min", tensor(x), axis, keepdims)


@numpy_keywords
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    x = tensor(x)
    return max(cast(x, BOOL), axes_of("any", x, axis), keepdims)


@numpy_keywords
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    x = tensor(x)
    return min(cast(x, BOOL), axes_of("all", x, axis), keepdims)


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, in a shape that broadcasts against `x`."""
    return layout.reshape(arange(x.shape[axis]), replaced((1,) * x.ndim, axis, -1))


def first_position(x: Tensor, extreme: Tensor, axis: int) -> Tensor:
    """Where along `axis` its maximum or minimum first stands. The axis is kept."""
    found = (x == extreme) | elementwise.isnan(x) if x.dtype.is_float else x == extreme
    return min(elementwise.where(found, positions(x, axis), x.shape[axis] - 1), axis, keepdims=True)


@numpy_keywords
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first maximum, or of the first NaN."""
    x = tensor(x)
    if axis is None:
        return layout.reshape(argmax(layout.reshape(x, -1), 0), (1,) * x.ndim if keepdims else ())
    axis = axis_of("argmax", x, axis)
    return _along("argmax", x, axis, keepdims, lambda x, axis: first_position(x, max(x, axis, True), axis))


@numpy_keywords
def var(x: Operand, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The variance. It divides by n − `ddof`, so by n as in NumPy. For PyTorch's default, pass `ddof=1`."""
    x = floats(x)
    axes = axes_of("var", x, axis)
    if (count := math.prod(x.shape[a] for a in axes)) <= ddof:
        raise shape_error("var", f"ddof={ddof} needs more than {count} elements", x)
    deviation = x - mean(x, axes, keepdims=True)
    return sum(deviation * deviation, axes, keepdims) / (count - ddof)


@numpy_keywords
def std(x: Operand, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The standard deviation: the square root of `mn.var`, with the same `ddof`. Where it is 0, so is its gradient."""
    return _root(var(x, axis, keepdims, ddof))


def _root(squares: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0."""
    flat = squares == 0
    return elementwise.where(flat, 0.0, elementwise.sqrt(elementwise.where(flat, 1.0, squares)))


def _scaled(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """A unit in which the squares of `x` neither overflow nor vanish, `x` in that unit, and its length."""
    top = max(abs(elementwise.stop_gradient(x)), axes, keepdims=True)
    unit = elementwise.where((top > 2.0**-40) & (top < 2.0**40), 1.0, elementwise.clip(top, 2.0**-100, 2.0**100))
    x = x / unit
    return unit, x, _root(sum(x * x, axes, keepdims=True))


@numpy_keywords
def norm(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The Euclidean (L2) length. The squares neither overflow nor vanish.

    A vector of zeros has a gradient of 0, where that of `sqrt((x * x).sum())` is NaN.
    """
    x = floats(x)
    axes = axes_of("norm", x, axis)
    unit, _, length = _scaled(x, axes)
    length = apply(PLAINLY, [unit * length, _root(sum(x * x, axes, keepdims=True))])
    return length if keepdims else layout.squeeze(length, axes)


@numpy_keywords
def normalize(x: Operand, axis: Axes = -1) -> Tensor:
    """Divides `x` by its `mn.norm`, to a length of 1. A vector of zeros stays so, and has a gradient of 0.

    Unlike PyTorch's, it works along the last axis by default, and needs no `eps`.
    """
    x = floats(x)
    _, x, length = _scaled(x, axes_of("normalize", x, axis))
    flat = length == 0
    return elementwise.where(flat, 0.0, x / elementwise.where(flat, 1.0, length))


@numpy_keywords
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """The running sums along `axis`. Without an axis, `x` is flattened first."""
    x = _counted(x)
    if axis is None:
        x, axis = layout.reshape(x, -1), 0
    return apply(CUMSUM, [x], axis_of("cumsum", x, axis))


@may_be_identity
@numpy_keywords
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log Σ eˣ, without overflow."""
    return _at_once("logsumexp", floats(x), axis, keepdims, lambda x, axis: apply(LOGSUMEXP, [x], axis))


@numpy_keywords
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """eˣ / Σ eˣ along `axis`, without overflow."""
    x = floats(x)
    return apply(SOFTMAX, [x], axis_of("softmax", x, axis))


@numpy_keywords
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """x − logsumexp(x) along `axis`."""
    x = floats(x)
    return apply(LOG_SOFTMAX, [x], axis_of("log_softmax", x, axis))
