"""What the node tests leave out, against onnxruntime: older opsets, shape arithmetic, and windows in every form."""

import numpy as np
import pytest

import meganeura as mn
from tests.interop.onnx.building import loaded, parse, run_onnxruntime
from tests.support import assert_close

MOST, LEAST = 2**63 - 1, -(2**63)
NOTHING = np.zeros(0, np.int64)


def check(nodes, opset, shape, folder, rng, kind="float", **initializers):
    model = parse(f"(float[{','.join('?' * len(shape))}] x) => ({kind}[] y) {{{nodes}}}", opset, **initializers)
    x = rng.normal(size=shape).astype(np.float32)
    assert_close(mn.compile(loaded(model, folder), "reference")(x), run_onnxruntime(model, x)[0])


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax(x)"),
        (12, "y = LogSoftmax<axis = -2>(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (11, "u = Unsqueeze<axes = [-1, 1]>(x)  y = Squeeze<axes = [1]>(u)"),
        (11, "a, y = Split<axis = 2, split = [1, 3]>(x)"),
        (13, "a, y = Split<axis = 2>(x)"),
        (12, "y = ReduceSum<axes = [0, -1], keepdims = 0>(x)"),
        (17, "y = ReduceMean<axes = [1]>(x)"),
        (17, "y = ReduceMax(x)"),
        (11, "y = Dropout<ratio = 0.9>(x)"),
        (13, "y = BatchNormalization<epsilon = 0.1>(x, three, three, three, three)"),
        (21, "y = GroupNormalization<num_groups = 1>(x, three, three)"),
        (11, 'y = Resize<mode = "linear">(x, none, none, sizes)'),
    ],
)
def test_opsets(opset, nodes, tmp_path, rng):
    check(nodes, opset, (2, 3, 4), tmp_path, rng, three=[1.0, 2, 3], none=np.zeros(0), sizes=[2, 5, 7])


def test_group_norm_had_a_gain_for_each_group(tmp_path, rng):
    text = "(float[2, 4, 3] x) => (float[] y) {y = GroupNormalization<num_groups = 2>(x, g, g)}"
    x, each = rng.normal(size=(2, 4, 3)), np.array([2.0, 2, 3, 3])
    old, new = (loaded(parse(text, opset, g=g), tmp_path) for opset, g in [(18, each[::2]), (21, each)])
    assert_close(mn.compile(old, "reference")(x), mn.compile(new, "reference")(x))


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(1, MOST, 1), (-1, LEAST, -1), (MOST, LEAST, -2), (LEAST, MOST, 3), (-9, LEAST, -1), (0, MOST, MOST), (3, 0, -1)],
)
def test_slices(start, end, step, tmp_path, rng):
    nodes = "far = Add(end, zero)  y = Slice(x, start, far, zero, step)"
    check(nodes, 18, (5, 2), tmp_path, rng, start=[start], end=[end], step=[step], zero=[0])


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape<start = 2>(x)  t = Concat<axis = 0>(s, minus)  y = Reshape(x, t)",
        "s = Shape<start = 2>(x)  p = ReduceProd(s)  t = Concat<axis = 0>(minus, p)  y = Reshape(x, t)",
        "r = ReduceSum(x)  y = Reshape(r, nothing)",
        "c = ConstantOfShape<value = float[1] {2}>(nothing)  y = Mul(x, c)",
        "e = Expand(x, nothing)  y = ReduceSum<noop_with_empty_axes = 1>(e, nothing)",
        "e = Slice(x, most, most)  y = Concat<axis = 0>(e, x, e)",
        "s = Shape<end = 1>(x)  m = Min(most, s)  d = Div(most, some)  e = Mod(d, m)  y = Gather(x, e)",
        "s = Shape<end = 1>(x)  n = Neg(some)  d = Div(n, s)  y = Gather(x, d)",
    ],
)
def test_shape_arithmetic(nodes, tmp_path, rng):
    check(nodes, 18, (10, 3), tmp_path, rng, nothing=NOTHING, minus=[-1], most=[MOST], some=[17])


@pytest.mark.parametrize("indices", [2, [-1], [0, 2, 4], [3, 2, 1], [[1, 1], [2, 2]], [1, 1, 2], [0, 1, 0], [4, 4, 4]])
def test_constant_indices(indices, tmp_path, rng):
    check("y = Gather<axis = 1>(x, i)", 18, (2, 5, 3), tmp_path, rng, i=indices)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [[0, 2, 1, 3], [1, -1, 0, 2]])
def test_pads(mode, pads, tmp_path, rng):
    check(f'y = Pad<mode = "{mode}">(x, pads)', 19, (3, 5), tmp_path, rng, pads=pads)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_windows(op, rank, tmp_path, rng):
    for _ in range(12):
        size, padding = rng.integers(2, 4, rank), rng.choice(["pads", "pads", "SAME_UPPER", "SAME_LOWER", "VALID"])
        given = {"kernel_shape": size.tolist(), "strides": rng.integers(1, size + 1).tolist()}
        if padding == "pads":
            given.update(pads=rng.integers(0, np.tile(size, 2)).tolist(), dilations=rng.integers(1, 3, rank).tolist())
        else:
            given["auto_pad"] = f'"{padding}"'
        weights = {}
        if "Conv" in op:
            given["group"] = groups = rng.choice([1, 2, 4])
            weights = {"w": rng.normal(size=(4, 4 // groups, *size)), "b": rng.normal(size=4)}
        elif padding == "pads":
            given["ceil_mode"] = rng.integers(2)
        if op == "AveragePool":
            given["count_include_pad"] = rng.integers(2)
        if op == "ConvTranspose" and padding == "pads":
            given["output_padding"] = rng.integers(0, given["strides"]).tolist()
        call = f"{op}<{', '.join(f'{name} = {value}' for name, value in given.items())}>({', '.join(['x', *weights])})"
        shape = (2, 4, *rng.integers(5, 9, rank))
        check(f"y = {call}", 19, shape, tmp_path, rng, **weights)
        if op == "MaxPool":
            check(f"m, y = {call}", 19, shape, tmp_path, rng, "int64")


@pytest.mark.parametrize("mode", ['"nearest", nearest_mode = "floor"', '"nearest"', '"linear"', '"cubic"'])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
def test_resizing(mode, coordinates, tmp_path, rng):
    call = f'y = Resize<mode = {mode}, coordinate_transformation_mode = "{coordinates}">'
    for scales in ([1.0, 1, 2, 3], [1, 1, 0.7, 1.6]):
        check(call + "(x, , scales)", 19, (2, 3, 10, 5), tmp_path, rng, scales=scales)
    check(call + "(x, , , sizes)", 19, (2, 3, 10, 5), tmp_path, rng, sizes=[2, 3, 7, 8])


@pytest.mark.parametrize("op", ["Elu", "Selu", "Celu", "Softplus", "Mish", "ReduceL2"])
def test_gradients_stay_finite(op, tmp_path):
    module = loaded(parse(f"(float[1] x) => (float[1] y) {{y = {op}(x)}}"), tmp_path)
    gradient = mn.compile(lambda x: mn.grad(module(x), x)[0], "reference")
    assert np.isfinite([gradient([x]) for x in (-1000.0, 0.0, 1000.0)]).all()


@pytest.mark.parametrize("op", ["Floor", "Ceil", "Round", "Sign", "Celu<alpha = -2.0>", "Celu<alpha = 0.5>"])
def test_halves_and_extremes(op, tmp_path):
    model = parse(f"(float[?] x) => (float[] y) {{y = {op}(x)}}")
    x = np.array([np.inf, -1e-9, 0, 0.5, -0.5, 1.5, 2.5, -0.49999997, -7.2, 3e9], np.float32)
    actual = mn.compile(loaded(model, tmp_path), "reference")(x)
    np.testing.assert_allclose(actual, run_onnxruntime(model, x)[0], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("op", "index"), [("Floor", 2), ("Ceil", 3), ("Round", 2)])
def test_rounding_on_the_host_has_64_bits(op, index, tmp_path):
    nodes = f"d = Cast<to = 11>(big)  e = Add(d, d)  h = Cast<to = 11>(half)  s = Add(e, h)  r = {op}(s)  t = Sub(r, e)"
    text = f"(float[4] x) => (float[] y) {{{nodes}  i = Cast<to = 7>(t)  y = Gather(x, i)}}"
    assert mn.compile(loaded(parse(text, big=2**40, half=2.5), tmp_path), "reference")(np.arange(4.0)) == index


@pytest.mark.parametrize("output", ["y", "mean", "batch_mean"])
def test_a_batch_norm_in_training_had_five_outputs(output, tmp_path, rng):
    nodes = "y, mean, variance, batch_mean, batch_variance = BatchNormalization(x, g, b, m, v)"
    stored = {name: rng.uniform(1, 2, 3) for name in "gbmv"}
    model = parse(f"(float[2, 3, 4] x) => (float[] {output}) {{{nodes}}}", 13, **stored)
    x = rng.normal(size=(2, 3, 4)).astype(np.float32)
    assert_close(mn.compile(loaded(model, tmp_path), "reference", training=True)(x), run_onnxruntime(model, x)[0])
