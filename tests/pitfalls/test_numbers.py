"""A number is right or an error."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import meganeura as mn
from meganeura import nn
from meganeura.codegen import Writer
from tests.interop.onnx.building import loaded, parse
from tests.support import GPU, against_reference, archetypes

LINKS = {
    "swapped": lambda m, x: x.swapaxes(1, 2).reshape(x.shape),
    "six axes": lambda m, x: x.reshape(2, 3, 5, 7, 2, 3).transpose(5, 3, 1, 4, 2, 0).reshape(x.shape),
    "with arithmetic": lambda m, x: (m.flip(x, 1) + 1).T.reshape(x.shape),
}


@pytest.mark.parametrize("name", LINKS)
def test_the_work_on_a_chain_of_views_is_linear(name, device, optimize, monkeypatch):
    render, calls = Writer.index, iter(range(50_000))

    def counted(*args, **kwargs):
        assert next(calls, None) is not None, "too many indices are rendered"
        return render(*args, **kwargs)

    def chain(m, x, links):
        for _ in range(links):
            x = LINKS[name](m, x)
        return x

    monkeypatch.setattr(Writer, "index", counted)
    x = np.arange(1260, dtype=np.float32).reshape(6, 14, 15)
    for links in 22, 400:
        program = mn.compile(partial(chain, mn, links=links), device, optimize)
        assert_array_equal(program(x), chain(np, x, links))


IDENTITIES = {
    "[:]": lambda x: x[:],
    "[...]": lambda x: x[...],
    "[()]": lambda x: x[()],
    "+": lambda x: +x,
    ".T": lambda x: x.T,
    ".reshape": lambda x: x.reshape(-1),
    ".flatten": lambda x: x.flatten(),
    ".squeeze": lambda x: x.squeeze(),
    ".transpose": lambda x: x.transpose(0),
    ".swapaxes": lambda x: x.swapaxes(0, 0),
    ".astype": lambda x: x.astype("float32"),
    **{f".{name}": lambda x, name=name: getattr(x, name)(()) for name in ("sum", "mean", "max", "min")},
    **{
        name: lambda x, name=name: getattr(mn, name)(x, ())
        for name in ("sum", "mean", "prod", "max", "min", "logsumexp", "flip", "expand_dims", "squeeze")
    },
    "reshape": lambda x: mn.reshape(x=x, shape=x.shape),
    "transpose": mn.transpose,
    "astype": lambda x: mn.astype(x, np.float32),
    "broadcast_to": lambda x: mn.broadcast_to(x, x.shape),
    "pad": lambda x: mn.pad(x, 0),
    "concat": lambda x: mn.concat([x]),
    "concat of a generator": lambda x: mn.concat(x for _ in range(1)),
    "split": lambda x: mn.split(x, 1)[0],
    "clip": mn.clip,
    "einsum": lambda x: mn.einsum("i->i", x),
    "dropout": lambda x: mn.dropout(x, 0),
    "Dropout": nn.Dropout(0),
    "Flatten": nn.Flatten(0),
    "tap": lambda x: mn.tap(x, "x"),
}


@pytest.mark.parametrize("source", ["input", "computed", "parameter"])
def test_a_result_that_equals_its_operand_has_a_gradient_of_its_own(source, device, optimize):
    def gradients(x):
        x = {"input": x, "computed": mn.exp(x), "parameter": nn.Parameter(np.ones(2))}[source]
        results = {name: function(x) for name, function in IDENTITIES.items()}
        return {name: mn.concat(mn.grad((3 * a + 5 * x).sum(), [a, x])) for name, a in results.items()}

    found = mn.compile(gradients, device, optimize)(np.ones(2))
    assert {name: x.tolist() for name, x in found.items()} == dict.fromkeys(IDENTITIES, [3, 3, 8, 8])  # noqa: RUF024


def test_pairwise_distances_have_pytorchs_gradient(device, optimize, rng):
    def gradient(x):
        return mn.grad(mn.norm(x[:, None] - x, -1).sum(), x)[0]

    x = rng.normal(size=(6, 3))
    x[1] = x[0]
    given = torch.tensor(x, requires_grad=True)
    (given[:, None] - given).norm(dim=-1).sum().backward()
    assert_allclose(mn.compile(gradient, device, optimize)(x), given.grad, atol=1e-5)


def test_lengths_and_directions_are_right_at_every_size(device, optimize):
    def function(x):
        length, direction = mn.norm(x, 1, keepdims=True), mn.normalize(x)
        return length, direction, *mn.grad(length.sum(), x), mn.grad(direction[:, 0].sum(), x)[0] * length

    sizes = np.float32([0, 1e-36, 1e-25, 1e-13, 1, 1e13, 1e25, 1e35])[:, None]
    length, direction, slope, turn = mn.compile(function, device, optimize)(sizes * [3, -4])
    assert_allclose(length, sizes * 5, rtol=1e-6)
    assert_allclose([direction, slope], [(sizes > 0) * [0.6, -0.8]] * 2, rtol=1e-6)
    assert_allclose(turn, (sizes > 0) * [0.64, 0.48], rtol=1e-5)
    assert_array_equal(mn.compile(lambda x: mn.norm(x, 1), device)([[1, np.inf], [1, np.nan]]), [np.inf, np.nan])
    with pytest.raises(AttributeError, match=r"write mn\.norm\(x"):
        mn.trace(lambda x: x.norm(), sizes)


@pytest.mark.parametrize(
    "dtype", ["float16", "float64", "uint8", "int8", "int16", "uint16", "uint32", "uint64", np.half, np.double, None]
)
def test_a_type_that_is_not_computed_with_is_refused(dtype):
    graph = mn.Graph()
    for use in graph.input("x", 2).astype, partial(mn.astype, 300), partial(graph.input, "y", 2):
        with pytest.raises(mn.Error, match=f"unsupported type '{np.dtype(dtype).name}'.*; write"):
            use(dtype)


MOST = 2**31 - 1
# A function of int64s, an argument that it just has room for, and one that is too large.
WIDE = {
    "power": (lambda m, x: x**2, [46340, -46340], [100000, 1]),
    "product": (lambda m, x: x[0] * x[1] % 7, [65536, -32768], [65536, 32768]),
    "sum of two": (lambda m, x: x + 1 > 0, [MOST - 1, 0], [MOST, 0]),
    "difference": (lambda m, x: (-2 - x).astype("float32"), [MOST - 1, 0], [MOST, 0]),
    "negation": (lambda m, x: -x, [-MOST, 0], [-MOST - 1, 0]),
    "size": (lambda m, x: abs(x), [-MOST, 0], [-MOST - 1, 0]),
    "quotient": (lambda m, x: x[0] // x[1], [-MOST, -1], [-MOST - 1, -1]),
    "sum": (lambda m, x: x.sum(), [MOST, MOST, -MOST], [MOST, 1, 0]),
    "running sum": (lambda m, x: m.cumsum(x), [MOST, -1, 1], [MOST, 1, -1]),
    "product of all": (lambda m, x: m.prod(x), [1290] * 3, [1291] * 3),
    "matrix product": (lambda m, x: x @ x, [32767] * 2, [32768] * 2),
    "after views": (lambda m, x: m.where(x > 0, m.concat([x[1:], x[:1]]), 0).max() * 2, [2**30 - 1, 1], [2**30, 1]),
}


@pytest.mark.parametrize("name", WIDE)
def test_int64_is_exact_or_an_error(name, device):
    function, fitting, large = WIDE[name]
    program = mn.compile(lambda x: function(mn, x.astype("int64")), device)
    assert_array_equal(program(fitting), function(np, np.int64(fitting)))
    with pytest.raises(mn.Error, match=r"int64 result does not fit.*test_numbers\.py"):
        program(large)


@pytest.mark.parametrize("device", ["cpu", GPU, "reference"])
def test_every_way_to_int64_is_checked(device):
    graph = mn.Graph()
    graph.output("y", graph.input("x", (), np.int64) ** 2)
    constant = mn.compile(lambda: mn.astype(100000, int) ** 2, device)
    truncated = mn.compile(lambda x: x.astype("int64"), device)
    assert truncated([-(2.0**31), -1.9]).tolist() == [-(2**31), -1]
    calls = [partial(truncated, [0, x]) for x in (2.0**31, -3e9, np.nan)]
    for call in partial(mn.compile(graph, device), 100000), constant, *calls:
        with pytest.raises(mn.Error, match="does not fit"):
            call()
    assert mn.compile(lambda x: x.astype("int64").astype("int32") ** 2, device)(100000) == 10**10 % 2**32


def test_int64_labels_train_and_an_overflow_changes_no_weight(device):
    layer = nn.Embedding(3, 3)

    def model(ids, labels):
        return mn.cross_entropy(layer(ids.astype("int64") ** 2 % 3), labels.astype("int64"))

    trainer = mn.Trainer(model, optimizer=mn.SGD(1), device=device)
    assert float(trainer.step([0, 1], [1.0, 2.0])) > float(trainer.step([0, 1], [1.0, 2.0]))
    before = layer.weight.numpy()
    with pytest.raises(mn.Error, match="pow: an int64 result"):
        float(trainer.step([0, 100000], [1.0, 2.0]))
    assert_array_equal(layer.weight.numpy(), before)


@pytest.mark.parametrize("labels_type", [int, float])
def test_int64_counts_add_up_over_the_parts_of_a_step(labels_type, device):
    layer = nn.Linear(1, 2, bias=False)
    layer.weight = nn.Parameter(np.zeros((2, 1)))

    def loss(logits, labels):
        labels = labels.astype("int64")
        count = (labels >= 0).astype("int64").sum().astype("float32").astype("int64")
        return mn.cross_entropy(logits, labels, reduction="sum") / count

    data = np.ones((2, 4, 1)), np.array([[0, -100, -100, -100], [1, 1, 1, 1]], labels_type)
    mn.fit(layer, data, loss=loss, optimizer=mn.SGD(1), epochs=1, batch_size=1, accumulate=2, device=device)
    assert_allclose(layer.weight.numpy(), [[-0.3], [0.3]], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "nodes", "fitting", "expected", "large"),
    [
        ("int64", "y = Mul(x, x)", 46340, 46340**2, 100000),
        ("int32", "w = Cast<to = 7>(x)  y = Pow(w, two)", 46340, 46340**2, 100000),
        ("int64", "y = Pow(x, fraction)", 4, 8, 10**7),
        ("float", "y = Cast<to = 7>(x)", -2.5, -2, 3e9),
        ("float", "b = Cast<to = 9>(x)  w = Cast<to = 7>(b)  y = Add(w, most)", 0.0, MOST, 1.0),
        ("int64", "d = Cast<to = 11>(x)  y = Cast<to = 7>(d)", 2**24, 2**24, 2**24 + 1),
    ],
)
def test_integers_in_an_onnx_file_are_exact_or_an_error(kind, nodes, fitting, expected, large, device, tmp_path):
    model = parse(f"({kind}[1] x) => (int64[1] y) {{{nodes}}}", two=2, fraction=1.5, most=MOST)
    program = mn.compile(loaded(model, tmp_path), device)
    assert program([fitting]) == expected
    with pytest.raises(mn.Error, match=r"does not fit|outside the range"):
        program([large])


SPECIAL = np.float32([0, -0.0, 1, -1, 3, 0.1, 1e8, -1e-9, 1e6, 3.4028235e38, -3.4028235e38, np.inf, -np.inf, np.nan])


def any_floats(rng, count):
    """Of every sign and size, down to where a GPU may flush their remainders to 0."""
    return np.float32(rng.choice([-1, 1], count) * 2 ** rng.uniform(-90, 127.9, count))


def test_remainders_and_quotients_have_numpys_bits(device, rng):
    a, near, (first, second) = any_floats(rng, 20000), any_floats(rng, 20000), np.meshgrid(SPECIAL, SPECIAL)
    b = np.concatenate([any_floats(rng, 20000), near, second.ravel()])
    with np.errstate(all="ignore"):
        a = np.concatenate([a, near * np.float32(2 ** rng.uniform(-2, 30, 20000)) * np.sign(a), first.ravel()])
        for found, expected in zip(mn.compile(lambda a, b: (a % b, a // b), device)(a, b), (a % b, a // b)):
            assert_array_equal(found, expected)
            assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


def test_remainders_and_quotients_by_constants():
    program = mn.compile(lambda x: mn.stack([x[0] % 3, x[1] % 3, x[2] // 0.1, 1.0 // x[3]]), GPU)
    assert program([1e8, -1e-9, 1.0, 0.1]).tolist() == [1, 3, 9, 9]


@pytest.mark.parametrize("device", [GPU])  # the C library's were right already
def test_sines_of_any_angle(device, rng, tmp_path):
    nearly_multiples = [*np.arange(20000) * np.pi / 2, 16367173 * 2.0**72]
    x = np.float32([*SPECIAL, *nearly_multiples, *any_floats(rng, 20000), *rng.uniform(-2e4, 2e4, 20000)])
    tan = loaded(parse("(float[] x) => (float[] y) {y = Tan(x)}"), tmp_path)
    results = mn.compile(lambda x: (mn.sin(x), mn.cos(x), tan(x)), device)(x)
    for found, function in zip(results, (np.sin, np.cos, np.tan)):
        with np.errstate(invalid="ignore"):
            assert_allclose(found, function(x.astype(float)), rtol=1e-6)


T = 150  # several blocks, and a part of one
CAUSAL = np.tri(T, dtype=bool)
PADDING = np.arange(T) // 70 != 1
# The number of queries, the fill, and the scores after it.
FILLS = {
    "causal": (T, -1e4, lambda s, fill: mn.where(CAUSAL, s, fill)),
    "window": (T, -(2.0**30), lambda s, fill: mn.where(CAUSAL & ~np.tril(CAUSAL, -9), s, fill)),
    "empty rows": (T, -1e4, lambda s, fill: mn.where(np.tril(CAUSAL, -70) & ~np.tril(CAUSAL, -90), s, fill)),
    "padding": (T, -1e4, lambda s, fill: mn.where(PADDING, s, fill)),
    "padding and causal": (T, -1e4, lambda s, fill: mn.where(PADDING & mn.astype(CAUSAL, bool), s, fill)),
    "over minus infinity": (T, -1e4, lambda s, fill: mn.where(CAUSAL, mn.where(PADDING, s, -np.inf), fill)),
    "few queries": (2, -1e4, lambda s, fill: mn.where(PADDING & mn.astype(CAUSAL[79:81], bool), s, fill)),
}


@pytest.mark.parametrize("name", FILLS)
def test_scores_may_lie_below_a_fill(name, device, rng):
    queries, fill, filled = FILLS[name]

    def function(q, k, v, g):
        y = mn.softmax(filled(q @ k.swapaxes(1, 2), fill)) @ v
        dq, dk, dv = mn.grad((y * g).sum(), [q, k, v])
        return y, dq[..., 1:], dk[..., 1:], dv

    # Whole numbers, so that the scores are exact. The first column puts a row's far above, at or below the fill.
    q, k, v, g = (np.float32(rng.integers(-1, 2, (3, n, 4))) for n in (queries, T, T, queries))
    k[..., 0], q[..., 0] = 1, 0
    q[1, :, 0] = 2 * fill
    q[2, [0, queries // 2, -1], 0] = fill if fill == -1e4 else 2 * fill
    q[..., 1:] *= q[..., :1] > -1e5
    assert archetypes(against_reference(function, [q, k, v, g], device)).count("attention") == 3 - (device == "cuda")


def test_an_int64_argument_does_not_wrap_around(device):
    program = mn.compile(lambda x: x**2, device)
    assert program(np.int64([1000])) == 10**6 and program(np.int32([100000])) == np.int32([100000]) ** 2
    with pytest.raises(mn.Error, match="does not fit in the 32 bits"):
        program(np.int64([100000]))
