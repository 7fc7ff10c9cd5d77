from itertools import product

import numpy as np

from meganeura.egraph.extract import Claim, Option, acyclic, extract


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
    numbered, number = acyclic(classes)
    assert all(child < c for c, options in enumerate(numbered) for option in options for child in option.children)
    assert cost_of(extract(numbered, [number[3000]], [0] * 3001), [number[3000]]) == 3001


def test_near_the_optimum_on_random_graphs(rng):
    found, best = [], []
    for _ in range(150):
        classes = [
            [
                Option(int(rng.integers(1, 20)), tuple(rng.integers(0, c, rng.integers(0, 3)).tolist()) if c else (), i)
                for i in range(2)
            ]
            for c in range(8)
        ]
        found.append(cost_of(extract(classes, [6, 7], [0] * 8), [6, 7]))
        best.append(min(cost_of(options, [6, 7]) for options in product(*classes)))
        assert best[-1] <= found[-1] <= cost_of([options[0] for options in classes], [6, 7])
    assert sum(found) < 1.03 * sum(best)
    assert np.mean(np.equal(found, best)) > 0.85
