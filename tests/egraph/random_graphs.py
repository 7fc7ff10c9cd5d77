"""Seeded random graphs: views, broadcasts, shared values, reductions and products, with their gradients."""

import numpy as np

import meganeura as mn

SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 24]


def _fitting(rng, pool, x):
    """Some other value, in a shape that broadcasts against `x`."""
    y = pool[rng.integers(len(pool))]
    if y.shape == x.shape:
        return y
    shape = [n if rng.random() < 0.6 else 1 for n in x.shape]
    flat, size = y.reshape(-1), int(np.prod(shape))
    return mn.broadcast_to(flat, (-(-size // y.size), y.size)).reshape(-1)[:size].reshape(shape)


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
        return [*(x + 1 for x in results), *mn.grad(loss, inputs)]

    return function, arrays
