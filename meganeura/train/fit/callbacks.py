"""What a run shows of itself: to callbacks as it goes, and to the caller at its end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import UsageError
from .. import Trainer
from ..step_loss import StepLoss
from .drawing import drawing


@dataclass
class History:
    """`loss` has a float for each step. `validation` has a dict for each evaluation: "loss", the metrics and "step".

    Both cover the whole run, also what came before a resume. `reason` says why it ended."""

    trainer: Trainer = field(repr=False)
    loss: list[float] = field(default_factory=list, repr=False)
    validation: list[dict[str, float]] = field(default_factory=list)
    reason: str = ""
    best_checkpoint: Path | None = None

    def _repr_svg_(self) -> str:
        return drawing(self.loss, self.validation)


class Run:
    """A run in progress. `state` is for the callbacks' own use: it must be JSON, and is saved and resumed."""

    def __init__(self, trainer: Trainer, record: Callable[..., None]) -> None:
        self.trainer, self._record = trainer, record
        self.epoch = 0  # the epochs that have ended
        self.lr: float | None = None  # of the last step
        self._last: StepLoss | None = None
        self.state: dict[str, Any] = {}
        self._offset = self._mark = 0  # in the epoch, as of the last `Serving`
        self._stopping = False
        self._validated: list[str] = []  # the names of a validation's figures

    @property
    def step(self) -> int:
        """The steps taken."""
        return self.trainer.steps

    @property
    def loss(self) -> float | None:
        """Of the last step. Reading it waits for the device, as `grad_norm` and `outputs` do."""
        return None if self._last is None else float(self._last)

    @property
    def grad_norm(self) -> float | None:
        """Of all the last step's gradients together, before clipping."""
        return None if self._last is None else self._last._waited()._norm

    @property
    def outputs(self) -> dict[str, float]:
        """The scalars that the model or the loss returned beside "loss" in the last step, of all its batches as one."""
        return {} if self._last is None else dict(self._last._waited()._outputs)

    def sample(self, text: str) -> None:
        """Logs a `sample` event, such as a text that the model has written."""
        if not isinstance(text, str):
            raise UsageError(f"a sample is a string, not {type(text).__name__}")
        self._record("sample", text=text)

    def stop(self) -> None:
        """Finishes the run after this step."""
        self._stopping = True


class Callback:
    """Subclass it for what `fit` is to call. A plain function of the run is called like `on_step`."""

    def on_resume(self, run: Run) -> None:
        """Before a checkpoint's weights are loaded, with its `run.state`: the place to grow the model as it was."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and after a resume."""

    def on_step(self, run: Run) -> None:
        """After each step."""

    def on_validation(self, run: Run, figures: dict[str, float]) -> None:
        """After each validation."""

    def on_end(self, run: Run) -> None:
        """When the run has finished, before its last checkpoint."""

    def _before_checkpoint(self) -> None:
        """All its steps have been read from the device."""

    def _after_run(self) -> None:
        """However the run ends."""


class _EachStep(Callback):
    def __init__(self, function: Callable[[Run], object]) -> None:
        self._function = function

    def on_step(self, run: Run) -> None:
        self._function(run)


def as_callbacks(given: Any) -> list[Callback]:
    listed = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for item in listed:
        if isinstance(item, type) or not (isinstance(item, Callback) or callable(item)):
            raise UsageError(f"a callback is a function of the run, or an instance of mn.Callback, not {item!r}")
    return [item if isinstance(item, Callback) else _EachStep(item) for item in listed]
