from collections import namedtuple
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import meganeura as mn
from meganeura import nn
from tests.support import GPU

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def typed_graph():
    g = mn.Graph()
    g.output("x", g.input("x", (2,)))
    g.output("n", g.input("n", (2,), "int32"))
    return g


def test_graph_takes_inputs_by_name_or_position(device):
    g = mn.Graph()
    g.output("y", g.input("x", (2, 3)) * g.parameter("w", [1, 2, 3]) + g.input("self", ()))
    program = mn.compile(g, device)
    for result in program(self=1, x=X), program(X, 1), program(X, self=1):
        assert list(result) == ["y"]
        assert_array_equal(result["y"], X * [1, 2, 3] + 1)


def test_graph_that_grows_is_compiled_again():
    g = mn.Graph()
    x = g.input("x", (2, 3))
    g.output("double", x * 2)
    program = mn.compile(g, "reference")
    g.output("triple", x * 3)
    assert_array_equal(program(x=X)["triple"], X * 3)


def test_results_keep_the_structure_of_the_function():
    Pair = namedtuple("Pair", "low high")

    def function(x):
        return {"pair": Pair(x.min(), x.max()), "list": [x, (x > 2,), None], "empty": (), 7: mn.argmax(x)}

    result = mn.compile(function, "reference")(X)
    assert list(result) == ["pair", "list", "empty", 7]
    assert (result["pair"].low, result["pair"].high, result["empty"], result[7]) == (0, 5, (), 5)
    assert [type(item) for item in result["list"]] == [np.ndarray, tuple, type(None)]
    assert_array_equal(result["list"][1][0], X > 2)


def test_results_whose_paths_read_alike_stay_apart():
    result = mn.compile(lambda x: {"a.b": x, "a": {"b": x + 1}, 0: x + 2, "0": x + 3}, "reference")(1)
    assert result == {"a.b": 1, "a": {"b": 2}, 0: 3, "0": 4}


def test_traced_once_for_each_set_of_shapes_and_types():
    traces = []

    def function(x):
        traces.append((x.shape, x.dtype))
        return x + x

    program = mn.compile(function, "reference")
    for x in X, X.T, X + 1, X.astype(np.float64), X.astype(np.int64), X.T, X.astype(np.uint8):
        assert_array_equal(program(x), 2 * x)
    assert traces == [((2, 3), "float32"), ((3, 2), "float32"), ((2, 3), "int32")]


def test_keyword_arguments():
    program = mn.compile(lambda a, b=10, *, c=100: a + 2 * b + 3 * c, "reference")
    assert [program(1), program(1, c=1), program(1, b=1), program(c=1, b=2, a=3)] == [321, 24, 303, 10]


def test_current_parameters_are_seen_on_every_device():
    layer = nn.Linear(3, 2)
    programs = [mn.compile(layer, device) for device in ("cpu", GPU, "reference")]
    trainers = [mn.Trainer(layer, mn.mse_loss, mn.SGD(0.01), device) for device in ("cpu", GPU, "reference")]
    w, b = (value.astype(np.float64) for value in layer.state_dict().values())
    for turn, trainer in enumerate([*trainers, trainers[1], trainers[0], trainers[0]]):
        if turn == 4:
            w, b = np.ones((2, 3)), np.zeros(2)
            layer.load_state_dict({"weight": w, "bias": b})
        trainer.step(X, np.zeros((2, 2)))
        g = (X @ w.T + b) / 2
        w, b = w - 0.01 * g.T @ X, b - 0.01 * g.sum(0)
        for program in programs:
            assert_allclose(program(X), X @ w.T + b, rtol=1e-5, atol=1e-6)


def test_inputs_constants_and_repeats_as_outputs(device, optimize):
    w = nn.Parameter([1.0, 2.0])

    def function(x):
        y = x + 1
        return x, x.T, y, y, w, 2.5, np.array([1, 2, 3]), True

    program = mn.compile(function, device, optimize)
    first = program(X)
    expected = X, X.T, X + 1, X + 1, np.float32([1, 2]), np.float32(2.5), np.int32([1, 2, 3]), np.True_
    for array in program(X + 10):
        array[...] = 0  # the arrays are the caller's own
    for results in first, program(X):
        for result, wanted in zip(results, expected, strict=True):
            assert_array_equal(result, wanted, strict=True)
    assert not np.shares_memory(first[2], first[3])
    assert not np.shares_memory(first[0], X)


def test_any_array_like_comes_in_as_one_of_three_types(device):
    program = mn.compile(lambda x: x, device)
    read_only = np.broadcast_to(np.float32(2), (2, 3))
    for x in X.astype(np.float64), X.astype(np.float16), X.astype(">f4"), X.tolist(), X[::-1, ::-1], read_only:
        assert_array_equal(program(x), np.float32(x), strict=True)
    assert_array_equal(program(np.asfortranarray(X)), X, strict=True)
    for x in X.astype(np.uint8), X.astype(np.uint64), [[-(2**31), 0, 1], [2, 3, 2**31 - 1]]:
        assert_array_equal(program(x), np.int32(x), strict=True)
    assert_array_equal(program(X > 2), X > 2, strict=True)


def test_graph_inputs_are_cast_to_their_declared_types():
    result = mn.compile(typed_graph(), "cpu")(x=np.uint8([1, 255]), n=[True, False])
    assert_array_equal(result["x"], np.float32([1, 255]), strict=True)
    assert_array_equal(result["n"], np.int32([1, 0]), strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [1, 2], "n": [1.0, 2.0]}, "input 'n' must be int32.*float64"),
        ({"x": [1, 2], "n": [1, 2**31]}, "input 'n' holds 2147483648"),
        ({"x": [1, 1e39], "n": [1, 2]}, "input 'x'.*does not fit in float32"),
        ({"x": [1, 2, 3], "n": [1, 2]}, r"input 'x' must have shape \(2,\), not \(3,\)"),
        ({"x": ["a", "b"], "n": [1, 2]}, "input 'x' must hold floats"),
        ({"x": [1j, 2], "n": [1, 2]}, "complex"),
        ({"x": [[1], [2, 3]], "n": [1, 2]}, "input 'x' is not a rectangular array"),
        ({"x": [1, 2]}, "inputs are 'x', 'n', but it got 'x'"),
        ({"x": [1, 2], "n": [1, 2], "m": 1}, "got 'x', 'n', 'm'"),
    ],
)
def test_bad_graph_inputs(inputs, message):
    with pytest.raises(mn.Error, match=message):
        mn.compile(typed_graph(), "reference")(**inputs)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mn.compile(X, "reference"), "Graph, a module or a function"),
        (lambda: mn.compile(nn.ReLU, "reference")(X), "ReLU is a class"),
        (lambda: mn.compile(mn.Graph(), "reference"), "nothing to compute"),
        (lambda: mn.compile(lambda x: None, "reference")(X), "nothing to compute"),
        (lambda: mn.compile(mn.relu, "tpu"), "unknown device 'tpu'"),
        (lambda: mn.compile(mn.relu, "reference", seed=0.5), "seed must be an integer"),
        (lambda: mn.compile(mn.relu, "reference")([2**40]), "does not fit in int32"),
        (lambda: mn.compile(mn.relu, "reference")(X[:0]), r"\(0, 3\)"),
        (lambda: mn.compile(nn.ReLU(), "reference")(X, X), r"ReLU takes \(x\), but it got 2 by position"),
        (lambda: mn.compile(nn.ReLU(), "reference")(image=X), r"ReLU takes \(x\), but it got 'image'"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()


def test_a_type_error_inside_the_function_is_left_alone():
    with pytest.raises(TypeError, match="has no len"):
        mn.compile(lambda x: len(5), "reference")(X)


def test_trace_names_inputs_and_shares_the_parameters():
    layer = nn.Linear(3, 2)
    graph = mn.trace(layer, X)
    assert isinstance(graph, mn.Graph)
    assert list(graph.state_dict()) == ["weight", "bias"]
    layer.load_state_dict({"weight": np.ones((2, 3)), "bias": [0, 1]})
    assert_array_equal(mn.compile(graph, "reference")(x=X)["output"], [[3, 4], [12, 13]])

    graph = mn.trace(partial(lambda scale, a, b: {"sum": scale * (a + b)}, 2), 1.0, 2.0)
    assert mn.compile(graph, "reference")(b=3, a=4) == {"sum": 14}


def test_training_mode():
    def function(x):
        return mn.dropout(x, 0.5), int(mn.is_training())

    kept, mode = mn.compile(function, "reference")(np.ones(100))
    assert (set(kept), mode) == ({1}, 0)
    kept, mode = mn.compile(function, "reference", training=True)(np.ones(100))
    assert (set(kept), mode) == ({0, 2}, 1)
    assert not mn.is_training()


@pytest.mark.parametrize("seed", [0, -1, 2**40])
def test_draws_are_fresh_and_the_same_on_every_device(seed, device):
    def draw():
        return mn.random.uniform(8), mn.random.uniform(8)

    program, oracle = mn.compile(draw, device, seed=seed), mn.compile(draw, "reference", seed=seed)
    draws = np.array([program(), program(), mn.compile(draw, "reference", seed=seed + 2**32)()])
    assert_array_equal(draws[:2], [oracle(), oracle()])
    assert len(np.unique(draws)) == draws.size
