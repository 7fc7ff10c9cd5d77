"""The figures of a compiled program."""

from dataclasses import dataclass

from ..egraph.engine import SATURATED
from ..pipeline.compiled import Compiled
from ..pipeline.planned import figures_of
from ..process import lock
from ..runtime import Interpreted


@dataclass(frozen=True, repr=False)
class Report:
    """What the compiler made of a program. It prints as a table.

    Attributes:
        device: The name of the device.
        peak_bytes: The memory of all tensors, weights and moments. It covers all shapes so far, and validation. The
            other fields are for the shapes that ran last.
        ops: The number of ops after differentiation, without views and constants.
        launches: How many kernels one call runs.
        kernels: How many different ones are among them.
        dispatches: How many dispatches they take. Small independent kernels share one, and a long one may take several.
        rounded: How many products, attention passes and stored tensors are in bfloat16. It is empty if the device
            rounds nothing.
        optimize_seconds: How long rewriting and fusion took.
        cached: Whether the program came from the cache, so that this time was spent in an earlier run.
        rules_fired: How often each rewrite rule matched.
        stopped: [Why the rules stopped](../optimizer.md#your-own-rules) in each stage.
        on_cpu: The parts of a GPU program that run on the CPU, each with the reason.
        device_bytes: The share of `peak_bytes` that is on the program's own device.
        transfers, transfer_bytes: The tensors that pass between the GPU and the CPU in one call, and their size.
    """

    device: str
    ops: int
    dispatches: int
    launches: int
    kernels: int
    peak_bytes: int
    device_bytes: int
    on_cpu: dict[str, str]
    transfers: int
    transfer_bytes: int
    rounded: dict[str, int]
    optimize_seconds: float
    rules_fired: dict[str, int]
    stopped: dict[str, str]
    cached: bool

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
            *((f"  {stage} stopped at its", why) for stage, why in self.stopped.items() if why != SATURATED),
            ("rule matches", f"{sum(self.rules_fired.values()):,}, of {len(self.rules_fired):,} rules"),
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
