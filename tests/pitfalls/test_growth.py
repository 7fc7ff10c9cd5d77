"""Memory and the cache grow with the job alone."""

import gc
import os
import weakref

import numpy as np
import pytest

import meganeura as mn
from meganeura import disk, nn
from meganeura.runtime.cpu.backend import Cpu
from meganeura.runtime.wgpu.backend import Gpu
from tests.support import assert_close, assert_same_bits

X = np.random.default_rng(0).normal(size=(4096, 2)).astype(np.float32)


class Wide(nn.Module):
    """Its activations are far larger than its weights and its inputs."""

    def __init__(self, width=32):
        self.layers = [nn.Linear(2, width), *(nn.Linear(width, width) for _ in range(4))]

    def forward(self, x):
        for layer in self.layers:
            x = mn.tanh(layer(x))
        return {"loss": (x * x).mean(), "first": x[:, 0]}


def trainer_of(device, width=32, **arguments):
    mn.seed(0)
    return mn.Trainer(Wide(width), device=device, **arguments)


class Meter:
    """The bytes that the devices hold."""

    def __init__(self):
        self._held, self.peak = weakref.WeakKeyDictionary(), 0

    def note(self, memory, nbytes):
        self._held[memory] = nbytes
        self.peak = max(self.peak, sum(self._held.values()))
        return memory

    def restart(self):
        gc.collect()
        self.peak = sum(self._held.values())
        return self.peak


PADDING = 2**14  # variables are aligned in the store, which the report leaves out


@pytest.fixture
def meter(monkeypatch):
    meter = Meter()
    for kind in (Cpu, Gpu):
        monkeypatch.setattr(kind, "allocate", lambda x, n, allocate=kind.allocate: meter.note(allocate(x, n), n))
    return meter


def test_many_shapes_take_the_memory_of_the_largest(device, meter):
    def peak_bytes(*lengths):
        scale = nn.Parameter(np.ones(64))
        trainer = mn.Trainer(lambda x: {"loss": scale.sum(), "all": x[:, :1] * scale}, None, mn.SGD(0.1), device)
        meter.restart()
        for rows in lengths:
            trainer.step(X[:rows])
        return trainer.report.peak_bytes

    largest = peak_bytes(4096)
    assert peak_bytes(2048, 4096, 3072, 2048) == largest and meter.peak <= largest + PADDING


def test_so_do_those_of_a_function(device, meter):
    program = mn.compile(lambda x: x * 2, device)
    for rows in (2048, 4096, 3072, 2048, 4096, 3072):
        assert_same_bits([program(X[:rows])], [X[:rows] * 2])
    assert meter.peak == program.report.peak_bytes == 2 * X.nbytes


@pytest.mark.slow_cases("gpu")
def test_a_memory_limit_covers_a_short_last_batch_validation_and_watching(device, meter, tmp_path):
    def fitted(folder, **arguments):
        mn.seed(0)
        data, model = np.concatenate([X, X[:3072]]), Wide()
        arguments |= {"validation": (X,), "watch_every": 2, "device": device, "progress": False}
        run = mn.fit(model, (data,), batch_size=4096, epochs=2, run_dir=tmp_path / folder, **arguments)
        return run.trainer.report.peak_bytes, list(model.state_dict().values())

    free, expected = fitted("free")
    meter.restart()
    peak, weights = fitted("limited", memory_limit=(limit := int(0.9 * free)))
    assert peak <= limit and meter.peak <= limit + PADDING
    assert_same_bits(weights, expected)


@pytest.mark.slow_cases("gpu")
def test_an_earlier_program_gives_way_to_the_variables_of_a_later_one(device, meter):
    def trained(**arguments):
        trainer = trainer_of(device, **arguments)
        trainer.step(X)
        first = trainer.report.peak_bytes
        trainer.accumulate(X[:2048])  # which needs the sums of the gradients
        trainer.step(X[:2048])
        trainer.step(X)
        return first, trainer.report.peak_bytes, [*trainer.outputs.values(), *trainer.model.state_dict().values()]

    limit, free, expected = trained()
    meter.restart()
    _, peak, results = trained(memory_limit=limit)
    assert peak <= limit < free and meter.peak <= limit + PADDING
    assert_same_bits(results, expected)


def test_the_moments_that_a_checkpoint_replaces_do_not_count(meter, tmp_path):
    (free := trainer_of("cpu", 256)).step(X[:8])
    trainer = trainer_of("cpu", 256, memory_limit=(limit := free.report.peak_bytes))
    del free
    meter.restart()
    trainer.step(X[:8])
    trainer.save(tmp_path / "saved")
    trainer.load(tmp_path / "saved")
    trainer.step(X[:8])
    assert trainer.report.peak_bytes == limit and meter.peak <= limit + PADDING


def test_a_batch_that_cannot_fit_leaves_the_others_running():
    (free := trainer_of("cpu")).step(X[:2048])
    (trainer := trainer_of("cpu", memory_limit=free.report.peak_bytes)).step(X[:2048])
    with pytest.raises(mn.Error, match="memory_limit"):
        trainer.step(np.tile(X, (4, 1)))
    assert float(trainer.step(X[:2048])) == float(free.step(X[:2048]))


@pytest.mark.slow_cases("gpu")
def test_a_steps_outputs_outlast_the_programs_that_share_its_memory(device):
    model = Wide()
    before = mn.compile(model, "reference")(X[:2048])["first"]
    seen = []

    class Look(mn.Callback):
        def on_end(self, run):
            seen.append(run.trainer.outputs["first"])
            run.trainer.profile(runs=1)
            seen.append(run.trainer.outputs["first"])

    arguments = {"batch_size": 2048, "accumulate": 2, "shuffle": False, "device": device, "progress": False}
    mn.fit(model, (np.tile(X[:2048], (2, 1)),), epochs=1, validation=(X,), callbacks=[Look()], **arguments)
    assert_close(seen, [before] * 2)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGANEURA_CACHE", str(tmp_path))
    return tmp_path


def nbytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*/**/*"))


def grow_older(cache):
    for entry in cache.glob("*/*"):
        os.utime(entry, (0, entry.stat().st_mtime - 3600))


def test_the_cache_is_bounded_and_the_least_recently_used_goes(cache, monkeypatch):
    def run(factor):
        program = mn.compile(lambda x: x * factor, "cpu")
        assert program(2.0) == 2 * factor
        grow_older(cache)
        return program.report.cached

    run(2)
    first = set(cache.glob("*/*"))
    monkeypatch.setenv("MEGANEURA_CACHE_LIMIT", str(limit := 3 * nbytes(cache)))
    for factor in range(3, 8):
        assert not run(factor) and first <= set(cache.glob("*/*")) and run(2) and nbytes(cache) <= limit
    assert run(7) and not run(3)


def test_the_bound_is_512_mib_unless_another_is_given(cache):
    (cache / "plans").mkdir()
    for name in "0123":
        with open(cache / "plans" / (name * 32), "wb") as file:
            file.truncate(200 * 2**20)  # which takes no room on the disk
        grow_older(cache)
    disk.Record("plans", "new").write(1)
    assert [(cache / "plans" / (name * 32)).exists() for name in "0123"] == [False, False, True, True]


def test_a_cache_with_no_room_only_costs_time_and_keeps_the_files_of_others(cache, monkeypatch):
    monkeypatch.setenv("MEGANEURA_CACHE_LIMIT", "0")
    theirs = [cache / "c" / "main.c", cache / "plans" / "holiday.txt"]
    for path in theirs:
        path.parent.mkdir()
        path.write_text("mine")
    assert mn.compile(abs, "cpu")(-2.0) == 2 and sorted(cache.glob("*/*")) == theirs


@pytest.mark.parametrize("text", ["2GB", "-1", "nan", "inf"])
def test_the_bound_must_be_a_number_of_bytes(text, cache, monkeypatch):
    monkeypatch.setenv("MEGANEURA_CACHE_LIMIT", text)
    with pytest.raises(mn.Error, match="MEGANEURA_CACHE_LIMIT must be"):
        disk.Record("plans", "new").write(1)
