"""Random mixes of the options whose index arithmetic has too many corners to list."""

import numpy as np
import pytest
import torch.nn.functional as F

import meganeura as mn
from tests.ops.cases import selected
from tests.ops.harness import FLOAT64, Case, assert_agree, normal, run, run_oracle, to_torch
from tests.ops.network_cases import attention, windowed


def subscript(rng):
    def bound():
        return None if rng.random() < 0.5 else int(rng.integers(-6, 7))

    def item():
        array = rng.integers(-3, 3, [(2,), (3, 1), ()][rng.integers(3)])
        span = slice(bound(), bound(), int(rng.choice([1, 2, -1, -3])))
        return [None, ..., int(rng.integers(-3, 3)), array, array, span, slice(None)][rng.integers(7)]

    key = tuple(item() for _ in range(rng.integers(6)))
    return Case(str(key), [normal(3, 4, 5, 3)], lambda x: x[key], lambda x: selected(x, lambda places: places[key]))


def pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


def convolution(rng):
    groups, (inner, outer), size = int(rng.integers(1, 4)), pair(rng, 1, 3), pair(rng, 1, 3)
    options = {"stride": pair(rng, 1, 3), "padding": pair(rng, 0, 3), "dilation": pair(rng, 1, 3), "groups": groups}
    image = (2, groups * inner, *pair(rng, 1, 9))
    if rng.random() < 0.5:
        return windowed("conv2d", image, (groups * outer, inner, *size), **options)
    extra = tuple(rng.integers(options["stride"]).tolist())
    return windowed("conv_transpose2d", image, (groups * inner, outer, *size), output_padding=extra, **options)


def pool(rng):
    options = {"size": pair(rng, 1, 4), "stride": pair(rng, 1, 4), "padding": pair(rng, 0, 2)}
    return windowed(str(rng.choice(["max_pool2d", "avg_pool2d"])), (2, 3, *pair(rng, 1, 9)), **options)


def banded_attention(rng):
    heads, group = pair(rng, 1, 2)
    options = {"times": pair(rng, 2, 70), "causal": rng.random() < 0.5, "window": [None, 2, 5, 40][rng.integers(4)]}
    return attention(str(options), heads=(heads * group, heads), widths=pair(rng, 1, 9), **options)


def matrix_product(rng):
    m, k, n = rng.choice([1, 3, 16, 127, 129], 3).tolist()
    return Case(
        f"{m} {k} {n}",
        [normal(2, m, k), normal(n, k)],
        lambda a, b: mn.tanh(a @ b.T / k),
        lambda a, b: F.tanh(a @ b.T / k),
    )


def valid_cases(draw, count):
    """The draws that the oracle accepts and gives some elements for, under distinct names."""
    rng, cases = np.random.default_rng(0), {}
    while len(cases) < count:
        case = draw(rng)
        try:
            size = case.oracle(*map(to_torch, case.arrays())).numel()
        except (IndexError, RuntimeError):
            continue
        if size:
            cases[case.name] = case
    return list(cases.values())


KINDS = [subscript, convolution, pool, banded_attention, matrix_product]


@pytest.mark.parametrize("draw", KINDS)
def test_reference_agrees_with_the_oracle(draw):
    for case in valid_cases(draw, 300 if draw is subscript else 60):
        assert_agree(run([case], "reference"), run_oracle(case), FLOAT64)


@pytest.mark.slow
@pytest.mark.parametrize("draw", KINDS)
def test_device_agrees_with_reference(draw, device, optimize):
    cases = valid_cases(draw, 25)
    assert_agree(run(cases, device, optimize), run(cases, "reference"))
