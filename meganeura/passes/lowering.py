"""How each composite is made of primitives. Fusion then builds its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from ..ir import Computation, Node, Shape
from ..ir.shapes import COMPOSITES
from ..ops import elementwise as e
from ..ops import layout
from ..ops.conv_lowering import CONV_LOWERINGS
from ..ops.core import apply, arange, full
from ..ops.scan import SCANS, lower_scan
from ..ops.tensor import Tensor

# GPT-2's GELU is x · sigmoid(x · (GELU_LINEAR + GELU_CUBIC · x²)), which is its tanh form without the cancellation.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


def gelu_gate(x: Tensor) -> Tensor:
    return e.erf(x * 0.5**0.5) * 0.5 + 0.5


def gelu_tanh_gate(x: Tensor) -> Tensor:
    return e.sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR))


def centered_and_scale(x: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor]:
    """The two factors of a norm. The mean goes first: E[x²] − E[x]² cancels."""
    x = x - x.mean(-1, keepdims=True) if center else x
    return x, e.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def _normalize(x: Tensor, eps: float, center: bool) -> Tensor:
    x, scale = centered_and_scale(x, eps, center)
    return x * scale


def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = e.exp(x - x.max(axis, keepdims=True))
    return weights * (1 / weights.sum(axis, keepdims=True))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - e.log(e.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(x: Tensor, axis: int) -> Tensor:
    top = x.max(axis, keepdims=True)
    top = e.where(e.isfinite(top), top, 0.0)
    return top + e.log(e.exp(x - top).sum(axis, keepdims=True))


def _cumsum(x: Tensor, axis: int) -> Tensor:
    """Doubles the span that each element has summed, log₂ n times."""
    n, span = x.shape[axis], 1
    while span < n:
        x = x + layout.pad_axis(layout.narrow(x, axis, 0, n - span), axis, span, 0)
        span *= 2
    return x


def _band(shape: Shape, nearest: int, farthest: int) -> Tensor:
    distance = arange(shape[0])[:, None] - arange(shape[1])
    return (distance >= nearest) & (distance <= farthest)


def _flash(part: str, last: bool) -> Callable[..., Tensor]:
    """The first or the last of the two results that a pass of attention stores end to end."""

    def lower(*arguments: Any, shape: Shape) -> Tensor:
        both, size = apply("flash", arguments[:-1], arguments[-1], part), math.prod(shape)
        return layout.narrow(both, 0, both.size - size if last else 0, size).reshape(shape)

    return lower


# Each takes the op's inputs, then its attributes.
_LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "stop_gradient": lambda x: x,
    "relu": lambda x: apply("max", [x, full(x.shape, 0)]),
    "silu": lambda x: x * e.sigmoid(x),
    "softplus": lambda x: e.maximum(x, 0.0) + e.log1p(e.exp(-e.abs(x))),
    "gelu": lambda x: x * gelu_gate(x),
    "gelu_tanh": lambda x: x * gelu_tanh_gate(x),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "band": _band,
    "normalize": _normalize,
    "first_max": lambda x, axis: x.max(axis, keepdims=True),
    **CONV_LOWERINGS,
}
_ATTENTION = {
    "attention": _flash("forward", last=False),
    "attention_lse": _flash("forward", last=True),
    "attention_dq": _flash("queries", last=False),
    "attention_dk": _flash("keys", last=False),
    "attention_dv": _flash("keys", last=True),
}


def _lowered(node: Node, scans: Literal["cpu", "gpu", "fallback"]) -> Node:
    if node.op in SCANS:
        return lower_scan(node, scans)
    if node.op in _ATTENTION:
        return _ATTENTION[node.op](*map(Tensor, node.inputs), *node.attrs, shape=node.shape)._node
    if node.op in _LOWERINGS:
        return _LOWERINGS[node.op](*map(Tensor, node.inputs), *node.attrs)._node
    assert node.op not in COMPOSITES, f"the composite {node.op!r} has no lowering in passes/lowering.py"
    return node


def lower(computation: Computation, scans: Literal["cpu", "gpu", "fallback"] = "cpu") -> Computation:
    """The same computation in primitives, each built once, so a composite and its derivative share their parts."""
    seen: dict[tuple[Any, ...], Node] = {}

    def shared(node: Node) -> Node:
        return seen.setdefault((node.op, node.inputs, node.exact_attrs), node)

    return computation.rebuild(lambda node: _lowered(node, scans)).rebuild(shared)
