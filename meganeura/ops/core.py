"""What every array function needs: turning arguments into tensors, checking them, and building a node."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np

from ..errors import DTypeError, ShapeError, UsageError
from ..ir import DType, Shape, Variable, make
from ..ir.node import user_line
from ..ir.types import as_array
from .tensor import Tensor

Operand = Any  # a Tensor, a number, or anything np.asarray accepts


def apply(op: str, inputs: Iterable[Tensor], *attrs: Any) -> Tensor:
    return Tensor(make(op, [x._node for x in inputs], *attrs))


def full(shape: Shape, value: float, dtype: DType = "float32") -> Tensor:
    with np.errstate(over="ignore") if abs(value) > 1e38 else nullcontext():
        return apply("const", (), np.dtype(dtype).type(value).item(), shape, dtype)


def arange(n: int) -> Tensor:
    return apply("iota", (), n)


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
        return apply("const", (), array.item(), array.shape, array.dtype.name)
    return apply("state", (), Variable(array, "constant"))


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
        name: Any = "float32" if dtype is float else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = ""
    if name in ("float32", "int32", "int64", "bool"):
        return name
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


def expand(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to a shape that is known to fit."""
    return x if x.shape == shape else apply("broadcast", [x], shape)


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    if x._node.op == "const" and x.dtype != "float32":
        return full(x.shape, x._node.attrs[0], dtype)
    return apply(f"to_{dtype}", [x])


def floats(x: Operand) -> Tensor:
    return cast(tensor(x), "float32")
