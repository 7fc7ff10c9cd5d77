"""Functions of each element. Operands broadcast as in NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ir import DType, Op
from ..ir.types import BOOL, FLOAT32, INT32, promote
from .arguments import argument_error, dtype_of, joint_shape, type_error
from .core import ANY, FLOATS, NUMBERS, Operand, apply, cast, elementwise, expand, floats, full, tensor
from .identity import may_be_identity
from .marks import narrowed, widened
from .tensor import Tensor

__all__ = [
    "abs", "astype", "ceil", "clip", "cos", "erf", "exp", "expm1", "floor", "gelu", "isfinite", "isnan", "leaky_relu",
    "log", "log1p", "logsigmoid", "maximum", "minimum", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sign",
    "silu", "sin", "softplus", "sqrt", "stop_gradient", "tanh", "where",
]  # fmt: skip


def _erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "f":
        return x**y
    return np.where((y < 0) & (np.abs(x) != 1), 0, x ** np.abs(y))  # a negative power is truncated


def _power_gradients(g: Tensor, y: Tensor, x: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    # The inner selects keep 0 · inf out of this derivative and the next.
    constant, flat = (p == 0) & (x == 0), (x == 0) & (p >= 0)
    return g * p * where(constant, 1.0, x) ** (p - 1), g * y * log(where(flat, 1.0, x))


def _share(g: Tensor, wins: Tensor, loses: Tensor) -> Tensor:
    return where(loses, 0.0, where(wins, g, g * 0.5))


def _binary(name: str, reference: Any, derivative: Any = None, types: Any = NUMBERS, **traits: Any) -> Op:
    return elementwise(name, reference, derivative, takes=(types, types), **traits)


def _extremes(name: str, reference: Any, loses: Any) -> Op:
    def derivative(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return _share(g, a != b, loses(a, b)), _share(g, a != b, loses(b, a))

    return _binary(name, reference, derivative, exact=True, homogeneous=True)


# The primitives. At kinks their derivatives are PyTorch's.
_SUMS: dict[str, Any] = {"homogeneous": True, "grows": True}
_SIGNS: dict[str, Any] = _SUMS | {"takes": (NUMBERS,), "exact": True}
_BITS = BOOL, INT32
NEG = elementwise("neg", np.negative, lambda g, y, x: -g, symbol="-", **_SIGNS)
ABS = elementwise("abs", np.abs, lambda g, y, x: g * where(x > 0, 1.0, where(x < 0, -1.0, 0.0)), **_SIGNS)
ADD = _binary("add", np.add, lambda g, y, a, b: (g, g), symbol="+", commutes=True, **_SUMS)
SUB = _binary("sub", np.subtract, lambda g, y, a, b: (g, -g), symbol="-", **_SUMS)
MUL = _binary(
    "mul",
    np.multiply,
    lambda g, y, a, b: (g * b, g * a),
    symbol="*",
    commutes=True,
    grows=True,
    powers=lambda _: (1, 1),
)
DIV = _binary(
    "div", np.divide, lambda g, y, a, b: (g / b, -g * y / b), FLOATS, symbol="/", cost=6, powers=lambda _: (1, -1)
)
FLOORDIV = _binary("floordiv", np.floor_divide, lambda g, y, a, b: (), cost=200)
MOD = _binary("mod", np.mod, lambda g, y, a, b: (g, -g * (a // b)), cost=200)
POW = _binary(
    "pow", _power, _power_gradients, cost=200, grows=True, powers=lambda x: (p := x.inputs[1].number) and (p,)
)
MAX, MIN = _extremes("max", np.maximum, lambda a, b: a < b), _extremes("min", np.minimum, lambda a, b: b < a)
LT = _binary("lt", np.less, gives=BOOL, compares=True)
LE = _binary("le", np.less_equal, gives=BOOL, compares=True)
EQ = _binary("eq", np.equal, gives=BOOL, compares=True, commutes=True)
AND = _binary("and", np.bitwise_and, None, _BITS, symbol="&", commutes=True)
OR = _binary("or", np.bitwise_or, None, _BITS, symbol="|", commutes=True)
NOT = elementwise("not", np.invert, takes=(_BITS,))
ISNAN, ISFINITE = elementwise("isnan", np.isnan, gives=BOOL), elementwise("isfinite", np.isfinite, gives=BOOL)
WHERE = elementwise(
    "where",
    np.where,
    lambda g, y, c, a, b: (None, where(c, g, 0.0), where(c, 0.0, g)),
    takes=((BOOL,), ANY, ANY),
    exact=True,
    homogeneous=True,
)
EXP = elementwise("exp", np.exp, lambda g, y, x: g * y, cost=16)
EXPM1 = elementwise("expm1", np.expm1, lambda g, y, x: g * exp(x), cost=32)
LOG = elementwise("log", np.log, lambda g, y, x: g / x, cost=32)
LOG1P = elementwise("log1p", np.log1p, lambda g, y, x: g / (x + 1), cost=32)
SQRT = elementwise("sqrt", np.sqrt, lambda g, y, x: g * 0.5 / y, cost=8, powers=lambda _: (0.5,))
RSQRT = elementwise(
    "rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y, x: g * -0.5 * y * y * y, cost=12, powers=lambda _: (-0.5,)
)
SIN = elementwise("sin", np.sin, lambda g, y, x: g * cos(x), cost=200)
COS = elementwise("cos", np.cos, lambda g, y, x: -g * sin(x), cost=200)
TANH = elementwise("tanh", np.tanh, lambda g, y, x: g * (1 - y * y), cost=32)
ERF = elementwise("erf", _erf, lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)), cost=32)
SIGMOID = elementwise("sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda g, y, x: g * y * (1 - y), cost=22, stable=True)

# GPT-2's GELU is x · sigmoid(x · (_LINEAR + _CUBIC · x²)), which is its tanh form without the cancellation.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _gate(x: Tensor) -> Tensor:
    return erf(x * 0.5**0.5) * 0.5 + 0.5


def _tanh_gate(x: Tensor) -> Tensor:
    return sigmoid(x * (x * x * _CUBIC + _LINEAR))


def _silu_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _gelu_tanh_gradient(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = _tanh_gate(x)
    return g * (gate + gate * (1 - gate) * x * (x * x * (3 * _CUBIC) + _LINEAR))


# The composites.
STOP_GRADIENT = elementwise(
    "stop_gradient", lambda x: x, lowering=lambda x: x, takes=(ANY,), stops_gradient=True, homogeneous=True
)
RELU = elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda g, y, x: where(y <= 0, 0.0, g),
    lowering=lambda x: apply(MAX, [x, full(x.shape, 0)]),
    homogeneous=True,
)
SILU = elementwise(
    "silu", lambda x: x / (1 + np.exp(-x)), _silu_gradient, lowering=lambda x: x * sigmoid(x), stable=True
)
SOFTPLUS = elementwise(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda g, y, x: g * sigmoid(x),
    lowering=lambda x: maximum(x, 0.0) + log1p(exp(-abs(x))),
    stable=True,
)
GELU = elementwise(
    "gelu",
    lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
    lambda g, y, x: g * (_gate(x) + x * exp(x * x * -0.5) * (2 * math.pi) ** -0.5),
    lowering=lambda x: x * _gate(x),
    stable=True,
)
GELU_TANH = elementwise(
    "gelu_tanh",
    lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    _gelu_tanh_gradient,
    lowering=lambda x: x * _tanh_gate(x),
    stable=True,
)


def _promoted(*operands: Operand, least: DType = BOOL) -> tuple[list[Tensor], DType]:
    """The operands as tensors, and their widest type."""
    dtype = promote(least, *(x.dtype for x in operands if isinstance(x, Tensor)))
    # A Python integer beside a float tensor is a float, whatever its size.
    xs = [tensor(float(x) if isinstance(x, int) and dtype.is_float else x) for x in operands]
    return xs, promote(dtype, *(x.dtype for x in xs))


def _is_plain(x: Operand) -> bool:
    return type(x) in (float, int) and -1e38 < x < 1e38


def _aligned(name: str, *operands: Operand, least: DType) -> list[Tensor]:
    """The operands at their joint shape and widest type. `name` is what the user called."""
    shapes = {x.shape if isinstance(x, Tensor) and x.dtype.is_float else None for x in operands if not _is_plain(x)}
    if len(shapes) == 1 and (shape := shapes.pop()) is not None:  # most calls, and thousands in an optimizer's update
        return [x if isinstance(x, Tensor) else full(shape, x) for x in operands]
    xs, dtype = _promoted(*operands, least=least)
    shape = joint_shape(name, *xs)
    return [expand(cast(x, dtype), shape) for x in xs]


def arithmetic(op: Op, *operands: Operand, least: DType = INT32) -> Tensor:
    """Applies `op` at the operands' joint shape and widest type. Bools count as integers."""
    xs = _aligned(op, *operands, least=least)
    if op is POW and not xs[0].dtype.is_float and (tensor(operands[1])._node.number or 0) < 0:
        raise type_error(
            op, "an integer has no negative integer power; make one of them a float", *map(tensor, operands)
        )
    return apply(op, xs)


def compare(name: str, op: Op, a: Operand, b: Operand, step: int) -> Tensor:
    """For a comparison that is another one, with its operands reversed if `step` is −1."""
    return apply(op, _aligned(name, a, b, least=INT32)[::step])


def bitwise(op: Op, *operands: Operand) -> Tensor:
    xs = [tensor(x) for x in operands]
    if any(x.dtype.is_float for x in xs):
        raise type_error(op, "&, | and ~ need bools or integers; comparisons need parentheses: (a > 0) & (b > 0)", *xs)
    return arithmetic(op, *xs, least=BOOL)


def abs(x: Operand) -> Tensor:
    """The absolute value. The gradient at 0 is 0."""
    return arithmetic(ABS, x)


def sign(x: Operand) -> Tensor:
    """−1, 0 or 1, by the sign. NaN stays NaN. The gradient is 0."""
    x = stop_gradient(x)
    return where(x > 0, 1, where(x < 0, -1, x))


def floor(x: Operand) -> Tensor:
    """Rounds down to a whole number, and keeps the type. The gradient is 0."""
    if not (x := stop_gradient(x)).dtype.is_float:
        return x
    whole = cast(cast(x, INT32), FLOAT32)
    return where(abs(x) < 2**23, where(whole > x, whole - 1, whole), x)  # larger floats are whole already


def ceil(x: Operand) -> Tensor:
    """Rounds up to a whole number, and keeps the type. The gradient is 0."""
    return -floor(-x) if (x := tensor(x)).dtype.is_float else x


def round(x: Operand) -> Tensor:
    """Rounds to the nearest whole number, and keeps the type. Halves go to the even one. The gradient is 0."""
    if not (x := stop_gradient(x)).dtype.is_float:
        return x
    size = abs(x)  # whose distance from its floor is exact, as that of a small negative number is not
    low = floor(size)
    odd = (cast(low, INT32) & 1) == 1
    return sign(x) * where((size - low > 0.5) | ((size - low == 0.5) & odd), low + 1, low)


def exp(x: Operand) -> Tensor:
    """The exponential, eˣ."""
    return apply(EXP, [floats(x)])


def expm1(x: Operand) -> Tensor:
    """eˣ − 1, accurate near 0."""
    return apply(EXPM1, [floats(x)])


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return apply(LOG, [floats(x)])


def log1p(x: Operand) -> Tensor:
    """log(1 + x), accurate near 0."""
    return apply(LOG1P, [floats(x)])


def sqrt(x: Operand) -> Tensor:
    """The square root."""
    return apply(SQRT, [floats(x)])


def rsqrt(x: Operand) -> Tensor:
    """1 / √x."""
    return apply(RSQRT, [floats(x)])


def reciprocal(x: Operand) -> Tensor:
    """1 / x."""
    return 1.0 / floats(x)


def sin(x: Operand) -> Tensor:
    """The sine of an angle in radians."""
    return apply(SIN, [floats(x)])


def cos(x: Operand) -> Tensor:
    """The cosine of an angle in radians."""
    return apply(COS, [floats(x)])


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return apply(TANH, [floats(x)])


def erf(x: Operand) -> Tensor:
    """The error function."""
    return apply(ERF, [floats(x)])


def _extreme(name: str, op: Op, a: Operand, b: Operand) -> Tensor:
    a, b = _aligned(name, a, b, least=BOOL)
    return cast(arithmetic(op, a, b), a.dtype)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of `a` and `b`, or NaN if either is NaN. In a tie, each gets half of the gradient."""
    return _extreme("maximum", MAX, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of `a` and `b`, or NaN if either is NaN. In a tie, each gets half of the gradient."""
    return _extreme("minimum", MIN, a, b)


@may_be_identity
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """Limits `x` to the range from `min` to `max`, as PyTorch's `clamp` does. Either bound may be left out.

    NaN stays NaN. The gradient passes at the bounds themselves.
    """
    x = tensor(x)
    joint_shape("clip", *_promoted(*(given for given in (x, min, max) if given is not None))[0])
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Takes `a` where `condition` is true, and `b` elsewhere. Use it in place of `if` and of `masked_fill`."""
    condition, ((a, b), dtype) = tensor(condition), _promoted(a, b)
    shape = joint_shape("where", condition, a, b)
    return apply(WHERE, [expand(x, shape) for x in (cast(condition, BOOL), cast(a, dtype), cast(b, dtype))])


def isnan(x: Operand) -> Tensor:
    """Whether each element is NaN."""
    return apply(ISNAN, [floats(x)])


def isfinite(x: Operand) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return apply(ISFINITE, [floats(x)])


@may_be_identity
def astype(x: Operand, dtype: Any) -> Tensor:
    """Converts to the `dtype` "float32", "int32", "int64" or "bool".

    Floats become integers by rounding toward zero. [Types](numerics.md#types) says what happens to a number that does
    not fit.
    """
    x, name = tensor(x), dtype_of("astype", dtype)
    if name == "int64":
        return widened(x)
    return narrowed(x) if name is INT32 else cast(x, name)


def stop_gradient(x: Operand) -> Tensor:
    """Returns `x`, but lets no gradient flow back through it. It is PyTorch's `detach`."""
    return apply(STOP_GRADIENT, [tensor(x)])


def relu(x: Operand) -> Tensor:
    """max(x, 0). The gradient at 0 is 0."""
    x = tensor(x)
    return apply(RELU, [x]) if x.dtype.is_float else maximum(x, 0)


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope` times `x` elsewhere."""
    x = floats(x)
    return where(x > 0, x, x * negative_slope)


def sigmoid(x: Operand) -> Tensor:
    """1 / (1 + e⁻ˣ)."""
    return apply(SIGMOID, [floats(x)])


def silu(x: Operand) -> Tensor:
    """x · sigmoid(x), also called Swish."""
    return apply(SILU, [floats(x)])


def softplus(x: Operand) -> Tensor:
    """log(1 + eˣ), without overflow."""
    return apply(SOFTPLUS, [floats(x)])


def logsigmoid(x: Operand) -> Tensor:
    """log sigmoid(x), without underflow."""
    return -softplus(-floats(x))


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """x · Φ(x), where Φ is the normal distribution function. `approximate="tanh"` gives GPT-2's approximation."""
    if approximate not in ("none", "tanh"):
        raise argument_error("gelu", f'approximate must be "none" or "tanh", not {approximate!r}')
    return apply(GELU if approximate == "none" else GELU_TANH, [floats(x)])
