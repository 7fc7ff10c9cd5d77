"""A small run with every kind of state, for the tests of resuming. As a script: job.py RUN_DIR JSON"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import meganeura as mn
from meganeura import nn

X = np.random.default_rng(1).standard_normal((40, 6)).astype(np.float32)
Y = X[:, :3].argmax(1)


class Model(nn.Module):
    def __init__(self, width=8):
        self.first, self.last = nn.Linear(6, width), nn.Linear(width, 3)
        self.tied, self.seen = self.first.weight, nn.Buffer(0.0)

    def forward(self, x):
        self.seen.assign(0.9 * self.seen + 0.1 * x.mean())
        hidden = mn.tap(mn.tanh(self.first(x + self.seen)), "hidden")
        return self.last(mn.dropout(hidden, 0.2) + x @ self.tied.T)


def train(run_dir, width=8, data=(X, Y), **settings):
    """Five steps make an epoch."""
    mn.seed(0)
    usual = {
        "loss": mn.cross_entropy,
        "optimizer": mn.AdamW(mn.warmup_cosine(0.05, 3, 60)),
        "batch_size": 8,
        "steps": 12,
        "validation": (X[:8], Y[:8]),
        "checkpoint_every": run_dir and 4,
        "device": "cpu",
        "seed": 5,
    }
    return mn.fit(Model(width), data, run_dir=run_dir, **usual | settings)


def without_state(run_dir, seed=0, **settings):
    """A run with no dropout and no buffer, whose result depends only on which examples make each step."""
    mn.seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    usual = {"loss": mn.cross_entropy, "optimizer": mn.AdamW(0.02), "clip_norm": 0.5, "epochs": 2, "watch_every": 4}
    validating = {"validation": (X[:11], Y[:11]), "metrics": ["accuracy"]}
    return mn.fit(model, (X[:27], Y[:27]), run_dir=run_dir, seed=seed, **usual | validating | settings)


def events(run_dir, *kinds):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = Path(run_dir, "events.jsonl").read_text().splitlines()
    found = [json.loads(line, parse_constant=refuse) for line in lines]
    return [event for event in found if not kinds or event["kind"] in kinds]


def figures(run_dir):
    """The events that must not depend on whether the run was broken off."""
    found = events(run_dir, "step", "eval", "grad", "drift", "tap", "sample")
    return [{key: value for key, value in event.items() if key not in ("t", "throughput")} for event in found]


def assert_alike(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in ours.items():
            assert np.isclose(value, theirs[key], tolerance, 0) if isinstance(value, float) else value == theirs[key], (
                ours
            )


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def _die_in(where, calls):
    """Kills the process in the midst of that many-th write."""
    from meganeura.train import checkpoint
    from meganeura.train.fit import events, folder

    def cut_short(path):
        os.truncate(path, max(0, os.path.getsize(path) - 9))

    owner, name, damage = {
        "checkpoint": (checkpoint, "write_tensors", lambda path, arrays, metadata: cut_short(path)),
        "renamed": (checkpoint, "write", lambda *_: None),
        "pruned": (folder.Folder, "tidy", lambda *_: None),
        "events": (events.EventFile, "append", lambda self, lines, **_: lines and cut_short(self._path)),
    }[where]
    real, left = getattr(owner, name), iter(range(calls, -(10**6), -1))

    def dying(*args, **kwargs):
        real(*args, **kwargs)
        if not next(left):
            damage(*args, **kwargs)
            psutil.Process().kill()

    setattr(owner, name, dying)


def main(run_dir, die_in=None, send=None, fail=None, pause=0, most_bytes=None, **settings):
    if die_in:
        _die_in(*die_in)

    def each_step(run):
        print(run.step, flush=True)
        time.sleep(pause)
        if send and send[1:] == [run.step, run.trainer.rank]:
            signal.raise_signal(send[0])
        if fail and fail == [run.step, run.trainer.rank]:
            raise ValueError("the test's own failure")
        if most_bytes and run.step == 6:
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))

    history = train(run_dir, callbacks=[each_step], **settings)
    np.savez(f"{run_dir}.{history.trainer.rank}.npz", loss=history.loss, **history.trainer.model.state_dict())


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
