"""The operands that tensor cores cannot read where they lie. Each is stored first, in the order of its elements."""

from __future__ import annotations

from ..ir import Node, Target
from ..ir.index import Index
from ..ir.kernel import Value
from ..ops.layout import CONCAT
from ..ops.linalg import MATMUL
from .kernels import FlatGraph

_RUN = 8  # elements side by side that make one full load


def _has_runs(graph: FlatGraph, node: Node, index: Index) -> bool:
    """Whether the elements that the variable `lane` picks lie side by side in one tensor."""
    while node.op.indexes and len(graph.inputs[node]) == 1:
        op, attrs = graph.forms[node]
        assert op.needs
        [(_, index)], tests = op.needs(Value(op, (0,), attrs, node.dtype, node.size), index)
        if any(test.stride_in("lane") != 0 for test in tests):
            return False
        node = graph.inputs[node][0]
    return node.op is not CONCAT and index % _RUN == Index.var("lane", _RUN)


def _is_readable(graph: FlatGraph, node: Node, rows: int, columns: int) -> bool:
    """As a stack of such matrices. If a copy would have no runs either, only a concat is worth copying."""
    batch = Index.var("batch", node.size // (rows * columns)) * (rows * columns)

    def runs(extent: int) -> Index:
        return Index.var("run", extent // _RUN) * _RUN + Index.var("lane", _RUN)

    if rows % _RUN == 0 and _has_runs(graph, node, batch + runs(rows) * columns + Index.var("line", columns)):
        return True
    if columns % _RUN:
        return node.op is not CONCAT
    return _has_runs(graph, node, batch + Index.var("line", rows) * columns + runs(columns))


def _stretches(graph: FlatGraph, product: Node) -> list[tuple[Node, tuple[int, ...]]]:
    """Its operands with their shapes. Where both are joined along the sum at one place, the parts of both."""
    pending, found = [product.inputs], []
    axes = [len(product.shape) - 1 - product.attrs[0], len(product.shape) - 2 + product.attrs[1]]
    while pending:
        pair = pending.pop()
        cuts = {x.inputs[0].shape[axis] if x.op is CONCAT and x.attrs[0] == axis else 0 for x, axis in zip(pair, axes)}
        if len(cuts) == 1 and 0 not in cuts:
            pending += zip(*(x.inputs for x in pair))
        else:
            found += [(graph.source(x), x.shape) for x in pair]
    return found


def _stored_size(graph: FlatGraph, node: Node) -> int:
    while node.op.view:
        node = graph.inputs[node][0]
    return node.size


def repacked(graph: FlatGraph, target: Target) -> set[Node]:
    """Never a convolution's windows or a broadcast, which are far larger than what they show."""
    operands, found = list[tuple[Node, tuple[int, ...]]](), set[Node]()
    for node in graph.nodes if target.tensor_flops else ():
        if node.op is MATMUL:
            operands += _stretches(graph, node)
        elif node.op.archetype == "attention":
            given = node.attrs[0].named(node.inputs)
            operands += [(graph.source(given[x]), given[x].shape) for x in ("q", "k", "v", "gradient") if x in given]
            found.update(graph.source(given[x]) for x in ["stats"] if x in given)  # each block reads them again
    for node, shape in operands:
        if (
            node.op.indexes
            and node.size <= 2 * _stored_size(graph, node)
            and not _is_readable(graph, node, *shape[-2:])
        ):
            found.add(node)
    return {node for node in found if not node.op.given}
