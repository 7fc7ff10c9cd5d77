"""One training step at a time."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error, TrainingError, UsageError
from ..ir import Variable, originating
from ..ir.node import user_line
from ..nn import Module
from ..ops.core import integer
from ..ops.graph import Graph
from ..ops.state import Parameter, load_values
from ..optim import AdamW, Optimizer
from ..process import collector_paused, turn
from ..program.marks import Resolved
from ..program.pipeline import Compiled, Inspectable
from ..program.settings import Settings
from ..program.tracing import Arguments, Traces, warn_of_recompiling
from . import checkpoint, state
from .checkpoint import Saved
from .log import StepLog, StepLoss
from .nans import first_nan
from .objective import Loss, Model, Objective
from .ranks import Ranks, world
from .selection import chosen_parameters, reached_parameters, warn_of_strays
from .steps import Parameters, Sums, Variant, applying_step, summing_step, whole_step
from .update import OptimizerState, Recipe


class Call(NamedTuple):
    """A batch, and the program that takes it."""

    arguments: Arguments
    variant: Variant
    parameters: Parameters
    compiled: Compiled


class Trainer(Inspectable):
    """Compiles forward pass, backward pass and update into one program, once for each set of shapes.

    `model` is a graph, a module or a function. With `loss`, the batch's last array is the target. Without, the model
    returns the loss, or a dict with "loss". `params` limits training to those parameters. `clip_norm` bounds the norm
    of all gradients together. `lr_scale` maps names, patterns, modules or parameters to factors of the learning rate;
    the last match counts. `ema` is the decay of a moving average of the weights; see `averaged`.

    A step whose loss or gradients are not finite changes nothing and counts in `skipped`. More than `max_skipped` in a
    row are an error. With `debug_nans` the first is one, which names the op and the line that made the NaN.

    With `distributed`, each rank under `mpiexec` gives `step` its own batch, and all apply the mean gradient.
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
        *,
        rules: Iterable[str | os.PathLike[str]] = (),
        memory_limit: int | None = None,
        tune: bool = False,
        threads: int | None = None,
        lr_scale: Mapping[Any, float] | None = None,
        ema: float | None = None,
        max_skipped: int | None = 20,
        debug_nans: bool = False,
        distributed: bool = False,
    ) -> None:
        self.model, self.steps, self.optimizer = model, 0, AdamW() if optimizer is None else optimizer
        self._objective, self._chosen = Objective(model, loss), chosen_parameters(params)
        self._ranks = ranks = world() if distributed else Ranks()
        threads = ranks.threads if threads is None else threads
        self._settings = Settings.of(
            device,
            optimize=optimize,
            on_cpu=on_cpu,
            seed=seed,
            rules=rules,
            memory_limit=memory_limit,
            tune=tune,
            threads=threads,
            adapter=ranks.local_rank,
        )
        self._recipe = Recipe(self.optimizer, clip_norm, lr_scale, ema, "optimizer" in self._settings.on_cpu)
        self._state = OptimizerState(copies={} if ema is None else {"average": {}})
        self._log = StepLog(None if max_skipped is None else integer("Trainer", "max_skipped", max_skipped, 0))
        self._seed, self._debug_nans = int(ranks.share(b"%d" % self._settings.seed)), debug_nans
        self._names, self._sums = state.Names(model), Sums()
        self._variants: dict[Hashable, Variant] = {}
        self._updates: dict[tuple[Variable, ...], Compiled] = {}
        self._version = Traces.version
        self._ran: Call | None = None
        self._parts: list[tuple[Call, list[Any]]] = []  # the batches summed so far; with `debug_nans`, their inputs
        self._agreed: set[Variable] = set()  # what the ranks have taken from rank 0

    def step(self, /, *args: Any, **kwargs: Any) -> StepLoss:
        """Copies the batch and does one update. The loss waits for the device only when it is used as a number."""
        with turn:
            rate = self.optimizer._rate(self.steps)
            if self._parts or self._ranks.size > 1:
                self._add(self._call("summing", args, kwargs))
                return self._apply(rate)
            return self._take(self._call("whole", args, kwargs), rate)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> StepLoss:
        """Adds a batch to the next `step`, and gives its own loss. The step is then that of all its batches as one."""
        with turn:
            return self._add(self._call("summing", args, kwargs))

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The outputs of the last batch, from before its update."""
        if self._ran is None:
            raise UsageError("there are no outputs before the first step")
        self._log.read()
        return {name: self._ran.compiled.executable.read(name) for name in self._ran.variant.resolved.traced.outputs}

    @property
    def skipped(self) -> int:
        """How many steps changed nothing, because of a value that was not finite or an index out of range."""
        self._log.read()
        return self._log.skipped

    @property
    def rank(self) -> int:
        """This process's number under `distributed`; otherwise 0."""
        return self._ranks.rank

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block the model holds the moving average of its weights, and afterwards the trained ones again."""
        if "average" not in self._state.copies:
            raise UsageError("there is no moving average; pass its decay, as in ema=0.999")
        trained = {x: x.read() for x in self._state.copies["average"]}
        try:
            for x, average in self._state.copies["average"].items():
                x.write(average.read())
            yield
        finally:
            for x, value in trained.items():
                x.write(value)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes weights, buffers, moments, step count and seed as one safetensors file, whole or not at all."""
        with self._ranks.together():
            saved = self._gather()
            if self.rank == 0:
                checkpoint.write(path, saved)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continues from what `save` wrote, or from a checkpoint of `fit`. After an error nothing has changed."""
        if saved := checkpoint.shared(self._ranks, lambda: checkpoint.read(path)):
            self._restore(saved, path)

    def _gather(self) -> Saved:
        if self._parts:
            raise UsageError("batches have been accumulated but not applied; save after the next step")
        progress = {"steps": self.steps, "skipped": self.skipped, "in_a_row": self._log.in_a_row, "seed": self._seed}
        self._names.refresh()
        if not self._names.variables:
            raise UsageError("a function's parameters are found at its first step; there is nothing to save before it")
        saved = state.gather(self._names, self._state, self.optimizer, self._ranks)
        saved.header.update(progress=progress, tuned=self._settings.tuned)
        return saved

    def _restore(self, saved: Saved, path: object) -> None:
        self._log.read()
        try:
            names = self._names.like(saved, self._objective)
            self._state = state.restore(saved, names.variables, self.optimizer, self._state.copies, self.rank)
        except Error as error:
            raise UsageError(f"the checkpoint {path} is of another model or optimizer: {error}") from None
        self._names, self._parts, self._agreed = names, [], set(names.variables.values())
        progress = saved.header["progress"]
        self.steps, self._seed = progress["steps"], progress["seed"]
        self._log.skipped, self._log.in_a_row = progress["skipped"], progress["in_a_row"]
        self._settings.tuned.update(saved.header["tuned"])
        self._forget_programs()

    def _take(self, call: Call, rate: float) -> StepLoss:
        inputs = self._inputs(call)
        call.compiled.executable.run([*inputs, rate, self._log.position()])
        self._ran, self._last = call, call.compiled
        return self._count(call.compiled, call, [(call, inputs)])

    def _inputs(self, call: Call) -> list[Any]:
        part = len(self._parts) * self._ranks.size + self._ranks.rank
        return call.variant.resolved.feed(call.arguments.arrays, self._seed, self.steps, part)

    def _add(self, call: Call, share: float = 1.0) -> StepLoss:
        if self._parts and self._parts[0][0].parameters.keys() != call.parameters.keys():
            raise UsageError("the batches of one step must train the same parameters; freeze between steps")
        inputs = self._inputs(call)
        call.compiled.executable.run([*inputs, self._log.position(), not self._parts, share])
        self._ran, self._last = call, call.compiled
        self._parts.append((call, [np.copy(x) for x in inputs] if self._debug_nans else []))
        return self._log.expect(call.compiled, call.variant.resolved, None)

    def _applying(self, call: Call) -> Compiled:
        if (key := tuple(call.parameters)) not in self._updates:
            with collector_paused(), originating(user_line()):
                names = call.variant.resolved.computation.names
                step = applying_step(names, call.parameters, self._sums, self._recipe, self._state, self._log)
                self._updates[key] = Compiled(Resolved(step, True), step, self._settings)
        return self._updates[key]

    def _apply(self, rate: float) -> StepLoss:
        update = self._applying(call := self._parts[-1][0])
        position, parts, self._parts = self._log.position(), self._parts, []
        if self._ranks.size > 1:
            sums = [self._sums.totals, *map(self._sums.of, call.parameters)]
            self._ranks.add(flat := call.compiled.executable.read_floats(sums))
            for total, values in zip(sums, np.split(flat, np.cumsum([total.nbytes // 4 for total in sums]))):
                total.write(values.reshape(total.shape))
        update.executable.run([rate, position])
        return self._count(update, call, parts)

    def _count(self, ran: Compiled, call: Call, parts: Sequence[tuple[Call, list[Any]]]) -> StepLoss:
        self.steps += 1
        loss = self._log.expect(ran, call.variant.resolved, self.steps)
        if self._debug_nans:
            self._log.read()
            if loss._skipped:
                causes = (first_nan(x.variant.resolved.computation, x.parameters, inputs) for x, inputs in parts)
                unknown = "its batch gives no NaN op by op, so a sum of gradients overflowed or another rank made it"
                raise TrainingError(f"step {self.steps} is not finite: {next(filter(None, causes), unknown)}")
        return loss

    def _latest(self) -> Compiled:
        if self._last is None and isinstance(self.model, Graph) and self._objective.loss is None:
            # A graph knows its shapes before any step.
            batch = state.blank((node.shape, node.dtype) for node in self.model._inputs.values())
            return self._call("whole", batch.arrays, {}).compiled
        return super()._latest()

    def _forget_programs(self) -> None:
        """For when moments or counts were replaced: the compiled steps are bound to the old ones."""
        self._updates.clear()
        for variant in self._variants.values():
            variant.programs.clear()

    def _call(self, kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """`kind` is "whole" or "summing"."""
        arguments, key = self._objective.arguments(args, kwargs)
        if self._version != Traces.version:
            self._variants, self._version = {}, Traces.version
        if (variant := self._variants.get(key)) is None:
            warn_of_recompiling(len(self._variants), arguments)
            traced = self._objective.trace(arguments, training=True)
            resolved = Resolved(traced.computation, True, self._settings.optimize)
            self._names.learn(resolved.computation, arguments)
            variant = Variant(traced, resolved, reached_parameters(resolved.computation.outputs["loss"]))
            self._variants[key] = variant
        if (which := (kind, tuple([x.frozen for x in variant.reached]))) not in variant.programs:
            with collector_paused(), originating(user_line()):
                variant.programs[which] = self._build(kind, variant)
        return Call(arguments, variant, *variant.programs[which])

    def _build(self, kind: str, variant: Variant) -> tuple[Parameters, Compiled]:
        reached = variant.reached
        allowed = reached.keys() if self._chosen is None else self._chosen
        parameters = {x: node for x, node in reached.items() if x in allowed and not x.frozen}
        if not parameters:
            cause = "frozen or not among params" if reached else "missing: the loss depends on none"
            raise UsageError(f"there is nothing to train, because the parameters are {cause}")
        if isinstance(self.model, Module) and len(self._variants) == 1:
            result = variant.traced.prediction if self._objective.loss else None  # the loss may have its own
            own = parameters if result is None else reached_parameters(result._node)
            warn_of_strays(self.model, {x: node for x, node in own.items() if x in parameters})
        if kind == "summing" and self._ranks.size > 1:
            self._start_alike()
        if self._state.separate(parameters):
            self._forget_programs()
        self._recipe.admit(parameters, variant.resolved.computation.outputs["loss"], self._names.variables, self._state)
        if kind == "whole":
            step = whole_step(variant, parameters, self._recipe, self._state, self._log)
        else:
            step = summing_step(variant, parameters, self._sums, self._log)
        return parameters, Compiled(variant.resolved, step, self._settings)

    def _start_alike(self) -> None:
        """Every rank takes rank 0's values of the variables that are new."""
        new = {name: x for x, name in self._names.first().items() if x not in self._agreed}
        if new and (saved := checkpoint.shared(self._ranks, lambda: Saved({k: x.read() for k, x in new.items()}, {}))):
            load_values(new, saved.arrays)
            self._agreed.update(new.values())
