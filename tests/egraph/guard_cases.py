"""Functions that come close to a rule, which must not fire on them."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

import meganeura as mn
from meganeura import exp, log, sqrt, tanh, where
from tests.egraph.rule_cases import LABELLED, PAIR, SCAN, const, erf_gate, rms, scan
from tests.egraph.spellings import CAUSAL, INF, PADDING, ROOT, SCATTERED, T, mean, top, total

_EARLIER = np.tril(CAUSAL, -1) & ~np.tril(CAUSAL, -4)  # a band that leaves the first row empty


class Miss(NamedTuple):
    function: Callable
    silent: str | None  # the rule that must not fire; None if it rightly fires on another part of the graph
    inputs: Sequence = PAIR


def tanh_gelu(x, linear=ROOT, cubic=ROOT * 0.044715):
    return 0.5 * x * (1 + tanh(linear * x + cubic * x**3))


def scaled(x, times):
    return reduce(lambda x, _: x * 1.1, range(times), x)


def attending(before=lambda s: s, after=lambda w: w, shapes=((T, 4),) * 3, silent="attention"):
    return Miss(lambda q, k, v: after(mn.softmax(before(q @ k.swapaxes(-1, -2)))) @ v, silent, shapes)


def too_deep(innermost, **options):
    return attending(lambda s: scaled(innermost(s), 6), **options)


def by_einsum(q, k, v, times=0):
    return mn.einsum("bhqk,bhkd->bhqd", mn.softmax(scaled(mn.einsum("bhqd,bhkd->bhqk", q, k), times)), v)


def unseeing(x):
    """Two bands with nothing in common. The result is NaN as it is written, and 0 as attention."""
    y = mn.softmax(where(_EARLIER, where(CAUSAL.T, x @ x.T, -INF), -INF)) @ x
    return where(mn.isnan(y), 0.0, y)


def products(x, *weights):
    return [x @ w for w in weights]


def summed(*factors):
    return reduce(mn.Tensor.__add__, map(mn.matmul, factors[::2], factors[1::2]))


def adapted(x, w, a, b):
    return x @ (w + a @ b)


def stages(x):
    """Values that are each read twice, and so could each be stored."""
    return reduce(lambda x, _: tanh(x) + x.mean(0), range(8), x)


_HEADS, _SQUARES = [(2, 2, T, 4)] * 3, [(4, 4)] * 10

# By rule and guard. That guard alone holds the rule back.
GUARDS = {
    ("fold-normal", "(> (abs v) 1.2e-38)"): Miss(lambda x, y: const(1e-30) * 1e-30, "fold-normal"),
    ("fold-normal", "(< (abs v) 3.4e38)"): Miss(lambda x, y: const(1e30) * 1e30, "fold-normal"),
    ("fold-zero", "(= v 0.0)"): Miss(lambda x, y: const(1e-30) / 1e30, "fold-zero"),
    ("fold-mul", "(!= a 0.0)"): Miss(lambda x, y: 1 / (const(0.0) * -2), "fold-mul"),
    ("fold-mul", "(!= b 0.0)"): Miss(lambda x, y: 1 / (const(-2.0) * 0), "fold-mul"),
    ("fold-scaled-zero", "(> b 0.0)"): Miss(lambda x, y: 1 / (const(0.0) * -2), "fold-scaled-zero"),
    ("fold-div", "(!= a 0.0)"): Miss(lambda x, y: 1 / (const(0.0) / -2), "fold-div"),
    ("fold-div", "(!= b 0.0)"): Miss(lambda x, y: const(2.0) / 0, "fold-div"),
    ("fold-neg", "(!= a 0.0)"): Miss(lambda x, y: 1 / -const(0.0), "fold-neg"),
    ("fold-sqrt", "(> a 0.0)"): Miss(lambda x, y: sqrt(const(-2.0)), "fold-sqrt"),
    ("fold-rsqrt", "(> a 0.0)"): Miss(lambda x, y: mn.rsqrt(const(0.0)), "fold-rsqrt"),
    ("fold-unequal", "(> (abs (- a b)) (* (abs a) 1e-6))"): Miss(lambda x, y: const(1.0) == 1.0000001, "fold-unequal"),
    ("pow-of-e", "(< (abs (- base 2.718281828)) 1e-7)"): Miss(lambda x, y: 2.7183**x, "pow-of-e"),
    ("reshape-nothing", "(= s (shape x))"): Miss(lambda x, y: x.reshape(4, 3), "reshape-nothing"),
    ("broadcast-past-binary", "(= (shape x) (shape y))"): Miss(lambda x, y: x[0] + y[:, :1], "broadcast-past-binary"),
    ("note-resize", "(< axis -1)"): Miss(lambda x, y: total(x), None),
    ("note-over-const", "(!= c 0.0)"): Miss(lambda x, y: x / (1 + exp(x / 0)), "sigmoid-gate"),
    ("note-steps", "(< n 3)"): Miss(lambda x, y: log(exp(x) + 0.25 + 0.25 + 0.25 + 0.25), "softplus"),
    ("note-unary-statistic", "(> left 0)"): Miss(lambda x, y: tanh(scaled(total(x), 6)), None),
    ("note-scaled-statistic", "(> left 0)"): Miss(lambda x, y: scaled(total(x), 7), None),
    ("reshape-past-binary", "(= (shape r) (shape other))"): Miss(
        lambda x, y: x.sum(1) + y.T.sum(0), "reshape-past-binary"
    ),
    ("broadcast-unsqueezed", "(<= (rank long) (rank s))"): Miss(
        lambda x, y: y * x[None].sum(1).reshape(4), "broadcast-unsqueezed"
    ),
    ("sigmoid", "(< (abs c) 1e6)"): Miss(lambda x, y: 1e30 / (1 + exp(x)), "sigmoid"),
    ("sigmoid-gate", "(> (abs a) 1e-3)"): Miss(lambda x, y: x / (1 + exp(x * 1e-30)), "sigmoid-gate"),
    ("note-erf-gate", "(< (abs (- a 0.70710678)) 1e-6)"): Miss(lambda x, y: x * (1 + mn.erf(x * 0.707)), "gelu"),
    ("note-tanh-gate", "(< (abs (- a 0.79788456)) 1e-6)"): Miss(lambda x, y: tanh_gelu(x, linear=0.7979), "gelu"),
    ("note-tanh-gate", "(< (abs (- b 0.035677408)) 1e-7)"): Miss(lambda x, y: tanh_gelu(x, cubic=0.0357), "gelu"),
    ("gelu", "(> (abs c) 1e-6)"): Miss(lambda x, y: (x * 1e-30) * (erf_gate(x) * 1e-3), None),
    ("gelu", "(< (abs c) 1e6)"): Miss(lambda x, y: (x * 1e30) * (erf_gate(x) * 1e3), None),
    ("gelu-halved", "(!= e (Unary op x))"): Miss(lambda x, y: [mn.gelu(x), erf_gate(x)], "gelu-halved"),
    ("note-mean", "(< (abs (- (* a (to-f64 n)) 1.0)) 2e-7)"): Miss(
        lambda x, y: (x - mean(x)) / sqrt(mn.var(x, -1, True, ddof=1) + 1e-3), "rms-norm"
    ),
    ("note-root-mean-square", "(>= eps 0.0)"): Miss(lambda x, y: x / sqrt(mean(x * x) - 1e-3), "rms-norm"),
    ("cross-entropy-by-subscript", "(= total (* rows n))"): Miss(
        lambda x, i: mn.log_softmax(x)[np.arange(2), i[:2]], "cross-entropy-by-subscript", LABELLED
    ),
    ("note-peel-reshape", "(> left 0)"): Miss(lambda *x: by_einsum(*x, times=6), "attention", _HEADS),
    ("note-peel-scale", "(> left 0)"): too_deep(lambda s: s / 2),
    ("note-peel-scale", "(> c 1e-6)"): attending(lambda s: where(CAUSAL, s, INF) * -1),
    ("note-peel-scale", "(< c 1e6)"): attending(lambda s: s * 1e7),
    ("note-peel-bias", "(> left 0)"): too_deep(lambda s: s + SCATTERED),
    ("note-peel-penalty", "(> left 0)"): too_deep(lambda s: s - SCATTERED),
    ("note-peel-barrier", "(> left 0)"): too_deep(lambda s: s + np.where(CAUSAL, 0, -INF)),
    ("note-peel-mask", "(> left 0)"): too_deep(lambda s: where(SCATTERED, s, -INF)),
    ("note-peel-band", "(> left 0)"): too_deep(lambda s: where(CAUSAL, s, -INF)),
    ("note-peel-mask-in-band", "(> left 0)"): too_deep(lambda s: where(const(PADDING[0], (T, T)) & CAUSAL, s, -INF)),
    ("note-shared-keys", "(> rows queries)"): Miss(by_einsum, None, _HEADS),
    ("note-shared-keys", "(= 0 (% rows queries))"): Miss(
        lambda q, k, v: mn.softmax((q @ k.swapaxes(1, 2)).reshape(3, 4, T)) @ v,
        "attention",
        [(2, 6, 4), (2, T, 4), (3, T, 4)],
    ),
    ("note-shared-keys", "(>= queries width)"): attending(shapes=[(5, 2, 4), (T, 4), (T, 2)]),
    ("note-shared-values", "(> rows queries)"): Miss(by_einsum, None, _HEADS),
    ("note-shared-values", "(= 0 (% rows queries))"): attending(
        after=lambda w: w.reshape(2, 6, T), shapes=[(3, 4, 4), (3, T, 4), (2, T, 4)]
    ),
    ("note-shared-values", "(>= queries width)"): attending(shapes=[(5, 2, 2), (T, 2), (T, 4)]),
    ("note-fills", "(<= c -1e4)"): attending(lambda s: where(CAUSAL, s, -5.0), silent="filled-attention"),
    ("note-dropout", "(> left 0)"): attending(after=lambda w: scaled(w, 2) * SCATTERED),
    ("note-dropout-select", "(> left 0)"): attending(after=lambda w: where(SCATTERED, scaled(w, 2), 0.0)),
    ("note-dropout-scale", "(> left 0)"): attending(after=lambda w: scaled(w, 3)),
    ("note-dropout-scale", "(> c 1e-6)"): attending(after=lambda w: w * 1e-30),
    ("note-dropout-scale", "(< c 1e6)"): attending(after=lambda w: w * 1e30),
    ("attention", "(<= near far)"): Miss(unseeing, None, [(T, 4)]),
    ("note-suits", "(<= (max width value-width) 256)"): attending(shapes=[(T, 4), (T, 4), (T, 300)]),
    ("note-suits", "(<= (max queries keys) (max 512 (* 16 (min queries keys))))"): attending(
        shapes=[(600, 4), (T, 4), (T, 4)]
    ),
    ("note-multiple", "(> (abs c) 1e-6)"): Miss(lambda x, y: (x * 1e-30) @ y.T, "scalar-from-left"),
    ("note-multiple", "(< (abs c) 1e6)"): Miss(lambda x, y: (x * 1e30) @ y.T, "scalar-from-left"),
    ("note-fraction", "(> (abs c) 1e-6)"): Miss(lambda x, y: y.T @ (x / 1e-30), "scalar-from-right"),
    ("note-fraction", "(< (abs c) 1e6)"): Miss(lambda x, y: y.T @ (x / 1e30), "scalar-from-right"),
    ("scalar-to-left", "(< (* 8 (size s)) (size (shape e)))"): Miss(lambda x, y: x @ y.T * 3, "scalar-to-left"),
    ("scalar-to-right", "(< (* 8 (size s)) (size (shape e)))"): Miss(lambda x, y: x @ y.T * 3, "scalar-to-right"),
    ("associate-right", "(<= (* (* k n) (+ r m)) (/ (* (* m r) (+ k n)) 2))"): Miss(
        lambda h, w: h @ w @ w, "associate-right", [(64, 4), (4, 4)]
    ),
    ("associate-left", "(<= (* (* m r) (+ k n)) (/ (* (* k n) (+ r m)) 2))"): Miss(
        lambda h, w: w @ (w @ h), "associate-left", [(4, 64), (4, 4)]
    ),
    ("vector-product", "(>= (size s) 4096)"): Miss(lambda x, w: x @ w, "vector-product", [(1, 8), (8, 8)]),
    ("note-adapted", "(< (* 4 r) (min k n))"): Miss(adapted, "split-low-rank", [(2, 16), (16, 16), (16, 8), (8, 16)]),
    ("split-low-rank", "(< m most)"): Miss(adapted, "split-low-rank", [(64, 16), (16, 16), (16, 2), (2, 16)]),
    ("note-next", "(< i j)"): Miss(products, None, _SQUARES[:3]),
    ("note-next", "(!= x y)"): Miss(lambda x, y: [x @ y.T, x @ (y * 1).T], "merge-right-siblings"),
    ("note-extend", "(< n 4)"): Miss(products, None, _SQUARES[:6]),
    ("note-hold", "(< n 4)"): Miss(products, None, _SQUARES[:6]),
    ("merge-right-siblings", "(> n 1)"): Miss(products, "merge-right-siblings", _SQUARES[:2]),
    ("merge-left-siblings", "(> n 1)"): Miss(products, "merge-left-siblings", _SQUARES[:2]),
    ("merge-sum", "(<= (+ i j) n)"): Miss(summed, None, _SQUARES),
    ("regroup-sum", "(< i 4)"): Miss(
        lambda r, a, b, *rest: r + summed(*rest) + a @ b, "regroup-sum", [(4, 4), *_SQUARES]
    ),
    ("regroup-sum", "(< earlier l)"): Miss(
        lambda r, a, b, c, d: tanh(r @ r) + a @ b + c @ d, "regroup-sum", _SQUARES[:5]
    ),
    ("store-with-column", "(< k t)"): Miss(lambda x: [x.sum(0), exp(x).sum(0)], None, _SQUARES[:1]),
    ("store-parts", "(< k t)"): Miss(lambda x: [x.sum(1), (y := exp(x)).sum(0), y * 2], None, [(16, 4)]),
    ("note-under", "(> (min n (reach y)) 0)"): Miss(
        lambda x: [*(ys := list(accumulate(range(5), lambda y, _: tanh(y), initial=x))), ys[-1].sum(0)], None, [(16, 4)]
    ),
    ("store-again", "(< y t)"): Miss(lambda x: [(h := tanh(x)).sum(), h * x, h @ x], None, _SQUARES[:1]),
    ("store-again", "(< k product)"): Miss(
        lambda x: [(h := tanh(y := exp(x))).sum(), y * (h @ x), y, h], None, _SQUARES[:1]
    ),
    ("note-column-sum", "(> m 1024)"): Miss(lambda x: x.sum(0), "columns-in-parts", [(1024, 3)]),
    ("note-column-sum", "(> n 1)"): Miss(lambda x: x.sum(0), "columns-in-parts", [(2048, 1)]),
    ("note-total", "(> all 65536)"): Miss(lambda x: (x @ x.T).sum(), "total-in-parts", [(256, 3)]),
    ("note-small-tile", "(< (* (* m n) (- 1 (min 1 (% m 128)))) (* 8192 cores))"): Miss(
        lambda x: x.sum(0), None, [(2048, 600)]
    ),
    ("note-few-rows", "(<= m (* (* 16 cores) p))"): Miss(lambda x: [x.sum(0), x.sum(1)], None, [(32768, 2)]),
    ("spread-as-transpose", "(> (rank to) (rank s))"): Miss(
        lambda x, y: (x.T * mn.broadcast_to(y, (2, 2, 3)).reshape(4, 3)).T, "spread-as-transpose", [(3, 4), (2, 1, 3)]
    ),
    ("load", "(< t k)"): Miss(lambda x, y: [m := x @ y, m + m @ y], None, _SQUARES[:2]),
    ("recompute", "(> b 0)"): Miss(stages, None, _SQUARES[:1]),
    ("store-alongside", "(<= (awaits t) k)"): Miss(lambda x: [a := x @ x, a + a @ x], None, _SQUARES[:1]),
    ("store-with-statistic", "(< (awaits t) k)"): Miss(
        lambda x: [m := x.sum(1, keepdims=True), x @ x - m], None, _SQUARES[:1]
    ),
    ("store-with-statistic", "(> n 0)"): Miss(
        lambda x: list(accumulate(range(9), lambda y, _: tanh(y), initial=x - x.sum(1, keepdims=True))),
        None,
        _SQUARES[:1],
    ),
    ("store-alongside", "(> n 0)"): Miss(
        lambda x: [a := x @ x, b := tanh(a), c := tanh(b), tanh(c)], None, _SQUARES[:1]
    ),
    ("fuse-gathered-matrices", "(< table k)"): Miss(
        lambda x: [h := x @ x, h + (y := h[np.arange(2)[::-1]]), y @ x], None, [(2, 4, 4)]
    ),
    ("fuse-gather", "(< table k)"): Miss(lambda x: [h := x @ x, h + h[np.arange(4)[::-1]]], None, _SQUARES[:1]),
}


def _twice(x, delta, *rest):
    """The scan is no part of what is differentiated twice, but the rules cannot tell."""
    y = scan(x, mn.softplus(delta), *rest)[0] * mn.silu(x)
    return y, *mn.grad(mn.grad((x * x * x).sum(), [x])[0].sum(), [x])


_SCANNED = SCAN["gate-into-scan"].inputs
_SQUARE = [(4, 4)] * 2
_NOT_FINITE = [np.array([[np.inf, np.nan, 0, -1]], np.float32), (1, 4)]

# Where the pattern itself is the guard.
PATTERNS = {
    "x * 0": Miss(lambda x, y: x * 0, "fold-zero", _NOT_FINITE),
    "x - x": Miss(lambda x, y: x - x, "fold-zero", _NOT_FINITE),
    "x / x": Miss(lambda x, y: x / x, "fold-normal", _NOT_FINITE),
    "1 - x": Miss(lambda x, y: 1 - x, "const-on-right"),
    "x + -0": Miss(lambda x, y: 1 / (const(-0.0) + -0.0), "add-zero"),
    "integers & 1": Miss(lambda x, i: i & 1, "and-true", LABELLED),
    "~ of an integer": Miss(lambda x, y: ~const(1), "fold-not"),
    "integers that wrap": Miss(lambda x, y: const(2**30) * 4, "fold-mul"),
    "a padded constant": Miss(lambda x, y: mn.pad(const(2.0), 1), "view-const"),
    "x + x.T": Miss(lambda x, y: x + y.T, "transpose-past-binary", _SQUARE),
    "two permutations": Miss(
        lambda x: x.transpose(1, 0, 2) + x.transpose(0, 2, 1), "transpose-past-binary", [(3, 3, 3)]
    ),
    "a transposed batch": Miss(lambda x: x.transpose(1, 0, 2) @ x, "transpose-into-left", [(3, 3, 3)]),
    "a transposed batch on the right": Miss(lambda x: x @ x.T, "transpose-into-right", [(3, 3, 3)]),
    "a product's batch transposed": Miss(lambda x: (x @ x).T, "transpose-of-matmul", [(3, 3, 3)]),
    "2 + exp": Miss(lambda x, y: 1 / (2 + exp(x)), "sigmoid"),
    "another exp on top": Miss(lambda x, y: exp(y) / (1 + exp(x)), "sigmoid-of-exp"),
    "a gate of something else": Miss(lambda x, y: y * mn.sigmoid(x), "silu"),
    "a fixed gate": Miss(lambda x, y: x * mn.sigmoid(mn.stop_gradient(x)), "silu"),
    "a shifted gelu": Miss(lambda x, y: (x + 1) * erf_gate(x), "gelu"),
    "2 + erf": Miss(lambda x, y: x * (erf_gate(x) + 1), "gelu"),
    "sums spread the other way": Miss(lambda x, y: exp(x) / exp(x).sum(1), "softmax", _SQUARE),
    "transposed over sums of columns": Miss(lambda x, y: exp(x).T / exp(x).sum(0), "softmax-transposed", _SQUARE),
    "a softmax with eps": Miss(lambda x, y: exp(x) / (total(exp(x)) + 1e-3), "softmax"),
    "a fixed sum": Miss(lambda x, y: exp(x) / mn.stop_gradient(total(exp(x))), "softmax"),
    "the maximum of another axis": Miss(lambda x, y: mn.softmax(x - top(x), 0), "softmax-unshifted"),
    "another maximum put back": Miss(
        lambda x, y: mn.stop_gradient(top(x)) + mn.logsumexp(x - top(x), 1, True), "logsumexp-unshifted"
    ),
    "the log of padded probabilities": Miss(lambda x, y: log(mn.pad(mn.softmax(x), 1, 0.5)), "log-past-view"),
    "two labels a row": Miss(
        lambda x, y: mn.take_along_axis(mn.log_softmax(x), np.array([[0, 1]] * 3)), "cross-entropy"
    ),
    "rows in another order": Miss(lambda x, i: mn.log_softmax(x)[[2, 1, 0], i], "cross-entropy-by-subscript", LABELLED),
    "a norm of columns": Miss(lambda x, y: x / sqrt((x * x).mean(0, keepdims=True)), "rms-norm", _SQUARE),
    "eps outside the root": Miss(lambda x, y: x / (sqrt(mean(x * x)) + 1e-3), "rms-norm"),
    "the norm of something else": Miss(lambda x, y: y / rms(x), "rms-norm"),
    "the mean of something else": Miss(lambda x, y: mn.rms_norm(x - mean(y)), "layer-norm"),
    "a softmax over the queries": Miss(lambda x, y: mn.softmax(x @ y.T, 0) @ y, "attention"),
    "capped scores": attending(lambda s: tanh(s / 5) * 5),
    "a fill that is then scaled": attending(lambda s: where(CAUSAL, s, -1e4) * 1e-4, silent="filled-attention"),
    "a learned factor": Miss(lambda x, y: (mn.softmax(x @ y.T) * x) @ y, "attention", _SQUARE),
    "rearranged scores": attending(lambda s: s.reshape(4, 16), shapes=[(T, 4), (T, 4), (16, 4)]),
    "a scan's softplus under two gradients": Miss(_twice, "softplus-into-scan", _SCANNED),
    "a scan's gate under two gradients": Miss(_twice, "gate-into-scan", _SCANNED),
    "a sibling that needs the other": Miss(lambda x, y: x @ tanh(x @ y), "merge-right-siblings", _SQUARE),
    "a summand that needs the other": Miss(lambda x, y: (h := x @ y) + tanh(h) @ y, "merge-sum", _SQUARE),
    "squares around another mean": Miss(
        lambda x, y: ((d := x - y.mean(0)) * d).sum(0), "variance-in-parts", [(1152, 3)] * 2
    ),
    "rows that make no whole parts": Miss(lambda x: x.sum(0), "columns-in-parts", [(1100, 3)]),
    "slices with a gap": Miss(lambda x, y: mn.concat([x[:, :1], x[:, 2:]], 1), "join-slices"),
    "slices whose rows are cut anew": Miss(
        lambda x, y: mn.concat([x[:, :2].reshape(2, 3), x[:, 2:].reshape(2, 3)], 1), "join-reshaped-slices"
    ),
    "summands of two shapes": Miss(
        lambda x, y: (x @ y).reshape(8, 2) + x.reshape(8, 2) @ y[:2, :2], "merge-sum", _SQUARE
    ),
}
