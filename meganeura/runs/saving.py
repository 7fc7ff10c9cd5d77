"""A run's whole state, into a checkpoint of its folder and out of it again. docs/runs.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UsageError
from ..train import checkpoint
from ..train.checkpoint import Saved
from .callbacks import History, Run
from .folder import Folder
from .journal import Journal
from .stopping import Standing


def _as_json(state: Any) -> Any:
    def plain(value: Any) -> Any:
        if not hasattr(value, "__array__"):  # such as NumPy's numbers, and `run.loss`
            raise TypeError(f"it holds a {type(value).__name__}")
        return np.asarray(value).tolist()

    try:
        return json.loads(json.dumps(state, default=plain))
    except (TypeError, ValueError) as error:
        raise UsageError(f"run.state must be JSON to be saved: {error}") from None


@dataclass
class Saver:
    """All ranks call each method together. Only the one whose journal has a file touches the folder."""

    folder: Folder
    run: Run
    history: History
    standing: Standing
    journal: Journal
    examples: int | None
    keep: int
    config: dict[str, Any]
    saved_at: float = 0.0

    def save(self, finished: str) -> None:
        run, standing = self.run, self.standing
        self.journal.flush()
        saved, self.saved_at = run.trainer._gather(), self.journal.now()
        if events := self.journal.file:
            events.append([], sync=True)
            saved.arrays["run/loss"] = np.array(self.history.loss, np.float32)
            saved.header["run"] = {
                "position": {"epoch": run.epoch, "offset": run._offset, "examples": self.examples},
                "validation": self.history.validation,
                "outgrown": standing.outgrown,
                "best": standing.best_step,
                "stopping": run._stopping,
                "finished": finished,
                "state": _as_json(run.state),
                "events": events.lines,
                "t": self.saved_at,
                "config": self.config,
            }
            checkpoint.write(self.folder.checkpoint(run.step), saved)
            self._announce()
            self.journal.flush()

    def _announce(self) -> None:
        """What follows the writing of a checkpoint, and so is done again on resuming from it."""
        step, best = self.run.step, self.standing.best_step
        self.journal.record("checkpoint", self.saved_at, file=self.folder.checkpoint(step).name, best=step == best)
        self.folder.tidy(step, best, self.keep)

    def resume(self, prepare: Callable[[], None]) -> str:
        """Gives the reason, if the run had finished. `prepare` sees the callbacks' state before the weights load."""
        run, events = self.run, self.journal.file
        if (saved := checkpoint.shared(run.trainer._ranks, self.folder.newest)) is None:
            if events:
                events.cut(0)
            return ""
        kept, step = saved.header["run"], saved.header["progress"]["steps"]
        if (examples := kept["position"]["examples"]) != self.examples:
            then, now = (f"{n:,} examples" if n else "an iterable of batches" for n in (examples, self.examples))
            raise UsageError(
                f"the run in {self.folder.path} had {then} as its data, but now there is {now}. To go on with other "
                "data, start a new run after mn.load_weights"
            )
        run.epoch, run._offset = kept["position"]["epoch"], kept["position"]["offset"]
        run.state, run._stopping, run.trainer.steps = kept["state"], kept["stopping"], step
        prepare()
        run.trainer._restore(saved, self.folder.checkpoint(step))
        self.history.loss, self.history.validation = saved.arrays["run/loss"].tolist(), kept["validation"]
        self.standing.start(kept["validation"], kept["outgrown"], kept["best"])
        self.journal.start_at(kept["t"])
        self.saved_at = kept["t"]
        if events:
            events.cut(kept["events"])
            self._announce()
        return kept["finished"]

    def read(self, step: int) -> Saved | None:
        return checkpoint.shared(self.run.trainer._ranks, lambda: checkpoint.read(self.folder.checkpoint(step)))
