"""A model with its loss at one set of shapes, as a trainer keeps it."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..ir import Computation, Node, toposort
from ..program.disk import build
from ..program.marks import Resolved
from ..program.traces import Recorded
from ..program.tracing import Arguments, blank
from .objective import Objective
from .selection import reached_parameters
from .sums import Figures, Formula, split

_OWN_TO_A_TRACE = ("input", "random_key", "boundary")


def _whole_numbers(attrs: Any) -> Any:
    if isinstance(attrs, tuple):
        return [_whole_numbers(x) for x in attrs]
    return attrs if isinstance(attrs, int | str) else None


def _fingerprint(computation: Computation) -> str:
    """Of the ops that make the loss in evaluation. Rates and weights of terms may be tuned, and are left out."""

    def operands(node: Node) -> tuple[Node, ...]:
        return node.inputs[1:] if node.op == "if_training" else node.inputs

    nodes = (x for x in toposort([computation.outputs["loss"]], operands) if x.op != "if_training")
    ops = [(x.op, x.shape, x.inputs and x.op not in _OWN_TO_A_TRACE and _whole_numbers(x.attrs)) for x in nodes]
    return hashlib.sha256(repr(ops).encode()).hexdigest()[:16]


def fits(objective: Objective, described: Mapping[str, Any]) -> bool:
    """Whether the model has the ops of a `Variant.described`."""
    with suppress(Exception):  # another model may refuse those shapes
        traced = objective.trace(blank(described["shapes"], described["keywords"]), training=True)
        return _fingerprint(traced.computation) == described["ops"]
    return False


def record(objective: Objective, summed: bool, arguments: Arguments) -> Recorded:
    """For a batch that is `summed` with others, the terms of the loss are outputs too."""

    def trace(arguments: Arguments) -> Figures:
        traced = objective.trace(arguments, training=True)
        return traced, {"loss": traced.computation.outputs["loss"]}

    traced, _ = figures = trace(arguments)
    computation, formula = traced.computation, None
    about = list(computation.outputs), {**arguments.described(), "ops": _fingerprint(computation), "build": build()}
    if summed:
        again = None if objective.graph else trace
        terms, formula, _ = split(figures, arguments, again, training=True)["loss"]
        outputs = {f"<term {i}>": term for i, term in enumerate(terms)}
        computation = replace(computation, outputs={**computation.outputs, **outputs})
    extras = {f"tap {name}": node for name, node in traced.taps.items()}
    if objective.loss and traced.prediction is not None:
        extras["prediction"] = traced.prediction._node
    return Recorded(computation, extras, (*about, formula))


class Variant:
    formula: Formula  # only if its batches are summed

    def __init__(self, recorded: Recorded, optimize: bool) -> None:
        names, self.described, self.formula = recorded.about
        self.resolved = Resolved(recorded.computation, True, optimize)
        outputs = self.resolved.computation.outputs
        self.computation = replace(self.resolved.computation, outputs={name: outputs[name] for name in names})
        self.terms = list(outputs.values())[len(names) :]
        self.reached = reached_parameters(outputs["loss"])
        self.taps = {name[4:]: node for name, node in recorded.extras.items() if name.startswith("tap ")}
        self.prediction = recorded.extras.get("prediction")
        # Also by which parameters are frozen, so that freezing back and forth compiles nothing.
        self.programs: dict[Hashable, Any] = {}
