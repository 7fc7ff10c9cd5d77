"""One training step at a time."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..ir import Variable
from ..ops.graph import Graph
from ..ops.state import Parameter
from ..optim import AdamW, Optimizer
from ..program.marks import Resolved
from ..program.pipeline import Compiled, Inspectable, Settings
from ..program.program import only_if
from ..program.tracing import Arguments, named_state
from . import checkpoint
from .log import StepLog, StepLoss
from .objective import Loss, Model, Objective
from .update import OptimizerState, reached_parameters, with_update


class _Step(NamedTuple):
    resolved: Resolved
    compiled: Compiled
    reached: list[Variable]
    frozen: list[bool]  # of those, when it was compiled


class Trainer(Inspectable):
    """Compiles forward pass, backward pass and update into one program, once for each set of shapes.

    `model` is a graph, a module or a function. With `loss`, the batch's last array is the target. Without, the model
    returns the loss, or a dict with "loss". `params` limits training to those parameters. `clip_norm` bounds the norm
    of all gradients together. A step whose loss or gradients are not finite changes nothing and counts in `skipped`.
    """

    def __init__(
        self,
        model: Model,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
        device: str = "auto",
        optimize: bool = True,
        on_cpu: Iterable[str] = (),
        params: Iterable[Parameter] | None = None,
        clip_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        self.optimizer = AdamW() if optimizer is None else optimizer
        if not isinstance(self.optimizer, Optimizer):
            raise UsageError(f"optimizer must be one such as mn.AdamW(lr=1e-3), not {optimizer!r}")
        if clip_norm is not None and not clip_norm > 0:
            raise UsageError(f"clip_norm must be above 0, not {clip_norm}")
        chosen = None if params is None else [params] if isinstance(params, Parameter) else list(params)
        if chosen is not None and not all(isinstance(x, Parameter) for x in chosen):
            raise UsageError("params must be parameters, such as those of module.parameters()")
        self.model, self.steps = model, 0
        self._objective = Objective(model, loss)
        self._settings = Settings.of(device, optimize, on_cpu, seed)
        self._chosen = None if chosen is None else [x._variable for x in chosen]
        self._clip_norm, self._seed = clip_norm, self._settings.seed
        self._state, self._log = OptimizerState(), StepLog()
        self._variants: dict[Hashable, _Step] = {}
        self._ran: _Step | None = None
        self._named: dict[str, Variable] = model._named() if isinstance(model, Graph) else named_state(model)
        self._unplaced: checkpoint.Saved | None = None

    def step(self, /, *args: Any, **kwargs: Any) -> StepLoss:
        """Copies the batch and does one update. The loss waits for the device only when it is used as a number."""
        arguments, key = self._objective.arguments(args, kwargs)
        step = self._variants.get(key)
        if step is None or step.frozen != [x.frozen for x in step.reached]:
            step = self._variants[key] = self._build(arguments)
        inputs = step.resolved.feed(arguments.arrays, self._seed, self.steps)
        scalars: list[Any] = [self.optimizer._rate(self.steps), self._log.position()]
        step.compiled.executable.run([*inputs, *scalars])
        self._ran, self._last = step, step.compiled
        self.steps += 1
        return self._log.expect(step.resolved)

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The outputs of the last step, from before its update."""
        if self._ran is None:
            raise UsageError("there are no outputs before the first step")
        self._log.read()
        return {name: self._ran.compiled.executable.read(name) for name in self._ran.resolved.traced.outputs}

    @property
    def skipped(self) -> int:
        """How many steps changed nothing, because of a value that was not finite or an index out of range."""
        self._log.read()
        return self._log.skipped

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes weights, buffers, moments, step count and seed as one safetensors file, whole or not at all."""
        progress = {"steps": self.steps, "skipped": self.skipped, "seed": self._seed}
        if self._unplaced is None and not self._named:
            raise UsageError("a function's parameters are found at its first step; there is nothing to save before it")
        checkpoint.write(path, self._unplaced or checkpoint.gather(self._named, self._state, progress))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continues from what `save` wrote. For a function, whose parameters are not known yet, at the next step."""
        self._log.read()
        saved = checkpoint.read(path)
        if self._named:
            self._restore(saved)
        else:
            self._unplaced = saved
        self.steps, self._log.skipped, self._seed = (saved.progress[key] for key in ("steps", "skipped", "seed"))

    def _restore(self, saved: checkpoint.Saved) -> None:
        self._state = checkpoint.restore(saved, self._named, self.optimizer)
        self._unplaced = None
        self._variants.clear()  # they are bound to the moments that were there before

    def _build(self, arguments: Arguments) -> _Step:
        resolved = Resolved(self._objective.trace(arguments, training=True).computation, training=True)
        computation = resolved.computation
        known = set(self._named.values())
        for variable, name in computation.names.items():
            while variable not in known and self._named.setdefault(name, variable) is not variable:
                name += "'"
        if self._unplaced is not None:
            self._restore(self._unplaced)

        reached = reached_parameters(computation.outputs["loss"])
        allowed = set(reached if self._chosen is None else self._chosen)
        parameters = {x: node for x, node in reached.items() if x in allowed and not x.frozen}
        if not parameters:
            cause = "frozen or not among params" if reached else "missing: the loss depends on none"
            raise UsageError(f"there is nothing to train, because the parameters are {cause}")
        whole, finite = with_update(computation, parameters, self.optimizer, self._state, self._clip_norm)
        fault = resolved.fault()
        whole = self._log.attach(only_if(finite & (fault[0] == 0) if fault else finite, whole), finite, fault)
        return _Step(
            resolved, Compiled(resolved.traced, whole, self._settings), list(reached), [x.frozen for x in reached]
        )
