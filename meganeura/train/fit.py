"""The training loop."""

from __future__ import annotations

import inspect
import itertools
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError
from ..ops.core import integer
from ..ops.graph import Graph
from .batches import ArrayBatches, GivenBatches, as_batches
from .evaluation import Evaluator, Metric
from .log import StepLoss
from .objective import Model
from .progress import Progress
from .trainer import Trainer


@dataclass
class History:
    """`loss` has a float for each step. `validation` has a dict for each evaluation: "loss", the metrics and "step"."""

    trainer: Trainer = field(repr=False)
    loss: list[float] = field(default_factory=list, repr=False)
    validation: list[dict[str, float]] = field(default_factory=list)


def _batch_size(model: Model, asked: int | None, data: Iterable[Any]) -> int:
    if not isinstance(model, Graph):
        return 32 if asked is None else asked
    sizes = {node.shape[0] if node.shape else 0 for node in model._inputs.values()}
    if (len(sizes) != 1 or 0 in sizes) and any(isinstance(x, tuple | dict) for x in data):
        shapes = ", ".join(f"{name!r} is {node.shape}" for name, node in model._inputs.items()) or "it has none"
        raise UsageError(
            f"to cut arrays into batches a graph's inputs need one leading size, but {shapes}; pass batches"
        )
    size = max([1, *sizes])
    if asked not in (None, size):
        raise UsageError(f"batch_size={asked}, but the graph's inputs fix it at {size}")
    return size


def fit(
    model: Model,
    data: Any,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    validation: Any = None,
    validate_every: int | None = None,
    metrics: Iterable[Metric] | None = (),
    shuffle: bool = True,
    progress: bool | None = None,
    **trainer_arguments: Any,
) -> History:
    """Trains `model` on `data`. It takes `Trainer`'s arguments too: loss, optimizer, device, clip_norm, seed and so on.

    `data` and `validation` are a tuple or dict of arrays, or an iterable of batches. Training stops after `epochs` or
    `steps`, whichever comes first; by default after one epoch. Validation runs after each epoch, or every
    `validate_every` steps, and at the end. `metrics` are "accuracy" or functions of prediction and target. `progress`
    shows a bar, by default on a terminal.
    """
    counts = {"batch_size": batch_size, "epochs": epochs, "steps": steps, "validate_every": validate_every}
    for name, count in counts.items():
        if count is not None:
            integer("fit", name, count, 1)
    epochs = 1 if epochs is None and steps is None else epochs
    for name in sorted(trainer_arguments.keys() - inspect.signature(Trainer).parameters.keys()):
        hint = "; it is the optimizer's, as in optimizer=mn.AdamW(lr=1e-3)" * (name in ("lr", "learning_rate"))
        raise UsageError(f"fit has no argument {name!r}{hint}")
    trainer = Trainer(model, **trainer_arguments)
    size, fixed = _batch_size(model, batch_size, [data, validation]), isinstance(model, Graph)
    several = trainer._objective.loss is not None or (isinstance(model, Graph) and len(model._inputs) > 1)
    training = as_batches(data, "data", size, fixed, several)
    if isinstance(training, GivenBatches) and training.once and (epochs or 1) > 1:
        raise UsageError(
            "data is an iterator, which runs only once; for several epochs pass a list or a re-iterable object"
        )

    evaluator, held_out = Evaluator(trainer._objective, metrics or (), trainer._settings), None
    if validation is not None:
        held_out = as_batches(validation, "validation", size, fixed, several)
        if isinstance(held_out, GivenBatches) and held_out.once:
            held_out = GivenBatches(list(validation))
        if fixed and isinstance(held_out, ArrayBatches) and held_out.examples % size:
            raise UsageError(
                f"validation has {held_out.examples} examples, but the graph's batch is fixed at {size} and its loss "
                f"is one number, so the last {held_out.examples % size} cannot be counted exactly once. Pass a "
                f"multiple of {size}, or write the model as a function or module, which takes a short last batch"
            )
        if (first := next(held_out.in_order(), None)) is None:
            raise UsageError("validation has no batches")
        evaluator.prepare(first)  # a mistake shows now, not after the first epoch
    elif metrics or validate_every:
        raise UsageError("metrics and validate_every are for validation; pass validation= too")

    history = History(trainer)
    losses: list[StepLoss] = []
    limits = [n for n in (steps, epochs and training.steps and epochs * training.steps) if n]
    with Progress(min(limits, default=None), progress) as bar:

        def validate() -> None:
            if held_out and not (history.validation and history.validation[-1]["step"] == len(losses)):
                bar.step(losses, now=True)
                history.validation.append({**evaluator(held_out.in_order()), "step": len(losses)})
                bar.validation(history.validation[-1])

        for epoch in range(epochs) if epochs else itertools.count():
            before = len(losses)
            batches = training.epoch(epoch, trainer._seed if shuffle else None)
            for args, kwargs in itertools.islice(batches, steps and steps - before):
                losses.append(trainer.step(*args, **kwargs))
                bar.step(losses)
                if validate_every and len(losses) % validate_every == 0:
                    validate()
            if not losses:
                raise UsageError("data has no batches")
            if len(losses) == before:
                warnings.warn(f"the data ran out after {before} steps", RuntimeWarning, stacklevel=2)
            if len(losses) in (before, steps):
                break
            if not validate_every:
                validate()
        validate()
        bar.step(losses, now=True)

    history.loss = [float(loss) for loss in losses]
    if trainer.skipped:
        message = (
            f"{trainer.skipped} of {len(losses)} steps changed nothing, because the loss or a gradient was not finite"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return history
