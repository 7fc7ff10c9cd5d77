"""Formulas are recognised however they are spelled, and keep their values and their first two derivatives."""

import numpy as np
import pytest

import meganeura as mn
from meganeura.ir import toposort
from tests.egraph.rewriting import GPU_TARGET, Rewriting, nodes_of, ops_of, with_gradients
from tests.egraph.spellings import ATTENTIONS, CLASSES, CROSS_ENTROPIES, LABELS, ROWS, N

SOME = ["sigmoid", "swiglu", "log sigmoid", "tanh gelu", "softmax, shifted", "logsumexp", "layer norm by var"]
SOME_ATTENTIONS = ["bools", "given bias", "filled, with an empty row", "dropout by a select", "einsum, grouped"]
PAIR = [(N, CLASSES)] * 2


def recognised(function, inputs):
    return Rewriting(with_gradients(function), inputs, ["recognise"], GPU_TARGET).check().result


@pytest.mark.parametrize("name", ROWS)
def test_activations_softmax_and_norms(name):
    function, left = ROWS[name]
    assert ops_of(recognised(function, PAIR), views=False) == left


@pytest.mark.parametrize("name", CROSS_ENTROPIES)
def test_cross_entropy(name):
    result = recognised(CROSS_ENTROPIES[name], [(N, CLASSES), LABELS])
    assert not nodes_of(result, "exp", "log")
    assert name in ("picked before dividing", "picked before exp") or not nodes_of(result, "gather")


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    function, inputs, expected = ATTENTIONS[name]
    result = recognised(function, inputs)
    [node] = nodes_of(result, "attention", "matmul", "softmax")
    form, (queries, keys) = node.attrs[0], (x.shape[2] for x in node.inputs[:2])
    uses = {"band": form[1:3] != (1 - keys, queries - 1), "bias": form.biased, "dropout": form.dropped}
    assert [use for use in uses if uses[use]] == expected.split()


@pytest.mark.parametrize("name", SOME + SOME_ATTENTIONS)
def test_second_derivatives(name):
    function, inputs = (ROWS[name][0], PAIR) if name in ROWS else ATTENTIONS[name][:2]
    assert Rewriting(with_gradients(with_gradients(function)), inputs).check().fired


@pytest.mark.parametrize("name", ["swiglu", "softmax, shifted", "layer norm by var", "given bias"])
def test_the_gradient_of_each_intermediate_value(name):
    """A formula is not taken whole if a gradient is asked of a value inside it."""
    function, inputs = (ROWS[name][0], PAIR) if name in ROWS else ATTENTIONS[name][:2]

    def gradients(*inputs, start):
        y = function(*inputs)
        inside = [mn.Tensor(node) for node in toposort([y._node]) if node.inputs and node.dtype == "float32"]
        loss = (y * np.random.default_rng(0).normal(size=y.shape)).sum()
        # A gradient that cancels to nothing, such as a subtracted maximum's, is not to be judged by its rounding.
        return [x + 1 for x in mn.grad(loss, [*inputs, *inside[start::3]])]

    for start in range(3):
        Rewriting(lambda *inputs, start=start: gradients(*inputs, start=start), inputs, ["recognise"]).check()
