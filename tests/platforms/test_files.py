"""Windows neither replaces nor deletes a file that is open. These pass anywhere, but only there say much."""

import json
import os
import signal
import threading

import pytest

import meganeura as mn
from meganeura import eviction
from meganeura.runtime.cpu import compiler, find_compiler
from tests.support import finish, start_python
from tests.train.fit.job import events, train


def test_a_checkpoint_that_someone_reads_goes_later(tmp_path):
    held = []

    def reading(run):
        if run.step == 5:
            held.append((tmp_path / "step-00000004.safetensors").open("rb"))
        if run.step == 10:
            held.pop().close()

    train(tmp_path, callbacks=reading, validation=None, keep_checkpoints=1, device="reference")
    assert [x.name for x in tmp_path.glob("step-*")] == ["step-00000012.safetensors"]


def test_saving_waits_for_a_reader(tmp_path):
    trainer = mn.Trainer(mn.nn.Linear(1, 1), mn.mse_loss, device="reference")
    trainer.step([[1.0]], [[1.0]])
    (path := tmp_path / "saved").write_bytes(b"old")
    (closing := threading.Timer(0.05, path.open("rb").close)).start()
    trainer.save(path)
    closing.join()
    mn.load_weights(mn.nn.Linear(1, 1), path)
    assert os.listdir(tmp_path) == ["saved"]


def test_a_library_goes_from_the_cache_once_it_is_unloaded(tmp_path, monkeypatch):
    found = find_compiler()
    monkeypatch.setenv("MEGANEURA_CACHE", str(tmp_path))
    # The frame is larger than the part of the stack that Windows has committed.
    library = found.library("EXPORT int f(int n) { volatile int large[50000]; return large[0] = n, large[0] + 1; }")
    eviction._shrink(tmp_path, 0)
    assert library.f(4) == 5
    compiler.unload(library)
    eviction._shrink(tmp_path, 0)
    assert not os.listdir(tmp_path / "c")


@pytest.mark.slow
def test_a_request_to_stop_saves_first(tmp_path):
    number = signal.SIGBREAK if os.name == "nt" else signal.SIGTERM
    settings = json.dumps({"send": [number, 7, 0], "device": "reference"})
    status, output = finish(start_python("tests/train/fit/job.py", tmp_path, settings))
    assert status and "Traceback" not in output, output
    assert [(x["kind"], x["step"]) for x in events(tmp_path)[-2:]] == [("checkpoint", 7), ("run_end", 7)]
