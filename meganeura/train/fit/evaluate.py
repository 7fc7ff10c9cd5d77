"""`evaluate`: a validation by itself."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from ...errors import UsageError
from ...ops import Tensor
from ...ops.core import tensor
from ...program.program import settings_of
from ..objective import Loss, Model, Objective
from ..ranks import Ranks
from .evaluation import Evaluator, Metric
from .predict import has_spare_array
from .sources import batch_size_for, one_pass, refuse_short_batch


def _no_loss(accuracy: bool, prediction: Any, target: Tensor) -> Tensor:
    """Stands in where only metrics are wanted."""
    logits = prediction.get("logits") if isinstance(prediction, Mapping) else prediction
    if accuracy and isinstance(logits, Tensor) and (logits.ndim != 2 or logits.size == target.size):
        raise UsageError(
            f"only the loss tells what accuracy means for a prediction {logits.shape} and a target {target.shape}, "
            "such as whether those are logits or probabilities; pass loss="
        )
    return tensor(0.0)


def evaluate(
    model: Model,
    data: Any,
    loss: Loss | None = None,
    metrics: Iterable[Metric] | None = (),
    batch_size: int | None = None,
    **compile_arguments: Any,
) -> dict[str, float]:
    """Computes the loss and the metrics on all of `data`, and returns them as a dict.

    The figures are those that a validation in `mn.fit` gives. The model is in evaluation mode, and nothing in it
    changes.

    Args:
        model, data, metrics, batch_size: As for `mn.fit`.
        loss: As for `mn.Trainer`. It may be left out if you want only metrics. The result then has no "loss", and
            "accuracy" needs a row of logits and one label for each example.
        compile_arguments: Arguments of `mn.compile`, such as `device` and `precision`.
    """
    objective, settings = Objective(model, loss), settings_of(evaluate, compile_arguments)
    batches = one_pass(objective, data, size := batch_size_for("evaluate", model, batch_size, [data]))
    refuse_short_batch(model, batches, size, "data")
    listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ())
    lossless = loss is None and listed and (first := batches.first()) and has_spare_array(objective.model, first)
    if lossless:
        objective.loss = partial(_no_loss, "accuracy" in listed)
    figures = Evaluator(objective, listed, settings, batches, Ranks(), "data").figures(lambda: None)
    return {name: x for name, x in figures.items() if name != "loss" or not lossless}
