"""The ways in which people write formulas out. Each has its inputs, and the ops that recognition must leave."""

import math

import numpy as np

import meganeura as mn
from meganeura import erf, exp, log, sqrt, tanh, where

INF = np.inf
N, CLASSES = 6, 5
B, H, T, D = 2, 3, 8, 4
LABELS = np.array([0, 4, 2, 2, 1, 3], np.int32)
TRIL = np.tril(np.ones((T, T)))
CAUSAL = TRIL.astype(bool)
PADDING = np.arange(T) < np.array([[5], [T]])
SCATTERED = (np.random.default_rng(0).random((T, T)) < 0.5) | np.eye(T, dtype=bool)
ONE_ROW_EMPTY = SCATTERED & (np.arange(T) != 2)[:, None]
ROOT = math.sqrt(2 / math.pi)


def total(x, axis=-1):
    return x.sum(axis, keepdims=True)


def mean(x):
    return x.mean(-1, keepdims=True)


def top(x):
    return x.max(-1, keepdims=True)


def softmax(x):
    e = exp(x - top(x))
    return e / total(e)


def sigmoid(x):
    return 1 / (1 + exp(-x))


# Of two matrices.
ROWS = {
    "sigmoid": (lambda x, y: sigmoid(x), "sigmoid"),
    "sigmoid, commuted": (lambda x, y: 1.0 / (exp(-1 * x) + 1.0), "sigmoid"),
    "sigmoid by reciprocal": (lambda x, y: mn.reciprocal(1 + exp(-x)), "sigmoid"),
    "sigmoid by a power": (lambda x, y: (1 + exp(-x)) ** -1, "sigmoid"),
    "sigmoid of exp": (lambda x, y: exp(x) / (exp(x) + 1), "sigmoid"),
    "sigmoid of a difference": (lambda x, y: 1 / (1 + exp(y - x)), "sub neg sigmoid"),
    "sigmoid with a slope": (lambda x, y: 1 / (1 + exp(-2 * x)), "mul neg sigmoid"),
    "sigmoid by a power of e": (lambda x, y: 1 / (1 + np.e**-x), "sigmoid"),
    "silu": (lambda x, y: x * sigmoid(x), "silu"),
    "silu, commuted": (lambda x, y: mn.sigmoid(x) * x, "silu"),
    "silu as a quotient": (lambda x, y: x / (1 + exp(-x)), "silu"),
    "quick gelu": (lambda x, y: x / (1 + exp(-1.702 * x)), "mul neg sigmoid mul"),
    "swiglu": (lambda x, y: x * sigmoid(x) * y, "silu mul"),
    "swiglu, up first": (lambda x, y: y * x * sigmoid(x), "silu mul"),
    "swiglu, gate last": (lambda x, y: y * sigmoid(x) * x, "silu mul"),
    "swiglu as a quotient": (lambda x, y: y * x / (1 + exp(-x)), "silu mul"),
    "softplus": (lambda x, y: log(1 + exp(x)), "softplus"),
    "softplus by log1p": (lambda x, y: mn.log1p(exp(x)), "softplus"),
    "softplus with a slope": (lambda x, y: log(exp(2 * x) + 1) / 2, "mul softplus div"),
    "softplus in parts": (lambda x, y: mn.maximum(x, 0) + mn.log1p(exp(-abs(x))), "softplus"),
    "softplus in parts, commuted": (lambda x, y: log(1 + exp(-abs(x))) + mn.maximum(0, x), "softplus"),
    "softplus by relu": (lambda x, y: mn.relu(x) + mn.log1p(exp(-abs(x))), "softplus"),
    "mish": (lambda x, y: x * tanh(log(1 + exp(x))), "softplus tanh mul"),
    "log sigmoid": (lambda x, y: log(sigmoid(x)), "neg softplus neg"),
    "log of its complement": (lambda x, y: log(1 - sigmoid(x)), "softplus neg"),
    "log1p of its negative": (lambda x, y: mn.log1p(-sigmoid(x)), "softplus neg"),
    "gelu": (lambda x, y: 0.5 * x * (1 + erf(x / math.sqrt(2))), "gelu"),
    "gelu, half inside": (lambda x, y: x * (0.5 * (1.0 + erf(x * 0.7071067811865476))), "gelu"),
    "gelu, half last": (lambda x, y: x * (erf(x / np.sqrt(2)) + 1) / 2, "gelu"),
    "gelu, halves spread": (lambda x, y: x * (0.5 + 0.5 * erf(x * 2**-0.5)), "gelu"),
    "gelu, root in the graph": (lambda x, y: x / 2 * (1 + erf(x / sqrt(2.0))), "gelu"),
    "tanh gelu": (lambda x, y: 0.5 * x * (1 + tanh(ROOT * (x + 0.044715 * x**3))), "gelu_tanh"),
    "tanh gelu by products": (lambda x, y: 0.5 * x * (1 + tanh(ROOT * (x + 0.044715 * x * x * x))), "gelu_tanh"),
    "tanh gelu, factored": (lambda x, y: 0.5 * x * (1 + tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu_tanh"),
    "tanh gelu, multiplied out": (lambda x, y: x * 0.5 * (1 + tanh(ROOT * x + ROOT * 0.044715 * x**3)), "gelu_tanh"),
    "tanh gelu, half last": (lambda x, y: x * (1 + tanh((x**3 * 0.044715 + x) * ROOT)) * 0.5, "gelu_tanh"),
    "softmax": (lambda x, y: exp(x) / total(exp(x)), "softmax"),
    "softmax, shifted": (lambda x, y: softmax(x), "softmax"),
    "softmax of columns": (lambda x, y: exp(x) / exp(x).sum(0), "softmax"),
    "softmax by None": (lambda x, y: (e := exp(x - x.max(1)[:, None])) / e.sum(1)[..., None], "softmax"),
    "softmax by reshape": (lambda x, y: exp(x) / exp(x).sum(1).reshape(-1, 1), "softmax"),
    "softmax by transposes": (lambda x, y: (exp(x).T / exp(x).sum(1)).T, "softmax"),
    "softmax by a reciprocal": (lambda x, y: exp(x) * (1 / total(exp(x))), "softmax"),
    "softmax by a power": (lambda x, y: total(exp(x)) ** -1 * exp(x), "softmax"),
    "softmax of a vector": (lambda x, y: (e := exp(x[0] - x[0].max())) / e.sum(), "softmax"),
    "softmax, fixed maximum": (lambda x, y: (e := exp(x - mn.stop_gradient(top(x)))) / total(e), "softmax"),
    "softmax, maximum of fixed": (lambda x, y: (e := exp(x - top(mn.stop_gradient(x)))) / total(e), "softmax"),
    "softmax with a temperature": (lambda x, y: exp(x / 0.7) / total(exp(x / 0.7)), "div softmax"),
    "softmax by logsumexp": (lambda x, y: exp(x - log(total(exp(x)))), "softmax"),
    "log softmax": (lambda x, y: log(softmax(x)), "log_softmax"),
    "log softmax as a difference": (lambda x, y: x - log(total(exp(x))), "log_softmax"),
    "log softmax, shifted": (lambda x, y: (s := x - top(x)) - log(total(exp(s))), "log_softmax"),
    "log softmax by None": (lambda x, y: x - log(exp(x).sum(-1))[:, None], "log_softmax"),
    "log softmax, shifted back": (lambda x, y: x - (top(x) + log(total(exp(x - top(x))))), "log_softmax"),
    "log softmax of a vector": (lambda x, y: x[0] - log(exp(x[0]).sum()), "log_softmax"),
    "logsumexp": (lambda x, y: log(exp(x).sum(-1)), "logsumexp"),
    "logsumexp of all": (lambda x, y: log(exp(x).sum()), "logsumexp"),
    "logsumexp, shifted": (lambda x, y: log(total(exp(x - top(x)))) + top(x), "logsumexp"),
    "logsumexp by None": (lambda x, y: (m := x.max(1)) + log(exp(x - m[:, None]).sum(1)), "logsumexp"),
    "logsumexp, squeezed": (lambda x, y: top(x)[:, 0] + log(exp(x - top(x)).sum(1)), "logsumexp"),
    "logsumexp of a vector": (lambda x, y: (m := x[0].max()) + log(exp(x[0] - m).sum()), "logsumexp"),
    "rms norm": (lambda x, y: x / sqrt(mean(x * x) + 1e-6), "normalize"),
    "rms norm by rsqrt": (lambda x, y: x * mn.rsqrt(mean(x**2) + 1e-6) * y[0], "normalize mul"),
    "rms norm by powers": (lambda x, y: (1e-6 + mean(x**2.0)) ** -0.5 * x, "normalize"),
    "rms norm by a half power": (lambda x, y: x / (mean(x**2) + 1e-6) ** 0.5, "normalize"),
    "rms norm by a sum": (lambda x, y: x * (1 / sqrt(total(x * x) / CLASSES + 1e-5)), "normalize"),
    "rms norm by None": (lambda x, y: x / sqrt((x * x).mean(-1) + 1e-6)[:, None], "normalize"),
    "rms norm, reciprocal by None": (lambda x, y: x * (1 / sqrt((x * x).mean(-1) + 1e-6))[:, None], "normalize"),
    "rms norm without eps": (lambda x, y: x / sqrt(mean(x * x)), "normalize"),
    "rms norm, gain first": (lambda x, y: y[0] * x / sqrt(mean(x * x) + 1e-6), "normalize mul"),
    "rms norm, gain divided": (lambda x, y: x * (y[0] / sqrt(mean(x * x) + 1e-6)), "normalize mul"),
    "layer norm": (lambda x, y: (c := x - mean(x)) / sqrt(mean(c * c) + 1e-5), "normalize"),
    "layer norm by var": (lambda x, y: (x - mean(x)) / sqrt(mn.var(x, -1, keepdims=True) + 1e-5), "normalize"),
    "layer norm by None": (
        lambda x, y: (x - x.mean(1)[:, None]) / sqrt(mn.var(x, 1)[:, None] + 1e-5),
        "normalize",
    ),
    "layer norm with gain and bias": (
        lambda x, y: y[0] * (x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + 1e-5) + y[1],
        "normalize mul add",
    ),
    "layer norm by moments": (lambda x, y: (x - mean(x)) * mn.rsqrt(mean(x * x) - mean(x) ** 2 + 1e-5), "normalize"),
    "layer norm of a vector": (lambda x, y: (x[0] - x[0].mean()) / sqrt(mn.var(x[0]) + 1e-5), "normalize"),
}

# Of logits and labels. No exp, log or gather may be left.
CROSS_ENTROPIES = {
    "subscript": lambda z, y: -log(softmax(z))[np.arange(N), y].mean(),
    "subscript of probabilities": lambda z, y: -log(softmax(z)[np.arange(N), y]).mean(),
    "subscript by range": lambda z, y: -mn.log_softmax(z)[range(N), y].sum() / N,
    "fixed labels": lambda z, y: -log(softmax(z)[np.arange(N), LABELS]).mean(),
    "take_along_axis": lambda z, y: -mn.take_along_axis(z - log(total(exp(z))), y[:, None], 1).mean(),
    "take_along_axis of probabilities": lambda z, y: -log(mn.take_along_axis(softmax(z), y[:, None], -1)).mean(),
    "take_along_axis of sequences": lambda z, y: (
        -mn.take_along_axis(log(softmax(z.reshape(2, 3, -1))), y.reshape(2, 3)[..., None], -1)[..., 0].mean()
    ),
    "flattened sequences": lambda z, y: -log(softmax(z.reshape(2, 3, -1)).reshape(N, -1)[np.arange(N), y]).mean(),
    "one-hot": lambda z, y: -(mn.one_hot(y, CLASSES) * log(softmax(z))).sum(-1).mean(),
    "logsumexp less the logit": lambda z, y: (log(exp(z).sum(-1)) - z[np.arange(N), y]).mean(),
    "shifted logsumexp less the logit": lambda z, y: (log(exp(s := z - top(z)).sum(-1)) - s[np.arange(N), y]).mean(),
    "picked before dividing": lambda z, y: -log(exp(z)[np.arange(N), y] / exp(z).sum(-1)).mean(),
    "picked before exp": lambda z, y: -log(exp(z[np.arange(N), y]) / exp(z).sum(-1)).mean(),
}


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / math.sqrt(D)


def attention(masked=lambda s: s, dropped=lambda w: w):
    return lambda q, k, v, *given: dropped(softmax(masked(scores(q, k), *given))) @ v


def causal(s):
    return where(CAUSAL, s, -INF)


def by_einsum(first, second):
    return lambda q, k, v: mn.einsum(second, softmax(causal(mn.einsum(first, q, k) * D**-0.5)), v)


def repeated(x):
    return mn.broadcast_to(x[:, :, None], (B, H, 2, T, D)).reshape(B, 2 * H, T, D)


HEADS = [(B, H, T, D)] * 3
# The last says how the kernel learns of the mask: as a band, whose outside it skips, or as a bias.
ATTENTIONS = {
    "plain": (attention(), HEADS, ""),
    "2-D": (attention(causal), [(T, D)] * 3, "band"),
    "3-D": (attention(causal), [(B, T, D)] * 3, "band"),
    "5-D": (attention(causal), [(2, B, H, T, D)] * 3, "band"),
    "one head of one sequence": (attention(causal), [(1, 1, T, D)] * 3, "band"),
    "cross": (attention(), [(B, T, D), (B, 5, D), (B, 5, 7)], ""),
    "one query": (attention(), [(B, H, 1, D), *HEADS[1:]], ""),
    "unscaled": (lambda q, k, v: mn.softmax(q @ k.T) @ v, [(T, D)] * 3, ""),
    "scaled by multiplying": (lambda q, k, v: softmax(D**-0.5 * (q @ k.T)) @ v, [(T, D)] * 3, ""),
    "scaled by np.sqrt": (lambda q, k, v: softmax(q @ k.T / np.sqrt(D)) @ v, [(T, D)] * 3, ""),
    "scaled by mn.sqrt": (lambda q, k, v: softmax(q @ k.T / sqrt(D)) @ v, [(T, D)] * 3, ""),
    "scaled queries": (lambda q, k, v: softmax(q * 0.5 @ k.T) @ v, [(T, D)] * 3, ""),
    "scaled after the mask": (lambda q, k, v: softmax(causal(q @ k.T) / 2) @ v, [(T, D)] * 3, "band"),
    "divided last": (lambda q, k, v: (e := exp(causal(scores(q, k)))) @ v / total(e), HEADS, "band"),
    "bools": (attention(causal), HEADS, "band"),
    "inverse bools": (attention(lambda s: where(np.triu(np.ones((T, T), bool), 1), -INF, s)), HEADS, "band"),
    "floats": (attention(lambda s: where(TRIL, s, -INF)), HEADS, "band"),
    "4-D floats": (attention(lambda s: where(TRIL[None, None], s, -INF)), HEADS, "band"),
    "added -inf": (attention(lambda s: s + np.triu(np.full((T, T), -INF), 1)), HEADS, "band"),
    "added -inf, commuted": (attention(lambda s: where(CAUSAL, 0.0, -INF) + s), HEADS, "band"),
    "added -1e9": (attention(lambda s: s + (1 - TRIL) * -1e9), HEADS, "bias"),
    "subtracted 1e9": (attention(lambda s: s - 1e9 * (1 - TRIL)), HEADS, "bias"),
    "filled with -1e9": (attention(lambda s: where(CAUSAL, s, -1e9)), HEADS, "band"),
    "filled with the least float": (attention(lambda s: where(~CAUSAL, np.finfo("f").min, s)), HEADS, "band"),
    "window": (attention(lambda s: where(CAUSAL & ~np.tril(CAUSAL, -3), s, -INF)), HEADS, "band"),
    "cached keys": (attention(lambda s: where(CAUSAL[-3:], s, -INF)), [(B, H, 3, D), *HEADS[1:]], "band"),
    "scattered": (attention(lambda s: where(SCATTERED, s, -INF)), HEADS, "bias"),
    "given bools": (attention(lambda s, m: where(m, s, -INF)), [*HEADS, CAUSAL], "bias"),
    "given integers": (attention(lambda s, m: where(m == 0, -1e9, s)), [*HEADS, CAUSAL.astype(np.int32)], "bias"),
    "given bias": (attention(lambda s, b: s + b), [*HEADS, (H, T, T)], "bias"),
    "padding": (attention(lambda s, m: where(m[:, None, None], s, -INF)), [*HEADS, PADDING], "bias"),
    "added padding": (attention(lambda s, m: s + (1.0 - m[:, None, None]) * -1e4), [*HEADS, PADDING], "bias"),
    "padding and causal": (
        attention(lambda s, m: where(m[:, None, None], causal(s), -INF)),
        [*HEADS, PADDING],
        "band bias",
    ),
    "padding & causal": (
        attention(lambda s, m: where(m[:, None, None] & CAUSAL, s, -INF)),
        [*HEADS, PADDING],
        "band bias",
    ),
    "filled twice": (
        attention(lambda s, m: where(m[:, None, None], where(CAUSAL, s, -1e9), -1e9)),
        [*HEADS, PADDING],
        "band bias",
    ),
    "bias, then filled": (attention(lambda s, b: where(CAUSAL, s + b, -1e9)), [*HEADS, (H, T, T)], "band bias"),
    "filled, with an empty row": (attention(lambda s, m: where(m, s, -1e9)), [*HEADS, ONE_ROW_EMPTY], "bias"),
    "filled below the diagonal": (attention(lambda s: where(np.tril(CAUSAL, -1), s, -1e9)), HEADS, "bias"),
    "added, with an empty row": (attention(lambda s, m: s + where(m, 0.0, -1e4)), [*HEADS, ONE_ROW_EMPTY], "bias"),
    "dropout": (attention(causal, lambda w: mn.dropout(w, 0.25)), HEADS, "band dropout"),
    "dropout by a product": (
        attention(dropped=lambda w: w * (mn.random.uniform(w.shape) > 0.25) / 0.75),
        HEADS,
        "dropout",
    ),
    "dropout by a scaled mask": (
        attention(dropped=lambda w: w * ((mn.random.uniform(w.shape) > 0.25) / 0.75)),
        HEADS,
        "dropout",
    ),
    "dropout by a select": (
        attention(dropped=lambda w: where(mn.random.uniform(w.shape) > 0.25, w / 0.75, 0.0)),
        HEADS,
        "dropout",
    ),
    "einsum, heads first": (by_einsum("bhqd,bhkd->bhqk", "bhqk,bhkd->bhqd"), HEADS, "band"),
    "einsum, time first": (by_einsum("bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"), [(B, T, H, D)] * 3, "band"),
    "einsum with dots": (by_einsum("...id,...jd->...ij", "...ij,...jd->...id"), HEADS, "band"),
    "einsum, 2-D": (by_einsum("id,jd->ij", "ij,jd->id"), [(T, D)] * 3, "band"),
    "einsum, grouped": (by_einsum("bhgqd,bhkd->bhgqk", "bhgqk,bhkd->bhgqd"), [(B, H, 2, T, D), *HEADS[1:]], "band"),
    "einsum, one key head": (by_einsum("bhqd,bkd->bhqk", "bhqk,bkd->bhqd"), [HEADS[0], *[(B, T, D)] * 2], "band"),
    "grouped by broadcasting": (attention(causal), [(B, H, 2, T, D), *[(B, H, 1, T, D)] * 2], "band"),
    "grouped by repeating": (
        lambda q, k, v: attention(causal)(q, repeated(k), repeated(v)),
        [(B, 2 * H, T, D), *HEADS[1:]],
        "band",
    ),
    "one key head of one sequence": (attention(causal), [(1, H, T, D), *[(1, 1, T, D)] * 2], "band"),
    "shared queries": (attention(), [(T, D), *HEADS[1:]], ""),
}
