"""`compare_with` and `meganeura compare`."""

import io
import json
import math
import re
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest

import meganeura as mn
from meganeura.cli import compare, main
from meganeura.train.fit.results import read_results
from tests.released import test_files as released
from tests.support import run_python
from tests.train.fit.job import contents, events, without_state
from tests.train.fit.test_ranks import launcher


def train(run_dir, lr=0.02, **settings):
    usual = {"optimizer": mn.AdamW(lr), "batch_size": 9, "epochs": 4, "watch_every": None, "device": "reference"}
    return without_state(run_dir, **usual | settings)


def replay(run_dir, losses, **settings):
    """A run whose steps have these losses."""
    w, batches = mn.nn.Parameter(0.0), [np.array([x]) for x in losses]
    settings |= {"optimizer": mn.SGD(0), "device": "reference", "run_dir": run_dir}
    return mn.fit(lambda x: (x + w).mean(), batches, **settings)


def comparisons(run_dir):
    return [{name: value for name, value in x.items() if name != "t"} for x in events(run_dir, "compare")]


def test_each_loss_that_both_runs_have_is_compared(tmp_path):
    other = train(tmp_path / "other", epochs=3)
    own = train(tmp_path / "run", 0.05, compare_with=tmp_path / "other", validate_every=2)
    expected = [("train", i, a - b) for i, (a, b) in enumerate(zip(own.loss, other.loss), 1)]
    expected.insert(6, ("validation", 6, own.validation[2]["loss"] - other.validation[1]["loss"]))
    for event, (phase, step, delta) in zip(events(tmp_path / "run", "compare"), expected, strict=True):
        assert (event["phase"], event["step"]) == (phase, step)
        assert (event["loss_delta"], event["ppl_ratio"]) == pytest.approx((delta, math.exp(delta)), abs=1e-6)
    assert own.reason == "finished" and own.loss == train(None, 0.05).loss


@pytest.mark.filterwarnings("ignore:.*changed nothing")
def test_the_verdicts(tmp_path):
    replay(tmp_path / "other", [2.1] * 7 + [np.nan] * 2)
    losses = [*(2.1 + np.log([1, 1.009, 1.011, 0.991, 0.989])), 1e4, np.nan, np.nan, 5]
    replay(tmp_path / "run", losses, compare_with=tmp_path / "other")
    found = events(tmp_path / "run", "compare")
    assert " ".join(x["verdict"] for x in found) == "par par behind par ahead behind behind par ahead"
    assert found[0]["loss_delta"] == 0 and [x["ppl_ratio"] for x in found[5:]] == [None] * 4


@pytest.mark.parametrize("other", [1e-3, -1e-3])
def test_small_losses_are_par_only_within_a_hundredth_of_themselves(other, tmp_path):
    replay(tmp_path / "other", [other] * 5)
    replay(tmp_path / "run", other + np.array([9e-6, 11e-6, -9e-6, -11e-6, 5e-3]), compare_with=tmp_path / "other")
    assert " ".join(x["verdict"] for x in events(tmp_path / "run", "compare")) == "par behind par ahead behind"


@pytest.mark.parametrize("broken_at", [None, 5, 7])
def test_a_run_ends_at_the_step_at_which_it_has_stayed_behind(broken_at, tmp_path):
    replay(tmp_path / "other", [1] * 12)
    losses, settings = [2, 2, 1, 2, 0, 2, 2, 2, 2, 0, 0, 0], {"compare_with": tmp_path / "other", "resume": True}
    if broken_at:
        replay(tmp_path / "run", losses, steps=broken_at, stop_behind=3, **settings)
    history = replay(tmp_path / "run", losses, stop_behind=3, **settings)
    assert (history.reason, len(history.loss), events(tmp_path / "run")[-1]["reason"]) == ("behind", 8, "behind")
    before = contents(tmp_path / "run")
    assert replay(tmp_path / "run", losses, stop_behind=3, **settings).reason == "behind"
    assert contents(tmp_path / "run") == before
    assert replay(tmp_path / "run", losses, **settings).reason == "finished"
    assert [x["loss_delta"] + 1 for x in events(tmp_path / "run", "compare")] == losses


def test_a_run_is_not_behind_past_the_others_end(tmp_path):
    replay(tmp_path / "other", [1] * 2)
    assert replay(tmp_path / "run", [2] * 9, compare_with=tmp_path / "other", stop_behind=3).reason == "finished"


def test_with_validation_those_are_counted_also_after_a_crash(tmp_path):
    train(tmp_path / "other", 0.05)
    settings = {"lr": 1e-3, "compare_with": tmp_path / "other", "stop_behind": 3, "resume": True}
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", callbacks=lambda run: 1 / (8 - run.step), **settings)
    for name in "run", "whole":
        history = train(tmp_path / name, **settings)
        assert (history.reason, len(history.loss)) == ("behind", 9)
    for ours, theirs in zip(comparisons(tmp_path / "run"), comparisons(tmp_path / "whole"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-6)


@pytest.mark.parametrize("length", [{"steps": 3}, {"epochs": 1}])
def test_a_run_that_validates_only_at_its_end_is_compared_there(length, tmp_path):
    settings = {"validation": [np.array([1.0])], "validate_every": 100} | length
    replay(tmp_path / "other", [1, 1, 1], **settings)
    history = replay(tmp_path / "run", [1, 1, 1], compare_with=tmp_path / "other", stop_behind=3, **settings)
    assert history.reason == "finished"
    assert [(x["step"], x["verdict"]) for x in comparisons(tmp_path / "run") if x["phase"] == "validation"] == [
        (3, "par")
    ]


RANKS = """
import sys
from tests.train.fit.test_comparison import train
history = train(sys.argv[1], 1e-3, compare_with=sys.argv[2], stop_behind=2, batch_size=5, distributed=True)
print(f"{history.reason} at {len(history.loss)}\\n", end="")
"""


@pytest.mark.slow
def test_ranks_stop_together(tmp_path):
    train(tmp_path / "other", 0.05)
    assert run_python("-c", RANKS, tmp_path / "run", tmp_path / "other", launcher=launcher()).count("behind at 6") == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compare_with": "none"}, "cannot read none.events.jsonl"),
        ({"compare_with": "./run"}, "the run's own folder"),
        ({"compare_with": 3}, "expected the name of a run's folder"),
        ({"compare_with": "other", "run_dir": None}, "pass run_dir= too"),
        ({"stop_behind": 2}, "compare_with="),
        ({"compare_with": "other", "stop_behind": True}, "a number of verdicts"),
        ({"compare_with": "other", "stop_behind": 2}, "has none at a step at which this run has one"),
    ],
)
def test_mistakes(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replay("other", [1])
    with pytest.raises(mn.Error, match=message):
        train(**{"run_dir": "run"} | settings)
    assert not (tmp_path / "run").exists()


def test_a_released_run_is_compared_with_and_resumes_with_a_comparison(tmp_path, capsys):
    old = released.HERE / "batches"
    replay(tmp_path / "new", [1] * 9, compare_with=old)
    deltas = [x["loss_delta"] for x in events(tmp_path / "new", "compare")]
    assert deltas == pytest.approx([1 - x["loss"] for x in events(old, "step")])
    released.run_of_batches(shutil.copytree(old, tmp_path / "old"), 7, compare_with=tmp_path / "new")
    assert [x["step"] for x in events(tmp_path / "old", "compare")] == [6, 7]
    main(["compare", str(old), *(str(released.HERE / x) for x in ("run", "command")), "-o", str(tmp_path / "a.svg")])
    assert cells(capsys.readouterr().out)["optimizer.name"] == ["SGD", "Muon", "AdamW"]


def test_a_setting_that_the_output_cannot_encode_is_escaped(tmp_path):
    runs = [str(tmp_path / name) for name in "ab"]
    replay(runs[0], [1], config={"note": "霧"}), replay(runs[1], [2])
    with redirect_stdout(io.TextIOWrapper(output := io.BytesIO(), "cp1252", write_through=True)):
        main(["compare", *runs, "-o", str(tmp_path / "a.svg")])
        found = cells(output.getvalue().decode())
    assert (found["note"], found["compared by"], found["verdict"][1]) == (
        [r"\u9727", "-"],
        ["-", "last tenth up to 1"],
        "behind",
    )


def test_schedules_and_sizes_of_models_are_settings(tmp_path):
    for width, warmup in (3, 1), (5, 2):
        settings = {"optimizer": mn.SGD(mn.warmup_cosine(0.1, warmup, 9)), "device": "reference"}
        mn.fit(
            mn.nn.Linear(2, width),
            (np.ones((1, 2)), [0]),
            loss=mn.cross_entropy,
            run_dir=tmp_path / str(width),
            **settings,
        )
    found = cells(compare.table("ab", [read_results(tmp_path / name) for name in "35"]))
    assert found["parameters"] == ["9", "15"]
    assert found["optimizer.lr"] == ["warmup_cosine(0.1, 1, 9, 0.0)", "warmup_cosine(0.1, 2, 9, 0.0)"]


def cells(table):
    """Of rows with one name, the last."""
    return {name: rest for name, *rest in (re.split("  +", line) for line in table.splitlines())}


def test_the_command_prints_what_differs_and_draws_the_curves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, long = ["a", r"_$\no{$"], "x" * 90
    a = train(names[0], config={"data": f"{long}1{long}", "note": "\x1b[2J\n"})
    b = train(names[1], 0.05, epochs=3, config={"data": f"{long}2{long}"})
    with (tmp_path / "a/events.jsonl").open("a") as file:
        file.write('{"kind": "step", "t": 1')
    main(["compare", *names])
    settings, results, verdicts, _ = map(cells, capsys.readouterr().out.split("\n\n"))
    assert ["x1x" in x for x in settings.pop("data")] == [True, False]
    assert settings == {
        "": names,
        "epochs": ["4", "3"],
        "optimizer.lr": ["0.02", "0.05"],
        "note": [json.dumps("\x1b[2J\n"), "-"],
    }
    assert results["steps"] == ["12", "9"]
    assert [*map(float, results["loss of the last tenth"])] == pytest.approx([np.mean(a.loss[10:]), b.loss[8]], 1e-4)
    assert results["last validation accuracy"] == [f"{x.validation[-1]['accuracy']:.5g}" for x in (a, b)]
    assert verdicts["compared by"] == ["-", "validation at 9"] and verdicts["verdict"] == ["-", "ahead"]
    assert float(verdicts["loss_delta"][1]) == pytest.approx(b.validation[2]["loss"] - a.validation[2]["loss"], 1e-3)
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")

    axes = compare.draw(names, [read_results(x) for x in names]).axes[0]
    expected = [curve for run in (a, b) for curve in (run.loss, [x["loss"] for x in run.validation])]
    assert [list(line.get_ydata()) for line in axes.lines] == [pytest.approx(x) for x in expected]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == names
