"""A model as text: its tree of modules, their weights' shapes, and how many numbers are trained and frozen."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..ops.state import Parameter, State

_MOST_INLINE = 64  # characters of a module's weights; more get a line each


class _Row(NamedTuple):
    name: str
    kind: str
    weights: str = ""
    counts: tuple[int, int] = 0, 0  # trained and frozen
    children: tuple[_Row, ...] = ()


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "_children")


def _holds_state(value: Any) -> bool:
    return isinstance(value, State) or _is_module(value)


def _parts(items: Iterable[tuple[Any, Any]], above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Weights, modules and a Sequential's functions, also from inside lists and dicts."""
    for key, item in (pair for pair in items if id(pair[1]) not in above):
        name = str(key) if str(key).isprintable() else repr(key)
        if _holds_state(item) or (isinstance(key, int) and callable(item)):
            yield name, item
        elif isinstance(item, list | tuple | dict):
            inner = _parts(item.items() if isinstance(item, dict) else enumerate(item), (*above, id(item)))
            is_record = hasattr(item, "_fields")  # whose functions are settings, not layers
            yield from ((f"{name}.{rest}", x) for rest, x in inner if not is_record or _holds_state(x))


def _described(state: State) -> str:
    variable = state._variable
    notes = ["buffer"] if not isinstance(state, Parameter) else ["frozen"] * state.frozen
    stored = [getattr(variable.stored, "name", "")] * (variable.stored is not variable.dtype)
    return " ".join([str(state.shape), *stored, *notes])


def _row(name: str, module: Any, path: str, above: tuple[int, ...], seen: dict[int, str]) -> _Row:
    """What is shared counts where it stands first. `seen` has those paths."""
    weights, children, above = list[_Row](), list[_Row](), (*above, id(module))
    for key, part in _parts(module._children(), above):
        if not _holds_state(part):
            children.append(_Row(key, getattr(part, "__name__", type(part).__name__)))
        elif (first := seen.setdefault(id(part), path + key)) != path + key:
            (weights if isinstance(part, State) else children).append(_Row(key, f"= {first}"))
        elif isinstance(part, State):
            size = part.size * isinstance(part, Parameter)
            weights.append(_Row(key, _described(part), counts=(0, size) if part._variable.frozen else (size, 0)))
        else:
            children.append(_row(key, part, f"{path}{key}.", above, seen))
    trained, frozen = (sum(x.counts[i] for x in (*weights, *children)) for i in range(2))
    if len(inline := ", ".join(f"{x.name} {x.kind}" for x in weights)) > _MOST_INLINE:
        inline, children = "", weights + children
    return _Row(name, module._shown_class(), inline, (trained, frozen), tuple(children))


def _lines(rows: Iterable[_Row], indent: str) -> Iterator[tuple[str, ...]]:
    """Neighbours in a list that are alike stand once."""

    def likeness(placed: tuple[int, _Row]) -> object:
        place, row = placed
        owner, _, last = row.name.rpartition(".")
        return (owner, int(last) - place, row[1:]) if last.isdecimal() else place

    for _, alike in itertools.groupby(enumerate(rows), likeness):
        row, *others = (row for _, row in alike)
        name = f"{row.name}-{others[-1].name.rpartition('.')[2]}" if others else row.name
        kind = f"{len(others) + 1} x {row.kind}, each" if others else row.kind
        yield f"{indent}{name}: {kind}" if name else kind, row.weights, *(f"{n:,}" * bool(n) for n in row.counts)
        yield from _lines(row.children, indent + "  ")


def summary(module: Any) -> str:
    root = _row("", module, "", (), {})
    top, *rest = _lines([root], "")
    table = [("", "", "trained", "frozen"), (*top[:2], *(f"{n:,}" for n in root.counts)), *rest]
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(format, row, map("{}{}".format, "<<>>", widths))).rstrip() for row in table)
