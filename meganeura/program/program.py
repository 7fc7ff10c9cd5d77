"""`compile`, and the programs that it returns."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UsageError
from ..inspect.inspectable import Inspectable
from ..ir import Computation, Node, Variable, originating
from ..ir.types import FLOAT32
from ..ops import Tensor
from ..ops.advice import refuse_arguments
from ..ops.elementwise import where
from ..ops.layout import stack
from ..ops.state import Buffer, State
from ..passes.resolve import Resolved
from ..pipeline.compiled import Compiled
from ..pipeline.settings import Settings
from ..process import lock
from ..tracing.calls import Arguments, function_arguments, graph_arguments, map_structure, record
from ..tracing.foreign import as_model
from ..tracing.graph import Graph, tap_names, with_taps
from ..tracing.seeds import seeds
from ..tracing.traces import Recorded, Trace, Traces


def only_if(condition: Tensor, computation: Computation) -> Computation:
    """The computation, changing its variables only where the condition holds."""

    def guarded(variable: Variable, node: Node) -> Node:
        with originating(node.origin):
            return where(condition, Tensor(node), State(variable))._node

    updates = tuple({variable: guarded(variable, x) for variable, x in group.items()} for group in computation.updates)
    return replace(computation, updates=updates)


class Callee:
    """A computation that is run for its outputs."""

    def __init__(self, traced: Computation, training: bool, settings: Settings) -> None:
        self._resolved, self._seed = Resolved(traced, training, settings.optimize), settings.seed
        if not self._resolved.computation.roots:
            raise UsageError("there is nothing to compute: name a result with Graph.output, or return a tensor")
        self._resolved.refuse_lone()
        self._fault: Buffer | None = None
        whole = self._resolved.computation
        if fault := self._resolved.fault():
            self._fault = Buffer(np.zeros(2, np.int32))
            whole = only_if(fault[0] == 0, whole)
            whole = replace(whole, updates=(*whole.updates, {self._fault._variable: stack(fault)._node}))
        self.compiled, self.taps = Compiled(self._resolved, whole, settings), tap_names(traced.outputs)
        self._returned = [name for name in traced.outputs if name not in self.taps]

    def __call__(self, arrays: Sequence[np.ndarray], calls: int) -> dict[str, np.ndarray]:
        inputs = self._resolved.feed(arrays, self._seed, calls)
        with lock:
            self.compiled.run(inputs)
            if self._fault is not None and (fault := self._fault.numpy())[0]:
                raise self._resolved.error(*fault)
            return {name: self.compiled.executable.read(name) for name in self._returned}


class Program(Inspectable):
    """A compiled model, as `mn.compile` returns it. Call it with arrays to get arrays.

    The program of a function or module takes that function's arguments. Each may be an array, `None`, `True`, `False`
    or a dict of those. The results are NumPy arrays, in the structure that the function returned. The first call with
    new shapes, or with other flags, compiles. The program of an `mn.Graph` takes its inputs by name, and returns a dict
    of its outputs.

    Each call sees the model's current weights, and never overwrites an array that an earlier call returned. Calls from
    several threads take turns.
    """

    def __init__(self, target: Graph | Callable[..., Any], training: bool, settings: Settings) -> None:
        self._target, self._training, self._settings = target, training, settings
        self._traces, self._calls = Traces[tuple[Callee, Any]](target), 0
        self._ran: Trace[tuple[Callee, Any]] | None = None
        self._called: Callee | None = None
        if isinstance(target, Graph):
            self._trace(Arguments([]))
        elif not callable(target):
            raise UsageError(f"expected a Graph, a module or a function, not {type(target).__name__}")

    def _trace(self, arguments: Arguments) -> Trace[tuple[Callee, Any]]:
        key = self._target._edits if isinstance(self._target, Graph) else arguments.signature
        trace = self._traces.current(key) or self._traces.renew(key, arguments, self._record, self._build)
        self._ran, self._last = trace, trace.built[0].compiled
        return trace

    def _record(self, arguments: Arguments) -> Recorded:
        if isinstance(graph := self._target, Graph):
            return Recorded(with_taps(graph._computation(), graph._taps), {}, {name: name for name in graph._outputs})
        traced, structure = record(graph, arguments, self._training)
        recorded = Recorded(with_taps(traced._computation(), traced._taps), {}, structure)
        traced._discard()
        return recorded

    def _build(self, recorded: Recorded) -> tuple[Callee, Any]:
        return Callee(recorded.computation, self._training, self._settings), recorded.about

    def _is_current(self) -> bool:
        """Whether nothing that the last call's trace read has changed since."""
        return self._ran is None or self._ran.reads.hold()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._target, Graph):
            arguments = graph_arguments(self._target._inputs, args, kwargs)
        else:
            arguments = function_arguments(args, kwargs, self._target)
        callee, structure = (trace := self._trace(arguments)).built
        with lock:
            outputs = callee([*arguments.arrays, *trace.numbers], self._calls)
            self._calls, self._called = self._calls + 1, callee
        return map_structure(lambda name, _: outputs[name], structure)

    @property
    def taps(self) -> dict[str, np.ndarray]:
        """A dict of the values that `mn.tap` marked in the last call."""
        with lock:
            if (callee := self._called) is None:
                raise UsageError("there are no taps before the first call")
            return {name: callee.compiled.executable.read(output) for output, name in callee.taps.items()}


def compile(
    target: Graph | Callable[..., Any],
    device: str = "auto",
    optimize: bool = True,
    on_cpu: Iterable[str] = (),
    training: bool = False,
    seed: int | None = None,
    *,
    rules: Iterable[str | os.PathLike[str]] = (),
    memory_limit: int | None = None,
    tune: bool = False,
    threads: int | None = None,
    precision: str = FLOAT32,
) -> Program:
    """Compiles a model for inference, and returns an `mn.Program`: a function from arrays to arrays.

        logits = mn.compile(model)(x)

    Args:
        target: An `nn.Module`, any function of tensors, an `mn.Graph` or a PyTorch module.
        device: Where it runs: "cuda", "gpu", "cpu" or "reference". "auto" takes the [best one that works](#devices).
        optimize: False skips every rewrite and fusion, but uses the same kernels. It is for debugging.
        on_cpu: The [parts of a GPU program](#running-parts-on-the-cpu) that are to run on the CPU.
        training: Turns dropout and batch statistics on.
        seed: Sets the random draws. By default they follow from `mn.seed`.
        rules: Paths of egglog files with [rewrite rules of your own](../optimizer.md#your-own-rules).
        memory_limit: The most bytes that the program may use. To stay within it, values are computed again instead of
            kept, as with gradient checkpointing. Results keep their bits. If nothing fits, the error gives the least
            that is needed. The driver's own memory is not counted.
        tune: Times several variants of each costly kernel, and keeps the fastest. The choice is
            [cached](../optimizer.md#tuning).
        threads: How many threads the CPU's kernels use, at most 1,024. By default there is one for each core that the
            process may use, within a container's quota.
        precision: "bfloat16" turns on [mixed precision](numerics.md#mixed-precision) where the device is faster with
            it. The model's code, the types of its results and its checkpoints stay the same.
    """
    settings = Settings(
        device,
        optimize=optimize,
        on_cpu=on_cpu,
        seed=seeds.seed if seed is None else seed,
        rules=rules,
        memory_limit=memory_limit,
        tune=tune,
        threads=threads,
        precision=precision,
    )
    return Program(as_model(target), training, settings)


def settings_of(caller: Callable[..., Any], given: Mapping[str, Any]) -> Settings:
    """For a function that passes on the arguments of `compile` that say how to compile."""
    parameters = inspect.signature(compile).parameters
    defaults = {name: x.default for name, x in parameters.items() if name not in ("target", "training")}
    refuse_arguments(caller.__name__, given, [*defaults, *inspect.signature(caller).parameters], {})
    seed = given.get("seed")
    return Settings(**{**defaults, **given, "seed": seeds.seed if seed is None else seed})
