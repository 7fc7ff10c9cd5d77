"""Running egglog: rule files and table rows in, e-nodes out."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..errors import CompileError, UsageError
from ..passes.ancestors import Change
from ..process import require_memory
from ..resources import imported
from .loading import Sources, count_rows, load, run_text, spare
from .rules import RuleFile, explained
from .trial import NODE_LIMIT, TIME_LIMIT, Trial

Facts = Mapping[str, Sequence[tuple[Any, ...]]]
Rules = Sequence[RuleFile]

SATURATED = "saturated"
# Rules mostly saturate within thirty rounds. This stops a view that sinks down a long chain, one op a round.
_MOST_ROUNDS = 64
_MOST_SECONDS, _LOADING_SECONDS = 20.0, 60.0  # only with a user's rules; the built-in ones have no clock
_SPARE_ROWS, _MOST_GROWTH = 50_000, 8  # the node limit: these rows, and this many for each that was loaded
_SPARE_BYTES, _BYTES_A_ROW = 2**30, 2**12  # likewise of the memory that a user's rules may take
_LEAST_BYTES, _LEAST_BYTES_A_ROW = 2**24, 2**10  # and of what the built-in ones take


@dataclass
class Effort:
    """What optimizing one program took."""

    seconds: float = 0.0
    rules_fired: Counter[str] = field(default_factory=Counter)
    stopped: dict[str, str] = field(default_factory=dict)  # why each stage's rules stopped
    without: tuple[str, ...] = ()  # the built-in rules that were left out
    changes: list[Change] = field(default_factory=list)

    def copy(self) -> Effort:
        return replace(self, rules_fired=self.rules_fired.copy(), stopped=dict(self.stopped), changes=[*self.changes])

    @property
    def repeatable(self) -> bool:
        """Whether optimizing again gives the same plan."""
        return TIME_LIMIT not in self.stopped.values()

    @contextmanager
    def timed(self) -> Iterator[None]:
        imported("egglog.bindings")  # slow, and no part of optimizing; a cached plan never gets here
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class Numbering(dict[Hashable, int]):
    """Numbers values in order of first use. Only the numbers reach egglog, never a user's text."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


def _table(rows: Sequence[tuple[Any, ...]]) -> str:
    return ("\t".join(["%s"] * len(rows[0])) + "\n") * len(rows) % tuple(itertools.chain.from_iterable(rows))


class EGraph:
    """One stage's e-graph. It is loaded, its rules are run, and then it is read."""

    def __init__(
        self, stage: str, files: Sequence[str], facts: Facts, effort: Effort, setup: str = "", users: Rules = ()
    ) -> None:
        self._stage, self._files, self.effort, self.users = stage, files, effort, users
        self._suspects: dict[str, None] = {}  # the files and lines of their rules that have changed something
        tables = {name: _table(rows) for name, rows in facts.items() if rows}
        sources = Sources(stage, files, effort.without, setup, tables, users)
        count = sum(map(len, facts.values()))
        require_memory(_LEAST_BYTES + _LEAST_BYTES_A_ROW * count, "optimizing the program", "pass optimize=False")
        self._trial = Trial(_LOADING_SECONDS, _SPARE_BYTES + _BYTES_A_ROW * count) if users else None
        self._try_loading(sources)
        with self._reporting():
            self._egraph, self._places = load(sources)
        self._loading = True  # until the first round
        self._most_rows = _SPARE_ROWS + _MOST_GROWTH * count_rows(self._egraph)
        self._rows: dict[tuple[str, int], list[tuple[Any, ...]]] = {}
        self.classes: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        effort.stopped[stage] = SATURATED

    @contextmanager
    def _reporting(self, place: str | None = None) -> Iterator[None]:
        from egglog.bindings import EggSmolError

        try:
            yield
        except EggSmolError as error:
            exact, cause = explained(error.context, self.users)
            if self.users and "Illegal merge attempted for function shape" in cause:
                cause = "it equates tensors of different shapes"
            raise self.failure(cause, exact or place) from None
        except OSError as error:
            raise CompileError(f"cannot hand the graph to egglog in a temporary folder ({error}); set TMPDIR") from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # which cannot be imported, and is no Exception
                raise
            raise self.failure(str(error), place) from None

    def failure(self, cause: str, place: str | None = None) -> CompileError:
        if not self.users:
            return CompileError(f"egglog failed in the stage {self._stage}: {cause}")
        place = place or " or ".join(self._suspects or (file.name for file in self.users))
        return CompileError(f"{place}: the rule is wrong: {cause}")

    @property
    def halted(self) -> bool:
        return self.effort.stopped[self._stage] in (NODE_LIMIT, TIME_LIMIT)

    def _try_loading(self, step: Sources | str) -> None:
        if self._trial and isinstance(limit := self._trial.attempt(step), str):
            raise UsageError(f"{' or '.join(file.name for file in self.users)}: loading the rules meets the {limit}")

    def _may_run(self, program: str) -> bool:
        """With a user's rules, no step is taken that would pass a limit."""
        if self._loading:
            self._try_loading(program)
        elif self._trial and not self.halted:
            outcome = self._trial.attempt(program)
            if isinstance(outcome, str) or outcome > self._most_rows:
                self.effort.stopped[self._stage] = outcome if isinstance(outcome, str) else NODE_LIMIT
        return not (self._trial and self.halted)

    def run(self, schedule: str, place: str | None = None) -> bool:
        """True if the e-graph changed. `place` is that of the user's rule that it runs."""
        program = f"(run-schedule {schedule})"
        if not self._may_run(program):
            return False
        with self._reporting(place):
            report = run_text(self._egraph, program)[0].report
        matches = report.num_matches_per_rule
        self.effort.rules_fired += {name: n for name, n in matches.items() if not name.startswith("note-")}
        return bool(report.updated)

    def _run_users(self) -> bool:
        changed = self.run("(saturate (run shapes))")
        for ruleset, place in self._places.items():
            if self.run(f"(run {ruleset}) (saturate (run shapes)) (run guards)", place):
                changed, self._suspects[place] = True, None
        return changed

    def saturate(self, schedule: str, with_users: bool = False) -> None:
        """Runs rounds of the schedule until nothing changes or a limit is met. egglog 13.2 keeps no limit itself."""
        stopped = self.effort.stopped
        if self._loading and self._trial:
            self._trial.seconds = _MOST_SECONDS
        self._loading = False
        for _ in range(_MOST_ROUNDS):
            if self.halted:
                return
            changed = self.run(schedule) | (with_users and bool(self._places) and self._run_users())
            if not changed or self.halted:
                return
            if count_rows(self._egraph) > self._most_rows:
                stopped[self._stage] = NODE_LIMIT
        if stopped[self._stage] == SATURATED:
            stopped[self._stage] = "round limit"

    @cached_property
    def _tables(self) -> Any:
        return self._egraph.freeze().functions

    def rows(self, name: str, skip: int = 0) -> list[tuple[Any, ...]]:
        """A table's rows: the arguments after the first `skip`, then the result. E-classes are numbered as met."""
        if (name, skip) not in self._rows:
            table, egraph = self._tables[name], self._egraph
            readers = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64, "String": egraph.value_to_string}
            rows, sorts = table.rows, [*table.input_sorts, table.output_sort]
            columns = [*zip(*[row.inputs for row in rows]), [row.output for row in rows]]
            read = [map(readers.get(sort, self.classes.__getitem__), column) for sort, column in zip(sorts, columns)]
            self._rows[name, skip] = list(zip(*read[skip:]))
        return self._rows[name, skip]

    def close(self) -> None:
        """Keeps the rules for the next program. Only the thread that made an e-graph may use it, or drop it at exit."""
        if not self.users and threading.current_thread() is threading.main_thread():
            run_text(self._egraph, "(pop)")
            spare[threading.get_ident(), *self.effort.without, *self._files] = self._egraph

    def subsumed(self, name: str) -> list[bool]:
        """For each of those rows, whether a rule has asked that it be avoided."""
        return [row.subsumed for row in self._tables[name].rows]

    def lists(self, link: str) -> Callable[[Hashable], tuple[Any, ...]]:
        """Reads the linked lists whose cells are the constructor `link`, of a head and a tail."""
        cells = {key: (head, tail) for head, tail, key in self.rows(link)}

        def items(key: Hashable) -> tuple[Any, ...]:
            heads: list[Any] = []
            while key in cells and len(heads) <= len(cells):
                head, key = cells[key]
                heads.append(head)
            return tuple(heads)

        return items
