"""Gives `Tensor` its methods and operators."""

from __future__ import annotations

from typing import Any

from ..errors import UsageError
from ..ir import DType, Op
from ..ir.node import user_line
from ..ir.types import FLOAT32, INT32
from . import elementwise as e
from . import indexing, layout, linalg, reductions
from .identity import may_be_identity
from .tensor import Method, Tensor


def reshape(x: Tensor, *shape: Any) -> Tensor:
    """Gives the elements another `shape`, as `mn.reshape` does. The sizes may be separate arguments."""
    return layout.reshape(x, shape[0] if len(shape) == 1 else shape)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Joins the axes from `start_dim` to `end_dim` into one. By default it joins all of them."""
    return layout.flatten("flatten", x, start_dim, end_dim)


def transpose(x: Tensor, *axes: Any) -> Tensor:
    """Puts the axes in the order `axes`, as in NumPy. For PyTorch's `transpose`, use `swapaxes`."""
    if x.ndim == 2 and axes in ((0, 1), (-2, -1)):  # PyTorch would exchange them, and NumPy do nothing
        raise UsageError(f"transpose{axes} leaves a matrix as it is; write .T or .swapaxes (at {user_line()})")
    return layout.transpose(x, axes[0] if len(axes) == 1 else axes or None)


def _arithmetic(name: str, op: Op, least: DType = INT32) -> dict[str, Method]:
    forward, reflected = f"__{name}__", f"__r{name}__"
    return {
        forward: lambda a, b: e.arithmetic(op, a, b, least=least),
        reflected: lambda a, b: e.arithmetic(op, b, a, least=least),
    }


_METHODS: dict[str, Any] = {
    **{f.__name__: may_be_identity(f) for f in (reshape, flatten, transpose, layout.swapaxes)},
    **{name: getattr(reductions, name) for name in ("sum", "mean", "max", "min", "argmax")},
    **{"squeeze": layout.squeeze, "astype": e.astype, "T": property(may_be_identity(transpose))},
    **{"__getitem__": may_be_identity(indexing.subscript), "__pos__": may_be_identity(lambda x: x)},
    **_arithmetic("add", e.ADD) | _arithmetic("sub", e.SUB) | _arithmetic("mul", e.MUL) | _arithmetic("pow", e.POW),
    **_arithmetic("truediv", e.DIV, FLOAT32) | _arithmetic("floordiv", e.FLOORDIV) | _arithmetic("mod", e.MOD),
    **{"__matmul__": linalg.matmul, "__rmatmul__": lambda a, b: linalg.matmul(b, a)},
    **{"__neg__": lambda x: e.arithmetic(e.NEG, x), "__abs__": e.abs, "__invert__": lambda x: e.bitwise(e.NOT, x)},
    **{"__lt__": lambda a, b: e.arithmetic(e.LT, a, b), "__gt__": lambda a, b: e.compare("gt", e.LT, a, b, -1)},
    **{"__le__": lambda a, b: e.arithmetic(e.LE, a, b), "__ge__": lambda a, b: e.compare("ge", e.LE, a, b, -1)},
    **{"__eq__": lambda a, b: e.arithmetic(e.EQ, a, b), "__ne__": lambda a, b: ~e.compare("ne", e.EQ, a, b, 1)},
    **dict.fromkeys(["__and__", "__rand__"], lambda a, b: e.bitwise(e.AND, a, b)),
    **dict.fromkeys(["__or__", "__ror__"], lambda a, b: e.bitwise(e.OR, a, b)),
}
for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
