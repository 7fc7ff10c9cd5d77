"""For every rule, a function that needs it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import meganeura as mn
from meganeura import exp, log, sqrt, where
from meganeura.ops.core import apply, full, tensor
from meganeura.ops.indexing import SCATTER
from tests.egraph.spellings import mean, top, total

PAIR = [(3, 4), (3, 4)]
SPECIAL = [np.array([[np.nan, np.inf, 0, -2], [1, 2, 3, 4], [-np.inf, 0.5, -1, 7]], np.float32), (3, 4)]
LABELLED = [(3, 4), np.array([2, 0, 3], np.int32)]


class Case(NamedTuple):
    function: Callable
    left: str  # the ops of its first result afterwards
    inputs: Sequence = PAIR


def const(value, shape=(3, 4)):
    return mn.broadcast_to(value, shape)


def scattered(x):
    return apply(SCATTER, [full((1, 3, 4), 0), tensor([[2, 0, 2]]), x[None]], "add")


def rms(x):
    return sqrt(mean(x * x) + 1e-3)


def erf_gate(x):
    return 1 + mn.erf(x * 0.5**0.5)


# These run in both stages, and must treat NaN and infinity as the written graph does.
TIDY = {
    "const-on-right": Case(lambda x, y: 1 * x, ""),
    "join-slices": Case(lambda x, y: mn.concat([x[:, :1], x[:, 1:3]], 1), "slice"),
    "join-reshaped-slices": Case(
        lambda x, y: mn.concat([x[:, :1].reshape(3, 1, 1), x[:, 1:3].reshape(3, 1, 2)], 2), "slice reshape"
    ),
    "add-zero": Case(lambda x, y: x + 0, ""),
    "sub-zero": Case(lambda x, y: x - 0, ""),
    "mul-one": Case(lambda x, y: x * 1, ""),
    "mul-minus-one": Case(lambda x, y: y - x * -1, "add"),
    "div-one": Case(lambda x, y: x / 1, ""),
    "neg-neg": Case(lambda x, y: -(-x + 0), ""),
    "add-neg": Case(lambda x, y: x + -y, "sub"),
    "sub-neg": Case(lambda x, y: x - -y, "add"),
    "not-not": Case(lambda x, y: ~(x != y), "eq"),
    "and-true": Case(lambda x, y: (x < y) & True, "lt"),
    "and-false": Case(lambda x, y: (x < y) & False, ""),
    "or-false": Case(lambda x, y: (x < y) | False, "lt"),
    "where-true": Case(lambda x, y: where(True, x, y), ""),
    "where-false": Case(lambda x, y: where(False, x, y), ""),
    "where-same": Case(lambda x, y: where(x < y, x, x), ""),
    "where-not": Case(lambda x, y: where(x != y, x, y), "eq where"),
    "pow-one": Case(lambda x, y: x**1, ""),
    "pow-two": Case(lambda x, y: x**2, "mul"),
    "pow-three": Case(lambda x, y: x**3, "mul mul"),
    "pow-four": Case(lambda x, y: x**4, "mul mul"),
    "pow-half": Case(lambda x, y: abs(x) ** 0.5, "abs sqrt"),
    "pow-minus-half": Case(lambda x, y: abs(x) ** -0.5, "abs rsqrt"),
    "pow-minus-one": Case(lambda x, y: x**-1, "div"),
    "pow-of-e": Case(lambda x, y: np.e**x, "exp"),
    "reciprocal-sqrt": Case(lambda x, y: 1 / sqrt(x), "rsqrt"),
    "bool-of-where": Case(lambda x, y: where(where(x < y, 1.0, 0.0), x, y), "lt where"),
    "count-not-negative": Case(lambda x, y: x[np.arange(2)], "reshape reshape gather reshape"),
    "add-into-scatter": Case(lambda x, y: scattered(x) + y[None], "reshape reshape scatter"),
    "fold-normal": Case(lambda x, y: x * (const(0.25) * 4), ""),
    "fold-zero": Case(lambda x, y: x + (const(2.0) - 2), ""),
    "fold-add": Case(lambda x, y: x * (const(2.0) + 3), "mul"),
    "fold-sub": Case(lambda x, y: x * (const(2.0) - 5), "mul"),
    "fold-mul": Case(lambda x, y: x * (const(2.0) * 3), "mul"),
    "fold-scaled-zero": Case(lambda x, y: x + const(0.0) * 3, ""),
    "fold-div": Case(lambda x, y: x * (const(2.0) / 3), "mul"),
    "fold-neg": Case(lambda x, y: x * -const(2.0), "mul"),
    "fold-sqrt": Case(lambda x, y: x * sqrt(2.0), "mul"),
    "fold-rsqrt": Case(lambda x, y: x * mn.rsqrt(2.0), "mul"),
    "fold-equal": Case(lambda x, y: where(const(2.0) == 2, x, y), ""),
    "fold-unequal": Case(lambda x, y: where(const(2.0) == 0, x, y), ""),
    "fold-not": Case(lambda x, y: ~const(True), ""),
    "reshape-const": Case(lambda x, y: x * const(1.0, (12,)).reshape(3, 4), ""),
    "broadcast-const": Case(lambda x, y: const(2.0), ""),
    "transpose-const": Case(lambda x, y: x * const(1.0, (4, 3)).T, ""),
    "broadcast-infinity": Case(lambda x, y: where(y < 0, x, -np.inf), "lt where"),
    "slice-const": Case(lambda x, y: x * const(1.0, (5, 4))[1:4], ""),
    "view-const": Case(lambda x, y: x * const(1.0, (6, 4))[::2], ""),
    "reshape-nothing": Case(lambda x, y: x.reshape(12).reshape(3, 4), ""),
    "reshape-reshape": Case(lambda x, y: x.reshape(12).reshape(2, 6), "reshape"),
    "broadcast-broadcast": Case(lambda x, y: const(const(x, (2, 3, 4)), (5, 2, 3, 4)), "broadcast"),
    "transpose-nothing": Case(lambda x, y: x.T.T, ""),
    "transpose-transpose": Case(
        lambda x, y: x.reshape(2, 3, 2).transpose(1, 2, 0).transpose(0, 2, 1), "reshape transpose"
    ),
    "broadcast-past-unary": Case(lambda x, y: exp(const(x, (9, 3, 4))), "exp broadcast"),
    "broadcast-past-binary": Case(lambda x, y: const(x, (9, 3, 4)) / const(y, (9, 3, 4)), "div broadcast"),
    "broadcast-past-const": Case(lambda x, y: const(x, (9, 3, 4)) / 3, "div broadcast"),
}

_PICKED = "lt add where eq log_softmax where reduce"
# What is left of these is given without the views.
RECOGNISE = {
    "reshape-past-unary": Case(lambda x, y: log(exp(x).sum(1)), "logsumexp"),
    "reshape-past-const": Case(lambda x, y: x / sqrt((x * x).mean(1))[:, None], "normalize"),
    "reshape-past-reciprocal": Case(lambda x, y: exp(x) * (1 / exp(x).sum(1))[:, None], "softmax"),
    "reshape-past-binary": Case(lambda x, y: x.max(1) + mn.logsumexp(x - top(x), 1), "logsumexp"),
    "broadcast-unsqueezed": Case(lambda x, y: exp(x) / exp(x).sum(0), "softmax"),
    "sigmoid": Case(lambda x, y: 2 / (1 + exp(-x)), "sigmoid mul"),
    "sigmoid-of-exp": Case(lambda x, y: exp(x) / (1 + exp(x)), "sigmoid"),
    "sigmoid-gate": Case(lambda x, y: x / (1 + exp(-x)), "silu"),
    "silu": Case(lambda x, y: x * mn.sigmoid(x), "silu"),
    "swiglu": Case(lambda x, y: y * x * mn.sigmoid(x), "silu mul"),
    "swiglu-inside": Case(lambda x, y: x * (mn.sigmoid(x) * y), "silu mul"),
    "swiglu-quotient": Case(lambda x, y: y * x / (1 + exp(-x)), "silu mul"),
    "softplus": Case(lambda x, y: log(1 + exp(x)), "softplus"),
    "softplus-by-log1p": Case(lambda x, y: mn.log1p(exp(x)), "softplus"),
    "softplus-in-parts": Case(lambda x, y: mn.maximum(x, 0) + mn.softplus(-abs(x)), "softplus"),
    "log-sigmoid": Case(lambda x, y: log(mn.sigmoid(x)), "neg softplus neg"),
    "log-sigmoid-complement": Case(lambda x, y: log(1 - mn.sigmoid(x)), "softplus neg"),
    "log1p-sigmoid-complement": Case(lambda x, y: mn.log1p(-mn.sigmoid(x)), "softplus neg"),
    "gelu": Case(lambda x, y: 3 * x * erf_gate(x), "gelu mul"),
    "gelu-halved": Case(lambda x, y: x * erf_gate(x) / 2, "gelu"),
    "softmax": Case(lambda x, y: exp(x) / total(exp(x)), "softmax"),
    "softmax-transposed": Case(lambda x, y: exp(x).T / exp(x).sum(1), "softmax"),
    "softmax-divided-last": Case(lambda x, y: exp(x) @ y.T[:, :2] / total(exp(x)), "softmax matmul"),
    "logsumexp": Case(lambda x, y: log(total(exp(x), 0)), "logsumexp"),
    "log-of-share": Case(lambda x, y: log(exp(y[:, :1]) / total(exp(x))), "logsumexp sub"),
    "log-softmax": Case(lambda x, y: x - mn.logsumexp(x, 1, keepdims=True), "log_softmax"),
    "log-of-softmax": Case(lambda x, y: log(mn.softmax(x, 0)), "log_softmax"),
    "exp-of-log-softmax": Case(lambda x, y: exp(mn.log_softmax(x)), "softmax"),
    "softmax-unshifted": Case(lambda x, y: mn.softmax(x - top(x)), "softmax"),
    "logsumexp-unshifted": Case(lambda x, y: top(x) + mn.logsumexp(x - top(x), 1, keepdims=True), "logsumexp"),
    "log-past-reshape": Case(lambda x, y: log(mn.softmax(x).reshape(12)), "log_softmax"),
    "log-past-transpose": Case(lambda x, y: log(mn.softmax(x).T), "log_softmax"),
    "log-past-slice": Case(lambda x, y: log(mn.softmax(x)[:, 1:]), "log_softmax"),
    "log-past-gather": Case(lambda x, y: log(mn.softmax(x)[np.arange(2)]), "log_softmax gather"),
    "log-past-view": Case(lambda x, y: log(mn.softmax(x)[:, ::2]), "log_softmax"),
    "cross-entropy": Case(lambda x, i: mn.take_along_axis(mn.log_softmax(x), i[:, None]), _PICKED, LABELLED),
    "cross-entropy-by-subscript": Case(lambda x, i: mn.log_softmax(x)[np.arange(3), i], _PICKED, LABELLED),
    "rms-norm": Case(lambda x, y: x / rms(x), "normalize"),
    "rms-norm-after-gain": Case(lambda x, y: y * x / rms(x), "normalize mul"),
    "rms-norm-in-gain": Case(lambda x, y: x * (y / rms(x)), "normalize mul"),
    "layer-norm": Case(lambda x, y: mn.rms_norm(x - mean(x)), "normalize"),
    "attention": Case(lambda x, y: mn.softmax(x @ y.T) @ y, "attention"),
    "filled-attention": Case(lambda x, y: mn.softmax(mn.where(np.tri(len(x)) > 0, x @ y.T, -1e9)) @ y, "attention"),
}

_SCANNED = [(2, 5, 3), (2, 5, 3), (3, 2), (2, 5, 2), (2, 5, 2)]


def scan(x, delta, a, b, c):
    return mn.ssm_scan(x, delta, -exp(a), b, c, return_state=True)


def _gated(x, delta, *rest):
    y, state = scan(x, delta * delta, *rest)
    return state, y * mn.silu(x)


SCAN = {
    "softplus-into-scan": Case(lambda x, delta, *rest: scan(x, mn.softplus(delta), *rest)[0], "exp neg scan", _SCANNED),
    "gate-into-scan": Case(lambda *inputs: _gated(*inputs)[1], "mul exp neg scan", _SCANNED),
    "state-from-gated-scan": Case(_gated, "mul exp neg scan [1]", _SCANNED),
}

_TALL, _WIDE = (200, 2), (2, 200)


def variance(x):
    return ((centered := x - x.mean(0)) * centered).mean(0)


PARTS = {
    "columns-in-parts": Case(lambda x: x.sum(0), "reduce reduce", [(1152, 3)]),
    "variance-in-parts": Case(variance, "reduce div sub mul reduce reduce div sub mul mul add reduce div", [(1152, 3)]),
    "total-in-parts": Case(lambda x: (x @ x.T).sum(), "matmul reduce reduce", [(320, 3)]),
}
SIMPLIFY = {
    "transpose-past-unary": Case(lambda x, y: exp(x.T).T, "exp"),
    "transpose-past-binary": Case(lambda x, y: (x.T - y.T).T, "sub"),
    "transpose-past-where": Case(lambda x, y: where(x.T < y.T, x.T, y.T).T, "lt where"),
    "const-as-transpose": Case(lambda x, y: (x.T + 2).T, "add"),
    "spread-as-transpose": Case(
        lambda x, y: (x.transpose(2, 0, 1) * mn.broadcast_to(y, (4, 6)).reshape(4, 2, 3)).transpose(1, 2, 0) + x,
        "broadcast reshape transpose mul add",
        [(2, 3, 4), (4, 1)],
    ),
    "transpose-into-left": Case(lambda x, y: x.T @ y, "matmul"),
    "transpose-into-right": Case(lambda x, y: x @ y.T, "matmul"),
    "transpose-of-matmul": Case(lambda x, y: (x @ y).T, "matmul", [(3, 4), (4, 5)]),
    "scalar-from-left": Case(lambda x, y: (x * 3) @ y, "matmul mul", [_WIDE, (200, 3)]),
    "scalar-from-right": Case(lambda x, y: x @ (y / 3), "matmul mul", [_WIDE, (200, 3)]),
    "scalar-to-left": Case(lambda x, y: (x @ y) * 3, "mul matmul", [(2, 2), (2, 400)]),
    "scalar-to-right": Case(lambda x, y: (x @ y) * 3, "mul matmul", [(400, 2), (2, 2)]),
    "vector-product": Case(lambda x, w: x @ w, "reshape broadcast mul reduce", [(1, 64), (64, 80)]),
    "associate-right": Case(lambda q, k, v: (q @ k.T) @ v, "matmul matmul", [_TALL] * 3),
    "associate-left": Case(lambda x, a, b: x @ (a @ b), "matmul matmul", [(3, 200), _TALL, _WIDE]),
    "split-low-rank": Case(
        lambda x, w, a, b: x @ (w + a @ b), "matmul matmul matmul add", [(3, 400), (400, 400), (400, 2), (2, 400)]
    ),
    "merge-right-siblings": Case(lambda x, a, b: [x @ a, x @ b], "concat matmul slice", [(3, 4), (4, 5), (4, 2)]),
    "merge-left-siblings": Case(lambda x, a, b: [a @ x, b @ x], "concat matmul slice", [(4, 3), (5, 4), (2, 4)]),
    "merge-sum": Case(lambda a, b, c, d: a @ b + c @ d, "concat concat matmul", [(3, 4), (4, 5), (3, 2), (2, 5)]),
    "regroup-sum": Case(
        lambda r, a, b, c, d: r + a @ b + c @ d, "concat concat matmul add", [(3, 5), (3, 4), (4, 5), (3, 2), (2, 5)]
    ),
}

# What is left is each kernel's ops.
_SQUARE = [(12, 12)]
FUSION = {
    "store": Case(lambda x: exp(x) @ x, "load exp; load load matmul", _SQUARE),
    "load": Case(lambda x: exp(x), "load exp", _SQUARE),
    "inline": Case(lambda x: exp(-x), "load neg exp", _SQUARE),
    "recompute": Case(lambda x: [(y := -x).sum(1), y.sum(0)], "load neg reduce; load neg reduce", _SQUARE),
    "store-alongside": Case(lambda x: [y := x @ x, exp(y)], "load matmul exp", _SQUARE),
    "store-with-statistic": Case(lambda x: [m := x.sum(1, keepdims=True), x - m], "load reduce view sub", _SQUARE),
    "fuse-generated": Case(lambda x: x + 2, "load const add", _SQUARE),
    "fuse-unary": Case(lambda x: mn.tanh(exp(x)), "load exp tanh", _SQUARE),
    "fuse-binary": Case(lambda x: x * exp(x), "load exp mul", _SQUARE),
    "fuse-ternary": Case(lambda x: where(x < 0, exp(x), x), "load const lt exp where", _SQUARE),
    "fuse-view": Case(lambda x: exp(x[::2]), "load view exp", _SQUARE),
    "fuse-concat": Case(lambda x: exp(mn.concat([x, x])), "load concat exp", _SQUARE),
    "fuse-gathered-matrices": Case(lambda x: (y := x[np.arange(2)]) @ y, "load iota gather matmul", [(3, 5, 5)]),
    "fuse-gather": Case(lambda x: exp(x[np.arange(5)]), "load iota gather exp", _SQUARE),
    "fuse-row-reduction": Case(lambda x: sqrt(exp(x).sum(1)), "load exp reduce sqrt", _SQUARE),
    "fuse-row-statistic": Case(lambda x: x - total(x), "load reduce view sub", _SQUARE),
    "fuse-column-reduction": Case(lambda x: sqrt(exp(x).sum(0)), "load exp reduce sqrt", _SQUARE),
    "fuse-matmul": Case(lambda x: mn.tanh(x @ x), "load matmul tanh", _SQUARE),
    "fuse-structured": Case(lambda x: mn.put(x, np.arange(12), 0.5, 0), "load iota const scatter", _SQUARE),
    "fuse-operand": Case(lambda x: mn.put(x, np.arange(12), exp(x), 0), "load iota exp scatter", _SQUARE),
}
# These are only for a target with tensor cores, in bfloat16.
TENSOR_FUSION = {
    "fuse-rounding": Case(lambda x: x @ x, "load to_bfloat16 matmul", _SQUARE),
    "store-with-column": Case(lambda x: [x.sum(0), exp(x).max(0)], "load reduce exp reduce", _SQUARE),
    "store-parts": Case(lambda x: [y := exp(x), y.sum(0)], "load exp reduce", [(16, 12)]),
    "fuse-part-statistic": Case(
        lambda x: [y := exp(x), (y - y.sum(0)).max(0)], "load exp reduce view sub reduce", [(16, 12)]
    ),
}
