"""The training loop: when to step, validate, watch and save, and the ways to end."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...ir import Variable
from ...ops.state import load_values
from ...process import undivided
from ...version import __version__
from .. import Trainer
from ..log import stuck
from ..sources.batches import Batches, Serving
from ..steps import Call
from ..watch import Watch
from .callbacks import Callback, History, Run
from .comparison import Comparison
from .evaluation import Evaluator
from .events import PLACE, SCHEMA, EventFile, beside
from .folder import Folder
from .interrupts import Interrupted, Interrupts
from .journal import Journal
from .progress import Progress
from .saving import Saver
from .stopping import EarlyStopping, Standing
from .tokens import Tokens

_SAVE_SECONDS = 600  # between checkpoints, unless `checkpoint_every` is given


@dataclass(frozen=True)
class Options:
    """`fit`'s arguments, checked."""

    epochs: int | None
    steps: int | None
    accumulate: int
    shuffle: bool
    anyway: bool
    validate_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int
    watch_every: int | None
    watch_tokens: int  # rows of each embedding, or 0
    early_stopping: EarlyStopping
    callbacks: Sequence[Callback]
    progress: bool | None
    config: dict[str, Any]

    def last_step(self, steps_an_epoch: int | None) -> int | None:
        """None if only the end of the data will tell."""
        return min(filter(None, [self.steps, (self.epochs or 0) * (steps_an_epoch or 0)]), default=None)


def validated(trainer: Trainer, evaluator: Evaluator | None) -> list[str]:
    """The names of a validation's figures."""
    names = evaluator.names if evaluator else []
    return [*names, *(f"ema_{name}" for name in names if trainer._recipe.ema is not None)]


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        data: Batches,
        evaluator: Evaluator | None,
        folder: Folder | None,
        comparison: Comparison | None,
        options: Options,
    ) -> None:
        self._trainer, self._data, self._evaluator, self._options = trainer, data, evaluator, options
        self._ranks, self._parts = trainer._ranks, options.accumulate * trainer._ranks.size
        self._events = EventFile(folder.path) if folder and trainer.rank == 0 else None
        self.history, self._watch = History(trainer), Watch(trainer)
        self._tokens = Tokens(trainer, options.watch_tokens) if options.watch_tokens else None
        self._journal = Journal(self.history, self._watch, self._events, comparison)
        self._comparison, self._interrupts = comparison, Interrupts(bool(folder))
        self._run, self._standing = Run(trainer, self._journal.record), Standing(options.early_stopping)
        self._run._validated = validated(trainer, evaluator)
        self._saver: Saver | None = None
        if folder:
            state = self._run, self.history, self._standing, self._journal, self._tokens
            self._saver = Saver(folder, *state, data, options.keep_checkpoints, options.config, options.shuffle)
            trainer._state.copies["initial"] = {}
        self._unwatched: Call | None = None  # the last step's first batch, unless that step was watched
        self._ran_out = self._save_due = self._epoch_ending = False
        self._variables: set[Variable] = set()  # those that the model had when it was last looked at
        self._best_weights: dict[str, Any] = {}  # only for a run without a folder

    def run(self) -> int:
        """Gives the signal that interrupted it, or 0."""
        with self._interrupts as interrupts, ExitStack() as ending:
            for callback in self._options.callbacks:
                ending.callback(callback._after_run)
            finished = self._resume()
            shown = self._options.progress if self._trainer.rank == 0 else False
            self._last_step = self._options.last_step(self._data.steps(self._parts))
            with Progress(self._last_step, shown, self._trainer.steps) as self._bar:
                try:
                    if not finished:
                        self._train()
                    else:
                        self._pass_finished()
                except BaseException as error:
                    # Ctrl-C also ends the compiler and the loaders of data, which shows as their error.
                    asked = interrupts.signal or isinstance(error, Interrupted | KeyboardInterrupt)
                    alone = self._ranks.size == 1 or isinstance(error, Interrupted)
                    if not (asked and alone and self._saver and not interrupts.forced):
                        with suppress(Exception):
                            self._end("interrupted" if asked else "error", error=str(error))
                        raise
                    if self._trainer.steps:
                        self._save()
                    self._end("interrupted")
                    if not interrupts.signal:
                        raise
                    return interrupts.signal
            # At the checkpoint's time, so that resuming a finished run leaves its log as it is.
            self._end(self.history.reason, t=self._saver.saved_at if self._saver else None)
            self._restore_best()
        return interrupts.signal

    def _flush(self, urgent: bool = True) -> None:
        self._journal.flush(urgent)
        self._bar.show(self.history.loss)

    def _end(self, reason: str, t: float | None = None, **details: Any) -> None:
        self.history.reason = reason
        if self._trainer.steps:  # a run that never started leaves nothing that would be in the way of the next try
            self._journal.record("run_end", t, reason=reason, **details)
            self._flush()

    def _reason(self) -> str:
        """Why the run is finished, if it is."""
        options = self._options
        if self._run._stopping or self._standing.stops_within(0):
            return "stopped" if self._run._stopping else "early_stopping"
        if self._comparison and self._comparison.stays_behind(self.history, self._journal.flush):
            return "behind"
        if (options.steps and self._trainer.steps >= options.steps) or (
            options.epochs and self._run.epoch >= options.epochs
        ):
            return "finished"
        return "out_of_data" if self._ran_out else ""

    def _train(self) -> None:
        options, trainer = self._options, self._trainer
        about = {"version": __version__, "device": trainer._settings.device.name, "ranks": self._ranks.size}
        self._journal.record(
            "run_start", None, schema=SCHEMA, **about, resumed_from=trainer.steps or None, config=options.config
        )
        with self._saver.rate.starting() if self._saver else nullcontext():
            for callback in options.callbacks:
                callback.on_start(self._run)
        watchful = self._saver is not None or self._ranks.size > 1  # otherwise no signal is held back
        with undivided.often(), closing(self._servings()) as servings:
            while True:
                if options.validate_every and trainer.steps % options.validate_every == 0:
                    self._validate()
                if watchful:
                    self._settle()
                if self._reason():
                    break
                # The end of an epoch may bring a validation, or the run's end, and then one checkpoint serves all.
                if self._save_due and not self._epoch_ending:
                    self._save()
                if serving := self._fetch(servings) if watchful else next(servings):
                    if self._save_due:  # an iterable was longer than it said
                        self._save()
                    self._step(serving)
                else:
                    self._end_epoch()
        self._finish()

    def _pass_finished(self) -> None:
        """Who has edited a script and runs it again must not take the old results for new ones."""
        assert self._saver
        nothing = f"the run in {self._saver.folder.path} had finished, so nothing was trained"
        if changes := self._saver.changes:
            message = f"{nothing}. It had {', and '.join(changes)}. To train anew, choose another run_dir"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        else:
            self._bar.say(nothing)
        if self._ranks.size == 1 and not self._data.once:
            self._trainer._unrun = self._first_call

    def _first_call(self) -> Call:
        for serving in self._data.epoch(0, None, 0, self._parts, False):
            return self._trainer._call(self._parts > 1, *serving.batches[0])
        raise UsageError("data has no batches")

    def _servings(self) -> Any:
        """Those of each epoch, and None after each."""
        options, run = self._options, self._run
        while True:
            shuffled = self._saver.shuffling(options.shuffle) if self._saver else options.shuffle
            peek = bool(options.watch_every) and run.epoch + 1 == options.epochs
            yield from self._data.epoch(
                run.epoch, self._trainer._seed if shuffled else None, run._offset, self._parts, peek
            )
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
        saver = self._saver if self._events and self._trainer.steps and not self._options.checkpoint_every else None
        late = saver is not None and self._journal.now() > saver.saved_at + _SAVE_SECONDS
        number, wish = self._ranks.greatest(self._interrupts.signal, 2 if self._run._stopping else late)
        self._run._stopping, self._save_due = wish == 2, self._save_due or wish == 1
        if number and not self._reason():
            self._interrupts.signal = number
            raise Interrupted

    def _is_watched(self, step: int, final: bool) -> bool:
        """A step's gradient is measured before it is taken, so this must foresee which one is the last."""
        options = self._options
        if not options.watch_every:
            return False
        validated = step % options.validate_every == 0 if options.validate_every else final
        last = step == options.steps or (final and self._run.epoch + 1 == options.epochs)
        return step % options.watch_every == 0 or last or (validated and self._standing.stops_within(1))

    def _step(self, serving: Serving) -> None:
        trainer, options = self._trainer, self._options
        summed = self._parts > 1 or bool(trainer._parts.waiting)
        with trainer._lock:
            rate = trainer._rate()
            watched = options.watch_every and self._is_watched(trainer.steps + 1, serving.final)
            calls = [trainer._call(summed, *batch) for batch in serving.batches]
            if not self._run._offset:
                self._check_first(calls[0])
            if self._saver and trainer._ran is None:
                self._saver.models.append(calls[0].variant.described)
            if summed:
                trainer._applying(calls[-1])
            # All is compiled before anything changes: Ctrl-C ends the compiler too, and half a step cannot be saved.
            add_watched = self._watching(calls[0]) if watched else None
            uncount = self._tokens.count(calls, serving.counted) if self._tokens else None
            try:
                loss = trainer._apply(calls, rate, serving.counted, True) if summed else trainer._take(calls[0], rate)
            except BaseException:
                if uncount:
                    uncount()
                raise
        self._run._last, self._run.lr = loss, rate
        self._run._offset, self._run._mark, self._epoch_ending = serving.offset, serving.mark, serving.final
        due, self._unwatched = self._journal.step(loss, rate, serving.examples), calls[0]
        if add_watched:
            add_watched()
        if options.checkpoint_every and trainer.steps % options.checkpoint_every == 0:
            self._save_due = True
        if due or trainer._debug_nans:
            self._flush(urgent=False)
        for callback in options.callbacks:
            callback.on_step(self._run)

    def _check_first(self, call: Call) -> None:
        """Of an epoch. A later batch of one example is what was left over, and a batch norm lets it pass."""
        trainer = self._trainer
        if not trainer.steps and trainer._objective.loss and not call.arguments.arrays[-1].ndim:
            message = (
                "the target of the first batch is one number, so data seems to give single examples where batches "
                "are expected; pass a tuple of arrays, which fit shuffles and cuts into batches"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        if trainer.rank == 0:
            call.variant.resolved.refuse_lone()

    def _watching(self, call: Call) -> Callable[[], None]:
        """Measures a batch that is about to be taken, and gives what logs it, with the weights, after the step."""
        summed = self._parts > 1
        seen = self._watch.batch(call, not summed) if self._events else []
        measures = [self._tokens.drift(call)] if self._tokens else []
        measures += [self._watch.weights(list(call.parameters), summed)] if self._events else []

        def add() -> None:
            self._journal.add(seen)
            for measure in measures:
                self._journal.add(measure())
            self._unwatched = None

        return add

    def _end_epoch(self) -> None:
        run = self._run
        if not run.step:
            raise UsageError("data has no batches")
        if not run._offset:
            warnings.warn(f"the data ran out after {run.step} steps", RuntimeWarning, stacklevel=5)
            self._ran_out = True
        elif not self._options.validate_every:
            self._validate()
        run.epoch, run._offset, run._mark, self._epoch_ending = run.epoch + bool(run._offset), 0, 0, False

    def _validate(self) -> None:
        trainer, validations = self._trainer, self.history.validation
        if not self._evaluator or trainer.steps == (validations[-1]["step"] if validations else 0):
            return
        self._flush()
        self._notice_growth()
        figures = self._evaluator(self._pause)
        if "average" in trainer._state.copies:
            with trainer.averaged():
                figures |= {f"ema_{name}": value for name, value in self._evaluator(self._pause).items()}
        validations.append({**beside(["step"], figures), "step": trainer.steps})
        self._journal.record("eval", **beside(PLACE, figures))
        if self._comparison:
            self._journal.add(self._comparison.events("validation", trainer.steps, figures["loss"]))
        self._bar.validation(validations[-1])
        if self._standing.is_best(validations[-1]):
            self._save_due = bool(self._saver)
            if not self._saver and self._options.early_stopping.restore_best:
                self._best_weights = {name: x.snapshot() for name, x in self._weights().items()}
        for callback in self._options.callbacks:
            callback.on_validation(self._run, dict(validations[-1]))
        self._notice_growth()
        self._flush()

    def _notice_growth(self) -> None:
        """Earlier weights do not fit a model with new layers, so the search for the best starts anew."""
        self._trainer._names.refresh()
        if (variables := set(self._trainer._names.first())) != self._variables:
            self._variables = variables
            self._standing.start(self.history.validation, len(self.history.validation), None)

    def _finish(self) -> None:
        trainer, reason = self._trainer, self._reason()
        if self._options.watch_every and self._unwatched:
            self._watching(self._unwatched)()
        self._flush()
        if trainer.steps and trainer.skipped == trainer.steps and trainer._log._most_skipped is not None:
            raise stuck(1, trainer.steps)
        self._validate()
        self._run._stopping = bool(self._ranks.greatest(self._run._stopping)[0])
        reason = self._reason() or reason  # that validation may have used up the patience
        for callback in self._options.callbacks:
            callback.on_end(self._run)
        self._notice_growth()
        if self._saver and trainer.steps:
            self._save(reason)
        self.history.reason = reason

    def _save(self, finished: str = "") -> None:
        assert self._saver
        self._notice_growth()
        self._journal.flush()
        for callback in self._options.callbacks:
            callback._before_checkpoint()
        self._saver.save(finished, self._last_step)
        self._save_due = False

    def _resume(self) -> bool:
        """True if there is nothing left to do."""

        def prepare() -> None:
            for callback in self._options.callbacks:
                callback.on_resume(self._run)

        finished = self._saver.resume(prepare, self._options.anyway) if self._saver else ""
        self._variables = set(self._trainer._names.first())
        self.history.reason = finished if self._reason() else ""
        if self._saver and not self.history.reason:
            self._saver.seek(self._options.anyway)
        return bool(self.history.reason)

    def _weights(self) -> dict[str, Variable]:
        """The model's variables and their averages, by their names in a checkpoint."""
        names, averages = self._trainer._names.first(), self._trainer._state.copies.get("average", {})
        own = {f"model/{name}": x for x, name in names.items()}
        return own | {f"average/{names[x]}": average for x, average in averages.items() if x in names}

    def _restore_best(self) -> None:
        if (best := self._standing.best_step) is None:
            return
        restore, weights = self._options.early_stopping.restore_best and best != self._trainer.steps, self._best_weights
        if self._saver:
            if (
                restore
                or self._ranks.greatest(bool(self._events) and not self._saver.folder.checkpoint(best).exists())[0]
            ):
                if (saved := self._saver.read_best()) is None:
                    return
                best, weights = saved.header["progress"]["steps"], saved.arrays
            self.history.best_checkpoint = self._saver.folder.checkpoint(best)
        if restore:
            load_values(self._weights(), weights, strict=False)
