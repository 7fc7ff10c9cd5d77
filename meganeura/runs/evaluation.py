"""Validation: the loss and metrics over a whole data set, with every example counted once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UsageError
from ..ops import Tensor
from ..ops.core import full, shape_error, tensor
from ..ops.layout import stack
from ..ops.losses import binary_cross_entropy, class_labels, weight_of
from ..ops.reductions import argmax
from ..program.program import Callee
from ..program.settings import Settings
from ..program.tracing import Arguments, Traces, unused
from ..train.objective import Objective, compared
from ..train.ranks import Ranks
from .batches import Batch, Batches, noting_flaw

Metric = str | Callable[[Tensor, Tensor], Any]


def _accuracy(logits: Tensor, labels: Tensor, binary: bool) -> tuple[Tensor, Tensor]:
    """How many are right, and how many count. Labels that name no class are the ignored ones."""
    if binary or logits.ndim < 2 or logits.shape[-1] == 1:
        if logits.size != labels.size:
            raise shape_error("accuracy", "there must be one label for each logit", logits, labels)
        return ((logits > 0) == (labels.reshape(logits.shape) > 0.5)).sum(), full((), labels.size)
    labels = argmax(labels, -1) if labels.shape == logits.shape else class_labels("accuracy", logits, labels)
    return (argmax(logits, -1) == labels).sum(), ((labels >= 0) & (labels < logits.shape[-1])).sum()


class Evaluator:
    def __init__(self, objective: Objective, metrics: Iterable[Metric], settings: Settings, batches: Batches) -> None:
        self._objective, self._settings, self._batches = objective, settings, batches
        self._metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
        self._variants: dict[Hashable, tuple[Callee, list[str]]] = {}
        self._version, self._warned = Traces.version, False
        if (first := next(batches.in_order(), None)) is None:
            raise UsageError("validation has no batches")
        self.names = self._prepare(first)[2]  # a mistake shows now, not after the first epoch

    def _prepare(self, batch: Batch) -> tuple[Arguments, Callee, list[str]]:
        arguments, key = self._objective.arguments(*batch)
        if self._version != Traces.version:
            self._variants, self._version = {}, Traces.version
        if key not in self._variants:
            self._variants[key] = self._build(arguments)
        return arguments, *self._variants[key]

    def _build(self, arguments: Arguments) -> tuple[Callee, list[str]]:
        """A program with one output, which holds a (total, weight) pair for each figure."""
        computation, prediction, target, count, _ = self._objective.trace(arguments, training=False)
        examples = full((), count)
        scalars = {name: Tensor(node) for name, node in computation.outputs.items() if node.shape == ()}
        figures = {name: (value * examples, examples) for name, value in scalars.items()}
        weight = weight_of(scalars["loss"], count)
        figures["loss"] = scalars["loss"] * weight, weight
        for metric in self._metrics:
            if not isinstance(metric, str) and not callable(metric):
                raise UsageError(f"a metric is a name, or a function of prediction and target, not {metric!r}")
            if isinstance(metric, str) and metric in figures:
                continue
            if isinstance(metric, str) and metric != "accuracy":
                raise UsageError(f'unknown metric {metric!r}: give "accuracy", a scalar output\'s name, or a function')
            if prediction is None or target is None:
                raise UsageError(
                    'a metric compares a prediction with the last input: pass loss=, or add an output "logits"'
                )
            if isinstance(metric, str):
                figures[metric] = _accuracy(prediction, target, self._objective.loss is binary_cross_entropy)
            else:
                name = unused(getattr(metric, "__name__", "metric"), [*figures, "step"])
                figures[name] = tensor(compared(metric, prediction, target)).mean() * examples, examples
        output = stack([stack(pair) for pair in figures.values()])
        # Validation leaves no trace: what the model assigns to buffers is dropped.
        computation = replace(computation, outputs={"figures": output._node}, updates=())
        return Callee(computation, False, self._settings), list(figures)

    def __call__(self, ranks: Ranks, pause: Callable[[], None]) -> dict[str, float]:
        """Each rank takes its share of the batches. `pause` is called before each."""
        sums = np.zeros((len(self.names), 2))
        for number, batch in enumerate(self._batches.in_order(ranks.rank, ranks.size)):
            pause()
            arguments, callee, names = self._prepare(batch)
            if names != self.names:
                raise UsageError(f"one validation batch gives the figures {self.names}, but another gives {names}")
            sums += callee(arguments.arrays, number * ranks.size + ranks.rank)["figures"]
        ranks.add(sums.reshape(-1))
        if not np.isfinite(sums[self.names.index("loss")]).all() and not self._warned and ranks.rank == 0:
            self._warned = True
            message = f"the validation loss is not finite, and so is never the best{noting_flaw(self._batches)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {name: total / (weight or 1) for name, (total, weight) in zip(self.names, sums.tolist())}
