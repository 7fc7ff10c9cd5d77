"""Every archetype at sizes that do not fit its vectors, tiles or loops."""

import itertools

import numpy as np
import pytest

import meganeura as mn
from tests.support import against_reference, archetypes, assert_close, assert_same_bits

SIZES = [1, 3, 127, 129]
# Each size in each place, and each pair of them in each two places.
TRIPLES = [(SIZES[i], SIZES[j], SIZES[(i + j) % 4]) for i, j in itertools.product(range(4), repeat=2)]


def some(cases, every):
    return [pytest.param(*case, marks=[pytest.mark.slow] * bool(i % every)) for i, case in enumerate(cases)]


@pytest.mark.parametrize(("m", "n", "k"), [*some(TRIPLES, 5), (300, 520, 260), (24, 16, 1100)])
@pytest.mark.slow_cases("gpu-optimized-3-3-127", "gpu-optimized-1-1-1")
def test_matmul(m, n, k, device, optimize_or_slow, rng):
    def function(a, b, at, bt, bias):
        return mn.relu(a @ b + bias), at.T @ b, a @ bt.T, at.T @ bt.T

    against_reference(
        function, [rng.normal(size=s) for s in ((m, k), (k, n), (k, m), (n, k), n)], device, optimize_or_slow
    )


@pytest.mark.parametrize(("outer", "length", "inner"), some(TRIPLES, 3))
def test_maps_and_reductions(outer, length, inner, device, optimize_or_slow, rng):
    def function(x, row):
        return x * row + x[::-1], x.sum(1), x.max(1), (x > 0).sum(2), x.min(2), mn.softmax(x), x.mean()

    against_reference(
        function, [rng.normal(1, size=(outer, length, inner)), rng.normal(size=inner)], device, optimize_or_slow
    )


@pytest.mark.parametrize(("rows", "width", "picks"), some(TRIPLES, 3))
def test_gather_and_scatter(rows, width, picks, device, optimize_or_slow, rng):
    def function(table, at, values):
        return table[at], mn.put(table, at, values, 0), *mn.grad((table[at] * values).sum(), [table])

    arrays = rng.normal(size=(rows, width)), rng.integers(-rows, rows, picks), rng.normal(size=(picks, width))
    against_reference(function, arrays, device, optimize_or_slow)


@pytest.mark.parametrize(("queries", "keys", "width"), [*some(TRIPLES, 7), (40, 40, 128)])
@pytest.mark.slow_cases("gpu-optimized-40-40-128")
def test_attention(queries, keys, width, device, optimize_or_slow, rng):
    def function(q, k, v, g):
        y = mn.attention(q, k, v, causal=queries > 1)
        # With one key, the gradients of q and k are zero less rounding.
        return y, *(x + 1 for x in mn.grad((y * g).sum(), [q, k, v]))

    shapes = (1, 2, queries, width), (1, 1, keys, width), (1, 1, keys, 5), (1, 2, queries, 5)
    against_reference(function, [rng.normal(size=shape) for shape in shapes], device, optimize_or_slow)


@pytest.mark.parametrize(("queries", "keys", "width"), some([(1, 131, 20), (2, 5, 3), (4, 192, 16), (37, 150, 8)], 3))
@pytest.mark.slow_cases("37-150")
def test_attention_to_a_cache_that_is_partly_filled(queries, keys, width, device, rng):
    def function(q, k, v, bias, mask):
        y = mn.attention(q, k, v, mask=mask, bias=bias)
        return y, mn.attention(q, k, v, causal=True, window=3), *mn.grad((y * y).sum(), [q, k, v])

    shapes = (3, 2, queries, width), (3, 1, keys, width), (3, 1, keys, 11), (2, queries, keys)
    mask = np.zeros((3, 1, queries, keys), bool)  # the last sequence sees nothing
    mask[0, ..., : keys // 2], mask[1, :, -1, -2:] = True, True
    against_reference(function, [*(rng.normal(size=shape) for shape in shapes), mask], device)


def test_one_query_with_dropout_and_with_a_nan(device, rng):
    def function(q, k):
        return mn.attention(q, k, k, dropout=0.3)

    q, k = rng.normal(size=(1, 2, 1, 9)), rng.normal(size=(1, 2, 21, 9))
    q[0, 1, 0, 8] = np.nan
    assert_close(*(mn.compile(function, x, training=True)(q, k) for x in (device, "reference")))


@pytest.mark.slow
def test_large_tiles(device, rng):
    def function(q, a):
        y = mn.attention(q, q * 0.5, q, window=70)
        return y, *mn.grad((y * y).sum(), [q]), a.T @ a

    against_reference(function, [rng.normal(size=(4, 17, 130, 40)), rng.normal(size=(40, 1530))], device)


@pytest.mark.parametrize("length", [3, 32, 130, 2052])
def test_a_norm_is_written_beside_its_statistics(length, device, rng):
    def function(x):
        mean = x.mean(1, keepdims=True)
        scale = mn.rsqrt(((x - mean) ** 2).mean(1, keepdims=True) + 0.1)
        return mean, scale, (x - mean) * scale, x > mean

    assert against_reference(function, [rng.normal(size=(5, length))], device).report.launches == 1


def test_an_infinite_value_of_the_last_key_stays_infinite(device, rng):
    q, k, v = (rng.normal(size=(1, 1, n, 4)) for n in (3, 5, 5))
    v[0, 0, 4, 0] = np.inf
    against_reference(mn.attention, [q, k, v], device)


def test_products_with_a_vector(device, rng):
    def function(w, row, column):
        return row @ w, column @ w.T, w @ column, w.T @ row

    program = against_reference(function, [rng.normal(size=s) for s in ((70, 90), 70, 90)], device)
    assert "matmul" not in archetypes(program)


@pytest.mark.parametrize(("rows", "length"), [(131, 515), (1012, 70)])
def test_reductions_of_a_large_tensor_that_is_streamed(rows, length, rng):
    def function(w, x, bias):
        return mn.relu(w @ x + bias), w.max(1), (w > x).sum(1), bias @ w, w.min(0)

    arrays = [rng.normal(size=s) for s in ((rows, length), length, rows)]
    expected = against_reference(function, arrays, "cpu")(*arrays)
    assert_same_bits(mn.compile(function, "cpu", threads=5)(*arrays), expected)


def test_a_bias_that_swamps_a_whole_row_leaves_the_gradient_of_an_average(device, rng):
    def function(q, v):
        return mn.grad(mn.attention(q, q, v, bias=np.full((6, 1), -1e9)).sum(), [v])[0]

    assert_close(mn.compile(function, device)(*rng.normal(size=(2, 1, 1, 6, 4))), np.ones((1, 1, 6, 4)))


def test_sums_of_more_than_65535_terms(device, optimize_or_slow):
    n = 70001
    ones, at = np.ones(n), np.arange(n) % 3

    def function(x, at, small, large):
        scattered = mn.grad(small[at].sum() + large[at].sum(), [small, large])
        return (
            x.sum(),
            x @ x,
            mn.stack([x, x], 1).sum(0),
            scattered[0],
            scattered[1][:3],
            mn.put(small, at, mn.cumsum(x)),
        )

    results = mn.compile(function, device, optimize_or_slow)(ones, at, np.zeros(3), np.zeros(9000))
    counts = [23334, 23334, 23333]
    assert [x.tolist() for x in results] == [n, n, [n, n], counts, counts, [n - 1, n, n - 2]]


def test_a_mean_past_the_reach_of_a_serial_sum(device, optimize_or_slow):
    x = np.ones((20_000_000, 1), np.float32)
    assert_close(
        mn.compile(lambda x: mn.broadcast_to(x, (len(x), 2)).mean(0), device, optimize_or_slow)(x), [1.0, 1.0], 1e-6
    )


def test_more_workgroups_than_one_axis_holds(device, optimize_or_slow):
    rows, columns = np.arange(4099) * 4096, np.arange(4096)
    assert (
        mn.compile(lambda a, b: a[:, None] + b, device, optimize_or_slow)(rows, columns).ravel()
        == np.arange(4099 * 4096)
    ).all()


def test_constants_that_are_not_finite(device, optimize):
    def function(x):
        return [mn.where(x > 0, x, c) for c in (-np.inf, np.nan, -0.0, 3.4028235e38)] + [x.astype("int32") + -(2**31)]

    results = mn.compile(function, device, optimize)([0.0, 2.0])
    np.testing.assert_array_equal([x[0] for x in results], [-np.inf, np.nan, 0, np.finfo(np.float32).max, -(2**31)])
    assert np.signbit(results[2][0])


def test_one_tensor_in_several_roles(device, optimize, rng):
    against_reference(
        lambda x: (mn.concat([x, x]), x, y := x * 2, y, y.reshape(-1)), [rng.normal(size=(3, 5))], device, optimize
    )


def test_a_size_of_zero_is_refused(device, optimize):
    with pytest.raises(mn.Error, match=r"shape \(0, 3\)"):
        mn.compile(lambda x: x + 1, device, optimize)(np.zeros((0, 3)))
