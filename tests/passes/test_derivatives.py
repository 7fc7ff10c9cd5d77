"""The gradients of every case are slopes, and so are the gradients of those."""

import numpy as np
import pytest

import meganeura as mn
from tests.ops.cases import CASES
from tests.ops.harness import assert_agree, floats, normal, run

STEP = 2.0**-20
SMOOTH = [name for name, case in CASES.items() if case.smooth and floats(case.arrays()) and case.cotangents()]


def curved_loss(case, xs, cotangents):
    """Not linear in the results, so that second derivatives pass through the backward ops of linear ops too."""
    return sum((y * weight + y * y).sum() for y, weight in zip(floats(case.results(*xs)), cotangents))


def check_slopes(case, order):
    arrays, cotangents, rng = case.arrays(), case.cotangents(), case.rng("directions")
    directions = [[normal(*x.shape)(rng) for x in floats(arrays)] for _ in range(order)]

    def value_and_slopes(steps, *xs):
        # The step is taken in the graph, where the reference has float64.
        moves = iter([steps[i] * direction for i, direction in enumerate(directions[0])])
        xs = [x + next(moves) if x.dtype == "float32" else x for x in xs]
        value = curved_loss(case, xs, cotangents)
        for along in directions[1:]:
            value = sum((g * direction).sum() for g, direction in zip(mn.grad(value, floats(xs)), along))
        return value, [g * direction for g, direction in zip(mn.grad(value, floats(xs)), directions[0])]

    def at(steps):
        # A new program each time, so that dropout draws the same mask.
        return mn.compile(value_and_slopes, "reference", training=True)(steps, *arrays)

    steps = np.eye(len(directions[0])) * STEP
    value, terms = at(steps[0] * 0)
    for step, slope in zip(steps, terms):
        measured = (at(step)[0] - at(-step)[0]) / (2 * STEP)
        rounding = 1e-14 * max(abs(value), 1) / STEP
        assert slope.sum() == pytest.approx(measured, abs=1e-6 * np.linalg.norm(slope) + rounding)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_agree_with_finite_differences(name, order):
    check_slopes(CASES[name], order)


@pytest.mark.parametrize("name", ["attention masked and biased", "attention with dropout", "layer_norm", "pow"])
def test_third_derivatives_agree_with_finite_differences(name):
    check_slopes(CASES[name], 3)


def gradient_penalty(case, xs, cotangents):
    penalty = sum((g * g).sum() for g in mn.grad(curved_loss(case, xs, cotangents), floats(xs)))
    return {f"{case.name}: second gradient {i}": g for i, g in enumerate(mn.grad(penalty, floats(xs)))}


def check_second_order(name, device, optimize):
    cases = [CASES[name]]
    assert_agree(run(cases, device, optimize, gradient_penalty), run(cases, "reference", compute=gradient_penalty))


REPRESENTATIVE = ["attention masked and biased", "conv2d (3, 4, 5, 6) stride=2 groups=2", "layer_norm", "softmax"]


@pytest.mark.parametrize("name", REPRESENTATIVE)
@pytest.mark.slow_cases("attention", "gpu-conv2d")
def test_second_order_on_devices(name, device):
    check_second_order(name, device, optimize=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH)
def test_second_order_of_every_case_on_devices(name, device, optimize):
    check_second_order(name, device, optimize)
