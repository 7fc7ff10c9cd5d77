"""Saved state is one step's, and whole."""

import signal
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file

import meganeura as mn
from meganeura import nn
from tests.support import GPU


class Counters(nn.Module):
    """Under `SGD(1)` every weight is the sum of the gains of the steps so far."""

    def __init__(self, count=6):
        self.weights, self.gain = [nn.Parameter(np.zeros(i + 1)) for i in range(count)], 1.0

    def forward(self, x):
        return -sum(w.sum() for w in self.weights) * (x * self.gain).mean()


ONES = np.ones(2, np.float32)


def counting(device="reference", **settings):
    return mn.Trainer(Counters(), optimizer=mn.SGD(1), device=device, **settings)


def values(model):
    return set(np.concatenate(list(model.state_dict().values())).tolist())


def loaded(path, **settings):
    (trainer := counting(**settings)).load(path)
    return trainer.steps, values(trainer.model)


def interrupted(function, line):
    """Calls it with a Ctrl-C at the start of that many-th line of Python. False if it has fewer."""
    left = iter(range(line, -(10**9), -1))

    def tracer(frame, event, _):
        if event == "line" and not next(left):
            signal.raise_signal(signal.SIGINT)
        return tracer

    sys.settrace(tracer)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_saving_inside_averaged(device, tmp_path):
    trainer = counting(device, ema=0.5)
    trainer.step(ONES), trainer.step(ONES)
    with trainer.averaged():
        trainer.save(tmp_path / "saved")
        assert values(trainer.model) == {1.25}
        for attempt in lambda: trainer.step(ONES), lambda: trainer.load(tmp_path / "saved"):
            with pytest.raises(mn.Error, match="would be undone"):
                attempt()
    assert loaded(tmp_path / "saved", ema=0.5) == (2, {2})


@pytest.mark.parametrize("parts", [1, 2])
def test_ctrl_c_anywhere_in_a_step(device, parts, tmp_path):
    trainer = counting(device)

    before = None
    for line in (-1, *range(0, 10**5, 1 + 36 * (parts - 1))):
        if before != (before := trainer.steps):
            [trainer.accumulate(ONES) for _ in range(parts - 1)]
        if not interrupted(lambda: trainer.step(ONES), line) and line >= 0:
            break
        assert values(trainer.model) == {trainer.steps}
    trainer.save(tmp_path / "saved")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert line > 50 and loaded(tmp_path / "saved") == (trainer.steps, {trainer.steps})


def test_saving_from_a_signals_handler(tmp_path):
    trainer, saved = counting("cpu"), []
    trainer.step(ONES)
    signal.signal(
        signal.SIGINT, lambda *_: (trainer.save(tmp_path / "saved"), saved.append(loaded(tmp_path / "saved")))
    )
    try:
        for line in range(0, 150, 3):
            interrupted(lambda: trainer.step(ONES), line)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert len(saved) > 20 and not [steps for steps, weights in saved if weights != {steps}]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_saving_from_another_thread(device, accumulate, tmp_path):
    found, threads = [], []

    def watch(run):
        try:
            for _ in range(15):
                run.trainer.save(tmp_path / "saved")
                steps, weights = loaded(tmp_path / "saved")
                found.append(weights == {steps} and len(values(run.trainer.model)) == 1)
        finally:
            run.stop()

    def start(run):
        if not threads:
            threads.append(threading.Thread(target=watch, args=[run]))
            threads[0].start()

    before, settings = sys.getswitchinterval(), {"accumulate": accumulate, "callbacks": [start], "device": device}
    sys.setswitchinterval(1e-5)
    try:
        mn.fit(Counters(), (np.ones(64),), steps=10**6, optimizer=mn.SGD(1), **settings)
    finally:
        sys.setswitchinterval(before)
    threads[0].join()
    assert found == [True] * 15


def test_an_adapter_is_all_that_training_changed(device, tmp_path, rng):
    def base():
        mn.seed(0)
        return nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))

    x, y = 3 + rng.normal(size=(16, 1, 2, 2)), rng.integers(0, 2, 16)
    mn.fit(model := nn.add_lora(base(), 2), (x, y), loss=mn.cross_entropy, steps=20, device=device)
    nn.save_lora(model, tmp_path)
    assert_equal(nn.load_lora(base(), tmp_path).state_dict(), model.state_dict())
    mn.fit(nn.merge_lora(model), (x, y), loss=mn.cross_entropy, device="reference")
    assert model[1].num_batches_tracked.numpy() == 1


def test_when_the_best_is_damaged_the_best_that_is_left_loads(tmp_path):
    def steer(run):
        run.trainer.model.gain = [1, -1, -1, -1, 0.25, 10, 0][run.step - 1]

    class Judged(Counters):
        def forward(self, x):
            return super().forward(x) if mn.is_training() else -self.weights[0].sum()

    settings = {"validation": (ONES,), "optimizer": mn.SGD(1), "device": "reference", "checkpoint_every": 1}
    history = mn.fit(Judged(), (ONES,), steps=7, run_dir=tmp_path, callbacks=[steer], **settings)
    assert [-x["loss"] for x in history.validation] == [1, 2, 1, 0, -1, -0.75, 9.25]
    history.best_checkpoint.write_bytes(history.best_checkpoint.read_bytes()[:-1])
    with pytest.warns(RuntimeWarning, match="Going back"), pytest.warns(RuntimeWarning, match="left is of step 6"):
        mn.load_weights(model := Counters(), tmp_path)
    assert values(model) == {-0.75}


def test_a_run_stores_frozen_weights_once(tmp_path, rng):
    data = rng.normal(size=(8, 256)), rng.normal(size=(8, 256))

    def run(folder, steps, **settings):
        mn.seed(0)
        model = nn.add_lora(nn.Sequential(nn.Linear(256, 256)), 2)
        settings |= {"loss": mn.mse_loss, "checkpoint_every": 1, "device": "reference", "resume": True}
        return mn.fit(model, data, steps=steps, run_dir=tmp_path / folder, **settings).trainer.model

    run("run", 3)
    model, [frozen] = run("run", 5), (tmp_path / "run").glob("frozen-*")
    assert_allclose(model[0].lora.B.numpy(), run("whole", 5)[0].lora.B.numpy(), atol=1e-8)
    assert all(path.stat().st_size < frozen.stat().st_size / 10 for path in (tmp_path / "run").glob("step-*"))
    assert set(load_file(frozen)) == {"model/0.weight", "model/0.bias"}
    mn.load_weights(other := nn.add_lora(nn.Sequential(nn.Linear(256, 256)), 2), tmp_path / "run")
    assert_equal(other.state_dict(), model.state_dict())

    run("run", 9, callbacks=[lambda run: run.trainer.model.unfreeze()])
    assert not frozen.exists()
    (tmp_path / "whole" / frozen.name).unlink()
    with pytest.raises(mn.Error, match=f"needs its run's frozen weights beside it, in {frozen.name}"):
        mn.load_weights(other, tmp_path / "whole")


class Plain:
    """What a trainer of `Counters` with `SGD` and `ema=0.5` should hold."""

    def __init__(self):
        self.steps, self.weights, self.averages = 0, np.zeros(3), np.zeros(3)

    def step(self, gradient, rate, decay, frozen):
        moved = self.weights - rate * (decay * self.weights - gradient)
        self.steps, self.weights = self.steps + 1, np.where(frozen, self.weights, moved)
        self.averages = np.where(frozen, self.averages, (self.averages + self.weights) / 2)

    def state(self):
        return self.steps, self.weights.copy(), self.averages.copy()


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(("reference", seed) for seed in range(8)),
        *(pytest.param(device, seed, marks=pytest.mark.slow) for device in ("cpu", GPU) for seed in range(2)),
        *(pytest.param("reference", seed, marks=pytest.mark.slow) for seed in range(8, 60)),
    ],
)
@pytest.mark.filterwarnings("ignore:this is compiled")
def test_steps_changes_saves_loads_and_interrupts_in_any_order(device, seed, tmp_path):
    rng, model, plain, files = np.random.default_rng(seed), Counters(3), Plain(), []
    trainer = mn.Trainer(model, optimizer=mn.SGD(0.5), device=device, ema=0.5)
    waiting = []

    def held():
        return [w.numpy().mean() for w in model.weights]

    def step(line=None):
        batch, optimizer = rng.normal(size=rng.integers(1, 3)).astype(np.float32), trainer.optimizer
        before = trainer.steps
        trainer.step(batch) if line is None else interrupted(lambda: trainer.step(batch), line)
        if trainer.steps > before:
            gradient = np.concatenate([*waiting, batch * model.gain]).mean()
            plain.step(gradient, optimizer.lr, optimizer.weight_decay, [w.frozen for w in model.weights])
            waiting.clear()

    def accumulate():
        trainer.accumulate(batch := rng.normal(size=2).astype(np.float32))
        waiting.append(batch * model.gain)

    def save():
        trainer.save(path := tmp_path / str(len(files)))
        files.append((path, plain.state()))

    def save_averaged():
        with trainer.averaged():
            assert_allclose(held(), plain.averages, atol=1e-4)
            save()

    def load():
        path, (plain.steps, plain.weights, plain.averages) = files[rng.integers(len(files))]
        trainer.load(path)
        waiting.clear()

    actions = [
        *[step] * 3,
        lambda: step(int(rng.integers(2 ** rng.integers(4, 12)))),
        accumulate,
        save,
        save_averaged,
        load,
        lambda: waiting or rng.choice([nn.Parameter.freeze, nn.Parameter.unfreeze])(model.weights[rng.integers(1, 3)]),
        lambda: setattr(model, "gain", rng.normal()),
        lambda: setattr(trainer.optimizer, "weight_decay", rng.choice([0, 0.1, 0.3])),
        lambda: setattr(trainer.optimizer, "lr", rng.random()),
    ]
    step(), save()
    for _ in range(60):
        actions[rng.integers(len(actions))]()
        assert trainer.steps == plain.steps
        assert_allclose(held(), plain.weights, atol=1e-4)
