"""Fused kernels. Inside one, every tensor is a flat array and every view a map from flat index to flat index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .flash import Flash
from .node import Node
from .shapes import ELEMENTWISE, STRIDED
from .types import INT_MAX, INT_MIN, DType


class Value(NamedTuple):
    """One op of a kernel. `args` are positions of earlier values; a "load" has its slot as its attribute."""

    op: str
    args: tuple[int, ...]
    attrs: tuple[Any, ...]
    dtype: DType
    size: int


class Strides(NamedTuple):
    """Element i of the view, at coordinates c in `shape`, is element offset + Σ c · strides of its source."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Reduction(NamedTuple):
    kind: str
    outer: int
    length: int
    inner: int


def neutral(kind: str, dtype: DType) -> float:
    """The value that a reduction starts from."""
    low, high = (-math.inf, math.inf) if dtype == "float32" else (INT_MIN, INT_MAX)
    return {"sum": 0, "max": low, "min": high}[kind]


class Product(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    flip_a: bool
    flip_b: bool


class Table(NamedTuple):
    batch: int
    rows: int
    width: int
    picks: int
    mode: str


@dataclass(frozen=True)
class Kernel:
    """The code of a kernel, free of names and addresses: equal kernels are compiled once."""

    values: tuple[Value, ...]
    stores: tuple[tuple[int, int], ...]  # (value, slot)
    slots: tuple[DType, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.values, self.stores, self.slots))

    @property
    def size(self) -> int:
        """Of the first result. The others have the same, unless that is a statistic of their rows."""
        return self.values[self.stores[0][0]].size

    @property
    def anchors(self) -> list[int]:
        """The values that set the kernel's loops. Only reductions over the same rows come more than once."""
        return [i for i, value in enumerate(self.values) if value.op in ANCHORS]

    def loads_in_step(self, through_reductions: bool = False) -> list[int]:
        """The loads that are read only at the element which is about to be written, or else to be reduced."""
        elsewhere: set[int] = set()
        for i, value in reversed(list(enumerate(self.values))):
            if through_reductions and value.op == "reduce":
                continue
            if i in elsewhere or value.op not in ELEMENTWISE:
                elsewhere.update(value.args[1:] if value.op == "scatter" else value.args)
        return [i for i, value in enumerate(self.values) if value.op == "load" and i not in elsewhere]

    @property
    def in_step(self) -> frozenset[int]:
        """The slots that are read only at the element which is about to be written."""
        return frozenset(self.values[i].attrs[0] for i in self.loads_in_step())

    @cached_property
    def archetype(self) -> str:
        if not self.anchors:
            return "map" if all(self.values[value].size == self.size for value, _ in self.stores) else "rows"
        anchor = self.values[self.anchors[0]]
        if anchor.op == "reduce":
            return "rows" if anchor.attrs[0].inner == 1 else "columns"
        return {"flash": "attention", "sweep": "scan"}.get(anchor.op, anchor.op)


STRUCTURED = frozenset({"scatter", "flash", "sweep"})  # anchors that write their own result
ANCHORS = STRUCTURED | {"reduce", "matmul"}


@dataclass(frozen=True)
class Fused:
    """A kernel applied to tensors of a graph. Its slots are `reads`, then `writes`."""

    kernel: Kernel
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    members: tuple[Node, ...] = ()  # the ops that it computes
    rules: tuple[str, ...] = ()  # the fusion rules that put them there


def is_alias(node: Node) -> bool:
    """Whether the node is its first input, element for element."""
    if node.op in STRIDED:
        return node.size == node.inputs[0].size and strides_of(node)[1:] in (((1,), 0), ((), 0))
    return node.op == "reduce" and node.size == node.inputs[0].size


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def strides_of(view: Node) -> Strides:
    """A view's index map with as few axes as possible, so equal maps are equal records."""
    source = view.inputs[0].shape
    strides, offset = row_major(source), 0
    if view.op == "reshape":
        strides = row_major(view.shape)
    elif view.op == "transpose":
        strides = [strides[axis] for axis in view.attrs[0]]
    elif view.op == "broadcast":
        strides = [0] * (len(view.shape) - len(source)) + [s if n > 1 else 0 for s, n in zip(strides, source)]
    elif view.op == "slice":
        offset = sum(start * stride for (start, _, _), stride in zip(view.attrs[0], strides))
        strides = [step * stride for (_, _, step), stride in zip(view.attrs[0], strides)]
    else:
        axis, _, step, dilation = view.attrs
        strides[axis : axis + 1] = [strides[axis] * step, strides[axis] * dilation]
    axes: list[tuple[int, int]] = []
    for size, stride in zip(view.shape, strides):
        if size > 1 and axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    return Strides(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), offset)


def flat_form(node: Node) -> tuple[str, tuple[Any, ...]]:
    """A primitive's op and attributes as a kernel holds them: complete without its inputs' shapes."""
    shapes = [child.shape for child in node.inputs]
    if node.op in STRIDED:
        return "view", (strides_of(node),)
    if node.op == "pad":
        return "pad", (node.shape, shapes[0], node.attrs[0], repr(node.attrs[1]))
    if node.op == "concat":
        axis = node.attrs[0]
        return "concat", (math.prod(node.shape[:axis]), *(math.prod(shape[axis:]) for shape in shapes))
    if node.op == "reduce":
        axis, kind = node.attrs
        return "reduce", (Reduction(kind, math.prod(node.shape[:axis]), shapes[0][axis], row_major(node.shape)[axis]),)
    if node.op == "matmul":
        k = shapes[0][-2 if node.attrs[0] else -1]
        return "matmul", (Product(math.prod(node.shape[:-2]), node.shape[-2], node.shape[-1], k, *node.attrs),)
    if node.op in ("gather", "scatter"):
        batch, rows, width = shapes[0]
        return node.op, (Table(batch, rows, width, shapes[1][1], node.attrs[0] if node.attrs else ""),)
    if node.op == "flash":
        (batch, heads, queries, width), (_, kv_heads, keys, value_width) = shapes[0], shapes[2]
        return "flash", (
            Flash(node.attrs[1], batch, heads, kv_heads, queries, keys, width, value_width, node.attrs[0]),
        )
    if node.op == "sweep":
        return node.op, node.attrs
    # A number is kept as text, under which NaN equals NaN and −0 differs from 0.
    return node.op, (repr(node.attrs[0]),) if node.op == "const" else ()
