"""The graph builder."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir import Computation, Node, Variable, make, toposort
from ..ir.node import INPUT
from ..ir.types import FLOAT32, as_dtype
from ..ops.arguments import argument_error, dtype_of, integers, shape_error, type_error
from ..ops.core import Operand, apply, tensor
from ..ops.identity import may_be_identity
from ..ops.marks import GRAD, evaluating, widened
from ..ops.random import enclosing
from ..ops.state import Buffer, Parameter, load_values, tracing
from ..ops.tensor import Tensor
from ..process import lock

_TAP = "<tap> "  # starts the name of an output that holds a tapped value


class Graph:
    """A model that you build by hand: declare inputs and parameters, compute with them, and name the outputs.

    Give it to `mn.compile`, `mn.Trainer` or `mn.fit` as you would a module. Its shapes are fixed, and so is its batch
    size. Each `name` may be used only once.
    """

    def __init__(self) -> None:
        self._inputs: dict[str, Node] = {}
        self._outputs: dict[str, Node] = {}
        self._variables: dict[str, Variable] = {}
        self._assigned: dict[Variable, Node] = {}
        self._taps: dict[str, Node] = {}
        self._looked_at: list[Variable] = []  # those whose values the traced code read
        self._training = False
        self._loops = itertools.count()
        self._edits = 0  # lets a program see that the graph has grown since it was compiled

    def input(self, name: str, shape: int | Iterable[int], dtype: Any = FLOAT32) -> Tensor:
        """Declares a tensor of that `shape` and `dtype`, which each call supplies under `name`.

        The array that is supplied is cast to that type, but never from floats to integers.
        """
        self._claim("input", name, self._inputs, self._variables)
        sizes, declared = integers("input", "a size", shape, 0), dtype_of("input", dtype)
        self._inputs[name] = node = make(INPUT, (), name, sizes, as_dtype(declared), owner=self)
        return widened(Tensor(node)) if declared == "int64" else Tensor(node)

    def parameter(self, name: str, value: Any, decay: bool = True) -> Parameter:
        """Declares an `nn.Parameter` that starts as a copy of `value`. `decay=False` exempts it from weight decay.

        It stands under `name` in `state_dict()`.
        """
        self._claim("parameter", name, self._inputs, self._variables)
        parameter = Parameter(value, decay)._owned_by(self)
        self._variables[name] = parameter._variable
        return parameter

    def buffer(self, name: str, value: Any) -> Buffer:
        """Declares an `nn.Buffer` that starts as a copy of `value`. It stands under `name` in `state_dict()`."""
        self._claim("buffer", name, self._inputs, self._variables)
        buffer = Buffer(value)._owned_by(self)
        self._variables[name] = buffer._variable
        return buffer

    def output(self, name: str, tensor: Operand) -> Tensor:
        """Makes each call return `tensor` under `name`. Training minimises the output that is named "loss"."""
        result = self._own("output", tensor)
        self._claim("output", name, self._outputs)
        self._outputs[name] = result._node
        return result

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns copies of all parameters and buffers, as a dict of NumPy arrays."""
        with lock:
            return {name: variable.read() for name, variable in self._named().items()}

    def load_state_dict(self, values: Mapping[str, Any], strict: bool = True) -> None:
        """Loads a dict of `values`. A missing or unexpected name is an error, unless `strict` is False."""
        load_values(self._named(), values, strict)

    def _claim(self, op: str, name: str, *taken: Mapping[str, object]) -> None:
        if not isinstance(name, str) or not name:
            raise argument_error(op, f"the name must be a non-empty string, not {name!r}")
        if any(name in names for names in taken):
            raise argument_error(op, f"the name {name!r} is already taken in this graph")
        self._edits += 1

    def _own(self, op: str, value: Operand) -> Tensor:
        result = tensor(value)
        if result._node.owner not in (None, self):
            raise argument_error(op, "the tensor belongs to a different graph, and lives only in the one that made it")
        return result

    def _assign(self, buffer: Buffer, value: Tensor) -> None:
        self._own("assign", buffer)
        if enclosing.get():
            problem = "a buffer, such as a batch norm's statistics, cannot change in scan's step; put it in the carry"
            raise argument_error("assign", problem)
        self._assigned[buffer._variable] = self._own("assign", value)._node
        self._edits += 1

    def _named(self) -> dict[str, Variable]:
        """All parameters and buffers. Those that came in through layers or closures are numbered in order of use."""
        nodes = toposort([*self._outputs.values(), *self._assigned.values()])
        used = [*(node.attrs[0] for node in nodes if node.variable), *self._assigned]
        named, known = dict(self._variables), set(self._variables.values())
        for i, variable in enumerate(v for v in dict.fromkeys(used) if v not in known and v.kind != "constant"):
            name = f"{variable.kind}.{i}"
            while name in named:
                name += "'"
            named[name] = variable
        return named

    def _computation(self) -> Computation:
        names = {variable: name for name, variable in reversed(self._named().items())}
        updates = tuple({variable: node} for variable, node in self._assigned.items())
        return Computation(tuple(self._inputs.values()), dict(self._outputs), updates, names)

    def _discard(self) -> None:
        """Nodes point back at their graph. That cycle would keep dropped weights on a device until Python collects."""
        for held in self._inputs, self._outputs, self._variables, self._assigned, self._taps:
            held.clear()


def is_training() -> bool:
    """Returns whether the calling code is being traced for training.

    That is so in `mn.fit`, in an `mn.Trainer` and with `compile(training=True)`, except inside a module on which `eval`
    was called.
    """
    graph = tracing.get()
    return graph is not None and graph._training and not evaluating.get()


def with_taps(computation: Computation, taps: Mapping[str, Node]) -> Computation:
    return replace(computation, outputs={**computation.outputs, **{_TAP + name: x for name, x in taps.items()}})


def tap_names(outputs: Iterable[str]) -> dict[str, str]:
    """Of those outputs that `with_taps` has added, the names of their taps."""
    return {output: output.removeprefix(_TAP) for output in outputs if output.startswith(_TAP)}


@may_be_identity
def tap(x: Operand, name: str) -> Tensor:
    """Returns `x`, and keeps it under `name` so that you can look at it. Use it in place of a print or a hook.

    After a step or a call, the value is in `trainer.taps` or `program.taps`. It is what the step itself computed,
    before its update. `fit(watch_every=...)` logs its statistics. A name that is used again gets `.1`, `.2` and so on.

    The value is stored at every step, and is copied from the device only when you read it. To save memory, tap a mean
    if that is all you need.
    """
    x = tensor(x)
    if not isinstance(name, str) or not name:
        raise argument_error("tap", f"the name must be a non-empty string, not {name!r}")
    if enclosing.get():
        raise argument_error(
            "tap", "it does not work in scan's step; return the value from the step, and tap the stack"
        )
    if isinstance(graph := tracing.get() or x._node.owner, Graph):
        names = itertools.chain([name], (f"{name}.{i}" for i in itertools.count(1)))
        graph._taps[next(name for name in names if name not in graph._taps)] = graph._own("tap", x)._node
        graph._edits += 1
    return x


def grad(y: Tensor, xs: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Returns the gradients of the scalar `y` with respect to each tensor in `xs`, as a list.

    The gradients are tensors, so they can be part of a loss or be differentiated again. You do not need `grad` to
    train: `mn.fit` and `mn.Trainer` differentiate the loss themselves.

    A tensor that `y` does not depend on gets zeros. At a kink, such as `relu` has at 0, the gradient is PyTorch's. A
    result that equals its operand, such as `x[:]`, has a gradient of its own.
    """
    y, variables = tensor(y), [xs] if isinstance(xs, Tensor) else list(xs)
    if y.size != 1:
        raise shape_error("grad", "y must be a scalar; sum or average it first", y)
    if not all(isinstance(x, Tensor) for x in variables):
        raise argument_error("grad", "xs must be tensors that y was computed from, not arrays")
    if any(not x.dtype.is_float for x in (y, *variables)):
        raise type_error("grad", "only floats have gradients", y, *variables)
    return [apply(GRAD, [y, *variables], i) for i in range(len(variables))]
