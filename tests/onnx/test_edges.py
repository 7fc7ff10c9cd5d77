"""Where the standard and onnxruntime disagree, and the ends of the ranges of 32 bits."""

import numpy as np
import pytest

import meganeura as mn
from meganeura.errors import UsageError
from tests.onnx.building import loaded, parse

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
