"""A plan: everything that a call does, with nothing left to allocate or decide."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..ir import Computation, Node, Variable
from ..ir.kernel import Fused, Kernel
from .memory import Region

Location = Region | Variable


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    slots: tuple[Location, ...]
    fused: Fused  # the tensors of the graph that it reads and writes


@dataclass(frozen=True)
class Plan:
    """One device's share of a call."""

    computation: Computation
    launches: tuple[Launch, ...]
    packs: tuple[range, ...]  # the launches in order, cut into those that may run side by side
    chunks: tuple[int, ...]  # the arena's sizes in bytes
    ports: int  # how many of the first chunks hold only inputs and outputs
    inputs: tuple[Region, ...]  # side by side at the start of the arena, so one upload carries them
    outputs: Mapping[str, Region]
    variables: tuple[Variable, ...]

    @property
    def nbytes(self) -> int:
        return sum(self.chunks) + sum(variable.nbytes for variable in self.variables)


class Transfer(NamedTuple):
    node: Node
    source: Location  # on the other side
    destination: Location


class Segment(NamedTuple):
    side: int  # which plan
    transfers: tuple[Transfer, ...]  # these come first
    packs: range


class Schedule(NamedTuple):
    """Normally one plan and one segment. With parts of a GPU program on the CPU, the second plan is the CPU's."""

    plans: tuple[Plan, ...]
    segments: tuple[Segment, ...]

    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self.plans)

    def kernel_numbers(self) -> dict[tuple[int, Kernel], int]:
        """Numbers the different kernels of all sides, for dumps and profiles."""
        kernels = dict.fromkeys((side, x.kernel) for side, plan in enumerate(self.plans) for x in plan.launches)
        return {key: i for i, key in enumerate(kernels)}
