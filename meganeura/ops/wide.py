"""Integers that stand for int64. Devices have 32 bits, so a value that needs more is an error, and never wraps around.

A `width` mark says how many bits its operand is meant to have. As in NumPy, what is computed from a wide one is wide.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import RangeError
from ..ir import Computation, Node, make
from .core import apply, cast, floats
from .indexing import Bounds
from .tensor import Tensor

_GROWING = frozenset({"add", "sub", "mul", "pow", "neg", "abs", "reduce", "cumsum", "scatter"})


class _Overflow(Bounds):
    """Of a flag that must be 0."""

    def error(self, what: str, value: int, source: str) -> RangeError:
        problem = "an int64 result does not fit in the 32 bits that it is computed with; use float32 for large numbers"
        return RangeError(f"{self.op}: {problem} (at {source})")


def _unless(overflows: Tensor, op: str, x: Tensor) -> Tensor:
    return apply("checked", [x, cast(overflows, "int32")], _Overflow(op, 0, 1))


def widened(x: Tensor) -> Tensor:
    """`x` as int64."""
    if x.dtype == "float32":
        x = _unless(~((x >= -(2.0**31)) & (x < 2.0**31)), "astype", cast(x, "int32"))
    return apply("width", [cast(x, "int32")], 64)


def narrowed(x: Tensor) -> Tensor:
    """`x` as int32, whose arithmetic wraps around."""
    return apply("width", [x], 32) if x.dtype == "int32" else cast(x, "int32")


def _overflows(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.op == "floordiv":
        return (inputs[0] == -(2**31)) & (inputs[1] == -1)
    if node.op not in _GROWING or not {"max", "min", "set"}.isdisjoint(node.attrs):
        return None
    # A result that has wrapped around is off by 2³² at least, which even floats can tell.
    operands = [x if (node.op, i) == ("scatter", 1) else floats(x) for i, x in enumerate(inputs)]
    return ~(abs(apply(node.op, operands, *node.attrs) - Tensor(node)) < 2.0**31)


def with_overflow_checks(computation: Computation) -> Computation:
    """The computation with a check, in place of the marks, on each op that may take a wide integer past 32 bits."""
    wide: set[Node] = set()

    def visit(node: Node) -> Node:
        if node.op == "width":
            result = make("reshape", node.inputs, node.shape)
            wide.update([result][: node.attrs[0] == 64])
            return result
        # Indices that are checked are small, and so is what the ops make of them.
        if node.dtype != "int32" or node.op == "checked" or wide.isdisjoint(node.inputs):
            return node
        if (overflows := _overflows(node, [Tensor(x) for x in node.inputs])) is not None:
            node = _unless(overflows, "sum" if node.op == "reduce" else node.op, Tensor(node))._node
        wide.add(node)
        return node

    return computation.rebuild(visit)
