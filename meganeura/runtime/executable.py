"""A schedule with its kernels as source code: all that it takes to run a program, and no graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..ir.kernel import Kernel
from ..schedule import Phase, Plan, Schedule
from .device import CodeLaunch, Device


class Executable(NamedTuple):
    devices: Sequence[Device[Any]]
    plans: Sequence[Plan[CodeLaunch]]
    phases: Sequence[Phase]

    @staticmethod
    def of(schedule: Schedule, devices: Sequence[Device[Any]], codes: Sequence[Mapping[Kernel, Any]]) -> Executable:
        plans = [
            Plan([CodeLaunch(own[x.kernel], x.slots) for x in plan.launches], *plan[1:])
            for plan, own in zip(schedule.plans, codes)
        ]
        return Executable(devices, plans, [phase._replace(arrivals=()) for phase in schedule.phases])
