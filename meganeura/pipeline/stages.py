"""The way from a computation to a schedule. A stage is made when it is first asked for."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

from ..egraph import Effort, KernelGraph, fuse, in_slabs, recognise, simplify, unfused
from ..errors import DeviceError
from ..ir import Computation, toposort
from ..ir.kernel import Kernel
from ..passes.ancestors import numbered
from ..passes.autodiff import differentiate
from ..passes.blocks import with_blocks
from ..passes.loops import outlined
from ..passes.lowering import lower
from ..passes.partition import partition
from ..passes.placement import host_parts, place
from ..passes.precision import with_stored_types
from ..passes.resolve import Resolved
from ..runtime import Interpreter, open_device
from ..schedule import Schedule, host_kernels, schedule
from .settings import Settings
from .tuning import codes_of


class Stages:
    def __init__(self, resolved: Resolved, whole: Computation, settings: Settings, lasting: bool = False) -> None:
        """`whole` is the user's computation, `resolved`, with whatever a trainer or a program has added."""
        self.traced, self.settings, self.whole, self.lasting = resolved.traced, settings, whole, lasting
        self._own, self.training = resolved.computation, resolved.training
        # As they are now. A stored type may change while this is compiled, or before it is scheduled again.
        self._moves = {x.variable: x.variable.moves for x in toposort(whole.roots) if x.variable}
        self.stored = {variable: variable.stored for variable in self._moves}
        self.reserved = 0  # bytes of the memory limit that other programs take
        self.effort = Effort(without=self.settings.without)

    @property
    def is_stale(self) -> bool:
        return any(variable.moves != moves for variable, moves in self._moves.items())

    def leaving(self, reserved: int) -> Stages:
        """The same up to fusion, with a schedule that leaves that much of the limit to others."""
        stages = copy.copy(self)
        stages.reserved, stages.effort = reserved, self.effort.copy()
        for name in ("scheduled", "codes"):
            vars(stages).pop(name, None)
        return stages

    def forget(self) -> None:
        """Frees the results, if they would come out the same when they are asked for again."""
        if self.effort.repeatable:
            for name in ("differentiated", "simplified", "fused", "scheduled", "codes"):
                vars(self).pop(name, None)
            self.effort = Effort(without=self.settings.without)

    @cached_property
    def differentiated(self) -> Computation:
        if not self.settings.optimize:
            return differentiate(self.whole)
        target, rules = self.settings.target, self.settings.rules
        return differentiate(recognise(self.whole, self._own.roots, target, rules, self.effort))

    @cached_property
    def on_cpu(self) -> dict[str, str]:
        """The parts of a GPU program that run on the CPU, and why."""
        return host_parts(self.differentiated, self.settings.target, self.settings.on_cpu)

    @cached_property
    def devices(self) -> list[Any]:
        if not self.on_cpu:
            return [self.settings.device]
        if isinstance(cpu := open_device("cpu", self.settings.threads), Interpreter):
            parts = " and ".join(f"{part} ({why})" for part, why in self.on_cpu.items())
            raise DeviceError(f"{parts} must run on the CPU's kernels, which need a C compiler, and there is none")
        return [self.settings.device, cpu]

    @cached_property
    def simplified(self) -> Computation:
        target = self.settings.target
        placed = place(numbered(self.differentiated), self.on_cpu)
        lowered = lower(placed, target, self.devices[-1].target, self.effort.changes)
        if not self.settings.optimize:
            return lowered
        return in_slabs(simplify(lowered, target, self.settings.rules, self.effort), target, self.effort)

    @cached_property
    def fused(self) -> KernelGraph:
        target = self.settings.target
        typed = with_stored_types(self.simplified, self.stored, target)
        parted = outlined(with_blocks(partition(typed, target), self.stored))
        return fuse(parted, target, self.effort, self.settings.greedy) if self.settings.optimize else unfused(parted)

    @cached_property
    def scheduled(self) -> Schedule:
        graph, limit, scratch = self.fused, self.settings.memory_limit, 0
        if isinstance(self.settings.device, Interpreter):
            limit = None
        elif limit:
            hosted = host_kernels(graph)
            for number, device in enumerate(self.devices):
                own = (x.kernel for x, _ in graph.flat() if (x.writes[0] in hosted) == number)
                scratch += device.scratch_bytes(map(device.emit, own))
        targets = [device.target for device in self.devices]
        return schedule(graph, targets, self.settings.optimize, limit, scratch + self.reserved, self.lasting)

    @cached_property
    def codes(self) -> list[dict[Kernel, Any]]:
        """Of each device's kernels."""
        chosen, limited = self.settings.tuned if self.settings.tune else None, self.settings.memory_limit is not None
        return [codes_of(plan, device, chosen, limited) for plan, device in zip(self.scheduled.plans, self.devices)]
