"""The rate that a callback has given the optimizer, into a checkpoint and out of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from ...errors import UsageError
from ...optim import Optimizer
from .. import Trainer

_PAST_THE_END = 2**14  # steps, for a run that is made longer
_NO_END = 2**17  # steps, where the end is not known


@dataclass
class _Recorded:
    """A schedule, as its values from a step on."""

    start: int
    values: np.ndarray

    def __call__(self, step: int) -> float:
        if not self.start <= step < (stop := self.start + len(self.values)):
            raise UsageError(
                f"a callback gave the optimizer a schedule, of which the checkpoint has the steps {self.start} to "
                f"{stop - 1}, but not {step}; let the callback's on_start assign it again"
            )
        return float(self.values[step - self.start])


def coming_rates(optimizer: Optimizer, start: int, stop: int) -> np.ndarray:
    """Fewer if the schedule ends, as it may with its run."""
    values = []
    with suppress(Exception):
        for step in range(start, stop):
            values.append(optimizer._rate(step))
    return np.array(values, np.float64)


class AssignedRate:
    """Only what callbacks assign is kept, so a resumed run may otherwise be given another rate.

    The "start_rate" is from `on_start`, and gives way if that assigns one again. The "rate" is from later on.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._started = trainer, False
        # The optimizer's before and after `on_start`. None with a resumed "rate", which then stays saved.
        self._given: object = None
        self._first: object = None
        self._resumed: dict[str, np.ndarray] = {}

    def resume(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._resumed = {name: arrays[name] for name in ("rate", "start_rate") if name in arrays}

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around the callbacks' `on_start`, which may make their schedule again."""
        given = self._trainer.optimizer.lr
        yield
        if "rate" in self._resumed:
            self._assign(self._resumed["rate"])
        else:
            if self._resumed and self._trainer.optimizer.lr is given:
                self._assign(self._resumed["start_rate"])
            self._given, self._first = given, self._trainer.optimizer.lr
        self._started = True

    def _assign(self, saved: np.ndarray) -> None:
        optimizer, step = self._trainer.optimizer, self._trainer.steps
        if not saved.ndim:
            optimizer.lr = float(saved)
        elif not np.array_equal(coming_rates(optimizer, step, step + len(saved)), saved):
            optimizer.lr = _Recorded(step, saved)

    def saved(self, end: int | None) -> dict[str, np.ndarray]:
        """A number; or a schedule's coming values, since a function cannot be saved. `end` is the run's last step."""
        optimizer, step = self._trainer.optimizer, self._trainer.steps
        if not self._started:
            return self._resumed
        if optimizer.lr is self._given:
            return {}
        name = "start_rate" if optimizer.lr is self._first else "rate"
        if not callable(optimizer.lr):
            return {name: np.array(optimizer.lr, np.float64)}
        return {name: coming_rates(optimizer, step, step + _NO_END if end is None else max(step, end) + _PAST_THE_END)}
