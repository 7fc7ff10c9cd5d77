"""Running egglog: rule files and table rows in, e-nodes out."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import CompileError
from ..resources import resource

Facts = Mapping[str, Sequence[Sequence[int | float | str]]]


class Numbering(dict[Hashable, int]):
    """Numbers values in order of first use. Only the numbers reach egglog, never a user's text."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class Saturated:
    """An e-graph after its rules have run."""

    def __init__(self, files: Sequence[str], facts: Facts, schedule: str) -> None:
        from egglog import bindings  # slow to import, and not every program needs it

        with tempfile.TemporaryDirectory() as folder:
            for name, rows in facts.items():
                Path(folder, f"{name}.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
            sources = {name: (resource("rewrites") / name).read_text(encoding="utf-8") for name in files}
            sources["schedule"] = "".join(f'(input {name} "{name}.tsv")\n' for name in facts) + schedule
            self._egraph = egraph = bindings.EGraph(fact_directory=folder)
            try:
                for name, text in sources.items():
                    outputs = egraph.run_program(*egraph.parse_program(text, name))
            except bindings.EggSmolError as error:
                raise CompileError(f"egglog failed in {name}: {error.context}") from None

        self._tables = egraph.freeze().functions
        self.rules_fired: Counter[str] = Counter()
        for output in outputs:
            if isinstance(output, bindings.RunScheduleOutput):
                matches = output.report.num_matches_per_rule
                # Rules named load-… and note-… only keep books.
                self.rules_fired += {k: n for k, n in matches.items() if not k.startswith(("load-", "note-"))}

    def rows(self, name: str) -> list[list[Any]]:
        """A table's rows: the arguments, then the result. E-classes are opaque hashable values."""
        table, egraph = self._tables[name], self._egraph
        readers = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64, "String": egraph.value_to_string}
        columns = [
            (i, readers[sort]) for i, sort in enumerate([*table.input_sorts, table.output_sort]) if sort in readers
        ]
        rows: list[list[Any]] = [[*row.inputs, row.output] for row in table.rows]
        for row in rows:
            for i, read in columns:
                row[i] = read(row[i])
        return rows

    def lists(self, link: str) -> Callable[[Hashable], list[Hashable]]:
        """Reads the linked lists whose cells are the constructor `link`, of a head and a tail."""
        cells = {key: (head, tail) for head, tail, key in self.rows(link)}

        def items(key: Hashable) -> list[Hashable]:
            heads = []
            while key in cells:
                head, key = cells[key]
                heads.append(head)
            return heads

        return items
