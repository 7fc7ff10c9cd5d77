"""Says in words what an op or a kernel works for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..ir import Node
from ..ir.kernel import Fused

_MOST_LISTED = 2


def lead_of(fused: Fused) -> Node:
    """The op that a kernel is known by: the one that sets its loops, or else its first result."""
    anchors = [x for x in fused.members if x.op.archetype]
    return next((x for x in anchors if x.op.archetype == fused.kernel.archetype), [*anchors, fused.writes[0]][0])


def line_of(source: str) -> str:
    return repr(os.path.basename(source))[1:-1]


def work_of(purpose: str, module: str) -> str:
    return f"{purpose} of {module!r}" if module else purpose


def without_numbers(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def starred(paths: Iterable[str]) -> str:
    """Paths that are equal `without_numbers`, as one. A star stands for numbers that differ, as in 'blocks.*.up'."""
    return ".".join(x[0] if len(set(x)) == 1 else "*" for x in zip(*(path.split(".") for path in paths)))


def summary_of(works: Iterable[tuple[str, str]]) -> str:
    """Of purposes with their modules."""
    alike: dict[tuple[str, str], set[str]] = {}
    for purpose, module in works:
        alike.setdefault((purpose, without_numbers(module)), set()).add(module)
    texts = [work_of(purpose, starred(modules)) for (purpose, _), modules in alike.items()]
    more = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
