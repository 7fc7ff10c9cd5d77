"""However a run is broken off, it ends as the unbroken one does."""

import json
import multiprocessing
import os
import random
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import meganeura as mn
from meganeura import disk
from meganeura.runtime.cpu.backend import _CpuLauncher
from meganeura.train import Trainer, watch
from tests.support import GPU, finish, start_python
from tests.train.fit.job import Model, X, Y, assert_alike, contents, events, figures, train


def start(run_dir, **settings):
    return start_python("tests/train/fit/job.py", run_dir, json.dumps(settings))


def result(history):
    return {"loss": history.loss, **history.trainer.model.state_dict()}


def failing_at(step, error=ZeroDivisionError):
    def callback(run):
        if run.step == step:
            raise error

    return callback


@pytest.mark.parametrize(
    ("device", "kills"),
    [("cpu", 8), *(pytest.param(device, 48, marks=pytest.mark.slow) for device in ("cpu", GPU))],
)
def test_kills_at_random_moments_and_in_every_write(device, kills, tmp_path):
    settings = {"device": device, "steps": 25 * kills, "checkpoint_every": 3, "watch_every": 7, "ema": 0.9}
    whole, chance, broken = train(tmp_path / "whole", **settings), random.Random(0), tmp_path / "broken"
    for kill in range(kills):
        if kill % 2:
            where = ["checkpoint", "events", "renamed", "pruned"][kill // 2 % 4]
            process = start(broken, resume=True, die_in=[where, chance.randrange(1, 5)], **settings)
        else:
            process = start(broken, resume=True, pause=0.003, **settings)
            for _ in range(chance.randrange(1, 12)):
                process.stdout.readline()
            time.sleep(chance.uniform(0, 0.01))
            process.kill()
        status, output = finish(process)
        assert status == -signal.SIGKILL if os.name == "posix" else status and "Traceback" not in output, output
    resumed = train(broken, resume=True, **settings)
    assert events(broken, "run_start")[-1]["resumed_from"] > 0
    assert_equal(result(resumed), result(whole))
    assert resumed.validation == whole.validation and figures(broken) == figures(tmp_path / "whole")
    assert contents(broken).keys() == contents(tmp_path / "whole").keys()
    assert [event["step"] for event in events(broken, "checkpoint")] == [
        event["step"] for event in events(tmp_path / "whole", "checkpoint")
    ]
    times = [event["t"] for event in events(broken)]
    assert times == sorted(times)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix
def test_a_signal_saves_first_and_then_takes_its_course(number, tmp_path):
    status, output = finish(start(tmp_path / "run", send=[number, 7, 0]))
    assert status == -number, output
    assert [(x["kind"], x["step"]) for x in events(tmp_path / "run")[-2:]] == [("checkpoint", 7), ("run_end", 7)]
    assert events(tmp_path / "run")[-1]["reason"] == "interrupted"
    assert_equal(result(train(tmp_path / "run", resume=True)), result(train(None)))


def test_a_signal_ends_the_wait_for_data(tmp_path):
    def stalling():
        yield from [(X, Y)] * 2
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("it went on waiting")

    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, data=stalling(), device="reference")
    assert events(tmp_path, "checkpoint")[-1]["step"] == 2
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(Trainer, "_build", 2), (watch._Probe, "__init__", 2)], ids=["short batch", "drift"]
)
def test_ctrl_c_in_the_compiler_leaves_no_half_step(owner, name, call, tmp_path, monkeypatch):
    def counting(run):
        run.state["steps"] = run.state.get("steps", 0) + 1
        run.sample(str(run.state["steps"]))

    def compiling(*arguments):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
            raise mn.errors.CompileError("the compiler got the signal too")
        return real(*arguments)

    settings = {"batch_size": 7, "accumulate": 2, "watch_every": 2, "steps": 4, "callbacks": counting}
    settings |= {"device": "reference", "resume": True}
    whole, real, calls = train(tmp_path / "whole", **settings), getattr(owner, name), iter(range(1, 99))
    monkeypatch.setattr(owner, name, compiling)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", **settings)
    [saved] = events(tmp_path / "run", "checkpoint")
    resumed = train(tmp_path / "run", **settings)
    assert events(tmp_path / "run", "run_start")[-1]["resumed_from"] == saved["step"]
    for key, value in result(whole).items():  # a checkpoint rounds the reference device's float64
        assert_allclose(result(resumed)[key], value, rtol=1e-5)
    assert_alike(figures(tmp_path / "run"), figures(tmp_path / "whole"), 1e-4)


@pytest.mark.posix
def test_a_worker_that_was_forked_in_the_run_can_be_ended(tmp_path):
    def forking(run):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        (worker := context.Process(target=lambda: (ready.set(), time.sleep(30)))).start()
        ready.wait()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM

    train(tmp_path, steps=1, callbacks=forking, device="reference")


def test_a_run_in_a_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, tmp_path, device="reference").result().reason == "finished"


class Interrupting(list):
    """Validation batches, with a Ctrl-C among those of the second validation."""

    rounds = 0

    def __iter__(self):
        self.rounds += 1
        for batch in super().__iter__():
            if self.rounds == 5:  # three go into checking them
                signal.raise_signal(signal.SIGINT)
            yield batch


@pytest.mark.parametrize("validate_every", [None, 3])
def test_an_interrupted_validation_is_made_up_for(validate_every, tmp_path):
    batches, settings = [(X[:8], Y[:8])] * 2, {"validate_every": validate_every}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, validation=Interrupting(batches), **settings)
    assert len(events(tmp_path, "eval")) == 1
    resumed = train(tmp_path, validation=batches, resume=True, **settings)
    assert resumed.validation == train(None, validation=batches, **settings).validation


def shards(folder):
    if not (folder / "shards").exists():
        mn.data.write_shards(folder / "shards", [np.arange(241) * 7 % 11], 50)
    tokens = mn.data.TokenShards(folder / "shards", 6)

    class Labelled(mn.data.Dataset):
        def __len__(self):
            return len(tokens)

        def __getitem__(self, numbers):
            inputs, targets = tokens[numbers]
            return inputs / 10, targets[:, 0] % 3

    return Labelled()


BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 40, 8)]


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (lambda _: (X, Y), {"epochs": 3, "steps": None}),
        (lambda _: (X, Y), {"accumulate": 2, "optimizer": mn.Muon(0.01)}),
        (lambda _: (X, Y), {"early_stopping": mn.EarlyStopping(8, min_delta=9), "validate_every": 1}),
        (lambda _: BATCHES, {}),
        (lambda _: iter(BATCHES * 3), {}),
        (shards, {}),
    ],
    ids=["epochs", "accumulated", "early stopping", "list", "iterator", "shards"],
)
def test_a_failure_in_the_second_epoch(data, settings, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, data=data(tmp_path), callbacks=[failing_at(9)], **settings)
    assert events(tmp_path)[-1]["reason"] == "error"
    resumed, whole = (
        train(tmp_path, data=data(tmp_path), resume=True, **settings),
        train(None, data=data(tmp_path), **settings),
    )
    assert events(tmp_path, "run_start")[-1]["resumed_from"] == 8
    assert_equal(result(resumed), result(whole))
    assert (resumed.validation, resumed.reason) == (whole.validation, whole.reason)


def test_a_run_goes_on_on_the_other_device(device, tmp_path):
    train(tmp_path, device=device, steps=7)
    resumed = train(tmp_path, device={"cpu": GPU, GPU: "cpu"}[device], resume=True)
    assert_allclose(resumed.loss, train(None).loss, rtol=1e-4)


def test_a_finished_run_is_loaded_and_left_as_it_is(tmp_path):
    first, before = train(tmp_path), contents(tmp_path)
    again = train(tmp_path, resume=True, callbacks=[failing_at(13)])
    assert_equal(result(again), result(first))
    assert (again.validation, again.reason, again.best_checkpoint) == (
        first.validation,
        "finished",
        first.best_checkpoint,
    )
    assert contents(tmp_path) == before
    assert_equal(result(train(tmp_path, resume=True, steps=14)), result(train(None, steps=14)))


def test_a_finished_run_says_that_it_trains_nothing(tmp_path, capsys):
    train(tmp_path, optimizer=mn.AdamW(0.01))
    with warnings.catch_warnings(action="error"):
        train(tmp_path, optimizer=mn.AdamW(0.01), resume=True, progress=True, checkpoint_every=2)
    assert "so nothing was trained" in " ".join(capsys.readouterr().err.split())
    with pytest.warns(RuntimeWarning, match="trained. It had lr=0.01, not 0.1, and clip_norm=None, not 1.") as caught:
        train(tmp_path, optimizer=mn.AdamW(0.1), clip_norm=1, resume=True)
    assert caught[0].filename.endswith("job.py")


def test_the_batch_size_may_change(tmp_path):
    train(tmp_path, steps=2, batch_size=4, validation=None)
    assert len(train(tmp_path, resume=True, steps=None, epochs=1).loss) == 2 + 4


def test_callbacks_keep_their_state(tmp_path):
    def counting(run):
        run.state["sum"] = run.state.get("sum", 0) + run.step
        run.sample(str(run.state["sum"]))

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, callbacks=[counting, failing_at(6, KeyboardInterrupt)])
    train(tmp_path, callbacks=[counting], resume=True)
    assert [int(x["text"]) for x in events(tmp_path, "sample")] == np.arange(1, 13).cumsum().tolist()


def test_the_callbacks_state_may_hold_numpys_numbers_and_the_loss(tmp_path):
    def noting(run):
        seen.append(dict(run.state))
        run.state.update(loss=run.loss, count=np.int64(3), rates=np.ones(2))

    seen = []
    history = train(tmp_path, steps=1, callbacks=noting, device="reference")
    train(tmp_path, steps=2, callbacks=noting, device="reference", resume=True)
    assert seen[1] == {"loss": history.loss[0], "count": 3, "rates": [1, 1]}


def test_tuned_kernels_come_with_the_checkpoint(tmp_path, monkeypatch):
    def source(cache, sign, **settings):
        """On a machine where the last variant is fastest, or the first."""
        monkeypatch.setattr(disk, "cache_dir", lambda: tmp_path / cache)
        timer = lambda self, packs: lambda: [(x, 2.0 ** (sign * x.start)) for x in packs]  # noqa: E731
        monkeypatch.setattr(_CpuLauncher, "timer", timer)
        history = mn.fit(
            mn.nn.Linear(600, 600, bias=False),
            [(np.ones((600, 600)),) * 2],
            loss=mn.mse_loss,
            device="cpu",
            tune=True,
            **settings,
        )
        return history.trainer._last.executable.launchers[0].codes

    first = source("a", -1, run_dir=tmp_path / "run")
    assert source("b", 1) != first
    assert source("b", 1, run_dir=tmp_path / "run", resume=True, steps=2) == first


def test_a_function_finds_its_parameters_again(tmp_path):
    def run(**settings):
        mn.seed(0)
        model = Model()
        mn.fit(
            lambda x, y: mn.cross_entropy(model(x), y),
            (X, Y),
            batch_size=8,
            device="reference",
            run_dir=tmp_path,
            **settings,
        )
        return model.state_dict()

    assert_equal(run(), run(resume=True))


def test_a_run_that_had_finished_still_shows_its_step(tmp_path):
    first, again = (train(tmp_path, steps=2, resume=True).trainer for _ in range(2))
    weights = again.model.state_dict()
    assert again.report.kernels == first.report.kernels
    assert len(again.profile(runs=1).kernels) == len(first.profile(runs=1).kernels)
    assert again.dump().count("matmul kernel") == first.dump().count("matmul kernel") > 0
    np.testing.assert_equal(again.model.state_dict(), weights)
