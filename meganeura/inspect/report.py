"""The figures of a compiled program."""

from dataclasses import dataclass

from ..pipeline.compiled import Compiled
from ..pipeline.planned import figures_of
from ..process import lock
from ..runtime import Interpreted


@dataclass(frozen=True, repr=False)
class Report:
    device: str
    ops: int  # after differentiation, without views and constants
    dispatches: int  # in one call
    launches: int  # kernels run in one call; small independent ones share a dispatch
    kernels: int  # different ones among them
    peak_bytes: int  # all tensors, variables and scratch, of all the shapes so far
    device_bytes: int  # the part of that on the program's own device
    on_cpu: dict[str, str]  # the parts of a GPU program that run on the CPU, and why
    transfers: int  # tensors that pass between the two in one call
    transfer_bytes: int
    rounded: dict[str, int]  # how many products, passes of attention and stored tensors are in bfloat16
    optimize_seconds: float  # egglog and extraction
    rules_fired: dict[str, int]  # matches of each rule
    stopped: dict[str, str]  # why the rules of each stage stopped: "saturated", or the limit that they met
    cached: bool  # whether the plan came from the cache

    def __repr__(self) -> str:
        split = [
            ("  on the GPU", f"{self.device_bytes / 2**20:,.2f} MiB"),
            *((f"{part} on the CPU", why) for part, why in self.on_cpu.items()),
            ("transfers", f"{self.transfers:,}, of {self.transfer_bytes / 2**20:,.2f} MiB"),
        ]
        rows = [
            ("device", self.device),
            ("ops", f"{self.ops:,}"),
            ("dispatches", f"{self.dispatches:,}"),
            ("kernels run", f"{self.launches:,}"),
            ("different kernels", f"{self.kernels:,}"),
            ("peak memory", f"{self.peak_bytes / 2**20:,.2f} MiB"),
            *(split if self.on_cpu else ()),
            *((f"{what} in bfloat16", f"{count:,}") for what, count in self.rounded.items()),
            ("optimized in", f"{self.optimize_seconds:.2f} s{', by an earlier run' * self.cached}"),
            *((f"  {stage}", reason) for stage, reason in self.stopped.items()),
            ("rule matches", f"{sum(self.rules_fired.values()):,}"),
            *((f"  {name}", f"{count:,}") for name, count in self.rules_fired.items()),
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)


def report_of(compiled: Compiled) -> Report:
    stages, executable = compiled.stages, compiled.executable
    if isinstance(executable, Interpreted):
        figures, cached, peak = figures_of(stages), False, stages.scheduled.nbytes
        dispatches, own = figures["launches"], peak
    else:
        figures, cached = compiled.planned.figures, compiled.planned.cached
        with lock:
            together = stages.settings.workspace.footprint()
        peak, own = together.nbytes(), together.nbytes(executable.launchers[0].device.space)
        dispatches = sum(launcher.dispatches for launcher in executable.launchers)
    name = stages.settings.device.name
    return Report(name, dispatches=dispatches, peak_bytes=peak, device_bytes=own, cached=cached, **figures)
