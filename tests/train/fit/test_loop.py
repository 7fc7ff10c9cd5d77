"""Early stopping, callbacks and accumulation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura import nn
from tests.train.fit.job import X, Y


def scripted(scores, **settings):
    """A run whose weight counts its steps, and whose validation after step i gives scores[i − 1]."""
    w = nn.Parameter(0.0)

    def model(x):
        score = mn.take(np.array([0.0, *scores]), mn.astype(w, "int32"))
        return {"loss": -w if mn.is_training() else score, "accuracy": score}

    history = mn.fit(
        model,
        [np.ones(1)],
        optimizer=mn.SGD(1),
        epochs=len(scores),
        validation=[np.ones(1)],
        device="reference",
        **settings,
    )
    return len(history.loss), int(w.numpy()), history.reason


@pytest.mark.filterwarnings("ignore:the validation loss is not finite")
@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (None, (7, 7, "finished")),
        (1, (3, 2, "early_stopping")),
        (2, (6, 4, "early_stopping")),
        (5, (7, 4, "finished")),
        (mn.EarlyStopping(2, restore_best=False), (6, 6, "early_stopping")),
        (mn.EarlyStopping(2, min_delta=0.5), (4, 4, "early_stopping")),
        (mn.EarlyStopping(3, "accuracy"), (4, 1, "early_stopping")),
        (mn.EarlyStopping(None, maximize=True), (7, 7, "finished")),
    ],
)
def test_early_stopping(rule, expected, folder, tmp_path):
    assert (
        scripted([5, 3, 4, 2.9, np.nan, 2.9, 8], early_stopping=rule, run_dir=tmp_path if folder else None) == expected
    )


def test_a_last_validation_that_uses_up_the_patience_says_so(tmp_path):
    settings = {"early_stopping": 1, "validate_every": 2, "run_dir": tmp_path, "resume": True}
    assert scripted([5, 3, 4], **settings) == scripted([5, 3, 4, 1], **settings) == (3, 2, "early_stopping")


def test_the_best_is_saved_where_an_iterable_is_longer_than_it_says(tmp_path):
    class Longer(list):
        def __len__(self):
            return 1

    wrong = X, (Y + 1) % 3
    history = classify(Longer([(X, Y)] * 3), validation=wrong, validate_every=1, early_stopping=5, run_dir=tmp_path)
    assert history.best_checkpoint.name == "step-00000001.safetensors" and history.best_checkpoint.exists()


@pytest.mark.parametrize("folder", [False, True])
def test_the_best_average_is_restored_too(folder, tmp_path):
    def average(**settings):
        trainer = classify([(X, Y)], ema=0.5, optimizer=mn.SGD(1), **settings).trainer
        with trainer.averaged():
            return trainer.model.weight.numpy()

    stopping = {"validation": (X, (Y + 1) % 3), "early_stopping": mn.EarlyStopping(2, "ema_loss")}
    assert_allclose(average(epochs=9, run_dir=tmp_path if folder else None, **stopping), average(), rtol=1e-6)


class Growing(mn.Callback):
    """After step 2, a new block goes before the old one, which is frozen."""

    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def on_resume(self, run):
        if run.state.get("grown"):
            run.trainer.model.grow(0, freeze=0)

    def on_step(self, run):
        if run.step == 2:
            run.state["grown"] = True
            self.on_resume(run)
        if run.step == self.fail_at:
            raise ZeroDivisionError


def test_a_model_that_grows_is_validated_resumed_and_restored_as_it_is_now(tmp_path):
    def run(callback, **settings):
        mn.seed(0)
        model = mn.models.GPT(vocabulary=3, context=2, width=4, layers=1, heads=1)
        settings |= {"validation": [wrong], "early_stopping": 9, "optimizer": mn.SGD(0.1), "callbacks": callback}
        history = mn.fit(model, [(ids, ids)], loss=mn.cross_entropy, epochs=4, device="reference", **settings)
        return [x["loss"] for x in history.validation], model

    def held_out(model):
        return mn.compile(lambda x, y: mn.cross_entropy(model(x), y), "reference")(*wrong)

    ids = np.array([[0, 0]])
    wrong = ids, ids + 1
    losses, model = run(Growing())
    assert losses == sorted(losses)  # so the best of all is from before the growth, and the best that fits is step 2's
    assert held_out(model) == pytest.approx(losses[1])
    with pytest.raises(ZeroDivisionError):
        run(Growing(fail_at=4), run_dir=tmp_path, checkpoint_every=1)
    again, model = run(Growing(), run_dir=tmp_path, resume=True)
    assert again == pytest.approx(losses) and held_out(model) == pytest.approx(losses[1])
    mn.load_weights(model, tmp_path / "step-00000004.safetensors")
    assert held_out(model) == pytest.approx(losses[3])


def classify(data=(X, Y), model=None, **settings):
    mn.seed(0)
    return mn.fit(model or nn.Linear(6, 3), data, **{"loss": mn.cross_entropy, "device": "reference"} | settings)


def test_callbacks_see_the_run_and_may_stop_it():
    seen = []

    class Noting(mn.Callback):
        def on_start(self, run):
            seen.append("start")

        def on_step(self, run):
            seen.append((run.epoch, run.step, float(run.loss)))
            if run.step == 3:
                run.stop()

        def on_validation(self, run, figures):
            seen.append(figures)

        def on_end(self, run):
            seen.append("end")

    history = classify(epochs=9, validation=(X, Y), callbacks=[Noting()])
    a, b, c = history.loss
    assert seen == ["start", (0, 1, a), (0, 2, b), history.validation[0], (1, 3, c), history.validation[1], "end"]
    assert history.reason == "stopped"


def test_a_callback_may_change_the_rate():
    optimizer = mn.SGD(0.1)
    history = classify([(X, Y)], optimizer=optimizer, epochs=3, callbacks=lambda run: setattr(optimizer, "lr", 0))
    assert history.loss[0] > history.loss[1] == history.loss[2]


def test_accumulation_equals_the_larger_batch(device):
    labels = np.where(np.arange(40) % 7 < 3, -100, Y)[:30]  # so the batches weigh differently; the last one is short
    settings = {"epochs": 2, "clip_norm": 0.3, "optimizer": mn.AdamW(0.05)}
    parts = classify((X[:30], labels), batch_size=4, accumulate=3, device=device, **settings)
    whole = classify((X[:30], labels), batch_size=12, **settings)
    assert_allclose(parts.loss, whole.loss, rtol=1e-5)
    assert_allclose(parts.trainer.model.weight.numpy(), whole.trainer.model.weight.numpy(), atol=1e-5)


def test_accumulation_of_given_batches_and_of_a_graph():
    batches = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 40, 8)]
    expected = classify(batch_size=16, shuffle=False).loss
    assert_allclose(classify(iter(batches), accumulate=2).loss, expected, rtol=1e-6)

    def graph(size):
        mn.seed(0)
        return mn.trace(nn.Linear(6, 3), X[:size])

    assert_allclose(classify(model=graph(8), accumulate=2).loss, classify(model=graph(16)).loss, rtol=1e-6)


def test_validation_reports_the_average_too():
    history = classify(
        ema=0.5, optimizer=mn.SGD(1), validation=(X, Y), early_stopping=mn.EarlyStopping(monitor="ema_loss")
    )
    loss = mn.compile(lambda x, y: mn.cross_entropy(history.trainer.model(x), y), "reference")
    with history.trainer.averaged():
        averaged = float(loss(X, Y))
    assert history.validation == [pytest.approx({"loss": float(loss(X, Y)), "ema_loss": averaged, "step": 2}, rel=1e-6)]
    assert averaged != pytest.approx(loss(X, Y))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"early_stopping": 3}, "pass validation="),
        (
            {"validation": (X, Y), "early_stopping": mn.EarlyStopping(monitor="f1")},
            "monitors 'f1', but validation gives 'loss'",
        ),
        ({"validation": (X, Y), "early_stopping": "soon"}, "patience must be an integer"),
        ({"callbacks": [mn.Callback]}, "an instance of mn.Callback"),
        ({"callbacks": lambda run: run.sample(3)}, "a sample is a string"),
        ({"accumulate": 0}, "accumulate must be at least 1"),
        ({"config": "fast"}, "config must be a dict"),
        ({"watch_evry": 5}, "did you mean 'watch_every'"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(mn.Error, match=message):
        classify(**settings)
