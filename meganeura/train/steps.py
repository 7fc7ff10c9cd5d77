"""The programs of a step: one for all of it, or one that sums the gradients of batches and one that applies them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..ir import Computation, Node, Variable
from ..ops import Tensor
from ..ops.core import full
from ..ops.elementwise import isfinite, maximum, where
from ..ops.graph import grad
from ..ops.layout import stack
from ..ops.losses import weight_of
from ..ops.state import State
from ..program.marks import Feed, Resolved
from .log import StepLog
from .objective import Traced
from .update import OptimizerState, Recipe

Parameters = Mapping[Variable, Node]


@dataclass
class Variant:
    """The model at one set of shapes."""

    traced: Traced
    resolved: Resolved
    reached: Parameters
    # By their kind and by which parameters are frozen, so that freezing back and forth compiles nothing.
    programs: dict[tuple[str, tuple[bool, ...]], Any] = field(default_factory=dict)


class Sums:
    """The weighted gradients of a step's batches so far, and in `totals` their weighted loss and their weight."""

    def __init__(self) -> None:
        self.totals = Variable.zeros((2,))
        self._gradients: dict[Variable, Variable] = {}

    def of(self, parameter: Variable) -> Variable:
        if parameter not in self._gradients:
            self._gradients[parameter] = Variable.zeros(parameter.shape)
        return self._gradients[parameter]

    def mean(self, total: Tensor) -> Tensor:
        return total / maximum(State(self.totals)[1], 1.0)


def gradients_of(computation: Computation, parameters: Parameters) -> dict[Variable, Tensor]:
    return dict(zip(parameters, grad(Tensor(computation.outputs["loss"]), map(Tensor, parameters.values()))))


def whole_step(
    variant: Variant, parameters: Parameters, recipe: Recipe, state: OptimizerState, log: StepLog
) -> Computation:
    """Its last inputs are the rate and the log's position."""
    own = variant.resolved.computation
    return log.attach(*recipe.apply(own, gradients_of(own, parameters), parameters, state), variant.resolved.fault())


def summing_step(variant: Variant, parameters: Parameters, sums: Sums, log: StepLog) -> Computation:
    """Its last inputs are the log's position, whether the batch is its step's first, and its share: 1, or else 0."""
    own, fault = variant.resolved.computation, variant.resolved.fault()
    loss, first, share = Tensor(own.outputs["loss"]), Feed.FIRST.tensor("bool"), Feed.SHARE.tensor("float32")
    weight = weight_of(loss, variant.traced.examples) * share
    # The NaN makes every rank skip the update.
    counted = where(fault[0] == 0, loss * weight, np.nan) if fault else loss * weight
    terms = {sums.of(x): g * weight for x, g in gradients_of(own, parameters).items()}
    terms[sums.totals] = stack([counted, weight])
    updates = [{total: (where(first, 0.0, State(total)) + term)._node} for total, term in terms.items()]
    step = log.attach(own, isfinite(loss), full((), 0), fault)
    names = {**step.names, sums.totals: "totals", **{sums.of(x): f"gradient of {own.names[x]}" for x in parameters}}
    return replace(
        step, inputs=(*step.inputs, first._node, share._node), updates=(*step.updates, *updates), names=names
    )


def applying_step(
    names: Mapping[Variable, str],
    parameters: Parameters,
    sums: Sums,
    recipe: Recipe,
    state: OptimizerState,
    log: StepLog,
) -> Computation:
    """Its inputs are the rate and the log's position."""
    start = Computation((), {"loss": sums.mean(State(sums.totals)[0])._node}, (), names)
    gradients = {x: sums.mean(State(sums.of(x))) for x in parameters}
    return log.attach(*recipe.apply(start, gradients, {x: State(x)._node for x in parameters}, state), None)
