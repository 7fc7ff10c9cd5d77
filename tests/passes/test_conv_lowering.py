"""The products that convolutions become, evaluated in float64: nothing is compiled."""

import math

import numpy as np
import pytest

import meganeura as mn
from meganeura.ir.evaluate import evaluate
from meganeura.passes.autodiff import differentiate
from meganeura.passes.lowering import lower
from meganeura.runtime.cpu.backend import CPU_TARGET
from tests.egraph.rewriting import nodes_of, with_gradients
from tests.support import assert_close


def lowered(function, *arrays):
    graph = mn.trace(function, *arrays)._computation()
    return dict(zip(graph.inputs, arrays)), differentiate(graph), lower(differentiate(graph), CPU_TARGET)


@pytest.mark.parametrize("seed", range(4))
def test_random_forms(seed):
    rng = np.random.default_rng(seed)

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    for i in range(40):
        groups, (inner, outer) = 1 + i % 2, pair(1, 3)
        form = {"stride": pair(1, 4), "padding": pair(0, 5), "dilation": pair(1, 1 + (i % 5 == 0)), "groups": groups}
        x, w = rng.normal(size=(2, groups * inner, *pair(9, 12))), rng.normal(size=(groups * outer, inner, *pair(1, 5)))
        given, whole, products = lowered(with_gradients(lambda x, w, form=form: mn.conv2d(x, w, **form)), x, w)
        for found, expected in zip(*(evaluate(y.roots, given.get, "float64") for y in (products, whole))):
            assert_close(found, expected, 1e-12)


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (3, 2), (1, 2), (7, 3), (16, 16)])
def test_a_stride_costs_no_products_with_zeros(size, stride):
    x, w = np.ones((1, 3, 64, 64)), np.ones((3, 5, size, size))
    *_, products = lowered(lambda x, w: mn.conv_transpose2d(x, w, stride=stride), x, w)
    done = sum(node.size * node.inputs[0].shape[-1] for node in nodes_of(products, "matmul"))
    assert 1 <= done / (math.prod(x.shape[2:]) * w.size) < 1.1  # the rest is the border
