"""A plan: everything that a call does, with nothing left to allocate or decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..egraph import KernelGraph
from ..errors import DeviceError
from ..ir import Computation, Node, Target, Variable
from ..ir.kernel import Fused, Kernel, Value
from ..ir.shapes import ELEMENTWISE
from .memory import Arena, Region
from .order import order_kernels
from .placement import HOST, MAIN, Run, cut, host_kernels

Location = Region | Variable


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    slots: tuple[Location, ...]
    fused: Fused  # the tensors of the graph that it reads and writes


@dataclass(frozen=True)
class Plan:
    """One device's share of a call."""

    computation: Computation
    launches: tuple[Launch, ...]
    chunks: tuple[int, ...]  # the arena's sizes in bytes
    inputs: tuple[Region, ...]  # side by side at the start of the arena, so one upload carries them
    outputs: Mapping[str, Region]
    variables: tuple[Variable, ...]


class Transfer(NamedTuple):
    node: Node
    source: Location  # on the other side
    destination: Location


class Segment(NamedTuple):
    side: int  # which plan
    transfers: tuple[Transfer, ...]  # these come first
    launches: range


class Schedule(NamedTuple):
    """Normally one plan and one segment. With parts of a GPU program on the CPU, the second plan is the CPU's."""

    plans: tuple[Plan, ...]
    segments: tuple[Segment, ...]


def _overwritable(kernel: Kernel) -> set[int]:
    """The slots that the kernel reads only at the element that it is about to write."""
    if kernel.archetype not in ("map", "scatter"):
        return set()
    elsewhere: set[int] = set()
    for i, value in reversed(list(enumerate(kernel.values))):
        if i in elsewhere or value.op not in ELEMENTWISE:
            elsewhere.update(value.args[1:] if value.op == "scatter" else value.args)
    return {value.attrs[0] for i, value in enumerate(kernel.values) if value.op == "load" and i not in elsewhere}


def _launch(fused: Fused, where: Mapping[Node, Location]) -> Launch:
    """A result that overwrites an operand shares its slot, so the slots of a kernel never overlap."""
    slots, stores = [where[node] for node in fused.reads], []
    dtypes = [node.dtype for node in fused.reads]
    for (value, _), node in zip(fused.kernel.stores, fused.writes):
        if where[node] not in slots:
            slots.append(where[node])
            dtypes.append(node.dtype)
        stores.append((value, slots.index(where[node])))
    return Launch(replace(fused.kernel, stores=tuple(stores), slots=tuple(dtypes)), tuple(slots), fused)


def _copy(source: Node) -> Fused:
    kernel = Kernel((Value("load", (), (0,), source.dtype, source.size),), ((0, 1),), (source.dtype,) * 2)
    return Fused(kernel, (source,), (replace(source),))


def _with_homes(graph: KernelGraph, kernels: Sequence[Fused]) -> tuple[list[Fused], dict[Node, Location]]:
    """Writes each new value straight into its variable if the old one is done with; otherwise copies it at the end."""
    last_read = {
        x.attrs[0]: (i, slot) for i, k in enumerate(kernels) for slot, x in enumerate(k.reads) if x.op == "state"
    }
    writer = {node: i for i, kernel in enumerate(kernels) for node in kernel.writes}
    outputs = set(graph.outputs.values())
    homes: dict[Node, Location] = {}
    copies = []
    for variable, node in graph.updates.items():
        read, slot = last_read.get(variable, (-1, 0))
        safe = read < writer[node] or (read == writer[node] and slot in _overwritable(kernels[read].kernel))
        if not safe or node in homes or node in outputs:
            copies.append(_copy(node))
            node = copies[-1].writes[0]
        homes[node] = variable
    return [*kernels, *copies], homes


def _check_size(node: Node, computation: Computation, target: Target) -> None:
    if node.nbytes > target.max_bytes:
        name = computation.names.get(node.attrs[0]) if node.op == "state" else node.op == "input" and node.attrs[0]
        what = repr(name) if name else f"the result of {node.op} (at {node.source})"
        raise DeviceError(
            f"{what}, {node.type}, takes {node.nbytes:,} bytes, but this device binds at most {target.max_bytes:,} "
            'to a kernel; use a smaller batch or device="cpu"'
        )


def _allocate(
    graph: KernelGraph, runs: Sequence[Run], side: int, homes: Mapping[Node, Location], target: Target
) -> tuple[Plan, dict[Node, Location]]:
    """One side's plan, and where its tensors are."""
    computation = graph.computation
    # What each step reads and writes here, and which of its reads it may overwrite. A transfer is half a step.
    steps: list[tuple[Sequence[Node], Sequence[Node], set[int]]] = []
    for run in runs:
        steps.append(((), run.arrivals, set()) if run.side == side else (run.arrivals, (), set()))
        steps += [(k.reads, k.writes, _overwritable(k.kernel)) for k in run.kernels if run.side == side]
    written = {node for _, writes, _ in steps for node in writes}
    made = (node for run in runs if run.side == side for fused in run.kernels for node in fused.writes)
    where = {node: homes[node] for node in made if node in homes}
    where |= {x: x.attrs[0] for reads, _, _ in steps for x in reads if x.op == "state" and x not in written}
    for node in (*computation.inputs, *(x for reads, writes, _ in steps for x in (*reads, *writes))):
        _check_size(node, computation, target)

    arena = Arena(target)
    inputs = tuple(arena.take(node.nbytes) for node in computation.inputs)
    where.update(zip(computation.inputs, inputs))
    lasting = {*where, *graph.outputs.values()}
    unread = Counter(node for reads, _, _ in steps for node in reads)
    for reads, writes, overwritable in steps:
        unread.subtract(reads)
        dying = {slot: node for slot, node in enumerate(reads) if not unread[node] and node not in lasting}
        reusable = sorted(dying.keys() & overwritable)
        for node in writes:
            if node not in where:
                slot = next((slot for slot in reusable if slot in dying and dying[slot].dtype == node.dtype), None)
                where[node] = arena.take(node.nbytes) if slot is None else where[dying.pop(slot)]
        for node in dying.values():
            arena.release(_region(where[node]))

    launches = tuple(_launch(fused, where) for run in runs if run.side == side for fused in run.kernels)
    outputs = {name: _region(where[node]) for name, node in graph.outputs.items() if node in where}
    variables = tuple(dict.fromkeys(place for place in where.values() if isinstance(place, Variable)))
    return Plan(computation, launches, tuple(arena.sizes), inputs, outputs, variables), where


def schedule(graph: KernelGraph, target: Target, host: Target | None = None) -> Schedule:
    """`host` describes the CPU, if parts of a GPU program run there."""
    on_host = host_kernels(graph) if host else set()
    kernels, homes = _with_homes(graph, order_kernels(graph, on_host))
    side_of: dict[Node, int] = {}
    computed = set(graph.updates.values())
    for fused in kernels:
        final_copy = fused.writes[0] in homes and fused.writes[0] not in computed
        side = side_of[fused.reads[0]] if final_copy else HOST if fused.writes[0] in on_host else MAIN
        side_of |= dict.fromkeys(fused.writes, side)
    # A variable lives where it is updated.
    home_side = {variable: side_of[node] for node, variable in homes.items()}
    states = (x for fused in kernels for x in fused.reads if x.op == "state" and x.attrs[0] in home_side)
    runs = cut(kernels, side_of | {x: home_side[x.attrs[0]] for x in states})

    targets = [target, host] if host and on_host else [target]
    plans, places = zip(*(_allocate(graph, runs, side, homes, limits) for side, limits in enumerate(targets)))
    segments, launched = [], [0, 0]
    for side, arrivals, run in runs:
        transfers = tuple(Transfer(node, places[1 - side][node], places[side][node]) for node in arrivals)
        segments.append(Segment(side, transfers, range(launched[side], launched[side] + len(run))))
        launched[side] += len(run)
    return Schedule(plans, tuple(segments))


def _region(location: Location) -> Region:
    assert isinstance(location, Region)
    return location
