"""`fit`: checks its arguments, and runs the loop."""

from __future__ import annotations

import inspect
import json
import math
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

from ...errors import DTypeError, TrainingError, UsageError
from ...ops.advice import OF_FIT, refuse_arguments
from ...ops.arguments import integer
from ...tracing.foreign import is_torch_module
from ...tracing.graph import Graph
from .. import Trainer
from ..objective import Model
from ..sources.batches import Batches, noting_flaw
from ..sources.padding import PaddedBatches
from .callbacks import Callback, History, Run, as_callbacks
from .comparison import Comparison
from .evaluation import Evaluator, Metric
from .folder import Folder
from .loop import Loop, Options, validated
from .sources import as_batches, batch_size_for, drop_short_steps, refuse_other_classes, refuse_short_batch
from .stopping import EarlyStopping, refuse_unfit_monitor
from .tokens import USUAL_ROWS


def _evaluator(
    trainer: Trainer, batches: Batches, metrics: Iterable[Metric], rule: EarlyStopping, size: int
) -> Evaluator:
    refuse_short_batch(trainer.model, batches, size, "validation")
    evaluator = Evaluator(trainer._objective, metrics, trainer._settings, batches, trainer._ranks, "validation")
    evaluator.rehearse()
    refuse_unfit_monitor("EarlyStopping", rule.monitor, rule.maximize, validated(trainer, evaluator))
    return evaluator


@contextmanager
def _naming_flaws(suspects: list[Batches]) -> Iterator[None]:
    """A model may mask its NaNs, so the data is searched only after a failure. One among labels makes them floats."""
    try:
        yield
    except (TrainingError, DTypeError) as error:
        error.args = (f"{error}{''.join(map(noting_flaw, suspects))}",)
        raise


@contextmanager
def _handing_back(trainer: Trainer, model: Any, loss: Any) -> Iterator[None]:
    """PyTorch's modules get what has been trained, however the run ends."""
    try:
        yield
    finally:
        read: Any
        for given, read in (model, trainer.model), (loss, trainer._objective.loss):
            if is_torch_module(given):
                read.to_torch()


def _described(trainer: Trainer, settings: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The `config` of the `run_start` event."""

    def plain(value: Any) -> Any:
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            return value.item()
        return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "__name__", type(value).__name__)

    if not isinstance(config, Mapping | None):
        raise UsageError(f"config must be a dict, not {type(config).__name__}")
    optimizer = {name: value for name, value in vars(trainer.optimizer).items() if not name.startswith("_")}
    size = sum(math.prod(x.shape) for x in trainer._names.first() if x.kind == "parameter")
    own = {"model": trainer.model, "parameters": size or None, "optimizer": {"name": trainer.optimizer, **optimizer}}
    return json.loads(json.dumps({**settings, **own, **(config or {})}, default=plain, skipkeys=True))


def fit(
    model: Model,
    data: Any,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    accumulate: int = 1,
    validation: Any = None,
    validate_every: int | None = None,
    metrics: Iterable[Metric] | None = (),
    early_stopping: EarlyStopping | int | None = None,
    callbacks: Iterable[Callback | Callable[[Run], object]] = (),
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool | Literal["anyway"] = False,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
    watch_every: int | None = None,
    watch_tokens: bool | int = False,
    compare_with: str | os.PathLike[str] | None = None,
    stop_behind: int | None = None,
    config: Mapping[str, Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    progress: bool | None = None,
    **trainer_arguments: Any,
) -> History:
    """Trains a model, and returns an `mn.History`.

        history = mn.fit(model, (X, Y), loss=mn.cross_entropy, optimizer=mn.AdamW(1e-3), epochs=5)

    What to train, and for how long:

    Args:
        model: An `nn.Module`, any function of tensors, an `mn.Graph` or a PyTorch module.
        data: A tuple or dict of arrays with an example in each row, a data set, a `DataLoader`, or an iterable of
            batches. [Data](data.md#what-fit-takes) has the details.
        trainer_arguments: Any arguments of `mn.Trainer`, such as `loss`, `optimizer`, `device`, `precision`,
            `clip_norm` and `seed`.
        batch_size: 32 by default. A `Graph` has the size of its inputs. An iterable's batches stay as they are.
        epochs, steps: Training stops at whichever comes first. By default it runs for one epoch.
        accumulate: Gradient accumulation: the number of batches in a step. The step [equals that of one large
            batch](numerics.md#many-batches-as-one), in the memory of a small one.
        shuffle: Shuffles arrays and data sets anew for each epoch.
        drop_last: Leaves out the training examples at the end of each epoch that do not fill a step. It applies to
            arrays and data sets. Without it, a short last batch is compiled once more. A `Graph` cannot take one, so
            its last batch is filled from the next shuffle.
        callbacks: Instances of `mn.Callback`, or functions that are called with the `mn.Run` after each step.
        progress: Whether to show a progress bar. By default there is one on a terminal and in a notebook.

    Validation:

    Args:
        validation: Held-out data, of any kind that `data` may be. For a `Graph` it must be a whole number of batches.
            Validation changes nothing in the model.
        validate_every: The steps between validations. By default one follows each epoch. There is always one at the
            end.
        metrics: A list of further figures to compute in validation: "accuracy", or functions of prediction and target,
            such as scikit-learn's. See [metrics](#metrics).
        early_stopping: An `mn.EarlyStopping`, or just its patience.

    Checkpoints and the log:

    Args:
        run_dir: The [folder](files.md#run-folders) for checkpoints and the event log. A checkpoint is written at each
            best validation, on Ctrl-C or SIGTERM, and at the end.
        resume: True goes on from the folder's newest checkpoint, if it has one. A finished run only loads its weights.
            Other data or another model is an error, unless this is "anyway". See [resuming](#resuming).
        checkpoint_every: The steps between further checkpoints. By default there is one every ten minutes.
        keep_checkpoints: How many of the newest are kept. The best is kept too.
        config: A dict of your own settings, to be written into the log.
        watch_every: The steps between [statistics in the log](files.md#watched-steps): of each gradient, each weight
            and each `mn.tap`.
        watch_tokens: Also logs how far [single rows of each embedding](files.md#drift-by-token) have moved. It is the
            number of rows, and True means 256.
        compare_with: Another run's folder. The log then [says at each step](files.md#comparing-runs) whether this run
            is ahead or behind.
        stop_behind: Ends the run once it has been behind at so many validations in a row, or without validation at so
            many steps. To go on, resume without it.
    """
    counts = {"batch_size": batch_size, "epochs": epochs, "steps": steps, "validate_every": validate_every}
    counts |= {"checkpoint_every": checkpoint_every, "watch_every": watch_every, "stop_behind": stop_behind}
    rows = USUAL_ROWS if watch_tokens is True else integer("fit", "watch_tokens", watch_tokens or 0, 0)
    counts |= {"watch_tokens": rows or None}
    for name, count in counts.items():
        if count is not None:
            integer("fit", name, count, 1)
    known = [*inspect.signature(fit).parameters, *inspect.signature(Trainer).parameters]
    refuse_arguments("fit", trainer_arguments, known, OF_FIT)
    if isinstance(resume, str | os.PathLike) and resume != "anyway":
        raise UsageError(f'resume is True, False or "anyway", not {resume!r}; the folder is run_dir=')
    if run_dir is None and (resume or checkpoint_every or watch_every):
        raise UsageError("resume, checkpoint_every and watch_every are for a run with a folder; pass run_dir= too")
    if rows and not watch_every:
        raise UsageError("watch_tokens adds to the steps that are watched; pass watch_every= too")
    if run_dir is None and compare_with is not None:
        raise UsageError("compare_with adds to the log of a run with a folder; pass run_dir= too")
    if stop_behind is not None and (compare_with is None or stop_behind is True):
        raise UsageError("stop_behind is a number of verdicts in a row, against the run that compare_with= names")
    if validation is None and (metrics or validate_every or early_stopping is not None):
        raise UsageError("metrics, validate_every and early_stopping are for validation; pass validation= too")
    if not isinstance(early_stopping, EarlyStopping):
        if isinstance(early_stopping, bool):  # True would be a patience of 1
            raise UsageError(f"early_stopping is a patience, an mn.EarlyStopping or None, not {early_stopping}")
        early_stopping = EarlyStopping(early_stopping, restore_best=early_stopping is not None)
    refuse_other_classes(model, data, validation)

    trainer = Trainer(model, **trainer_arguments)
    suspects: list[Batches] = []
    with (
        _handing_back(trainer, model, trainer_arguments.get("loss")),
        _naming_flaws(suspects),
        trainer._ranks.together(),
    ):
        size = batch_size_for("fit", model, batch_size, [data, validation])
        accumulate = integer("fit", "accumulate", accumulate, 1)
        training = as_batches(trainer, data, "data", size, saved=run_dir is not None)
        if drop_last:
            drop_short_steps(training, size * accumulate * trainer._ranks.size)
        if training.examples is None and not isinstance(model, Graph):
            training = PaddedBatches(training, trainer._objective, trainer._ranks)
        suspects.append(training)
        if training.once and (epochs or 1) > 1:
            raise UsageError(
                "data is an iterator, which runs only once; for several epochs pass a list or a re-iterable object"
            )
        settings: dict[str, Any] = {**counts, "batch_size": size, "accumulate": accumulate, "shuffle": shuffle}
        settings |= {"drop_last": drop_last, "compare_with": compare_with, **trainer_arguments}
        options = Options(
            epochs=1 if epochs is None and steps is None else epochs,
            steps=steps,
            accumulate=accumulate,
            shuffle=shuffle,
            anyway=resume == "anyway",
            validate_every=validate_every,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=integer("fit", "keep_checkpoints", keep_checkpoints, 1),
            watch_every=watch_every,
            watch_tokens=rows,
            early_stopping=early_stopping,
            callbacks=as_callbacks(callbacks),
            progress=progress,
            config=_described(trainer, settings, config),
        )
        folder = None if run_dir is None else Folder(run_dir)
        comparison = None
        if folder and compare_with is not None:
            epoch = training.steps(accumulate * trainer._ranks.size)
            every = None if validation is None else validate_every or epoch or 1
            comparison = Comparison(compare_with, folder, trainer._ranks, stop_behind, every, options.last_step(epoch))
        with folder.held(bool(resume)) if folder and trainer.rank == 0 else nullcontext():
            evaluator = None
            if validation is not None:
                held_out = as_batches(trainer, validation, "validation", size)
                evaluator = _evaluator(trainer, held_out, metrics or (), early_stopping, size)
            interruption = (loop := Loop(trainer, training, evaluator, folder, comparison, options)).run()
    if interruption:
        signal.raise_signal(interruption)  # now that the run is saved, it does what it would have done
    if trainer.skipped and trainer.rank == 0:
        which = f"{trainer.skipped} of {trainer.steps} steps"
        message = f"{which} changed nothing, because the loss or a gradient was not finite{noting_flaw(training)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return loop.history
