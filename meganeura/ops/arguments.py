"""Checks of the array functions' arguments, with errors that name the call and the user's line."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from ..errors import DTypeError, ShapeError, UsageError
from ..ir.node import user_line
from ..ir.types import DTYPES, FLOAT32, DType, Shape
from .tensor import Tensor


def _message(op: str, problem: str, operands: Iterable[Tensor]) -> str:
    listed = ", ".join(f"{x.dtype} {x.shape}" for x in operands)
    return f"{op}({listed}): {problem} (at {user_line()})"


def shape_error(op: str, problem: str, *operands: Tensor) -> ShapeError:
    return ShapeError(_message(op, problem, operands))


def type_error(op: str, problem: str, *operands: Tensor) -> DTypeError:
    return DTypeError(_message(op, problem, operands))


def argument_error(op: str, problem: str) -> UsageError:
    return UsageError(f"{op}: {problem} (at {user_line()})")


def integer(op: str, name: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise argument_error(op, f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise argument_error(op, f"{name} must be at least {least}, not {number}")
    return number


def is_several(values: Any) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, Tensor | str) and getattr(values, "ndim", 1) > 0


def integers(op: str, name: str, values: Any, least: int | None = None) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    return tuple(integer(op, name, value, least) for value in (values if is_several(values) else [values]))


def dtype_of(op: str, dtype: Any) -> DType | Literal["int64"]:
    """The type that is asked for. No other is put in its place, for that would round or wrap differently."""
    try:
        name: Any = FLOAT32 if dtype is float else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = ""
    if name in DTYPES or name == "int64":
        return DTYPES.get(name, name)
    hint = "; write float32" if "float" in name else "; write int32, and wrap with % 256 or the like" * ("int" in name)
    problem = f"unsupported type {name or dtype!r}: the types are float32, int32, int64 and bool{hint}"
    raise DTypeError(f"{op}: {problem} (at {user_line()})")


def axis_of(op: str, x: Tensor, axis: int, ndim: int | None = None) -> int:
    ndim = x.ndim if ndim is None else ndim
    if not -ndim <= integer(op, "axis", axis) < ndim:
        raise shape_error(op, f"axis {axis} is out of range for {ndim} dimensions", x)
    return int(axis) % ndim


def axes_of(op: str, x: Tensor, axis: int | Iterable[int] | None) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    axes = tuple(axis_of(op, x, one) for one in integers(op, "axis", axis))
    if len(set(axes)) < len(axes):
        raise shape_error(op, f"an axis is repeated in {axis}", x)
    return axes


def joint_shape(op: str, *operands: Tensor) -> Shape:
    shapes = {x.shape for x in operands}
    try:
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise shape_error(op, "the shapes do not broadcast", *operands) from None


def broadcasts_to(source: Shape, shape: Shape) -> bool:
    return len(source) <= len(shape) and all(a in (1, b) for a, b in zip(source[::-1], shape[::-1]))
