"""Cuts a GPU program where parts of it run on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..egraph import KernelGraph
from ..ir import Node
from ..ir.kernel import Fused
from ..ops.core import HANDOVER

MAIN, HOST = 0, 1  # the program's own device, and the CPU beside it


class PhaseDraft(NamedTuple):
    """A phase before its tensors have addresses."""

    device: int
    arrivals: list[Node]
    packs: list[list[Fused]]


def host_kernels(graph: KernelGraph) -> set[Node]:
    """The results of the kernels that run on the CPU: scans that walk through time, updates of the variables that
    live there, and whatever reads their results before those are handed over."""
    resident = graph.computation.on_cpu
    results = {node for variable, node in graph.updates.items() if variable in resident}
    for fused in graph.kernels:
        walks = fused.writes[0].op.archetype == "scan" and fused.writes[0].attrs[0].part in ("forward", "backward")
        moment = any(x.reads("buffer") and x.variable in resident for x in fused.reads)
        follows = any(node in results and node.op is not HANDOVER for node in fused.reads)
        if walks or moment or follows or not results.isdisjoint(fused.writes):
            results.update(fused.writes)
    return results


def cut(kernels: Sequence[Fused], device_of: dict[Node, int]) -> list[PhaseDraft]:
    """`device_of` says where each kernel's results and each updated variable are. Anything else is on both devices."""
    drafts: list[PhaseDraft] = []
    moved: set[Node] = set()
    for fused in kernels:
        device = device_of[fused.writes[0]]
        if not drafts or drafts[-1].device != device:
            drafts.append(PhaseDraft(device, [], []))
        arrivals = [x for x in fused.reads if device_of.get(x, device) != device and x not in moved]
        moved.update(arrivals)
        drafts[-1].arrivals.extend(arrivals)
        drafts[-1].packs.append([fused])
    return drafts
