"""Puts primitives in the place of composites. Fusion then builds their kernels."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

from ..ir import Computation, Node, Target, toposort
from ..ir.node import RESULT
from ..ops import Tensor, layout
from ..ops.core import HANDOVER, apply
from .ancestors import Change


def _within_bindings(node: Node, target: Target) -> Node:
    """If the op's kernel would bind too many tensors, the smallest are copied into one, and read through views."""
    operands = sorted(dict.fromkeys(x for x in node.inputs if x.number is None), key=lambda x: x.size)
    if (excess := len(operands) + 1 - target.max_buffers) <= 0:
        return node
    small = [x for x in operands if x.dtype.is_float][: excess + 1]
    joined = apply(HANDOVER, [layout.concat([Tensor(x).reshape(-1) for x in small])])  # so that fusion stores it
    starts = accumulate((x.size for x in small), initial=0)
    views = {x: layout.narrow(joined, 0, start, x.size).reshape(x.shape)._node for x, start in zip(small, starts)}
    return node.with_inputs([views.get(x, x) for x in node.inputs])


def lower(
    computation: Computation, target: Target, host: Target | None = None, changes: list[Change] | None = None
) -> Computation:
    """The same computation in primitives, each built once, so a composite and its derivative share their parts."""
    several: dict[Node, list[Tensor]] = {}
    seen: dict[tuple[Any, ...], Node] = {}

    def lowered(node: Node) -> Node:
        if node.op is RESULT and node.inputs[0] in several:
            return several[node.inputs[0]][node.attrs[0]]._node
        if node.op.lowering is None:
            return node
        where = {"target": host if node.op.part in computation.host_parts else target} if node.op.targeted else {}
        result = node.op.lowering(*map(Tensor, node.inputs), *node.attrs, **where)
        if node.op.results:
            several[node] = result
        return node if node.op.results else result._node

    def located(node: Node) -> Node:
        """A primitive's results are parts of the one tensor that its kernel writes."""
        if node.op is not RESULT:
            return node
        _, start, shape = node.attrs
        return layout.narrow(Tensor(node.inputs[0]), 0, start, math.prod(shape)).reshape(shape)._node

    def fitted(node: Node) -> Node:
        """Fusion cuts all other kernels where they would bind too much."""
        whole = node.op.writes_itself and node.op.part not in computation.host_parts
        return _within_bindings(node, target) if whole else node

    def shared(node: Node) -> Node:
        first = seen.setdefault((node.op, node.inputs, node.exact_attrs), node)
        if changes is not None and (ancestor := node.origin.ancestor) not in (None, first.origin.ancestor):
            changes.append(Change(ancestor, equal=first.origin.ancestor))
        return first

    while any(node.op.lowering for node in toposort(computation.roots)):  # a lowering may use other composites
        computation = computation.rebuild(lowered)
    return (computation.rebuild(located).rebuild(fitted) if several else computation).rebuild(shared)
