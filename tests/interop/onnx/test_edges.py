"""Where the standard and onnxruntime disagree, and the ends of the ranges of 32 bits."""

import math

import numpy as np
import pytest

import meganeura as mn
from meganeura.errors import UsageError
from tests.interop.onnx.building import loaded, parse

ROW = np.arange(1, 6, dtype=np.float32).reshape(1, 1, 5)


def run(nodes, x, folder, device="reference", opset=19, **initializers):
    kind = "float" if np.asarray(x).dtype.kind == "f" else "int64"
    model = parse(f"({kind}[] x) => ({kind}[] y) {{{nodes}}}", opset, **initializers)
    return mn.compile(loaded(model, folder), device)(x)


@pytest.mark.parametrize(
    "call",
    [
        'MaxPool<auto_pad = "VALID", ceil_mode = 1, kernel_shape = [2], strides = [2]>(x)',
        'AveragePool<auto_pad = "VALID", ceil_mode = 1, kernel_shape = [2], strides = [2]>(x)',
        'MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [1], strides = [5]>(x)',
        'AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [3], strides = [5]>(x)',
        'ConvTranspose<auto_pad = "SAME_UPPER", strides = [3]>(x, w)',
        'ConvTranspose<auto_pad = "SAME_LOWER", strides = [2], output_shape = [11]>(x, w)',
    ],
)
def test_ambiguous_windows_are_refused(call, tmp_path):
    with pytest.raises(UsageError, match=r"node 'y'.* is ambiguous"):
        run(f"y = {call}", ROW, tmp_path, w=[[[1.0, 10]]])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ('MaxPool<auto_pad = "VALID", ceil_mode = 1, kernel_shape = [3], strides = [2]>(x)', [3, 5]),
        ('MaxPool<auto_pad = "VALID", ceil_mode = 1, kernel_shape = [2], strides = [5]>(x)', [2]),
        ('AveragePool<auto_pad = "SAME_UPPER", ceil_mode = 1, kernel_shape = [1], strides = [3]>(x)', [1, 4]),
        ('MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [2], dilations = [2]>(x)', [2, 3, 4, 5, 4]),
        ('Conv<auto_pad = "SAME_UPPER", strides = [5]>(x, w)', [1]),
        (
            'ConvTranspose<auto_pad = "SAME_UPPER", strides = [2], output_padding = [1]>(x, w)',
            [1, 0, 2, 0, 3, 0, 4, 0, 5, 0],
        ),
    ],
)
def test_windows_beside_the_ambiguous(call, expected, tmp_path):
    assert run(f"y = {call}", ROW, tmp_path, w=[[[1.0]]]).tolist() == [[expected]]


@pytest.mark.parametrize(("opset", "call"), [(11, "Squeeze<axes: ints = []>(x)"), (13, "Squeeze(x, none)")])
def test_empty_axes_squeeze_nothing(opset, call, tmp_path):
    assert run(f"y = {call}", ROW, tmp_path, opset=opset, none=np.zeros(0, np.int64)).shape == ROW.shape


@pytest.mark.parametrize(("op", "function", "slope"), [("Sinh", np.sinh, np.cosh), ("Cosh", np.cosh, np.sinh)])
def test_hyperbolic_functions_over_their_range(op, function, slope, tmp_path):
    module = loaded(parse(f"(float[?] x) => (float[] y) {{y = {op}(x)}}"), tmp_path)
    program = mn.compile(lambda x: (module(x), *mn.grad(module(x).sum(), x)), "cpu")
    x = np.array([0, 1e-30, 1e-10, 1e-4, 0.3, 1, 20, 88, 88.8, 89.41, 89.5, 200, np.inf, np.nan], np.float32)
    x = np.concatenate([x, -x])
    y, gradient = program(x)
    with np.errstate(over="ignore"):
        expected, slopes = (f(x.astype(float)).astype(np.float32) for f in (function, slope))
    np.testing.assert_allclose(y, expected, rtol=5e-7)
    usual = np.abs(x) < 88.5
    np.testing.assert_allclose(gradient[usual], slopes[usual], rtol=5e-7)


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(
    ("call", "x", "expected"),
    [
        ("ReduceL2({})", [30000, -40000], [50000]),
        ("ReduceL2({})", [0, 0], [0]),
        ("ReduceMean({})", [2**31 - 1, 2**31 - 3], [2**31 - 2]),
        ("ReduceMean({})", [-(2**31), 1 - 2**31], [1 - 2**31]),
        ("ReduceLogSum({})", [2**30] * 3, [21]),
        ("ReduceSum({})", [2**31 - 1, 2**31 - 1, -(2**31)], [2**31 - 2]),
        ("ReduceSumSquare({})", [46339, 1], [46339**2 + 1]),
        ("ReduceProd({})", [2**20, 2**20, 0], [0]),
        ("Pow({}, powers)", [46339, -3, 10, 2], [46339**2, -(3**19), 3, 0]),
        ("Mod<fmod = 1>({}, divisors)", [-(2**31), 9, -14], [-2, 2, -14]),
        ("Min({}, most)", [2**31 - 1, -4], [2**31 - 1, -4]),
        ("Max(least, {})", [-(2**31), 4], [-(2**31), 4]),
        ("Clip({}, least, most)", [-(2**31), 2**31 - 1], [-(2**31), 2**31 - 1]),
    ],
)
def test_integer_results_that_fit(call, x, expected, known, tmp_path):
    stored = {"powers": [2, 19, 0.5, -1], "divisors": [7, -7, -(2**31)], "most": 2**63 - 1, "least": -(2**63)}
    assert run("y = " + call.format("c" if known else "x"), x, tmp_path, c=x, **stored).tolist() == expected


def test_integers_lose_no_digits_to_float32(tmp_path, rng):
    nodes = "n = ReduceL2(x, one)  m = ReduceMean(large, one)  p = Pow(base, two)  y = Concat<axis = 1>(n, m, p)"
    nodes = f"large = Mul(x, scale)  base = Mod(x, limit)  {nodes}"
    # The first two norms lie just below a whole number.
    x = np.array([[500000, 1000, 0], [980000, 1400, 0], *rng.integers(-500000, 500000, (200, 3))])
    y = run(nodes, x, tmp_path, "cpu", one=[1], two=2.0, scale=2001, limit=46340)
    assert y[:, 0].tolist() == [math.isqrt(n) for n in (x * x).sum(1)]
    np.testing.assert_array_equal(y[:, 1], (x * 2001).mean(1).astype(int))
    np.testing.assert_array_equal(y[:, 2:], (x % 46340) ** 2)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("CumSum(twice, zero)", [2**30, 2**31]),
        ("MatMul(c, c)", 25 * 2**56),
        ('ScatterElements<reduction = "add">(twice, zeros, twice)', [3 * 2**30, 2**30]),
        ("ReduceL2(wide)", [5 * 2**40]),
        ("ReduceMean(wide)", [7 * 2**39]),
        ("Cast<to = 6>(odd)", 5),
    ],
)
def test_known_integers_have_64_bits(call, expected, tmp_path):
    stored = {"c": [3 * 2**28, 2**30], "twice": [2**30] * 2, "wide": [3 * 2**40, 2**42], "odd": 2**40 + 5}
    nodes = f"r = {call}  s = Cast<to = 7>(r)  y = Sub(s, expected)"
    assert not run(nodes, [0], tmp_path, zero=0, zeros=[0, 0], expected=expected, **stored).any()


@pytest.mark.parametrize(
    ("nodes", "where"),
    [
        ("y = MatMul(c, c)", "output 'y'"),
        ("p = ReduceProd(c)  y = Add(x, p)", "Add node 'y'"),
        ("p = ReduceSumSquare(c)  y = Max(x, p)", "Max node 'y'"),
    ],
)
def test_known_integers_that_do_not_fit_are_refused(nodes, where, tmp_path):
    with pytest.raises(UsageError, match=f"{where}.* does not fit in int32"):
        run(nodes, [0], tmp_path, c=[2**20, 2**20])
