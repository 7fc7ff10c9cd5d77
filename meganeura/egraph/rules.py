"""Rule files as egglog commands: this package's, and users'."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from ..resources import resource

USERS = "users"  # the ruleset of their rules
_LONGEST = 2**16  # characters in a user's file: egglog 13.2 parses in quadratic time and memory
_STAGES = ("recognise", "simplify")
_DECLARATIONS = ("Datatype", "Datatypes", "Sort", "FunctionCommand", "Relation", "Constructor", "ActionCommand")


class RuleFile(NamedTuple):
    name: str
    text: str


def read_rules(paths: Any) -> tuple[RuleFile, ...]:
    several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes)
    files = []
    for path in paths if several else [] if paths is None else [paths]:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"rules must be paths of egglog files, not {path!r}")
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                text = file.read(_LONGEST + 1)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read the rules {os.fspath(path)!r}, which must be UTF-8 text: {error}") from None
        if len(text) > _LONGEST:
            raise UsageError(f"{os.fspath(path)} has more than {_LONGEST:,} characters; split it")
        files.append(RuleFile(os.fspath(path), text))
    return tuple(dict.fromkeys(files))


def _recording(head: Sequence[Any], body: Sequence[Any], name: str, ruleset: str, span: Any) -> Any:
    """The rule, which also says in `made` what it equates. Dumps tell from that which rules made a kernel."""
    from egglog import bindings as b

    def text(value: str) -> Any:
        return b.Lit(span, b.String(value))

    notes = [
        b.Expr_(span, b.Call(span, "made", [text(name), x.lhs, text(x.rhs.name if isinstance(x.rhs, b.Call) else "")]))
        for x in head
        if isinstance(x, b.Union) and not name.startswith("note-")
    ]
    return b.RuleCommand(b.Rule(span, [*head, *notes], list(body), name, ruleset))


@cache
def own_commands(name: str, recorded: bool) -> list[Any]:
    from egglog import bindings as b

    commands: list[Any] = b.EGraph().parse_program((resource("rewrites") / name).read_text(encoding="utf-8"), name)
    for i, command in enumerate(commands):
        if recorded and isinstance(command, b.RuleCommand):
            rule = command.rule
            commands[i] = _recording(rule.head, rule.body, rule.name, rule.ruleset, rule.span)
    return commands


@contextmanager
def _located(file: RuleFile, line: int) -> Iterator[None]:
    from egglog import bindings as b

    try:
        yield
    except b.EggSmolError as error:
        place = re.match(r"In (\d+):\S+ of " + re.escape(file.name) + ": ", error.context)
        cause = " ".join(error.context[place.end() if place else 0 :].split())
        raise UsageError(f"{file.name}:{place[1] if place else line}: {cause}") from None


def _line(file: RuleFile, command: Any) -> int:
    holders = (getattr(command, name, command) for name in ("rule", "rewrite", "action", "schedule"))
    start = next((x.span.i for x in holders if hasattr(getattr(x, "span", None), "i")), None)
    if start is None:  # push and pop keep no place
        start = max(0, file.text.encode().find(b"(" + type(command).__name__.lower().encode()))
    return file.text.encode()[:start].count(b"\n") + 1


def _rules_of(command: Any) -> list[tuple[Sequence[Any], Sequence[Any], str, str, Any]]:
    """The head, body, name, ruleset and span of each rule that a command stands for."""
    from egglog import bindings as b

    if isinstance(command, b.RuleCommand):
        return [(command.rule.head, command.rule.body, command.rule.name, command.rule.ruleset, command.rule.span)]
    rewrite, rules = command.rewrite, list[Any]()
    span, matched = rewrite.span, b.Var(rewrite.span, "the-matched-term")
    ways = [(rewrite.lhs, rewrite.rhs), (rewrite.rhs, rewrite.lhs)][: 1 + isinstance(command, b.BiRewriteCommand)]
    for (old, new), suffix in zip(ways, ("", "-reversed")):
        head: list[Any] = [b.Union(span, matched, new)]
        if getattr(command, "subsume", False) and isinstance(old, b.Call):
            head.append(b.Change(span, b.Subsume(), old.name, old.args))
        name = rewrite.name and rewrite.name + suffix
        rules.append((head, [b.Eq(span, matched, old), *rewrite.conditions], name, command.name, span))
    return rules


def _add(egraph: Any, head: Sequence[Any], body: Sequence[Any], name: str, span: Any) -> None:
    from egglog import bindings as b

    try:
        egraph.run_program(_recording(head, body, name, USERS, span))
    except b.EggSmolError:  # it is wrong, or equates things other than tensors: as written, it tells which
        egraph.run_program(b.RuleCommand(b.Rule(span, list(head), list(body), name, USERS)))


def add_users_rules(egraph: Any, files: Sequence[RuleFile], stage: str) -> None:
    """A rule runs in both stages, unless its ruleset is named for one."""
    egraph.run_program(*egraph.parse_program(f"(ruleset {USERS})"))
    names: set[str] = set()
    for file in files:
        with _located(file, 1):
            commands = egraph.parse_program(file.text, file.name)
        for command in commands:
            kind, line = type(command).__name__, _line(file, command)
            with _located(file, line):
                if kind in _DECLARATIONS:
                    egraph.run_program(command)
                elif kind in ("RuleCommand", "RewriteCommand", "BiRewriteCommand"):
                    for head, body, given, ruleset, span in _rules_of(command):
                        name = given or f"{os.path.basename(file.name)}:{line}"
                        while name in names:
                            name += "'"
                        names.add(name)
                        if ruleset == stage or ruleset not in _STAGES:
                            _add(egraph, head, body, name, span)
                elif kind != "AddRuleset":
                    raise UsageError(f"{file.name}:{line}: a rule file may hold only rules, declarations and facts")
