"""A schedule with its kernels as source code: all that it takes to run a program, and no graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..ir import DType, Shape, Variable
from ..ir.kernel import Kernel
from ..ir.types import DTYPES
from ..schedule import Location, Plan, Region, Schedule


class Call(NamedTuple):
    code: int
    slots: tuple[Location, ...]


class Port(NamedTuple):
    region: Region
    shape: Shape
    dtype: DType

    def within(self, data: np.ndarray, start: int = 0) -> np.ndarray:
        """A typed view into bytes that are laid out like its chunk from `start` on."""
        _, offset, nbytes = self.region
        return data[offset - start :][:nbytes].view(DTYPES[self.dtype].storage).reshape(self.shape)


class Side(NamedTuple):
    """One device's share; see `Plan`."""

    codes: Sequence[Any]  # what the device's `emit` gave for each different kernel
    calls: Sequence[Call]
    packs: Sequence[range]
    chunks: Sequence[int]
    ports: int
    inputs: Mapping[int, Port]  # those that it reads, by their position in the call
    outputs: Mapping[str, Port]
    variables: Mapping[Variable, bool]  # and whether the program writes each


class Turn(NamedTuple):
    """See `Segment`."""

    side: int
    transfers: Sequence[tuple[Location, Location]]  # from the other side, to this one
    packs: range


class Image(NamedTuple):
    sides: Sequence[Side]
    turns: Sequence[Turn]


def _side(plan: Plan, codes: Mapping[Kernel, Any]) -> Side:
    computation = plan.computation
    numbers = {kernel: i for i, kernel in enumerate(codes)}
    written = {variable for group in computation.updates for variable in group}
    results, read = computation.outputs, {node for launch in plan.launches for node in launch.fused.reads}
    return Side(
        codes=list(codes.values()),
        calls=[Call(numbers[launch.kernel], launch.slots) for launch in plan.launches],
        packs=plan.packs,
        chunks=plan.chunks,
        ports=plan.ports,
        inputs={i: Port(plan.inputs[i], x.shape, x.dtype) for i, x in enumerate(computation.inputs) if x in read},
        outputs={name: Port(region, results[name].shape, results[name].dtype) for name, region in plan.outputs.items()},
        variables={variable: variable in written for variable in plan.variables},
    )


def image_of(schedule: Schedule, codes: Sequence[Mapping[Kernel, Any]]) -> Image:
    turns = [Turn(side, [transfer[1:] for transfer in moved], packs) for side, moved, packs in schedule.segments]
    return Image(list(map(_side, schedule.plans, codes)), turns)
