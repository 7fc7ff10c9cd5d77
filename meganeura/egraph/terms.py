"""Nodes as terms of rewrites/language.egg, and terms as nodes. Shapes stay in NumPy's order on this side."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..ir import Node, Shape, make
from ..ir.flash import Attention
from ..ir.shapes import ELEMENTWISE, STRIDED, UNARY_COMPOSITES
from ..ops import Tensor, layout
from ..ops.core import apply
from ..ops.elementwise import where
from ..ops.losses import picked
from ..resources import resource
from .engine import Numbering

POINTWISE = {*ELEMENTWISE, *UNARY_COMPOSITES} - {"where"}
Term = tuple[Any, ...]  # a constructor's name, then its arguments other than tensors


@cache
def signatures() -> dict[str, list[str]]:
    """The sorts of each constructor's arguments."""
    text = (resource("rewrites") / "language.egg").read_text(encoding="utf-8")
    found = re.findall(r"^\(constructor (\w+) \((.*)\) Tensor\)", text, re.MULTILINE)
    return {name: sorts.split() for name, sorts in found if name not in ("Node", "Other")}


def term_of(node: Node) -> Term | None:
    """None for an op that the language does not look into."""
    op, attrs, rank = node.op, node.attrs, len(node.shape)
    if op in POINTWISE:
        return "Unary" if len(node.inputs) == 1 else "Binary", op
    if op == "const":  # egglog takes −0 for 0 and NaN for a number, so those stay opaque
        if attrs[0] == -math.inf:
            return "MinusInfinity", node.shape
        plain = math.isfinite(attrs[0]) and (attrs[0] != 0 or math.copysign(1, attrs[0]) > 0)
        return ("Const", float(attrs[0]), *attrs[1:]) if plain else None
    if op in ("where", "reshape", "broadcast", "gather", "iota", "band"):
        return op.title(), *attrs
    if op == "transpose":
        return "Transpose", tuple(axis - rank for axis in attrs[0])
    if op == "slice":
        cut = [axis for axis, n in enumerate(node.inputs[0].shape) if attrs[0][axis] != (0, n, 1)]
        return ("Slice", cut[0] - rank, *attrs[0][cut[0]][:2]) if len(cut) == 1 and attrs[0][cut[0]][2] == 1 else None
    if op == "concat":
        return "Concat", attrs[0] - rank
    if op in ("reduce", "logsumexp"):
        return "Reduce", attrs[1] if op == "reduce" else op, attrs[0] - rank
    if op in ("softmax", "log_softmax"):
        return "Along", op, attrs[0] - rank
    if op == "normalize":
        return ("Normalize", attrs[0], int(attrs[1])) if math.isfinite(attrs[0]) else None
    if op == "matmul":
        return "Matmul", *map(int, attrs)
    if op in ("scan", "scan_state"):
        return "Scan", op, 0
    return ("ScatterAdd",) if op == "scatter" and attrs == ("add",) else None


def _attention(
    q: Node,
    kt: Node,
    v: Node,
    bias: Node,
    keep: Node,
    scale: float,
    near: int,
    far: int,
    shape: Shape,
    fill: float | None = None,
) -> Node:
    *batch, queries, keys = bias.shape
    heads = batch[-1] if len(batch) > 1 else 1

    def in_heads(x: Node) -> Tensor:
        return Tensor(x).reshape(-1, heads, *x.shape[-2:])

    biased, dropped = (x.op != "const" or x.attrs[0] != neutral for x, neutral in ((bias, 0), (keep, 1)))
    form = Attention(scale, max(near, 1 - keys), min(far, queries - 1), biased, dropped, fill)
    operands = form.ordered(
        q=in_heads(q), k=in_heads(kt).swapaxes(2, 3), v=in_heads(v), bias=in_heads(bias), keep=in_heads(keep)
    )
    return apply("attention", operands, form).reshape(shape)._node


def _filled_attention(q: Node, kt: Node, v: Node, bias: Node, keep: Node, mask: Node, *rest: Any) -> Node:
    """The mask rides in the bias as +∞. A bias that is +∞ itself makes its row NaN, and so does a NaN in its place."""
    marked = Tensor(bias)
    if bias.op != "const" or bias.attrs[0] == math.inf:
        marked = where(marked == math.inf, math.nan, marked)
    if mask.op != "const" or not mask.attrs[0]:
        marked = where(Tensor(mask), marked, math.inf)
    return _attention(q, kt, v, marked._node, keep, *rest)


def _reduce(x: Node, kind: str, axis: int) -> Node:
    axis += len(x.shape)
    return make(kind, [x], axis) if kind == "logsumexp" else make("reduce", [x], axis, kind)


def _scan(*arguments: Any) -> Node:
    return make(arguments[-2], arguments[:-2], bool(arguments[-1]))


# Each takes the term's tensors, then its other arguments.
BUILDERS: dict[str, Callable[..., Node]] = {
    "Const": lambda value, shape, dtype: make("const", (), np.dtype(dtype).type(value).item(), shape, dtype),
    "MinusInfinity": lambda shape: make("const", (), -math.inf, shape, "float32"),
    "Iota": lambda n: make("iota", (), n),
    "Band": lambda *attrs: make("band", (), *attrs),
    "Unary": lambda x, op: make(op, [x]),
    "Binary": lambda x, y, op: make(op, [x, y]),
    "Where": lambda *inputs: make("where", inputs),
    "Reshape": lambda x, shape: make("reshape", [x], shape),
    "Broadcast": lambda x, shape: make("broadcast", [x], shape),
    "Transpose": lambda x, axes: make("transpose", [x], tuple(axis + len(axes) for axis in axes)),
    "Slice": lambda x, axis, start, count: layout.narrow(Tensor(x), axis, start, count)._node,
    "Concat": lambda x, y, axis: make("concat", [x, y], axis + len(x.shape)),
    "Reduce": _reduce,
    "Along": lambda x, op, axis: make(op, [x], axis + len(x.shape)),
    "Normalize": lambda x, eps, center: make("normalize", [x], eps, bool(center)),
    "Matmul": lambda a, b, flip_a, flip_b: make("matmul", [a, b], bool(flip_a), bool(flip_b)),
    "Gather": lambda *inputs: make("gather", inputs),
    "Pick": lambda x, at, shape: picked(Tensor(x).reshape(at.size, -1), Tensor(at).reshape(-1)).reshape(shape)._node,
    "ScatterAdd": lambda *inputs: make("scatter", inputs, "add"),
    "Attend": _attention,
    "AttendFilled": _filled_attention,
    "Scan": _scan,
    "GatedScan": _scan,
}


def _loading_rule(name: str) -> str:
    """Turns the rows of a table into terms. A row is the node, its operands, and its other arguments."""
    sorts = signatures()[name]
    order = sorted(range(len(sorts)), key=lambda i: sorts[i] != "Tensor")
    columns = " ".join("i64" if sorts[i] in ("Tensor", "Shape") else sorts[i] for i in order)
    wrapped = {"Tensor": "(Node x{})", "Shape": "(ShapeNumber x{})"}
    arguments = " ".join(wrapped.get(sort, "x{}").format(i) for i, sort in enumerate(sorts))
    return (
        f"(relation row-{name} (i64 {columns}))\n"
        f"(rule ((row-{name} t {' '.join(f'x{i}' for i in order)})) ((union (Node t) ({name} {arguments})))"
        f' :ruleset load :name "note-{name}")\n'
    )


class Encoding:
    """A graph as table rows, and the rules that load them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.ids = nodes, {node: t for t, node in enumerate(nodes)}
        self.facts: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self.terms: list[Term] = []
        self.examples: dict[int, Node] = {}  # of each kind of op that is `Other`
        self._shapes: dict[Shape, int] = {(): 0}
        self._kinds = Numbering()
        for node in nodes:
            self._add(node)
        self.loading = "".join(_loading_rule(name[4:]) for name in self.facts if name.startswith("row-"))

    def _shape(self, shape: Shape) -> int:
        if shape not in self._shapes:
            rest = self._shape(shape[:-1])
            self._shapes[shape] = len(self._shapes)
            self.facts["given-dim"].append((self._shapes[shape], shape[-1], rest))
        return self._shapes[shape]

    def _add(self, node: Node) -> None:
        t, inputs = self.ids[node], [self.ids[child] for child in node.inputs]
        self.facts["given-node"].append((t, self._shape(node.shape)))
        if term := term_of(node):
            arguments = [self._shape(x) if isinstance(x, tuple) else x for x in term[1:]]
            self.facts[f"row-{term[0]}"].append((t, *inputs, *arguments))
        else:
            kind = self._kinds[node.op, node.exact_attrs, *((x.shape, x.dtype) for x in node.inputs)]
            self.examples[kind], term = node, ("Other", kind)
            self.facts["given-other"].append((t, kind, len(inputs)))
            self.facts["given-arg"] += [(t, i, child) for i, child in enumerate(inputs)]
            if node.op in STRIDED:
                self.facts["rearranges"].append((kind,))
        self.terms.append(term)

    def add_levels(self) -> None:
        """What siblings.egg needs. Working it out by rules would take a round for each op on the longest path."""
        levels: dict[Node, int] = {}
        for t, node in enumerate(self.nodes):
            levels[node] = max(map(levels.__getitem__, node.inputs), default=0) + (node.op == "matmul")
            self.facts["given-level"].append((t, levels[node]))
            for operand in node.inputs if node.op == "matmul" else ():
                while operand.op == "transpose" and operand.attrs[0][:-2] == tuple(range(len(operand.shape) - 2)):
                    operand = operand.inputs[0]
                self.facts["upright"].append((self.ids[operand],))
