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
    """What `mn.fit` returns. It covers the whole run, also what came before a resume.

    At the end of a notebook's cell it is drawn as curves, with no plotting library. A curve of more than 200 points
    shows their means.

    Attributes:
        loss: A list with the training loss of each step.
        validation: A list with a dict for each validation, which holds "step", "loss" and the metrics.
        reason: Why the run ended, such as "finished" or "early_stopping". The [event log](files.md#the-event-log) lists
            all reasons.
        best_checkpoint: The path of the best checkpoint, or `None`.
        trainer: The run's `mn.Trainer`, for its `report` or for more steps.
    """

    trainer: Trainer = field(repr=False)
    loss: list[float] = field(default_factory=list, repr=False)
    validation: list[dict[str, float]] = field(default_factory=list)
    reason: str = ""
    best_checkpoint: Path | None = None

    def _repr_svg_(self) -> str:
        return drawing(self.loss, self.validation)


class Run:
    """The run in progress, which a callback is given.

    Reading `loss`, `grad_norm` or `outputs` waits for the device, so read them only at the steps that need them.

    Attributes:
        trainer: The `mn.Trainer`, which has the model and the optimizer.
        state: A dict for the callbacks' own use, which must be JSON. It is saved and resumed. Keep there what a
            callback decides, such as what is frozen, and apply that again in `on_start`.
        epoch: The number of epochs that have ended.
        lr: The learning rate of the last step.
    """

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
        """The number of steps taken."""
        return self.trainer.steps

    @property
    def loss(self) -> float | None:
        """The loss of the last step."""
        return None if self._last is None else float(self._last)

    @property
    def grad_norm(self) -> float | None:
        """The norm of all the last step's gradients together, before clipping."""
        return None if self._last is None else self._last._waited()._norm

    @property
    def outputs(self) -> dict[str, float]:
        """A dict of the other scalars that the model or the loss returned in the last step, over all its batches."""
        return {} if self._last is None else dict(self._last._waited()._outputs)

    def sample(self, text: str) -> None:
        """Writes `text` into the log as a `sample` event. It is for a text that the model has generated."""
        if not isinstance(text, str):
            raise UsageError(f"a sample is a string, not {type(text).__name__}")
        self._record("sample", text=text)

    def stop(self) -> None:
        """Ends the run after this step."""
        self._stopping = True


class Callback:
    """The base for a callback of your own. Subclass it, and write any of the methods below.

    Each gets the `mn.Run` as `run`. If you need only `on_step`, a plain function will do.
    """

    def on_resume(self, run: Run) -> None:
        """Called when a run resumes, before the checkpoint's weights are loaded. `run.state` is already restored.

        If your callback added layers to the model earlier in the run, add them again here, so that the weights fit.
        """

    def on_start(self, run: Run) -> None:
        """Called before the first step, and again after each resume."""

    def on_step(self, run: Run) -> None:
        """Called after each step."""

    def on_validation(self, run: Run, figures: dict[str, float]) -> None:
        """Called after each validation. `figures` is a dict of its loss and metrics."""

    def on_end(self, run: Run) -> None:
        """Called when the run has finished, before its last checkpoint."""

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
