"""What a case is, how its arguments are drawn, and how results are compared."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import meganeura as mn

FLOAT32 = 2e-5  # a device against the reference
FLOAT64 = 1e-6  # the reference against another float64 result: the constants in a graph are float32


def normal(*shape):
    return lambda rng: rng.standard_normal(shape).astype(np.float32)


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape).astype(np.float32)


def ints(low, high, *shape):
    return lambda rng: rng.integers(low, high, shape, dtype=np.int32)


def bools(*shape):
    return lambda rng: np.asarray(rng.random(shape) < 0.6)


def several(result):
    return list(result) if isinstance(result, tuple | list) else [result]


@dataclass(frozen=True)
class Case:
    """`function` on tensors must equal `oracle` on PyTorch's float64 tensors. Either gives one result or several."""

    name: str
    arguments: list  # arrays, or functions that draw one
    function: Callable
    oracle: Callable | None  # None where the result is random
    smooth: bool = True  # whether its gradient is the slope of its value

    def rng(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.name} {purpose}".encode()))

    def arrays(self):
        rng = self.rng("arguments")
        return [np.asarray(draw(rng) if callable(draw) else draw) for draw in self.arguments]

    def results(self, *tensors):
        return several(self.function(*tensors))

    def cotangents(self):
        """A random array for each float result, so that derivatives are checked as in the middle of a graph."""
        results = []
        mn.trace(lambda *xs: results.extend(self.results(*xs)), *self.arrays())
        rng = self.rng("cotangents")
        return [normal(*y.shape)(rng) for y in floats(results)]


def floats(values):
    return [x for x in values if "float" in str(x.dtype)]


def values_and_gradients(case, xs, cotangents, grad=mn.grad):
    ys = case.results(*xs) if grad is mn.grad else several(case.oracle(*xs))
    found = {f"{case.name}: result {i}": y for i, y in enumerate(ys)}
    if cotangents and floats(xs):
        loss = sum((y * weight).sum() for y, weight in zip(floats(ys), cotangents, strict=True))
        found |= {f"{case.name}: gradient {i}": g for i, g in enumerate(grad(loss, floats(xs)))}
    return found


def run(cases, device, optimize=True, compute=values_and_gradients):
    """The cases as one program, which compiles much faster than one for each."""
    given = [(case, case.arrays(), case.cotangents()) for case in cases]

    def together(*tensors):
        left, found = iter(tensors), {}
        for case, arrays, cotangents in given:
            found |= compute(case, [next(left) for _ in arrays], [next(left) for _ in cotangents])
        return found

    program = mn.compile(together, device, optimize, training=True)
    return program(*(array for _, arrays, cotangents in given for array in [*arrays, *cotangents]))


def to_torch(array):
    array = np.asarray(array)
    if array.dtype.kind == "f":
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)
    return torch.tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else torch.bool)


def torch_grad(loss, xs):
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in xs]
    return torch.autograd.grad(loss, xs, materialize_grads=True)


def run_oracle(case):
    xs, cotangents = [to_torch(x) for x in case.arrays()], [torch.tensor(x) for x in case.cotangents()]
    return {name: y.detach().numpy() for name, y in values_and_gradients(case, xs, cotangents, torch_grad).items()}


def mismatch(actual, expected, tolerance):
    """What is wrong with `actual`, or None. Errors count against the largest finite element of `expected`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype.kind) != (expected.shape, expected.dtype.kind):
        return f"is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
    exact = ~np.isfinite(expected) | (expected.dtype.kind != "f")
    if not np.array_equal(actual[exact], expected[exact], equal_nan=True):
        return f"has {actual[exact]} in place of {expected[exact]}"
    if exact.all():
        return None
    error, scale = np.abs(actual[~exact] - expected[~exact]).max(), np.abs(expected[~exact]).max() or 1.0
    return None if error <= tolerance * scale else f"is off by {error:.3g} at a scale of {scale:.3g}"


def assert_agree(actual, expected, tolerance=FLOAT32):
    """Compares two dicts of arrays, and reports every entry that differs."""
    assert actual.keys() == expected.keys()
    wrong = [f"{name} {how}" for name in expected if (how := mismatch(actual[name], expected[name], tolerance))]
    assert not wrong, "\n".join(wrong)
