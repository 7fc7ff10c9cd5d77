"""A program's image, from the cache or through the stages, and several images within one limit on memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import UsageError
from ..ir import toposort
from ..runtime import Device, Footprint, Image, image_of
from .cache import Entry
from .stages import Stages


def figures_of(stages: Stages) -> dict[str, Any]:
    """The part of a report that only the stages know."""
    plans, segments = stages.scheduled
    moved = [transfer.node.nbytes for segment in segments for transfer in segment.transfers]
    return {
        "ops": sum(bool(node.inputs) and not node.op.view for node in toposort(stages.differentiated.roots)),
        "launches": sum(len(plan.launches) for plan in plans),
        "kernels": sum(len({launch.kernel for launch in plan.launches}) for plan in plans),
        "on_cpu": dict(stages.on_cpu),
        "transfers": len(moved),
        "transfer_bytes": sum(moved),
        "optimize_seconds": stages.effort.seconds,
        "rules_fired": dict(sorted(stages.effort.rules_fired.items())),
        "stopped": dict(stages.effort.stopped),
    }


class Planned(NamedTuple):
    stages: Stages
    image: Image
    devices: Sequence[Device[Any]]
    figures: dict[str, Any]
    cached: bool

    @staticmethod
    def of(stages: Stages) -> Planned:
        entry = Entry(stages)
        if found := entry.load():
            return Planned(stages, *found, cached=True)
        made = image_of(stages.scheduled, stages.codes), stages.devices, figures_of(stages)
        if stages.effort.repeatable:
            entry.store(*made)
        return Planned(stages, *made, cached=False)

    @property
    def footprint(self) -> Footprint:
        return Footprint.of(self.image, self.devices)


def within(limit: int, plans: Sequence[Planned]) -> list[Planned]:
    """Plans the largest arena again until all fit together. One program's variables leave less for another's arena."""
    plans, footprints = list(plans), [plan.footprint for plan in plans]
    while (excess := Footprint.shared(footprints).nbytes() - limit) > 0:
        i = max(range(len(plans)), key=lambda i: footprints[i].arena_bytes)
        reserved = limit - footprints[i].nbytes() + excess
        try:
            plans[i] = Planned.of(plans[i].stages.leaving(reserved))
        except UsageError as error:
            raise UsageError(f"{error} (the other shapes and programs take {reserved:,} of those bytes)") from None
        footprints[i] = plans[i].footprint
    return plans
