"""Each stage as a list of entries, and those as text or Graphviz."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..backends import Device
from ..egraph import KernelGraph
from ..errors import UsageError
from ..ir import Computation, Node, Variable, toposort
from ..ir.kernel import Fused, Value
from ..schedule import Region, Schedule
from .stages import Stages

_STAGES = ("traced", "differentiated", "simplified", "fused", "scheduled", "source")


class Entry(NamedTuple):
    """A node or a kernel: what it defines and reads, its heading, and the lines under it."""

    defines: list[str]
    reads: list[str]
    heading: str
    body: tuple[str, ...] = ()
    source: str = ""
    kind: str = "op"


class _Names:
    """Numbers the tensors, and lists those that come from outside. Users' names appear only in quotes."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.entries: list[Entry] = []
        self._names: dict[Node, str] = {}

    def variable(self, variable: Variable) -> str:
        name = self.computation.names.get(variable)
        return variable.kind if name is None else f"{variable.kind} {name!r}"

    def __call__(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = name = f"%{len(self._names)}"
            if node.op in ("input", "state"):
                given = node.attrs[0]
                what = (
                    self.variable(given)
                    if node.op == "state"
                    else f"input {given!r}"
                    if isinstance(given, str)
                    else given
                )
                self.entries.append(Entry([name], [], f"{name}: {node.type} = {what}", kind="given"))
        return self._names[node]

    def finish(self, outputs: Mapping[str, Node], updates: Mapping[Variable, Node]) -> list[Entry]:
        results = [(f"output {name!r}", node) for name, node in outputs.items()]
        for what, node in [*results, *((f"update {self.variable(v)}", node) for v, node in updates.items())]:
            name = self(node)
            self.entries.append(Entry([], [name], f"{what} = {name}", kind="result"))
        return self.entries


def _place(source: str) -> str:
    return repr(os.path.basename(source))[1:-1]


def list_graph(computation: Computation) -> list[Entry]:
    name = _Names(computation)
    for node in toposort(computation.roots):
        result, reads = name(node), [name(child) for child in node.inputs]
        if node.op not in ("input", "state"):
            attrs = {"const": node.attrs[:1], "reshape": (), "broadcast": (), "random_key": ()}.get(node.op, node.attrs)
            heading = f"{result}: {node.type} = {node.op}({', '.join([*reads, *map(str, attrs)])})"
            name.entries.append(Entry([result], reads, heading, source=_place(node.source)))
    return name.finish(computation.outputs, {v: node for group in computation.updates for v, node in group.items()})


def _expression(value: Value, operands: list[str]) -> str:
    op, attrs = value.op, value.attrs
    if op == "view":
        shape, strides, offset = attrs[0]
        operands = [
            *operands,
            f"shape={list(shape)}",
            f"strides={list(strides)}",
            *[f"offset={offset}"][: bool(offset)],
        ]
    elif op == "reduce":
        op, operands = attrs[0].kind, [*operands, f"over={attrs[0].length}"]
    elif op == "matmul":
        operands = [operand + ".T" * flipped for operand, flipped in zip(operands, attrs[0][4:])]
        operands.append("×".join(map(str, attrs[0][(attrs[0].batch == 1) : 4])))
    elif op == "sweep":
        op = f"scan_{attrs[0].part}"
        operands = [*operands, *(option for option in ("softplus", "gated") if getattr(attrs[0], option))]
    elif op in ("flash", "scatter"):
        op = f"attention_{attrs[0].part}" if op == "flash" else f"scatter_{attrs[0].mode}"
    return f"{op}({', '.join(operands)})"


def _kernel(fused: Fused, name: _Names) -> Entry:
    reads, writes = [name(node) for node in fused.reads], [name(node) for node in fused.writes]
    texts: list[str] = []
    body: list[str] = []
    for value in fused.kernel.values:
        if value.op in ("load", "const"):
            texts.append(reads[value.attrs[0]] if value.op == "load" else _short(value.attrs[0]))
        else:
            texts.append(f"v{len(body)}")
            body.append(f"{texts[-1]} = {_expression(value, [texts[arg] for arg in value.args])}")
    body += [f"{result} = {texts[value]}" for result, (value, _) in zip(writes, fused.kernel.stores)]
    results = ", ".join(f"{result}: {node.type}" for result, node in zip(writes, fused.writes))
    heading = f"{results} = {fused.kernel.archetype} kernel({', '.join(reads)})"
    return Entry(writes, reads, heading, tuple(body), _place(fused.writes[0].source), fused.kernel.archetype)


def _short(number: str) -> str:
    return f"{float(number):.7g}" if "." in number else number


def list_kernels(graph: KernelGraph) -> list[Entry]:
    name = _Names(graph.computation)
    for fused in graph.kernels:
        name.entries.append(_kernel(fused, name))
    return name.finish(graph.outputs, graph.updates)


def list_schedule(schedule: Schedule) -> list[Entry]:
    """The transfers and kernels in the order of running; each kernel with its number in the source, and its results."""
    name, numbers = _Names(schedule.plans[0].computation), schedule.kernel_numbers()
    for side, transfers, packs in schedule.segments:
        for node, _, _ in transfers:
            heading = f"transfer {name(node)} to the {('GPU', 'CPU')[side]}: {node.nbytes:,} bytes"
            name.entries.append(Entry([], [name(node)], heading, kind="transfer"))
        plan = schedule.plans[side]
        for launch in (plan.launches[i] for pack in packs for i in plan.packs[pack]):
            entry = _kernel(launch.fused, name)
            body = [f"kernel{numbers[side, launch.kernel]}{', on the CPU' * side}"]
            for result, (_, slot) in zip(entry.defines, launch.kernel.stores):
                place = launch.slots[slot]
                at = f"chunk {place.chunk} + {place.offset}" if isinstance(place, Region) else name.variable(place)
                body.append(f"{result} in {at}{', in place' * (slot < len(entry.reads))}")
            name.entries.append(entry._replace(body=tuple(body)))
    return name.entries


def source(schedule: Schedule, devices: Sequence[Device[Any]]) -> str:
    return "\n\n".join(
        f"// kernel{i}: {kernel.archetype}\n{devices[side].source(kernel, f'kernel{i}')}"
        for (side, kernel), i in schedule.kernel_numbers().items()
    )


def as_text(entries: list[Entry]) -> str:
    lines = []
    for entry in entries:
        lines += [entry.heading + (f"  # {entry.source}" if entry.source else ""), *(f"    {x}" for x in entry.body)]
    return "\n".join(lines)


_COLOURS = {"given": "#eeeeee", "result": "#d5f0d5", "matmul": "#ffe0b8", "attention": "#f3d1f4", "map": "#dbe9ff"}


def as_dot(entries: list[Entry]) -> str:
    def escaped(line: str) -> str:
        return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + "\\l"

    lines = ["digraph {", '  node [shape=box, style="filled,rounded", fontname="monospace", fontsize=10];']
    definers = {name: i for i, entry in enumerate(entries) for name in entry.defines}
    for i, entry in enumerate(entries):
        label = "".join(map(escaped, [entry.heading, *entry.body]))
        lines.append(f'  n{i} [label="{label}", fillcolor="{_COLOURS.get(entry.kind, "#fff8d6")}"];')
        lines += [f"  n{j} -> n{i};" for j in dict.fromkeys(definers[name] for name in entry.reads)]
    return "\n".join([*lines, "}"])


FORMATS: dict[str, Callable[[list[Entry]], str]] = {"text": as_text, "dot": as_dot}


def dump(stages: Stages, format: str, stage: str) -> str:
    if stage not in _STAGES:
        raise UsageError(f"unknown stage {stage!r}: the stages are {', '.join(_STAGES)}")
    if format not in FORMATS:
        raise UsageError(f"unknown format {format!r}: the formats are {', '.join(FORMATS)}")
    if stage == "source":
        if format != "text" or not isinstance(stages.settings.device, Device):
            raise UsageError('the stage "source" is text, and exists only on a device that compiles kernels')
        return source(stages.scheduled, stages.devices)
    listing: Any = {"fused": list_kernels, "scheduled": list_schedule}.get(stage, list_graph)
    return FORMATS[format](listing(getattr(stages, stage)))
