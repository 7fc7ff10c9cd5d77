"""`scan`, which traces its step once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ..errors import DTypeError, ShapeError
from ..ir import make
from ..ir.loops import AT, CARRY, FINAL, LOOP, STACK, STEP, Steps
from ..ir.node import user_line
from ..ops import Tensor
from ..ops.arguments import argument_error, integer, shape_error
from ..ops.core import alias, apply, cast, tensor
from ..ops.random import enclosing
from ..ops.state import tracing
from .calls import map_structure
from .graph import Graph

_untraced = itertools.count(1)  # loops of graphs that are built by hand


def _leaves(value: Any, name: str) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_structure(lambda x, path: found.setdefault(path, tensor(x)), value, name)
    return found


def _length(xs: dict[str, Tensor], length: int | None) -> int:
    lengths = {x.shape[:1] for x in xs.values()} | (
        {(integer("scan", "length", length, 1),)} if length is not None else set()
    )
    if not lengths:
        raise argument_error("scan", "it needs xs or a length")
    if len(lengths) > 1 or () in lengths:
        problem = "all of xs need one first axis" + f", of length {length}" * (length is not None)
        raise shape_error("scan", problem, *xs.values())
    return lengths.pop()[0]


def _following(carries: dict[str, Tensor], returned: dict[str, Tensor]) -> dict[str, Tensor]:
    if returned.keys() != carries.keys():
        got, gave = (", ".join(x) or "None" for x in (carries, returned))
        raise argument_error("scan", f"the step must return a carry like the one that it got, {got}, not {gave}")
    for name, old in carries.items():
        if (new := returned[name]).shape != old.shape or (new.dtype is not old.dtype and not old.dtype.is_float):
            kind = ShapeError if new.shape != old.shape else DTypeError
            raise kind(
                f"scan: {name} starts as {old.dtype} {old.shape}, but the step returns {new.dtype} {new.shape}; "
                f"give it that shape and type from the start (at {user_line()})"
            )
    return {name: cast(returned[name], old.dtype) for name, old in carries.items()}


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """A loop that is compiled once, however many steps it has. It is JAX's `lax.scan`.

    It calls `carry, y = step(carry, x)` for each `x` along the first axis of `xs`. It returns the last carry, and all
    the `y` stacked along a new first axis. Each of these may be a tensor, `None`, or a tuple, list or dict of those.

    Args:
        step: A function, which may use parameters, dropout, `mn.grad` and another `scan`. Each step has random draws of
            its own. It may not assign a buffer, train a batch norm or call `mn.tap`. Only what it returns may leave it.
        carry: The first carry. It must keep its shape and type, so start a sum of floats with `0.0`.
        length: The number of steps, if there is no `xs`. It is fixed when the program is compiled.
        reverse: Goes from the last `x` to the first. Each `y` still stands where its `x` does.

    For the gradient, the loop keeps each step's carry and the results of its products and sums. If a carry matters to
    the loss, it must be finite after the last step too, or the gradients may be NaN.
    """
    rows, graph = _leaves(xs, "xs"), tracing.get()
    number = next(graph._loops) if isinstance(graph, Graph) else -next(_untraced)
    position = Tensor(make(STEP, (), Steps((number,), _length(rows, length), bool(reverse))))
    carries = {name: apply(CARRY, [x, position], i) for i, (name, x) in enumerate(_leaves(carry, "carry").items())}
    token = enclosing.set((*enclosing.get(), position))
    try:
        result = step(
            map_structure(lambda _, path: Tensor(alias(carries[path]._node)), carry, "carry"),
            map_structure(lambda _, path: apply(AT, [rows[path], position]), xs, "xs"),
        )
    finally:
        enclosing.reset(token)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise argument_error("scan", "the step must return (carry, y); y may be None")
    following = _following(carries, _leaves(result[0], "carry"))
    loop = apply(LOOP, [position, *(x for name in carries for x in (carries[name], following[name]))])
    return (
        map_structure(lambda _, path: apply(FINAL, [carries[path], position, loop]), carry, "carry"),
        map_structure(lambda y, _: apply(STACK, [tensor(y), position, loop]), result[1]),
    )
