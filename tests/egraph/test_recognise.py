"""What recognition does for a whole program: stable values, no stored scores, and the same step under a trainer."""

import numpy as np
import pytest

import meganeura as mn
from meganeura import exp, log, nn
from meganeura.egraph import fuse
from meganeura.passes.partition import partition
from tests.egraph.rewriting import TARGETS, Rewriting, arrays_of, nodes_of, with_gradients
from tests.egraph.spellings import ATTENTIONS, CROSS_ENTROPIES, HEADS, ONE_ROW_EMPTY, ROWS, attention, mean, softmax
from tests.support import against_reference, archetypes, assert_close, schedule_of


def test_a_naive_cross_entropy_does_not_overflow(device):
    def function(z):
        loss = -log(exp(z) / mn.sum(exp(z)))[1]
        return loss, *mn.grad(loss, [z])

    loss, gradient = mn.compile(function, device)([300.0, 100.0, 0.0])
    assert loss == 200 and gradient.tolist() == [1, -1, 0]


FAR_OUT = np.tile(np.float32([-200, -95, 0.5, 95, 200]), (6, 1))
STABLE = ["sigmoid", "sigmoid of exp", "silu as a quotient", "swiglu as a quotient", "softplus", "log sigmoid"]
STABLE += ["log of its complement", "softmax", "log softmax", "logsumexp", "subscript of probabilities"]
STABLE += ["picked before exp"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", STABLE)
def test_what_overflowed_in_float32_is_right(name, target):
    function, other = (ROWS[name][0], (6, 5)) if name in ROWS else (CROSS_ENTROPIES[name], np.int32([0, 1, 2, 3, 4, 0]))
    rewriting = Rewriting(with_gradients(function), [FAR_OUT, other], ["recognise"], TARGETS[target])
    for result, exact in zip(rewriting.values(rewriting.result, "float32"), rewriting.values(rewriting.result)):
        assert np.isfinite(result).all()
        assert_close(result, exact)


@pytest.mark.parametrize("name", ["swiglu", "softplus by relu", "gelu", "softmax, shifted", "layer norm by moments"])
def test_a_nan_that_came_in_is_not_hidden(name):
    x = np.ones((6, 5), np.float32).cumsum(1)
    x[0, 2] = np.nan
    rewriting = Rewriting(ROWS[name][0], [x, (6, 5)]).check()
    assert np.isnan(rewriting.values(rewriting.result)[0]).any()


@pytest.mark.slow_cases("gpu")
def test_a_row_that_is_all_minus_infinity_gives_zeros(device):
    arrays = arrays_of([*HEADS, ONE_ROW_EMPTY])
    written = mn.compile(with_gradients(attention(lambda s, m: mn.where(m, s, -np.inf))), device)(*arrays)
    built_in = mn.compile(with_gradients(lambda q, k, v, m: mn.attention(q, k, v, mask=m)), "reference")(*arrays)
    assert not written[0][:, :, 2].any()
    for result, expected in zip(written, built_in, strict=True):
        assert_close(result, expected)


@pytest.mark.slow_cases("gpu")
@pytest.mark.parametrize("name", ["filled, with an empty row", "dropout by a product", "einsum, grouped"])
def test_attention_on_a_device(name, device):
    function, inputs, _ = ATTENTIONS[name]
    program = against_reference(with_gradients(function), arrays_of(inputs), device)
    assert archetypes(program).count("attention") == 3 - (device == "cuda") and "matmul" not in archetypes(program)


LONG = 2048
MASKS = {
    "selected": lambda s, m: mn.where(np.tri(LONG, dtype=bool), s, -np.inf),
    "filled": lambda s, m: mn.where(np.tri(LONG), s, -1e9),
    "added -inf": lambda s, m: s + np.triu(np.full((LONG, LONG), -np.inf), 1),
    "added -1e9": lambda s, m: s + (1 - np.tri(LONG)) * -1e9,
    "padding": lambda s, m: mn.where(m[:, None, None], s, -1e9),
    "added padding": lambda s, m: s + (1.0 - m[:, None, None]) * -1e9,
    "padding & causal": lambda s, m: mn.where(m[:, None, None] & np.tri(LONG, dtype=bool), s, -np.inf),
    "padding & causal, filled": lambda s, m: mn.where(m[:, None, None] & np.tri(LONG, dtype=bool), s, -1e9),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MASKS)
def test_long_attention_holds_no_scores(name, target):
    function = with_gradients(attention(MASKS[name], lambda w: mn.dropout(w, 0.1)))
    rewriting = Rewriting(function, [*[(2, 4, LONG, 16)] * 3, np.ones((2, LONG), bool)], target=TARGETS[target])
    kernels = fuse(partition(rewriting.result, rewriting.target), rewriting.target, rewriting.effort).kernels
    assert max(node.size for kernel in kernels for node in (*kernel.reads, *kernel.writes)) < LONG * LONG // 4


class Block(nn.Module):
    def __init__(self, bare):
        mn.seed(0)
        self.bare, self.tokens = bare, nn.Embedding(11, 16)
        self.q, self.k, self.v, self.gate, self.up = (nn.Linear(16, 16, bias=False) for _ in range(5))

    def forward(self, ids, labels):
        x = self.tokens(ids)
        h = (x - mean(x)) / mn.sqrt(mn.var(x, -1, True) + 1e-5) if self.bare else mn.layer_norm(x)
        q, k, v = (layer(h).reshape(2, 8, 4, 4).swapaxes(1, 2) for layer in (self.q, self.k, self.v))
        y = ATTENTIONS["bools"][0](q, k, v) if self.bare else mn.attention(q, k, v, causal=True)
        x = x + y.swapaxes(1, 2).reshape(x.shape)
        gate = self.gate(x)
        x = x + (gate / (1 + exp(-gate)) if self.bare else mn.silu(gate)) * self.up(x)
        z = (x @ self.tokens.weight.T).reshape(16, 11)
        return -log(softmax(z)[np.arange(16), labels]).mean() if self.bare else mn.cross_entropy(z, labels)


def test_bare_arithmetic_trains_like_the_built_in_ops(rng):
    batch = rng.integers(0, 11, (2, 8)), rng.integers(0, 11, 16)
    bare, built_in = (mn.Trainer(Block(bare), optimizer=mn.SGD(0.01), device="cpu") for bare in (True, False))
    assert_close(*([float(trainer.step(*batch)) for _ in range(3)] for trainer in (bare, built_in)))
    assert len(nodes_of(schedule_of(bare).computation, "attention_pass")) == 3
    assert bare.report.launches <= built_in.report.launches
