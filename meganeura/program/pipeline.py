"""A computation as something that runs, from the cache or through the stages, and the views into it."""

from __future__ import annotations

from typing import Any

from ..backends import Device, Interpreted, Interpreter, Loaded, image_of
from ..errors import UsageError
from ..ir import Computation, toposort
from ..ir.shapes import STRIDED
from ..process import collector_paused
from .cache import Entry
from .dump import dump
from .marks import Resolved
from .profile import Profile, measure
from .report import Report
from .settings import Settings
from .stages import Stages


def _figures(stages: Stages) -> dict[str, Any]:
    """The part of a report that only the stages know."""
    plans, segments = stages.scheduled
    moved = [transfer.node.nbytes for segment in segments for transfer in segment.transfers]
    return {
        "ops": sum(bool(node.inputs) and node.op not in STRIDED for node in toposort(stages.differentiated.roots)),
        "launches": sum(len(plan.launches) for plan in plans),
        "kernels": sum(len({launch.kernel for launch in plan.launches}) for plan in plans),
        "peak_bytes": stages.scheduled.nbytes,
        "device_bytes": plans[0].nbytes,
        "on_cpu": dict(stages.on_cpu),
        "transfers": len(moved),
        "transfer_bytes": sum(moved),
        "optimize_seconds": stages.effort.seconds,
        "rules_fired": dict(sorted(stages.effort.rules_fired.items())),
        "stopped": dict(stages.effort.stopped),
    }


class Compiled:
    """One computation at one set of shapes. For a cached plan the stages run only if a dump or a profile needs them."""

    def __init__(
        self, resolved: Resolved, whole: Computation, settings: Settings, beside: Compiled | None = None
    ) -> None:
        """It may use the working memory of the program `beside` it, whose outputs are then lost when this one runs."""
        self.stages = Stages(resolved, whole, settings)
        self._cached, device = False, settings.device
        self.executable: Loaded | Interpreted
        if isinstance(device, Interpreter):
            self.executable = Interpreted(device, self.stages.differentiated)
        else:
            with collector_paused():
                self.executable = self._load(Entry(whole, settings, device), beside and beside.executable)

    def _load(self, entry: Entry, beside: Any) -> Loaded:
        devices: list[Device[Any]]
        if found := entry.load():
            self._cached, (image, devices, self._figures) = True, found
        else:
            devices, self._figures = self.stages.devices, _figures(self.stages)
            image = image_of(self.stages.scheduled, self.stages.codes)
            if "time limit" not in self.stages.effort.stopped.values():  # such a plan depends on the clock
                entry.store(image, devices, self._figures)
        return Loaded(image, devices, beside)

    @property
    def report(self) -> Report:
        name = self.stages.settings.device.name
        if isinstance(self.executable, Interpreted):
            figures = _figures(self.stages)
            return Report(device=name, dispatches=figures["launches"], cached=False, **figures)
        sides = self.executable.sides
        scratch = [side.device.scratch_bytes(side.side.codes) for side in sides]
        figures = dict(self._figures)
        figures["peak_bytes"] += sum(scratch)
        figures["device_bytes"] += scratch[0]
        return Report(device=name, dispatches=sum(side.dispatches for side in sides), cached=self._cached, **figures)


class Inspectable:
    """`report`, `dump` and `profile`, for the shapes last run."""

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
        """The program as "text", Graphviz "dot", "json", or one "html" page that needs no network.

        The stages are "traced", "differentiated", "simplified", "fused", "scheduled" and "source".
        """
        with collector_paused():
            return dump(self._latest().stages, format, stage)

    def profile(self, runs: int = 5) -> Profile:
        """Times every kernel on the device, with the last inputs. Parameters, buffers and outputs stay as they are."""
        compiled = self._latest()
        return measure(compiled.executable, compiled.stages, runs)
