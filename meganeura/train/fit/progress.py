"""The progress bar, on a terminal or in a notebook."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from html import escape
from typing import Any, Self

from ...resources import imported


def _figure(name: str, value: float) -> str:
    form = "" if isinstance(value, int) else ".2e" if 0 < abs(value) < 1e-3 else ".4f"
    return f"{name if name.isprintable() else repr(name)} {value:{form}}"


class _Terminal:
    """Each validation is a line above the bar."""

    def __init__(self, console: Any, steps: int | None, done: int) -> None:
        progress, self.say = imported("rich.progress"), console.print
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}"
        times = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
        self._bar = progress.Progress(*columns, *times, console=console, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("compiling", total=steps, completed=done)
        self.start, self.stop = self._bar.start, self._bar.stop

    def update(self, done: int, description: str) -> None:
        self._bar.update(self._task, completed=done, description=description, refresh=True)


class _Notebook:
    """One output that is updated in place, with the last validation. Rich's own would need widgets."""

    def __init__(self, steps: int | None, done: int) -> None:
        self._steps, self._done, self._description, self._line = steps, done, "compiling", ""
        self._began, self._drawn, self._running = time.monotonic(), 0.0, True
        self._first: tuple[float, int] | None = None  # the pace is taken from here on, so compiling does not count

    def _content(self) -> dict[str, str]:
        now, done, steps = time.monotonic(), self._done, self._steps
        words = [f"{done:,}/{steps:,}" if steps else f"{done:,} steps", self._description]
        words.append(str(timedelta(seconds=round(now - self._began))))
        if self._running and steps and self._first and steps > done > self._first[1]:
            pace = (now - self._first[0]) / (done - self._first[1])
            words.append(f"{timedelta(seconds=round(pace * (steps - done)))} left")
        text = "\n".join(filter(None, ["  ".join(filter(None, words)), self._line]))
        bar = f'<progress value="{done}" max="{steps}" style="width: 20em"></progress>  ' if steps else ""
        return {"text/plain": text, "text/html": f"<pre>{bar}{escape(text)}</pre>"}

    def _draw(self) -> None:
        """Jupyter drops the output of a cell that sends too much."""
        if not self._running or time.monotonic() > self._drawn + 0.2:
            self._output.update(self._content(), raw=True)
            self._drawn = time.monotonic()

    def start(self) -> None:
        self._output = imported("IPython.display").display(self._content(), raw=True, display_id=True)

    def stop(self) -> None:
        self._running, self._description = False, self._description if self._first else ""
        self._draw()

    def update(self, done: int, description: str) -> None:
        self._done, self._description, self._first = done, description, self._first or (time.monotonic(), done)
        self._draw()

    def say(self, text: str) -> None:
        self._line = text
        self._draw()


class Progress:
    """Shows the steps, the recent loss and the validations."""

    def __init__(self, steps: int | None, wanted: bool | None, done: int) -> None:
        console = imported("rich.console").Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._view: _Terminal | _Notebook | None = None
        # Not the console's own answer: FORCE_COLOR makes that say yes of a log file.
        if console.is_jupyter or console.file.isatty() if wanted is None else wanted:
            self._view = _Notebook(steps, done) if console.is_jupyter else _Terminal(console, steps, done)
        self._drawn = done

    def __enter__(self) -> Self:
        if self._view:
            self._view.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._view:
            self._view.stop()

    def show(self, losses: Sequence[float]) -> None:
        if self._view and (recent := losses[self._drawn :]):
            self._view.update(len(losses), _figure("loss", sum(recent) / len(recent)))
            self._drawn = len(losses)

    def say(self, text: str) -> None:
        if self._view:
            self._view.say(text)

    def validation(self, figures: Mapping[str, float]) -> None:
        self.say("validation: " + "  ".join(map(_figure, figures, figures.values())))
