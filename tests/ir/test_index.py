"""Simplified indices must equal plain integer arithmetic everywhere in their variables' ranges."""

import numpy as np
import pytest

from meganeura.ir.index import Index, ravel, unravel


def value_of(index, variables):
    total = np.zeros_like(variables["a"]) + index.offset
    for atom, factor in index.terms.items():
        if atom.kind == "var":
            part = variables[atom.name]
        else:
            inner = value_of(atom.of, variables)
            assert atom.kind == "clamp" or inner.min() >= 0, "C and WGSL would round a negative numerator up"
            part = {"div": inner // atom.by, "mod": inner % atom.by, "clamp": inner.clip(0, atom.by - 1)}[atom.kind]
        assert 0 <= part.min() <= part.max() <= atom.high
        total = total + factor * part
    return total


@pytest.mark.parametrize("seed", range(10))
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    numbers = [1, 2, 3, 4, 6, 8, 12, 16, 24, 7]
    for _ in range(60):
        extents = rng.choice(numbers, 3).tolist()
        variables = dict(zip("abc", np.indices(extents)))
        pool = [(Index.var(name, n), variables[name]) for name, n in zip("abc", extents)]
        for _ in range(12):
            (x, x_value), (y, y_value) = (pool[i] for i in rng.integers(max(0, len(pool) - 4), len(pool), 2))
            n, offset = int(rng.choice(numbers)), int(rng.integers(-9, 9))
            safe, tests = x.within(n)
            inside = np.all([np.ones_like(x_value), *(value_of(test, variables) >= 0 for test in tests)], axis=0)
            assert (inside == ((x_value >= 0) & (x_value < n))).all()
            safe_value = value_of(safe, variables)
            assert (safe_value[inside] == x_value[inside]).all() and 0 <= safe_value.min() <= safe_value.max() < n
            choices = [
                (x * n + y, x_value * n + y_value),
                (x - y + offset, x_value - y_value + offset),
                (x // n, x_value // n),
                (x % n, x_value % n),
                (x // n * n + x % n, x_value),
                (safe, safe_value),
            ]
            index, expected = choices[rng.integers(len(choices))]
            np.testing.assert_array_equal(value_of(index, variables), expected)
            assert index.low <= expected.min() and expected.max() <= index.high
            pool.append((index, expected))


def test_a_reshape_and_back_leaves_no_division():
    i = Index.var("i", 360)
    assert ravel(unravel(i, (3, 4, 5, 6)), (3, 4, 5, 6)) == i


def test_lanes_stay_contiguous_through_division_and_padding():
    index = Index.var("j", 48) * 8 + Index.var("lane", 8)
    row, column = unravel(index, (4, 96))
    safe, tests = (column - 32).within(32)
    assert [x.stride_in("lane") for x in (row, column, safe, *tests)] == [0, 1, 1, 0, 0]
    assert (index % 12).stride_in("lane") is None
