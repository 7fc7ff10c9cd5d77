"""Marks: ops that say something about their operand, and are resolved when a program is built.

They tell what differs between training and evaluation, which indices must be checked, and which integers are int64.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from ..errors import RangeError
from ..ir import Node, Op, Variable
from ..ir.node import user_line
from ..ir.op import same
from ..ir.types import BOOL, INT32, as_array, extremes
from .arguments import type_error
from .core import Operand, apply, cast, tensor
from .tensor import Tensor

IF_TRAINING = Op("if_training", same, mark=True)
CHECKED = Op("checked", same, mark=True)  # a value, and integers to check if it is not those itself; their `Bounds`
WIDTH = Op("width", same, mark=True)  # integers; 32 or 64, the bits that they stand for
PLAINLY = Op("plainly", same, mark=True)  # a value, and the same without its care for overflow, as a formula of sums
BOUNDARY = Op("boundary", same, mark=True)  # a variable of a gradient, which recognition must keep; a number
GRAD = Op("grad", lambda y, *rest: same(rest[rest[-1]]))  # y, the variables; which of them

# Inside a method of a module that `eval` keeps in evaluation mode.
evaluating = ContextVar("evaluating", default=False)


class Statistics(NamedTuple):
    """Of a batch norm. It acts as in evaluation while they are frozen, and on a batch that has no variance."""

    variable: Variable | None
    lone: bool  # the batch has one value for each channel

    @property
    def frozen(self) -> bool:
        return self.variable is not None and self.variable.frozen


def if_training(training: Tensor, otherwise: Tensor) -> Tensor:
    """A mark, so that one hand-built graph serves training and evaluation."""
    return otherwise if evaluating.get() else apply(IF_TRAINING, [training, otherwise])


def if_gathering(running_mean: Tensor, count: int, training: Tensor, otherwise: Tensor) -> Tensor:
    """`if_training` for a batch norm that sees `count` values of each channel."""
    statistics = Statistics(running_mean._node.variable, count == 1)
    return otherwise if evaluating.get() else apply(IF_TRAINING, [training, otherwise], statistics)


def branch(mark: Node, training: bool) -> Node:
    """The operand that an `if_training` stands for."""
    return mark.inputs[not training or any(x.frozen or x.lone for x in mark.attrs)]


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
    if result.dtype is not INT32:
        hint = "; a mask would give a shape that depends on the data, so use mn.where" * (result.dtype is BOOL)
        raise type_error(bounds.op, f"indices must be integers{hint}", result)
    if isinstance(indices, Tensor):
        return apply(CHECKED, [result], bounds)
    bounds.verify(as_array(indices, "indices"), "the index array", user_line())
    return result


class _Overflow(Bounds):
    """Of a flag that must be 0."""

    def error(self, what: str, value: int, source: str) -> RangeError:
        problem = "an int64 result does not fit in the 32 bits that it is computed with; use float32 for large numbers"
        return RangeError(f"{self.op}: {problem} (at {source})")


def unless(overflows: Tensor, op: str, x: Tensor) -> Tensor:
    return apply(CHECKED, [x, cast(overflows, INT32)], _Overflow(op, 0, 1))


def widened(x: Tensor) -> Tensor:
    """`x` as int64."""
    if x.dtype.is_float:
        x = unless(~((x >= -(2.0**31)) & (x < 2.0**31)), "astype", cast(x, INT32))
    return apply(WIDTH, [cast(x, INT32)], 64)


def narrowed(x: Tensor) -> Tensor:
    """`x` as int32, whose arithmetic wraps around."""
    return apply(WIDTH, [x], 32) if x.dtype is INT32 else cast(x, INT32)
