"""An executable on its devices, which run its phases one after the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DeviceError, UsageError, amount
from ..ir import Variable
from ..ir.variable import HOST_SPACE
from ..process import lock, require_memory
from ..schedule import Phase
from .device import Timer
from .executable import Executable
from .workspace import Footprint, Pool, Workspace, chunks_of

_ADVICE = "use a smaller batch with accumulate, or set memory_limit"


class Timing(NamedTuple):
    """Of one dispatch."""

    device: int
    launches: Sequence[int]
    seconds: float


class LoadedExecutable:
    def __init__(self, executable: Executable, workspace: Workspace) -> None:
        self._workspace = workspace
        self._io_pool: Pool = "io" if any(plan.io_chunks for plan in executable.plans) else "arena"
        self.load(executable)

    def load(self, executable: Executable) -> None:
        """Another schedule of the same program may replace the first. The io pool keeps its contents."""
        footprint = Footprint.of(executable)
        with lock:
            together = self._workspace.footprint(footprint)
            growth = self._workspace.growth(footprint, HOST_SPACE)
        for plan, device in zip(executable.plans, executable.devices):
            if (nbytes := together.nbytes(device.space)) > device.capacity:
                # The system would grant it, and kill the process once it is used.
                raise DeviceError(
                    f"the program needs {amount(nbytes)}, but {device.name} has {amount(device.capacity)}; {_ADVICE}"
                )
            if device.space == HOST_SPACE:  # zeros take memory once they are written; other values only move
                blank = sum(x.nbytes for x, written in plan.variables.items() if written and x._blank)
                require_memory(growth + blank, "the program", _ADVICE)
        launchers = [device.load(plan) for device, plan in zip(executable.devices, executable.plans)]
        chunks = {x: list(chunks_of(x.plan, x.device)) for x in launchers}
        outputs = {name: (chunks[x][y.region.chunk], y) for x in launchers for name, y in x.plan.outputs.items()}
        with lock:
            self._bound, self.launchers, self.footprint, self._outputs = False, launchers, footprint, outputs
            self._phases, self._chunks = executable.phases, chunks
            self._workspace.admit(self)

    def unbind(self) -> None:
        self._bound = False
        for launcher in self.launchers:
            launcher.unbind()

    def _enter(self) -> None:
        self._workspace.enter(self, [launcher.device for launcher in self.launchers])
        if not self._bound:
            for launcher in self.launchers:
                launcher.bind([self._workspace.memories[x] for x in self._chunks[launcher]])
            self._bound = True

    def _transfer(self, phase: Phase) -> None:
        here, there = self.launchers[phase.device], self.launchers[1 - phase.device]
        arrived = there.device.read_all([there.locate(source) for source, _ in phase.transfers])
        for (_, destination), data in zip(phase.transfers, arrived):
            memory, offset, _ = here.locate(destination)
            memory.write(offset, data)

    def run(self, inputs: Sequence[Any]) -> None:
        """Copies the inputs and starts the program. It may return before the device is done."""
        with lock:
            if not (self._bound and self._workspace.is_as_left_by(self)):
                self._workspace.trim(io=self._io_pool == "io")
                self._enter()
            for launcher in self.launchers:
                launcher.upload(inputs)
                launcher.bring_variables()
            for phase in self._phases:
                if phase.transfers:
                    self._transfer(phase)
                self.launchers[phase.device].launch(phase.packs)

    def read(self, name: str) -> np.ndarray:
        """A copy of an output of the last run."""
        with lock:
            if not self._workspace.holds(self, self._io_pool):
                raise UsageError("the outputs of that call are gone, because a later call has taken their memory")
            chunk, tensor = self._outputs[name]
            return self._workspace.memories[chunk].read_tensor(tensor)

    def read_floats(self, variables: Sequence[Variable]) -> np.ndarray:
        """Variables that the program writes, end to end. It waits for each device once."""
        found: dict[Variable, np.ndarray] = {}
        for launcher in self.launchers:
            own = [variable for variable in variables if launcher.plan.variables.get(variable)]
            for variable in own:
                variable.bring_to(launcher.device.space, writing=False)
            found.update(zip(own, launcher.device.read_all([launcher.locate(variable) for variable in own])))
        return np.concatenate([found[variable] for variable in variables]).view(np.float32)

    def time(self, runs: int, packed: bool) -> list[list[Timing]]:
        """Runs the program on the last inputs, and then puts back its variables and outputs."""
        with lock:
            self._enter()
            variables = {v: v.read() for x in self.launchers for v, written in x.plan.variables.items() if written}
            ranges = [x.locate(tensor.region) for x in self.launchers for tensor in x.plan.outputs.values()]
            outputs = [memory.read(offset, nbytes) for memory, offset, nbytes in ranges]
            try:
                timers = [self._timer(phase, packed) for phase in self._phases]
                return [list(self._timings(timers)) for _ in range(runs)]
            finally:
                for variable, value in variables.items():
                    variable.write(value)
                for (memory, offset, _), data in zip(ranges, outputs):
                    memory.write(offset, data)

    def _timer(self, phase: Phase, packed: bool) -> Timer:
        launcher = self.launchers[phase.device]
        packs = [launcher.plan.packs[i] for i in phase.packs]
        return launcher.timer(packs if packed else [range(i, i + 1) for pack in packs for i in pack])

    def _timings(self, timers: Sequence[Timer]) -> Iterator[Timing]:
        for launcher in self.launchers:
            launcher.bring_variables()
        for phase, timer in zip(self._phases, timers):
            if phase.transfers:
                self._transfer(phase)
            counts = self.launchers[phase.device].plan.launch_repeats()
            for launches, seconds in timer():  # a loop's first step stands for all
                yield from [Timing(phase.device, launches, seconds)] * counts[launches[0]]
