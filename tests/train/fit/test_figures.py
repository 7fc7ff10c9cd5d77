"""What callbacks and step events get of each step."""

import json
import logging
import math
import numbers
import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura import nn
from meganeura.train.fit.results import read_results
from tests.support import run_python
from tests.train.fit.job import X, Y, events

KEPT = (np.arange(40) % 5 < np.arange(40) // 8).astype(np.float32) + (np.arange(40) % 8 == 0)


def figures(np, error, kept):
    """For NumPy and for tensors."""
    return {
        "loss": (error**2).mean(),
        "masked": (kept * abs(error)).sum() / kept.sum(),
        "root": np.sqrt((error**2).mean()),
        "lr": (error > 0).sum(),
    }


def run_and_expected(run_dir, size, *callbacks, **settings):
    w, seen = nn.Parameter(np.ones(6)), []

    def model(x, y, kept):
        return {**figures(mn, (x * w).sum(1) - y, kept), "rows": x}

    def note(run):
        seen.append({"loss": run.loss, "grad_norm": run.grad_norm, "rate": run.lr, **run.outputs})

    settings |= {"optimizer": mn.SGD(lambda step: 0.1 / (step + 1)), "callbacks": [note, *callbacks]}
    mn.fit(model, (X, Y, KEPT), shuffle=False, run_dir=run_dir, **settings)
    weights, expected = np.ones(6), []
    for step, start in enumerate(range(0, 40, size)):
        x, y, kept = (array[start : start + size] for array in (X, Y, KEPT))
        gradient = 2 * x.T @ (error := x @ weights - y) / len(x)
        expected.append({**figures(np, error, kept), "grad_norm": np.linalg.norm(gradient), "rate": 0.1 / (step + 1)})
        weights = weights - expected[-1]["rate"] * gradient
    return seen, expected


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.slow_cases("gpu-3")
def test_figures_are_those_of_the_whole_step(device, accumulate, tmp_path):
    seen, expected = run_and_expected(tmp_path, 8 * accumulate, batch_size=8, accumulate=accumulate, device=device)
    assert seen == [pytest.approx(x, rel=1e-5) for x in expected]
    assert {type(value) for x in seen for value in x.values()} == {float}
    for field, name in {"masked": "masked", "root": "root", "lr'": "lr", "lr": "rate"}.items():
        assert_allclose([x[field] for x in events(tmp_path, "step")], [x[name] for x in expected], rtol=1e-5)


def test_steps_that_are_read_together_keep_their_own_outputs(tmp_path):
    w = nn.Parameter(0.0)

    def model(x):
        return {"loss": w * x.sum(), "one" if len(x) == 1 else "two": x.sum()}

    mn.fit(model, [np.full(1 + i % 2, i) for i in range(50)], device="cpu", run_dir=tmp_path)
    found = [(x.get("one"), x.get("two")) for x in events(tmp_path, "step")]
    assert found == [(None, 2 * i) if i % 2 else (i, None) for i in range(50)]


def test_a_validation_keeps_figures_that_have_the_names_of_fields(tmp_path):
    w = nn.Parameter(0.0)

    def model(x):
        return {"loss": w * x.sum(), "t": x.min(), "t'": x.mean(), "step": x.max(), "undefined": x.min() * np.nan}

    history = mn.fit(model, np.arange(3.0), validation=np.arange(3.0, 6), device="reference", run_dir=tmp_path)
    assert [history.validation[0][name] for name in ("t", "t'", "step'", "step")] == [3, 4, 5, 1]
    logged = read_results(tmp_path).validation[1]
    assert [logged[name] for name in ("t''", "t'", "step'")] == [3, 4, 5] and math.isnan(logged["undefined"])


UNTOUCHED = """
import json
own = json.JSONEncoder.default
import meganeura as mn
w = mn.nn.Parameter(1.25)
trainer = mn.fit(lambda x: w * x, [1.0], optimizer=mn.SGD(0), device="reference").trainer
assert json.JSONEncoder.default is own
json.JSONEncoder.default = lambda self, o: "another library's"
assert json.dumps([trainer.accumulate(1.0), 1j]) == json.dumps([1.25, "another library's"])
"""


def test_json_is_left_alone_until_a_user_gets_a_steps_result():
    run_python("-c", UNTOUCHED)


def test_a_steps_result_goes_where_a_float_does(device, caplog):
    w = nn.Parameter(1.25)
    trainer = mn.Trainer(lambda x: w * x, optimizer=mn.SGD(0), device=device)
    for use in (
        json.dumps,
        lambda x: json.dumps({"loss": [x, x * 2], "low": x < 2}, indent=1),
        lambda x: (statistics.mean([x, x]), statistics.fmean([x, 0.75])),
        lambda x: {1.25: "found"}[x],
        lambda x: (math.trunc(x), math.floor(x), x.is_integer(), isinstance(x, numbers.Real), np.isscalar(x)),
    ):
        assert use(trainer.step(1.0)) == use(1.25)
    logging.getLogger("training").warning("%.2f", trainer.step(1.0))
    assert caplog.messages[-1] == "1.25"
    with pytest.raises(TypeError, match="Object of type complex is not JSON serializable"):
        json.dumps(1j)
