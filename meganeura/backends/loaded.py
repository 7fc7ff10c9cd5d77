"""An image on its devices. With parts of a GPU program on the CPU, the two take turns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import process
from ..ir import Variable
from .device import Device, Executable, Timer
from .image import Image, Turn


class Timing(NamedTuple):
    """Of one dispatch."""

    side: int
    calls: Sequence[int]
    seconds: float


class Loaded:
    def __init__(self, image: Image, devices: Sequence[Device[Any]], beside: Loaded | None = None) -> None:
        self.image = image
        self.sides: list[Executable] = [
            device.load(side, beside.sides if beside else ()) for device, side in zip(devices, image.sides)
        ]

    def _turns(self) -> Iterator[Turn]:
        """Each turn, once what it needs from the other side has arrived."""
        for side in self.sides:
            side.bring_variables()
        for turn in self.image.turns:
            if turn.transfers:
                here, there = self.sides[turn.side], self.sides[1 - turn.side]
                arrived = there.device.read_all([there.locate(source) for source, _ in turn.transfers])
                for (_, destination), data in zip(turn.transfers, arrived):
                    memory, offset, _ = here.locate(destination)
                    memory.write(offset, data)
            yield turn

    def run(self, inputs: Sequence[Any]) -> None:
        """Copies the inputs and starts the program. It may return before the device is done."""
        with process.turn:
            for side in self.sides:
                side.upload(inputs)
            for turn in self._turns():
                self.sides[turn.side].launch(turn.packs)

    def read(self, name: str) -> np.ndarray:
        return next(side for side in self.sides if name in side.side.outputs).read(name)

    def read_floats(self, variables: Sequence[Variable]) -> np.ndarray:
        """Variables that the program writes, end to end. It waits for each device once."""
        found: dict[Variable, np.ndarray] = {}
        for side in self.sides:
            own = [variable for variable in variables if side.side.variables.get(variable)]
            for variable in own:
                variable.bring_to(side.device.store, writing=False)
            found.update(zip(own, side.device.read_all([side.locate(variable) for variable in own])))
        return np.concatenate([found[variable] for variable in variables]).view(np.float32)

    def time(self, runs: int, packed: bool) -> list[list[Timing]]:
        """Runs the program on the last inputs, and then puts back its variables and outputs."""
        variables = {v: v.read() for side in self.image.sides for v, written in side.variables.items() if written}
        places = [side.locate(port.region) for side in self.sides for port in side.side.outputs.values()]
        outputs = [memory.read(offset, nbytes) for memory, offset, nbytes in places]
        try:
            timers = [self._timer(turn, packed) for turn in self.image.turns]
            return [
                [Timing(turn.side, *timing) for turn, timer in zip(self._turns(), timers) for timing in timer()]
                for _ in range(runs)
            ]
        finally:
            for variable, value in variables.items():
                variable.write(value)
            for (memory, offset, _), data in zip(places, outputs):
                memory.write(offset, data)

    def _timer(self, turn: Turn, packed: bool) -> Timer:
        packs = self.image.sides[turn.side].packs[turn.packs.start : turn.packs.stop]
        return self.sides[turn.side].timer(packs if packed else [range(i, i + 1) for pack in packs for i in pack])
