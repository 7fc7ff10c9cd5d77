"""Adds the rest of a training step to a loss: gradients, clipping, the guard and the optimizer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..ir import Computation, Node, Variable, toposort
from ..ops import Tensor
from ..ops.core import apply, floats, full
from ..ops.elementwise import isfinite, minimum, sqrt
from ..ops.graph import grad
from ..ops.layout import stack
from ..ops.state import State
from ..optim import Optimizer
from ..program.marks import Feed


@dataclass
class OptimizerState:
    """What a trainer keeps for its parameters between steps. A parameter that is never trained has none of it."""

    moments: dict[Variable, dict[str, Variable]] = field(default_factory=dict)
    # Updates applied. Parameters that have always been trained together share a count.
    counts: dict[Variable, Variable] = field(default_factory=dict)

    def add(self, parameters: Sequence[Variable], optimizer: Optimizer, applied: int = 0) -> None:
        count = Variable(np.array(applied, np.int32), "buffer")
        for parameter in parameters:
            if parameter not in self.moments:
                self.moments[parameter] = {name: Variable.zeros(parameter.shape) for name in optimizer._moments}
                self.counts[parameter] = count

    def separate(self, parameters: Collection[Variable]) -> bool:
        """Gives the parameters counts that no others share, so that those left out stop counting. True if any moved."""
        others = {count for x, count in self.counts.items() if x not in parameters}
        moved = [x for x in parameters if self.counts.get(x) in others]
        copies = {count: Variable(count.read(), "buffer") for count in {self.counts[x] for x in moved}}
        self.counts |= {x: copies[self.counts[x]] for x in moved}
        return bool(moved)


def reached_parameters(loss: Node) -> dict[Variable, Node]:
    """The parameters that a gradient flows to. Others are left alone, by weight decay too."""

    def flows_to(node: Node) -> Sequence[Node]:
        return () if node.op == "stop_gradient" or node.dtype != "float32" else node.inputs

    nodes = toposort([loss], flows_to)
    return {node.attrs[0]: node for node in nodes if node.op == "state" and node.attrs[0].kind == "parameter"}


def _clipped_and_finite(gradients: list[Tensor], clip_norm: float | None) -> tuple[list[Tensor], Tensor]:
    if clip_norm is None:
        return gradients, stack([isfinite(g).astype("int32").min() for g in gradients]).min() > 0
    norm = sqrt(stack([(g * g).sum() for g in gradients]).sum())
    factor = minimum(clip_norm / (norm + 1e-6), 1.0)
    return [g * factor for g in gradients], isfinite(norm)


def with_update(
    computation: Computation,
    parameters: dict[Variable, Node],
    optimizer: Optimizer,
    state: OptimizerState,
    clip_norm: float | None,
    on_cpu: bool,
) -> tuple[Computation, Tensor]:
    """The computation with the learning rate as its last input, and whether loss and gradients are finite."""
    loss, rate = Tensor(computation.outputs["loss"]), Feed.RATE.tensor("float32")
    gradients = [apply("handover", [g]) if on_cpu else g for g in grad(loss, map(Tensor, parameters.values()))]
    gradients, finite = _clipped_and_finite(gradients, clip_norm)
    state.add(list(parameters), optimizer)
    counts = {state.counts[x]: State(state.counts[x]) + 1 for x in parameters if optimizer._counts_steps}
    updates = [*computation.updates, *({count: new._node} for count, new in counts.items())]
    names = {**computation.names, **dict.fromkeys(counts, "updates applied")}
    for (x, node), g in zip(parameters.items(), gradients):
        moments = state.moments[x]
        count = floats(counts[state.counts[x]]) if counts else full((), 0)
        decay = optimizer.weight_decay if x.decay else 0
        new = optimizer._update(Tensor(node), g, [State(m) for m in moments.values()], rate, count, decay)
        updates.append({variable: value._node for variable, value in zip([x, *moments.values()], new)})
        names |= {moment: f"{name} of {names[x]}" for name, moment in moments.items()}
    inputs = (*computation.inputs, rate._node)
    resident = frozenset(v for x in parameters for v in (x, *state.moments[x].values()) if on_cpu)
    return replace(computation, inputs=inputs, updates=tuple(updates), names=names, on_cpu=resident), finite & isfinite(
        loss
    )
