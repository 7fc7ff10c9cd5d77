"""Fusion as extraction: rewrites/fusion.egg sets out every way to store or recompute, and the cheapest is taken."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from ..ir import Computation, Node, Target
from ..ir.kernel import STRUCTURED, Strides
from ..ir.shapes import ELEMENTWISE
from .boundaries import pinned, storable, widely_read
from .cost import compute_cost, load_cost, store_cost
from .engine import Facts, Numbering, Saturated
from .extract import Claim, Option, extract
from .kernels import GENERATED, GIVEN, FlatGraph, KernelGraph, score_operands

_COMPUTED = ("Generate", "Apply1", "Apply2", "Apply3", "Gather", "Structured")
_REREADS = 8  # about how often a tiled kernel fetches each element of a factor
IndexMap = tuple[Any, ...]  # a term of fusion.egg: its constructor, then its arguments


class _Fusion:
    def __init__(self, graph: FlatGraph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.ids = {node: t for t, node in enumerate(graph.nodes)}
        self.views, self.geometries = Numbering(), Numbering()

    def facts(self) -> Facts:
        graph, facts = self.graph, defaultdict(list)
        alone = pinned(graph)
        fixed = alone | widely_read(graph)
        places = storable(graph, self.target, fixed)
        updates = set(graph.updates.values())  # written early, one would need a copy at the end
        for node, t in self.ids.items():
            table, *row = self._row(node)
            facts[table].append((t, *row))
            if node.op not in GIVEN:
                facts["storable" if node in places else "inline"].append((t,))
                if node in places and node not in fixed:
                    facts["recomputable"].append((t,))
                if node in places and node not in alone and node.op not in (*STRUCTURED, "together"):
                    facts["leads"].append((t,))
            if node.op in ELEMENTWISE and node not in updates:
                facts["extends"] += [(t, self.ids[child]) for child in graph.inputs[node]]
            for i, child in enumerate(graph.inputs[node] if node.op in STRUCTURED else ()):
                facts["operand" if self._reads(node, i) else "factor"].append((t, i, self.ids[child]))
        for (rows, length), g in list[Any](self.geometries.items()):
            spread = Strides((rows, length), (1, 0), 0) if rows > 1 else Strides((length,), (0,), 0)
            facts["spread"].append((self.views[spread], g))
        return facts

    def _row(self, node: Node) -> tuple[Any, ...]:
        (op, attrs), inputs = self.graph.forms[node], [self.ids[child] for child in self.graph.inputs[node]]
        if op in GIVEN or op in GENERATED:
            return ("given" if op in GIVEN else "generated",)
        if op in ("view", "pad"):
            return "view", self.views[attrs[0] if op == "view" else (op, attrs)], *inputs
        if op == "concat":
            return op, self.views[op, attrs, 0], inputs[0], self.views[op, attrs, 1], inputs[1]
        if op == "gather":
            return op, inputs[0], self.views[op, attrs], inputs[1]
        if op == "reduce":
            _, outer, length, inner = attrs[0]
            return ("column-reduce", *inputs) if inner > 1 else ("row-reduce", self.geometries[outer, length], *inputs)
        if op in STRUCTURED:
            return "structured", len(inputs)
        return (op if op == "matmul" else f"pointwise{len(inputs)}", *inputs)

    def _reads(self, anchor: Node, position: int) -> int:
        """How many elements of an operand the anchor reads, or 0 for a factor, which it reads again and again."""
        operand = self.graph.inputs[anchor][position]
        if anchor.op == "flash":
            if anchor.attrs[1] != "forward" and position == len(anchor.inputs) - 1:  # the rows' statistics
                return anchor.inputs[0].size
            return operand.size if 3 <= position < 3 + len(score_operands(self.graph, anchor)) else 0
        return operand.size if anchor.op == "reduce" or (anchor.op == "scatter" and position != 1) else 0

    def classes(self, egraph: Saturated) -> tuple[list[list[Option]], dict[int, int]]:
        """The e-classes, children first, and the position of each stored tensor.

        A label is the tensor and the constructor's name. A stored tensor's first option is its own kernel, and a
        register's last is its load.
        """
        nodes, target = self.graph.nodes, self.target
        maps = _index_maps(egraph)
        views, geometries = list(self.views), list[Any](self.geometries)

        @cache
        def elements(k: int, m: IndexMap) -> int:
            """How many times kernel k evaluates a value under the map."""
            if m[0] == "Via":
                view, outer = views[m[2]], elements(k, m[1])
                if isinstance(view, Strides) and view.strides[-1:] == (0,):  # compilers hoist it out of the loop
                    return max(1, outer // min(view.shape[-1], 32))
                return outer
            if m[0] == "Each":
                return geometries[m[1]][0] * geometries[m[1]][1]
            if m[0] == "Out":
                return nodes[k].size
            return self._reads(nodes[m[1]], m[2]) or self.graph.inputs[nodes[m[1]]][m[2]].size * _REREADS

        # By tensor; for one tensor, the registers of kernels that may write it, its memory, and other registers.
        order = {key: (t, 1, 0, ()) for t, key in egraph.rows("Stored")}
        order |= {key: (t, 2 * (k > t), k, maps[m]) for k, m, t, key in egraph.rows("Reg")}
        position = {key: c for c, key in enumerate(sorted(order, key=order.__getitem__))}
        classes: list[list[Option]] = [[] for _ in position]

        def buffer(k: int, t: int) -> Claim:
            return Claim((k, "buffers"), t, self.graph.room(nodes[k], target))

        for t, key in egraph.rows("Given"):
            classes[position[key]].append(Option(0, (), (nodes[t], "Given")))
        for t, body, key in egraph.rows("Kernel"):
            cost = store_cost(sum(x.nbytes for x in self.graph.writes.get(nodes[t], [nodes[t]])), 1, target)
            classes[position[key]].append(Option(cost, (position[body],), (nodes[t], "Kernel")))
        for k, t, leader, body, key in sorted(egraph.rows("Also"), key=lambda row: row[:2]):
            cost, both = store_cost(nodes[t].nbytes, 0, target), (position[leader], position[body])
            classes[position[key]].append(Option(cost, both, (nodes[t], "Also"), (buffer(k, t),)))
        operands_of = egraph.lists("Next")
        for name in _COMPUTED:
            for k, m, t, *operands, key in egraph.rows(name):
                op, attrs = self.graph.forms[nodes[t]]
                count, claims = elements(k, maps[m]), []
                if op in ("reduce", "matmul"):
                    rows = op == "reduce" and attrs[0].inner == 1
                    count, claims = nodes[t].size, [Claim((k, "loops"), attrs[0][1:] if rows else t, 1)]
                elif nodes[t] in self.graph.writes:  # a group of updates is a map kernel
                    claims = [Claim((k, "loops"), t, 1)]
                elif op == "gather":
                    claims = [buffer(k, self.ids[self.graph.inputs[nodes[t]][0]])]
                children = tuple(map(position.get, operands_of(operands[0]) if name == "Structured" else operands))
                cost = compute_cost(op, attrs, count, target)
                classes[position[key]].append(Option(cost, children, (nodes[t], name), tuple(claims)))
        for k, m, t, memory, key in egraph.rows("Load"):
            cost = load_cost(nodes[t], elements(k, maps[m]), target)
            classes[position[key]].append(Option(cost, (position[memory],), (nodes[t], "Load"), (buffer(k, t),)))
        return _viable(classes), {t: position[key] for t, key in egraph.rows("Stored")}


def _index_maps(egraph: Saturated) -> dict[Hashable, IndexMap]:
    maps = {key: (name, *rest) for name in ("Out", "Each", "Operand", "Factor") for *rest, key in egraph.rows(name)}
    pending = egraph.rows("Via")
    while pending:
        maps |= {key: ("Via", maps[outer], view) for outer, view, key in pending if outer in maps}
        pending = [row for row in pending if row[-1] not in maps]
    return maps


def _viable(classes: list[list[Option]]) -> list[list[Option]]:
    """Drops the options that need something which can be neither loaded nor computed there."""
    for c, options in enumerate(classes):
        classes[c] = [option for option in options if all(classes[child] for child in option.children)]
    return classes


def fuse(computation: Computation, target: Target) -> tuple[KernelGraph, Counter[str]]:
    """The computation as kernels, and how often each rule matched."""
    graph = FlatGraph(computation)
    fusion = _Fusion(graph, target)
    egraph = Saturated(["fusion.egg"], fusion.facts(), "(run-schedule (saturate (run fuse)))")
    classes, stored = fusion.classes(egraph)
    # The search starts with everything stored that can be, each by a kernel of its own.
    start = [len(options) - 1 if options and options[-1].label[1] == "Load" else 0 for options in classes]
    roots = [stored[fusion.ids[root]] for root in graph.roots]
    # Further results come second: writing a tensor beside another would often hide that the other is not needed.
    single = [[option for option in options if option.label[1] != "Also"] for options in classes]
    for c, option in enumerate(extract(single, roots, start)):
        start[c] = classes[c].index(option) if option else start[c]
    chosen = extract(classes, roots, start)

    def resolve(c: int) -> tuple[Node, Sequence[int] | None]:
        option = chosen[c]
        assert option is not None
        return option.label[0], None if option.label[1] in ("Load", "Given", "Kernel", "Also") else option.children

    results: dict[int, list[int]] = {}  # of each kernel, by the class of the tensor that it is named for
    for c in sorted(stored.values()):
        if (option := chosen[c]) and option.children:
            results.setdefault(option.children[0] if option.label[1] == "Also" else c, []).append(option.children[-1])
    return graph.finish([graph.kernel(roots, resolve) for roots in results.values()]), egraph.rules_fired
