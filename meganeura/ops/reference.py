"""What each op computes, in NumPy. In float64 this is the oracle that every device is tested against."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..ir import Node, toposort
from ..ir.flash import Attention
from ..ir.types import INT_MAX, INT_MIN
from .conv import Conv

Array = np.ndarray


def hash_bits(key: Any, index: Any) -> Array:
    """Two rounds of multiply and shift, keyed before each. kernels/*/prelude do the same."""
    secret = np.asarray(key).astype(np.uint32)
    x: Array = np.asarray(index).astype(np.uint32)
    with np.errstate(over="ignore"):
        for salt in (secret, secret * np.uint32(0x9E3779B9) + np.uint32(1)):
            x = x ^ salt
            x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
            x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
            x = x ^ (x >> 16)
    return x.astype(np.int32)


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        return x**y
    return np.where((y < 0) & (np.abs(x) != 1), 0, x ** np.abs(y))  # a negative power is truncated


def _slice(x: Array, spans: Sequence[tuple[int, int, int]]) -> Array:
    return x[tuple(slice(start, None, step) for start, _, step in spans)][tuple(slice(n) for _, n, _ in spans)]


def _pad(x: Array, spans: Sequence[tuple[int, int, int]], value: float) -> Array:
    ends = [before + (n - 1) * step + 1 for n, (before, _, step) in zip(x.shape, spans)]
    result = np.full([end + after for end, (_, after, _) in zip(ends, spans)], value, x.dtype)
    result[tuple(slice(before, end, step) for end, (before, _, step) in zip(ends, spans))] = x
    return result


def _windows(x: Array, axis: int, size: int, stride: int, dilation: int) -> Array:
    spans = sliding_window_view(x, dilation * (size - 1) + 1, axis)[..., ::dilation]
    return np.moveaxis(spans[(slice(None),) * axis + (slice(None, None, stride),)], -1, axis + 1)


def _reduce(x: Array, axis: int, kind: str) -> Array:
    if kind == "sum":
        return x.sum(axis, np.float64 if x.dtype.kind == "f" else None, keepdims=True)
    return x.max(axis, keepdims=True) if kind == "max" else x.min(axis, keepdims=True)


def _places(table: Array, indices: Array) -> tuple[Array, Array]:
    return np.arange(len(table))[:, None], indices.clip(0, table.shape[1] - 1)


def _scatter(table: Array, indices: Array, values: Array, mode: str) -> Array:
    result = table.copy()
    if mode == "add":
        np.add.at(result, _places(table, indices), values)
    else:
        result[_places(table, indices)] = values
    return result


def _logsumexp(x: Array, axis: int) -> Array:
    top = x.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    return top + np.log(np.exp(x - top).sum(axis, keepdims=True))


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - _logsumexp(shifted, axis)


def _normalize(x: Array, eps: float, center: bool) -> Array:
    x = x - x.mean(-1, keepdims=True) if center else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def _taps(form: Conv, size: Sequence[int], out: Sequence[int]) -> list[tuple[int, int, tuple[slice, ...]]]:
    """For each element of the filter, the part of the padded input that it multiplies."""

    def span(axis: int, tap: int) -> slice:
        start = tap * form.dilation[axis]
        return slice(start, start + (out[axis] - 1) * form.stride[axis] + 1, form.stride[axis])

    return [(i, j, (slice(None), span(0, i), span(1, j))) for i in range(size[0]) for j in range(size[1])]


def _grouped(x: Array, form: Conv, padding: Sequence[int] = (0, 0)) -> Array:
    x = np.pad(x, [(0, 0), *((p, p) for p in padding), (0, 0)])
    return x.reshape(*x.shape[:3], form.groups, -1)


def _conv(x: Array, w: Array, form: Conv) -> Array:
    x, w = _grouped(x, form, form.padding), w.reshape(form.groups, -1, *w.shape[1:])
    out = [(x.shape[1 + a] - form.dilation[a] * (w.shape[3 + a] - 1) - 1) // form.stride[a] + 1 for a in range(2)]
    taps = _taps(form, w.shape[3:], out)
    y = sum(np.einsum("nhwgc,goc->nhwgo", x[part], w[..., i, j], optimize=True) for i, j, part in taps)
    return np.reshape(y, (len(x), *out, -1))


def _conv_input(g: Array, w: Array, form: Conv, shape: tuple[int, ...]) -> Array:
    g, w = _grouped(g, form), w.reshape(form.groups, -1, *w.shape[1:])
    x = _grouped(np.zeros(shape, g.dtype), form, form.padding)
    for i, j, part in _taps(form, w.shape[3:], g.shape[1:3]):
        x[part] += np.einsum("nhwgo,goc->nhwgc", g, w[..., i, j], optimize=True)
    top, left = form.padding
    return x[:, top : top + shape[1], left : left + shape[2]].reshape(shape)


def _conv_weight(x: Array, g: Array, form: Conv, shape: tuple[int, ...]) -> Array:
    x, g = _grouped(x, form, form.padding), _grouped(g, form)
    taps = _taps(form, shape[2:], g.shape[1:3])
    return np.stack([np.einsum("nhwgo,nhwgc->goc", g, x[part], optimize=True) for *_, part in taps], -1).reshape(shape)


def _band(shape: tuple[int, int], nearest: int, farthest: int) -> Array:
    distance = np.arange(shape[0])[:, None] - np.arange(shape[1])
    return (nearest <= distance) & (distance <= farthest)


def _attention(result: str) -> Callable[..., Array]:
    def compute(*arguments: Any) -> Array:
        form: Attention = arguments[-1]
        given = form.named(arguments[:-1])
        q, k, v = given["q"], given["k"], given["v"]
        group = q.shape[1] // k.shape[1]
        k, v = k.repeat(group, 1), v.repeat(group, 1)
        bias, keep = given.get("bias", 0), given.get("keep", 1)
        seen = _band((q.shape[2], k.shape[2]), form.nearest, form.farthest)
        seen = seen if form.fill is None else seen & (bias != np.inf)
        scores = np.where(bias != -np.inf, q @ k.mT * form.scale + bias, -np.inf)
        scores = np.where(seen, scores, -np.inf if form.fill is None else form.fill)
        if result in ("out", "lse"):
            top = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
            rest_of_lse = np.nan_to_num(_logsumexp(scores - top, -1), nan=np.nan, neginf=0)
            return np.stack([top, rest_of_lse]) if result == "lse" else (np.exp(scores - top - rest_of_lse) * keep) @ v
        gradient, (top, rest_of_lse, delta) = given["gradient"], given["stats"]
        p = np.exp(scores - top - rest_of_lse)
        ds = p * seen * (gradient @ v.mT * keep - delta) * form.scale
        if result == "dq":
            return ds @ k
        per_head = ds.mT @ q if result == "dk" else (p * keep).mT @ gradient
        return per_head.reshape(len(q), -1, group, *per_head.shape[2:]).sum(2)

    return compute


def _scan_states(x: Array, delta: Array, a: Array, b: Array, h0: Array) -> list[Array]:
    """The state before each step, and after the last."""
    states = [h0]
    for t in range(x.shape[1]):
        step = delta[:, t, :, None]
        states.append(np.exp(step * a) * states[-1] + step * b[:, t, None] * x[:, t, :, None])
    return states


def _scan(x: Array, delta: Array, a: Array, b: Array, c: Array, d: Array, h0: Array, _softplus: bool) -> Array:
    """The interpreter runs no rewrites, so its scans never have a gate or a softplus."""
    return np.einsum("tbis,bts->bti", _scan_states(x, delta, a, b, h0)[1:], c) + d * x


def _scan_grad(*arguments: Any) -> Array:
    x, delta, a, b, c, d, h0, g, dh, _, which = arguments
    h, dstates = np.stack(_scan_states(x, delta, a, b, h0), 1), []
    decay = np.exp(delta[..., None] * a)
    for t in reversed(range(x.shape[1])):
        dstates.append(dh + g[:, t, :, None] * c[:, t, None])
        dh = dstates[-1] * decay[:, t]
    dstate = np.stack(dstates[::-1], 1)
    ddrive, dexponent = np.einsum("btis,bts->bti", dstate, b), dstate * decay * h[:, :-1]
    return [
        ddrive * delta + g * d,
        ddrive * x + (dexponent * a).sum(3),
        np.einsum("btis,bti->is", dexponent, delta),
        np.einsum("btis,bti->bts", dstate, delta * x),
        np.einsum("btis,bti->bts", h[:, 1:], g),
        (g * x).sum((0, 1)),
        dh,
    ][which]


# Each takes the op's inputs, then its attributes.
REFERENCE: dict[str, Callable[..., Any]] = {
    "const": lambda value, shape, dtype: np.broadcast_to(value, shape),
    "iota": np.arange,
    "band": _band,
    **{name: getattr(np, name) for name in ["exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"]},
    **{name: getattr(np, name) for name in ["abs", "isnan", "isfinite", "add", "where"]},
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "not": np.invert,
    "to_float32": lambda x: x.astype(np.float32),
    "to_int32": lambda x: np.nan_to_num(x.astype(np.float64)).clip(INT_MIN, INT_MAX),
    "to_bool": lambda x: x != 0,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": _power,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "hash": hash_bits,
    "reshape": np.reshape,
    "broadcast": np.broadcast_to,
    "transpose": np.transpose,
    "slice": _slice,
    "windows": _windows,
    "pad": _pad,
    "concat": lambda a, b, axis: np.concatenate([a, b], axis),
    "reduce": _reduce,
    "matmul": lambda a, b, flip_a, flip_b: (a.mT if flip_a else a) @ (b.mT if flip_b else b),
    "gather": lambda table, indices: table[_places(table, indices)],
    "scatter": _scatter,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: x * (1 + _erf(x * 0.5**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "stop_gradient": lambda x: x,
    "softmax": lambda x, axis: np.exp(_log_softmax(x, axis)),
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "cumsum": np.cumsum,
    "normalize": _normalize,
    "first_max": lambda x, axis: x.max(axis, keepdims=True),
    "conv": _conv,
    "conv_input": _conv_input,
    "conv_weight": _conv_weight,
    "scan": _scan,
    "scan_state": lambda x, delta, a, b, c, d, h0, _: _scan_states(x, delta, a, b, h0)[-1],
    "scan_grad": _scan_grad,
    "attention": _attention("out"),
    **{f"attention_{result}": _attention(result) for result in ("lse", "dq", "dk", "dv")},
}


def evaluate(
    roots: Sequence[Node],
    leaf: Callable[[Node], Array],
    precision: str = "float64",
    look: Callable[[Node, Array], None] | None = None,
    integers: str = "int32",
) -> list[Array]:
    """The values of `roots`. `leaf` supplies those of inputs and variables, and `look` is shown each node's."""
    order = toposort(roots)
    readers = Counter([*roots, *(child for node in order for child in node.inputs)])
    values: dict[Node, Array] = {}
    types = {"float32": precision, "int32": integers, "bool": "bool"}
    with np.errstate(all="ignore"):
        for node in order:
            operands = [values[child] for child in node.inputs]
            value = leaf(node) if node.op in ("input", "state") else REFERENCE[node.op](*operands, *node.attrs)
            values[node] = np.asarray(value).astype(types[node.dtype], copy=False)
            if look:
                look(node, values[node])
            for child in node.inputs:
                readers[child] -= 1
                if not readers[child]:
                    del values[child]
    return [values[root] for root in roots]
