"""Reverse-mode differentiation. Derivatives are graph code, so each can be differentiated again."""

from collections.abc import Mapping, Sequence
from functools import reduce

from ..ir import Computation, Node, originating, toposort
from ..ir.node import RESULT
from ..ops import Tensor
from ..ops.core import RESHAPE, full, results_of
from ..ops.elementwise import STOP_GRADIENT
from ..ops.layout import PAD, concat, pad_axis
from ..ops.marks import GRAD


def _pull_back(seeds: Mapping[Node, Tensor], xs: Sequence[Node]) -> list[Tensor]:
    """The gradient of Σ seed · y, over the ys that have a seed, for each of `xs`."""
    wanted = set(xs)
    active: dict[Node, None] = {}  # the nodes that depend on some x, in order
    for node in toposort(seeds):
        if node in wanted or (node.passes_gradient and any(child in active for child in node.inputs)):
            active[node] = None

    parts = {y: {0: [seed]} for y, seed in seeds.items()}  # of each result's gradient
    gradients: dict[Node, Tensor] = {}
    for node in reversed(active):
        if node not in parts:
            continue
        with originating(node.source, node.rules):
            totals = {number: _total(terms) for number, terms in parts.pop(node).items()}
            if not node.op.results:
                gradients[node] = totals[0]
            if not node.op.stops_gradient and any(child in active for child in node.inputs):
                number = node.attrs[0] if node.op is RESULT else 0
                for child, part in zip(node.inputs, _input_gradients(node, totals)):
                    if part is not None and child in active:
                        assert part.shape == child.shape or child.op.results, (node, child, part)
                        parts.setdefault(child, {}).setdefault(number, []).append(part)
    return [gradients[x] if x in gradients else full(x.shape, 0) for x in xs]


def _total(parts: list[Tensor]) -> Tensor:
    """The sum of a node's gradients. Those of slices that lie side by side are joined, not each padded and added,
    which would be quadratic for a loop over `x[:, t]`."""
    runs: dict[int, list[tuple[int, Tensor]]] = {}
    others = []
    for part in parts:
        spans, fill = part._node.attrs if part._node.op is PAD else ((), 0)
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


def _input_gradients(node: Node, totals: Mapping[int, Tensor]) -> Sequence[Tensor | None]:
    """From the gradients of its results, by their numbers."""
    if node.op is RESULT:
        return [totals[0]]
    if node.op.decomposition:
        # Fresh stand-ins for the inputs keep the pass inside the decomposition, even where one input feeds another.
        inputs = [Node(STOP_GRADIENT, (x,), (), x.shape, x.dtype, x.source, x.owner) for x in node.inputs]
        results = node.op.decomposition(*map(Tensor, inputs), *node.attrs)
        gradients = _pull_back({results[number]._node: g for number, g in totals.items()}, inputs)
        return [Tensor(part) for part in _unwrapped([gradient._node for gradient in gradients], inputs)]
    assert node.op.derivative, f"{node.op} has no derivative"
    ys = results_of(Tensor(node)) if node.op.results else None
    own = (list(map(totals.get, range(len(ys)))), ys) if ys else (totals[0], Tensor(node))
    parts = node.op.derivative(*own, *map(Tensor, node.inputs), *node.attrs)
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
    expanded: dict[tuple[Node, ...], list[Tensor]] = {}

    def expand(node: Node) -> Node:
        if node.op is not GRAD:
            return node
        if node.inputs not in expanded:
            y, *xs = node.inputs
            expanded[node.inputs] = _pull_back({y: full(y.shape, 1)}, xs)
        # A node of its own, even where the gradient is a value that exists already: it may be a later grad's variable.
        gradient = expanded[node.inputs][node.attrs[0]]._node
        return Node(RESHAPE, (gradient,), (node.shape,), node.shape, node.dtype, node.source, node.owner)

    return computation.rebuild(expand)
