"""A computation as something that runs, from the cache or through the stages."""

from __future__ import annotations

import gc

from ..ir import Computation, Variable
from ..passes.resolve import Resolved
from ..process import collector_paused, lock
from ..runtime import Footprint, Interpreted, Interpreter, LoadedExecutable
from .planned import Planned, within
from .settings import Settings
from .stages import Stages

_KEPT_STAGES = 3  # of the newest programs; a trainer's step, its update and its validation


class Compiled:
    """One computation at one set of shapes. For a cached plan the stages run only if a dump or a profile needs them.

    All that are compiled with one `Settings` share their working memory, so outputs must be read before another runs.
    Those of a `lasting` one, and its inputs, stay until the next run of a lasting one.
    """

    def __init__(self, resolved: Resolved, whole: Computation, settings: Settings, lasting: bool = False) -> None:
        self._given = resolved, whole, settings, lasting
        self._executable: LoadedExecutable | Interpreted
        self._widenings, self._narrow = Variable.widenings, list[Variable]()
        self._build()

    @property
    def executable(self) -> LoadedExecutable | Interpreted:
        """It is built again once a narrow weight that it reads has been widened."""
        if self._widenings != (now := Variable.widenings):
            if not all(x.stored.is_narrow for x in self._narrow):
                self._build()
            self._widenings = now
        return self._executable

    def _build(self) -> None:
        self.stages, settings = Stages(*self._given), self._given[2]
        if isinstance(settings.device, Interpreter):
            self._executable = Interpreted(settings.device, self.stages.differentiated)
            return
        settings.programs.pop(self, None)
        vars(self).pop("_executable", None)
        with collector_paused():
            self.planned = Planned.of(self.stages)
            if settings.memory_limit is None:
                self._load()
            else:
                with lock:
                    self._fit_within(settings.memory_limit)
                    self._load()

    def _load(self) -> None:
        settings = self.stages.settings
        self._executable = LoadedExecutable(self.planned.executable, settings.workspace)
        self._narrow = [x for _, x in self._executable.footprint.variables if x.stored.is_narrow]
        with lock:
            settings.programs[self] = None
            # A step's graphs take megabytes, which would add up over many shapes.
            for older in list(settings.programs)[:-_KEPT_STAGES]:
                older.stages.forget()

    def _fit_within(self, limit: int) -> None:
        settings = self.stages.settings
        if settings.workspace.footprint(Footprint.of(self.planned.executable)).nbytes() <= limit:
            return
        gc.collect()  # a program that was dropped must not count
        programs = [*settings.programs, self]
        for program, planned in zip(programs, within(limit, [x.planned for x in programs])):
            if program is not self and planned is not program.planned:
                assert isinstance(program.executable, LoadedExecutable)
                program.executable.load(planned.executable)
            program.planned, program.stages = planned, planned.stages
        settings.workspace.trim(io=False)
