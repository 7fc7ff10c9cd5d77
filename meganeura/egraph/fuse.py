"""Fusion as extraction: rewrites/fusion.egg sets out every way to store or recompute, and the cheapest is taken."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from ..ir import Computation, Node, Target
from ..ir.kernel import Strides
from .boundaries import pinned, storable
from .cost import compute_cost, load_cost, store_cost
from .engine import Facts, Numbering, Saturated
from .extract import Claim, Option, extract
from .kernels import GENERATED, GIVEN, FlatGraph, KernelGraph

_COMPUTED = ("Generate", "Apply1", "Apply2", "Apply3", "Gather", "Attend")
IndexMap = tuple[Any, ...]  # a term of fusion.egg: its constructor, then its arguments


class _Fusion:
    def __init__(self, graph: FlatGraph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.ids = {node: t for t, node in enumerate(graph.nodes)}
        self.views, self.geometries = Numbering(), Numbering()

    def facts(self) -> Facts:
        graph, facts = self.graph, defaultdict(list)
        fixed = pinned(graph)
        places = storable(graph, self.target, fixed)
        for node, t in self.ids.items():
            table, *row = self._row(node)
            facts[table].append((t, *row))
            if node.op not in GIVEN:
                facts["storable" if node in places else "inline"].append((t,))
                if node in places and node not in fixed:
                    facts["recomputable"].append((t,))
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
        if op == "flash":
            form, rest = attrs[0].form, iter(inputs[3:])
            present = [form.biased, form.dropped, *[attrs[0].part != "forward"] * 2]
            return "attention", *inputs[:3], *(next(rest) if there else -1 for there in present)
        return (op if op in ("matmul", "scatter") else f"pointwise{len(inputs)}", *inputs)

    def classes(self, egraph: Saturated) -> tuple[list[list[Option]], dict[int, int]]:
        """The e-classes, children first, and the position of each stored tensor. Labels are (tensor, is a load)."""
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
            op, attrs = self.graph.forms[nodes[m[1]]]
            if op == "flash" and m[2] >= 3:
                return (
                    attrs[0].batch * attrs[0].heads * attrs[0].queries * (attrs[0].keys if m[2] < 5 else attrs[0].width)
                )
            return self.graph.inputs[nodes[m[1]]][m[2]].size

        # By tensor; for one tensor, its own kernel's registers, then its memory, then other kernels' registers.
        order = {key: (t, 1, 0, ()) for t, key in egraph.rows("Stored")}
        order |= {key: (t, 2 * (k != t), k, maps[m]) for k, m, t, key in egraph.rows("Reg") if t >= 0}
        position = {key: c for c, key in enumerate(sorted(order, key=order.__getitem__))}
        classes: list[list[Option]] = [[] for _ in position]

        def buffer(k: int, t: int) -> Claim:
            return Claim((k, "buffers"), t, target.max_buffers - len(self.graph.writes.get(nodes[k], [k])))

        for t, key in egraph.rows("Given"):
            classes[position[key]].append(Option(0, (), (nodes[t], True)))
        for t, body, key in egraph.rows("Kernel"):
            cost = store_cost(sum(x.nbytes for x in self.graph.writes.get(nodes[t], [nodes[t]])), target)
            classes[position[key]].append(Option(cost, (position[body],), (nodes[t], True)))
        for name in _COMPUTED:
            for k, m, t, *operands, key in egraph.rows(name):
                op, attrs = self.graph.forms[nodes[t]]
                count, claims = elements(k, maps[m]), []
                if op in ("reduce", "matmul"):
                    rows = op == "reduce" and attrs[0].inner == 1
                    count, claims = nodes[t].size, [Claim((k, "loops"), attrs[0][1:] if rows else t, 1)]
                elif nodes[t] in self.graph.writes:  # only a map kernel has several results
                    claims = [Claim((k, "loops"), t, 1)]
                elif op == "gather":
                    claims = [buffer(k, self.ids[self.graph.inputs[nodes[t]][0]])]
                children = tuple(position[operand] for operand in operands if operand in position)
                cost = compute_cost(op, attrs, count, target)
                classes[position[key]].append(Option(cost, children, (nodes[t], False), tuple(claims)))
        for k, m, t, memory, key in egraph.rows("Load"):
            cost = load_cost(nodes[t], elements(k, maps[m]), target)
            classes[position[key]].append(Option(cost, (position[memory],), (nodes[t], True), (buffer(k, t),)))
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
    # A load is the last option of its class, so the search starts with everything stored that can be.
    chosen = extract(classes, [stored[fusion.ids[root]] for root in graph.roots], [len(c) - 1 for c in classes])

    def resolve(c: int) -> tuple[Node, Sequence[int] | None]:
        option = chosen[c]
        assert option is not None
        node, loaded = option.label
        return node, None if loaded else option.children

    results = [option for c in sorted(stored.values()) if (option := chosen[c]) and option.children]
    return graph.finish([graph.kernel(option.children[0], resolve) for option in results]), egraph.rules_fired
