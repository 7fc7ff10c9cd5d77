"""Values and gradients at kinks, and where a plain formula or a careless rewrite goes wrong."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import meganeura as mn
from meganeura import nn
from tests.ops.harness import Case, assert_agree, run, run_oracle
from tests.support import GPU

INF, NAN = np.inf, np.nan
everywhere = pytest.mark.parametrize(
    ("device", "optimize"), [("reference", False), ("cpu", True), ("cpu", False), (GPU, True), (GPU, False)]
)


def value_and_gradients(function, arrays, device, optimize):
    def both(*xs):
        y = function(*xs)
        return y, *mn.grad(y.sum(), xs)

    return mn.compile(both, device, optimize)(*(np.float32(x) for x in arrays))


# The function, its arguments, and its value followed by the gradients of the value's sum.
KNOWN = {
    "scaled mean": (lambda x: 0.1 * x.mean(), [[1, 2, 3, 4]], [0.25, [0.025] * 4]),
    "sigmoid": (mn.sigmoid, [[-90, 90]], [[0, 1], [0, 0]]),
    "softplus": (mn.softplus, [[0, 100]], [[np.log(2), 100], [0.5, 1]]),
    "square": (lambda x: x**2, [[-3, 0]], [[9, 0], [-6, 0]]),
    "power 0": (lambda x: x**0, [[-3, 0]], [[1, 1], [0, 0]]),
    "power 1": (lambda x: x**1, [[-3, 0]], [[-3, 0], [1, 1]]),
    "tensor power": (lambda x, p: x**p, [[-3, 0, 0], [2, 2, 0]], [[9, 0, 1], [-6, 0, 0], [NAN, 0, 0]]),
    "tanh": (mn.tanh, [[1000, -1000]], [[1, -1], [0, 0]]),
    "gelu": (mn.gelu, [[-13.24, 13.24]], [[0, 13.24], [0, 1]]),
    "gelu tanh": (partial(mn.gelu, approximate="tanh"), [[-13.24, 13.24]], [[0, 13.24], [0, 1]]),
    "tied maxima": (mn.max, [[2, 2, 1]], [2, [0.5, 0.5, 0]]),
    "tied pool": (lambda x: mn.max_pool2d(x[None, None], 2).sum(), [[[1, 2], [2, 2]]], [2, [[0, 1], [0, 0]]]),
    "repeated index": (lambda a: a[[0, 2, 0]].sum(), [[1, 2, 3, 4]], [5, [2, 0, 1, 0]]),
    "weight used twice": (lambda w: w[0] @ w.T, [[[1, 2], [3, 4]]], [[5, 11], [[5, 8], [1, 2]]]),
    "all labels ignored": (lambda x: mn.cross_entropy(x, [-100, -100]), [np.eye(2)], [0, np.zeros((2, 2))]),
    "impossible class": (lambda x: mn.cross_entropy(x, [0]), [[[0, 0, -INF]]], [np.log(2), [[-0.5, 0.5, 0]]]),
    "confident logits": (lambda x: mn.binary_cross_entropy(x, [0, 0]), [[200, -200]], [100, [0.5, 0]]),
}


@everywhere
@pytest.mark.parametrize("name", KNOWN)
def test_known_value_and_gradient(name, device, optimize):
    function, arrays, expected = KNOWN[name]
    for actual, wanted in zip(value_and_gradients(function, arrays, device, optimize), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, atol=1e-7)


def test_no_rewrite_hides_a_nan(optimize):
    """On the CPU only: a GPU's driver may fold these itself."""
    program = mn.compile(lambda x: (x * 0, x / x, x - x), "cpu", optimize)
    np.testing.assert_array_equal(program([INF, NAN, 2, 0]), [[NAN, NAN, 0, 0], [NAN, NAN, 1, NAN], [NAN, NAN, 0, 0]])


def test_no_rule_hides_a_nan_on_a_gpu_either(optimize):
    (program := mn.compile(lambda x: (x * 0, x / x, x - x), GPU, optimize))([1.0, 2.0])
    assert all(f"{op}(" in program.dump() for op in ("mul", "div", "sub"))


@everywhere
def test_layer_norm_far_from_zero(device, optimize):
    y = mn.compile(mn.layer_norm, device, optimize)(100 + np.arange(16) / 1000)
    assert y[0] == pytest.approx(-1.34, abs=0.005)  # the inputs themselves are rounded by 4e-6 of a spread of 5e-3


@everywhere
def test_product_plus_its_transpose(device, optimize, rng):
    a, b = rng.integers(-3, 4, (2, 33, 33)).astype(np.float32)
    actual = mn.compile(lambda a, b: (m := a @ b) + m.T, device, optimize)(a, b)
    np.testing.assert_array_equal(actual, a @ b + (a @ b).T)


@everywhere
def test_attention_row_that_sees_nothing(device, optimize, rng):
    mask = np.array([[True, False, True], [False] * 3, [True] * 3])
    arrays = rng.standard_normal((3, 2, 1, 3, 4))
    y, dq, dk, dv = value_and_gradients(partial(mn.attention, mask=mask), arrays, device, optimize)
    assert not y[:, :, 1].any() and not dq[:, :, 1].any()
    assert np.isfinite([y, dq, dk, dv]).all()
    np.testing.assert_allclose(dv.sum(2), 2, rtol=1e-5)


@everywhere
def test_tied_weight_gets_one_update(device, optimize):
    def tied():
        model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2, bias=False), mn.sum)
        model[1].weight = model[0].weight
        return model

    model = tied()
    model.load_state_dict({"0.weight": [[1, 2], [3, 4]]})
    for _ in range(2):
        before = model.state_dict()["0.weight"]
        mn.Trainer(model, optimizer=mn.SGD(0.125), device=device, optimize=optimize).step([0])
        gradient = before[0] + [before.sum(0), [0, 0]]
        saved, model = model.state_dict(), tied()
        model.load_state_dict(saved)
        np.testing.assert_array_equal(list(model.state_dict().values()), [before - gradient / 8] * 2)


@everywhere
def test_index_out_of_range_names_input_value_and_range(device, optimize):
    embedding, logits = nn.Embedding(5, 3), np.zeros((2, 3))
    with pytest.raises(mn.Error, match=r"Embedding: input 'ids' holds 5, outside the range 0 to 4"):
        mn.compile(embedding, device, optimize)([0, 5])
    with pytest.raises(mn.Error, match=r"cross_entropy: input 'labels' holds -1, outside the range 0 to 2"):
        mn.compile(mn.cross_entropy, device, optimize)(logits, [-1, 0])
    program = mn.compile(lambda x, i: mn.put(x, i * 1000, 1.0, 0), device, optimize)
    with pytest.raises(mn.Error, match=r"put: a computed index holds 7000, outside the range -2 to 1"):
        program(logits, [0, 7])
    assert program(logits, [0, 0]).tolist() == [[1, 1, 1], [0, 0, 0]]


AROUND = np.float32([-1, 0, 0, 1, 2])
TIES = np.float32([[[2, 1], [2, 2]], [[1, 1], [2, 0]]])
FLAT = np.ones((2, 1, 4, 5), np.float32)
MASKED = np.float32([[[-INF, -INF], [0, 1]], [[1, 2], [-INF, 3]]])
KINKS = [
    Case("abs", [AROUND], mn.abs, torch.abs),
    Case("relu", [AROUND], mn.relu, torch.relu),
    Case("leaky_relu", [AROUND], mn.leaky_relu, F.leaky_relu),
    Case("sqrt", [abs(AROUND)], mn.sqrt, torch.sqrt),
    Case("root", [abs(AROUND)], lambda x: x**0.5, lambda x: x**0.5),
    Case("clip", [AROUND], lambda x: mn.clip(x, 0, 1), lambda x: x.clamp(0, 1)),
    Case("maximum", [AROUND, abs(AROUND)], mn.maximum, torch.maximum),
    Case("minimum", [AROUND, abs(AROUND)], mn.minimum, torch.minimum),
    Case("maximum with 0", [AROUND], lambda x: mn.maximum(x, 0), lambda x: x.maximum(torch.zeros(()))),
    Case("maximum with itself", [AROUND], lambda x: mn.maximum(x, x), lambda x: x.maximum(x)),
    Case("l1_loss", [AROUND, abs(AROUND)], mn.l1_loss, F.l1_loss),
    Case("binary_cross_entropy", [AROUND, AROUND * 0 + 1], mn.binary_cross_entropy, F.binary_cross_entropy_with_logits),
    Case("max", [TIES], lambda x: x.max((0, 2)), lambda x: x.amax((0, 2))),
    Case("min", [TIES], lambda x: x.min(1), lambda x: x.amin(1)),
    Case("pool", [FLAT], lambda x: mn.max_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    Case("norm of a constant", [FLAT], mn.layer_norm, lambda x: F.layer_norm(x, (5,))),
    Case("logsumexp of -inf", [MASKED], lambda x: mn.logsumexp(x, (0, 2)), lambda x: x.logsumexp((0, 2))),
]


@everywhere
@pytest.mark.slow_cases("gpu-False")
def test_gradients_at_kinks_are_pytorchs(device, optimize):
    assert_agree(run(KINKS, device, optimize), {name: y for case in KINKS for name, y in run_oracle(case).items()})


@everywhere
def test_second_derivatives_at_zero(device, optimize):
    def curvatures(x):
        values = [x**1, x**2, x**3, mn.softplus(x), mn.silu(x), mn.relu(x), mn.abs(x)]
        return mn.stack([mn.grad(mn.grad(y, x)[0], x)[0] for y in values])

    np.testing.assert_allclose(mn.compile(curvatures, device, optimize)(0.0), [0, 2, 0, 0.25, 0.5, 0, 0], rtol=1e-6)


def on_reference(function, *arrays):
    return np.array(mn.compile(function, "reference")(*arrays)).tolist()


def test_gradient_of_what_is_unused_is_zero():
    assert on_reference(lambda x, z: mn.grad(x * x, [z, x, x]), 3.0, 1.0) == [0, 6, 6]


def test_gradient_with_respect_to_an_intermediate_value():
    def gradients(x):
        h = x * x
        return mn.grad(y := h * h + x, [h, x, y])

    assert on_reference(gradients, 2.0) == [8, 33, 1]


def test_gradient_with_respect_to_a_stopped_value():
    def gradients(x):
        held = mn.stop_gradient(x)
        return mn.grad(held * held * x, [held, x])

    assert on_reference(gradients, 3.0) == [18, 9]


def test_gradient_with_respect_to_a_gradient():
    def gradients(x, z):
        (g,) = mn.grad(x * z, [x])  # equal to z, but another variable
        return mn.grad(g * g + z, [g, z])

    assert on_reference(gradients, 2.0, 3.0) == [6, 7]


def test_gradient_through_a_step_of_gradient_descent():
    def meta_gradient(w):
        adapted = w - 0.25 * mn.grad(w**3, w)[0]
        return mn.grad(adapted**2, w)

    assert on_reference(meta_gradient, 2.0) == [4]


def test_gradient_of_a_chain_deeper_than_pythons_stack():
    def slope(x):
        y = x
        for _ in range(3000):
            y = y + x
        return mn.grad(y, x)

    assert on_reference(slope, 1.0) == [3001]
