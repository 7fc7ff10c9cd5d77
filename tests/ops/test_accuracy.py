"""Elementwise functions, element by element, over all of float32's range and at its special values."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import meganeura as mn
from tests.support import GPU

SIZES = np.concatenate([np.geomspace(1e-37, 1e37, 2001), np.linspace(0, 100, 4001), 1 + np.linspace(-1e-3, 1e-3, 101)])
SWEEP = np.concatenate([SIZES, -SIZES, np.geomspace(1e-7, 1, 200) - 1]).astype(np.float32)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 1.2e-38, -1.2e-38, 3e38, -3e38])
SMALLEST = 2e-38  # devices may flush what is below the normal numbers to 0

# The function, its oracle, and the relative error allowed. A GPU's exp is off by up to 3 + 2|x| units in the last
# place, and what is built on it is too.
FUNCTIONS = {
    "abs": (mn.abs, torch.abs, 0),
    "relu": (mn.relu, torch.relu, 0),
    "leaky_relu": (mn.leaky_relu, F.leaky_relu, 1e-6),
    "clip": (lambda x: mn.clip(x, -1, 2), lambda x: x.clamp(-1, 2), 0),
    "exp": (mn.exp, torch.exp, 2e-5),
    "expm1": (mn.expm1, torch.expm1, 2e-5),
    "log": (mn.log, torch.log, 2e-6),
    "log1p": (mn.log1p, torch.log1p, 2e-6),
    "sqrt": (mn.sqrt, torch.sqrt, 1e-6),
    "rsqrt": (mn.rsqrt, torch.rsqrt, 1e-6),
    "reciprocal": (mn.reciprocal, torch.reciprocal, 1e-6),
    "tanh": (mn.tanh, torch.tanh, 2e-6),
    "erf": (mn.erf, torch.erf, 2e-6),
    "sigmoid": (mn.sigmoid, torch.sigmoid, 2e-5),
    "softplus": (mn.softplus, lambda x: x.logaddexp(torch.zeros_like(x)), 2e-5),
    "silu": (mn.silu, F.silu, 2e-5),
    "gelu": (mn.gelu, lambda x: x * torch.special.ndtr(x), 2e-6),
    "gelu_tanh": (lambda x: mn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), 2e-6),
    "sin": (mn.sin, torch.sin, 2e-6),
    "cos": (mn.cos, torch.cos, 2e-6),
}
# Where a function nears 0 by cancelling, or as a product with a flushed factor, its error is absolute.
ABSOLUTE = {"gelu": 1e-6, "gelu_tanh": 1e-6, "silu": 1e-35}


def assert_each_close(actual, expected, given, rtol, atol=SMALLEST):
    with np.errstate(over="ignore"):
        expected = np.asarray(expected).astype(np.float32)
    wrong = np.flatnonzero(~np.isclose(actual, expected, rtol, atol, equal_nan=True))
    shown = [f"{given[i]}: {actual[i]!s}, not {expected[i]!s}" for i in wrong[:: len(wrong) // 12 + 1]]
    assert not shown, f"{len(wrong)} wrong, such as " + "; ".join(shown)


@pytest.mark.parametrize("device", ["reference", "cpu", GPU])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate(name, device):
    function, oracle, rtol = FUNCTIONS[name]
    x = np.concatenate([SPECIAL, SWEEP])
    expected = oracle(torch.tensor(x).double())
    with np.errstate(over="ignore"):
        actual = mn.compile(function, device)(x).astype(np.float32)
    assert_each_close(actual, expected, x, rtol, ABSOLUTE.get(name, SMALLEST))


def test_gradients_of_activations_are_right_far_from_zero(device, optimize):
    names = ["tanh", "erf", "sigmoid", "softplus", "silu", "gelu", "gelu_tanh"]
    x = SWEEP[np.abs(SWEEP) < 1e15]
    slopes = mn.compile(lambda x: [mn.grad(FUNCTIONS[name][0](x).sum(), x)[0] for name in names], device, optimize)(x)
    for name, actual in zip(names, slopes):
        given = torch.tensor(x).double().requires_grad_()
        (expected,) = torch.autograd.grad(FUNCTIONS[name][1](given).sum(), given)
        assert_each_close(actual, expected, [(name, value) for value in x.tolist()], 1e-5, 4e-6)


def every_pair(values):
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    return a, b, list(zip(a.tolist(), b.tolist()))


OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", [*OPERATORS, "maximum", "minimum"])
def test_operator_at_special_values(name, device):
    a, b, pairs = every_pair(np.float32([np.nan, np.inf, -np.inf, 0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 2.5, 33, -40]))
    with np.errstate(all="ignore"):
        expected = getattr(operator if name in OPERATORS else np, name)(a.astype(np.float64), b)
    actual = mn.compile(getattr(operator if name in OPERATORS else mn, name), device)(a, b)
    assert_each_close(actual, expected, pairs, 2e-5 if name == "pow" else 1e-6)


def test_powers_and_remainders_are_accurate(device, rng):
    a, b = np.exp(rng.uniform(-7, 7, 4000)).astype(np.float32), rng.uniform(-6, 6, 4000).astype(np.float32)
    b[:1000] = np.where(b[:1000] < 0, np.floor(b[:1000]), np.ceil(b[:1000]))
    power, quotient, remainder = mn.compile(lambda a, b: (a**b, a // b, a % b), device)(a, b)
    wide, pairs = a.astype(np.float64), list(zip(a, b))
    assert_each_close(power, wide**b, pairs, 2e-5)
    assert_each_close(quotient, wide // b, pairs, 0)
    assert (np.abs(remainder - wide % b) <= 2e-7 * np.maximum(a, np.abs(b))).all()


def test_integers_are_exact_to_their_limits(device):
    a, b, _ = every_pair(np.int32([0, 1, -1, 2, -3, 7, 2**24 + 1, 2**31 - 1, -(2**31)]))
    functions = [getattr(operator, name) for name in OPERATORS if name not in ("truediv", "pow")]
    for function, actual in zip(functions, mn.compile(lambda a, b: [f(a, b) for f in functions], device)(a, b)):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(actual, function(a, b), function.__name__, strict=True)


@pytest.mark.parametrize("device", ["reference", "cpu", GPU])
def test_floats_become_integers_by_truncating_and_saturating(device):
    x = np.float32([1.9, -1.9, -0.0, np.nan, np.inf, -np.inf, 3e9, -3e9])
    whole, truth = mn.compile(lambda x: (x.astype("int32"), x.astype("bool")), device)(x)
    assert whole.tolist() == [1, -1, 0, 0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31)]
    assert truth.tolist() == [True, True, False, True, True, True, True, True]


@pytest.mark.parametrize("name", ["sum", "max", "min", "argmax", "logsumexp", "softmax", "log_softmax"])
def test_reduction_at_special_values(name, device):
    inf, nan = np.inf, np.nan
    x = np.float32([[1, nan, 2], [-inf, 0, 1], [-inf, -inf, -inf], [1, inf, 2], [1e4, 1e4 - 1, -1e4], [-1e30] * 3])
    expected = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))(torch.tensor(x).double(), 1)
    np.testing.assert_allclose(mn.compile(lambda x: getattr(mn, name)(x, 1), device)(x), expected, rtol=1e-5)
