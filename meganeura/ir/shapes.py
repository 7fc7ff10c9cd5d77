"""Every op, its attributes, and the type of its result.

Operands arrive already checked, broadcast and promoted: the functions in `ops` do that, with messages for users.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .types import DType, Shape

if TYPE_CHECKING:
    from .node import Node

Type = tuple[Shape, DType]

# Elementwise primitives, with their cost in simple arithmetic instructions. All operands have one shape.
ELEMENTWISE: dict[str, int] = {
    **dict.fromkeys(["neg", "abs", "not", "isnan", "isfinite", "to_float32", "to_int32", "to_bool"], 1),
    **dict.fromkeys(["add", "sub", "mul", "max", "min", "lt", "le", "eq", "and", "or", "where"], 1),
    **{"div": 6, "sqrt": 8, "rsqrt": 12, "exp": 16, "sigmoid": 22, "hash": 20},
    **dict.fromkeys(["log", "log1p", "expm1", "tanh", "erf"], 32),
    **dict.fromkeys(["sin", "cos", "pow", "floordiv", "mod"], 200),
}
# Composites that are a function of each element of one operand.
UNARY_COMPOSITES = frozenset({"relu", "silu", "softplus", "gelu", "gelu_tanh", "stop_gradient"})
# "where" has three operands, and the other elementwise ops have one.
BINARY = frozenset(
    {"add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "and", "or", "pow", "floordiv", "mod", "hash"}
)
_OPERANDS: dict[str, tuple[DType, ...]] = {  # of the ops that take more than floats
    **dict.fromkeys(["add", "sub", "mul", "max", "min", "pow", "floordiv", "mod", "neg", "abs"], ("float32", "int32")),
    **dict.fromkeys(["lt", "le", "eq", "to_bool"], ("float32", "int32")),
    **dict.fromkeys(["and", "or", "not", "to_float32"], ("bool", "int32")),
    **dict.fromkeys(["where", "stop_gradient"], ("float32", "int32", "bool")),
    **{"to_int32": ("bool", "float32"), "hash": ("int32",)},
}
_RESULT: dict[str, DType] = {  # where it is not the operands' type
    "lt": "bool",
    "le": "bool",
    "eq": "bool",
    "isnan": "bool",
    "isfinite": "bool",
    "to_bool": "bool",
    "to_int32": "int32",
    "to_float32": "float32",
}

# Views whose index map is a stride for each axis and an offset.
STRIDED = frozenset({"reshape", "transpose", "broadcast", "slice", "windows"})


def operand_types(op: str) -> tuple[DType, ...]:
    """Those that an elementwise op takes."""
    return _OPERANDS.get(op, ("float32",))


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def window_count(length: int, size: int, stride: int, dilation: int) -> int:
    return (length - dilation * (size - 1) - 1) // stride + 1


def _same(x: Node, *_: Any) -> Type:
    return x.shape, x.dtype


def _reduced(x: Node, axis: int, *_: Any) -> Type:
    return replaced(x.shape, axis, 1), x.dtype


def _pad(x: Node, spans: tuple[tuple[int, int, int], ...], _value: float) -> Type:
    return tuple(before + (n - 1) * step + 1 + after for n, (before, after, step) in zip(x.shape, spans)), x.dtype


def _matmul(a: Node, b: Node, flip_a: bool, flip_b: bool) -> Type:
    return (*a.shape[:-2], a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1]), a.dtype


def _conv(x: Node, w: Node, form: Any) -> Type:
    sizes = (
        window_count(x.shape[1 + i] + 2 * form.padding[i], w.shape[2 + i], form.stride[i], form.dilation[i])
        for i in range(2)
    )
    return (x.shape[0], *sizes, w.shape[0]), x.dtype


def _flash(q: Node, k: Node, v: Node, *rest: Any) -> Type:
    rows = q.size // q.shape[-1]
    return ({"forward": rows * (v.shape[-1] + 2), "queries": q.size, "keys": k.size + v.size}[rest[-1]],), q.dtype


def _random_key(_serial: int) -> Type:
    return (), "int32"


# Each of these tables gives the type of an op's result from its inputs, then its attributes.
PRIMITIVES: dict[str, Callable[..., Type]] = {
    # Leaves.
    "input": lambda name, shape, dtype: (shape, dtype),
    "state": lambda variable: (variable.shape, variable.dtype),
    "const": lambda value, shape, dtype: (shape, dtype),
    "iota": lambda n: ((n,), "int32"),
    # Views. A slice has (start, count, step) for each axis, a pad (before, after, step).
    "reshape": lambda x, shape: (shape, x.dtype),
    "broadcast": lambda x, shape: (shape, x.dtype),
    "transpose": lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    "slice": lambda x, spans: (tuple(count for _, count, _ in spans), x.dtype),
    "windows": lambda x, axis, size, stride, dilation: (
        replaced(x.shape, axis, window_count(x.shape[axis], size, stride, dilation), size),
        x.dtype,
    ),
    "pad": _pad,
    "concat": lambda a, b, axis: (replaced(a.shape, axis, a.shape[axis] + b.shape[axis]), a.dtype),
    # The other primitives. Tables are (batch, rows, width), indices (batch, count), values (batch, count, width).
    "reduce": _reduced,  # axis, then "sum", "max" or "min"
    "matmul": _matmul,
    "gather": lambda table, indices: ((*indices.shape, table.shape[2]), table.dtype),
    "scatter": _same,  # table, indices, values; "add" or "set"
    "flash": _flash,  # a pass of attention with its results end to end; see flash.py
    "sweep": lambda *arguments: ((arguments[-1].size,), "float32"),  # likewise of a scan; see sweep.py
    "handover": _same,  # its operand, stored, because it passes between the GPU and the CPU
}
# These have a derivative of their own, and are then lowered.
COMPOSITES: dict[str, Callable[..., Type]] = {
    **dict.fromkeys(UNARY_COMPOSITES, _same),
    **dict.fromkeys(["softmax", "log_softmax", "cumsum"], _same),  # axis
    "normalize": _same,  # over the last axis; eps, whether to subtract the mean
    "band": lambda shape, nearest, farthest: (shape, "bool"),  # true where row − column is within those
    "logsumexp": _reduced,
    "first_max": _reduced,
    "conv": _conv,  # channels last
    "conv_input": lambda g, w, form, shape: (shape, g.dtype),
    "conv_weight": lambda x, g, form, shape: (shape, g.dtype),
    "attention": lambda q, k, v, *_: ((*q.shape[:-1], v.shape[-1]), q.dtype),
    "attention_lse": lambda q, *_: ((2, *q.shape[:-1], 1), q.dtype),
    "attention_dq": _same,
    "attention_dk": lambda q, k, *_: _same(k),
    "attention_dv": lambda q, k, v, *_: _same(v),
    "scan": _same,
    "scan_state": lambda *arguments: _same(arguments[6]),
    "scan_grad": lambda *arguments: _same(arguments[arguments[-1]]),
}
# These are resolved when a program is built.
_MARKS: dict[str, Callable[..., Type]] = {
    "grad": lambda y, *rest: _same(rest[rest[-1]]),  # y, the variables; which of them
    "if_training": _same,
    "checked": _same,  # a value, and integers to check if it is not those itself; their allowed range
    "plainly": _same,  # a value, and the same without its care for overflow, as a formula of sums
    "width": _same,  # integers; 32 or 64, the bits that they stand for
    "boundary": _same,  # a variable of a gradient, which recognition must keep; a number
    "random_key": _random_key,
    "together": _same,  # values of one size that one kernel stores
}
_RULES = PRIMITIVES | COMPOSITES | _MARKS


def infer(op: str, inputs: Sequence[Node], attrs: tuple[Any, ...]) -> Type:
    if op in ELEMENTWISE:
        assert all(node.shape == inputs[0].shape for node in inputs), (op, inputs)
        assert (len(inputs) == 2) == (op in BINARY), f"BINARY in ir/shapes.py disagrees with {op}{tuple(inputs)}"
        return inputs[0].shape, _RESULT.get(op, inputs[-1].dtype)
    assert op in _RULES, f"the op {op!r} is in no table of ir/shapes.py"
    return _RULES[op](*inputs, *attrs)
