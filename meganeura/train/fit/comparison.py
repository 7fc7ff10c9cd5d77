"""A run against another, at equal steps."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...errors import UsageError
from ...formats.files import as_path
from ..ranks import Ranks
from .callbacks import History
from .events import FILE
from .folder import Folder
from .results import read_results

_PAR = 0.01


def compared(loss: float, other: float) -> dict[str, Any]:
    """Par is within 1% both of the perplexity and of the loss: the first alone would hold of any two small losses.

    A loss that is not finite is behind any that is.
    """
    delta = loss - other
    ratio = math.inf if delta > 700 else math.exp(delta)
    finite = math.isfinite(loss), math.isfinite(other)
    apart = abs(ratio - 1) > _PAR or abs(delta) > _PAR * abs(other)
    ahead, behind = (apart and delta < 0, apart and delta > 0) if all(finite) else finite
    return {"loss_delta": delta, "ppl_ratio": ratio, "verdict": "ahead" if ahead else "behind" if behind else "par"}


def _losses(other: str | os.PathLike[str], own: Folder) -> dict[str, dict[int, float]]:
    path = as_path(other, "run's folder to compare with")
    if path.resolve() in (own.path.resolve(), (own.path / FILE).resolve()):
        raise UsageError(f"compare_with is the run's own folder, {own.path}; name another run")
    results = read_results(path)
    return {"train": results.loss, "validation": results.validation_loss}


class Comparison:
    """Its state follows from the history, so a checkpoint holds nothing of it. The other log is read once.

    `validate_every` is None for a run without validation, and `last` is None for one whose last step is unknown.
    """

    def __init__(
        self,
        other: str | os.PathLike[str],
        own: Folder,
        ranks: Ranks,
        patience: int | None,
        validate_every: int | None,
        last: int | None,
    ) -> None:
        shared = json.loads(ranks.share(json.dumps(_losses(other, own)).encode() if ranks.rank == 0 else b""))
        self._other = {phase: {int(step): x for step, x in losses.items()} for phase, losses in shared.items()}
        self._patience, self._validates = patience, validate_every is not None
        self._earliest = patience or 0  # validations, or else steps, before which the patience cannot run out
        if not patience or not validate_every or (last and last <= validate_every):  # nothing to cut short
            return
        if all(step % validate_every for step in self._other["validation"]):
            raise UsageError(
                f"stop_behind counts validations, but {other} has none at a step at which this run has one before its "
                "end; validate both at the same steps, or leave out validation= to count steps"
            )

    def events(self, phase: str, step: int, loss: float) -> list[dict[str, Any]]:
        """One, unless the other run has no loss there."""
        if (other := self._other[phase].get(step)) is None:
            return []
        if phase == "train":  # as logs and checkpoints hold them, so that equal runs differ by exactly 0
            loss, other = float(np.float32(loss)), float(np.float32(other))
        return [{"kind": "compare", "phase": phase, **compared(loss, other)}]

    def _behind(self, history: History) -> Iterator[bool]:
        """The newest first."""
        if self._validates:
            for figures in reversed(history.validation):
                for event in self.events("validation", int(figures["step"]), figures["loss"]):
                    yield event["verdict"] == "behind"
        else:
            for step in range(len(history.loss), 0, -1):
                yield any(x["verdict"] == "behind" for x in self.events("train", step, history.loss[step - 1]))

    def stays_behind(self, history: History, flush: Callable[[], None]) -> bool:
        """It waits for the device only at the steps at which the answer could be yes."""
        done = len(history.validation) if self._validates else history.trainer.steps
        if self._patience is None or done < self._earliest:
            return False
        if len(history.loss) < history.trainer.steps:
            flush()
        in_a_row = sum(itertools.takewhile(bool, itertools.islice(self._behind(history), self._patience)))
        self._earliest = done + self._patience - in_a_row
        return in_a_row == self._patience
