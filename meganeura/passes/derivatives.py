"""Every op's derivative, as graph code, so each can be differentiated again. At kinks they are PyTorch's."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from ..ir.flash import Attention
from ..ops import Tensor, layout, reductions
from ..ops.attention import spelled_out
from ..ops.conv import Conv
from ..ops.core import apply, arange, argument_error, expand, full
from ..ops.elementwise import cos, exp, log, sigmoid, sin, where
from ..ops.layout import Span
from .lowering import GELU_CUBIC, GELU_LINEAR, centered_and_scale, gelu_gate, gelu_tanh_gate

Gradients = Tensor | Sequence[Tensor | None]


def _power(g: Tensor, y: Tensor, x: Tensor, p: Tensor) -> Gradients:
    # The inner selects keep 0 · inf out of this derivative and the next.
    constant, flat = (p == 0) & (x == 0), (x == 0) & (p >= 0)
    return g * p * where(constant, 1.0, x) ** (p - 1), g * y * log(where(flat, 1.0, x))


def _share(g: Tensor, wins: Tensor, loses: Tensor) -> Tensor:
    return where(loses, 0.0, where(wins, g, g * 0.5))


def _silu(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _gelu_tanh(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = gelu_tanh_gate(x)
    return g * (gate + gate * (1 - gate) * x * (x * x * (3 * GELU_CUBIC) + GELU_LINEAR))


def _unbroadcast(g: Tensor, y: Tensor, x: Tensor, shape: Sequence[int]) -> Tensor:
    aligned = (1,) * (y.ndim - x.ndim) + x.shape
    return g.sum([axis for axis, n in enumerate(aligned) if n == 1]).reshape(x.shape)


def _slice(g: Tensor, y: Tensor, x: Tensor, spans: Sequence[Span]) -> Tensor:
    ends = [sorted((start, start + (count - 1) * step)) for start, count, step in spans]
    g = layout.flip(g, [axis for axis, (_, _, step) in enumerate(spans) if step < 0])
    return layout.padded(g, [(low, n - 1 - high, abs(span[2])) for (low, high), n, span in zip(ends, x.shape, spans)])


def _windows(g: Tensor, y: Tensor, x: Tensor, axis: int, size: int, stride: int, dilation: int) -> Tensor:
    length, count = x.shape[axis], y.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if stride == size and dilation == 1:  # the windows tile the axis
        return layout.pad_axis(g.reshape(*before, -1, *after), axis, 0, length - count * size)
    spare = length - (count - 1) * stride - 1
    taps = (layout.narrow(g, axis + 1, i, 1).reshape(*before, count, *after) for i in range(size))
    spread = (layout.pad_axis(tap, axis, i * dilation, spare - i * dilation, stride) for i, tap in enumerate(taps))
    return reduce(Tensor.__add__, spread)


def _reduce(g: Tensor, y: Tensor, x: Tensor, axis: int, kind: str) -> Tensor:
    if kind == "sum":
        return expand(g, x.shape)
    ties = (x == y).astype("float32")
    return ties * (g / ties.sum(axis, keepdims=True))


def _matmul(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Gradients:
    assert not (flip_a or flip_b), "operands are flipped only by rewrites, after differentiation"
    return g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g


def _scatter(g: Tensor, y: Tensor, table: Tensor, indices: Tensor, values: Tensor, mode: str) -> Gradients:
    picked = apply("gather", [g, indices])
    if mode == "add":
        return g, None, picked
    # Of values put in one place, only the last is in the result.
    turn = expand(arange(indices.shape[1])[:, None], (*indices.shape, 1))
    last = apply("scatter", [full((*table.shape[:2], 1), -1, "int32"), indices, turn], "set")
    return where(last < 0, g, 0.0), None, where(apply("gather", [last, indices]) == turn, picked, 0.0)


def _normalize(g: Tensor, y: Tensor, x: Tensor, eps: float, center: bool) -> Tensor:
    level = g - g.mean(-1, keepdims=True) if center else g
    return (level - y * (g * y).mean(-1, keepdims=True)) * centered_and_scale(x, eps, center)[1]


def _conv_input(g: Tensor, y: Tensor, h: Tensor, w: Tensor, form: Conv, shape: Any) -> Gradients:
    return apply("conv", [g, w], form), apply("conv_weight", [g, h], form, w.shape)


def _conv_weight(g: Tensor, y: Tensor, x: Tensor, h: Tensor, form: Conv, shape: Any) -> Gradients:
    return apply("conv_input", [h, g], form, x.shape), apply("conv", [x, g], form)


def _attention_gradients(operands: Sequence[Tensor], form: Attention, g: Tensor, delta: Tensor) -> Gradients:
    stats = layout.concat([apply("attention_lse", operands, form), delta[None]])
    given = form.ordered(**form.named(operands), gradient=g, stats=stats)
    gradients = [apply(f"attention_d{name}", given, form) for name in "qkv"]
    return [*gradients, spelled_out(given, form)["bias"]] if form.biased else gradients


def _attention(g: Tensor, y: Tensor, *rest: Any) -> Gradients:
    return _attention_gradients(rest[:-1], rest[-1], g, (g * y).sum(-1, keepdims=True))


def _attention_lse(g: Tensor, y: Tensor, *rest: Any) -> Gradients:
    """Its two parts are only ever used as their sum, so the top counts as a constant."""
    return _attention_gradients(rest[:-1], rest[-1], full((*y.shape[1:4], rest[2].shape[3]), 0), -g[1])


def _scan_gradients(operands: Sequence[Tensor], softplus: bool, g: Tensor, gh: Tensor) -> Gradients:
    return [apply("scan_grad", [*operands, g, gh], softplus, i) for i in range(len(operands))]


def _scan_twice(*_: Any) -> Gradients:
    raise argument_error("ssm_scan", "it has no second derivative, so its gradient cannot be differentiated")


# Each takes the result's gradient g, the result y, the op's inputs and its attributes, and gives the inputs'
# gradients. Those that are not needed are dropped afterwards.
DERIVATIVES: dict[str, Callable[..., Gradients]] = {
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: g * where(x > 0, 1.0, where(x < 0, -1.0, 0.0)),
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * exp(x),
    "log": lambda g, y, x: g / x,
    "log1p": lambda g, y, x: g / (x + 1),
    "sqrt": lambda g, y, x: g * 0.5 / y,
    "rsqrt": lambda g, y, x: g * -0.5 * y * y * y,
    "sin": lambda g, y, x: g * cos(x),
    "cos": lambda g, y, x: -g * sin(x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "floordiv": lambda g, y, a, b: (),
    "mod": lambda g, y, a, b: (g, -g * (a // b)),
    "pow": _power,
    "max": lambda g, y, a, b: (_share(g, a != b, a < b), _share(g, a != b, b < a)),
    "min": lambda g, y, a, b: (_share(g, a != b, b < a), _share(g, a != b, a < b)),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0.0), where(c, 0.0, g)),
    "reshape": lambda g, y, x, shape: g.reshape(x.shape),
    "broadcast": _unbroadcast,
    "transpose": lambda g, y, x, axes: g.transpose([axes.index(axis) for axis in range(x.ndim)]),
    "slice": _slice,
    "windows": _windows,
    "pad": lambda g, y, x, spans, value: layout.sliced(g, [(s[0], n, s[2]) for s, n in zip(spans, x.shape)]),
    "concat": lambda g, y, a, b, axis: layout.split(g, [a.shape[axis]], axis),
    "reduce": _reduce,
    "matmul": _matmul,
    "gather": lambda g, y, table, indices: apply("scatter", [full(table.shape, 0), indices, g], "add"),
    "scatter": _scatter,
    "relu": lambda g, y, x: where(y <= 0, 0.0, g),
    "silu": _silu,
    "softplus": lambda g, y, x: g * sigmoid(x),
    "gelu": lambda g, y, x: g * (gelu_gate(x) + x * exp(x * x * -0.5) * (2 * math.pi) ** -0.5),
    "gelu_tanh": _gelu_tanh,
    "softmax": lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)),
    "log_softmax": lambda g, y, x, axis: g - exp(y) * g.sum(axis, keepdims=True),
    "logsumexp": lambda g, y, x, axis: g * reductions.softmax(x, axis),
    "cumsum": lambda g, y, x, axis: layout.flip(reductions.cumsum(layout.flip(g, axis), axis), axis),
    "normalize": _normalize,
    "first_max": lambda g, y, x, axis: where(
        reductions.positions(x, axis) == reductions.first_position(x, y, axis), g, 0.0
    ),
    "conv": lambda g, y, x, w, form: (
        apply("conv_input", [g, w], form, x.shape),
        apply("conv_weight", [x, g], form, w.shape),
    ),
    "conv_input": _conv_input,
    "conv_weight": _conv_weight,
    "scan": lambda g, y, *rest: _scan_gradients(rest[:-1], rest[-1], g, full(rest[6].shape, 0)),
    "scan_state": lambda g, y, *rest: _scan_gradients(rest[:-1], rest[-1], full(rest[0].shape, 0), g),
    "scan_grad": _scan_twice,
    "attention": _attention,
    "attention_lse": _attention_lse,
}


def _part(op: str) -> Callable[..., Tensor]:
    return lambda operands, form: spelled_out(operands, form)[op]


# Ops that are differentiated through their decomposition.
SPELLED_OUT = {op: _part(op) for op in ("attention_dq", "attention_dk", "attention_dv")}
