"""Seeded random graphs: views, broadcasts, shared values, reductions, products and formulas, with their gradients."""

from itertools import pairwise

import numpy as np

import meganeura as mn
from tests.egraph.spellings import ROWS, softmax

SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 24]


def _fitting(rng, pool, x):
    """Some other value, in a shape that broadcasts against `x`."""
    y = pool[rng.integers(len(pool))]
    if y.shape == x.shape:
        return y
    shape = [n if rng.random() < 0.6 else 1 for n in x.shape]
    flat, size = y.reshape(-1), int(np.prod(shape))
    return mn.broadcast_to(flat, (-(-size // y.size), y.size)).reshape(-1)[:size].reshape(shape)


def _formula(rng, x, y):
    """Written out, of values that are small enough for a program that does not recognise it."""
    usable = [name for name in ROWS if "norm" not in name and "transposes" not in name]
    x, y = (mn.tanh(mn.broadcast_to(t, x.shape)).reshape(-1, x.shape[-1]) * 2 for t in (x, y))
    return ROWS[usable[rng.integers(len(usable))]][0](x, y)


def _norm(rng, x):
    x = x - x.mean(-1, keepdims=True) if rng.integers(2) else x
    return x / mn.sqrt((x**2).mean(-1)[..., None] + 0.1)


def _weight(rng, pool, rows, columns):
    """Some value as a matrix, in either layout."""
    flipped, y = bool(rng.integers(2)), pool[rng.integers(len(pool))]
    flat = mn.broadcast_to(y.reshape(-1), (-(-rows * columns // y.size), y.size)).reshape(-1)[: rows * columns]
    flat = mn.sin(flat + rng.normal(size=rows * columns)) / rows**0.5
    return flat.reshape(columns, rows).T if flipped else flat.reshape(rows, columns)


def _siblings(rng, pool, x):
    n, width = int(rng.choice(SIZES)), x.shape[-1]
    products = [x @ _weight(rng, pool, width, n) for _ in range(rng.integers(2, 7))]
    return sum(products[1:], x.mean()) * mn.tanh(products[0]) if rng.integers(2) else mn.concat(products, -1)


def _chain(rng, pool, x):
    sizes = [x.shape[-1], *rng.choice([1, 2, 24, 64], rng.integers(2, 5)).tolist()]
    factors = [x, *(_weight(rng, pool, *shape) for shape in pairwise(sizes))]
    while len(factors) > 1:
        i = rng.integers(len(factors) - 1)
        factors[i : i + 2] = [factors[i] @ factors[i + 1] * float(rng.choice([1, 1, 0.5, -1.5]))]
    return factors[0]


def _adapted(rng, pool, x):
    x = x @ _weight(rng, pool, x.shape[-1], 128)
    return x @ (_weight(rng, pool, 128, 128) + 0.5 * (_weight(rng, pool, 128, 2) @ _weight(rng, pool, 2, 128)))


def _attention(rng, x, y):
    q = mn.tanh(x if x.ndim > 1 else x[:, None])
    k = mn.sin(mn.broadcast_to(y, x.shape).reshape(q.shape) + rng.normal(size=q.shape))
    k = k[..., :1, :, :] if k.ndim > 2 and rng.integers(2) else k  # heads that share their keys
    scores, time = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, q.shape[-2]
    causal, scattered = np.tri(time, dtype=bool), rng.random((time, time)) < 0.5
    masks = [
        lambda: scores,
        lambda: mn.where(causal, scores, -np.inf),
        lambda: scores + np.where(causal, 0, -1e9),
        lambda: mn.where(scattered, -1e9, scores),
        lambda: mn.where(causal, scores + k[..., :1].swapaxes(-1, -2), -1e9),
    ]
    weights = softmax(masks[rng.integers(len(masks))]())
    return (weights * scattered / 0.5 if rng.random() < 0.3 else weights) @ (k * 2)


def _step(rng, pool):
    x = pool[-1 - min(int(rng.exponential(1.5)), len(pool) - 1)]
    x = x if x.ndim else x[None]
    axis, y = int(rng.integers(x.ndim)), _fitting(rng, pool, x)
    n, keep = x.shape[axis], bool(rng.integers(2))
    divisor = int(rng.choice([d for d in range(1, x.size + 1) if x.size % d == 0]))
    span = slice(int(rng.integers(n)), None, int(rng.choice([1, 1, 2, -1])))
    picks = rng.integers(-n, n, rng.integers(1, 6))
    matrix = x.reshape(-1, x.shape[-1])
    choices = [
        lambda: x + y,
        lambda: x * mn.tanh(y),
        lambda: y - x * 0.5,
        lambda: x / (2 + mn.sigmoid(y)),
        lambda: mn.where(rng.random(y.shape) < 0.5, x, y),
        lambda: mn.silu(-x),
        lambda: mn.sin(x) ** 2,
        lambda: x.transpose(rng.permutation(x.ndim).tolist()),
        lambda: x.reshape(divisor, -1),
        lambda: x.reshape(divisor, 1, -1).swapaxes(0, 2),
        lambda: x[(slice(None),) * axis + (span,)],
        lambda: mn.pad(x, rng.integers(0, 2, (x.ndim, 2)) * rng.choice([1, 8], (x.ndim, 1), p=[0.8, 0.2]), 0.5),
        lambda: mn.concat([x, mn.broadcast_to(y, x.shape)], axis),
        lambda: mn.broadcast_to(x, (2, *x.shape)),
        lambda: x.mean(axis, keep),
        lambda: x + x.mean(axis, keepdims=True) * y,
        lambda: mn.logsumexp(x, axis, keep),
        lambda: mn.softmax(x, axis) * 3,
        lambda: mn.layer_norm(x, eps=0.1),
        lambda: mn.cumsum(x, axis) / n,
        lambda: mn.take(x, picks, axis),
        lambda: x + mn.take(x, rng.permutation(n), axis),
        lambda: mn.stack([x[(slice(None),) * axis + (i,)] * (i % 3 - 1) for i in rng.integers(0, n, 5)], axis),
        lambda: mn.put(x, picks, mn.take(x * y, picks[::-1], axis), axis),
        lambda: matrix.T @ matrix / len(matrix),
        lambda: x @ mn.tanh(mn.broadcast_to(y, x.shape)).swapaxes(-1, max(0, x.ndim - 2)) / x.shape[-1],
        *[lambda: _formula(rng, x, y)] * 3,
        lambda: _norm(rng, x),
        lambda: _siblings(rng, pool, x),
        lambda: _chain(rng, pool, x),
        lambda: _adapted(rng, pool, x) if x.size <= 64 else x * 0.5 @ _weight(rng, pool, x.shape[-1], 3),
        *[lambda: _attention(rng, x, y) if x.size * max(x.shape) <= 100_000 else -x] * 2,
    ]
    return choices[rng.integers(len(choices))]()


def random_graph(seed, length=12):
    """A function and its arguments."""
    rng = np.random.default_rng([seed, 0])
    arrays = [rng.normal(size=rng.choice(SIZES, rng.integers(1, 4))) for _ in range(2)]

    def function(*inputs):
        rng, pool = np.random.default_rng([seed, 1]), list(inputs)
        while len(pool) < length:
            if (value := _step(rng, pool)).size <= 20000:
                pool.append(value)
        results = [pool[-1], pool[rng.integers(length)], pool[-2]]
        loss = sum((x * rng.normal(size=x.shape)).sum() for x in [*results, *inputs])
        # A term of the input's own size keeps a result that cancels to nothing from being judged by its rounding.
        return [*(x + np.pi for x in results), *mn.grad(loss, inputs)]

    return function, arrays
