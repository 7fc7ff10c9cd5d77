"""How each composite is made of primitives. Fusion then builds its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ..ir import Computation, Node, Shape
from ..ir.shapes import COMPOSITES
from ..ir.types import INT_MAX
from . import elementwise as e
from . import layout
from .conv import Conv, patches
from .core import apply, arange, full
from .scan import SCANS, lower_scan
from .tensor import Tensor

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


def _patch_rows(x: Tensor, size: Shape, form: Conv) -> Tensor:
    """(groups, output positions, window × channels of a group): a view, which the matmul reads in place."""
    x = patches(x, size, form)
    x = x.reshape(-1, size[0] * size[1], form.groups, x.shape[-1] // form.groups)
    return x.transpose(2, 0, 1, 3).reshape(form.groups, x.shape[0], -1)


def _has_too_many_windows(x: Tensor, size: Sequence[int], form: Conv) -> bool:
    """The windows are never stored, but their elements are numbered in int32, so a large batch goes in halves."""
    padded = len(x) * math.prod(n + 2 * p for n, p in zip(x.shape[1:], (*form.padding, 0)))
    return len(x) > 1 and padded * math.prod(size) > INT_MAX


def _conv(x: Tensor, w: Tensor, form: Conv) -> Tensor:
    if _has_too_many_windows(x, w.shape[2:], form):
        return layout.concat([_conv(half, w, form) for half in layout.split(x, [len(x) // 2])])
    channels, per_group, *size = w.shape
    windows = patches(x, size, form)
    shape = (*windows.shape[:3], channels)
    if per_group == 1 and channels == form.groups > 1:  # depthwise: products of one column would waste a matmul
        return (windows * w[:, 0].transpose(1, 2, 0)).sum((3, 4))
    filters = w.reshape(form.groups, -1, per_group, size[0] * size[1]).transpose(0, 3, 2, 1)
    y = _patch_rows(x, w.shape[2:], form) @ filters.reshape(form.groups, -1, channels // form.groups)
    return y.transpose(1, 0, 2).reshape(shape)


def _conv_input(g: Tensor, w: Tensor, form: Conv, shape: Shape) -> Tensor:
    """A convolution of the spread-out gradient with the mirrored filters."""
    pads, crops = [(0, 0, 1)], [(0, shape[0], 1)]
    for i in range(2):
        reach = form.dilation[i] * (w.shape[2 + i] - 1)
        before = reach - form.padding[i]
        after = shape[1 + i] + form.padding[i] - (g.shape[1 + i] - 1) * form.stride[i] - 1
        pads.append((max(before, 0), max(after, 0), form.stride[i]))
        crops.append((max(-before, 0), shape[1 + i] + reach, 1))
    g = layout.sliced(layout.padded(g, [*pads, (0, 0, 1)]), [*crops, (0, g.shape[3], 1)])
    mirrored = layout.flip(w, (2, 3)).reshape(form.groups, -1, *w.shape[1:]).swapaxes(1, 2)
    return _conv(g, mirrored.reshape(shape[3], -1, *w.shape[2:]), form._replace(stride=(1, 1), padding=(0, 0)))


def _conv_weight(x: Tensor, g: Tensor, form: Conv, shape: Shape) -> Tensor:
    channels, per_group, *size = shape
    if _has_too_many_windows(x, size, form):
        half = len(x) // 2
        return _conv_weight(x[:half], g[:half], form, shape) + _conv_weight(x[half:], g[half:], form, shape)
    if per_group == 1 and channels == form.groups > 1:
        return (patches(x, size, form) * g[:, :, :, None, None]).sum((0, 1, 2)).transpose(2, 0, 1).reshape(shape)
    columns = g.reshape(-1, form.groups, channels // form.groups).transpose(1, 0, 2)
    filters = _patch_rows(x, shape[2:], form).swapaxes(1, 2) @ columns
    return filters.reshape(form.groups, size[0] * size[1], per_group, -1).transpose(0, 3, 2, 1).reshape(shape)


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
    "conv": _conv,
    "conv_input": _conv_input,
    "conv_weight": _conv_weight,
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
    assert node.op not in COMPOSITES, f"the composite {node.op!r} has no lowering in ops/lowering.py"
    return node


def lower(computation: Computation, scans: Literal["cpu", "gpu", "fallback"] = "cpu") -> Computation:
    """The same computation in primitives, each built once, so a composite and its derivative share their parts."""
    seen: dict[tuple[Any, ...], Node] = {}

    def shared(node: Node) -> Node:
        return seen.setdefault((node.op, node.inputs, node.exact_attrs), node)

    return computation.rebuild(lambda node: _lowered(node, scans)).rebuild(shared)
