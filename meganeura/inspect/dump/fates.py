"""What became of each op of the differentiated graph, and of the traced one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...egraph import Effort, recognise
from ...egraph.rules import RuleFile, explanations
from ...ir import Node, toposort
from ...ir.loops import AT, CARRY, ENTER, EXITS, LOOP, STEP
from ...ir.node import RESULT
from ...passes.ancestors import Change, numbered
from ...passes.resolve import Resolved
from ...pipeline.stages import Stages

_LOWERED = {RESULT, STEP, AT, CARRY, ENTER, LOOP, *EXITS}  # beside the composites


class Fate(NamedTuple):
    fate: str  # "lowered", "rewritten" or "removed"
    by: list[str]
    equal: int | None


def _blamed(change: Change, users: tuple[RuleFile, ...]) -> Iterable[str]:
    """An e-class holds several ops, and knows the rules of them all. An op's own are those that name its kind."""
    if len(change.rules) < 2:
        return change.rules
    constructor, *op = change.kind
    named = re.compile(rf"\({constructor} " + "".join(f'(?:"{re.escape(x)}"|[^"])' for x in op))
    return [x for x in change.rules if named.search(explanations(users)[x].pattern)] or change.rules


def fates(
    ops: Sequence[Node], later: Iterable[Node], changes: Iterable[Change], users: tuple[RuleFile, ...]
) -> Iterator[tuple[int, Fate]]:
    """For the places of those `ops` that are not among the `later` nodes as they were."""
    living = {node.origin.ancestor for node in later}
    changed: dict[int, list[Change]] = defaultdict(list)
    for change in changes:
        changed[change.ancestor].append(change)

    def successors(i: int) -> list[int]:
        """The op, and those that took its place. One that does may lose it again in a later stage."""
        return toposort([i], lambda j: [x.equal for x in changed[j] if x.equal is not None and j not in living])

    def rules_of(places: Iterable[int]) -> list[str]:
        return sorted({rule for i in places for change in changed[i] for rule in _blamed(change, users)})

    for i, node in enumerate(ops):
        if node.op.given or node.number is not None:
            continue
        rules = rules_of([i])
        if (node.op.lowering or node.op in _LOWERED) and (i in living or not changed[i]):
            yield i, Fate("lowered", rules, None)
        elif i not in living:
            chain = successors(i)
            gone = [j for j in chain if j not in living]
            yield i, Fate("removed", rules or rules_of(gone), next((j for j in chain if j in living), None))
        elif rules:
            yield i, Fate("rewritten", rules, None)


def traced_fates(stages: Stages) -> Iterator[tuple[int, Fate]]:
    """Of the ops that rules replaced before differentiation. Compiling keeps no track of those, so it is done again."""
    settings, effort = stages.settings, Effort(without=stages.settings.without)
    if not settings.optimize:
        return
    own = Resolved(numbered(stages.traced), stages.training, settings.optimize).computation
    later = toposort(recognise(own, own.roots, settings.target, settings.rules, effort).roots)
    for i, (fate, by, equal) in fates(ops := toposort(stages.traced.roots), later, effort.changes, settings.rules):
        # Some rules hold back where a trainer takes the gradient of a gradient.
        if by and not ops[i].op.mark and stages.effort.rules_fired.keys() >= set(by):
            yield i, Fate("removed" if fate == "removed" else "rewritten", by, equal)
