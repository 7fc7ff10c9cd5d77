"""Where a kernel may end. This only sets out the choices; the extractor makes them."""

from __future__ import annotations

from collections import Counter

from ..ir import Node, Target
from ..ir.kernel import ANCHORS, STRUCTURED
from ..ir.shapes import STRIDED
from .kernels import GENERATED, GIVEN, FlatGraph, score_operands

_MOST_OPS = 64  # between two places where a kernel may end
_MOST_READERS = 8  # of a value that may be recomputed; exploring it from each of many would be quadratic
# Ops that pass on one of their operands' elements, with no rounding.
_EXACT = {*STRIDED, "pad", "concat", "gather", "where", "max", "min", "neg", "abs"}


def storable(graph: FlatGraph, target: Target, required: set[Node]) -> set[Node]:
    """The tensors worth offering a place in memory. With all of them stored, every kernel is within the limits.

    Any other tensor has one reader, which reads each element once, so computing it there is never worse.
    """
    readers = Counter(child for node in graph.nodes for child in set(graph.inputs[node]))
    scores = {child for node in graph.nodes for child in score_operands(graph, node)}
    places = {node for node in graph.nodes if node.op in (*ANCHORS, "pad", "concat") or readers[node] > 1}
    for node in graph.nodes:
        if node.op in (*STRIDED, "pad", "concat", "gather", "matmul", *STRUCTURED):
            places.update(graph.inputs[node])
    # Dropout's multipliers are always rebuilt in the attention kernels, which must store nothing of that size.
    places -= {
        graph.inputs[node][3 + node.attrs[0].biased]
        for node in graph.nodes
        if node.op == "flash" and node.attrs[0].dropped
    }
    places = {node for node in places if node.op not in STRIDED and node.op not in GENERATED}
    places.update(required, graph.roots, (graph.inputs[node][0] for node in graph.nodes if node.op == "gather"))
    places.update(node for node in graph.nodes if node.op in GIVEN)

    # Cut what would be too long, or read too many tensors, to be one kernel.
    loads: dict[Node, set[Node]] = {}
    length: dict[Node, int] = {}
    for node in graph.nodes:
        room = graph.room(node, target)
        while True:
            inner = [child for child in graph.inputs[node] if child not in places]
            loads[node] = {child for child in graph.inputs[node] if child in places}.union(
                *map(loads.__getitem__, inner)
            )
            length[node] = 1 + sum(length[child] for child in inner)
            crowded = len(loads[node]) > room
            if not crowded and (length[node] <= _MOST_OPS or not set(inner) - scores):
                break
            places.add(
                max(inner, key=lambda child: len(loads[child]) if crowded else length[child] * (child not in scores))
            )
    return places


def widely_read(graph: FlatGraph) -> set[Node]:
    """The tensors with too many readers, directly or through views, to be worth computing in each."""
    readers: Counter[Node] = Counter()
    for node in reversed(graph.nodes):
        for child in set(graph.inputs[node]):
            readers[child] += max(1, readers[node]) if node.op in STRIDED else 1
    return {node for node, n in readers.items() if n > _MOST_READERS and node.op not in (*STRIDED, *GENERATED)}


def pinned(graph: FlatGraph) -> set[Node]:
    """The tensors that are computed in one place, by a kernel that writes nothing else.

    A compiler may round two copies of one expression differently, by fusing a multiply and an add. That is harmless
    except where a value meets its own maximum: `x == max(x)` must hold somewhere, and `x − max(x)` must be 0 there.
    What passes between two devices is pinned too.
    """
    readers = Counter(child for node in graph.nodes for child in graph.inputs[node])
    from_extreme: set[Node] = set()
    compared: set[Node] = set()
    subtracted: set[Node] = set()
    for node in graph.nodes:
        inputs = graph.inputs[node]
        if node.op == "reduce" and node.attrs[1] != "sum" and node.dtype == "float32":
            from_extreme.add(node)
        elif not from_extreme.isdisjoint(inputs):
            if node.op in _EXACT:
                from_extreme.add(node)
            elif node.op in ("eq", "le", "lt"):
                compared.update(inputs)
            elif node.op in ("add", "sub"):
                subtracted.update(inputs)

    result = {node for node in graph.nodes if node.op == "handover"}
    for node in reversed(graph.nodes):
        inputs = graph.inputs[node]
        if node in compared and node.dtype == "float32":
            if node.op in _EXACT or node in from_extreme:
                compared.update(inputs)
            elif node.op not in GENERATED:
                result.add(node)
        # A difference is off only if a product can fuse with it, or fuses with a sum in some copies and not in others.
        if node in subtracted and node.op in (*STRIDED, "neg"):
            subtracted.update(inputs)
        elif node in subtracted:
            shared_product = any(x.op == "mul" and readers[x] > 1 for x in inputs)
            if node.op == "mul" or (node.op in ("add", "sub") and shared_product):
                result.add(node)
    return result
