"""Puts the scheduler's steps together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..egraph import KernelGraph
from ..errors import UsageError
from ..ir import Node, Target
from ..ir.kernel import Fused
from .allocate import allocate, with_homes
from .order import order_kernels
from .packing import pack
from .placement import HOST, MAIN, cut, host_kernels
from .plan import Phase, Schedule
from .recompute import Recomputation

_FIXED = "parameters, buffers, moments and inputs"


def _planned(
    graph: KernelGraph, ordered: Sequence[Fused], targets: Sequence[Target], packed: bool, tight: bool, lasting: bool
) -> Schedule:
    on_host = host_kernels(replace(graph, kernels=tuple(ordered))) if len(targets) > 1 else set()
    kernels, homes = with_homes(graph, ordered)
    device_of: dict[Node, int] = {}
    computed = set(graph.updates.values())
    for fused in kernels:
        final_copy = fused.writes[0] in homes and fused.writes[0] not in computed
        device = device_of[fused.reads[0]] if final_copy else HOST if fused.writes[0] in on_host else MAIN
        device_of |= dict.fromkeys(fused.writes, device)
    # A variable lives where it is updated.
    home_device = {variable: device_of[node] for node, variable in homes.items()}
    states = (x for fused in kernels for x in fused.reads if x.variable in home_device)
    drafts = cut(kernels, device_of | {x: home_device[x.attrs[0]] for x in states})
    if packed:
        drafts = [x._replace(packs=pack([k for [k] in x.packs], homes, targets[x.device])) for x in drafts]

    devices = range(1 + bool(on_host))
    plans, where = zip(*(allocate(graph, drafts, device, homes, targets[device], tight, lasting) for device in devices))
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
    ordered = order_kernels(graph, host_kernels(graph) if len(targets) > 1 else set())
    planned = _planned(graph, ordered, targets, packed, tight=False, lasting=lasting)
    if memory_limit is None:
        return planned
    fixed = sum(x.nbytes for plan in planned.plans for x in plan.variables)
    fixed += len(planned.plans) * sum(x.nbytes for x in graph.computation.inputs)
    if fixed > memory_limit:
        raise UsageError(f"memory_limit is {memory_limit:,} bytes, but the {_FIXED} alone take {fixed:,}")
    recomputation, least = Recomputation(ordered, graph, targets[0]), planned.nbytes
    # Gaps in the arena and packing add to the peak, so each try is measured.
    while (excess := planned.nbytes + reserved - memory_limit) > 0:
        if not recomputation.lower_by(excess):
            if not packed:
                raise UsageError(
                    f"memory_limit is {memory_limit:,} bytes, but the smallest plan found takes {least + reserved:,}, "
                    f"of which {fixed:,} are {_FIXED}; raise it or use a smaller batch"
                )
            packed = False
        planned = _planned(graph, recomputation.kernels, targets, packed, tight=True, lasting=lasting)
        least = min(least, planned.nbytes)
    return planned
