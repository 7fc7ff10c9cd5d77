"""The way from a computation to something that runs."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..autodiff import differentiate
from ..backends import Device, Executable, Interpreted, Interpreter, open_device
from ..egraph import fuse, partition, simplify, unfused
from ..errors import UsageError
from ..ir import Computation
from ..ops.core import integer
from ..ops.lowering import lower
from ..schedule import Plan, schedule
from . import dump
from .report import Report

_STAGES = ("traced", "differentiated", "simplified", "fused", "scheduled", "source")


@dataclass(frozen=True)
class Settings:
    device: Device[Any] | Interpreter
    optimize: bool
    seed: int

    @staticmethod
    def of(device: str, optimize: bool, on_cpu: Any, seed: int) -> Settings:
        if on_cpu:
            raise UsageError(f"on_cpu={on_cpu!r} is not supported: a program runs on one device")
        opened = open_device(device)
        return Settings(opened, optimize and isinstance(opened, Device), integer("compile", "seed", seed) % 2**63)


class Compiled:
    """One computation at one set of shapes: every stage of it, and its executable."""

    def __init__(self, traced: Computation, whole: Computation, settings: Settings) -> None:
        self._settings = settings
        self._rules_fired: Counter[str] = Counter()
        self._optimize_seconds = 0.0
        self._graphs = {"traced": traced, "differentiated": differentiate(whole)}
        device = settings.device
        self.executable: Executable | Interpreted = (
            device.load(self.plan)
            if isinstance(device, Device)
            else Interpreted(device, self._graphs["differentiated"])
        )

    @cached_property
    def plan(self) -> Plan:
        """An interpreter needs none, and makes it only for a dump or a report."""
        target, computation = self._settings.device.target, lower(self._graphs["differentiated"])
        if self._settings.optimize:
            start = time.perf_counter()
            computation, simplifications = simplify(computation)
            kernels, fusions = fuse(partition(computation, target), target)
            self._rules_fired, self._optimize_seconds = simplifications + fusions, time.perf_counter() - start
        else:
            kernels = unfused(partition(computation, target))
        self._graphs["simplified"], self._kernels = computation, kernels
        return schedule(kernels, target)

    @property
    def report(self) -> Report:
        plan = self.plan
        return Report(
            device=self._settings.device.name,
            ops=dump.count_ops(self._graphs["differentiated"]),
            dispatches=len(plan.launches),
            kernels=len({launch.kernel for launch in plan.launches}),
            peak_bytes=sum(plan.chunks) + sum(v.nbytes for v in plan.variables) + self.executable.scratch_bytes,
            optimize_seconds=self._optimize_seconds,
            rules_fired=dict(sorted(self._rules_fired.items())),
        )

    def dump(self, format: str, stage: str) -> str:
        if stage not in _STAGES:
            raise UsageError(f"unknown stage {stage!r}: the stages are {', '.join(_STAGES)}")
        if format not in dump.FORMATS:
            raise UsageError(f"unknown format {format!r}: the formats are {', '.join(dump.FORMATS)}")
        plan, device = self.plan, self._settings.device
        if stage == "source":
            if format != "text" or not isinstance(device, Device):
                raise UsageError('the stage "source" is text, and exists only on a device that compiles kernels')
            return dump.source(plan, device)
        if stage == "fused":
            return dump.FORMATS[format](dump.list_kernels(self._kernels))
        return dump.FORMATS[format](
            dump.list_plan(plan) if stage == "scheduled" else dump.list_graph(self._graphs[stage])
        )


class Inspectable:
    """`dump` and `report`, for the shapes last run."""

    _last: Compiled | None = None

    def _latest(self) -> Compiled:
        if self._last is None:
            raise UsageError("nothing is compiled yet, because the shapes come from the first call; make one first")
        return self._last

    @property
    def report(self) -> Report:
        """What the compiler made of the program. It prints as a table."""
        return self._latest().report

    def dump(self, format: str = "text", stage: str = "fused") -> str:
        """The program as "text" or as Graphviz "dot".

        The stages are "traced", "differentiated", "simplified", "fused", "scheduled" and "source".
        """
        return self._latest().dump(format, stage)
