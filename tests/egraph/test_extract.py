import importlib
from collections import defaultdict

import highspy
import numpy as np
import pytest

import meganeura as mn
from meganeura.egraph import fuse
from meganeura.egraph.cycles import acyclic
from meganeura.egraph.extract import Claim, Option, extract
from meganeura.passes.partition import partition
from tests.egraph.random_graphs import random_graph
from tests.egraph.rewriting import TARGETS, Rewriting, with_gradients


def cost_of(options, roots):
    needed, pending = set(), list(roots)
    while pending:
        if (c := pending.pop()) not in needed:
            needed.add(c)
            pending += options[c].children
    return sum(options[c].cost for c in needed)


def test_a_shared_class_is_paid_for_once():
    # Alone, each reader does better without class 0. Together they do better with it.
    classes = [[Option(10, (), "shared")], *([Option(8, (), "own"), Option(1, (0,), "uses")] for _ in range(2))]
    assert [option.label for option in extract(classes, [1, 2], [0, 0, 0])] == ["shared", "uses", "uses"]
    assert [option and option.label for option in extract(classes, [1], [0, 1, 1])] == [None, "own", None]


def test_claims_are_never_exceeded():
    classes = [[Option(9, (), "slow"), Option(c, (), "fast", (Claim("loops", c, 1),))] for c in range(3)]
    assert [option.label for option in extract(classes, [0, 1, 2], [0, 0, 0])].count("fast") == 1


def test_cycles_are_cut_and_trees_do_not_overflow():
    classes = {0: [Option(1, (), "leaf"), Option(0, (0,), "itself")]}
    classes |= {c: [Option(1, (c - 1, c - 1), "twice"), Option(1, (min(c + 1, 3000),), "back")] for c in range(1, 3001)}
    numbered, number = acyclic(list(classes.values()))
    assert all(child < c for c, options in enumerate(numbered) for option in options for child in option.children)
    assert cost_of(extract(numbered, [number[3000]], [0] * 3001), [number[3000]]) == 3001


def optimum(classes, roots):
    """The least cost, by an integer program with a variable for each option and for each claim."""
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("mip_rel_gap", 0)
    taken = [[solver.addBinary(obj=option.cost) for option in options] for options in classes]
    tokens = defaultdict(dict)
    for c, options in enumerate(classes):
        for option, variable in zip(options, taken[c]):
            for child in set(option.children):
                solver.addConstr(variable <= sum(taken[child]))
            for resource, token, capacity in option.claims:
                if token not in (claimed := tokens[resource, capacity]):
                    claimed[token] = solver.addBinary()
                solver.addConstr(variable <= claimed[token])
    for (_, capacity), claimed in tokens.items():
        solver.addConstr(sum(claimed.values()) <= capacity)
    for c in roots:
        solver.addConstr(sum(taken[c]) >= 1)
    solver.run()
    assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return round(solver.getObjectiveValue())


def gap(classes, roots, start, *rest):
    """How much dearer the extractor's choice is than the best, once it is known to be a valid one."""
    chosen = extract(classes, roots, start, *rest)
    claims = {claim for option in chosen if option for claim in option.claims}
    assert all(sum(other.resource == claim.resource for other in claims) <= claim.capacity for claim in claims)
    found, best = cost_of(chosen, roots), optimum(classes, roots)
    assert best <= found <= cost_of([options[i] if options else None for options, i in zip(classes, start)], roots)
    return found / best - 1


def random_classes(rng, count):
    """A class's first option claims nothing, so it is a valid start."""

    def option(c, i):
        children = tuple(rng.integers(max(0, c - 6), c, rng.integers(0, 3)).tolist()) if c else ()
        claims = (Claim(int(rng.integers(3)), int(rng.integers(4)), 2),) if i and rng.random() < 0.5 else ()
        return Option(int(rng.integers(1, 20)), children, i, claims)

    return [[option(c, i) for i in range(rng.integers(1, 4))] for c in range(count)]


def test_near_the_optimum_on_random_graphs(rng):
    gaps = np.array([gap(random_classes(rng, 20), [17, 18, 19], [0] * 20) for _ in range(100)])
    assert gaps.mean() < 0.02 and (gaps == 0).mean() > 0.9


def fusion_gap(function, inputs, target, monkeypatch):
    gaps = []

    def measured(classes, roots, start, *rest):
        gaps.append(gap(classes, roots, start, *rest))
        return extract(classes, roots, start, *rest)

    monkeypatch.setattr(importlib.import_module("meganeura.egraph.fuse"), "extract", measured)
    rewriting = Rewriting(function, inputs, target=target)
    fuse(partition(rewriting.result, target), target, rewriting.effort)
    return max(gaps)


def block(x, qkv, up, down):
    q, k, v = mn.split((mn.layer_norm(x) @ qkv).reshape(4, 64, 6, 32).swapaxes(1, 2), 3, 1)
    x = x + mn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
    return x + mn.gelu(mn.layer_norm(x) @ up) @ down


PROGRAMS = {
    "mlp": (
        lambda x, a, bias, b: mn.cross_entropy(mn.relu(x @ a + bias) @ b, np.arange(128) % 10),
        [(128, 784), (784, 256), (256,), (256, 10)],
    ),
    "swiglu": (
        lambda x, gate, up, down: x + (mn.silu((h := mn.rms_norm(x)) @ gate) * (h @ up)) @ down,
        [(256, 64), (64, 256), (64, 256), (256, 64)],
    ),
    "convolution": (lambda x, w: mn.max_pool2d(mn.relu(mn.conv2d(x, w)), 2), [(8, 3, 18, 18), (16, 3, 3, 3)]),
    "transformer": (block, [(4, 64, 64), (64, 192), (64, 256), (256, 64)]),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_fusion_is_near_the_optimum(name, target, monkeypatch):
    function, inputs = PROGRAMS[name]
    assert fusion_gap(with_gradients(function), inputs, TARGETS[target], monkeypatch) <= 0.005


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_fusion_of_random_graphs_is_near_the_optimum(target, monkeypatch):
    gaps = np.array([fusion_gap(*random_graph(seed, 7), TARGETS[target], monkeypatch) for seed in range(30)])
    assert gaps.mean() < 0.05 and gaps.max() < 0.25
