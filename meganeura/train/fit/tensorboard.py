"""A run's figures, written for TensorBoard."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...errors import UsageError
from ...formats.files import as_path
from ...resources import extra
from ..step_loss import StepLoss
from .callbacks import Callback, Run
from .events import beside


class TensorBoard(Callback):
    """A callback that writes curves for TensorBoard into `folder`. It needs the extra `tensorboard`.

    Each step gives `train/loss`, `train/lr`, `train/grad_norm` and so on, and each validation `validation/loss` and so
    on. It never waits for the device, and only rank 0 writes. A resumed run goes on in the same curves, so give each
    new run a folder of its own.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        extra("tensorboardX", "tensorboard")
        self.folder = as_path(folder, "folder for TensorBoard").absolute()
        self._writer: Any = None
        self._steps: deque[tuple[int, float, StepLoss, Any]] = deque()  # number, time, result and rate

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write TensorBoard's log in {self.folder}: {error.strerror}") from None

    def on_start(self, run: Run) -> None:
        # SummaryWriter would queue the events for a thread, and so cannot tell when they have reached the file.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        if run.trainer.rank == 0:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                # Files are read in the order of their names, which otherwise have only the second.
                self._writer, self._event = EventsWriter(str(self.folder / "events"), f".{time.time_ns()}"), Event
                # Readers drop what earlier files hold from this step on.
                start = Event(wall_time=time.time(), step=run.step + 1, session_log=SessionLog(status=SessionLog.START))
                self._writer.write_event(start)

    def on_step(self, run: Run) -> None:
        if self._writer and run._last is not None:
            self._steps.append((run.step, time.time(), run._last, run.lr))
            if self._steps[0][2]._log is None:
                self._flush()

    def on_validation(self, run: Run, figures: dict[str, float]) -> None:
        if self._writer:
            self._flush()
            with self._writing():
                self._write("validation", run.step, time.time(), {k: x for k, x in figures.items() if k != "step"})
                self._writer.flush()

    def _write(self, phase: str, step: int, when: float, figures: Mapping[str, float]) -> None:
        values = [{"tag": f"{phase}/{name}", "simple_value": value} for name, value in figures.items()]
        self._writer.write_event(self._event(wall_time=when, step=step, summary={"value": values}))

    def _flush(self) -> None:
        """Of the steps that have been read from the device."""
        if self._writer:
            with self._writing():
                while self._steps and self._steps[0][2]._log is None:
                    step, when, result, rate = self._steps.popleft()
                    figures = {"loss": result._value, "lr": rate, "grad_norm": result._norm}
                    self._write("train", step, when, figures | beside(figures, result._outputs))
                self._writer.flush()

    _before_checkpoint = _flush

    def _after_run(self) -> None:
        if writer := self._writer:
            try:
                self._flush()
            finally:
                self._writer, self._steps = None, deque()
                with self._writing():
                    writer.close()
