"""A plan: everything that a call does, with nothing left to allocate or decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..egraph import KernelGraph
from ..errors import DeviceError
from ..ir import Computation, Node, Target, Variable
from ..ir.kernel import Fused, Kernel, Value
from ..ir.shapes import ELEMENTWISE
from .memory import Arena, Region
from .order import order_kernels

Location = Region | Variable


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    slots: tuple[Location, ...]
    fused: Fused  # the tensors of the graph that it reads and writes


@dataclass(frozen=True)
class Plan:
    computation: Computation
    launches: tuple[Launch, ...]
    chunks: tuple[int, ...]  # the arena's sizes in bytes
    inputs: tuple[Region, ...]  # side by side at the start of the arena, so one upload carries them
    outputs: Mapping[str, Region]

    @property
    def variables(self) -> list[Variable]:
        slots = (slot for launch in self.launches for slot in launch.slots)
        return list(dict.fromkeys(slot for slot in slots if isinstance(slot, Variable)))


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
        name = (
            computation.names.get(node.attrs[0])
            if node.op == "state"
            else node.attrs[0]
            if node.op == "input"
            else None
        )
        what = repr(name) if name else f"the result of {node.op} (at {node.source})"
        raise DeviceError(
            f"{what}, {node.type}, takes {node.nbytes:,} bytes, but this device binds at most {target.max_bytes:,} "
            'to a kernel; use a smaller batch or device="cpu"'
        )


def schedule(graph: KernelGraph, target: Target) -> Plan:
    computation = graph.computation
    kernels, where = _with_homes(graph, order_kernels(graph))
    for node in (*computation.inputs, *(x for kernel in kernels for x in (*kernel.reads, *kernel.writes))):
        _check_size(node, computation, target)
        if node.op == "state":
            where[node] = node.attrs[0]

    arena = Arena(target)
    inputs = tuple(arena.take(node.nbytes) for node in computation.inputs)
    where.update(zip(computation.inputs, inputs))
    lasting = {*where, *graph.outputs.values()}
    unread = Counter(node for kernel in kernels for node in kernel.reads)
    for fused in kernels:
        unread.subtract(fused.reads)
        dying = {slot: node for slot, node in enumerate(fused.reads) if not unread[node] and node not in lasting}
        reusable = sorted(dying.keys() & _overwritable(fused.kernel))
        for node in fused.writes:
            if node not in where:
                slot = next((slot for slot in reusable if slot in dying and dying[slot].dtype == node.dtype), None)
                where[node] = arena.take(node.nbytes) if slot is None else where[dying.pop(slot)]
        for node in dying.values():
            arena.release(_region(where[node]))

    outputs = {name: _region(where[node]) for name, node in graph.outputs.items()}
    return Plan(computation, tuple(_launch(fused, where) for fused in kernels), tuple(arena.sizes), inputs, outputs)


def _region(location: Location) -> Region:
    assert isinstance(location, Region)
    return location
