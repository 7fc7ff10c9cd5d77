"""A new e-graph in egglog, from plain text."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CompileError
from ..process import Unforkable
from ..resources import egglog_version, imported
from .rules import RuleFile, add_users_rules, own_commands

_POOL = Unforkable("egglog 13, which compiles new programs,", CompileError)
spare: dict[tuple[Any, ...], Any] = {}  # by thread and files. Checking rules takes longer than a small program does


class Sources(NamedTuple):
    stage: str
    files: Sequence[str]  # in rewrites/
    without: tuple[str, ...]  # rules of those
    setup: str
    tables: Mapping[str, str]  # their rows, with tabs between the columns
    users: Sequence[RuleFile]


def run_text(egraph: Any, program: str) -> list[Any]:
    return egraph.run_program(*egraph.parse_program(program))


def count_rows(egraph: Any) -> int:
    return sum(size for _, size in run_text(egraph, "(print-size)")[0].sizes)


def load(sources: Sources) -> tuple[Any, dict[str, str]]:
    """The e-graph, and the ruleset of each of the users' rules with its file and line."""
    bindings = imported("egglog.bindings")
    if egglog_version().startswith("13."):
        _POOL.use()
    if (egraph := spare.pop((threading.get_ident(), *sources.without, *sources.files), None)) is None:
        egraph = bindings.EGraph()
        for name in sources.files:
            commands = own_commands(name, recorded="language.egg" in sources.files)
            kept = (x for x in commands if not (isinstance(x, bindings.RuleCommand) and x.rule.name in sources.without))
            egraph.run_program(*kept)
    run_text(egraph, "(push)" + sources.setup)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, rows in sources.tables.items():
            (path := Path(folder, f"{name}.tsv")).write_bytes(rows.encode())
            egraph.run_program(bindings.Input(bindings.RustSpan(name, 0, 0), name, str(path)))
    return egraph, add_users_rules(egraph, sources.users, sources.stage)
