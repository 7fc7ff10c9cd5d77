"""The loaded module: its inputs and outputs, its weights, and what is refused."""

import copy
import json

import numpy as np
import onnx
import pytest

import meganeura as mn
from tests.interop.onnx.building import loaded, parse, run_onnxruntime
from tests.support import assert_close

TWO = """(float[batch, 3] a, int64[batch, ?] b) => (float[batch, 3] twice, int64[batch, ?] same) {
    twice = Add(a, a)  same = Identity(b)}"""


def run(module, *args, **kwargs):
    return mn.compile(module, "reference")(*args, **kwargs)


def test_dumps_name_the_inputs_as_the_file_does(tmp_path):
    program = mn.compile(loaded(parse(TWO), tmp_path), "reference")
    program(np.ones((1, 3)), np.ones((1, 2), int))
    assert [node.attrs[0] for node in program._last.stages.traced.inputs] == ["a", "b"]
    assert "argument" not in program.dump(stage="traced")


def test_inputs_and_outputs(tmp_path):
    module = loaded(parse(TWO), tmp_path)
    for batch in (1, 4):
        a, b = np.ones((batch, 3), int), np.ones((batch, 2), bool)
        for result in (run(module, a, b), run(module, a, b=b), run(copy.deepcopy(module), b=b, a=a)):
            assert list(result) == ["twice", "same"] and (result["twice"] == 2).all()
            assert (result["twice"].dtype.kind, result["same"].dtype) == ("f", np.int32)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((2, 4)), np.ones((2, 5), int), r"'a' must have shape \('batch', 3\), not \(2, 4\)"),
        (np.ones(3), np.ones((2, 5), int), r"'a' must have shape \('batch', 3\), not \(3,\)"),
        (np.ones((2, 3)), np.ones((4, 5), int), "'batch' is 2 in input 'a', but 4 in input 'b'"),
        (np.ones((2, 3)), np.ones((2, 5)), "'b' must be int32, but holds floats"),
    ],
)
def test_inputs_that_do_not_fit(a, b, message, tmp_path):
    with pytest.raises(mn.Error, match=message):
        run(loaded(parse(TWO), tmp_path), a, b)


@pytest.mark.parametrize(("count", "names"), [(1, ""), (3, ""), (1, "a"), (1, "c"), (2, "b")])
def test_the_wrong_inputs(count, names, tmp_path):
    with pytest.raises(mn.Error, match="the model's inputs are 'a', 'b', but it got"):
        run(loaded(parse(TWO), tmp_path), *[1] * count, **dict.fromkeys(names, 1))


def test_an_error_while_tracing_names_the_node(tmp_path):
    module = loaded(parse("(float[n] x) => (float[2, 3] y) {[fold] y = Reshape(x, s)}", s=[2, 3]), tmp_path)
    with pytest.raises(mn.Error, match=r"Reshape node 'fold'.*7 elements do not make shape \(2, 3\)"):
        run(module, np.ones(7))
    module = loaded(parse("(float[n] x) => (float[] y) {y = ConstantOfShape(s)}", s=[2**20, 2**20]), tmp_path)
    with pytest.raises(mn.Error, match=r"ConstantOfShape node 'y'.*would have shape"):
        run(module, np.ones(7))


def test_one_error_lists_all_that_is_missing(tmp_path):
    text = """(float[2, 2] x, int64[2] shape, string[2] words, float16[2] half, bool go) => (float[] y) {
        a = Det(x)  b = Unique(a)  c = other.Thing(b)  d = local.F(c)  e = Reshape(d, shape)  f = Cast<to = 17>(e)
        g = Resize<mode = "area", extrapolation_value = 3.0>(f, , x)  h = Relu(half)  i = Unique(g)
        y = Loop(, go, i) <body = body (int64 n, bool on, float[] v) => (bool on, float[] w) {w = Multinomial(v)}>}
        <domain: "local", opset_import: ["": 18]> F (a) => (b) {b = NonZero(a)}"""
    with pytest.raises(mn.Error) as error:
        loaded(parse(text), tmp_path)
    assert str(error.value).partition("not supported: ")[2].split("; ") == [
        "Cast with to='float8e4m3fn'",
        "Loop whose 'condition' depends on the values of an input",
        "Reshape whose 'shape' depends on the values of an input",
        "Resize whose 'scales' depends on the values of an input",
        "Resize with extrapolation_value=3.0",
        "Resize with mode='area'",
        *(f"the op {op!r}" for op in ["Det", "Multinomial", "NonZero", "Unique", "other.Thing"]),
        "the type float16",
        "the type string",
    ]


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (10, "y = Relu(x)", "opset 10"),
        (99, "y = Relu(x)", "opset 99"),
        (13, "y = Gelu(x)", "opset 13 has no op Gelu"),
        (18, "y = Relu<alpha = 1.0>(x)", "Relu has no attribute 'alpha'"),
        (18, "y = ReduceMean<axes = [0]>(x)", "at opset 18, ReduceMean has no attribute 'axes'"),
        (18, "y = Softmax<axis = 1.0>(x)", "another type of 'axis'"),
        (18, "y = Concat(x, x)", "needs the attribute 'axis'"),
        (18, "y = Add(x)", "cannot take 1 inputs"),
        (18, "y = Add(x, z)  z = Relu(y)", "'z' is used before anything defines it"),
        (18, "z = Relu(x)", "'y' is used before anything defines it"),
        (18, "y = local.F(x)", "nest more than 64 deep"),
    ],
)
def test_invalid_models(opset, nodes, message, tmp_path):
    endless = '<domain: "local", opset_import: ["": 18, "local": 1]> F (a) => (b) {b = local.F(a)}'
    with pytest.raises(mn.Error, match=message):
        loaded(parse(f"(float[2] x) => (float[2] y) {{{nodes}}} {endless}", opset), tmp_path)


def test_which_tensors_are_trained(tmp_path, rng):
    text = """(int64[n, 4] ids) => (float[n, 4, 1] y) {
        e = Gather(table, ids)  p = Add(e, places)  b = BatchNormalization(p, gain, shift, mean, variance)
        l = LayerNormalization<axis = 1>(b, gains)  m = Add(l, mask)  k = Mul(m, keep)  on = Less(limits, k)
        w = Where(on, k, l)  s = Pow(w, powers)  t = Add(s, epsilon)
        at = Cast<to = 1>(count)  angles = Mul(at, frequencies)  wave = Cos(angles)  r = Mul(t, wave)
        z = Resize(r, , scales)  half = Mul(z, one)  d = MatMul(half, column)  y = Add(d, bias)}"""
    decayed = {"table": (9, 6), "places": (1, 4, 6), "column": (6, 1)}
    exempt = {"gain": (4,), "shift": (4,), "gains": (4, 6), "bias": (1,)}
    shapes = {**decayed, **exempt, "mean": 4, "variance": 4, "powers": 6, "epsilon": (), "frequencies": 6, "one": 1}
    values = {name: rng.uniform(1, 2, shape) for name, shape in {**shapes, "limits": 6, "unused": 5}.items()}
    others = {"mask": np.triu(np.full((4, 6), -1e4), 1), "count": np.arange(4)[:, None], "scales": np.ones(3)}
    module = loaded(parse(text, **values, **others, keep=np.tri(4, 6)), tmp_path)
    decays = {name: parameter._variable.decay for name, parameter in module.named_parameters()}
    assert decays == {**dict.fromkeys(decayed, True), **dict.fromkeys(exempt, False)}
    assert module.state_dict().keys() - decays.keys() == {"mean", "variance"}


def test_a_weight_used_twice_is_tied(tmp_path):
    text = "(int64[1] i) => (float[1, 2] y) {row = Gather(w, i)  same = Identity(w)  y = Gemm<transB = 1>(row, same)}"
    module = loaded(parse(text, w=[[1.0, 2], [3, 4]]), tmp_path)
    mn.Trainer(lambda i: module(i).sum(), optimizer=mn.SGD(1.0), device="reference").step([0])
    assert {name: x.tolist() for name, x in module.state_dict().items()} == {"w": [[-4, -6], [2, 2]]}


def test_narrow_types_that_are_cast(tmp_path):
    text = """(uint8[n, 2] x) => (float[n, 2] y) {
        f = Cast<to = 1>(x)  g = Cast<to = 1>(half)  h = CastLike(brain, f)  p = MatMul(f, g)  y = Add(p, h)}"""
    model = parse(text, half=np.float16([[1, 2], [0.5, 4]]))
    model.graph.initializer.add(name="brain", dims=[2], data_type=onnx.TensorProto.BFLOAT16, raw_data=b"\x80?\x20\xc0")
    module = loaded(model, tmp_path)
    assert run(module, np.uint8([[200, 2]])).tolist() == [[202, 405.5]] and len(module.parameters()) == 2


def test_a_table_costs_what_an_embedding_does(tmp_path, rng):
    """But for one pass over the ids, which wraps the negative ones."""
    table = rng.normal(size=(1000, 64))
    module = loaded(parse("(int64[n] ids) => (float[n, 64] y) {y = Gather(w, ids)}", w=table), tmp_path)
    assert_close(run(module, [-1, 3]), table[[-1, 3]])
    with pytest.raises(mn.Error, match=r"Gather: input .* holds 1000"):
        run(module, [1000])
    ours, layer = (mn.Trainer(x, mn.mse_loss, device="cpu") for x in (module, mn.nn.Embedding(1000, 64)))
    for trainer in (ours, layer):
        trainer.step(np.arange(32), np.ones((32, 64)))
    assert ours.report.dispatches <= layer.report.dispatches + 1
    assert ours.report.peak_bytes <= layer.report.peak_bytes + 32 * 4  # the wrapped ids


def test_names_stay_text(tmp_path):
    name = 'a"b</script>*/ (x)\n{{7*7}}'
    model = parse("(float[n, 2] x) => (float[n, 2] y, float[n, 2] x) {y = MatMul(x, w)}", w=np.eye(2))
    graph, node = model.graph, model.graph.node[0]
    graph.initializer[0].name = node.input[1] = node.name = name
    graph.output[0].name = node.output[0] = name + "'"
    graph.input[0].name = graph.output[1].name = node.input[0] = "self"
    module = loaded(model, tmp_path)
    program = mn.compile(module, "cpu")
    assert program(self=[[1.0, 2]])[name + "'"].tolist() == [[1, 2]] and list(module.state_dict()) == [name]
    assert repr(name) in program.dump() and json.loads(program.dump("json"))
    assert "b</script>" not in program.dump("html") and "script" not in program.dump(stage="source")


def test_a_deep_graph(tmp_path):
    nodes = " ".join(f"v{i + 1} = Add(v{i}, one)" for i in range(3000))
    assert run(loaded(parse(f"(float v0) => (float v3000) {{{nodes}}}", one=1.0), tmp_path), 0.0) == 3000


def test_functions(tmp_path, rng):
    text = """(float[2, 3] x) => (float[2, 3] y) {t = local.Outer<slope = 0.5>(x, w)  y = local.Outer(t, w)}
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <slope: float = 0.25> (x, w) => (y) {
            t = MatMul(x, w)  u = local.Inner<a: float = @slope>(t)  y = local.Inner(u, t)}
        <domain: "local", opset_import: ["": 18]> Inner <a> (x, low) => (y) {
            t = LeakyRelu<alpha: float = @a>(x)  y = Clip(t, low)}"""
    x, w = rng.normal(size=(2, 3)), rng.normal(size=(3, 3))
    expected = x
    for slope in (0.5, 0.25):
        t = expected @ w
        expected = np.maximum(np.where(t > 0, t, t * slope * 0.01), t)
    module = loaded(parse(text, w=w), tmp_path)
    assert len(module.parameters()) == 1
    assert_close(run(module, x), expected)


@pytest.mark.parametrize(("cut", "split"), [("(x, s)", 2), ("(x, s)", [1, 4]), ("(x)", 0)])
@pytest.mark.parametrize("keepdims", [0, 1])
def test_a_piece_of_a_sequence(cut, split, keepdims, tmp_path, rng):
    nodes = f"parts = SplitToSequence<axis = 1, keepdims = {keepdims}>{cut}  y = SequenceAt(parts, at)"
    model, x = parse(f"(float[2, 5] x) => (float[] y) {{{nodes}}}", s=split, at=-1), rng.random((2, 5), np.float32)
    expected = x[:, 1:] if split == [1, 4] else x[:, 4:]
    assert_close(run(loaded(model, tmp_path), x), expected if keepdims or split else expected[:, 0])
    with pytest.raises(mn.Error, match="the type sequence"):
        loaded(parse("(float[2] x) => (float[] y) {parts = SplitToSequence(x)  y = Identity(parts)}"), tmp_path)


def test_a_branch_on_a_shape(tmp_path):
    text = """(float[n, 2] x) => (float[] y) {
        n = Shape<end = 1>(x)  single = Equal(n, one)
        y = If(single) <then_branch = a () => (float[] t) {t = Squeeze(x, zero)},
                        else_branch = b () => (float[] t) {t = Mul(x, w)}>}"""
    model = parse(text, one=[1], zero=[0], w=[2.0, 3])
    for x in (np.ones((1, 2), np.float32), np.ones((3, 2), np.float32)):
        assert_close(run(loaded(model, tmp_path), x), run_onnxruntime(model, x)[0])
