"""Nested records as a table of JSON rows, and back.

A row is a class and its items, and an item is a number, a text or [the position of an earlier row]. Equal parts share
a row. The table starts with the `known` objects: the record classes, and all that must come back as the very same
object. So a file can make nothing else.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_CONTAINERS = list, tuple, dict
_SCALARS = type(None), bool, int, float, str


def _item(x: Any, given: dict[int, int], start: int, rows: dict[Any, int]) -> Any:
    """Not a closure, which would refer to itself and keep a dropped model's weights until the collector runs."""
    if type(x) in _SCALARS:
        return x
    if id(x) in given:
        return (given[id(x)],)
    items = (x.start, x.stop, x.step) if type(x) is range else x.items() if type(x) is dict else x
    row = given[id(type(x))], *(_item(part, given, start, rows) for part in items)
    return (rows.setdefault((row, *map(type, row)), start + len(rows)),)  # by type too, or True would be 1


def flatten(value: Any, known: Sequence[Any]) -> list[Any]:
    table, rows = [*_CONTAINERS, range, *known], dict[Any, int]()
    _item(value, {id(x): i for i, x in enumerate(table)}, len(table), rows)
    return [key[0] for key in rows]


def unflatten(rows: Sequence[Any], known: Sequence[Any]) -> Any:
    table = [*_CONTAINERS, range, *known]
    for number, *row in rows:
        kind, items = table[number], [table[x[0]] if type(x) is list else x for x in row]
        table.append(kind(items) if kind in _CONTAINERS else kind(*items))
    return table[-1]
