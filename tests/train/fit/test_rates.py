"""`ReduceOnPlateau`, and what callbacks do to the rate."""

import math

import numpy as np
import pytest
import torch

import meganeura as mn
from meganeura import nn
from meganeura.train.fit import rates
from tests.train.fit.job import events

SCORES = [5, 4, 4.5, 3.95, 4.5, 3, math.nan, 3.5, 3.5, 3.5, 3.5, 3.5, 1, 2]


def falling(step):
    return 1 / (1 + step)


def applied(callbacks, lr=1.0, run_dir=None, fail_at=None, scores=SCORES, **settings):
    """The rate of each step, as the weight shows it. The validation after step i gives scores[i − 1]."""
    w, count, weights = nn.Parameter(0.0), nn.Buffer(0), []

    def model(x):
        count.assign(count + 1)
        score = mn.take(np.array([0.0, *scores]), count)
        return {"loss": -w if mn.is_training() else score, "accuracy": -score, "own": score}

    class Noting(mn.Callback):
        def on_step(self, run):
            weights.append(float(w.numpy()))
            w._variable.write(np.zeros((), np.float32))
            assert run.step != fail_at

    settings = {"epochs": len(scores), "validation": [np.ones(1)], "resume": bool(run_dir)} | settings
    settings |= {"optimizer": mn.SGD(lr), "device": "reference", "checkpoint_every": run_dir and 1}
    mn.fit(model, [np.ones(1)], callbacks=[Noting(), *callbacks], run_dir=run_dir, **settings)
    return weights


def pytorchs(patience, **settings):
    optimizer, found = torch.optim.SGD([torch.zeros(1)], 1.0), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, patience, 0.1, "abs", **settings)
    for score in SCORES:
        found.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    return found


pytestmark = pytest.mark.filterwarnings("ignore:the validation loss is not finite")


@pytest.mark.parametrize(("patience", "monitor", "min_lr"), [(1, "loss", 0), (2, "accuracy", 0), (1, "loss", 0.1)])
def test_a_plateau_lowers_the_rate_as_in_pytorch(patience, monitor, min_lr):
    callback = mn.ReduceOnPlateau(0.5, patience, monitor, min_delta=0.1, min_lr=min_lr)
    expected = pytest.approx(pytorchs(patience - 1, min_lr=min_lr))
    assert applied([callback]) == expected
    assert applied([callback]) == expected  # it keeps nothing of the last run


def test_it_works_on_top_of_a_schedule():
    expected = [falling(step) * factor for step, factor in enumerate(pytorchs(1))]
    assert applied([mn.ReduceOnPlateau(0.5, 2, min_delta=0.1)], falling) == pytest.approx(expected)


def test_a_plateau_at_the_end_of_a_schedule():
    assert applied([mn.ReduceOnPlateau(0.5, 1)], lambda step: [1, 2, 4][step], scores=[1, 1, 1]) == [1, 2, 2]


def halving(run):
    run.trainer.optimizer.lr *= 0.5 if run.step % 3 == 0 else 1


def wrapping(run):
    if run.step % 3 == 0:
        earlier = run.trainer.optimizer.lr
        run.trainer.optimizer.lr = lambda step: earlier(step) * 0.5 + step / 100


def replacing(run):
    if run.step == 2:
        run.trainer.optimizer = mn.SGD(0.25)


class Restoring(mn.Callback):
    """It applies its own state again, which must not count twice."""

    def on_start(self, run):
        run.trainer.optimizer.lr *= run.state.setdefault("factor", 1)

    def on_step(self, run):
        run.state["factor"] *= 0.9
        run.trainer.optimizer.lr *= 0.9


class Finding(mn.Callback):
    """It chooses the rate once, before the run's first step."""

    def __init__(self, lr):
        self.lr = lr

    def on_start(self, run):
        if not run.step:
            run.trainer.optimizer.lr = self.lr


@pytest.mark.parametrize(
    ("callback", "lr"),
    [
        (mn.ReduceOnPlateau(0.5, 2), falling),
        (halving, 1.0),
        (wrapping, falling),
        (replacing, falling),
        (Restoring(), 1.0),
        (Finding(0.25), 1.0),
        (Finding(falling), 1.0),
    ],
)
def test_what_a_callback_does_to_the_rate_is_resumed(callback, lr, tmp_path, monkeypatch):
    monkeypatch.setattr(rates, "_PAST_THE_END", 2)
    expected = applied([callback], lr)
    for step in 5, 6, 10:
        with pytest.raises(AssertionError):
            applied([callback], lr, tmp_path, fail_at=step)
    assert applied([callback], lr, tmp_path) == pytest.approx(expected[9:])
    assert [x["lr"] for x in events(tmp_path, "step")] == pytest.approx(expected, rel=1e-6)


def test_a_rate_that_no_callback_assigned_may_be_changed(tmp_path):
    applied([], 1.0, tmp_path, epochs=2)
    assert applied([], 0.5, tmp_path, epochs=3) == [0.5]


def test_a_rate_that_each_start_assigns_may_be_changed(tmp_path):
    for epochs, lr in (2, 0.25), (3, 0.5):
        (callback := mn.Callback()).on_start = lambda run, lr=lr: setattr(run.trainer.optimizer, "lr", lr)
        assert applied([callback], 1.0, tmp_path, epochs=epochs)[-1] == lr


def test_a_recorded_schedule_says_where_it_ends(tmp_path, monkeypatch):
    class Once(mn.Callback):
        again = False

        def on_start(self, run):
            if self.again:
                self.on_step(run)

        def on_step(self, run):
            if run.step == 1 or self.again:
                run.trainer.optimizer.lr = falling

    monkeypatch.setattr(rates, "_PAST_THE_END", 2)
    applied([callback := Once()], 1.0, tmp_path, epochs=2)
    with pytest.raises(mn.Error, match="has the steps 2 to 3, but not 4; let the callback's on_start assign it"):
        applied([callback], 1.0, tmp_path, epochs=6)
    callback.again = True
    assert applied([callback], 1.0, tmp_path, epochs=6) == pytest.approx([1 / 5, 1 / 6])


def test_a_trainer_saves_its_factor(tmp_path):
    w = nn.Parameter(0.0)
    first, second = (mn.Trainer(lambda: -w, optimizer=mn.SGD(2), device="reference") for _ in range(2))
    first.lr_factor = 0.25
    first.step()
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    second.step()
    assert w.numpy() == 1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: applied([mn.ReduceOnPlateau()], validation=None), "pass validation= too"),
        (lambda: applied([mn.ReduceOnPlateau(monitor="f1")]), "monitors 'f1', but validation gives 'loss', 'acc"),
        (lambda: applied([mn.ReduceOnPlateau(monitor="own")]), "ReduceOnPlateau's maximize=True or False"),
        (lambda: mn.ReduceOnPlateau(factor=2), "factor must be at least 0 and below 1"),
        (lambda: applied([lambda run: setattr(run.trainer, "lr_factor", -1)]), "lr_factor must be at least 0"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()
