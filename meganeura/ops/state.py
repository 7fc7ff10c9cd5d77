"""Tensors whose values outlive a call."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from ..errors import UsageError
from ..ir import Node, Variable, make
from ..ir.blocks import Quantized, values_of
from ..ir.node import STATE
from ..ir.types import FLOAT32, as_array
from ..process import undivided
from .advice import OF_TENSORS, refuse
from .arguments import argument_error, broadcasts_to, shape_error, type_error
from .core import Operand, cast, expand, tensor
from .tensor import Tensor


class Recorder(Protocol):
    """What state needs of the `Graph` that it is used in."""

    _training: bool
    _assigned: dict[Variable, Node]
    _looked_at: list[Variable]

    def _assign(self, buffer: Buffer, value: Tensor) -> None: ...


tracing: ContextVar[Recorder | None] = ContextVar("tracing", default=None)


class State(Tensor):
    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        super().__init__(make(STATE, (), variable))

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            if name in OF_TENSORS:  # such as `requires_grad` and `data`, which nothing would read
                refuse(type(self).__name__, name, OF_TENSORS)
            super().__setattr__(name, value)

    def _owned_by(self, graph: Recorder) -> Self:
        self._node = make(STATE, (), self._variable, owner=graph)
        return self

    def numpy(self) -> np.ndarray:
        """Returns a copy of the current value, as a NumPy array."""
        if graph := tracing.get():
            graph._looked_at.append(self._variable)
        return self._variable.read()


class Parameter(State):
    """A weight that training changes. It can be used wherever a tensor can.

    A parameter that is used in two places is one tied weight.

    Args:
        value: The initial value, as an array. It is copied, as float32.
        decay: Whether weight decay applies to it. PyTorch has `requires_grad` in this place; for that, call `freeze`.
    """

    def __init__(self, value: Any, decay: bool = True) -> None:
        super().__init__(Variable(as_array(value, "a parameter's value", FLOAT32), "parameter", decay))

    @property
    def frozen(self) -> bool:
        """Whether training leaves it unchanged."""
        return self._variable.frozen

    def freeze(self) -> Self:
        """Keeps training from changing it, as PyTorch's `requires_grad_(False)` does. Returns the parameter."""
        self._variable.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Lets training change it again. Returns the parameter."""
        self._variable.frozen = False
        return self


class Buffer(State):
    """State that is not trained, such as a running mean. It starts as a copy of the array `value`.

    It can be used wherever a tensor can. It stays on the device, and is saved with the model.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(Variable(as_array(value, "a buffer's value"), "buffer"))

    def assign(self, value: Operand) -> None:
        """Gives the buffer a new `value` at the end of the program's call. Use it inside `forward`.

        Until the call ends, the buffer reads as before. If it is assigned twice, the last value wins.
        """
        value = tensor(value)
        if not broadcasts_to(value.shape, self.shape):
            raise shape_error("assign", "the value must broadcast to the buffer's shape", self, value)
        if value.dtype.is_float and not self.dtype.is_float:
            raise type_error("assign", f"floats cannot be assigned to a buffer of {self.dtype}", self, value)
        if self._graph(value) is None:
            raise argument_error("assign", "it works in a traced function or a graph; elsewhere use load_state_dict")
        self._assign(expand(cast(value, self.dtype), self.shape), value)

    def _graph(self, beside: Tensor) -> Recorder | None:
        return tracing.get() or self._node.owner or beside._node.owner

    def _assign(self, value: Tensor, beside: Tensor) -> None:
        if graph := self._graph(beside):
            graph._assign(self, value)

    def _pending(self, beside: Tensor) -> Tensor:
        """What it has been assigned so far in the graph of `beside`, or else itself."""
        graph = self._graph(beside)
        return Tensor(graph._assigned.get(self._variable, self._node)) if graph else self


def _value_for(variable: Variable, name: str, value: Any) -> np.ndarray | Quantized:
    """A checkpoint's blocks stay blocks."""
    if isinstance(value, Quantized):
        return value if variable.kind == "parameter" else as_array(value.numpy(), repr(name), variable.dtype)
    return as_array(value, repr(name), variable.dtype)


def load_values(variables: Mapping[str, Variable], values: Mapping[str, Any], strict: bool = True) -> None:
    """Writes `values` by name: all of them, or after an error none. A tied weight needs only one of its names."""
    if not isinstance(values, Mapping):
        raise UsageError(
            f"load_state_dict takes a dict of arrays, not {type(values).__name__}: a model's state_dict(), or what "
            "np.load or safetensors.numpy.load_file reads. For a checkpoint use mn.load_weights"
        )
    arrays = {name: _value_for(v, name, values[name]) for name, v in variables.items() if name in values}
    # Weights that were saved while an ONNX file's equal tensors were one lack exactly those with an origin.
    present = {variables[name]: array for name, array in arrays.items()}
    if all((x in present) == (x.origin is None) for x in variables.values()):
        origins = {name: x.origin for name, x in variables.items() if x.origin is not None}
        arrays |= {name: present.get(x, x.read()) if isinstance(x, Variable) else x for name, x in origins.items()}
    given: dict[Variable, str] = {}
    problems = []
    for name, array in arrays.items():
        twin = given.setdefault(variables[name], name)
        if array.shape != variables[name].shape:
            problems.append(f"{name!r} has shape {array.shape}, not {variables[name].shape}")
        elif twin != name and not np.array_equal(values_of(array), values_of(arrays[twin]), equal_nan=True):
            problems.append(f"{name!r} and {twin!r} are one tied weight but differ")
    if strict:
        problems += [f"{name!r} is missing" for name, variable in variables.items() if variable not in given]
        problems += [f"{name!r} is unexpected" for name in values if name not in variables]
    if problems:
        raise UsageError("cannot load the weights: " + "; ".join(problems))
    with undivided:
        for variable, name in given.items():
            variable.write(arrays[name])
