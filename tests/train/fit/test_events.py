import warnings

import numpy as np
import pytest
from numpy.testing import assert_equal

import meganeura as mn
from meganeura import nn
from meganeura.train.fit import journal
from tests.train.fit.job import X, Y, assert_alike, events, figures, train

NAME = 'a"b</script>*/ (x)\n'
START = np.random.default_rng(2).standard_normal((6, 2)).astype(np.float32)
TARGETS = X[:, :2] ** 2


def regression():
    g = mn.Graph()
    x, y = g.input("x", (8, 6)), g.input("y", (8, 2))
    product = mn.tap(x @ g.parameter(NAME, START), "product")
    g.output("loss", mn.mse_loss(product + g.parameter("b", np.zeros(2)), y))
    return g


def sizes(x):
    return {"shape": list(x.shape), "l2": np.linalg.norm(x), "abs_mean": abs(x).mean(), "nan_count": 0}


def in_numpy(steps, size, watched):
    """The events of SGD at rate 0.1, with the gradient clipped to 0.5."""
    start = {NAME: START.astype(float), "b": np.zeros(2)}
    weights, expected = dict(start), []
    for step in range(1, steps + 1):
        rows = np.arange((step - 1) * size, step * size) % 32
        product = X[rows] @ weights[NAME]
        error = product + weights["b"] - TARGETS[rows]
        gradients = {NAME: X[rows].T @ error / size, "b": error.sum(0) / size}
        norm = np.sqrt(sum((g**2).sum() for g in gradients.values()))
        weights = {name: x - 0.1 * min(1, 0.5 / norm) * gradients[name] for name, x in weights.items()}
        found = [{"kind": "step", "loss": (error**2).mean(), "lr": 0.1, "grad_norm": norm, "skipped": False}]
        if step in watched:
            found += [{"kind": "grad", "param": name, **sizes(g)} for name, g in gradients.items()]
            found += [{"kind": "tap", "name": "product", **sizes(product[:8])}]
            for name, x in weights.items():
                lengths = np.linalg.norm(x) * np.linalg.norm(start[name])
                cosine = lengths and (x * start[name]).sum() / lengths
                found += [
                    {
                        "kind": "drift",
                        "param": name,
                        "cos_to_init": cosine,
                        "l2_to_init": np.linalg.norm(x - start[name]),
                    }
                ]
        expected += [{**event, "phase": "train", "step": step} for event in found]
    return expected


def assert_events(run_dir, expected):
    def key(event):
        return event["step"], event["kind"], event.get("param", "")

    assert_alike(sorted(figures(run_dir), key=key), sorted(expected, key=key), 1e-5)


def regress(run_dir, data=(X[:32], TARGETS[:32]), **settings):
    settings = {"device": "reference", "watch_every": 3} | settings
    return mn.fit(regression(), data, optimizer=mn.SGD(0.1), clip_norm=0.5, shuffle=False, run_dir=run_dir, **settings)


def test_lines_that_wait_for_a_busy_device_keep_their_order(tmp_path, monkeypatch):
    for name, value in {"_HEAD_START": 2, "_MOST_STEPS": 9, "_PERIOD": 1e9}.items():
        monkeypatch.setattr(journal, name, value)
    written = []

    def count(run):
        written.append(sum(event["kind"] == "step" for event in events(tmp_path)))

    regress(tmp_path, steps=28, callbacks=[count])
    assert written == [1] * 11 + [10] * 9 + [19] * 8
    assert [x["step"] for x in figures(tmp_path)] == [x["step"] for x in in_numpy(28, 8, [*range(3, 28, 3), 28])]
    assert_events(tmp_path, in_numpy(28, 8, [*range(3, 28, 3), 28]))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.slow_cases("gpu-2")
def test_the_figures_are_numpys_also_after_a_resume(device, accumulate, tmp_path):
    regress(tmp_path, steps=4, device=device, accumulate=accumulate, watch_every=None)
    regress(tmp_path, steps=10, device=device, accumulate=accumulate, resume=True)
    assert_events(tmp_path, in_numpy(10, 8 * accumulate, [6, 9, 10]))


BATCHES = [(X[i : i + 8], TARGETS[i : i + 8]) for i in range(0, 32, 8)]


def refilled():
    x, y = np.empty((8, 6)), np.empty((8, 2))
    for x[:], y[:] in BATCHES:
        yield x, y


@pytest.mark.parametrize("data", [lambda: (X[:32], TARGETS[:32]), lambda: BATCHES, refilled])
def test_the_last_step_of_an_epoch_is_foreseen(data, tmp_path):
    regress(tmp_path, data())
    assert_events(tmp_path, in_numpy(4, 8, [3, 4]))


def test_more_readings_than_the_ring_holds(tmp_path):
    regress(tmp_path, steps=40, watch_every=1, device="cpu")
    assert_events(tmp_path, in_numpy(40, 8, range(41)))


@pytest.mark.parametrize(
    "ending",
    [{"callbacks": lambda run: run.step == 4 and run.stop()}, {"early_stopping": mn.EarlyStopping(1, min_delta=99)}],
)
def test_a_run_that_stops_early_ends_with_statistics(ending, tmp_path):
    regress(tmp_path, steps=99, watch_every=50, validation=BATCHES, validate_every=2, **ending)
    expected = in_numpy(4, 8, [4])
    for kind, field in [("drift", "l2_to_init"), *[("grad", "l2")] * ("early_stopping" in ending)]:
        found = [x[field] for x in events(tmp_path, kind) if x["step"] == 4]
        assert found == pytest.approx([x[field] for x in expected if x["kind"] == kind], rel=1e-5)
    assert events(tmp_path, "grad")[-1]["step"] == 4


@pytest.mark.slow_cases("gpu")
def test_watching_changes_no_bit(device, tmp_path):
    watched, plain = train(tmp_path, device=device, watch_every=2), train(None, device=device)
    assert watched.loss == plain.loss and watched.trainer.report.dispatches == plain.trainer.report.dispatches
    assert_equal(watched.trainer.model.state_dict(), plain.trainer.model.state_dict())
    for step in events(tmp_path, "step")[1::2]:  # with the step's own dropout mask
        norms = [x["l2"] for x in events(tmp_path, "grad") if x["step"] == step["step"]]
        assert np.linalg.norm(norms) == pytest.approx(step["grad_norm"], rel=1e-5)


def test_the_order_and_the_fields(tmp_path):
    train(
        tmp_path,
        steps=5,
        metrics=["accuracy"],
        config={"note": tmp_path, "size": np.int64(3)},
        callbacks=lambda run: run.step == 2 and run.sample(NAME),
    )
    found = events(tmp_path)
    assert (
        " ".join(x["kind"] for x in found)
        == "run_start step step sample step step checkpoint step eval checkpoint run_end"
    )
    assert [x.get("step") for x in found] == [None, 1, 2, 2, 3, 4, 4, 5, 5, 5, 5]
    start, config = found[0], found[0]["config"]
    assert (start["schema"], start["device"], start["resumed_from"]) == (1, "cpu", None)
    assert (config["model"], config["optimizer"]["name"], config["batch_size"], config["note"], config["size"]) == (
        "Model",
        "AdamW",
        8,
        str(tmp_path),
        3,
    )
    assert found[3]["text"] == NAME and found[-1]["reason"] == "finished" and found[1]["throughput"] > 0
    assert found[-3].keys() == {"kind", "t", "phase", "step", "loss", "accuracy"}


def test_what_is_not_finite_is_counted_and_written_as_null(device, tmp_path):
    w, bad = nn.Parameter(np.ones(5000)), np.r_[np.full(4100, np.nan), np.ones(900)]
    with warnings.catch_warnings(action="ignore"):
        mn.fit(
            lambda x: (w * mn.tap(mn.tap(x, "x"), "x")).sum(),
            [bad, np.ones(5000)],
            device=device,
            run_dir=tmp_path,
            watch_every=1,
        )
    first, second = events(tmp_path, "step")
    assert (first["loss"], first["grad_norm"], first["skipped"], second["skipped"]) == (None, None, True, False)
    assert [(x.get("name"), x["l2"], x["nan_count"]) for x in events(tmp_path, "grad", "tap")[:3]] == [
        (name, None, 4100) for name in (None, "x", "x.1")
    ]


def test_a_run_of_skipped_steps_is_logged_and_stops_the_run(tmp_path):
    with pytest.raises(mn.Error, match=r"steps 3 to 23 were all skipped.*debug_nans"):
        train(tmp_path, data=[(X, Y)] * 2 + [(X * np.nan, Y)] * 5000, steps=None, checkpoint_every=None)
    assert [x["skipped"] for x in events(tmp_path, "step")[:23]] == [False] * 2 + [True] * 21
    assert events(tmp_path)[-1]["reason"] == "error" and len(events(tmp_path, "step")) < 1100
    with pytest.raises(mn.Error, match="steps 1 to 12 were all skipped"):
        train(None, data=(X * np.nan, Y))
