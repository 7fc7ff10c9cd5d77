"""What simplification makes of layouts and products, and that it stays linear."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from egglog import bindings

import meganeura as mn
from meganeura import nn
from meganeura.egraph import loading
from meganeura.ir import toposort
from meganeura.passes.autodiff import differentiate
from meganeura.passes.partition import partition
from tests.egraph.rewriting import GPU_TARGET, Rewriting, arrays_of, form_of, nodes_of, with_gradients
from tests.egraph.spellings import softmax
from tests.support import against_reference, archetypes, plan_of, schedule_of


def multiplications(computation):
    return sum(node.size * node.inputs[0].shape[-1 - node.attrs[0]] for node in nodes_of(computation, "matmul"))


X, W = (2, 8, 32), (32, 32)
SIBLINGS = {
    "x @ w": (lambda x, *ws: [x @ w for w in ws], [(16, 32), W, (32, 8), (32, 8)]),
    "x @ w.T, 3-D": (lambda x, *ws: [x @ w.T for w in ws], [X, W, (8, 32), (8, 32)]),
    "w @ x": (lambda x, *ws: [w @ x for w in ws], [(32, 16), W, W, W]),
    "biases": (lambda x, bias, *ws: [x @ w.T + b for w, b in zip(ws, bias)], [X, (3, 32), W, W, W]),
    "einsum": (lambda x, *ws: [mn.einsum("btd,dhk->bthk", x, w) for w in ws], [X, *[(32, 4, 8)] * 3]),
    "gate and up": (lambda x, gate, up: mn.silu(x @ gate.T) * (x @ up.T), [X, W, W]),
    "into attention": (lambda x, a, b, c: softmax((x @ a * 0.1) @ (x @ b).swapaxes(1, 2)) @ (x @ c), [X, W, W, W]),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_siblings_take_one_product_forward_and_two_backward(name):
    function, inputs = SIBLINGS[name]
    assert len(nodes_of(Rewriting(with_gradients(function), inputs, target=GPU_TARGET).check().result, "matmul")) == 3


def test_at_most_four_are_joined():
    for function, inputs in [
        (lambda x, *ws: [x @ w for w in ws], [(4, 4)] * 6),
        (lambda *xs: reduce(mn.Tensor.__add__, map(mn.matmul, xs[::2], xs[1::2])), [(4, 4)] * 10),
    ]:
        result = Rewriting(function, inputs, ["simplify"], GPU_TARGET).check().result
        assert sorted(max(*x.shape, *x.inputs[0].shape) for x in nodes_of(result, "matmul")) == [4, 16]


@pytest.mark.parametrize("device", ["cpu", "gpu"])  # tensor cores get a copy
def test_merged_weights_are_read_in_place(device, rng):
    layers = [nn.Linear(16, n, bias=False) for n in (24, 8, 8)]
    program = against_reference(lambda x: [layer(x) for layer in layers], [rng.normal(size=(3, 16))], device)
    assert archetypes(program).count("matmul") == 1
    assert max(node.size for launch in plan_of(program).launches for node in launch.fused.writes) == 3 * 40


def test_a_shared_weight_s_gradients_are_summed_by_an_epilogue():
    function = with_gradients(lambda x, w: mn.tanh(mn.tanh(x @ w) @ w) @ w)
    program = against_reference(function, arrays_of([(24, 16), (16, 16)]), "cpu")
    sums = [x.kernel.archetype for x in plan_of(program).launches if x.fused.writes[0].shape == (16, 16)]
    assert set(sums) == {"matmul"}


LOW_RANK = [(2, 8, 512), (512, 512), (512, 4), (4, 512)]
HEADS = [(2, 2, 256, 4)] * 3
# The last is the most that may be left of the multiplications, forward and backward.
CHAINS = {
    "lora": (lambda x, w, a, b: x @ w + 2 * (x @ a) @ b, LOW_RANK, 1),
    "lora, multiplied out": (lambda x, w, a, b: x @ w + x @ (a @ b), LOW_RANK, 0.5),
    "lora in the weight": (lambda x, w, a, b: x @ (mn.stop_gradient(w) + 2 * a @ b), LOW_RANK, 0.6),
    "lora in a transposed weight": (lambda x, w, a, b: x @ (mn.stop_gradient(w) + (a @ b) / 2).T, LOW_RANK, 0.6),
    "linear attention": (lambda q, k, v: (q @ k.swapaxes(2, 3) / 2) @ v, HEADS, 0.02),
    "linear attention by einsum": (lambda q, k, v: mn.einsum("bhqd,bhkd,bhke->bhqe", q, k, v), HEADS, 0.02),
    "matrices and a vector": (lambda a, b, v: a @ b @ v, [(256, 256), (256, 256), (256,)], 0.02),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(name):
    function, inputs, most = CHAINS[name]
    rewriting = Rewriting(with_gradients(function), inputs, ["simplify"]).check()
    assert multiplications(rewriting.result) <= most * multiplications(differentiate(rewriting.traced))


def _weights(*shapes):
    return [mn.broadcast_to(mn.tanh(i + 1.0), shape) for i, shape in enumerate(shapes)]


TOO_LARGE = {
    "for a binding": (lambda x: [x @ w for w in _weights((64, 600), (64, 600))], (512, 64), 2**21),
    "for int32": (lambda x: [x @ w for w in _weights((64, 2**20), (64, 2**20))], (1500, 64), 2**40),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_nothing_is_merged_into_a_tensor_that_is_too_large(name):
    function, shape, max_bytes = TOO_LARGE[name]
    target = replace(GPU_TARGET, max_bytes=max_bytes)
    result = partition(Rewriting(function, [shape], ["simplify"], target).result, target)
    assert len(nodes_of(result, "matmul")) == 2


def recurrent(activation):
    return lambda x, u, w: reduce(lambda h, t: activation(x[:, t] @ u + h @ w * 0.2), range(x.shape[1]), x[:, 0])


LONG = {
    "chain": (
        lambda *ws: reduce(mn.matmul, ws),
        list(pairwise(np.random.default_rng(0).choice([2, 8, 32, 64], 101).tolist())),
    ),
    "power": (lambda x, w: reduce(lambda h, _: h @ w * 0.25, range(100), x), [(64, 16), (16, 16)]),
    "rnn": (recurrent(mn.tanh), [(4, 100, 16), (16, 16), (16, 16)]),
    "linear rnn": (recurrent(lambda h: h), [(64, 100, 16), (16, 16), (16, 16)]),
    "siblings": (lambda x, *ws: [x @ w for w in ws], [(8, 16), *[(16, 16)] * 200]),
    "statistics": (lambda x: reduce(lambda h, _: mn.sin(h) * 0.5, range(100), x.sum(1)), [(8, 16)]),
    "a cycle of halving and doubling": (lambda x: (m := x.mean(1)) * (1 + mn.erf(m * 0.5**0.5)) / 2, [(8, 16)]),
    "masks": (
        lambda x, m: softmax(reduce(lambda s, i: mn.where(m > i / 99 - 1, s, -1e9), range(100), x @ x.T)) @ x,
        [(8, 8)] * 2,
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_long_graphs_saturate(name):
    function, inputs = LONG[name]
    Rewriting(with_gradients(function), inputs, target=GPU_TARGET).check()


def test_a_convolutional_network_keeps_its_channels_last(rng):
    blocks = [
        x for n in (1, 8) for x in (nn.Conv2d(n, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(), nn.MaxPool2d(2))
    ]
    trainer = mn.Trainer(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(72, 3)), mn.cross_entropy, device="cpu")
    trainer.step(rng.normal(size=(5, 1, 12, 12)), [0, 1, 2, 0, 1])
    shapes = {node.shape for node in toposort(schedule_of(trainer).computation.roots)}
    assert (5, 12, 12, 8) in shapes and not shapes & {(5, 8, 12, 12), (5, 8, 6, 6)}


def test_a_failure_in_egglog_is_an_error(monkeypatch):
    def commands(name, recorded):
        return bindings.EGraph().parse_program("(rule ((Nonsense x)) ())")

    monkeypatch.setattr(loading, "own_commands", commands)
    loading.spare.clear()
    with pytest.raises(mn.Error, match="egglog failed in the stage recognise"):
        mn.compile(lambda x: x + 1.25, "cpu")([1.0])
    against_reference(lambda x: x + 1.25, [[1.0]], "cpu", optimize=False)


def test_an_e_graph_that_is_used_again_keeps_nothing_of_its_last_program():
    def rewritten(scale):
        rewriting = Rewriting(lambda x, w: (x * scale) @ w * 3 / (1 + mn.exp(-x)), [(4, 4), (4, 4)]).check()
        return form_of(rewriting.result), rewriting.fired

    loading.spare.clear()
    first, kept = rewritten(2), dict(loading.spare)
    assert rewritten(5) != first and rewritten(2) == first
    assert kept and all(loading.spare[key] is egraph for key, egraph in kept.items())
    with ThreadPoolExecutor(1) as pool:  # egglog refuses an e-graph of another thread
        assert pool.submit(rewritten, 2).result() == first
    assert loading.spare.keys() == kept.keys()
