"""A stage as plain data, for JSON and for the page. docs/reference/files.md describes it."""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any

from ...cost import kernel_seconds, work
from ...egraph import KernelGraph, body_of
from ...egraph.rules import explanations
from ...ir import Computation, Node, toposort
from ...ir.kernel import LOAD, TOGETHER, Fused, is_alias
from ...ir.node import CONST
from ...ops.layout import CONCAT
from ...pipeline.stages import Stages
from ...schedule import Launch, Region
from ..origins import lead_of
from .fates import Fate, fates, traced_fates
from .listing import attributes
from .repeats import outline
from .running import sources_of

Record = dict[str, Any]

_VERSION = 1
_GATHERING = ("concat", "reshape")


class _Lines:
    """Numbers the user's lines."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def __call__(self, node: Node) -> int | None:
        return self._numbers.setdefault(node.source, len(self._numbers)) if node.source else None

    def records(self) -> list[Record]:
        places = (source.rsplit(":", 1) for source in self._numbers)
        return [{"file": x, "line": int(n), "text": linecache.getline(x, int(n)).strip() or None} for x, n in places]


class _Graph:
    """Numbers the ops of a computation."""

    def __init__(self, computation: Computation, more: Iterable[Node] = ()) -> None:
        self.computation = computation
        self.ids = {node: i for i, node in enumerate(toposort([*computation.roots, *more]))}

    @cached_property
    def _alike(self) -> dict[Hashable, int]:
        return {(node.op, node.inputs, node.attrs): i for node, i in self.ids.items()}

    def op_of(self, tensor: Node) -> int:
        """The op whose value a kernel's tensor holds. Updates and kernels that run again write copies of ops."""
        node = tensor.inputs[0] if tensor.op is TOGETHER else tensor
        return self.ids[node] if node in self.ids else self._alike[node.op, node.inputs, node.attrs]

    def _op(self, node: Node, lines: _Lines) -> Record:
        record = {
            "op": node.op,
            "inputs": [self.ids[child] for child in node.inputs],
            "attributes": attributes(node),
            "dtype": node.dtype,
            "shape": node.shape,
            "line": lines(node),
            "module": node.origin.module,
            "purpose": node.origin.purpose,
            "rules": node.rules,
        }
        if node.origin.ancestor is not None:
            record["ancestor"] = node.origin.ancestor
        if node.variable:
            return record | {"op": node.attrs[0].kind, "name": self.computation.names.get(node.attrs[0])}
        if node.is_input:
            return record | {"name": str(node.attrs[0])}
        return record | {"alias": True} if is_alias(node) else record

    def record(self, lines: _Lines) -> Record:
        computation, ids = self.computation, self.ids
        results = [{"kind": "output", "name": name, "op": ids[node]} for name, node in computation.outputs.items()]
        for variable, node in (update for group in computation.updates for update in group.items()):
            results.append({"kind": variable.kind, "name": computation.names.get(variable), "op": ids[node]})
        numbers = set()  # constants in any shape, which are shown inside their readers, as inputs and variables are
        for node in ids:
            if node.op is CONST or (node.op.view and node.inputs[0] in numbers):
                numbers.add(node)
        inline = {*numbers, *(node for node in ids if node.op.given)} - set(computation.roots)
        signatures = {
            i: None if node.op in _GATHERING else (node.op, node.dtype, node.shape)
            for node, i in ids.items()
            if node not in inline
        }
        return {"ops": [self._op(node, lines) for node in ids], "results": results, "outline": outline(signatures)}


def _signature(fused: Fused) -> Hashable | None:
    """Without attributes, as layers may differ in a constant or an offset."""
    values = fused.kernel.values
    if {value.op for value in values} == {LOAD, CONCAT}:
        return None
    return tuple((value.op, value.args, value.dtype, value.size) for value in values)


def _kernels(stages: Stages, graph: _Graph, runs: list[tuple[Fused, int, Launch]]) -> list[Record]:
    """Each of `runs` is a kernel, the device that it runs on, and its launch there."""
    numbers = stages.scheduled.kernel_numbers()
    writers = {node: i for i, (fused, _, _) in enumerate(runs) for node in fused.writes}
    records: list[Record] = []
    for fused, device, launch in runs:
        cost = work(fused.kernel)
        records.append(
            {
                "code": numbers[device, launch.kernel],
                "ops": [graph.ids[node] for node in fused.members if node.op is not TOGETHER],
                "lead": graph.op_of(lead_of(fused)),
                "reads": [graph.op_of(node) for node in fused.reads],
                "writes": [graph.op_of(node) for node in fused.writes],
                "after": sorted({writers[node] for node in fused.reads if node in writers}),
                "results": [],
                "rules": fused.rules,
                "bytes": cost.nbytes,
                "flops": cost.flops,
                "seconds": kernel_seconds(fused.kernel, stages.devices[device].target),
            }
        )
    for i, node in enumerate([*stages.fused.outputs.values(), *stages.fused.updates.values()]):
        records[writers[node]]["results"].append(i)
    return records


def _fused(stages: Stages, graph: _Graph) -> Record:
    """The code comes from the schedule, where a memory limit may have left only a later run of a kernel."""
    launches = [(device, launch) for device, plan in enumerate(stages.scheduled.plans) for launch in plan.launches]
    first = {launch.fused.writes: (device, launch) for device, launch in launches}
    again = {launch.fused.members: (device, launch) for device, launch in launches}
    kernels = [fused for fused, _ in stages.fused.flat()]
    runs = [(fused, *(first.get(fused.writes) or again[fused.members])) for fused in kernels]
    return {"kernels": _kernels(stages, graph, runs), "outline": outline(dict(enumerate(map(_signature, kernels))))}


def _places(launch: Launch, computation: Computation) -> list[Record]:
    places = []
    for _, slot in launch.kernel.stores:
        at = launch.slots[slot]
        place: Record = (
            {"chunk": at.chunk, "offset": at.offset}
            if isinstance(at, Region)
            else {"kind": at.kind, "name": computation.names.get(at)}
        )
        places.append(place | {"in_place": slot < len(launch.fused.reads)})
    return places


def _scheduled(stages: Stages, graph: _Graph) -> Record:
    runs: list[tuple[Fused, int, Launch]] = []
    packs, signatures = [], {}
    for i, (device, arrivals, launches, times) in enumerate(stages.scheduled.packs()):
        inside = {len(runs) + j: _signature(launch.fused) for j, launch in enumerate(launches)}
        runs += [(launch.fused, device, launch) for launch in launches]
        signatures[i] = tuple(filter(None, inside.values())) or None
        packs.append(
            {
                "device": stages.devices[device].name,
                "transfers": [{"op": graph.op_of(node), "bytes": node.nbytes} for node in arrivals],
                "kernels": list(inside),
                "times": times,
                "outline": outline(inside),
            }
        )
    kernels = _kernels(stages, graph, runs)
    for kernel, (_, _, launch) in zip(kernels, runs):
        kernel["places"] = _places(launch, graph.computation)
    return {"kernels": kernels, "packs": packs, "outline": outline(signatures)}


def _in_loops(graph: KernelGraph) -> Iterator[Node]:
    for fused in graph.kernels:
        if body := body_of(fused):
            yield from fused.writes
            for part in graph.bodies[body]:
                yield from (*part.computation.roots, *_in_loops(part))


def _before(stages: Stages, stage: str, found: Iterable[tuple[int, Fate]], lines: _Lines) -> Record:
    record = _Graph(getattr(stages, stage)).record(lines)
    for i, fate in found:
        record["ops"][i] |= fate._asdict()
    return {"stage": stage, **record}


def _rules(stages: Stages, content: Record) -> list[Record]:
    """Those that the document names."""
    ops = [op for key in ("graph", "before") if key in content for op in content[key]["ops"]]
    names = {name for x in [*ops, *content.get("kernels", ())] for name in (*x["rules"], *x.get("by", ()))}
    found = {name: explanations(stages.settings.rules)[name] for name in sorted(names)}
    return [{"name": name, "words": x.words, "file": x.file, "line": x.line} for name, x in found.items()]


def document(stages: Stages, stage: str) -> Record:
    lines = _Lines()
    if stage in ("fused", "scheduled", "source"):
        graph = _Graph(stages.fused.computation, _in_loops(stages.fused))
        kernels = (_fused if stage == "fused" else _scheduled)(stages, graph)
        content: Record = {
            "graph": graph.record(lines),
            **kernels,
            "code": [code._asdict() for code in sources_of(stages)],
            "rules_fired": dict(sorted(stages.effort.rules_fired.items())),
            "stopped": stages.effort.stopped,
        }
    else:
        graph = _Graph(getattr(stages, stage))
        content = {"graph": graph.record(lines)}
    if stage == "differentiated":
        content["before"] = _before(stages, "traced", traced_fates(stages), lines)
    elif stage != "traced":
        found = fates(toposort(stages.differentiated.roots), graph.ids, stages.effort.changes, stages.settings.rules)
        content["before"] = _before(stages, "differentiated", found, lines)
    return {
        "format": "meganeura dump",
        "version": _VERSION,
        "stage": stage,
        "device": stages.settings.device.name,
        "lines": lines.records(),
        **content,
        "rules": _rules(stages, content),
    }
