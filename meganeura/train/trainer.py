"""One training step at a time."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from ..errors import Error, TrainingError, UsageError
from ..inspect.inspectable import Inspectable
from ..ir import Variable, here, originating
from ..ir.origin import UPDATE
from ..ir.types import FLOAT32
from ..nn import Module
from ..ops.arguments import integer
from ..ops.state import Parameter, load_values
from ..optim import AdamW, Optimizer
from ..optim.optimizers import setting
from ..passes.resolve import Resolved
from ..pipeline.compiled import Compiled
from ..pipeline.settings import Settings
from ..process import collector_paused, lock, undivided
from ..tracing.calls import Arguments, blank
from ..tracing.graph import Graph, tap_names
from ..tracing.seeds import seeds
from ..tracing.traces import Recorded, Traces
from . import checkpoint, state
from .checkpoint import Saved
from .log import StepLog
from .nans import first_nan
from .objective import Loss, Model, Objective
from .parts import Parts, Weighing
from .ranks import Ranks, world
from .selection import chosen_parameters, reached_parameters, warn_of_strays
from .step_loss import StepLoss, teach_json
from .steps import Call, Parameters, Sums, applying_step, summing_step, whole_step
from .sums import Tallies
from .update import OptimizerState, Recipe
from .variant import SCALAR_TERMS, Variant, record

_FROZEN = attrgetter("frozen")


def _undone(what: str) -> UsageError:
    return UsageError(f"{what} inside `with trainer.averaged():` would be undone at its end; do it outside")


def _own_names(outputs: Iterable[str]) -> dict[str, str]:
    return {name: name for name in outputs if name != SCALAR_TERMS and not tap_names([name])}


class _Fixed:
    """An argument of `Trainer`. Nothing would read it if it were assigned later."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: object, owner: type) -> Any:
        if self._name not in getattr(trainer, "__dict__", ()):
            raise AttributeError(f"Trainer has no attribute {self._name!r}")
        return vars(trainer)[self._name]

    def __set__(self, trainer: object, value: object) -> None:
        if type(trainer) is Trainer:  # a subclass may have its own use for the name
            raise UsageError(f"a trainer's {self._name} is fixed; make a new Trainer, and load what this one saves")
        vars(trainer)[self._name] = value


class Trainer(Inspectable):
    """Takes one training step at a time, for a training loop of your own.

        trainer = mn.Trainer(model, mn.cross_entropy, mn.AdamW(1e-3))
        for x, y in batches:
            loss = trainer.step(x, y)

    It compiles the forward pass, the backward pass and the update into one program, once for each set of shapes. It
    trains every parameter that gets a gradient and is not frozen. The others get no moments and no weight decay.
    Several trainers and programs may share parameters, even across devices.

    Between steps you may [change the model](programs.md#changing-a-model), and change or replace the optimizer. The
    other arguments are fixed.

    Args:
        model: An `nn.Module`, any function of tensors, an `mn.Graph` or a PyTorch module.
        loss: A function of prediction and target, such as `mn.cross_entropy`. The last array of a batch is then the
            target. Without it, the model gets the whole batch and returns the loss itself. Either may return a dict
            with "loss" and further figures.
        optimizer: By default `mn.AdamW` with its default settings.
        params: The parameters to train. By default all are trained.
        clip_norm: Gradient clipping: scales all gradients together down to this norm, as PyTorch's `clip_grad_norm_`
            does.
        seed: Sets the random draws, and the shuffles of `mn.fit`. By default they follow from `mn.seed`.
        lr_scale: A dict of factors for the learning rate, in place of PyTorch's parameter groups. A key is a parameter,
            a module, the path of either, or a pattern such as "*.bias". The last match counts, and a name that matches
            nothing is an error.
        ema: Keeps an exponential moving average of the weights, with this decay, such as 0.999. It starts from the
            first weights, and follows each step that is not skipped. Validation gives its figures too, as "ema_loss"
            and so on. See `averaged`.
        max_skipped: A step whose loss or gradients are not finite [is skipped](numerics.md#the-guard). More than this
            many in a row are an error. `None` allows any number.
        debug_nans: Makes the first such step an error that names the op and your line that made the NaN. Each step then
            waits for the device.
        distributed: Data-parallel training with [several processes](#several-processes), such as one for each GPU.
        device, precision, memory_limit, tune, threads, optimize, on_cpu, rules: As for `mn.compile`.

    Methods:
        dump, profile: As for an `mn.Program`.

    Attributes:
        report: As for an `mn.Program`.
        steps: The number of steps taken, skipped ones included.
    """

    loss, device, optimize, on_cpu, params, clip_norm, seed, rules, precision = (_Fixed() for _ in range(9))
    memory_limit, tune, threads, lr_scale, ema, max_skipped, debug_nans, distributed = (_Fixed() for _ in range(8))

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
        seed: int | None = None,
        *,
        rules: Iterable[str | os.PathLike[str]] = (),
        memory_limit: int | None = None,
        tune: bool = False,
        threads: int | None = None,
        precision: str = FLOAT32,
        lr_scale: Mapping[Any, float] | None = None,
        ema: float | None = None,
        max_skipped: int | None = 20,
        debug_nans: bool = False,
        distributed: bool = False,
    ) -> None:
        self.steps, self._lr_factor = 0, 1.0
        self._objective, self._chosen = Objective(model, loss), chosen_parameters(params)
        model, loss = self._objective.model, self._objective.loss  # PyTorch's have become ours
        self._names, self._sums = state.Names(model), Sums()
        self._named = dict(self._names.variables)  # as of the last trace
        self._ranks = ranks = world() if distributed else Ranks()
        threads = ranks.threads if threads is None else threads
        self._settings = Settings(
            device,
            optimize=optimize,
            on_cpu=on_cpu,
            seed=seeds.of_trainer(model) if seed is None else seed,
            rules=rules,
            memory_limit=memory_limit,
            tune=tune,
            threads=threads,
            precision=precision,
            adapter=ranks.local_rank,
        )
        self._recipe = Recipe(clip_norm, lr_scale, ema, "optimizer" in self._settings.on_cpu)
        self.optimizer = AdamW() if optimizer is None else optimizer
        self._state = OptimizerState(copies={} if ema is None else {"average": {}})
        self._log = StepLog(None if max_skipped is None else integer("Trainer", "max_skipped", max_skipped, 0))
        self._seed, self._debug_nans = int(ranks.share(b"%d" % self._settings.seed)), debug_nans
        self._traces = Traces[Variant](model, loss)
        self._updates: dict[tuple[Any, ...], Compiled] = {}
        self._ran: Call | None = None
        self._unrun: Callable[[], Call] | None = None  # compiles the step of a run that had finished before its resume
        self._parts = Parts(self._settings)
        self._agreed: set[Variable] = set()  # what the ranks have taken from rank 0
        self._lock = threading.RLock()  # held for a step, and while the model holds its average
        self._set_aside: dict[Variable, np.ndarray] | None = None  # the trained weights meanwhile

    @property
    def model(self) -> Model:
        """The model that it trains."""
        return self._objective.model

    @model.setter
    def model(self, model: Model) -> None:
        raise UsageError("a trainer's model is fixed, though its attributes may change; make a new Trainer")

    @property
    def optimizer(self) -> Optimizer:
        """It may be replaced. The moments stay if the new one has the same kinds, and otherwise start anew."""
        return self._recipe.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer)
            given = f"PyTorch's {kind.__name__}" if kind.__module__.startswith("torch.") else repr(optimizer)
            raise UsageError(f"optimizer must be one such as mn.AdamW(lr=1e-3), not {given}")
        self._recipe.optimizer = optimizer

    @property
    def lr_factor(self) -> float:
        """Multiplies the learning rate, be that a number or a schedule. It starts at 1, and you may assign it."""
        return self._lr_factor

    @lr_factor.setter
    def lr_factor(self, factor: float) -> None:
        self._lr_factor = setting("lr_factor", factor)

    def _rate(self) -> float:
        """Of the next step."""
        return self.optimizer._rate(self.steps) * self._lr_factor

    def step(self, /, *args: Any, **kwargs: Any) -> StepLoss:
        """Trains on one batch, given as arrays in `args` or by name in `kwargs`. Returns the batch's loss.

        It copies the batch and returns at once, while the device works. The loss waits for the device only when you use
        it as a number, and stays valid later. If nothing asks sooner, the losses are read from the device after 1,024
        steps.

        The loss works nearly wherever a float does. So that `json.dumps` takes it, the first step wraps
        `json.JSONEncoder.default`. Write `float(loss)` if you pass your own `default=`, and for code that tests for the
        type `float`, such as `yaml.safe_dump`.
        """
        teach_json()
        with self._lock:
            rate = self._rate()
            summed = bool(self._parts.waiting) or self._ranks.size > 1
            (call := self._call(summed, args, kwargs)).variant.resolved.refuse_lone()
            return self._apply([call], rate) if summed else self._take(call, rate)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> StepLoss:
        """Gradient accumulation: adds a batch to the next `step`. It takes `args` and `kwargs` as `step` does.

        The batch is copied, and waits. The next `step` then runs all its batches in turn, and updates the weights [as
        for one large batch](numerics.md#many-batches-as-one). Buffers change only then too.

        It returns this batch's own loss. Using that before the step costs a forward pass.
        """
        teach_json()
        with self._lock:
            (call := self._call(True, args, kwargs)).variant.resolved.refuse_lone()
            return self._parts.add(call, self._inputs(call), more=True)

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """A dict of what the model or the loss returned for the last batch, from before its update."""
        return self._read("outputs", _own_names)

    @property
    def taps(self) -> dict[str, np.ndarray]:
        """A dict of the values that `mn.tap` marked in the last batch."""
        return self._read("taps", tap_names)

    def _read(self, what: str, chosen: Callable[[Iterable[str]], Mapping[str, str]]) -> dict[str, np.ndarray]:
        """`chosen` picks among the names of the last batch's outputs, and renames them."""
        if self._parts.waiting:
            outputs = self._parts.outputs()
            return {name: outputs[output] for output, name in chosen(outputs).items()}
        with lock:
            if self._ran is None:
                raise UsageError(f"there are no {what} before the first step")
            self._log.read()
            read = self._ran.compiled.executable.read
            return {name: read(output) for output, name in chosen(self._ran.variant.computation.outputs).items()}

    @property
    def skipped(self) -> int:
        """How many steps changed nothing, because of a value that was not finite or an index out of range."""
        self._log.read()
        return self._log.skipped

    @property
    def rank(self) -> int:
        """This process's number under `distributed`, and otherwise 0."""
        return self._ranks.rank

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within `with trainer.averaged():` the model holds the moving average of its weights. It needs `ema`.

        Afterwards the model has its trained weights again. Inside the block, `save` still writes the trained weights,
        and `step` and `load` are errors.
        """
        if "average" not in self._state.copies:
            raise UsageError("there is no moving average; pass its decay, as in ema=0.999")
        with self._lock:
            outermost, averages = self._set_aside is None, self._state.copies["average"]
            try:
                if outermost:
                    with undivided:
                        self._set_aside = {x: x.read() for x in averages}
                        for x, average in averages.items():
                            x.write(average.read())
                yield
            finally:
                if outermost:
                    with undivided:
                        for x, value in (self._set_aside or {}).items():
                            x.write(value)
                        self._set_aside = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a [checkpoint](files.md#checkpoints) to `path`, with the weights, the optimizer's state and the seed.

        The file is written whole or not at all. It holds the state after the last finished step, without batches that
        were accumulated since. Any thread or signal handler may call this, because handlers wait for the end of a step.
        """
        with self._ranks.together():
            saved = self._gather()
            if self.rank == 0:
                checkpoint.write(path, saved)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Goes on from the checkpoint at `path`, which `save` or `mn.fit` wrote.

        Training continues with the same bits as if it had not stopped. The file also loads on another device. It is
        refused if it is of another model, of an optimizer with other moments, or of a newer format. Nothing has changed
        then.
        """
        if saved := checkpoint.shared(self._ranks, lambda: checkpoint.read(path)):
            self._restore(saved, path)

    def _gather(self) -> Saved:
        with lock:
            progress = {"steps": self.steps, "skipped": self.skipped, "in_a_row": self._log.in_a_row}
            self._names.refresh()
            if not self._names.variables:
                raise UsageError("a function's parameters are found at its first step; there is nothing to save yet")
            saved = state.gather(self._names, self._state, self.optimizer, self._ranks, self._set_aside or {})
            changing = {"model": dict(self._traces.changing), "optimizer": sorted(self._recipe.changing)}
            factor = {} if self._lr_factor == 1 else {"lr_factor": self._lr_factor}
            saved.header.update(
                progress={**progress, "seed": self._seed, **factor}, tuned=self._settings.tuned, changing=changing
            )
        return saved

    def _restore(self, saved: Saved, path: object) -> None:
        with self._lock, undivided:
            if self._set_aside is not None:
                raise _undone("loading")
            self._log.read()
            self._parts.read()
            try:
                names = self._names.like(saved, self._objective)
                self._state = state.restore(saved, names.variables, self.optimizer, self._state.copies, self.rank)
            except Error as error:
                raise UsageError(f"the checkpoint {path} is of another model or optimizer: {error}") from None
            self._names, self._parts, self._agreed = names, Parts(self._settings), set(names.variables.values())
            progress, changing = saved.header["progress"], saved.header["changing"]
            self.steps, self._seed, self._lr_factor = progress["steps"], progress["seed"], progress.get("lr_factor", 1)
            self._log.skipped, self._log.in_a_row = progress["skipped"], progress["in_a_row"]
            self._settings.tuned.update(saved.header["tuned"])
            self._traces.start_from(changing["model"])
            self._recipe.changing.clear()
            self._recipe.take_in(changing["optimizer"])
            self._updates.clear()

    def _take(self, call: Call, rate: float) -> StepLoss:
        inputs = self._inputs(call)
        with undivided:
            call.compiled.run([*inputs, rate, *self._recipe.values, self._log.position()])
            loss = self._count(call.compiled, call, call.variant.scalars)
        if self._debug_nans:
            self._explain(loss, [(call, inputs)])
        return loss

    def _inputs(self, call: Call, later: int = 0) -> list[Any]:
        """For the next batch, or for the one so many `later` in the same step."""
        part = (len(self._parts.waiting) + later) * self._ranks.size + self._ranks.rank
        return call.variant.resolved.feed(call.arrays, self._seed, self.steps, part)

    def _apply(self, calls: Sequence[Call], rate: float, counted: bool = True, scalars: bool = False) -> StepLoss:
        """The step of these batches and of those that wait. With `scalars` it also finds the model's other ones."""
        parts, waited, call = self._parts, len(self._parts.waiting), calls[-1]
        try:
            for each in calls:
                parts.add(each, self._inputs(each), more=False)
            update, slopes = self._applying(call), parts.slopes(self._ranks, counted)
        except BaseException:
            del parts.waiting[waited:]
            raise
        with undivided:
            self._parts = Parts(self._settings)
            tallies = Tallies(call.variant.scalars if scalars else ())
            parts.run(slopes, self._log, tallies if scalars and counted else None)
            outputs = tallies.figures(self._ranks)
            if self._ranks.size > 1:
                sums = [self._sums.loss, *map(self._sums.of, call.parameters)]
                self._ranks.add(flat := call.compiled.executable.read_floats(sums))
                for total, values in zip(sums, np.split(flat, np.cumsum([total.nbytes // 4 for total in sums]))):
                    total.write(values.reshape(total.shape))
            update.run([rate, *self._recipe.values, self._log.position()])
            loss = self._count(update, call)
            loss._outputs = outputs
        if self._debug_nans:
            self._explain(loss, [(part.call, part.inputs) for part in parts.waiting])
        return loss

    def _applying(self, call: Call) -> Compiled:
        if (key := (self._recipe.form(), *call.parameters)) not in self._updates:
            with collector_paused(), originating(here().serving(UPDATE)):
                self._admit(call.variant, call.parameters)
                names = call.variant.computation.names
                step = applying_step(names, call.parameters, self._sums, self._recipe, self._state, self._log)
                self._updates[key] = Compiled(Resolved(step, True), step, self._settings)
        return self._updates[key]

    def _count(self, ran: Compiled, call: Call, scalars: tuple[str, ...] = ()) -> StepLoss:
        self.steps += 1
        self._ran, self._last = call, call.compiled
        self._log.expect(ran, call.variant.resolved, self.steps, loss := StepLoss(self._log), scalars)
        return loss

    def _explain(self, loss: StepLoss, parts: Sequence[tuple[Call, list[Any]]]) -> None:
        self._log.read()
        if loss._skipped:
            causes = (first_nan(x.variant.computation, x.parameters, inputs) for x, inputs in parts)
            unknown = "its batch gives no NaN op by op, so a sum of gradients overflowed or another rank made it"
            raise TrainingError(f"step {self.steps} is not finite: {next(filter(None, causes), unknown)}")

    def _latest(self) -> Compiled:
        if self._parts.waiting:
            return self._parts.waiting[-1].call.compiled
        if self._last is None and self._unrun:
            self._last = self._unrun().compiled
        if self._last is None and isinstance(self.model, Graph) and self._objective.loss is None:
            # A graph knows its shapes before any step.
            batch = blank([(node.shape, node.dtype) for node in self.model._inputs.values()])
            return self._call(False, batch.arrays, {}).compiled
        return super()._latest()

    def _call(self, summed: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """For a batch that is a whole step, or is `summed` with others."""
        if self._set_aside is not None:
            raise _undone("a step")
        arguments, shapes = self._objective.arguments(args, kwargs)
        if (trace := self._traces.current(key := (summed, shapes))) is None:
            recorded, built = partial(record, self._objective, summed), partial(self._variant, arguments)
            trace = self._traces.renew(key, arguments, recorded, built)
        variant = trace.built
        which = None if summed else self._recipe.form(), *map(_FROZEN, variant.reached)
        if (program := variant.programs.get(which)) is None:
            with collector_paused(), originating(here().serving(UPDATE)):
                variant.programs[which] = program = self._build(summed, variant)
        return Call(arguments, arguments.arrays + variant.blanks + trace.numbers, variant, *program)

    def _variant(self, arguments: Arguments, recorded: Recorded) -> Variant:
        variant = Variant(recorded, self._settings.optimize)
        self._names.learn(variant.computation, arguments)
        if self._chosen is not None:  # what takes the place of a chosen parameter is chosen
            now = self._names.variables
            gone = set(self._chosen) - set(now.values())
            self._chosen.update(now[name] for name, x in self._named.items() if x in gone and name in now)
            self._named = dict(now)
        return variant

    def _admit(self, variant: Variant, parameters: Parameters) -> None:
        self._names.refresh()
        # A layer that has been replaced may come back for as long as a trace with it is kept.
        live = {*self._names.variables.values(), *(x for each in (variant, *self._traces) for x in each.reached)}
        with undivided:
            self._state.keep_only(live)
            self._sums.keep_only(live)
            self._updates = {key: x for key, x in self._updates.items() if live.issuperset(key[1:])}
        if self._recipe.admit(parameters, variant.computation.outputs["loss"], self._names.variables, self._state):
            self._updates.clear()  # these are bound to the old moments and counts
            for each in (x for x in self._traces if not x.terms):
                each.programs.clear()

    def _build(self, summed: bool, variant: Variant) -> tuple[Parameters, Compiled, Weighing | None]:
        reached = variant.reached
        allowed = reached.keys() if self._chosen is None else self._chosen
        parameters = {x: node for x, node in reached.items() if x in allowed and not x.frozen}
        if not parameters:
            cause = "frozen or not among params" if reached else "missing: the loss depends on none"
            raise UsageError(f"there is nothing to train, because the parameters are {cause}")
        for objection in {x.objection for x in parameters if x.objection}:
            if not isinstance(objection, Warning):
                raise objection.with_traceback(None)
            warnings.warn(objection, stacklevel=2)
        for parameter in parameters:
            parameter.widen()
        if isinstance(self.model, Module) and self._ran is None:
            # The loss may have its own.
            own = parameters if variant.prediction is None else reached_parameters(variant.prediction)
            warn_of_strays(self.model, {x: node for x, node in own.items() if x in parameters})
        if summed:
            if self._ranks.size > 1:
                self._start_alike()
            weighing = Weighing(variant, parameters)
            step = summing_step(variant, parameters, weighing.weighed, self._sums, self._log)
        else:
            self._admit(variant, parameters)
            weighing, step = None, whole_step(variant, parameters, self._recipe, self._state, self._log)
        if self._settings.memory_limit:  # the last program may be a dropped one, whose moments would count
            self._log.read()
            self._ran = self._last = None
        return parameters, Compiled(variant.resolved, step, self._settings, lasting=True), weighing

    def _start_alike(self) -> None:
        """Every rank takes rank 0's values of the variables that are new."""
        new = {name: x for x, name in self._names.first().items() if x not in self._agreed}
        if new and (
            saved := checkpoint.shared(self._ranks, lambda: Saved({k: x.snapshot() for k, x in new.items()}, {}))
        ):
            load_values(new, saved.arrays)
            self._agreed.update(new.values())
