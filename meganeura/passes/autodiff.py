"""The backward sweep."""

from collections.abc import Sequence
from functools import reduce

from ..ir import Computation, Node, originating, toposort
from ..ops import Tensor
from ..ops.core import full
from ..ops.layout import concat, pad_axis
from .derivatives import DERIVATIVES, SPELLED_OUT


def _pull_back(y: Node, seed: Tensor, xs: Sequence[Node]) -> list[Tensor]:
    """The gradient of Σ seed · y for each of `xs`."""
    wanted = set(xs)
    active: dict[Node, None] = {}  # the nodes that depend on some x, in order
    for node in toposort([y]):
        flows = node.dtype == "float32" and node.op != "stop_gradient"
        if node in wanted or (flows and any(child in active for child in node.inputs)):
            active[node] = None

    parts = {y: [seed]}
    gradients: dict[Node, Tensor] = {}
    for node in reversed(active):
        if node not in parts:
            continue
        with originating(node.source, node.rules):
            gradients[node] = _total(parts.pop(node))
            if node.op != "stop_gradient" and any(child in active for child in node.inputs):
                for child, part in zip(node.inputs, _input_gradients(node, gradients[node])):
                    if part is not None and child in active:
                        assert part.shape == child.shape, (node, child, part)
                        parts.setdefault(child, []).append(part)
    return [gradients[x] if x in gradients else full(x.shape, 0) for x in xs]


def _total(parts: list[Tensor]) -> Tensor:
    """The sum of a node's gradients. Those of slices that lie side by side are joined, not each padded and added,
    which would be quadratic for a loop over `x[:, t]`."""
    runs: dict[int, list[tuple[int, Tensor]]] = {}
    others = []
    for part in parts:
        spans, fill = part._node.attrs if part._node.op == "pad" else ((), 0)
        padded = [axis for axis, span in enumerate(spans) if span != (0, 0, 1)]
        if len(padded) == 1 and spans[padded[0]][2] == 1 and fill == 0:
            runs.setdefault(padded[0], []).append((spans[padded[0]][0], Tensor(part._node.inputs[0])))
        else:
            others.append(part)
    for axis, pieces in runs.items():
        rows: list[tuple[int, int, list[Tensor]]] = []  # start, end, pieces
        for start, piece in sorted(pieces, key=lambda pair: pair[0]):
            at = next((i for i in reversed(range(len(rows))) if rows[i][1] == start), None)
            first, _, row = (start, start, []) if at is None else rows.pop(at)
            row.append(piece)
            rows.append((first, start + piece.shape[axis], row))
        length = parts[0].shape[axis]
        others += [pad_axis(concat(row, axis), axis, start, length - end) for start, end, row in rows]
    return reduce(Tensor.__add__, others)


def _input_gradients(node: Node, g: Tensor) -> Sequence[Tensor | None]:
    if node.op in SPELLED_OUT:
        # Fresh stand-ins for the inputs keep the sweep inside the decomposition, even where one input feeds another.
        inputs = [Node("stop_gradient", (x,), (), x.shape, x.dtype, x.source, x.owner) for x in node.inputs]
        spelled = SPELLED_OUT[node.op]([Tensor(x) for x in inputs], *node.attrs)
        gradients = _pull_back(spelled._node, g, inputs)
        return [Tensor(part) for part in _unwrapped([gradient._node for gradient in gradients], inputs)]
    parts = DERIVATIVES[node.op](g, Tensor(node), *map(Tensor, node.inputs), *node.attrs)
    return [parts] if isinstance(parts, Tensor) else parts


def _unwrapped(roots: list[Node], stand_ins: list[Node]) -> list[Node]:
    """`roots` with the stand-ins replaced by what they stood for, so that higher derivatives flow again."""
    new = {node: node.inputs[0] for node in stand_ins}
    for node in toposort(roots, lambda node: () if node in new else node.inputs):
        if node not in new:
            new[node] = node.with_inputs([new[child] for child in node.inputs])
    return [new[root] for root in roots]


def differentiate(computation: Computation) -> Computation:
    """Replaces each `grad` node, innermost first, by the ops that compute it."""
    sweeps: dict[tuple[Node, ...], list[Tensor]] = {}

    def expand(node: Node) -> Node:
        if node.op != "grad":
            return node
        if node.inputs not in sweeps:
            y, *xs = node.inputs
            sweeps[node.inputs] = _pull_back(y, full(y.shape, 1), xs)
        # A node of its own, even where the gradient is a value that exists already: it may be a later grad's variable.
        gradient = sweeps[node.inputs][node.attrs[0]]._node
        return Node("reshape", (gradient,), (node.shape,), node.shape, node.dtype, node.source, node.owner)

    return computation.rebuild(expand)
