"""Puts the scheduler's steps together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..egraph import KernelGraph
from ..errors import UsageError
from ..ir import Target
from .allocate import allocate, find_homes
from .order import order_kernels
from .packing import pack
from .phases import cut, host_kernels
from .plan import Phase, Schedule
from .recompute import Recomputation
from .slabs import slab_by_slab

_FIXED = "parameters, buffers, moments and inputs"


def _planned(graph: KernelGraph, targets: Sequence[Target], packed: bool, lasting: bool) -> Schedule:
    copies, homes = find_homes(graph)
    drafts = cut(graph, copies, homes)
    if packed:
        drafts = [x._replace(packs=pack([k for [k] in x.packs], homes, targets[x.device])) for x in drafts]

    devices = range(1 + any(draft.device for draft in drafts))
    plans, where = zip(*(allocate(graph, drafts, device, homes, targets[device], lasting) for device in devices))
    phases, done = [], [0, 0]
    for device, arrivals, packs in drafts:
        transfers = [(where[1 - device][node], where[device][node]) for node in arrivals]
        phases.append(Phase(device, transfers, range(done[device], done[device] + len(packs)), arrivals))
        done[device] += len(packs)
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
    recomputation, least = Recomputation(graph, targets[0]), planned.nbytes
    # Gaps in the arena and packing add to the peak, so each try is measured.
    while (excess := planned.nbytes + reserved - memory_limit) > 0:
        if not recomputation.lower_by(excess):
            if not packed:
                raise UsageError(
                    f"memory_limit is {memory_limit:,} bytes, but the smallest plan found takes {least + reserved:,}, "
                    f"of which {fixed:,} are {_FIXED}; raise it or use a smaller batch"
                )
            packed = False
        planned = _planned(recomputation.graph, targets, packed, lasting)
        least = min(least, planned.nbytes)
    return planned
