"""Functions of each element. Operands broadcast as in NumPy."""

from __future__ import annotations

from typing import Any

from ..ir import DType
from ..ir.types import promote
from . import wide
from .core import Operand, apply, argument_error, cast, dtype_of, expand, floats, full, joint_shape, tensor, type_error
from .identity import may_be_identity
from .tensor import Tensor


def _promoted(*operands: Operand, least: DType = "bool") -> tuple[list[Tensor], DType]:
    """The operands as tensors, and their widest type."""
    dtype = promote(least, *(x.dtype for x in operands if isinstance(x, Tensor)))
    # A Python integer beside a float tensor is a float, whatever its size.
    xs = [tensor(float(x) if isinstance(x, int) and dtype == "float32" else x) for x in operands]
    return xs, promote(dtype, *(x.dtype for x in xs))


def _is_plain(x: Operand) -> bool:
    return type(x) in (float, int) and -1e38 < x < 1e38


def _aligned(name: str, *operands: Operand, least: DType) -> list[Tensor]:
    """The operands at their joint shape and widest type. `name` is what the user called."""
    shapes = {x.shape if isinstance(x, Tensor) and x.dtype == "float32" else None for x in operands if not _is_plain(x)}
    if len(shapes) == 1 and (shape := shapes.pop()) is not None:  # most calls, and thousands in an optimizer's update
        return [x if isinstance(x, Tensor) else full(shape, x) for x in operands]
    xs, dtype = _promoted(*operands, least=least)
    shape = joint_shape(name, *xs)
    if name == "pow" and dtype == "int32" and xs[1]._node.op == "const" and xs[1]._node.attrs[0] < 0:
        raise type_error("pow", "an integer has no negative integer power; make one of them a float", *xs)
    return [expand(cast(x, dtype), shape) for x in xs]


def arithmetic(op: str, *operands: Operand, least: DType = "int32") -> Tensor:
    """Applies `op` at the operands' joint shape and widest type. Bools count as integers."""
    return apply(op, _aligned(op, *operands, least=least))


def compare(name: str, a: Operand, b: Operand) -> Tensor:
    """The comparisons that are no primitives: "gt", "ge" and "ne"."""
    a, b = _aligned(name, a, b, least="int32")
    return ~apply("eq", [a, b]) if name == "ne" else apply("lt" if name == "gt" else "le", [b, a])


def bitwise(op: str, *operands: Operand) -> Tensor:
    xs = [tensor(x) for x in operands]
    if any(x.dtype == "float32" for x in xs):
        raise type_error(op, "&, | and ~ need bools or integers; comparisons need parentheses: (a > 0) & (b > 0)", *xs)
    return arithmetic(op, *xs, least="bool")


def abs(x: Operand) -> Tensor:
    """|x|. The gradient at 0 is 0."""
    return arithmetic("abs", x)


def sign(x: Operand) -> Tensor:
    """−1, 0 or 1; NaN stays. The gradient is 0."""
    x = stop_gradient(x)
    return where(x > 0, 1, where(x < 0, -1, x))


def floor(x: Operand) -> Tensor:
    """The greatest whole number that is at most x, in the type of x. The gradient is 0."""
    if (x := stop_gradient(x)).dtype != "float32":
        return x
    whole = cast(cast(x, "int32"), "float32")
    return where(abs(x) < 2**23, where(whole > x, whole - 1, whole), x)  # larger floats are whole already


def ceil(x: Operand) -> Tensor:
    """The least whole number that is at least x, in the type of x. The gradient is 0."""
    return -floor(-x) if (x := tensor(x)).dtype == "float32" else x


def round(x: Operand) -> Tensor:
    """The nearest whole number, in the type of x; halves go to the even one. The gradient is 0."""
    if (x := stop_gradient(x)).dtype != "float32":
        return x
    size = abs(x)  # whose distance from its floor is exact, as that of a small negative number is not
    low = floor(size)
    odd = (cast(low, "int32") & 1) == 1
    return sign(x) * where((size - low > 0.5) | ((size - low == 0.5) & odd), low + 1, low)


def exp(x: Operand) -> Tensor:
    """eˣ."""
    return apply("exp", [floats(x)])


def expm1(x: Operand) -> Tensor:
    """eˣ − 1, accurate near 0."""
    return apply("expm1", [floats(x)])


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return apply("log", [floats(x)])


def log1p(x: Operand) -> Tensor:
    """log(1 + x), accurate near 0."""
    return apply("log1p", [floats(x)])


def sqrt(x: Operand) -> Tensor:
    """√x."""
    return apply("sqrt", [floats(x)])


def rsqrt(x: Operand) -> Tensor:
    """1 / √x."""
    return apply("rsqrt", [floats(x)])


def reciprocal(x: Operand) -> Tensor:
    """1 / x."""
    return 1.0 / floats(x)


def sin(x: Operand) -> Tensor:
    """The sine of radians."""
    return apply("sin", [floats(x)])


def cos(x: Operand) -> Tensor:
    """The cosine of radians."""
    return apply("cos", [floats(x)])


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return apply("tanh", [floats(x)])


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply("erf", [floats(x)])


def _extreme(name: str, op: str, a: Operand, b: Operand) -> Tensor:
    a, b = _aligned(name, a, b, least="bool")
    return cast(arithmetic(op, a, b), a.dtype)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair; NaN if either is. A tie splits the gradient."""
    return _extreme("maximum", "max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair; NaN if either is. A tie splits the gradient."""
    return _extreme("minimum", "min", a, b)


@may_be_identity
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """`x` limited to the range. NaN passes, and so does the gradient at the bounds themselves."""
    x = tensor(x)
    joint_shape("clip", *_promoted(*(given for given in (x, min, max) if given is not None))[0])
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, else `b`."""
    condition, ((a, b), dtype) = tensor(condition), _promoted(a, b)
    shape = joint_shape("where", condition, a, b)
    return apply("where", [expand(x, shape) for x in (cast(condition, "bool"), cast(a, dtype), cast(b, dtype))])


def isnan(x: Operand) -> Tensor:
    """Whether each element is NaN."""
    return apply("isnan", [floats(x)])


def isfinite(x: Operand) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return apply("isfinite", [floats(x)])


@may_be_identity
def astype(x: Operand, dtype: Any) -> Tensor:
    """`x` as float32, int32, int64 or bool. Floats become integers by rounding toward zero.

    As int32 they saturate, and NaN becomes 0. An int64 is held as int32, but where it or a result computed from it does
    not fit, that is an error.
    """
    x, name = tensor(x), dtype_of("astype", dtype)
    if name == "int64":
        return wide.widened(x)
    return wide.narrowed(x) if name == "int32" else cast(x, name)


def stop_gradient(x: Operand) -> Tensor:
    """`x`, with no gradient flowing back through it."""
    return apply("stop_gradient", [tensor(x)])


def relu(x: Operand) -> Tensor:
    """max(x, 0). The gradient at 0 is 0."""
    x = tensor(x)
    return apply("relu", [x]) if x.dtype == "float32" else maximum(x, 0)


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, else negative_slope · x."""
    x = floats(x)
    return where(x > 0, x, x * negative_slope)


def sigmoid(x: Operand) -> Tensor:
    """1 / (1 + e⁻ˣ)."""
    return apply("sigmoid", [floats(x)])


def silu(x: Operand) -> Tensor:
    """x · sigmoid(x)."""
    return apply("silu", [floats(x)])


def softplus(x: Operand) -> Tensor:
    """log(1 + eˣ), without overflow."""
    return apply("softplus", [floats(x)])


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """x · Φ(x), or with `approximate="tanh"` GPT-2's approximation of it."""
    if approximate not in ("none", "tanh"):
        raise argument_error("gelu", f'approximate must be "none" or "tanh", not {approximate!r}')
    return apply("gelu" if approximate == "none" else "gelu_tanh", [floats(x)])
