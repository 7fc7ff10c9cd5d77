"""Runs a program whose segments take turns on the GPU and the CPU."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..schedule import Schedule
from .device import Executable


class Split:
    """Stands in for an `Executable`."""

    def __init__(self, schedule: Schedule, sides: Sequence[Executable]) -> None:
        self._schedule, self._sides = schedule, sides
        self.scratch_bytes = sum(side.scratch_bytes for side in sides)

    def run(self, inputs: Sequence[np.ndarray]) -> None:
        for side in self._sides:
            side.prepare(inputs)
        for segment in self._schedule.segments:
            here, there = self._sides[segment.side], self._sides[1 - segment.side]
            arrived = there.device.read_all([there.locate(transfer.source) for transfer in segment.transfers])
            for transfer, data in zip(segment.transfers, arrived):
                memory, offset, _ = here.locate(transfer.destination)
                memory.write(offset, data)
            here.launch(segment.launches)

    def read(self, name: str) -> np.ndarray:
        return next(side for side in self._sides if name in side.plan.outputs).read(name)
