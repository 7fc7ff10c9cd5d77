"""Which elements of its operands a value needs, for one of its own."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.index import Index, ravel, unravel
from ..ir.kernel import Value


class Needs(NamedTuple):
    operands: list[tuple[int, Index]]  # a value and an index into it, which is always in range
    tests: list[Index]  # of a pad or a concat: the first operand is the result where all are ≥ 0


def _pad(value: Value, index: Index) -> Needs:
    axes: list[tuple[int, int, int, int]] = []  # size, source's size, before, step
    for size, length, (before, _, step) in zip(*value.attrs[:3]):
        if axes and size == length and axes[-1][3] == 1:  # an axis with no padding is part of the one before
            outer = axes.pop()
            axes.append((outer[0] * size, outer[1] * size, outer[2] * size, 1))
        else:
            axes.append((size, length, before, step))
    coordinates, tests = [], []
    for coordinate, (_, length, before, step) in zip(unravel(index, [axis[0] for axis in axes]), axes):
        safe, inside = (coordinate - before).within((length - 1) * step + 1)
        coordinates.append(safe // step)
        tests += [*inside, (safe % step) * -1]
    return Needs([(value.args[0], ravel(coordinates, [axis[1] for axis in axes]))], [t for t in tests if t.low < 0])


def _concat(value: Value, index: Index) -> Needs:
    outer, first, second = value.attrs
    row, column = unravel(index, (outer, first + second))
    (left, tests), (right, _) = column.within(first), (column - first).within(second)
    return Needs([(value.args[0], row * first + left), (value.args[1], row * second + right)], tests)


def gather_parts(value: Value, index: Index) -> tuple[Index, Index]:
    """Where a gather finds its row number, and its place in the table if that were 0."""
    table = value.attrs[0]
    pick, column = unravel(index, (table.batch * table.picks, table.width))
    return pick, (pick // table.picks) * (table.rows * table.width) + column


def needs(value: Value, index: Index) -> Needs:
    if value.op == "view":
        shape, strides, offset = value.attrs[0]
        source = sum((c * stride for c, stride in zip(unravel(index, shape), strides)), Index(offset))
        return Needs([(value.args[0], source)], [])
    if value.op == "pad":
        return _pad(value, index)
    if value.op == "concat":
        return _concat(value, index)
    if value.op == "gather":
        return Needs([(value.args[1], gather_parts(value, index)[0])], [])
    return Needs([(arg, index) for arg in value.args], [])
