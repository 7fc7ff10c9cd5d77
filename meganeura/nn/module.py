"""The base of all layers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..errors import UsageError
from ..ops.advice import OF_MODULES, missing
from ..ops.arguments import argument_error
from ..ops.marks import evaluating
from ..ops.state import Buffer, Parameter, State, load_values, tracing
from ..process import lock
from ..tracing.paths import inside
from ..tracing.reads import reading
from .summary import summary

_switching = ContextVar[tuple[int, ...]]("switching", default=())  # the modules whose `train` is under way


def _walk(value: Any, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, State | Module]]:
    if isinstance(value, State):
        yield path, value
    elif isinstance(value, Module | list | tuple | dict) and id(value) not in above:  # a child may point at its parent
        if isinstance(value, Module):
            yield path, value
        items = (
            value._children()
            if isinstance(value, Module)
            else value.items()
            if isinstance(value, dict)
            else enumerate(value)
        )
        for key, item in items:
            yield from _walk(item, f"{path}.{key}" if path else str(key), (*above, id(value)))


class Module:
    """The base of all layers and models. Subclass it, make the layers in `__init__`, and write `forward`.

    Attributes that are parameters, buffers or modules are found by themselves, also inside lists and dicts. Each is
    named by its path, such as `blocks.0.qkv.weight`. There is no need to call `super().__init__()`.

    Calling a module gives an `mn.Tensor`, which has no numbers. To get them, call `mn.compile(module)(x)`.
    `print(module)` shows a summary: its tree, the shapes of its weights, and how many are trained and frozen.
    Neighbours that are alike stand once there, and a tied weight counts once.

    An array cannot replace a parameter or a buffer, so assign `nn.Parameter(array)`. Training warns of a parameter that
    a module uses but does not hold, such as one of a layer that is made in `forward`.

    Methods:
        forward: Computes the module's result from tensors. Write it in your subclass.
    """

    _unadapted: tuple[str, ...] = ()  # the attributes that `add_lora` passes over, unless they are its targets
    _quantized_whole = False  # or else those are heads, which `quantize` passes over too
    _trained_whole: tuple[str, ...] = ()  # the paths of modules that `add_lora` adds to its `modules_to_save`
    _causal = False  # whether each position's logits are those of the next token
    _evaluating: bool | None = None  # until `eval` or `train` is called, it does as the module that calls it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with inside(self, type(self).__name__):
            return self.forward(*args, **kwargs)

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattribute__(self, name: str) -> Any:
            if reads := reading.get():
                reads.attribute(self, object.__getattribute__(self, "__dict__"), name)
            value = object.__getattribute__(self, name)
            return Module._in_its_mode(self, value) if type(value) is MethodType and value.__self__ is self else value

        def __getattr__(self, name: str) -> Any:
            return missing(self, name, OF_MODULES)

        def __setattr__(self, name: str, value: Any) -> None:
            own = object.__getattribute__(self, "__dict__")
            # Anything else in its place would be neither trained nor saved.
            if isinstance(old := own.get(name), State) and not isinstance(value, State | Module | None):
                kind = type(old).__name__
                advice = "in forward write .assign(value), and elsewhere " * isinstance(old, Buffer)
                raise argument_error(
                    f"{type(self).__name__}.{name}",
                    f"{type(value).__name__} cannot replace a {kind}; {advice}assign nn.{kind}(array). "
                    "Its .numpy() is the present value",
                )
            if reads := reading.get():
                reads.assignment(own, name)
            super().__setattr__(name, value)

    def _in_its_mode(self, method: MethodType) -> MethodType:
        if self._evaluating is None:
            return method

        @wraps(method.__func__)
        def in_mode(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            token = evaluating.set(bool(module._evaluating))
            try:
                return method.__func__(module, *args, **kwargs)
            finally:
                evaluating.reset(token)

        return MethodType(in_mode, self)

    def _children(self) -> Iterable[tuple[Any, Any]]:
        return vars(self).items()

    def _named_state(self) -> dict[str, State]:
        return {name: x for name, x in _walk(self, "", ()) if isinstance(x, State)}

    def _named_modules(self) -> dict[str, Module]:
        return {name: x for name, x in _walk(self, "", ()) if isinstance(x, Module)}

    def named_modules(self) -> list[tuple[str, Module]]:
        """Lists this module and all those in it, as pairs of path and module. This one has the path "".

        A module that is held twice is listed once, under its first path.
        """
        first: dict[int, tuple[str, Module]] = {}
        for name, module in self._named_modules().items():
            first.setdefault(id(module), (name, module))
        return list(first.values())

    def modules(self) -> list[Module]:
        """Lists this module and all those in it."""
        return [module for _, module in self.named_modules()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Lists the parameters, as pairs of name and parameter. A tied weight is listed once, under its first name."""
        first: dict[int, tuple[str, Parameter]] = {}
        for name, state in self._named_state().items():
            if isinstance(state, Parameter):
                first.setdefault(id(state), (name, state))
        return list(first.values())

    def parameters(self) -> list[Parameter]:
        """Lists the parameters, frozen ones included."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns copies of all parameters and buffers, as a dict of NumPy arrays.

        A tied weight stands under each of its names. To save the weights, write `np.savez(path, **model.state_dict())`.
        """
        with lock:
            return {name: state.numpy() for name, state in self._named_state().items()}

    def load_state_dict(self, values: Mapping[str, Any], strict: bool = True) -> None:
        """Loads weights and buffers. After an error, nothing has changed.

        Args:
            values: A dict of arrays by name, such as a `state_dict()` of ours or of PyTorch's, or what `np.load` reads.
                For a checkpoint, use `mn.load_weights`.
            strict: False passes over missing and unexpected names.
        """
        load_values({name: state._variable for name, state in self._named_state().items()}, values, strict)

    def freeze(self) -> Self:
        """Keeps training from changing the module's parameters, and returns the module.

        Its batch norms keep their running statistics too, and normalise by them. Its dropout stays on.
        """
        for state in self._named_state().values():
            state._variable.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Undoes `freeze`, and returns the module."""
        for state in self._named_state().values():
            state._variable.frozen = False
        return self

    def eval(self) -> Self:
        """Keeps the module in evaluation mode even during training, and returns it.

        Its dropout is off. Its batch norms keep their running statistics, and normalise by them. Its parameters still
        train. You need not call it for inference, which is in evaluation mode anyway.
        """
        return self.train(False)

    def train(self, mode: bool = True) -> Self:
        """Undoes `eval`, and returns the module. `mode=False` is `eval`. To train a model, use `mn.fit`."""
        if not isinstance(mode, bool | np.bool_):
            raise argument_error("train", f"it takes True or False, not {type(mode).__name__}; mn.fit trains a model")
        self._evaluating, above = not mode, (*_switching.get(), id(self))
        token, last = _switching.set(above), None
        try:
            for path, child in _walk(self, "", above[:-1]):  # each child's own `train` sees to its children
                if path and isinstance(child, Module) and not (last and path.startswith(f"{last}.")):
                    last = path
                    child.train(mode)
        finally:
            _switching.reset(token)
        return self

    @property
    def training(self) -> bool:
        """In `forward`, whether this is training. Elsewhere, False after `eval`. Assigning it calls `train`."""
        graph = tracing.get()
        return not (self._evaluating or evaluating.get()) and (graph is None or graph._training)

    @training.setter
    def training(self, mode: bool) -> None:
        Module.train(self, mode)

    def _shown_class(self) -> str:
        return vars(self).get("_stands_for") or type(self).__name__

    def __repr__(self) -> str:
        return f"{self._shown_class()}({sum(parameter.size for parameter in self.parameters()):,} parameters)"

    def __str__(self) -> str:
        """The tree of modules, with the weights' shapes and the counts of trained and frozen numbers."""
        return summary(self) if type(self).__repr__ is Module.__repr__ else repr(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Sequential(Module):
    """Applies `layers` one after another. They may be modules or plain functions. It can be indexed and sliced."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise UsageError(f"Sequential takes layers or functions as separate arguments, not {layer!r}")
        self._layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def _children(self) -> Iterable[tuple[Any, Any]]:
        return [*enumerate(self._layers), *(item for item in vars(self).items() if item[0] != "_layers")]

    def __getitem__(self, key: int | slice) -> Any:
        return Sequential(*self._layers[key]) if isinstance(key, slice) else self._layers[key]

    def __len__(self) -> int:
        return len(self._layers)
