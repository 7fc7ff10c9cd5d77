"""Fusion as extraction: rewrites/fusion.egg sets out every way to store or recompute, and the cheapest is taken."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..cost import compute_cost, load_cost, rereads, store_cost
from ..ir import Computation, Node, Target
from ..ir.attention import SCORED
from ..ir.kernel import TOGETHER, VIEW, Fused, Strides
from ..ops.core import ROUND
from ..ops.indexing import GATHER, SCATTER
from ..ops.layout import CONCAT, PAD
from ..ops.linalg import MATMUL
from ..ops.reductions import REDUCE
from .boundaries import junctions, pinned, running_totals, storable, widely_read
from .engine import Effort, EGraph, Facts, Numbering
from .extract import Claim, Option, extract
from .kernels import FlatGraph, KernelGraph
from .operands import operand_places

_COMPUTED = ("Generate", "Apply1", "Apply2", "Apply3", "Apply4", "Gather", "Structured")
# The rule that computes a tensor in a kernel, by the table that holds the tensor.
_RULES = {
    **{f"pointwise{i}": f"fuse-{name}" for i, name in enumerate(["unary", "binary", "ternary", "four-updates"], 1)},
    **{
        table: f"fuse-{table}"
        for table in ("generated", "rounding", "view", "concat", "gather", "matmul", "structured")
    },
    **{f"{side}-reduce": f"fuse-{side}-reduction" for side in ("row", "column")},
}
_MOST_JOINT = 4  # reductions that are offered each other's kernels
IndexMap = tuple[Any, ...]  # a term of fusion.egg: its constructor, then its arguments


class _Fusion:
    def __init__(self, graph: FlatGraph, target: Target) -> None:
        self.graph, self.target = graph, target
        self.ids = {node: t for t, node in enumerate(graph.nodes)}
        self.views, self.geometries, self.columns = Numbering(), Numbering(), Numbering()
        self.tables: dict[Node, str] = {}
        self.places: set[Node] = set()
        self.copied, self.in_place = operand_places(graph, target)

    def facts(self) -> Facts:
        graph, facts = self.graph, defaultdict(list)
        alone = pinned(graph)
        fixed = alone | widely_read(graph) | graph.relays() | running_totals(graph) | self.copied
        self.places = places = storable(graph, self.target, fixed, self.in_place)
        updates = set(graph.updates.values())  # written early, one would need a copy at the end
        sums = junctions(graph)
        awaits, groups = dict[Node, int](), Counter[tuple[int, int]]()
        for node, t in self.ids.items():
            table, *row = self._row(node)
            self.tables[node] = table
            facts[table].append((t, *row))
            own_loops = table in ("matmul", "structured", "column-reduce")
            awaits[node] = t if own_loops else max(map(awaits.__getitem__, graph.inputs[node]), default=-1)
            if table == "column-reduce" and self.target.joint_columns:
                group = row[0], awaits[graph.inputs[node][0]]
                groups[group] += 1
                if groups[group] <= _MOST_JOINT:
                    facts["column-group"].append((t, *group))
            if node in places:
                facts["awaits"].append((t, awaits[node]))
                facts["reach"].append((t, 0 if node in sums else 4))
            if not node.op.given:
                facts["storable" if node in places else "inline"].append((t,))
                if node in places and node not in fixed:
                    facts["recomputable"].append((t,))
                if node in places and node not in alone and not node.op.writes_itself and node.op is not TOGETHER:
                    facts["leads"].append((t,))
            if node.op.elementwise and node not in updates:
                facts["extends"] += [(t, self.ids[x]) for x in graph.inputs[node] if x.inputs]
            for i, child in enumerate(graph.inputs[node] if node.op.writes_itself else ()):
                facts["operand" if self._reads(node, i) else "factor"].append((t, i, self.ids[child]))
        for (rows, length), g in list[Any](self.geometries.items()):
            spread = Strides((rows, length), (1, 0), 0) if rows > 1 else Strides((length,), (0,), 0)
            facts["spread"].append((self.views[spread], g))
        return facts

    def _row(self, node: Node) -> tuple[Any, ...]:
        (op, attrs), inputs = self.graph.forms[node], [self.ids[child] for child in self.graph.inputs[node]]
        if not inputs:
            return ("given" if op.given else "generated",)
        if op in (VIEW, PAD):
            return "view", self.views[attrs[0] if op is VIEW else (op, attrs)], *inputs
        if op is ROUND:
            return "rounding", *inputs
        if op is CONCAT:
            return op, self.views[op, attrs, 0], inputs[0], self.views[op, attrs, 1], inputs[1]
        if op is GATHER:
            return op, inputs[0], self.views[op, attrs], inputs[1]
        if op is REDUCE:
            _, outer, length, inner = attrs[0]
            return (
                ("column-reduce", self.columns[outer, length, inner], *inputs)
                if inner > 1
                else ("row-reduce", self.geometries[outer, length], *inputs)
            )
        if op.writes_itself:
            return "structured", len(inputs)
        return (op if op is MATMUL else f"pointwise{len(inputs)}", *inputs)

    def _reads(self, anchor: Node, position: int) -> int:
        """How many elements of an operand the anchor reads, or 0 for a factor, which it reads again and again."""
        operand = self.graph.inputs[anchor][position]
        if anchor.op.archetype == "attention":
            return operand.size if anchor.attrs[0].operands[position] in (*SCORED, "stats") else 0
        return operand.size if anchor.op is SCATTER and position != 1 else 0

    def _counter(self, maps: Sequence[IndexMap]) -> Callable[[int, int], int]:
        """How many times kernel k evaluates a value under map number m."""
        nodes, views, geometries = self.graph.nodes, list(self.views), list[Any](self.geometries)
        columns = list[Any](self.columns)

        def elements(k: int, m: IndexMap) -> int:
            if m[0] == "Each":
                return geometries[m[1]][0] * geometries[m[1]][1]
            if m[0] == "Down":
                return math.prod(columns[m[1]])
            if m[0] == "Out":
                return nodes[k].size
            anchor = nodes[m[1]]
            return self._reads(anchor, m[2]) or self.graph.inputs[anchor][m[2]].size * rereads(
                anchor, m[2], self.target
            )

        @cache
        def count(k: int, number: int) -> int:
            m, hoisted = maps[number], 1
            while m[0] == "Via":  # a closure that called itself would be a cycle, and keep the whole graph alive
                view, m = views[m[2]], m[1]
                if isinstance(view, Strides) and view.strides[-1:] == (0,):  # compilers hoist it out of the loop
                    hoisted *= min(view.shape[-1], 32)
            return max(1, elements(k, m) // hoisted)

        return count

    def classes(self, egraph: EGraph) -> tuple[list[list[Option]], dict[int, int]]:
        """The e-classes, children first, and the position of each stored tensor.

        A label is the tensor and the constructor's name. A stored tensor's first option is its own kernel, and a
        register's last is its load.
        """
        graph, nodes, target = self.graph, self.graph.nodes, self.target
        named = _index_maps(egraph)
        maps = sorted(named.values())
        numbers = {m: i for i, m in enumerate(maps)}
        number = {key: numbers[m] for key, m in named.items()}
        elements = self._counter(maps)

        # By tensor; for one tensor, the registers of kernels that may write it, its memory, and other registers.
        stored = egraph.rows("Stored")
        order = [(t, 1, 0, 0, key) for t, key in stored]
        order += [(t, 2 * (k > t), k, number[m], key) for k, m, t, key in egraph.rows("Reg")]
        order.sort()
        position = {entry[-1]: c for c, entry in enumerate(order)}
        classes: list[list[Option]] = [[] for _ in order]

        touched: dict[int, set[int]] = defaultdict(set)
        for t, _, k, _, _ in order:
            if nodes[t] in self.places:
                touched[k].add(t)
        for k, _, t, *_ in egraph.rows("Gather"):
            touched[k].add(self.ids[graph.inputs[nodes[t]][0]])
        rooms = {k: graph.room(nodes[k], target) for k in touched}

        def buffer(k: int, t: int) -> tuple[Claim, ...]:
            """A kernel that could never bind too many needs no claims."""
            return (Claim((k, "buffers"), t, rooms[k]),) if len(touched[k]) >= rooms[k] else ()

        @cache
        def computing(t: int, count: int) -> int:
            op, attrs = graph.forms[nodes[t]]
            if nodes[t] in self.in_place:
                return 0
            return compute_cost(op, attrs, nodes[t].size if op.archetype else count, target)

        @cache
        def loading(t: int, count: int, memory: int, claims: tuple[Claim, ...]) -> Option:
            return Option(load_cost(nodes[t], count, target), (position[memory],), (nodes[t], "Load"), claims)

        loops: dict[int, Hashable] = {}  # the loop nest that a tensor needs; a kernel has one
        for t, node in enumerate(nodes):
            op, attrs = graph.forms[node]
            if (op.archetype and not op.writes_itself) or node in graph.writes:  # a group of updates is a map kernel
                loops[t] = attrs[0][1:] if op is REDUCE and (attrs[0].inner == 1 or target.joint_columns) else t

        for t, key in egraph.rows("Given"):
            classes[position[key]].append(Option(0, (), (nodes[t], "Given")))
        for t, body, key in egraph.rows("Kernel"):
            cost = store_cost(sum(x.nbytes for x in graph.writes.get(nodes[t], [nodes[t]])), 1, target)
            classes[position[key]].append(Option(cost, (position[body],), (nodes[t], "Kernel")))
        geometries = list[Any](self.geometries)
        for k, m, t, leader, body, key in sorted(egraph.rows("Also"), key=lambda row: (row[0], row[2], number[row[1]])):
            cost, both = store_cost(nodes[t].nbytes, 0, target), (position[leader], position[body])
            claims = (*buffer(k, t), *(Claim((k, "loops"), (*geometries[g], 1), 1) for g in named[m][1:]))
            # A tensor that another's kernel writes has no kernel for further ones to join.
            claims += Claim((k, "kernel"), True, 1), Claim((t, "kernel"), False, 1)
            # Late, because writing a tensor beside another would often hide that the other is not needed.
            classes[position[key]].append(Option(cost, both, (nodes[t], "Also"), claims, late=True))
        operands_of, place = egraph.lists("Next"), position.__getitem__
        for name in _COMPUTED:
            for *operands, key in egraph.rows(name, skip=3):
                t, _, k, m, _ = order[c := position[key]]
                claims = (Claim((k, "loops"), loops[t], 1),) if t in loops else ()
                if name == "Gather":
                    claims = buffer(k, self.ids[graph.inputs[nodes[t]][0]])
                children = tuple(map(place, operands_of(operands[0]) if name == "Structured" else operands))
                classes[c].append(Option(computing(t, elements(k, m)), children, (nodes[t], name), claims))
        for memory, key in egraph.rows("Load", skip=3):
            t, _, k, m, _ = order[c := position[key]]
            classes[c].append(loading(t, elements(k, m), memory, buffer(k, t)))
        empty: set[int] = set()  # what can be neither loaded nor computed there, and so is of no use to an option
        for c, options in enumerate(classes):
            classes[c] = options = [option for option in options if empty.isdisjoint(option.children)]
            if not options:
                empty.add(c)
        return classes, {t: position[key] for t, key in stored}

    def explained(self, fused: Fused, copies: Counter[Node]) -> Fused:
        """With the rules that made it. `copies` counts the kernels that compute each tensor."""
        rules = {_RULES[self.tables[node]] for node in fused.members}
        if any(node.op is REDUCE and node.size < max(x.size for x in fused.writes) for node in fused.members):
            rules = rules - {"fuse-row-reduction"} | {"fuse-row-statistic"}
        if any(copies[node] > 1 and node in self.places and node not in fused.writes for node in fused.members):
            rules.add("recompute")
        if len(fused.writes) > 1 and not any(node.op is TOGETHER for node in fused.members):
            sums = fused.kernel.archetype == "columns" and sum(x.op is REDUCE for x in fused.writes) > 1
            rules.add(
                "store-with-column"
                if sums
                else "store-alongside"
                if len({x.size for x in fused.writes}) == 1
                else "store-with-statistic"
            )
        return replace(fused, rules=tuple(sorted(rules)))


def _index_maps(egraph: EGraph) -> dict[Hashable, IndexMap]:
    maps = {
        key: (name, *rest) for name in ("Out", "Each", "Down", "Operand", "Factor") for *rest, key in egraph.rows(name)
    }
    pending = egraph.rows("Via")
    while pending:
        maps |= {key: ("Via", maps[outer], view) for outer, view, key in pending if outer in maps}
        pending = [row for row in pending if row[-1] not in maps]
    return maps


def fuse(computation: Computation, target: Target, effort: Effort, greedy: bool = False) -> KernelGraph:
    """The computation as kernels."""
    with effort.timed():
        return _fused(FlatGraph(computation), target, effort, greedy)


def _fused(graph: FlatGraph, target: Target, effort: Effort, greedy: bool) -> KernelGraph:
    fusion = _Fusion(graph, target)
    egraph = EGraph("fuse", ["fusion.egg"], fusion.facts(), effort)
    egraph.run("(saturate (run fuse))")  # its rules keep their own bound
    classes, stored = fusion.classes(egraph)
    egraph.close()
    # The search starts with everything stored that can be, each by a kernel of its own.
    start = [len(options) - 1 if options and options[-1].label[1] == "Load" else 0 for options in classes]
    chosen = extract(classes, [stored[fusion.ids[root]] for root in graph.roots], start, greedy, set(stored.values()))

    def resolve(c: int) -> tuple[Node, Sequence[int] | None]:
        option = chosen[c]
        assert option is not None
        return option.label[0], None if option.label[1] in ("Load", "Given", "Kernel", "Also") else option.children

    results: dict[int, list[int]] = {}  # of each kernel, by the class of the tensor that it is named for
    for c in sorted(stored.values()):
        if (option := chosen[c]) and option.children:
            results.setdefault(option.children[0] if option.label[1] == "Also" else c, []).append(option.children[-1])
    kernels = [graph.kernel(roots, resolve) for roots in results.values()]
    copies = Counter(node for fused in kernels for node in fused.members)
    return graph.finish([fusion.explained(fused, copies) for fused in kernels])
