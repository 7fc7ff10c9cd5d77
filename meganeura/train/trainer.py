"""One training step at a time."""

from __future__ import annotations

import numbers
import os
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error, UsageError
from ..ir import Computation, Node, Variable, originating
from ..ir.node import user_line
from ..ops.graph import Graph
from ..ops.state import Parameter
from ..optim import AdamW, Optimizer
from ..program.marks import Resolved
from ..program.pipeline import Compiled, Inspectable
from ..program.program import only_if
from ..program.settings import Settings
from ..program.tracing import Arguments, Traces, named_state, unused
from ..resources import collector_paused
from . import checkpoint
from .log import StepLog, StepLoss
from .objective import Loss, Model, Objective
from .update import OptimizerState, reached_parameters, with_update


class _Step(NamedTuple):
    resolved: Resolved
    compiled: Compiled


class _Variant(NamedTuple):
    """The model at one set of shapes."""

    resolved: Resolved
    reached: dict[Variable, Node]
    steps: dict[tuple[bool, ...], _Step]  # by which of those are frozen, so freezing back and forth compiles nothing


def _name_new(named: dict[str, Variable], computation: Computation) -> bool:
    """Adds the variables that only a trace shows, such as those of a closure. True if there were any."""
    known = set(named.values())
    new = {variable: name for variable, name in computation.names.items() if variable not in known}
    for variable, name in new.items():
        named[unused(name, named)] = variable
    return bool(new)


class Trainer(Inspectable):
    """Compiles forward pass, backward pass and update into one program, once for each set of shapes.

    `model` is a graph, a module or a function. With `loss`, the batch's last array is the target. Without, the model
    returns the loss, or a dict with "loss". `params` limits training to those parameters. `clip_norm` bounds the norm
    of all gradients together. A step whose loss or gradients are not finite changes nothing and counts in `skipped`.
    On a GPU, `on_cpu` may name "ssm_scan" and "optimizer", which then run on the CPU. `rules`, `memory_limit`,
    `tune` and `threads` are as in `compile`.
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
        rules: Iterable[str | os.PathLike[str]] = (),
        memory_limit: int | None = None,
        tune: bool = False,
        threads: int | None = None,
    ) -> None:
        self.optimizer = AdamW() if optimizer is None else optimizer
        if not isinstance(self.optimizer, Optimizer):
            raise UsageError(f"optimizer must be one such as mn.AdamW(lr=1e-3), not {optimizer!r}")
        if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
            raise UsageError(f"clip_norm must be a number above 0, not {clip_norm!r}")
        several = isinstance(params, Iterable) and not isinstance(params, Parameter)
        chosen: list[Any] | None = None if params is None else list(params) if several else [params]
        if chosen is not None and not all(isinstance(x, Parameter) for x in chosen):
            raise UsageError("params must be parameters, such as those of module.parameters()")
        self.model, self.steps = model, 0
        self._objective = Objective(model, loss)
        self._settings = Settings.of(device, optimize, on_cpu, seed, rules, memory_limit, tune, threads)
        self._chosen = None if chosen is None else [x._variable for x in chosen]
        self._clip_norm, self._seed = clip_norm, self._settings.seed
        self._state, self._log = OptimizerState(), StepLog()
        self._variants: dict[Hashable, _Variant] = {}
        self._version = Traces.version
        self._ran: _Step | None = None
        self._named: dict[str, Variable] = model._named() if isinstance(model, Graph) else named_state(model)
        self._naming_batches: list[Arguments] = []

    def step(self, /, *args: Any, **kwargs: Any) -> StepLoss:
        """Copies the batch and does one update. The loss waits for the device only when it is used as a number."""
        arguments, key = self._objective.arguments(args, kwargs)
        step = self._step(arguments, key)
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
        self._rename()
        if not self._named:
            raise UsageError("a function's parameters are found at its first step; there is nothing to save before it")
        checkpoint.write(path, checkpoint.gather(self._named, self._state, progress, self._naming_batches))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continues from what `save` wrote. After an error nothing has changed."""
        self._log.read()
        self._rename()
        saved, named, batches = checkpoint.read(path), dict(self._named), list(self._naming_batches)
        try:
            for batch in saved.batches:
                count = len(batch.arrays) - len(batch.keywords)
                kwargs = dict(zip(batch.keywords, batch.arrays[count:]))
                arguments, _ = self._objective.arguments(batch.arrays[:count], kwargs)
                if _name_new(named, self._objective.trace(arguments, training=True).computation):
                    batches.append(batch)
            self._state = checkpoint.restore(saved, named, self.optimizer)
        except Error as error:
            raise UsageError(f"the checkpoint {path} is of another model or optimizer: {error}") from None
        self._named, self._naming_batches = named, batches
        self.steps, self._log.skipped, self._seed = (saved.progress[key] for key in ("steps", "skipped", "seed"))
        self._forget_steps()

    def _latest(self) -> Compiled:
        if self._last is None and isinstance(self.model, Graph) and self._objective.loss is None:
            # A graph knows its shapes before any step.
            batch = checkpoint.blank((node.shape, node.dtype) for node in self.model._inputs.values())
            return self._step(*self._objective.arguments(batch.arrays, {})).compiled
        return super()._latest()

    def _rename(self) -> None:
        """Takes the names afresh from the module, in which growth may have moved them."""
        named = named_state(self.model)
        known = set(named.values())
        for name, variable in self._named.items():
            if variable not in known:
                named[unused(name, named)] = variable
        self._named = named

    def _forget_steps(self) -> None:
        """For when moments or counts were replaced: the compiled steps are bound to the old ones."""
        for variant in self._variants.values():
            variant.steps.clear()

    def _step(self, arguments: Arguments, key: Hashable) -> _Step:
        if self._version != Traces.version:
            self._variants, self._version = {}, Traces.version
        if key not in self._variants:
            resolved = Resolved(
                self._objective.trace(arguments, training=True).computation, True, self._settings.optimize
            )
            self._rename()
            if _name_new(self._named, resolved.computation):
                shapes = [(array.shape, array.dtype) for array in arguments.arrays]
                self._naming_batches.append(checkpoint.blank(shapes, arguments.keywords))
            self._variants[key] = _Variant(resolved, reached_parameters(resolved.computation.outputs["loss"]), {})
        variant = self._variants[key]
        frozen = tuple([x.frozen for x in variant.reached])
        if frozen not in variant.steps:
            with collector_paused(), originating(user_line()):
                variant.steps[frozen] = self._build(variant.resolved, variant.reached)
        return variant.steps[frozen]

    def _build(self, resolved: Resolved, reached: dict[Variable, Node]) -> _Step:
        allowed = set(reached if self._chosen is None else self._chosen)
        parameters = {x: node for x, node in reached.items() if x in allowed and not x.frozen}
        if not parameters:
            cause = "frozen or not among params" if reached else "missing: the loss depends on none"
            raise UsageError(f"there is nothing to train, because the parameters are {cause}")
        if self._state.separate(parameters):
            self._forget_steps()
        whole, finite = with_update(
            resolved.computation,
            parameters,
            self.optimizer,
            self._state,
            self._clip_norm,
            "optimizer" in self._settings.on_cpu,
        )
        fault = resolved.fault()
        whole = self._log.attach(only_if(finite & (fault[0] == 0) if fault else finite, whole), finite, fault)
        return _Step(resolved, Compiled(resolved, whole, self._settings))
