"""Results do not depend on how the examples are cut into batches, accumulated parts or ranks."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import meganeura as mn
from meganeura import nn
from tests.support import run_python
from tests.train.fit.test_ranks import launcher

LABELS = np.array([[0, -100, -100, -100], [1, 1, 1, 1]])


def zeroed(inputs=1, bias=False):
    layer = nn.Linear(inputs, 2, bias=bias)
    layer.load_state_dict({name: 0 * value for name, value in layer.state_dict().items()})
    return layer


def each(logits, labels):
    return mn.cross_entropy(logits, labels, reduction="none")


def by_class(logits, labels):
    weights = mn.where(labels == 1, 9.0, 1.0)
    return (weights * each(logits, labels)).sum() / weights.sum()


def f1(logits, y):
    q = mn.argmax(logits, -1)
    return 2 * (q * y).sum() / (q.sum() + y.sum())


def validated(prediction, target, size, device="reference", loss=None, **settings):
    """The figures of a model that passes its input on."""
    w = nn.Parameter(0.0)
    data = (np.float32(prediction), np.array(target)) if size else list(zip(prediction, target))
    settings |= {"optimizer": mn.SGD(0), "batch_size": size, "device": device, "validation": data, "steps": 1}
    return mn.fit(lambda x: x + w, data, loss=loss or mn.cross_entropy, **settings).validation[0]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        pytest.param(lambda z, y: mn.cross_entropy(z, y) * 1.0, 0.3, id="times one"),
        pytest.param(lambda z, y: mn.cross_entropy(z, y) + 1e-4 * (mn.logsumexp(z, -1) ** 2).mean(), 0.3, id="z"),
        pytest.param(lambda z, y: (each(z, y) * (y >= 0)).sum() / (y >= 0).sum(), 0.3, id="masked"),
        pytest.param(lambda z, y: (each(z, y) / (y >= 0).sum()).sum(), 0.3, id="divided first"),
        pytest.param(lambda z, y: mn.cross_entropy(z, y, reduction="sum"), 1.5, id="sum"),
    ],
)
@pytest.mark.slow_cases("gpu-times", "gpu-divided", "gpu-masked")
def test_accumulated_parts_weigh_as_in_one_batch(device, loss, expected):
    settings = {"loss": loss, "optimizer": mn.SGD(1), "batch_size": 1, "accumulate": 2, "device": device}
    mn.fit(model := zeroed(), (np.ones((2, 4, 1)), LABELS), **settings)
    assert_allclose(model.weight.numpy().ravel(), [-expected, expected], atol=1e-4)


def test_class_weights_over_sorted_rows(device):
    data, settings = (np.zeros((128, 1)), np.arange(128) // 64), {"batch_size": 64, "accumulate": 2, "shuffle": False}
    mn.fit(model := zeroed(bias=True), data, loss=by_class, optimizer=mn.SGD(1), device=device, **settings)
    assert_allclose(model.bias.numpy(), [-0.4, 0.4], atol=1e-6)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("reduce", ["masked", "sum", "mean"])
def test_a_graph_accumulates_as_a_function_does(size, reduce):
    def loss(z, y):
        return mn.cross_entropy(z, y) * 1.0 if reduce == "masked" else getattr(each(z, y), reduce)()

    x, y = np.random.default_rng(0).normal(size=(4, 4, 1)), np.concatenate([LABELS[:1], LABELS[:1], LABELS])
    graph, part, whole = mn.Graph(), zeroed(), zeroed()
    graph.output("loss", loss(part(graph.input("x", (size, 4, 1))), graph.input("y", (size, 4), "int32")))
    settings = {"optimizer": mn.SGD(1), "device": "reference", "shuffle": False}
    found, expected = (
        mn.fit(graph, (x, y), accumulate=4 // size, **settings),
        mn.fit(whole, (x, y), loss=loss, **settings),
    )
    assert_allclose(found.loss, expected.loss, rtol=1e-6)
    assert_allclose(part.weight.numpy(), whole.weight.numpy(), rtol=1e-6)


def test_f1_of_a_perfect_classifier(device):
    labels = np.arange(64) // 32
    assert validated(np.eye(2)[labels], labels, 32, device, metrics=[f1])["f1"] == 1


def test_accuracy_leaves_out_what_the_loss_ignores(device):
    def loss(z, y):
        return mn.cross_entropy(z, y, ignore_index=0)

    assert validated(np.eye(3)[[1, 2, 1, 1]], [1, 2, 0, 0], 4, device, loss, metrics=["accuracy"])["accuracy"] == 1


def test_the_direction_of_a_users_metric_is_asked_for():
    with pytest.raises(mn.Error, match="is a higher 'f1' better"):
        validated(np.eye(2), [0, 1], 2, metrics=[f1], early_stopping=mn.EarlyStopping(monitor="f1"))
    validated(np.eye(2), [0, 1], 2, metrics=[f1], early_stopping=mn.EarlyStopping(monitor="f1", maximize=True))


@pytest.mark.slow_cases("gpu")
def test_metrics_that_need_all_predictions(device, rng):
    from sklearn.metrics import r2_score, roc_auc_score

    def r2(p, y):
        return 1 - ((p[:, 0] - y) ** 2).sum() / ((y - y.mean()) ** 2).sum()

    def worst(p, y):
        return abs(p[:, 0] - y).max()

    def median(p, y):
        return np.median(p)

    labels = np.float32(np.arange(50) // 20 > 0)
    scores = np.float32(labels + rng.normal(size=50))[:, None]
    found = validated(scores, labels, 16, device, lambda p, y: -r2(p, y), metrics=[roc_auc_score, r2, worst, median])
    expected = {"roc_auc_score": roc_auc_score(labels, scores), "r2": r2_score(labels, scores), "step": 1}
    expected |= {"worst": worst(scores, labels), "median": np.median(scores), "loss": -expected["r2"]}
    assert found == pytest.approx(expected, rel=1e-5)


def test_sequences_of_several_lengths(rng):
    def mean_loss(z, y):
        return each(z, y).mean()

    def highest(z, y):
        return np.max(z[y == 1])

    logits = [rng.normal(size=(*shape, 2)) for shape in [(3, 2), (1, 7), (2, 4)]]
    labels = [rng.integers(0, 2, z.shape[:-1]) for z in logits]
    joined = [np.concatenate([x.reshape(-1, *x.shape[2:]) for x in side]) for side in (logits, labels)]
    metrics = [mean_loss, f1, highest, "accuracy"]
    assert validated(logits, labels, None, metrics=metrics) == pytest.approx(validated(*joined, 99, metrics=metrics))


def test_mistakes_in_a_metric_show_before_training():
    for metric, message in [
        (lambda p, y: np.abs(np.sqrt(p * p) - y).mean(), "broadcasts"),
        (lambda p, y: p.float().mean(), "astype"),
        (lambda p, y: str(np.asarray(p)), "must give a number"),
    ]:
        with pytest.raises(mn.Error, match=message):
            validated(np.ones((4, 1)), np.ones(4), 2, loss=lambda p, y: p.mean(), metrics=[metric], callbacks=[exit])


def test_where_examples_interact_a_gradient_is_the_mean_of_the_parts(rng):
    def contrastive(z, y):
        return mn.cross_entropy(z @ y.T, np.arange(len(z)))

    x, y = rng.normal(size=(8, 3)), rng.normal(size=(8, 2))
    found = []
    for parts in ([slice(3), slice(3, 8)], [slice(3)], [slice(3, 8)]):
        trainer = mn.Trainer(zeroed(3), contrastive, mn.SGD(1), "reference")
        [trainer.accumulate(x[part], y[part]) for part in parts[:-1]]
        trainer.step(x[parts[-1]], y[parts[-1]])
        found.append(trainer.model.weight.numpy())
    assert_allclose(found[0], (3 * found[1] + 5 * found[2]) / 8, rtol=1e-5)


def test_parts_see_a_buffer_as_it_was_when_they_were_given(device):
    class Recurrent(nn.Module):
        def __init__(self):
            self.w, self.state = nn.Parameter(1.0), nn.Buffer(1.0)

        def forward(self, x):
            self.state.assign(self.state + x.sum())
            return {"loss": mn.sqrt((self.w * self.state * x).sum()), "state": self.state}

    trainer = mn.Trainer(model := Recurrent(), optimizer=mn.SGD(1), device=device)
    first, second = trainer.accumulate(batch := np.array([4.0])), trainer.accumulate(np.array([5.0]))
    batch[:] = 0
    assert float(second) == 5 and trainer.outputs["state"] == 5
    model.load_state_dict({"state": 2.0}, strict=False)
    assert_allclose([float(trainer.step(np.array([10.0]))), float(first)], [7, 2], rtol=1e-6)
    assert_allclose([model.state.numpy(), model.w.numpy()], [12, 1 - 3.5], rtol=1e-6)


RANKS = """
import json, numpy as np, meganeura as mn
from tests.pitfalls.test_sums import fitted
history = fitted(batch_size=7, distributed=True)
if history.trainer.rank:
    print(json.dumps([history.loss, history.validation]))
"""


def fitted(**settings):
    def loss(z, y):
        return by_class(z, y) + mn.sqrt((z * z).mean() + 1)

    def middle(z, y):
        return np.median(z)

    mn.seed(0)
    data = np.random.default_rng(0).normal(size=(33, 3)), np.arange(33) // 20
    settings |= {"validation": data, "metrics": [f1, middle], "optimizer": mn.SGD(0.5), "device": "reference"}
    return mn.fit(nn.Linear(3, 2), data, loss=loss, shuffle=False, **settings)


def test_ranks_give_what_one_batch_gives():
    loss, validation = json.loads(run_python("-c", RANKS, launcher=launcher()))
    alone = fitted(batch_size=14)
    assert_allclose(loss, alone.loss, rtol=1e-5)
    assert validation == [pytest.approx(figures, rel=1e-5) for figures in alone.validation]


def test_a_leftover_row_does_not_spoil_a_batch_norm(device):
    x = np.float32(np.arange(65) % 2 * 4)[:, None]
    settings = {"loss": mn.mse_loss, "shuffle": False, "device": device, "optimizer": mn.SGD(0)}
    mn.fit(norm := nn.BatchNorm1d(1, momentum=None), (x, x), batch_size=32, **settings)
    assert_allclose([norm.running_mean.numpy(), norm.running_var.numpy()], [[2], [4 * 32 / 31]], rtol=1e-6)
    for attempt in [
        lambda: mn.fit(norm, (x, x), batch_size=1, **settings),
        lambda: mn.Trainer(norm, mn.mse_loss, device=device).step(x[:1], x[:1]),
        lambda: mn.compile(norm, device, training=True)(x[:1]),
    ]:
        with pytest.raises(mn.Error, match="one value for each channel"):
            attempt()


@pytest.mark.parametrize("parts", [1, 2])
def test_a_step_that_would_make_a_statistic_infinite_is_skipped(device, parts):
    x = np.float32([[1e25], [0], [1], [2]])
    trainer = mn.Trainer(norm := nn.BatchNorm1d(1), mn.mse_loss, device=device)
    before = norm.state_dict()
    [trainer.accumulate(x, 0 * x) for _ in range(parts - 1)]
    trainer.step(x, 0 * x)
    assert trainer.skipped == 1
    assert_equal(norm.state_dict(), before)


def balanced(z, y):
    counts = mn.one_hot(y, 2).sum(0)
    return (each(z, y) * mn.take(len(y) / (counts + 1), y, axis=0)).mean()


def both_ways(model, loss, batches, whole, **settings):
    """The losses, figures and weights of a step on the batches, and of one on all as one."""
    for data in batches, [whole]:
        mn.seed(0)
        layer = nn.Linear(3, 2)
        settings |= {"validation": data, "accumulate": len(data), "optimizer": mn.SGD(1), "device": "reference"}
        history = mn.fit(lambda *x, layer=layer: model(layer, *x), data, loss=loss, **settings)
        yield [*history.loss, *history.validation[0].values(), *layer.weight.numpy().ravel()]


@pytest.mark.parametrize(
    "loss",
    [
        balanced,
        lambda z, y: (each(z, y) * mn.where(y > 0, 1 - y.mean(), y.mean())).sum() / len(y) + y.mean() * z.mean(),
        lambda z, y: mn.where(mn.any(y > 0), (each(z, y) * y).sum() / mn.maximum(y.sum(), 1), 0.0),
        lambda z, y: mn.norm(z[:, 0] - y) / mn.norm(y + 1),
        lambda z, y: -mn.log_softmax(z)[np.arange(len(y)), y].mean(),
    ],
)
def test_statistics_of_the_labels_and_norms(loss, rng):
    x, y = rng.normal(size=(12, 3)), np.arange(12) // 8
    batches = list(zip(np.split(x, [1, 7]), np.split(y, [1, 7])))
    assert_allclose(*both_ways(lambda layer, x: layer(x), loss, batches, (x, y)), rtol=1e-5)


def test_other_layouts_of_a_batch(rng):
    def last(z, y):
        return (z[np.arange(len(y)), -1].argmax(-1) == y[:, -1]).mean()

    x, y, mix = rng.normal(size=(12, 4, 3)), np.sort(rng.integers(0, 2, (12, 4)), 0), rng.normal(size=(4, 4))
    y[:3, :2] = -100
    for model, loss, batch, metrics in [
        (lambda f, x: f(x).reshape(-1, 2), mn.cross_entropy, lambda i: (x[i], y[i].ravel()), ["accuracy"]),
        (lambda f, a, x: f(a @ x), mn.cross_entropy, lambda i: (mix, x[i], y[i]), ["accuracy", last]),
        (
            lambda f, x: mn.concat([f(x[:, t]) for t in range(4)]),
            lambda z, y: mn.cross_entropy(z, y.T.reshape(-1)),
            lambda i: (x[i], y[i]),
            [],
        ),
        (
            lambda f, x: f(x.swapaxes(0, 1)),
            lambda z, y: mn.cross_entropy(z, y.T),
            lambda i: (x[i], y[i]),
            [lambda z, y: np.median(z[..., 0] * y.T)],
        ),
    ]:
        batches = [batch(slice(0, 2)), batch(slice(2, 6)), batch(slice(6, 12))]
        assert_allclose(*both_ways(model, loss, batches, batch(slice(12)), metrics=metrics), rtol=1e-5)
    z = [np.eye(2)[y[:, 2:]], np.eye(2)[y[3:]]]
    assert validated(z, [y[:, 2:], y[3:]], None, metrics=[last])["last"] == 1


@pytest.mark.parametrize(
    "mean", [lambda d: -1 / 4 * (-d).sum(), lambda d: (d / 4).sum(), lambda d: (2 * d).sum() * (0.5 / 4)]
)
def test_a_graphs_mean_may_be_written_in_any_way(mean):
    graph, data = mn.Graph(), (np.ones(40),)
    graph.output("loss", mean(graph.input("x", 4) + graph.parameter("w", 0.0)))
    history = mn.fit(graph, data, validation=data, accumulate=10, optimizer=mn.SGD(0), device="reference")
    assert_allclose([*history.loss, history.validation[0]["loss"]], 1, rtol=1e-6)
