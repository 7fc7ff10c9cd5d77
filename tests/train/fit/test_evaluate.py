"""`evaluate`, `predict` and `drop_last`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal

import meganeura as mn
from meganeura import nn
from tests.train.fit.job import Model, X, Y, figures, train

BATCHES = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 40, 16)]


def refilled():
    x, y = np.empty((8, 6)), np.empty(8, int)
    for start in range(0, 40, 8):
        x[:], y[:] = X[start : start + 8], Y[start : start + 8]
        yield x, y


class Once:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


def examples():
    return torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))


SOURCES = {
    "arrays": lambda: (X, Y),
    "dict": lambda: {"x": X, "y": Y},
    "list": lambda: BATCHES,
    "generator": refilled,
    "once": Once,
    "examples": examples,
    "loader": lambda: torch.utils.data.DataLoader(examples(), batch_size=7),
}


def in_numpy(model):
    """Of `Model`, which has dropout and assigns a buffer."""
    w = {name: x.astype(float) for name, x in model.state_dict().items()}
    hidden = np.tanh((X + w["seen"]) @ w["first.weight"].T + w["first.bias"])
    logits = (hidden + X @ w["tied"].T) @ w["last.weight"].T + w["last.bias"]
    loss = (np.log(np.exp(logits).sum(1)) - logits[np.arange(40), Y]).mean()
    return logits, {"loss": loss, "accuracy": (logits.argmax(1) == Y).mean(), "median": np.median(logits)}


def median(logits, labels):
    return np.median(logits)


@pytest.mark.parametrize("source", SOURCES)
def test_any_data_gives_what_one_batch_would(source):
    model, settings = Model(), {"batch_size": 12, "device": "reference"}
    before, (logits, expected) = model.state_dict(), in_numpy(model)
    found = mn.evaluate(model, SOURCES[source](), mn.cross_entropy, ["accuracy", median], **settings)
    assert found == pytest.approx(expected, rel=1e-6)
    assert_allclose(mn.predict(model, SOURCES[source](), **settings), logits, atol=1e-6)
    assert_equal(model.state_dict(), before)


def test_evaluate_gives_the_last_validation_and_leaves_the_next_seed_alone():
    def course(evaluating):
        mn.seed(0)
        model, settings = Model(), {"loss": mn.cross_entropy, "batch_size": 8, "device": "cpu"}
        if evaluating:
            mn.evaluate(model, (X, Y), **settings)
            assert_allclose(mn.predict(model, X, 8, device="cpu"), in_numpy(model)[0], atol=1e-5)
        history = mn.fit(model, (X, Y), validation=(X, Y), **settings)
        assert history.validation == [{**mn.evaluate(model, (X, Y), **settings), "step": 5}]
        return history.loss

    assert course(True) == course(False)


@pytest.mark.parametrize("source", ["arrays", "dict", "generator"])
def test_metrics_need_no_loss(source):
    expected = in_numpy(model := Model())[1]
    found = mn.evaluate(model, SOURCES[source](), metrics=["accuracy", median], batch_size=12, device="reference")
    assert found == pytest.approx({name: expected[name] for name in ("accuracy", "median")}, rel=1e-6)
    with pytest.raises(mn.Error, match="whether those are logits or probabilities; pass loss="):
        mn.evaluate(nn.Linear(6, 1), (X, Y > 0), metrics="accuracy", device="reference")


def test_a_pytorch_module():
    module = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Dropout(0.5))
    logits, loss = module[0](torch.tensor(X)).detach(), torch.nn.CrossEntropyLoss()
    found = mn.evaluate(module, SOURCES["loader"](), loss, device="reference")
    assert found == pytest.approx({"loss": loss(logits, torch.tensor(Y)).item()}, rel=1e-5)
    found = mn.evaluate(module, (X, Y), metrics=["accuracy"], batch_size=20, device="reference")
    assert found == pytest.approx({"accuracy": np.mean(logits.numpy().argmax(1) == Y)})
    assert_allclose(mn.predict(module, (X, Y), 20, device="reference"), logits, atol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_results_are_joined_along_the_axis_of_their_examples(size):
    def model(x):
        return {"rows": x, "pair": (x.T, x.reshape(-1, 2)), "fixed": np.ones(2), "mean": x.mean(), "top": x.argmax(1)}

    expected = {"rows": X, "pair": (X.T, X.reshape(-1, 2)), "fixed": None, "mean": None, "top": X.argmax(1)}
    assert_equal(mn.predict(model, X, size, device="reference"), expected)


def test_a_graphs_last_batch_is_filled_and_cut():
    g = mn.Graph()
    g.output("loss", g.output("twice", 2 * g.input("x", (16, 6))).mean())
    assert_equal(mn.predict(g, (X, Y), device="reference"), {"twice": 2 * X, "loss": None})
    assert mn.evaluate(g, X[:32], device="reference") == pytest.approx({"loss": 2 * X[:32].mean()}, rel=1e-5)
    with pytest.raises(mn.Error, match="data has 40 examples, but the graph's batch is fixed at 16"):
        mn.evaluate(g, X, device="reference")


def test_targets_never_reach_an_optional_argument():
    def model(input_ids, attention_mask=None, labels=None):
        assert labels is None
        return input_ids * (1 if attention_mask is None else attention_mask)

    def predicted(data, **settings):
        return mn.predict(model, data, 1, device="reference", **settings).tolist()

    ids, mask = np.array([[2, 3], [4, 5]]), np.array([[1, 1], [1, 0]])
    assert predicted((ids, mask)) == predicted((ids, mask, ids)) == [[2, 3], [4, 0]]
    assert predicted({"input_ids": ids, "labels": ids, "attention_mask": mask}) == [[2, 3], [4, 0]]
    assert predicted(mn.data.Padded([[2, 1], [3, 1, 1, 0]], lengths=[1, 3])) == [[2, 0, 0], [3, 1, 1]]
    assert predicted((ids, ids), has_target=True) == ids.tolist()
    assert predicted((ids, ids), has_target=False) == (ids * ids).tolist()
    with pytest.raises(mn.Error, match="a target or the model's argument 'attention_mask'; pass has_target"):
        predicted((ids, ids))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: mn.predict(lambda x: x @ x.T, X, device="reference"), r"\(32, 32\) for 32 examples, and \(64, 64\)"),
        (lambda: mn.predict(mn.sum, X, device="reference"), "needs a result with a row for each"),
        (lambda: mn.predict(mn.exp, [], device="reference"), "data has no batches"),
        (lambda: mn.predict(mn.exp, X, 0, device="reference"), "batch_size must be at least 1"),
        (lambda: mn.evaluate(mn.sum, iter([]), device="reference"), "data has no batches"),
        (lambda: mn.evaluate(mn.sum, X, metric="accuracy"), "no argument 'metric'; did you mean 'metrics'"),
        (lambda: mn.predict(mn.exp, X, training=True), "predict has no argument 'training'$"),
        (lambda: train(None, data=BATCHES, drop_last=True), "this data is batches already"),
        (lambda: train(None, accumulate=6, drop_last=True), "a step takes 48 examples, of 40"),
        (lambda: train(None, droplast=True), "did you mean 'drop_last'"),
        (lambda: train(None, data_parallel=True), "no argument 'data_parallel'$"),
        (lambda: train(None, dropout=0.1), "it is the model's"),
        (lambda: train(None, batch=8), "did you mean 'batch_size'"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()


@pytest.mark.parametrize(("size", "accumulate"), [(12, 1), (4, 3)])
def test_drop_last_takes_only_whole_steps(size, accumulate):
    w, rows = nn.Parameter(0.0), np.arange(40.0)
    settings = {"batch_size": size, "accumulate": accumulate, "epochs": 2, "device": "reference", "drop_last": True}
    history = mn.fit(lambda x: (0 * w + x).sum(), rows, shuffle=False, validation=rows, **settings)
    assert history.loss == rows[:36].reshape(3, 12).sum(1).tolist() * 2
    assert history.validation == [{"loss": 780, "step": 3}, {"loss": 780, "step": 6}]


@pytest.mark.parametrize(("size", "accumulate"), [(12, 1), pytest.param(4, 3, marks=pytest.mark.slow)])
def test_drop_last_resumes(size, accumulate, tmp_path):
    settings = {"batch_size": size, "accumulate": accumulate, "drop_last": True, "validate_every": 2}
    train(tmp_path / "whole", steps=8, **settings)
    for steps in 2, 6, 8:
        train(tmp_path / "broken", steps=steps, resume=True, **settings)
    assert figures(tmp_path / "broken") == figures(tmp_path / "whole")
