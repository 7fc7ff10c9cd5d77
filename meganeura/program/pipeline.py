"""The way from a computation to something that runs."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..autodiff import differentiate
from ..backends import Cpu, Device, Executable, Interpreted, Interpreter, Split, open_device
from ..egraph import fuse, partition, simplify, unfused
from ..errors import DeviceError, UsageError
from ..ir import Computation
from ..ops.core import integer
from ..ops.lowering import lower
from ..schedule import Schedule, schedule
from . import dump
from .fallback import asked_parts, scan_fallback
from .marks import Resolved
from .report import Report

_STAGES = ("traced", "differentiated", "simplified", "fused", "scheduled", "source")


@dataclass(frozen=True)
class Settings:
    device: Device[Any] | Interpreter
    optimize: bool
    on_cpu: frozenset[str]
    seed: int

    @staticmethod
    def of(device: str, optimize: bool, on_cpu: Any, seed: int) -> Settings:
        parts, opened = asked_parts(on_cpu), open_device(device)
        compiles, seed = isinstance(opened, Device), integer("compile", "seed", seed) % 2**63
        return Settings(opened, optimize and compiles, parts if _is_gpu(opened) else frozenset(), seed)


def _is_gpu(device: Device[Any] | Interpreter) -> bool:
    return isinstance(device, Device) and not isinstance(device, Cpu)


class Compiled:
    """One computation at one set of shapes: every stage of it, and its executable."""

    def __init__(self, resolved: Resolved, whole: Computation, settings: Settings) -> None:
        self._settings = settings
        self._rules_fired, self._optimize_seconds = resolved.rules_fired.copy(), resolved.optimize_seconds
        differentiated, device = differentiate(whole), settings.device
        self._graphs = {"traced": resolved.traced, "differentiated": differentiated}
        self._on_cpu = {"optimizer": "asked for"} if whole.on_cpu else {}
        if _is_gpu(device) and (why := scan_fallback(differentiated, device.target, "ssm_scan" in settings.on_cpu)):
            self._on_cpu["ssm_scan"] = why
        self._devices: list[Any] = [device, open_device("cpu")] if self._on_cpu else [device]
        self.executable = self._load(differentiated)

    def _load(self, differentiated: Computation) -> Executable | Split | Interpreted:
        if isinstance(self._devices[0], Interpreter):
            return Interpreted(self._devices[0], differentiated)
        if isinstance(self._devices[-1], Interpreter):
            parts = " and ".join(f"{part} ({why})" for part, why in self._on_cpu.items())
            raise DeviceError(f"{parts} must run on the CPU's kernels, which need a C compiler, and there is none")
        sides = [device.load(plan) for device, plan in zip(self._devices, self.schedule.plans)]
        return sides[0] if len(sides) == 1 else Split(self.schedule, sides)

    @cached_property
    def schedule(self) -> Schedule:
        """An interpreter needs none, and makes it only for a dump or a report."""
        targets = [device.target for device in self._devices]
        target, on_gpu = targets[0], _is_gpu(self._devices[0])
        computation = lower(
            self._graphs["differentiated"], "fallback" if "ssm_scan" in self._on_cpu else "gpu" if on_gpu else "cpu"
        )
        if self._settings.optimize:
            start = time.perf_counter()
            computation, simplifications = simplify(computation)
            kernels, fusions = fuse(partition(computation, target), target)
            self._rules_fired += simplifications + fusions
            self._optimize_seconds += time.perf_counter() - start
        else:
            kernels = unfused(partition(computation, target))
        self._graphs["simplified"], self._kernels = computation, kernels
        return schedule(kernels, *targets)

    @property
    def report(self) -> Report:
        plans, segments = self.schedule
        held = [sum(plan.chunks) + sum(variable.nbytes for variable in plan.variables) for plan in plans]
        moved = [transfer.node.nbytes for segment in segments for transfer in segment.transfers]
        peak = sum(held) + self.executable.scratch_bytes
        return Report(
            device=self._settings.device.name,
            ops=dump.count_ops(self._graphs["differentiated"]),
            dispatches=sum(len(plan.launches) for plan in plans),
            kernels=sum(len({launch.kernel for launch in plan.launches}) for plan in plans),
            peak_bytes=peak,
            device_bytes=peak if len(plans) == 1 else held[0],
            on_cpu=dict(self._on_cpu),
            transfers=len(moved),
            transfer_bytes=sum(moved),
            optimize_seconds=self._optimize_seconds,
            rules_fired=dict(sorted(self._rules_fired.items())),
        )

    def dump(self, format: str, stage: str) -> str:
        if stage not in _STAGES:
            raise UsageError(f"unknown stage {stage!r}: the stages are {', '.join(_STAGES)}")
        if format not in dump.FORMATS:
            raise UsageError(f"unknown format {format!r}: the formats are {', '.join(dump.FORMATS)}")
        planned, device = self.schedule, self._settings.device
        if stage == "source":
            if format != "text" or not isinstance(device, Device):
                raise UsageError('the stage "source" is text, and exists only on a device that compiles kernels')
            return dump.source(planned, self._devices)
        if stage == "fused":
            return dump.FORMATS[format](dump.list_kernels(self._kernels))
        return dump.FORMATS[format](
            dump.list_schedule(planned) if stage == "scheduled" else dump.list_graph(self._graphs[stage])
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
