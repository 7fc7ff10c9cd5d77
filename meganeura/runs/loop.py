"""The training loop: steps, validation, checkpoints, and the ways to end."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UsageError
from ..ops.state import load_values
from ..train import Trainer, checkpoint
from ..train.log import stuck
from ..train.watch import Watch
from .batches import Batches, Serving
from .callbacks import Callback, History, Run
from .evaluation import Evaluator
from .events import SCHEMA, EventFile
from .folder import Folder
from .interrupts import Interrupted, Interrupts
from .journal import Journal
from .progress import Progress
from .stopping import EarlyStopping, Standing

_SAVE_SECONDS = 600  # between checkpoints, unless `checkpoint_every` is given


@dataclass(frozen=True)
class Options:
    """`fit`'s arguments, checked."""

    epochs: int | None
    steps: int | None
    accumulate: int
    shuffle: bool
    validate_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int
    watch_every: int | None
    early_stopping: EarlyStopping
    callbacks: Sequence[Callback]
    progress: bool | None
    config: dict[str, Any]


class Loop:
    def __init__(
        self, trainer: Trainer, data: Batches, evaluator: Evaluator | None, folder: Folder | None, options: Options
    ) -> None:
        self._trainer, self._data, self._evaluator, self._folder, self._options = (
            trainer,
            data,
            evaluator,
            folder,
            options,
        )
        self._ranks, self._parts = trainer._ranks, options.accumulate * trainer._ranks.size
        self._events = EventFile(folder.path) if folder and trainer.rank == 0 else None
        self.history, self._watch = History(trainer), Watch(trainer)
        self._journal, self._interrupts = Journal(self.history, self._watch, self._events), Interrupts(bool(folder))
        self._run, self._standing = Run(trainer, self._record), Standing(options.early_stopping)
        self._offset = 0  # in the epoch; the run has its number
        self._serving: Serving | None = None  # the last
        self._watched = 0  # the last step that was
        self._ran_out = self._save_due = False
        self._saved_at = 0.0
        self._best: int | None = None
        self._best_weights: dict[str, np.ndarray] = {}  # only for a run without a folder
        if folder:
            trainer._state.copies["initial"] = {}

    def run(self) -> int:
        """Gives the signal that interrupted it, or 0."""
        with self._interrupts as interrupts:
            finished = self._resume()
            limits = self._options.steps, (self._options.epochs or 0) * (self._data.steps(self._parts) or 0)
            shown = self._options.progress if self._trainer.rank == 0 else False
            with Progress(min(filter(None, limits), default=None), shown, self._trainer.steps) as self._bar:
                try:
                    if not finished:
                        self._train()
                except BaseException as error:
                    # Ctrl-C also ends the compiler and the loaders of data, which shows as their error.
                    asked = interrupts.signal or isinstance(error, Interrupted | KeyboardInterrupt)
                    alone = self._ranks.size == 1 or isinstance(error, Interrupted)
                    if not (asked and alone and self._folder and not interrupts.forced):
                        with suppress(Exception):
                            self._end("interrupted" if asked else "error", error=str(error))
                        raise
                    self._trainer._parts.clear()
                    if self._trainer.steps:
                        self._save()
                    self._end("interrupted")
                    if not interrupts.signal:
                        raise
                    return interrupts.signal
            self._end(self.history.reason, t=self._saved_at)  # so that resuming a finished run leaves its log as it is
            self._restore_best()
        return interrupts.signal

    def _record(self, kind: str, t: float | None = None, **fields: Any) -> None:
        self._journal.add([{"kind": kind, **fields}], t)

    def _flush(self) -> None:
        self._journal.flush()
        self._bar.show(self.history.loss)

    def _end(self, reason: str, **details: Any) -> None:
        self.history.reason = reason
        if self._trainer.steps:  # a run that never started leaves nothing that would be in the way of the next try
            self._record("run_end", reason=reason, **details)
            self._flush()

    def _reason(self) -> str:
        """Why the run is finished, if it is."""
        options = self._options
        if self._run._stopping or self._standing.stops_within(0):
            return "stopped" if self._run._stopping else "early_stopping"
        if (options.steps and self._trainer.steps >= options.steps) or (
            options.epochs and self._run.epoch >= options.epochs
        ):
            return "finished"
        return "out_of_data" if self._ran_out else ""

    def _train(self) -> None:
        options, trainer = self._options, self._trainer
        from .. import __version__

        about = {"version": __version__, "device": trainer._settings.device.name, "ranks": self._ranks.size}
        self._record(
            "run_start", None, schema=SCHEMA, **about, resumed_from=trainer.steps or None, config=options.config
        )
        for callback in options.callbacks:
            callback.on_start(self._run)
        servings = self._servings()
        try:
            while True:
                if options.validate_every and trainer.steps % options.validate_every == 0:
                    self._validate()
                self._settle()
                if self._reason():
                    break
                # The end of an epoch may bring a validation, or the run's end, and then one checkpoint serves all.
                if self._save_due and not (self._offset and self._serving and self._serving.final):
                    self._save()
                if serving := self._fetch(servings):
                    self._step(serving)
                else:
                    self._end_epoch()
        finally:
            servings.close()
        self._finish()

    def _servings(self) -> Any:
        """Those of each epoch, and None after each."""
        options, seed = self._options, self._trainer._seed if self._options.shuffle else None
        while True:
            peek = bool(options.watch_every) and self._run.epoch + 1 == options.epochs
            yield from self._data.epoch(self._run.epoch, seed, self._offset, self._parts, self._ranks, peek)
            yield None

    def _fetch(self, servings: Iterator[Serving | None]) -> Serving | None:
        self._interrupts.waiting = self._ranks.size == 1
        try:
            self._pause()
            return next(servings)
        finally:
            self._interrupts.waiting = False

    def _pause(self) -> None:
        """Several ranks can stop only where they have agreed to."""
        if self._ranks.size == 1:
            self._interrupts.check()

    def _settle(self) -> None:
        """Agrees with the other ranks on what only one of them may have seen."""
        timed = self._events and not self._options.checkpoint_every and self._trainer.steps
        late = bool(timed) and self._journal.now() > self._saved_at + _SAVE_SECONDS
        number, wish = self._ranks.greatest(self._interrupts.signal, 2 if self._run._stopping else late)
        self._run._stopping, self._save_due = wish == 2, self._save_due or wish == 1
        if number and not self._reason():
            self._interrupts.signal = number
            raise Interrupted

    def _is_watched(self, step: int, final: bool) -> bool:
        """A step's gradient is measured before it is taken, so this must foresee which one is the last."""
        options = self._options
        if not options.watch_every or not self._events:
            return False
        validated = step % options.validate_every == 0 if options.validate_every else final
        last = step == options.steps or (final and self._run.epoch + 1 == options.epochs)
        return step % options.watch_every == 0 or last or (validated and self._standing.stops_within(1))

    def _step(self, serving: Serving) -> None:
        trainer, options, summed = self._trainer, self._options, self._parts > 1
        rate, watched = trainer.optimizer._rate(trainer.steps), self._is_watched(trainer.steps + 1, serving.final)
        seen = None
        for batch in serving.batches:
            call = trainer._call("summing" if summed else "whole", *batch)
            if watched and seen is None:
                seen = self._watch.batch(call, gradients=not summed)
            if summed:
                trainer._add(call, serving.share)
        self._run.loss = loss = trainer._apply(rate) if summed else trainer._take(call, rate)
        self._offset, self._serving = serving.offset, serving
        due = self._journal.step(loss, rate, serving.examples)
        if seen is not None:
            self._add_watched(seen, call.parameters)
        if options.checkpoint_every and trainer.steps % options.checkpoint_every == 0:
            self._save_due = True
        if due or trainer._debug_nans:
            self._flush()
        for callback in options.callbacks:
            callback.on_step(self._run)

    def _add_watched(self, seen: list[dict[str, Any]], parameters: Any) -> None:
        self._journal.add(seen)
        self._journal.add(self._watch.weights(list(parameters), summed=self._parts > 1))
        self._watched = self._trainer.steps

    def _end_epoch(self) -> None:
        if not self._trainer.steps:
            raise UsageError("data has no batches")
        if not self._offset:
            warnings.warn(f"the data ran out after {self._trainer.steps} steps", RuntimeWarning, stacklevel=5)
            self._ran_out = True
        elif not self._options.validate_every:
            self._validate()
        self._run.epoch, self._offset = self._run.epoch + bool(self._offset), 0

    def _validate(self) -> None:
        trainer, validations = self._trainer, self.history.validation
        if not self._evaluator or trainer.steps == (validations[-1]["step"] if validations else 0):
            return
        self._flush()
        figures = self._evaluator(self._ranks, self._pause)
        if "average" in trainer._state.copies:
            with trainer.averaged():
                figures |= {f"ema_{name}": value for name, value in self._evaluator(self._ranks, self._pause).items()}
        validations.append({**figures, "step": trainer.steps})
        own = {name: value for name, value in figures.items() if name not in ("kind", "t", "phase", "step")}
        self._journal.add([{"kind": "eval", **own}])
        self._bar.validation(validations[-1])
        if self._standing.is_best(figures):
            self._best, self._save_due = trainer.steps, bool(self._folder)
            if not self._folder and self._options.early_stopping.restore_best:
                self._best_weights = {name: x.read() for x, name in trainer._names.first().items()}
        for callback in self._options.callbacks:
            callback.on_validation(self._run, dict(validations[-1]))
        self._flush()

    def _finish(self) -> None:
        trainer, reason, summed = self._trainer, self._reason(), self._parts > 1
        if self._options.watch_every and self._events and self._serving and self._watched != trainer.steps:
            call = trainer._call("summing" if summed else "whole", *self._serving.batches[0])
            self._add_watched(self._watch.batch(call, gradients=not summed), call.parameters)
        self._flush()
        if trainer.steps and trainer.skipped == trainer.steps and trainer._log._most_skipped is not None:
            raise stuck(1, trainer.steps)
        self._validate()
        for callback in self._options.callbacks:
            callback.on_end(self._run)
        if self._folder and trainer.steps:
            self._save(reason)
        self.history.reason = reason

    def _save(self, finished: str = "") -> None:
        assert self._folder
        self._flush()
        saved, step = self._trainer._gather(), self._trainer.steps
        self._save_due, self._saved_at = False, self._journal.now()
        if self._events:
            try:
                state = json.loads(json.dumps(self._run.state))
            except (TypeError, ValueError) as error:
                raise UsageError(f"run.state must be JSON to be saved: {error}") from None
            self._events.append([], sync=True)
            saved.arrays["run/loss"] = np.array(self.history.loss, np.float32)
            saved.header["run"] = {
                "position": {"epoch": self._run.epoch, "offset": self._offset, "examples": self._data.examples},
                "validation": self.history.validation,
                "best": self._best,
                "stopping": self._run._stopping,
                "finished": finished,
                "state": state,
                "events": self._events.lines,
                "t": self._saved_at,
                "config": self._options.config,
            }
            checkpoint.write(self._folder.checkpoint(step), saved)
            self._announce(step)
            self._flush()

    def _announce(self, step: int) -> None:
        """What follows the writing of a checkpoint, and so is done again on resuming from it."""
        assert self._folder
        self._record("checkpoint", self._saved_at, file=self._folder.checkpoint(step).name, best=step == self._best)
        self._folder.tidy(step, self._best, self._options.keep_checkpoints)

    def _resume(self) -> bool:
        """True if there is nothing left to do."""
        if not self._folder:
            return False
        if (saved := checkpoint.shared(self._ranks, self._folder.newest)) is None:
            if self._events:
                self._events.cut(0)
            return False
        run, step = saved.header["run"], saved.header["progress"]["steps"]
        if (examples := run["position"]["examples"]) != self._data.examples:
            then, now = (f"{n:,} examples" if n else "an iterable of batches" for n in (examples, self._data.examples))
            raise UsageError(
                f"the run in {self._folder.path} had {then} as its data, but now there is {now}. To go on with other "
                "data, start a new run after mn.load_weights"
            )
        self._trainer._restore(saved, self._folder.checkpoint(step))
        self.history.loss, self.history.validation = saved.arrays["run/loss"].tolist(), run["validation"]
        self._standing, self._best = Standing(self._options.early_stopping, run["validation"]), run["best"]
        self._run.epoch, self._offset = run["position"]["epoch"], run["position"]["offset"]
        self._run.state, self._run._stopping, self._saved_at = run["state"], run["stopping"], run["t"]
        self._journal.start_at(run["t"])
        if self._events:
            self._events.cut(run["events"])
            self._announce(step)
        self.history.reason = run["finished"] if self._reason() else ""
        return bool(self.history.reason)

    def _restore_best(self) -> None:
        if self._best is None:
            return
        if self._folder:
            self.history.best_checkpoint = path = self._folder.checkpoint(self._best)
        if self._options.early_stopping.restore_best and self._best != self._trainer.steps:
            saved = checkpoint.shared(self._ranks, lambda: checkpoint.read(path)) if self._folder else None
            load_values(
                self._trainer._names.variables, saved.under("model") if saved else self._best_weights, strict=False
            )
