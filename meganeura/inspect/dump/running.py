"""What a schedule runs: its packs in order, and the code of its different kernels."""

from __future__ import annotations

from typing import NamedTuple

from ...pipeline.stages import Stages
from ...runtime import Device
from ...schedule import Launch, Schedule, Transfer


class Pack(NamedTuple):
    side: int
    transfers: tuple[Transfer, ...]  # these come first
    launches: list[Launch]


class Code(NamedTuple):
    name: str
    archetype: str
    text: str | None  # None on a device that compiles nothing


def packs_of(schedule: Schedule) -> list[Pack]:
    packs = []
    for side, transfers, numbers in schedule.segments:
        plan = schedule.plans[side]
        for i in numbers:
            packs.append(Pack(side, transfers if i == numbers[0] else (), [plan.launches[j] for j in plan.packs[i]]))
    return packs


def sources_of(stages: Stages) -> list[Code]:
    codes = []
    for (side, kernel), i in stages.scheduled.kernel_numbers().items():
        device, name = stages.devices[side], f"kernel{i}"
        codes.append(
            Code(
                name,
                kernel.archetype,
                device.source(stages.codes[side][kernel], name) if isinstance(device, Device) else None,
            )
        )
    return codes
