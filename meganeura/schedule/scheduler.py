"""Puts the scheduler's steps together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from ..egraph import KernelGraph, Outer, body_of, outer_tensors
from ..errors import UsageError
from ..ir import Target
from ..ir.kernel import Fused
from ..passes.loops import Body
from .allocate import allocate, find_homes
from .order import order_kernels, order_of_step
from .packing import pack
from .phases import LoopDraft, cut, host_kernels, pack_count
from .plan import Phase, Schedule
from .recompute import Recomputation
from .slabs import slab_by_slab

_FIXED = "parameters, buffers, moments and inputs"


def _with_loops(
    packs: Sequence[list[Fused]], graph: KernelGraph, target: Target, packed: bool, outer: Outer
) -> list[Any]:
    """The packs with their loops scheduled. `outer` gives the tensor that a variable of a loop's body stands for."""

    def body_packs(part: KernelGraph, body: Body, loop: Fused) -> list[Any]:
        part = replace(part, kernels=tuple(order_of_step(part)))
        copies, homes = find_homes(part)
        kernels = [*part.kernels, *copies]
        own = pack(kernels, homes, target) if packed else [[x] for x in kernels]
        return _with_loops(own, part, target, packed, outer_tensors(body, loop, homes))

    found: list[Any] = []
    for kernels in packs:
        own = [x.renamed(outer) for x in kernels]
        if body := body_of(kernels[0]):
            found.append(LoopDraft(own[0], body.length, *(body_packs(x, body, own[0]) for x in graph.bodies[body])))
        else:
            found.append(own)
    return found


def _planned(graph: KernelGraph, targets: Sequence[Target], packed: bool, lasting: bool) -> Schedule:
    copies, homes = find_homes(graph)
    drafts = cut(graph, copies, homes)
    if packed:
        drafts = [x._replace(packs=pack([k for [k] in x.packs], homes, targets[x.device])) for x in drafts]
    if graph.bodies:
        drafts = [x._replace(packs=_with_loops(x.packs, graph, targets[x.device], packed, lambda x: x)) for x in drafts]

    devices = range(1 + any(draft.device for draft in drafts))
    plans, where = zip(*(allocate(graph, drafts, device, homes, targets[device], lasting) for device in devices))
    phases, done = [], [0, 0]
    for device, arrivals, packs in drafts:
        transfers = [(where[1 - device][node], where[device][node]) for node in arrivals]
        phases.append(Phase(device, transfers, range(done[device], done[device] + pack_count(packs)), arrivals))
        done[device] += pack_count(packs)
    return Schedule(graph.computation, plans, phases)


def schedule(
    graph: KernelGraph,
    targets: Sequence[Target],
    packed: bool,
    memory_limit: int | None = None,
    reserved: int = 0,
    lasting: bool = False,
) -> Schedule:
    """A second target is the CPU, if parts of a GPU program run there. `reserved` bytes count toward the limit.

    `lasting` keeps inputs and outputs apart from the other tensors.
    """
    graph = replace(graph, kernels=slab_by_slab(graph.kernels))
    graph = replace(graph, kernels=tuple(order_kernels(graph, host_kernels(graph))))
    planned = _planned(graph, targets, packed, lasting)
    if memory_limit is None:
        return planned
    fixed = sum(x.nbytes for plan in planned.plans for x in plan.variables)
    fixed += len(planned.plans) * sum(x.nbytes for x in graph.computation.inputs)
    if fixed > memory_limit:
        raise UsageError(f"memory_limit is {memory_limit:,} bytes, but the {_FIXED} alone take {fixed:,}")
    recomputation, room, sizes = Recomputation(graph, targets[0]), memory_limit - reserved, [planned.nbytes]
    # Gaps in the arena and packing add to the peak, so each try is measured.
    while planned.nbytes > room and recomputation.lower_by(planned.nbytes - room):
        planned = _planned(recomputation.graph, targets, packed, lasting)
    if planned.nbytes <= room:
        return planned
    # These tries are the same under every limit, so the size that the error names can be had.
    for packing, order in product(dict.fromkeys([packed, False]), recomputation.best_orders()):
        if (planned := _planned(order, targets, packing, lasting)).nbytes <= room:
            return planned
        sizes.append(planned.nbytes)
    raise UsageError(
        f"memory_limit is {memory_limit:,} bytes, but the smallest plan found takes {min(sizes) + reserved:,}, "
        f"of which {fixed:,} are {_FIXED}; raise it or use a smaller batch"
    )
