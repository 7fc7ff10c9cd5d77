"""Running egglog: rule files and table rows in, e-nodes out."""

from __future__ import annotations

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import CompileError
from .rules import USERS, RuleFile, add_users_rules, own_commands

Facts = Mapping[str, Sequence[Sequence[int | float | str]]]

SATURATED = "saturated"
# Rules mostly saturate within thirty rounds. This stops a view that sinks down a long chain, one op a round.
_MOST_ROUNDS = 64
_MOST_SECONDS = 20.0
_SPARE_ROWS, _MOST_GROWTH = 50_000, 8  # the node limit: these rows, and this many for each that was loaded


@dataclass
class Effort:
    """What optimizing one program took."""

    seconds: float = 0.0
    rules_fired: Counter[str] = field(default_factory=Counter)
    stopped: dict[str, str] = field(default_factory=dict)  # why each stage's rules stopped

    @contextmanager
    def timed(self) -> Iterator[None]:
        import egglog.bindings  # noqa: F401  (slow, and no part of optimizing; a cached plan never gets here)

        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class Numbering(dict[Hashable, int]):
    """Numbers values in order of first use. Only the numbers reach egglog, never a user's text."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class EGraph:
    """One stage's e-graph. It is loaded, its rules are run, and then it is read."""

    def __init__(
        self,
        stage: str,
        files: Sequence[str],
        facts: Facts,
        effort: Effort,
        setup: str = "",
        users: Sequence[RuleFile] = (),
    ) -> None:
        from egglog import bindings

        self._stage, self._effort, self._users = stage, effort, users
        self.has_users_rules, self._errors = bool(users), bindings.EggSmolError
        with tempfile.TemporaryDirectory() as folder:
            self._egraph = bindings.EGraph(fact_directory=folder)
            for name in files:
                self._run(own_commands(name, recorded="language.egg" in files))
            for name, rows in facts.items():
                Path(folder, f"{name}.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
            self._run(setup + "".join(f'(input {name} "{name}.tsv")\n' for name in facts))
        if users:
            add_users_rules(self._egraph, users, stage)
        self._deadline = time.perf_counter() + _MOST_SECONDS
        self._most_rows = _SPARE_ROWS + _MOST_GROWTH * self._size()
        self._users_matches: Counter[str] = Counter()
        effort.stopped[stage] = SATURATED

    def _run(self, program: str | Sequence[Any]) -> list[Any]:
        try:
            return self._egraph.run_program(
                *(self._egraph.parse_program(program) if isinstance(program, str) else program)
            )
        except self._errors as error:
            raise self.failure(error.context) from None

    def failure(self, cause: str) -> CompileError:
        if not self._users:
            return CompileError(f"egglog failed in the stage {self._stage}: {cause}")
        cause = (
            "it equates tensors of different shapes" if "Illegal merge attempted for function shape" in cause else cause
        )
        return CompileError(f"a rule in {' or '.join(file.name for file in self._users)} is wrong: {cause}")

    def _size(self) -> int:
        return sum(size for _, size in self._run("(print-size)")[0].sizes)

    def run(self, schedule: str) -> bool:
        """True if the e-graph changed."""
        report = self._run(f"(run-schedule {schedule})")[0].report
        matches = report.num_matches_per_rule
        self._effort.rules_fired += {name: n for name, n in matches.items() if not name.startswith("note-")}
        return bool(report.updated)

    def _run_users(self, room: int) -> int:
        """One round of their rules, but none that has more matches than there is room for. Gives the most matches."""
        schedule = f"(let-scheduler careful (back-off :match-limit {room} :ban-length 1)) (run-with careful {USERS})"
        matches = Counter(self._run(f"(run-schedule {schedule})")[0].report.num_matches_per_rule)
        # A new scheduler finds the old matches again.
        self._effort.rules_fired += matches - self._users_matches
        self._users_matches |= matches
        return max(matches.values(), default=0)

    def saturate(self, schedule: str, with_users: bool = False) -> None:
        """Runs rounds of the schedule until nothing changes or a limit is met. egglog 13.2 keeps no limit itself."""
        stopped = self._effort.stopped
        for _ in range(_MOST_ROUNDS):
            if stopped[self._stage] in ("node limit", "time limit"):
                return
            changed, rows = self.run(schedule), self._size()
            if with_users and self._users and rows <= self._most_rows:
                known, most = self._users_matches.total(), self._run_users(self._most_rows)
                changed, rows = (
                    changed or self._users_matches.total() > known or rows != self._size(),
                    max(self._size(), most),
                )
            if rows > self._most_rows:
                stopped[self._stage] = "node limit"
            elif not changed:
                return
            elif time.perf_counter() > self._deadline:
                stopped[self._stage] = "time limit"
        if stopped[self._stage] == SATURATED:
            stopped[self._stage] = "round limit"

    @cached_property
    def _tables(self) -> Any:
        return self._egraph.freeze().functions

    def rows(self, name: str) -> list[tuple[Any, ...]]:
        """A table's rows: the arguments, then the result. E-classes are opaque hashable values."""
        table, egraph = self._tables[name], self._egraph
        readers = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64, "String": egraph.value_to_string}
        rows = table.rows
        columns = [*zip(*[row.inputs for row in rows]), [row.output for row in rows]]
        sorts = [*table.input_sorts, table.output_sort]
        return list(zip(*(map(readers[sort], x) if sort in readers else x for sort, x in zip(sorts, columns))))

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
