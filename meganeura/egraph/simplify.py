"""Recognition, algebra and layout: the graph goes into egglog, and the cheapest equal graph comes out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import product
from typing import Any

import numpy as np

from ..ir import Computation, Node, Shape, make, originating, toposort
from ..ir.shapes import ELEMENTWISE, STRIDED
from .engine import Numbering, Saturated
from .extract import Option, acyclic, extract

FILES = ["language.egg", "identities.egg", "constants.egg", "layout.egg", "matmul.egg"]
# The rules saturate, mostly within ten rounds. The bound stops a view that sinks down a long chain, one op a round.
_SCHEDULE = "(run load 1) (run simplify 64)"
# Which of each constructor's arguments are tensors.
_OPERANDS = {
    "Const": slice(0, 0),
    "Unary": slice(1, 2),
    "Binary": slice(1, 3),
    "Where": slice(0, 3),
    "Reshape": slice(0, 1),
    "Broadcast": slice(0, 1),
    "Transpose": slice(0, 1),
    "Matmul": slice(0, 2),
    "ScatterAdd": slice(0, 3),
    "Scan": slice(2, 9),
    "GatedScan": slice(2, 10),
}
_WEIGHTS = {**ELEMENTWISE, "softplus": 50, "silu": 23, "scan": 400}  # for each element of the result


def _is_plain_number(value: float) -> bool:
    """egglog takes −0 for 0 and NaN for a number, so such constants stay opaque."""
    return math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0)


class _Encoding:
    """A graph as the rows of language.egg, and the way back."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.shapes, self.orders, self.kinds = Numbering(), Numbering(), Numbering()
        self.examples: dict[int, Node] = {}
        self.facts: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self.ids = {node: t for t, node in enumerate(nodes)}
        for node in nodes:
            self._add(node)
        self._relate_orders()

    def _add(self, node: Node) -> None:
        t, inputs, shape = self.ids[node], [self.ids[child] for child in node.inputs], self.shapes[node.shape]
        self.facts["node"].append((t, shape))
        if node.op == "const" and _is_plain_number(node.attrs[0]):
            self.facts["const"].append((t, float(node.attrs[0]), shape, node.dtype))
        elif node.op == "where":
            self.facts["where"].append((t, *inputs))
        elif node.op in ("scan", "scan_state"):
            self.facts["scan"].append((t, node.op, *inputs))
        elif node.op in _WEIGHTS:
            self.facts["unary" if len(inputs) == 1 else "binary"].append((t, node.op, *inputs))
        elif node.op in ("reshape", "broadcast"):
            self.facts[node.op].append((t, *inputs, shape))
        elif node.op == "transpose":
            self.facts["transpose"].append((t, *inputs, self.orders[node.attrs[0]]))
        elif node.op == "matmul":
            self.facts["matmul"].append((t, *inputs, *map(int, node.attrs)))
        elif node.op == "scatter" and node.attrs == ("add",):
            self.facts["scatter-add"].append((t, *inputs))
        else:
            kind = self.kinds[node.op, node.shape, repr(node.attrs) if node.op in ("const", "pad") else node.attrs]
            self.examples[kind] = node
            self.facts["other"].append((t, kind, len(inputs)))
            self.facts["arg"] += [(t, i, child) for i, child in enumerate(inputs)]
            if node.op in STRIDED:
                self.facts["rearranges"].append((kind,))

    def _relate_orders(self) -> None:
        """Products of two of the graph's permutations; longer runs fold when their parts are in the table too."""
        for p, q in product(list[Any](self.orders), repeat=2):
            if len(p) == len(q):
                self.facts["compose"].append((self.orders[p], self.orders[q], self.orders[tuple(p[i] for i in q)]))
        for order, number in list[Any](self.orders.items()):
            n = len(order)
            if order == tuple(range(n)):
                self.facts["identity"].append((number,))
            elif order == (*range(n - 2), n - 1, n - 2):
                self.facts["matrix-swap"].append((number,))


def _options(
    egraph: Saturated, shapes: dict[Hashable, Shape], examples: dict[int, Node]
) -> dict[Hashable, list[Option]]:
    """Each class's e-nodes, priced in elementwise instructions. Labels are (constructor, other arguments…)."""
    classes: dict[Hashable, list[Option]] = defaultdict(list)
    for name, span in _OPERANDS.items():
        for *arguments, key in egraph.rows(name):
            children = tuple(arguments[span])
            del arguments[span]
            weight = _WEIGHTS.get(arguments[0], 1) if arguments else 1
            if name == "GatedScan" and arguments[0] == "scan_state":
                weight = 0  # it comes with the gated result
            if name == "Matmul":
                weight = 2 + shapes[children[0]][-1 - arguments[0]]
            cost = 1 if name in ("Const", "Reshape", "Broadcast") else 1 + weight * math.prod(shapes[key])
            classes[key].append(Option(cost, children, (name, *arguments)))
    arguments_of = egraph.lists("Arg")
    for kind, rest, key in egraph.rows("Other"):
        operands = arguments_of(rest)
        cost = 1 if examples[kind].op in STRIDED or not operands else 1 + math.prod(shapes[key])
        classes[key].append(Option(cost, tuple(operands), ("Other", kind)))
    return classes


def _rewrite(computation: Computation, files: Sequence[str], schedule: str) -> tuple[Computation, Counter[str]]:
    nodes = toposort(computation.roots)
    encoding = _Encoding(nodes)
    egraph = Saturated(files, encoding.facts, schedule)
    shapes: list[Any] = list(encoding.shapes)
    orders = list(encoding.orders)
    shape_of = {key: shapes[shape] for key, shape in egraph.rows("shape")}
    classes, number = acyclic(_options(egraph, shape_of, encoding.examples))
    class_of = {t: number[key] for t, key in egraph.rows("Node")}
    roots = [class_of[encoding.ids[root]] for root in computation.roots]
    chosen = extract(classes, roots, [0] * len(classes))

    # A node that a rule made gets the source line of its first reader.
    sources = {class_of[t]: nodes[t].source for t in reversed(range(len(nodes)))}
    for c, option in reversed(list(enumerate(chosen))):
        for child in option.children if option else ():
            sources.setdefault(child, sources[c])

    def decode(inputs: list[Node], name: str, *arguments: Any) -> Node:
        if name == "Other":
            example = encoding.examples[arguments[0]]
            return make(example.op, inputs, *example.attrs) if inputs else example
        if name == "Const":
            value, shape, dtype = arguments
            return make("const", (), np.dtype(dtype).type(value).item(), shapes[shape], dtype)
        if name in ("Unary", "Binary"):
            return make(arguments[0], inputs)
        if name in ("Reshape", "Broadcast", "Transpose"):
            return make(name.lower(), inputs, (orders if name == "Transpose" else shapes)[arguments[0]])
        if name in ("Scan", "GatedScan"):
            return make(arguments[0], inputs, bool(arguments[1]))
        if name == "ScatterAdd":
            return make("scatter", inputs, "add")
        return make(name.lower(), inputs, *map(bool, arguments))

    built: dict[int, Node] = {}
    for c, option in enumerate(chosen):
        if option:
            with originating(sources[c]):
                built[c] = decode([built[child] for child in option.children], *option.label)
    return computation.with_roots([built[root] for root in roots]), egraph.rules_fired


def simplify(computation: Computation) -> tuple[Computation, Counter[str]]:
    """The simplified computation, and how often each rule matched."""
    return _rewrite(computation, FILES, _SCHEDULE)


def recognise(computation: Computation) -> tuple[Computation, Counter[str]]:
    """Likewise for a forward graph, whose gradients are still to be expanded."""
    nodes = toposort(computation.roots)
    if not any(node.op in ("scan", "scan_state") for node in nodes):  # every rule is about a scan
        return computation, Counter()
    gradients = [node for node in nodes if node.op == "grad"]
    if any(node.op == "grad" for node in toposort(node.inputs[0] for node in gradients)):
        return computation, Counter()  # what a scan absorbs would lose its second derivative
    # A gradient's variable must stay a node of its own: neither merged with an equal one, nor absorbed by a rule.
    variables = {x for node in gradients for x in node.inputs[1:] if x.op not in ("input", "state")}
    marked: dict[Node, Node] = {}
    for serial, node in enumerate(nodes):
        marked[node] = node.with_inputs([marked[child] for child in node.inputs])
        if node in variables:
            marked[node] = Node("boundary", (marked[node],), (serial,), node.shape, node.dtype, node.source, node.owner)
    computation = computation.with_roots([marked[root] for root in computation.roots])
    computation, fired = _rewrite(computation, ["language.egg", "recognise.egg"], "(run load 1) (run recognise 8)")
    return computation.rebuild(lambda x: make("reshape", x.inputs, x.shape) if x.op == "boundary" else x), fired
