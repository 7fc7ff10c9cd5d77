"""Calling a Python function on symbolic inputs to get its graph."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShapeError, UsageError
from ..ir import Node, Variable
from ..ir.types import DType, as_array, as_dtype, as_numeric
from ..ops import Tensor
from ..ops.state import State, tracing
from .following import Follower
from .foreign import as_model, is_read
from .graph import Graph
from .paths import inside
from .reads import Reads, reading, unwatched

_TYPE = attrgetter("shape", "dtype")
_COMPUTED = frozenset(dtype.numpy for dtype in DType)
_ARRAY = 0  # in a form, which has None and flags as themselves, a dict as its pairs and a sequence under its kind
_BYTES = "uint8"  # in a form for a PyTorch module
_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
_PLAIN, _PLACES = frozenset([np.ndarray]), [f"argument {i}" for i in range(8)]


class Bytes(Tensor):
    """An argument that was given as uint8. PyTorch's code for images goes by that type."""


class Arguments(NamedTuple):
    """A call's arrays. Its last `len(keywords)` arguments were given by name."""

    arrays: list[np.ndarray]
    keywords: tuple[str, ...] = ()
    wide: tuple[int, ...] = ()  # the places of integers of another type than int32, which must not wrap around
    form: str = ""  # the arguments in JSON, unless each is one array

    @property
    def signature(self) -> Hashable:
        return self.keywords, self.wide, self.form, *map(_TYPE, self.arrays)

    @property
    def dtypes(self) -> list[str]:
        return ["int64" if i in self.wide else array.dtype.name for i, array in enumerate(self.arrays)]

    def described(self) -> dict[str, Any]:
        """For JSON, and from there for `blank`."""
        shapes = [[list(x.shape), dtype] for x, dtype in zip(self.arrays, self.dtypes)]
        return {"shapes": shapes, "keywords": list(self.keywords), **({"form": self.form} if self.form else {})}

    @property
    def forms(self) -> list[Any]:
        return json.loads(self.form) if self.form else [_ARRAY] * len(self.arrays)


def blank(shapes: Sequence[Any], keywords: Sequence[str] = (), form: str = "") -> Arguments:
    """A batch that takes no memory, of the given (shape, type) pairs."""
    arrays = [np.broadcast_to(np.zeros((), as_dtype(dtype)), shape) for shape, dtype in shapes]
    return Arguments(arrays, tuple(keywords), tuple(i for i, (_, dtype) in enumerate(shapes) if dtype == "int64"), form)


def _value(x: Any) -> Any:
    return x.numpy() if isinstance(x, State) else x


def _listed(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return ", ".join([*[f"{len(args)} by position"][: len(args)], *map(repr, kwargs)]) or "none"


def _form(value: Any, what: str, leaves: list[tuple[Any, str]], sequences: bool) -> Any:
    if type(value) is not np.ndarray:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Mapping):
            for key in (key for key in value if not isinstance(key, str | int)):
                raise UsageError(f"the keys of {what} must be strings or integers, not {key!r}")
            return [[key, _form(item, f"{what}[{key!r}]", leaves, sequences)] for key, item in value.items()]
        if sequences and isinstance(value, tuple | list) and any(getattr(item, "ndim", 0) for item in value):
            items = [_form(item, f"{what}[{i}]", leaves, sequences) for i, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
    leaves.append((value, what))
    return _BYTES if sequences and str(getattr(value, "dtype", "")).endswith(_BYTES) else _ARRAY


def flattened(
    args: Sequence[Any], kwargs: Mapping[str, Any], sequences: bool = False
) -> tuple[list[Any], list[tuple[Any, str]]]:
    """The form of each argument, and all that must be arrays, each with its name for an error.

    A tuple or list of arrays is one array, as in NumPy, unless `sequences` keeps them apart, as PyTorch does.
    """
    leaves: list[tuple[Any, str]] = []
    forms = [_form(x, f"argument {i}", leaves, sequences) for i, x in enumerate(args)]
    return forms + [_form(x, repr(name), leaves, sequences) for name, x in kwargs.items()], leaves


def formed(form: Any, leaf: Callable[[str], Any], path: str = "") -> Any:
    """An argument of that form. `leaf` gives each of its arrays in turn, by the keys that lead to it."""
    if isinstance(form, list):
        return {key: formed(item, leaf, f"{path}.{key}") for key, item in form}
    if isinstance(form, dict):
        [(kind, items)] = form.items()
        return _SEQUENCES[kind](formed(item, leaf, f"{path}.{i}") for i, item in enumerate(items))
    if form == _BYTES:
        return Bytes(leaf(path)._node)
    return form if form is None or isinstance(form, bool) else leaf(path)


def function_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], function: Any = None) -> Arguments:
    forms: list[Any] = []  # plain arrays need none, and a small step would feel the search
    leaves: Iterable[tuple[Any, str]] = zip(args, _PLACES)
    if kwargs or len(args) > len(_PLACES) or not _PLAIN.issuperset(map(type, args)) or is_read(function):
        forms, leaves = flattened(args, kwargs, is_read(function))
    arrays, wide = list[np.ndarray](), list[int]()
    for value, what in leaves:
        if type(value) is not np.ndarray or value.dtype not in _COMPUTED:
            given = value if type(value) is np.ndarray else as_numeric(_value(value), what)
            if (value := as_array(given, what)) is not given and value.dtype.kind == "i":
                wide.append(len(arrays))
        arrays.append(value)
    plain = not forms or all(type(form) is int for form in forms)
    return Arguments(arrays, tuple(kwargs), tuple(wide), "" if plain else json.dumps(forms))


def by_name(whose: str, names: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call that must supply exactly these inputs."""
    given = {**dict(zip(names, args)), **kwargs}
    if given.keys() != set(names) or len(args) + len(kwargs) != len(names):
        got = _listed(args, kwargs)
        raise UsageError(f"the {whose}'s inputs are {', '.join(map(repr, names)) or 'none'}, but it got {got}")
    return given


def graph_arguments(inputs: Mapping[str, Node], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """The arrays for a graph's inputs, in their order and of their types."""
    given = by_name("graph", inputs, args, kwargs)
    arrays = [as_array(_value(given[name]), f"input {name!r}", node.dtype) for name, node in inputs.items()]
    for (name, node), array in zip(inputs.items(), arrays):
        if array.shape != node.shape:
            raise ShapeError(
                f"input {name!r} must have shape {node.shape}, not {array.shape}; a graph's shapes are fixed"
            )
    return Arguments(arrays)


def named_state(function: Any) -> dict[str, Variable]:
    """The parameters and buffers of a module, or of the module that a method belongs to."""
    if isinstance(function, type):
        raise UsageError(f"{function.__name__} is a class; pass an instance of it, {function.__name__}(...)")
    named: Mapping[str, State] = getattr(getattr(function, "__self__", function), "_named_state", dict)()
    return {name: state._variable for name, state in named.items()}


def reachable_state(*functions: Any) -> list[Variable]:
    """A function's variables are not known before it is traced. These are all that its code names."""
    (follower := Follower(Reads())).follow(functions)
    found = [x for x in follower.seen.values() if not issubclass(type(x), type)]
    held = [variable for x in found if hasattr(type(x), "_named_state") for variable in named_state(x).values()]
    return [*(x._variable for x in found if issubclass(type(x), State)), *held]


def unused(name: str, taken: Container[str]) -> str:
    """`name`, with as many primes as make it new."""
    while name in taken:
        name += "'"
    return name


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # some built-in callables have none
        return inspect.signature(lambda *args, **kwargs: None)


def signature_of(function: Any) -> inspect.Signature:
    """A module whose `forward` takes *args may say what they are with a method `_forward_signature`."""
    return function._forward_signature() if hasattr(function, "_forward_signature") else _signature(function)


def declared_inputs(function: Any) -> list[str]:
    if hasattr(function, "_input_names"):  # a file's, which need not be Python's names
        return function._input_names()
    parameters = signature_of(function).parameters.values()
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def _input_names(function: Any, arguments: Arguments, target: bool) -> list[str]:
    declared = declared_inputs(function)
    names: list[str] = []
    for i in range((count := len(arguments.forms)) - len(arguments.keywords)):
        name = declared[i] if i < len(declared) else f"argument {i}"
        name = "target" if target and i == count - 1 else name
        names.append(unused(name, [*names, *arguments.keywords]))
    return [*names, *arguments.keywords]


@contextmanager
def recording(
    function: Any, arguments: Arguments, training: bool, target: bool = False
) -> Iterator[tuple[Graph, list[Any]]]:
    """A new graph with an input for each array, which is the current trace inside the block; and the arguments.

    `target` says that the last array is for a loss, not for the function.
    """
    if not callable(function):
        raise UsageError(f"expected a module or a function, not {type(function).__name__}")
    graph = Graph()
    graph._training = training
    names = _input_names(function, arguments, target)
    types = zip((x.shape for x in arguments.arrays), arguments.dtypes)

    def declared(name: str) -> Tensor:
        return graph.input(unused(name, graph._inputs), *next(types))

    inputs = [formed(form, declared, name) for form, name in zip(arguments.forms, names)]
    with unwatched():
        graph._variables.update(named_state(function))
    token = tracing.set(graph)
    try:
        with inside(getattr(function, "__self__", function), ""):
            yield graph, inputs
        if reads := reading.get():
            for variable in graph._looked_at:
                reads.values(variable)
    finally:
        tracing.reset(token)


def call(function: Callable[..., Any], inputs: Sequence[Any], keywords: Sequence[str], hint: str = "") -> Any:
    count = len(inputs) - len(keywords)
    args, kwargs = inputs[:count], dict(zip(keywords, inputs[count:]))
    if isinstance(function, MethodType) and hasattr(function.__self__, "_in_its_mode"):
        function = function.__self__._in_its_mode(function)
    try:
        return function(*args, **kwargs)
    except (TypeError, UsageError):  # a PyTorch module's reader turns the one into the other
        signature = signature_of(function)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            own = getattr(function, "__name__", type(function).__name__)
            name = function._shown_class() if hasattr(function, "_shown_class") else own
            takes, got = ", ".join(signature.parameters), _listed(args, kwargs)
            raise UsageError(f"{name} takes ({takes}), but it got {got}: {error}{hint}") from None
        raise


def map_structure(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """Applies `function` to each leaf of nested tuples, lists and dicts, and to its path."""

    def inner(key: Any, item: Any) -> Any:
        return map_structure(function, item, f"{path}.{key}" if path else str(key))

    if isinstance(value, Mapping):
        return {key: inner(key, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [inner(i, item) for i, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    return None if value is None else function(value, path or "output")


def record(function: Callable[..., Any], arguments: Arguments, training: bool) -> tuple[Graph, Any]:
    """The function's graph, and its result with the names of outputs in place of tensors."""
    with recording(function, arguments, training) as (graph, inputs):

        def output(value: Any, path: str) -> str:
            name = unused(path, graph._outputs)  # the keys 0 and "0" have one path
            graph.output(name, value)
            return name

        return graph, map_structure(output, call(function, inputs, arguments.keywords))


def trace(fn_or_module: Callable[..., Any], /, *example_arrays: Any, training: bool = False, **named: Any) -> Graph:
    """Calls `fn_or_module` on tensors, and returns the `mn.Graph` that the call builds.

    The graph's inputs are named after the function's parameters. Its output is named "output". If the function returns
    a tuple or dict, there is an output for each position or key.

    Args:
        example_arrays, named: The function's arguments. Only their shapes and types matter.
        training: Whether to trace in training mode, with dropout and batch statistics.
    """
    function = as_model(fn_or_module)
    return record(function, function_arguments(example_arrays, named, function), training)[0]
