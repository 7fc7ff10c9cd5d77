"""Where a program's time goes, as measured on its device."""

from __future__ import annotations

import json
import os
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cost import kernel_seconds, work
from ..errors import UsageError
from ..ir.kernel import Kernel
from ..ir.origin import FORWARD, GRADIENT, UPDATE
from ..ops.arguments import integer
from ..pipeline.compiled import Compiled
from ..process import collector_paused
from ..runtime import Interpreted, Timing
from .origins import lead_of, line_of, starred, summary_of, without_numbers

_TRACE_FORMAT = 1
_MOST_ROWS = 20  # of a printed table
_PURPOSES = FORWARD, GRADIENT, UPDATE


@dataclass(frozen=True)
class Measured:
    """The measurement of one kernel, or of one dispatch of several.

    Attributes:
        name: Its name in dumps, such as `kernel7`.
        what: Its kind and sizes.
        source: The line of your code that it comes from.
        module: The path of [its module](#what-a-kernel-is-for), or for an update the parameter's name.
        purpose: "forward", "gradient" or "update".
        seconds, predicted_seconds: The measured time, and the time that the cost model expected.
        nbytes, flops: The least memory traffic and arithmetic that it needs.
        bytes_per_second, flops_per_second: Those two over the measured time.
    """

    name: str
    what: str
    source: str
    seconds: float
    predicted_seconds: float
    nbytes: int
    flops: int
    module: str
    purpose: str

    @property
    def bytes_per_second(self) -> float:
        return self.nbytes / max(self.seconds, 1e-9)

    @property
    def flops_per_second(self) -> float:
        return self.flops / max(self.seconds, 1e-9)


@dataclass(frozen=True, repr=False)
class Profile:
    """Where a program's time goes. It prints as two tables: the costliest layers, and the costliest kernels.

    A GPU is timed by its own timestamps, which add 2 to 3 µs to each figure on an H100.

    Attributes:
        device: The name of the device.
        kernels: A `Measured` for each kernel timed alone, in the order of running.
        dispatches: A `Measured` for each dispatch as it really runs. On "cuda" each kernel is a dispatch.
    """

    device: str
    kernels: list[Measured]
    dispatches: list[Measured]

    @property
    def seconds(self) -> float:
        """The time of one call. On "cuda" it is an upper bound, because independent kernels overlap in a real call."""
        return sum(x.seconds for x in self.dispatches)

    def __repr__(self) -> str:
        whole = max(sum(x.seconds for x in self.kernels), 1e-9)
        summary = (
            f"{self.device}: {len(self.kernels):,} kernels take {whole * 1e3:,.3f} ms one by one, "
            f"and {self.seconds * 1e3:,.3f} ms as {len(self.dispatches):,} dispatches"
        )
        layers: list[Sequence[str]] = [("layer", *_PURPOSES, "share")]
        for group in _costliest(self.kernels, _kind_of_layer):
            shares = (sum(x.seconds for x in group if x.purpose == purpose) / whole for purpose in _PURPOSES)
            name = starred(map(_layer_of, group))
            layers.append((repr(name)[1:-1] or "(none)", *(f"{x:.1%}" for x in [*shares, _total(group) / whole])))
        kernels = [("kernel", "what", "runs", "µs each", "share", "GB/s", "GFLOP/s", "for", "line")]
        for group in _costliest(self.kernels, lambda x: x.name):
            first, each = group[0], max(_total(group), 1e-9) / len(group)
            figures = str(len(group)), f"{each * 1e6:,.1f}", f"{_total(group) / whole:.1%}"
            rates = f"{first.nbytes / each / 1e9:,.1f}", f"{first.flops / each / 1e9:,.1f}"
            purposes = summary_of((x.purpose, x.module) for x in group)
            kernels.append((first.name, first.what, *figures, *rates, purposes, line_of(first.source)))
        return "\n\n".join([summary, _table(layers, "<>>>>"), _table(kernels, "<<>>>>><<")])

    def trace(self) -> str:
        """Returns the profile as JSON in the Trace Event Format, which Perfetto and chrome://tracing read.

        The times are laid end to end. The trace has its version, 1, under `otherData`.
        """
        events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.device}}]
        for tid, (track, items) in enumerate([("dispatches", self.dispatches), ("kernels alone", self.kernels)], 1):
            events.append({"ph": "M", "pid": 1, "tid": tid, "name": "thread_name", "args": {"name": track}})
            now = 0  # in whole nanoseconds, so that no slice overlaps the next
            for x in items:
                rates = {"GB/s": x.bytes_per_second / 1e9, "GFLOP/s": x.flops_per_second / 1e9}
                details = {"kernel": x.name, "source": x.source, "predicted µs": x.predicted_seconds * 1e6, **rates}
                details |= {"module": x.module, "purpose": x.purpose}
                length = max(2, round(x.seconds * 1e9))
                span = {"ts": now / 1e3, "dur": (length - 1) / 1e3}
                events.append({"ph": "X", "pid": 1, "tid": tid, "name": x.what, **span, "args": details})
                now += length
        return json.dumps({"traceEvents": events, "otherData": {"format": "meganeura trace", "version": _TRACE_FORMAT}})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the `trace` to `path`."""
        try:
            Path(path).write_text(self.trace(), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write the trace {path}: {error.strerror}") from None


def _total(group: Sequence[Measured]) -> float:
    return sum(x.seconds for x in group)


def _layer_of(kernel: Measured) -> str:
    """An update is named by its parameter."""
    return kernel.module.rpartition(".")[0] if kernel.purpose == UPDATE else kernel.module


def _kind_of_layer(kernel: Measured) -> str:
    """The same part of repeated blocks is one row, but the members of a Sequential are not."""
    owner, dot, name = _layer_of(kernel).rpartition(".")
    return without_numbers(owner) + dot + name


def _costliest(kernels: Sequence[Measured], key: Callable[[Measured], str]) -> list[list[Measured]]:
    groups: dict[str, list[Measured]] = {}
    for x in kernels:
        groups.setdefault(key(x), []).append(x)
    return sorted(groups.values(), key=_total, reverse=True)


def _table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """The first row is the heading."""
    shown, more = rows[: 1 + _MOST_ROWS], len(rows) - 1 - _MOST_ROWS
    widths = [max(map(len, column)) for column in zip(*shown)]
    lines = ("  ".join(f"{x:{align}{width}}" for x, align, width in zip(row, alignments, widths)) for row in shown)
    return "\n".join([*map(str.rstrip, lines), *[f"and {more:,} more"] * (more > 0)])


def _what(kernel: Kernel) -> str:
    if not kernel.anchors:
        return f"map {kernel.size}"
    form = kernel.values[kernel.anchors[0]].attrs[0]
    sizes = {"rows": form[1:3], "columns": form[1:], "matmul": form[form[0] == 1 : 4], "scatter": form[1:4]}
    sizes["sort"] = form[:2]
    if kernel.archetype in sizes:
        return f"{kernel.archetype} {'×'.join(map(str, sizes[kernel.archetype]))}"
    return f"{kernel.archetype} {form.part}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} of {name}" for name, count in Counter(names).items())


def measure(compiled: Compiled, runs: int) -> Profile:
    executable, stages, runs = compiled.current(), compiled.stages, integer("profile", "runs", runs, 1)
    if isinstance(executable, Interpreted):
        raise UsageError(f"{stages.settings.device.name} runs no kernels, so there is nothing to profile")
    with collector_paused():
        plans = stages.scheduled.plans
    numbers = stages.scheduled.kernel_numbers()

    def measured(timings: Sequence[Timing]) -> Measured:
        device = timings[0].device
        launches = [plans[device].launches[i] for i in timings[0].launches]
        target, works = stages.devices[device].target, [work(launch.kernel) for launch in launches]
        shared = (len(launches) - 1) * target.launch_seconds
        origin = lead_of(launches[0].fused).origin
        return Measured(
            name=_listed([f"kernel{numbers[device, launch.kernel]}" for launch in launches]),
            what=_listed([_what(launch.kernel) for launch in launches]),
            source=origin.source,
            seconds=statistics.median(timing.seconds for timing in timings),
            predicted_seconds=sum(kernel_seconds(x.kernel, target) for x in launches) - shared,
            nbytes=sum(x.nbytes for x in works),
            flops=sum(x.flops for x in works),
            module=origin.module,
            purpose=origin.purpose,
        )

    # The first run of each kind only warms up.
    alone, packed = (list(map(measured, zip(*executable.time(runs + 1, packed)[1:]))) for packed in (False, True))
    return Profile(stages.settings.device.name, alone, packed)
