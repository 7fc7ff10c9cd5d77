"""Drift by token, against counts and distances that NumPy takes from the data and the weights."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal

import meganeura as mn
from meganeura import nn
from meganeura.cli import report
from meganeura.train.fit import tokens
from tests.support import run_python
from tests.train.fit.job import assert_alike, events, figures
from tests.train.fit.test_ranks import launcher

IDS = np.random.default_rng(0).zipf(1.5, (19, 3)) % 10  # of 12 rows, so two are never seen


class Model(nn.Module):
    def __init__(self):
        self.tokens, self.places = nn.Embedding(12, 4), nn.Embedding(3, 4)

    def forward(self, ids):
        return ((self.tokens(ids) + self.places(np.arange(3)) - 1) ** 2).mean()


def train(run_dir, model=None, **settings):
    """Five steps make an epoch."""
    mn.seed(0)
    usual = {"batch_size": 4, "steps": 7, "shuffle": False, "watch_every": 3, "watch_tokens": True, "seed": 0}
    usual |= {"optimizer": mn.SGD(0.5), "device": "reference"}
    return mn.fit(model or Model(), (IDS,), run_dir=run_dir, **usual | settings)


def rows(run_dir, step):
    return [x for x in events(run_dir, "drift") if "token_id" in x and x["step"] == step]


def counts(*ids):
    return np.bincount(np.concatenate(ids, axis=None), minlength=12).tolist()


@pytest.mark.slow_cases("gpu")
def test_the_figures_are_numpys_and_watching_changes_no_bit(device, tmp_path):
    first = (model := Model()).tokens.weight.numpy()
    history = train(tmp_path, model, device=device)
    last, found = model.tokens.weight.numpy(), rows(tmp_path, 7)
    assert [(x["param"], x["token_id"]) for x in found] == [("tokens.weight", i) for i in range(12)]
    assert [x["freq"] for x in rows(tmp_path, 3)] == counts(IDS[:12])
    assert [x["freq"] for x in found] == counts(IDS, IDS[:8])
    assert_allclose([x["l2_to_init"] for x in found], np.linalg.norm(last - first, axis=1), atol=1e-6)
    cosines = (first * last).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(last, axis=1)
    assert_allclose([x["cos_to_init"] for x in found], cosines, atol=1e-6)
    assert history.loss == train(None, device=device, watch_every=None, watch_tokens=False).loss


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_that_goes_back_to_a_checkpoint_counts_each_batch_once(accumulate, tmp_path):
    train(tmp_path / "whole", accumulate=accumulate)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", accumulate=accumulate, checkpoint_every=2, callbacks=lambda run: 1 / (5 - run.step))
    train(tmp_path / "run", accumulate=accumulate, resume=True)
    assert [x["freq"] for x in rows(tmp_path / "run", 7)] == counts(*[IDS] * accumulate, IDS[:8])
    assert_alike(figures(tmp_path / "run"), figures(tmp_path / "whole"), 1e-4)


@pytest.mark.parametrize(("accumulate", "method"), [(1, "_take"), (2, "_apply")])
def test_a_step_that_ctrl_c_prevents_is_not_counted(accumulate, method, tmp_path, monkeypatch):
    """As when it ends the compiler of one more program."""

    def interrupted(*_):
        raise KeyboardInterrupt

    def before_the_third(run):
        if run.step == 2:
            monkeypatch.setattr(run.trainer, method, interrupted)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, accumulate=accumulate, callbacks=before_the_third)
    assert [x["step"] for x in events(tmp_path, "checkpoint")] == [2]
    train(tmp_path, accumulate=accumulate, resume=True)
    assert [x["freq"] for x in rows(tmp_path, 7)] == counts(*[IDS] * accumulate, IDS[:8])


def tied(table, ids):
    return mn.cross_entropy(table[ids] @ table.T, ids)


def test_a_tied_embedding_of_a_function_counts_only_its_lookups(tmp_path):
    for steps in 2, 7:
        table = nn.Parameter(np.eye(12, 4))
        train(tmp_path, partial(tied, table), steps=steps, resume=True)
    assert [x["freq"] for x in rows(tmp_path, 7)] == counts(IDS, IDS[:8])


def test_counts_pass_32_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "INT_MAX", 30)  # the device's counts are read after every other step
    train(tmp_path / "small", watch_every=7)
    assert [x["freq"] for x in rows(tmp_path / "small", 7)] == counts(IDS, IDS[:8])
    with monkeypatch.context() as patch:
        patch.setattr(tokens.Tokens, "counts", lambda self: {"tokens.weight": np.full(12, 2**40)})
        train(tmp_path / "large", steps=5)
    train(tmp_path / "large", resume=True)
    assert [x["freq"] - 2**40 for x in rows(tmp_path / "large", 7)] == counts(IDS[:8])


def looped(table, ids):
    return mn.scan(lambda total, column: (total + table[column].sum(-1), None), np.zeros(len(ids)), ids.T)[0].sum()


LOOKUPS = {
    "twice": lambda table, ids: table[ids].sum() + table[-1 - ids[:, 0]].sum(),
    "in a loop": looped,
    "drawn": lambda table, ids: table[mn.where(mn.random.uniform(ids.shape) < 0.5, 11, ids)].sum(),
    "by the weights": lambda table, ids: table[(ids + mn.argmax(-table[:, 0])) % 12].sum(),
}


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_ids_that_the_model_computes_are_counted(lookup, device, tmp_path):
    """Each lookup takes 1 from its row, so the weights hold the counts."""
    table = nn.Parameter(np.zeros((12, 1)))
    train(tmp_path, lambda ids: LOOKUPS[lookup](table, ids), optimizer=mn.SGD(1), accumulate=2, device=device)
    assert_allclose([x["freq"] for x in rows(tmp_path, 7)], -table.numpy()[:, 0], atol=1e-4)


@pytest.mark.slow
def test_a_pytorch_embedding(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(12, 4, padding_idx=1))
    settings = {"run_dir": tmp_path, "watch_every": 9, "watch_tokens": True, "device": "reference"}
    mn.fit(model, (IDS, np.ones((19, 3, 4))), loss=mn.mse_loss, **settings)
    assert [(x["param"], x["freq"]) for x in rows(tmp_path, 1)] == [("0.weight", n) for n in counts(IDS)]


def test_a_large_vocabulary_logs_few_rows_of_every_size_of_count(tmp_path, rng):
    train(tmp_path, watch_tokens=5)
    found, seen = rows(tmp_path, 7), counts(IDS, IDS[:8])
    assert len(found) == 5 and all(x["freq"] == seen[x["token_id"]] for x in found)
    assert {max(seen), 0} <= {x["freq"] for x in found}
    zipf = rng.permutation(10**6 // np.arange(1, 150_001))
    chosen = zipf[tokens.chosen_rows(zipf, 256)]
    assert np.histogram(chosen, [10, 100, 1000, 10**4, 10**5])[0].min() > 40
    for size in range(1, 40):
        for most in range(1, 42):
            assert len(set(tokens.chosen_rows(zipf[:size], most))) == min(size, most)


def test_without_an_embedding_that_is_trained_it_warns(tmp_path):
    (model := Model()).tokens.freeze()
    with pytest.warns(RuntimeWarning, match="watch_tokens logs nothing"):
        train(tmp_path, model)
    with pytest.raises(mn.Error, match="pass watch_every= too"):
        train(tmp_path / "other", watch_every=None)


def test_the_report_plots_the_last_rows_and_keeps_them_out_of_the_layers(tmp_path):
    train(tmp_path / "rows"), train(tmp_path / "plain", watch_tokens=False)
    figure, plain = report.draw(tmp_path / "rows"), report.draw(tmp_path / "plain")
    figure.savefig(tmp_path / "report.svg")
    for axes, field in zip(figure.subfigs[2].axes, ["l2_to_init", "cos_to_init"], strict=True):
        assert axes.collections[0].get_offsets().tolist() == [[x["freq"], x[field]] for x in rows(tmp_path / "rows", 7)]
    assert len(plain.subfigs) == 2
    assert_equal(*(x.subfigs[1].axes[1].collections[0].get_array().data for x in (figure, plain)))


RANKS = """
import sys
from tests.train.fit.test_tokens import train
for steps in 4, 9:
    train(sys.argv[1], batch_size=3, steps=steps, resume=True, distributed=True)
"""


@pytest.mark.slow
def test_ranks_add_up_their_counts(tmp_path):
    """The last batch of an epoch leaves one rank with no example."""
    run_python("-c", RANKS, tmp_path, launcher=launcher())
    assert [x["freq"] for x in rows(tmp_path, 9)] == counts(IDS, IDS, IDS[:6])
