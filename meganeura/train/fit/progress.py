"""The progress bar."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

from ...resources import imported


class Progress:
    """Shows the steps and the recent loss on a terminal, and each validation as a line."""

    def __init__(self, steps: int | None, wanted: bool | None, done: int) -> None:
        progress = imported("rich.progress")
        self._console = imported("rich.console").Console(stderr=True, markup=False, highlight=False, emoji=False)
        # Not the console's own answer: FORCE_COLOR makes that say yes of a log file.
        self._shown = self._console.file.isatty() if wanted is None else wanted
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}"
        times = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
        self._bar = progress.Progress(
            *columns, *times, console=self._console, auto_refresh=False, redirect_stdout=False
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=done)
        self._drawn = done

    def __enter__(self) -> Self:
        if self._shown:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._bar.stop()

    def show(self, losses: Sequence[float]) -> None:
        if self._shown and (recent := losses[self._drawn :]):
            description = f"loss {sum(recent) / len(recent):.4f}"
            self._bar.update(self._task, completed=len(losses), description=description, refresh=True)
            self._drawn = len(losses)

    def validation(self, figures: Mapping[str, float]) -> None:
        if self._shown:
            texts = (
                f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4f}"
                for name, value in figures.items()
            )
            self._console.print("validation: " + "  ".join(texts))
