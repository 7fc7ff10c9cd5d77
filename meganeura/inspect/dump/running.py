"""The code of a schedule's different kernels."""

from __future__ import annotations

from typing import NamedTuple

from ...pipeline.stages import Stages
from ...runtime import Device


class Code(NamedTuple):
    name: str
    archetype: str
    text: str | None  # None on a device that compiles nothing


def sources_of(stages: Stages) -> list[Code]:
    codes = []
    for (number, kernel), i in stages.scheduled.kernel_numbers().items():
        device, name = stages.devices[number], f"kernel{i}"
        text = device.source(stages.codes[number][kernel], name) if isinstance(device, Device) else None
        codes.append(Code(name, kernel.archetype, text))
    return codes
