"""A change takes effect at the next call, whatever was compiled before."""

import collections
import copy
import dataclasses
import gc
import os
import types
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_equal

import meganeura as mn
from meganeura import nn
from meganeura.pipeline import compiled as pipeline

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int32)
SCALE = 1.0


@pytest.fixture
def compiled(monkeypatch):
    """Has an entry for each program that is built."""
    built, real = [], pipeline.Compiled.__init__
    monkeypatch.setattr(pipeline.Compiled, "__init__", lambda *args, **kw: (built.append(1), real(*args, **kw))[1])
    return built


class Net(nn.Module):
    def __init__(self):
        self.body, self.norm, self.head = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.norm(self.body(x)))


class Annealed(nn.Module):
    def __init__(self):
        self.w, self.beta = nn.Parameter(1.0), 0

    def forward(self, x):
        return (self.w * x).mean() * 0 + self.beta


def test_a_new_head_trains_and_is_saved(device, tmp_path):
    trainer = mn.Trainer(model := Net(), mn.cross_entropy, device=device)
    trainer.step(X, Y)
    old, model.head = model.head, nn.Linear(4, 2)
    left, new = old.weight.numpy(), model.head.weight.numpy()
    trainer.step(X, Y)
    assert_equal(old.weight.numpy(), left)
    assert (model.head.weight.numpy() != new).all()
    trainer.save(tmp_path / "saved")
    mn.Trainer(other := Net(), mn.cross_entropy, device=device).load(tmp_path / "saved")
    assert_equal(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("settings", [{"batch_size": 16}, {"batch_size": 8, "accumulate": 2}])
def test_a_number_that_keeps_changing_is_not_compiled_at_every_step(device, settings, compiled):
    def anneal(run):
        run.trainer.model.beta = run.step

    history = mn.fit(Annealed(), X, epochs=5, callbacks=[anneal], device=device, **settings)
    assert_allclose(history.loss, range(15), rtol=1e-6)
    assert len(compiled) <= 4


def test_a_run_with_changing_numbers_resumes_with_the_same_bits(tmp_path):
    class Tempered(Net):
        heat = 1.0

        def forward(self, x):
            return super().forward(x) / self.heat

    class Schedule(mn.Callback):
        def on_step(self, run):
            run.trainer.model.heat, run.trainer.optimizer.weight_decay = 1 + run.step / 3, 0.1 + run.step / 7

        on_start = on_step

    def run(folder, steps):
        mn.seed(0)
        settings = {"loss": mn.cross_entropy, "batch_size": 8, "device": "cpu", "callbacks": [Schedule()]}
        return mn.fit(Tempered(), (X, Y), steps=steps, run_dir=tmp_path / folder, resume=True, **settings)

    run("broken", 3)
    assert_equal(run("broken", 7).trainer.model.state_dict(), run("whole", 7).trainer.model.state_dict())


def test_whatever_a_function_reads(monkeypatch):
    options, table, steps, array = types.SimpleNamespace(gain=1.0), {"gain": 1.0}, [mn.relu], np.ones(3, np.float32)
    layer, bias = nn.Sequential(nn.Identity()), 0.0

    class Held(nn.Module):
        power = 1

        def forward(self, x):
            return x**self.power

    held = Held()

    def function(x):
        for step in steps:
            x = step(x)
        return layer(held(x)) * options.gain * table["gain"] * array * SCALE + bias

    program = mn.compile(function, "reference")
    for change in [
        lambda: setattr(options, "gain", 2.0),
        lambda: table.update(gain=3.0),
        lambda: steps.append(mn.tanh),
        lambda: array.__setitem__(1, 5),
        lambda: monkeypatch.setitem(globals(), "SCALE", 7.0),
        lambda: setattr(Held, "power", 2),
        lambda: setattr(held, "power", 3),
        lambda: setattr(held, "forward", mn.exp),
        lambda: steps.pop(),
    ]:
        before = program(X)
        change()
        assert_equal(after := program(X), mn.compile(function, "reference")(X))
        assert (after != before).any()
    bias = 1.0
    assert_allclose(program(X), after + 1, rtol=1e-6)


def test_a_large_array_of_a_module_cannot_be_changed_unseen():
    class Table(nn.Module):
        def forward(self, x):
            return x + self.table[-3:]

    (model := Table()).table = np.zeros(2**18, np.float32)
    (program := mn.compile(model, "reference"))(X)
    with pytest.raises(ValueError, match="read-only"):
        model.table[-2] = 1
    model.table = model.table + 1
    assert_allclose(program(X), X + 1, rtol=1e-6)
    del program
    model.table[-2] = 1


def test_switching_back_and_forth_compiles_nothing(compiled):
    model = nn.Sequential(nn.Linear(3, 2))
    model.forward, program = (ways := [mn.relu, mn.tanh])[0], mn.compile(model, "reference")
    for i in range(6):
        model.forward = ways[i % 2]
        assert_allclose(program(X), np.tanh(X) if i % 2 else np.maximum(X, 0), rtol=1e-6)
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("ours", "theirs", "changes"),
    [
        (mn.AdamW, torch.optim.AdamW, [{"weight_decay": 0.5}, {"betas": (0.5, 0.9)}, {"eps": 0.1}, {"eps": 0.2}]),
        (mn.SGD, torch.optim.SGD, [{"weight_decay": 0.5}, {"momentum": 0.5}, {"momentum": 0.9}, {"nesterov": True}]),
    ],
)
@pytest.mark.slow_cases("gpu-SGD")
def test_the_settings_of_an_optimizer(device, ours, theirs, changes):
    w, twin = nn.Parameter(np.ones(3)), torch.ones(3, requires_grad=True)
    trainer, peer = mn.Trainer(lambda x: ((x * w) ** 2).mean(), None, ours(0.1), device), theirs([twin], 0.1)
    for change in [{}, *changes, {"weight_decay": 0}]:
        for name, value in change.items():
            setattr(trainer.optimizer, name, value)
        peer.param_groups[0].update(change)
        trainer.step(X)
        peer.zero_grad()
        ((torch.tensor(X) * twin) ** 2).mean().backward()
        peer.step()
        assert_allclose(w.numpy(), twin.detach(), rtol=1e-5)


def test_a_schedule_of_the_optimizers_settings_is_compiled_twice(compiled):
    trainer = mn.Trainer(Net(), mn.cross_entropy, device="reference")
    for step in range(8):
        trainer.optimizer.weight_decay, trainer.optimizer.betas = 0.1 + step / 10, (0.8 + step / 100, 0.99)
        trainer.step(X, Y)
    assert len(compiled) == 2


def test_another_optimizer_takes_over():
    w = nn.Parameter(0.0)
    (trainer := mn.Trainer(lambda x: w * x, device="reference")).step(2.0)
    before, trainer.optimizer = w.numpy(), mn.SGD(1.0)
    trainer.step(2.0)
    assert_allclose(w.numpy(), before - 2)


def test_a_change_that_cannot_take_effect_is_refused_at_the_assignment():
    trainer = mn.Trainer(Net(), mn.cross_entropy, device="reference")
    for owner, name, value, message in [
        (trainer, "clip_norm", 1.0, "clip_norm is fixed"),
        (trainer, "model", Net(), "model is fixed"),
        (trainer.optimizer, "momentum", 0.9, "no setting 'momentum'"),
        (trainer.optimizer, "weight_decay", -1, "at least 0"),
    ]:
        with pytest.raises(mn.Error, match=message):
            setattr(owner, name, value)


@pytest.mark.parametrize("hold", ["freeze", "eval", "training"])
@pytest.mark.slow_cases("gpu-eval", "gpu-training")
def test_a_batch_norm_holds_its_statistics(device, hold):
    trainer = mn.Trainer(model := Net(), mn.cross_entropy, device=device)
    trainer.step(X, Y)
    setattr(model.norm, hold, False) if hold == "training" else getattr(model.norm, hold)()
    held, evaluated = (
        model.norm.running_var.numpy(),
        mn.compile(lambda x: mn.cross_entropy(model(x), Y), "reference")(X),
    )
    assert_allclose(float(trainer.step(X, Y)), evaluated, rtol=1e-5)
    assert_equal(model.norm.running_var.numpy(), held)
    model.unfreeze().train()
    trainer.step(X, Y)
    assert (model.norm.running_var.numpy() != held).all()


def test_eval_reaches_all_that_a_module_calls_but_not_a_part_that_trains_again():
    class Noisy(nn.Module):
        def __init__(self):
            self.inner = nn.Dropout(0.5)

        def own(self, x):
            return mn.dropout(x, 0.5) + (self.training or mn.is_training())

        def forward(self, x):
            return self.own(x), self.inner(x)

    model = Noisy()
    program, method = mn.compile(model, "reference", training=True), mn.compile(model.own, "reference", training=True)
    assert all((y != X).any() for y in (*program(X), method(X)))
    model.eval()
    assert_equal([*program(X), method(X)], [X] * 3)
    assert not copy.deepcopy(model).training
    model.inner.train()
    assert [(y == X).all() for y in program(X)] == [True, False]


def test_each_fit_and_each_seed_has_its_own_shuffles_and_masks():
    class Drawn(nn.Module):
        def __init__(self):
            self.w = nn.Parameter(0.0)

        def forward(self, x):
            return self.w * 0 + (mn.dropout(x * 0 + 1, 0.5) * np.arange(3)).sum() + 1000 * x[0, 0]

    def losses(model, **settings):
        return tuple(mn.fit(model, X, batch_size=8, device="reference", **settings).loss)

    def after(seed):
        mn.seed(seed)
        return losses(model := Drawn()), losses(model)

    assert after(1) == after(1) and len({*after(1), *after(2)}) == 4
    inner = Drawn()
    assert losses(lambda x: inner(x)) == losses(Drawn()) != losses(lambda x: inner(x))
    assert losses(model := Drawn(), seed=3) == losses(model, seed=3)


@dataclasses.dataclass
class Config:
    k: float = 2.0


class Wrapped:
    def __init__(self):
        self._items = {"k": 2.0}

    def __getattr__(self, name):
        return self._items[name]


class Parent(nn.Module):
    factor = 1.0

    def __call__(self, x):
        return x * self.read(self.held) * type(self).factor


class Child(Parent):
    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (Config, lambda c: c.k, lambda c: setattr(c, "k", 3.0)),
        (Config, lambda c: sum(dataclasses.asdict(c).values()), lambda c: setattr(c, "k", 3.0)),
        (Config, lambda c: getattr(c, "K".lower()), lambda c: setattr(c, "k", 3.0)),
        (Config, lambda c: 2.0, lambda c: setattr(Child, "factor", 1.5)),
        (Wrapped, lambda c: c.k, lambda c: c._items.update(k=3.0)),
        (lambda: collections.UserDict(k=2.0), lambda c: c["k"], lambda c: c.update(k=3.0)),
        (lambda: collections.deque([2.0]), lambda c: c[-1], lambda c: c.append(3.0)),
        (lambda: {"a": 2.0, "b": 3.0}, lambda c: next(iter(c.values())), lambda c: c.update(a=c.pop("a"))),
        (lambda: torch.tensor(2.0), lambda c: c.numpy(), lambda c: c.fill_(3.0)),
        (lambda: [mn.sqrt(np.full(3, 4.0))], lambda c: c[0], lambda c: c.__setitem__(0, mn.sqrt(np.full(3, 9.0)))),
        (lambda: nn.Parameter(0.0), lambda c: 2.0 + c.frozen, lambda c: c.freeze()),
        (dict, lambda c: float(os.environ.get("GAIN", 2)), lambda c: os.environ.update(GAIN="3")),
    ],
)
def test_a_change_is_seen_however_the_code_reaches_it(make, read, change, monkeypatch):
    monkeypatch.setattr(Child, "factor", 1.0, raising=False)
    monkeypatch.setenv("GAIN", "2")
    model = Child()
    model.held, model.read = make(), read
    program = mn.compile(model, "reference")
    assert_allclose([program(X), program(X)], [2 * X] * 2, rtol=1e-6)
    change(model.held)
    assert_allclose(program(X), 3 * X, rtol=1e-6)


def test_what_forward_does_not_use_costs_no_trace():
    class Logged(nn.Module):
        def __init__(self):
            self.w, self.history, self.replay, self.traces = nn.Parameter(1.0), [], np.zeros(2**18), 0

        def forward(self, x):
            self.traces += 1
            self.terms = []
            self.terms.append((self.w * x).mean())
            return sum(self.terms)

    trainer = mn.Trainer(model := Logged(), device="reference")
    for step in range(5):
        model.history.append(trainer.step(X))
        model.replay[step] = 1
    assert model.traces == 1


@pytest.mark.parametrize("base", [nn.Module, object])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_counter_in_the_code_counts_every_batch(base, accumulate):
    class Counted(base):
        calls = 0

        def __call__(self, prediction, target):
            self.calls += 1
            return (prediction * 0 + self.calls).mean()

    settings = {"batch_size": 10, "accumulate": accumulate, "device": "reference"}
    history = mn.fit(nn.Linear(3, 1), (X, Y), loss=Counted(), **settings)
    assert_allclose(history.loss, np.arange(1, 5).reshape(-1, accumulate).mean(1))


def test_replaced_layers_are_forgotten(tmp_path):
    def trainer():
        model = Net()
        return model, mn.Trainer(lambda x: model(x), mn.cross_entropy, device="reference", params=model.parameters())

    (model, first), (other, second), heads = trainer(), trainer(), []
    first.step(X, Y)
    for _ in range(12):
        model.head = nn.Linear(4, 2)
        heads.append(weakref.ref(model.head.weight._variable))
        before = model.head.weight.numpy()
        first.step(X, Y)
        assert (model.head.weight.numpy() != before).all()
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert_equal(other.state_dict(), model.state_dict())
    gc.collect()
    assert heads[1]() is None


def test_train_calls_that_of_each_child():
    class Held(Net):
        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()

    model = nn.Sequential(Held())
    model[0].parent = model
    assert [x.training for x in (model.eval().train()[0].head, model[0].norm)] == [True, False]
