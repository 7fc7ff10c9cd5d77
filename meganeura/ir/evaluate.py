"""Runs a graph op by op in NumPy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .node import Node, toposort
from .types import INT32, DType

Array = np.ndarray


def evaluate(
    roots: Sequence[Node],
    leaf: Callable[[Node], Array],
    precision: Any = np.float64,
    look: Callable[[Node, Array], None] | None = None,
    integers: Any = np.int32,
) -> list[Array]:
    """The values of `roots`. `leaf` supplies those of inputs and variables, and `look` is shown each node's."""
    order = toposort(roots)
    readers = Counter([*roots, *(child for node in order for child in node.inputs)])
    values: dict[Node, Array] = {}
    types = {dtype: precision if dtype.is_float else dtype.numpy for dtype in DType} | {INT32: integers}
    with np.errstate(all="ignore"):
        for node in order:
            operands = [values[child] for child in node.inputs]
            assert node.op.given or node.op.reference, f"{node.op} has no reference"
            value = node.op.reference(*operands, *node.attrs) if node.op.reference else leaf(node)
            value = np.concatenate([x.ravel() for x in value]) if node.op.results else value
            values[node] = np.asarray(value).astype(types[node.dtype], copy=False)
            if look:
                look(node, values[node])
            for child in node.inputs:
                readers[child] -= 1
                if not readers[child]:
                    del values[child]
    return [values[root] for root in roots]
