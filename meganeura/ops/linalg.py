"""Matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

import numpy as np

from ..ir import Node, Op
from ..ir.kernel import Product
from ..ir.types import promote
from . import layout, reductions
from .arguments import argument_error, shape_error
from .core import Operand, apply, cast, expand, tensor
from .identity import may_be_identity
from .tensor import Tensor

__all__ = ["einsum", "matmul"]


def _gradients(g: Tensor, y: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> tuple[Tensor, Tensor]:
    assert not (flip_a or flip_b), "operands are flipped only by rewrites, after differentiation"
    return g @ b.swapaxes(-1, -2), a.swapaxes(-1, -2) @ g


def _carried(node: Node, operand: int, axis: int) -> int | None:
    first = len(node.shape) - 2
    return axis if axis < first else first + operand if axis == first + (operand ^ node.attrs[operand]) else None


def _product(node: Node) -> tuple[Product]:
    k = node.inputs[0].shape[-2 if node.attrs[0] else -1]
    return (Product(math.prod(node.shape[:-2]), node.shape[-2], node.shape[-1], k, *node.attrs),)


def _text(operands: list[str], product: Product) -> list[str]:
    sizes = "×".join(map(str, product[product.batch == 1 : 4]))
    return ["matmul", *(operand + ".T" * flipped for operand, flipped in zip(operands, product[4:])), sizes]


MATMUL = Op(  # whether each operand is read transposed
    "matmul",
    lambda a, b, flip_a, flip_b: ((*a.shape[:-2], a.shape[flip_a - 2], b.shape[-1 - flip_b]), a.dtype.computed),
    lambda a, b, flip_a, flip_b: (a.mT if flip_a else a) @ (b.mT if flip_b else b),
    _gradients,
    archetype="matmul",
    powers=lambda _: (1, 1),
    carries=_carried,
    multiplies=lambda _: True,
    flat=_product,
    text=_text,
)


def matmul(a: Operand, b: Operand) -> Tensor:
    """The matrix product `a @ b`, as in NumPy. Leading axes broadcast, and vectors are accepted."""
    a, b = tensor(a), tensor(b)
    if not a.ndim or not b.ndim:
        raise shape_error("matmul", "a scalar is no matrix; use *", a, b)
    left, right = (a.reshape(1, -1) if a.ndim == 1 else a), (b.reshape(-1, 1) if b.ndim == 1 else b)
    (m, k), (rows, n) = left.shape[-2:], right.shape[-2:]
    if k != rows:
        raise shape_error("matmul", f"the inner sizes {k} and {rows} differ", a, b)
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise shape_error("matmul", "the leading axes do not broadcast", a, b) from None
    dtype = promote(a.dtype, b.dtype)
    left, right = cast(left, dtype), cast(right, dtype)
    if not dtype.is_float:
        result = cast(reductions.sum(left[..., None] * right[..., None, :, :], -2), dtype)
    elif right.size == k * n:  # one tall product, so the weight's gradient needs no sum over the batch
        result = apply(MATMUL, [left.reshape(-1, k), right.reshape(k, n)], False, False)
    else:
        result = apply(MATMUL, [expand(left, (*batch, m, k)), expand(right, (*batch, k, n))], False, False)
    return result.reshape(*batch, *[m][: a.ndim - 1], *[n][: b.ndim - 1])


def _parse(equation: str, xs: list[Tensor]) -> tuple[list[str], str]:
    """A label for every axis of every operand and of the result. Axes under `...` get labels past ASCII."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in [*terms, right]):
        raise argument_error("einsum", f"cannot read the equation {equation!r}")
    spare = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, xs)]
    if len(terms) != len(xs) or any(n < 0 or (n and "..." not in term) for n, term in zip(spare, terms)):
        raise shape_error("einsum", f"{equation!r} does not name the operands' axes", *xs)
    dots = "".join(chr(0x100 + i) for i in range(max(spare)))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spare)]
    result = right.replace("...", dots)
    if len(set(result)) < len(result) or not set(dots) <= set(result) <= set("".join(terms)):
        raise argument_error("einsum", f"the result of {equation!r} repeats a label, has a new one, or lacks ...")
    return terms, result


def _arranged(x: Tensor, labels: str, order: Iterable[str]) -> Tensor:
    return layout.transpose(x, [labels.index(c) for c in order])


def _only(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    """Takes the diagonal of repeated labels, and sums over those that are not needed."""
    for c in dict.fromkeys(labels):
        while labels.count(c) > 1:
            first, last = labels.index(c), labels.rindex(c)
            n, others = x.shape[first], [i for i in range(x.ndim) if i not in (first, last)]
            square = layout.transpose(x, [*others, first, last])
            x = layout.narrow(square.reshape(*square.shape[:-2], n * n), -1, 0, n, n + 1)
            labels = "".join(labels[i] for i in others) + c
    if dropped := [i for i, c in enumerate(labels) if c not in needed]:
        x = reductions.sum(x, dropped)
    return x, "".join(c for c in labels if c in needed)


@may_be_identity
def einsum(equation: str, *operands: Operand) -> Tensor:
    """NumPy's `einsum`, with an `equation` such as "bij,bjk->bik". The `operands` are multiplied from left to right."""
    xs = [tensor(x) for x in operands]
    terms, result = _parse(equation, xs)
    sizes: dict[str, int] = {}
    for term, x in zip(terms, xs):
        for c, n in zip(term, x.shape):
            if n != sizes.setdefault(c, n) and 1 not in (n, sizes[c]):
                name = repr(c) if c.isascii() else "an axis under ..."
                raise shape_error("einsum", f"in {equation!r}, {name} is both {sizes[c]} and {n}", *xs)
            sizes[c] = max(n, sizes[c])
    xs = [expand(x, tuple(sizes[c] for c in term)) for term, x in zip(terms, xs)]

    def grouped(x: Tensor, labels: str, *groups: list[str]) -> Tensor:
        order = [c for group in groups for c in group]
        return _arranged(x, labels, order).reshape([math.prod(sizes[c] for c in group) for group in groups])

    a, own = _only(xs[0], terms[0], result + "".join(terms[1:]))
    for i in range(1, len(xs)):
        later = result + "".join(terms[i + 1 :])
        b, other = _only(xs[i], terms[i], later + own)
        batch = [c for c in own if c in other and c in later]
        inner = [c for c in own if c in other and c not in later]
        rows, columns = [c for c in own if c not in other], [c for c in other if c not in own]
        a, b = grouped(a, own, batch, rows, inner), grouped(b, other, batch, inner, columns)
        own = "".join(batch + rows + columns)
        a = (matmul(a, b) if inner else a * b).reshape([sizes[c] for c in own])
    return _arranged(a, own, result)
