"""Random data, cut at random into batches, parts and resumes, with random losses and metrics."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura import nn

CLASSES = 3


def masked(z, y):
    return mn.cross_entropy(z, y, reduction="none")


# Of each token or example. All are positive.
VALUES = [
    masked,
    lambda z, y: mn.softmax(z)[..., 1] * (y == 1),
    lambda z, y: (z * z).sum(-1).T,
    lambda z, y: mn.exp(z).reshape(-1, CLASSES),
    lambda z, y: (y != -100) * 1.0,
    lambda z, y: mn.where(y == 2, 5.0, 1.0) * mn.sigmoid(z[..., 0]),
    lambda z, y: mn.logsumexp(z, -1).max(-1) ** 2,
]
# Over the batch.
SUMS = [
    lambda v, y: v.mean(),
    lambda v, y: v.sum() * 0.05,
    lambda v, y: v.sum() / len(y),
    lambda v, y: (v * (1 / v.size)).sum(),
    lambda v, y: v.sum() / ((y >= 0).sum() + 1),
    lambda v, y: (v / ((y == 1).sum() + 0.5) * v).sum(),
    lambda v, y: (v * v).sum() / (v.sum() + 1),
]
WHOLE = [
    lambda z, y: mn.cross_entropy(z, y, label_smoothing=0.1),
    lambda z, y: dice(mn.softmax(z), y[..., None] == np.arange(CLASSES)),
    lambda z, y: ((mn.softmax(z).reshape(-1, CLASSES).T @ z.reshape(-1, CLASSES) / y.size) ** 2).sum(),
]
FORMULAS = [
    lambda a, b: a + 0.1 * b,
    lambda a, b: a / (b + 1),
    lambda a, b: mn.sqrt(a + 0.1) * b,
    lambda a, b: mn.log(a + b + 1),
    lambda a, b: a + mn.stop_gradient(b) * mn.maximum(a, 0.5),
    lambda a, b: mn.where(b > 0.7, a, 2 * a) + mn.stop_gradient(b),
]


def dice(p, hot):
    return 1 - (2 * (p * hot).sum((0, 1)) / (p.sum((0, 1)) + hot.sum((0, 1)) + 1e-3)).mean()


def figure(rng, name):
    def pick(options):
        return options[rng.integers(len(options))]

    def term():
        value, total = pick(VALUES), pick(SUMS)
        return pick(WHOLE) if rng.random() < 0.25 else lambda z, y: total(value(z, y), y)

    formula, a, b = pick(FORMULAS), term(), term()

    def function(z, y):
        return formula(a(z, y), b(z, y)) + 0.01 * z.mean()

    function.__name__ = name
    return function


def cut(rng, data, pieces):
    edges = [0, *sorted(rng.choice(np.arange(1, len(data[0])), pieces - 1, replace=False)), len(data[0])]
    return [tuple(x[a:b] for x in data) for a, b in itertools.pairwise(edges)]


def check(seed, device, folder):
    rng = np.random.default_rng(seed)
    steps, parts, size = 3, int(rng.integers(2, 5)), int(rng.integers(5, 10))
    x, y = rng.normal(size=(steps * size, 4, 2)), np.sort(rng.integers(0, CLASSES, steps * size * 4)).reshape(-1, 4)
    y[rng.random(y.shape) < rng.random((len(y), 1))] = -100
    settings = {"loss": figure(rng, "own"), "metrics": [figure(rng, "a"), figure(rng, "b"), "accuracy"]}

    def run(data, validation, steps, device, **more):
        mn.seed(seed)
        more |= {"validation": validation, "validate_every": 1, "steps": steps, "optimizer": mn.SGD(0.1, momentum=0.5)}
        return mn.fit(nn.Sequential(nn.Linear(2, CLASSES), mn.tanh), data, device=device, **settings, **more)

    batches = [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]
    whole = run(batches, [(x, y)], steps, "reference")
    pieces = [piece for batch in batches for piece in cut(rng, batch, parts)]
    for stop in sorted({int(rng.integers(1, steps + 1)), steps}):
        broken = run(pieces, cut(rng, (x, y), 3), stop, device, accumulate=parts, run_dir=folder, resume=True)
    assert_allclose(broken.loss, whole.loss, rtol=2e-5, atol=1e-6)
    assert broken.validation == [pytest.approx(figures, rel=2e-5, abs=1e-6) for figures in whole.validation]
    assert_allclose(broken.trainer.model[0].weight.numpy(), whole.trainer.model[0].weight.numpy(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(x, marks=pytest.mark.slow) for x in range(12, 150))])
def test_any_cut_gives_the_uncut_result(seed, tmp_path):
    check(seed, "reference", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_compiled(seed, device, tmp_path):
    check(seed, device, tmp_path)
