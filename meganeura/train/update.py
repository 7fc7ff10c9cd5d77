"""Turns gradients into new weights: clipping, the optimizer and the moving average."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..ir import Computation, Node, Variable
from ..ops import Tensor
from ..ops.core import apply, floats, full
from ..ops.elementwise import isfinite, isnan, minimum, sqrt, where
from ..ops.layout import stack
from ..ops.state import State
from ..optim import Optimizer
from ..optim.optimizers import setting
from ..program.marks import Feed
from .selection import matrices, selected


@dataclass
class OptimizerState:
    """What a trainer keeps for its parameters between steps. A parameter that is never trained has none of it."""

    moments: dict[Variable, dict[str, Variable]] = field(default_factory=dict)
    # Updates applied. Parameters that have always been trained together share a count.
    counts: dict[Variable, Variable] = field(default_factory=dict)
    # Values that start as the parameter's own, by kind: its "average", and its "initial" value for measuring drift.
    copies: dict[str, dict[Variable, Variable]] = field(default_factory=dict)

    def add(self, moments: Mapping[Variable, Sequence[str]], applied: int = 0) -> None:
        count = Variable(np.array(applied, np.int32), "buffer")
        for parameter, kinds in moments.items():
            if parameter not in self.moments:
                self.moments[parameter] = {kind: Variable.zeros(parameter.shape) for kind in kinds}
                self.counts[parameter] = count
                for copies in self.copies.values():
                    copies[parameter] = Variable(parameter.read(), "buffer")

    def separate(self, parameters: Collection[Variable]) -> bool:
        """Gives the parameters counts that no others share, so that those left out stop counting. True if any moved."""
        others = {count for x, count in self.counts.items() if x not in parameters}
        moved = [x for x in parameters if self.counts.get(x) in others]
        copies = {count: Variable(count.read(), "buffer") for count in {self.counts[x] for x in moved}}
        self.counts |= {x: copies[self.counts[x]] for x in moved}
        return bool(moved)


class Updated(NamedTuple):
    computation: Computation  # with the learning rate as its last input
    finite: Tensor  # whether the loss and the gradients are
    norm: Tensor  # of all gradients, before clipping


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    """NaN if any element is not finite. Infinity then only means that the squares overflowed."""
    return sqrt(stack([where(isfinite(g), g * g, np.nan).sum() for g in gradients]).sum())


class Recipe:
    """The settings of an update."""

    def __init__(self, optimizer: Optimizer, clip_norm: Any, lr_scale: Any, ema: Any, on_cpu: bool) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(f"optimizer must be one such as mn.AdamW(lr=1e-3), not {optimizer!r}")
        if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
            raise UsageError(f"clip_norm must be a number above 0, not {clip_norm!r}")
        if not isinstance(lr_scale, Mapping | None):
            raise UsageError(f'lr_scale must be a dict such as {{"blocks.0": 0.1}}, not {lr_scale!r}')
        self.optimizer, self.clip_norm, self.on_cpu = optimizer, clip_norm, on_cpu
        self.ema = None if ema is None else setting("ema", ema, 1)
        self._wanted = [(key, setting(f"lr_scale[{key!r}]", scale)) for key, scale in (lr_scale or {}).items()]
        self._scales: dict[Variable, float] = {}

    def admit(
        self, parameters: Collection[Variable], loss: Node, named: Mapping[str, Variable], state: OptimizerState
    ) -> None:
        """Finds the parameters' rates, and gives moments to those that have none."""
        self._scales = {x: scale for key, scale in self._wanted for x in selected("lr_scale", key, named)}
        weights = matrices(loss).difference(*(selected("exclude", key, named) for key in self.optimizer._excluded))
        state.add({x: self.optimizer._moments_for(x in weights) for x in parameters})

    def apply(
        self,
        computation: Computation,
        gradients: Mapping[Variable, Tensor],
        nodes: Mapping[Variable, Node],
        state: OptimizerState,
    ) -> Updated:
        """`nodes` are the parameters as the graph reads them."""
        optimizer, rate, averages = self.optimizer, Feed.RATE.tensor("float32"), state.copies.get("average", {})
        if self.on_cpu:
            gradients = {x: apply("handover", [g]) for x, g in gradients.items()}
        norm = _norm(list(gradients.values()))
        finite = ~isnan(norm) if self.clip_norm is None else isfinite(norm)
        if self.clip_norm is not None:
            factor = minimum(self.clip_norm / (norm + 1e-6), 1.0)
            gradients = {x: g * factor for x, g in gradients.items()}

        counts = {state.counts[x]: State(state.counts[x]) + 1 for x in gradients if optimizer._counts_steps}
        updates = [*computation.updates, *({count: new._node} for count, new in counts.items())]
        names = {**computation.names, **dict.fromkeys(counts, "updates applied")}
        resident: set[Variable] = set()
        for x, g in gradients.items():
            kept = dict(state.moments[x])
            count = floats(counts[state.counts[x]]) if counts else full((), 0)
            own_rate = rate * self._scales[x] if x in self._scales else rate
            decay = optimizer.weight_decay if x.decay else 0
            new = optimizer._update(Tensor(nodes[x]), g, {k: State(m) for k, m in kept.items()}, own_rate, count, decay)
            if self.ema is not None:
                kept["average"] = averages[x]
                new.append((old := State(averages[x])) + (new[0] - old) * (1 - self.ema))
            updates.append({variable: value._node for variable, value in zip([x, *kept.values()], new)})
            names |= {variable: f"{kind} of {names[x]}" for kind, variable in kept.items()}
            resident.update(updates[-1] if self.on_cpu else ())
        inputs = (*computation.inputs, rate._node)
        whole = replace(computation, inputs=inputs, updates=tuple(updates), names=names, on_cpu=frozenset(resident))
        return Updated(whole, finite & isfinite(Tensor(computation.outputs["loss"])), norm)
