"""The views into a compiled program that `Program` and `Trainer` offer."""

from __future__ import annotations

from ..errors import UsageError
from ..pipeline.compiled import Compiled
from ..process import collector_paused
from .dump import dump
from .profile import Profile, measure
from .report import Report, report_of


class Inspectable:
    """`report`, `dump` and `profile`, for the shapes last run. The report's memory is that of all shapes."""

    _last: Compiled | None = None

    def _latest(self) -> Compiled:
        if self._last is None:
            raise UsageError("nothing is compiled yet, because the shapes come from the first call; make one first")
        return self._last

    @property
    def report(self) -> Report:
        """A `Report` of what the compiler made, for the shapes that ran last."""
        return report_of(self._latest())

    def dump(self, format: str = "text", stage: str = "fused") -> str:
        """Returns the program for the shapes that ran last, as a string.

        `format` is one of these:

        - "text": a listing.
        - "dot": that listing as a Graphviz graph. The stage "source" has none.
        - "html": one page to explore, which needs no network. A notebook draws it.
        - "json": the [document](files.md#dumps-as-json) behind that page. Both include the paths and text of your
          source lines.

        `stage` says how far the compiler has got:

        - "traced": the graph as you wrote it.
        - "differentiated": the whole step, with gradients and updates.
        - "simplified": primitive ops, after the rewrite rules.
        - "fused": kernels.
        - "scheduled": kernels in the order of running, with their addresses and transfers. Under `memory_limit` a
          kernel may appear more than once.
        - "source": the code of each different kernel. The device "reference" has none.

        Names such as `kernel7` are the same in all dumps, and in a profile.
        """
        with collector_paused():
            return dump(self._latest().stages, format, stage)

    def profile(self, runs: int = 5) -> Profile:
        """Times each kernel on the device, and returns a `Profile`. Each time is the median of so many `runs`.

        It uses the last inputs. Parameters, buffers and outputs stay as they are.
        """
        return measure(self._latest(), runs)
