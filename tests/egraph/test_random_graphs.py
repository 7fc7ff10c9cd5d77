import numpy as np
import pytest

import meganeura as mn
from meganeura.runtime.cuda import has_card
from tests.egraph.random_graphs import random_graph
from tests.egraph.rewriting import TARGETS, TOLERANCE, Rewriting
from tests.support import against_reference


def seeds(quick, total):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(total)]


@pytest.mark.parametrize("seed", seeds(8, 600))
def test_rewriting_alone(seed):
    function, arrays = random_graph(2000 + seed, 16)
    rewriting = Rewriting(function, [x.astype("float32") for x in arrays], target=TARGETS["gpu" if seed % 2 else "cpu"])
    # A graph may amplify the rounding of a moved constant, as it does any other rounding to float32.
    pairs = zip(rewriting.values(rewriting.written, "float32"), rewriting.values(rewriting.written))
    rounding = max(abs(rounded - exact).max() / abs(exact).max() for rounded, exact in pairs)
    rewriting.check(max(TOLERANCE, min(4 * rounding, 1e-4)))


@pytest.mark.parametrize("seed", seeds(4, 400))
def test_cpu(seed):
    against_reference(*random_graph(seed), "cpu", optimize=seed % 5 > 0, tolerance=1e-4)


@pytest.mark.parametrize("seed", seeds(1, 200))
def test_gpu(seed):
    against_reference(*random_graph(1000 + seed), "gpu", optimize=seed % 5 > 0, tolerance=1e-4)


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_cuda_in_bfloat16(seed, cuda):
    """A graph may amplify rounding at will, so the bound is wide. It catches what is wrong, not what is inexact."""
    function, arrays = random_graph(6000 + seed, 8)
    found = mn.compile(function, cuda, seed % 5 > 0, precision="bfloat16")(*arrays)
    for result, expected in zip(found, mn.compile(function, "reference")(*arrays)):
        assert np.linalg.norm(result - expected) <= 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("seed", seeds(3, 2000 if has_card() else 100))
def test_cuda(seed, cuda):
    """Of 4 to 12 values, and few without rules, since Triton takes a tenth of a second for each kernel."""
    against_reference(*random_graph(3000 + seed, 4 + seed % 9), cuda, optimize=seed % 25 > 0, tolerance=1e-4)
