"""An image on its devices. With parts of a GPU program on the CPU, the two take turns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import process
from ..errors import DeviceError, UsageError
from ..ir import Variable
from .device import Device, Executable, Timer, typed
from .image import Image, Turn
from .workspace import Footprint, Use, Workspace, rooms_of


class Timing(NamedTuple):
    """Of one dispatch."""

    side: int
    calls: Sequence[int]
    seconds: float


class Loaded:
    def __init__(self, image: Image, devices: Sequence[Device[Any]], workspace: Workspace) -> None:
        self.devices, self._workspace = devices, workspace
        self._ports: Use = "ports" if any(side.ports for side in image.sides) else "arena"  # of inputs and outputs
        self.load(image)

    def load(self, image: Image) -> None:
        """Another plan of the same program may take the place of the first. Ports keep their contents."""
        footprint = Footprint.of(image, self.devices)
        with process.turn:
            together = self._workspace.footprint(footprint)
        for device in self.devices:
            if (nbytes := together.nbytes(device.store)) > device.capacity:
                # The system would grant it, and kill the process once it is used.
                raise DeviceError(
                    f"the program needs {nbytes:,} bytes, but {device.name} has {device.capacity:,}; use a smaller "
                    "batch with accumulate, or set memory_limit"
                )
        sides: list[Executable] = [device.load(side) for device, side in zip(self.devices, image.sides)]
        rooms = [list(rooms_of(x.side, x.device)) for x in sides]
        outputs = {
            name: (own[port.region.chunk], port)
            for side, own in zip(image.sides, rooms)
            for name, port in side.outputs.items()
        }
        with process.turn:
            self._bound, self.image, self.sides, self.footprint, self._outputs = False, image, sides, footprint, outputs
            self._workspace.admit(self)

    def unbind(self) -> None:
        self._bound = False
        for side in self.sides:
            side.unbind()

    def _enter(self) -> None:
        self._workspace.enter(self, self.devices)
        if not self._bound:
            for side in self.sides:
                side.bind([self._workspace.memories[room] for room in rooms_of(side.side, side.device)])
            self._bound = True

    def _turns(self) -> Iterator[Turn]:
        """Each turn, once what it needs from the other side has arrived."""
        for side in self.sides:
            side.bring_variables()
        for turn in self.image.turns:
            if turn.transfers:
                self._transfer(turn)
            yield turn

    def _transfer(self, turn: Turn) -> None:
        here, there = self.sides[turn.side], self.sides[1 - turn.side]
        arrived = there.device.read_all([there.locate(source) for source, _ in turn.transfers])
        for (_, destination), data in zip(turn.transfers, arrived):
            memory, offset, _ = here.locate(destination)
            memory.write(offset, data)

    def run(self, inputs: Sequence[Any]) -> None:
        """Copies the inputs and starts the program. It may return before the device is done."""
        with process.turn:
            if not (self._bound and self._workspace.is_as_left_by(self)):
                self._workspace.trim(ports=self._ports == "ports")
                self._enter()
            for side in self.sides:
                side.upload(inputs)
                side.bring_variables()
            for turn in self.image.turns:
                if turn.transfers:
                    self._transfer(turn)
                self.sides[turn.side].launch(turn.packs)

    def read(self, name: str) -> np.ndarray:
        """A copy of an output of the last run."""
        with process.turn:
            if not self._workspace.holds(self, self._ports):
                raise UsageError("the outputs of that call are gone, because a later call has taken their memory")
            room, ((_, offset, nbytes), shape, dtype) = self._outputs[name]
            return typed(self._workspace.memories[room].read(offset, nbytes), shape, dtype)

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
        with process.turn:
            self._enter()
            return self._time(runs, packed)

    def _time(self, runs: int, packed: bool) -> list[list[Timing]]:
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
