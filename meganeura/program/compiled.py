"""A computation as something that runs, from the cache or through the stages, and the views into it."""

from __future__ import annotations

import gc

from ..errors import UsageError
from ..inspect.dump import dump
from ..inspect.profile import Profile, measure
from ..inspect.report import Report
from ..ir import Computation
from ..passes.resolve import Resolved
from ..pipeline.planned import Planned, figures_of, within
from ..pipeline.settings import Settings
from ..pipeline.stages import Stages
from ..process import collector_paused, turn
from ..runtime import Interpreted, Interpreter, Loaded

_KEPT_STAGES = 3  # of the newest programs; a trainer's step, its update and its validation


class Compiled:
    """One computation at one set of shapes. For a cached plan the stages run only if a dump or a profile needs them.

    All that are compiled with one `Settings` share their working memory, so outputs must be read before another runs.
    Those of a `lasting` one, and its inputs, stay until the next run of a lasting one.
    """

    def __init__(self, resolved: Resolved, whole: Computation, settings: Settings, lasting: bool = False) -> None:
        self.stages = Stages(resolved, whole, settings, lasting)
        self.executable: Loaded | Interpreted
        if isinstance(settings.device, Interpreter):
            self.executable = Interpreted(settings.device, self.stages.differentiated)
            return
        with collector_paused():
            self._planned = Planned.of(self.stages)
            if settings.memory_limit is None:
                self._load()
            else:
                with turn:
                    self._make_room(settings.memory_limit)
                    self._load()

    def _load(self) -> None:
        settings = self.stages.settings
        self.executable = Loaded(self._planned.image, self._planned.devices, settings.workspace)
        with turn:
            settings.programs[self] = None
            # A step's graphs take megabytes, which would add up over many shapes.
            for older in list(settings.programs)[:-_KEPT_STAGES]:
                older.stages.forget()

    def _make_room(self, limit: int) -> None:
        settings = self.stages.settings
        if settings.workspace.footprint(self._planned.footprint).nbytes() <= limit:
            return
        gc.collect()  # a program that was dropped must not count
        programs = [*settings.programs, self]
        for program, planned in zip(programs, within(limit, [x._planned for x in programs])):
            if program is not self and planned is not program._planned:
                assert isinstance(program.executable, Loaded)
                program.executable.load(planned.image)
            program._planned, program.stages = planned, planned.stages
        settings.workspace.trim(ports=False)

    @property
    def report(self) -> Report:
        settings = self.stages.settings
        if isinstance(self.executable, Interpreted):
            figures, nbytes = figures_of(self.stages), self.stages.scheduled.nbytes
            figures |= {"dispatches": figures["launches"], "peak_bytes": nbytes, "device_bytes": nbytes}
            return Report(device=settings.device.name, cached=False, **figures)
        with turn:
            together = settings.workspace.footprint()
        return Report(
            device=settings.device.name,
            dispatches=sum(side.dispatches for side in self.executable.sides),
            peak_bytes=together.nbytes(),
            device_bytes=together.nbytes(self.executable.devices[0].store),
            cached=self._planned.cached,
            **self._planned.figures,
        )


class Inspectable:
    """`report`, `dump` and `profile`, for the shapes last run. The report's memory is that of all shapes."""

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
