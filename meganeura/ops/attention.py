"""Attention and rotary positions.

`attention` gives the result, and each row's logsumexp of scores as its top and the rest. `attention_grad` gives the
gradients of q, k and v. They are lowered to the three passes of ir/attention.py, which also lists their operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import Node, Op, Shape, make
from ..ir.attention import Attention, AttentionPass
from ..ir.op import batched
from ..ir.types import BOOL, INT_MAX
from . import elementwise, layout, linalg, random, reductions
from .arguments import argument_error, broadcasts_to, integer, shape_error, type_error
from .core import Operand, apply, arange, expand, floats, full, results_of, tensor, with_results
from .marks import if_training
from .tensor import Tensor

__all__ = ["attention", "rope"]


def _band(shape: tuple[int, int], nearest: int, farthest: int) -> np.ndarray:
    distance = np.arange(shape[0])[:, None] - np.arange(shape[1])
    return (nearest <= distance) & (distance <= farthest)


def _lower_band(shape: Shape, nearest: int, farthest: int) -> Tensor:
    distance = arange(shape[0])[:, None] - arange(shape[1])
    return (distance >= nearest) & (distance <= farthest)


BAND = Op("band", lambda shape, *_: (shape, BOOL), _band, None, _lower_band)  # true where row − column is within bounds


def _reference(*arguments: Any) -> list[np.ndarray]:
    """The forward results, or with the backward operands the gradients."""
    form: Attention = arguments[-1]
    given = form.named(arguments[:-1])
    q, k, v = given["q"], given["k"], given["v"]
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    bias, keep = given.get("bias", 0), given.get("keep", 1)
    seen = _band((q.shape[2], k.shape[2]), form.nearest, form.farthest)
    seen = seen if form.fill is None else seen & (bias != np.inf)
    scores = np.where(bias != -np.inf, q @ k.mT * form.scale + bias, -np.inf)
    scores = np.where(seen, scores, -np.inf if form.fill is None else form.fill)
    if "gradient" not in given:
        top = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
        rest = np.nan_to_num(reductions.logsumexp_of_array(scores - top, -1), nan=np.nan, neginf=0)
        return [(np.exp(scores - top - rest) * keep) @ v, np.stack([top, rest])]
    gradient, (top, rest, delta) = given["gradient"], given["stats"]
    p = np.exp(scores - top - rest)
    ds = p * seen * (gradient @ v.mT * keep - delta) * form.scale
    by_heads = ds.mT @ q, (p * keep).mT @ gradient
    return [ds @ k, *(x.reshape(len(q), -1, group, *x.shape[2:]).sum(2) for x in by_heads)]


def _shapes(q: Node, k: Node, v: Node, *rest: Any) -> list[Shape]:
    forward = [(*q.shape[:-1], v.shape[-1]), (2, *q.shape[:-1], 1)]
    return [q.shape, k.shape, v.shape] if "gradient" in rest[-1].named([q, k, v, *rest[:-1]]) else forward


def _gradients(gs: Sequence[Tensor | None], ys: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    """The two parts of the logsumexp are only ever used as their sum, so the top counts as a constant."""
    (*operands, form), (g, of_rows), (y, lse) = arguments, gs, ys
    terms = [*([] if g is None else [(g * y).sum(-1, keepdims=True)]), *([] if of_rows is None else [-of_rows[1]])]
    stats = layout.concat([lse, sum(terms[1:], terms[0])[None]])
    given = form.ordered(**form.named(operands), gradient=full(y.shape, 0) if g is None else g, stats=stats)
    gradients = results_of(apply(ATTENTION_GRAD, given, form))
    return gradients + _spelled_out(*given, form)[3:] if form.biased else gradients


def _passes(*parts: str) -> Any:
    return lambda *arguments: [
        x for part in parts for x in results_of(apply(PASS, arguments[:-1], arguments[-1], part))
    ]


def _scaled(node: Node, scale: Tensor) -> Node:
    q, *others = node.inputs
    return make(ATTENTION, [(Tensor(q) * scale)._node, *others], node.attrs[0]._replace(scale=1.0))


def _pass(node: Node) -> tuple[AttentionPass]:
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = node.inputs[0].shape, node.inputs[2].shape
    return (AttentionPass(node.attrs[1], batch, heads, kv_heads, queries, keys, width, value_width, node.attrs[0]),)


_RESULTS = {"forward": slice(2), "queries": slice(1), "keys": slice(1, 3)}  # of each pass
ATTENTION = with_results(
    "attention",
    _shapes,
    _reference,
    _gradients,
    _passes("forward"),
    carries=batched,
    tunable=(lambda form: (form.scale, form._replace(scale=1.0)), _scaled),
)
ATTENTION_GRAD = with_results(
    "attention_grad",
    _shapes,
    _reference,
    None,
    _passes("queries", "keys"),
    decomposition=lambda *x: _spelled_out(*x)[:3],
)
PASS = with_results(
    "attention_pass",
    lambda *arguments: _shapes(*arguments[:-1])[_RESULTS[arguments[-1]]],
    lambda *arguments: _reference(*arguments[:-1])[_RESULTS[arguments[-1]]],
    archetype="attention",
    writes_itself=True,
    flat=_pass,
    text=lambda operands, x: [f"attention_{x.part}", *operands],
)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    causal: bool = False,
    mask: Operand = None,
    bias: Operand = None,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(q kᵀ · scale + bias) v on (batch, heads, time, width), without storing the scores.

    `k` and `v` may have fewer heads or another length. `mask` (True attends) and `bias` broadcast to
    (batch, heads, Tq, Tk). `causal` aligns the last query with the last key. `window` counts the keys seen, the
    query's own included; without `causal` it reaches as far ahead too. A query that sees no key gives zeros.
    """
    q, k, v = floats(q), floats(k), floats(v)
    if getattr(causal, "ndim", 0):  # PyTorch has the mask in this place
        raise argument_error("attention", "the fourth argument is causal; pass a mask as mask=")
    if not q.ndim == k.ndim == v.ndim == 4:
        raise shape_error("attention", "q, k and v must be (batch, heads, time, width)", q, k, v)
    (batch, heads, queries, width), keys = q.shape, k.shape[2]
    if k.shape[:3] != v.shape[:3] or k.shape[0] != batch or k.shape[3] != width or heads % k.shape[1]:
        problem = "k and v must agree up to width, and k must have q's batch and width and a divisor of its heads"
        raise shape_error("attention", problem, q, k, v)
    scores = (batch, heads, queries, keys)
    mask, bias = None if mask is None else tensor(mask), None if bias is None else floats(bias)
    for name, given in (("mask", mask), ("bias", bias)):
        if given is not None and not broadcasts_to(given.shape, scores):
            raise shape_error("attention", f"the {name} must broadcast to {scores}", q, k, v, given)
    if mask is not None:
        if mask.dtype.is_float:
            raise type_error("attention", "the mask must be bools (True attends); pass floats as bias=", mask)
        bias = elementwise.where(mask, 0.0 if bias is None else bias, -math.inf)

    if (bias is not None or dropout) and math.prod(scores) > INT_MAX:
        # The scores are never stored, but a bias and dropout number them in int32, so a large batch goes in halves.
        if batch == 1:
            raise shape_error("attention", "with a mask, a bias or dropout, heads × Tq × Tk must be below 2³¹", q, k, v)
        halves = []
        for half in (slice(batch // 2), slice(batch // 2, None)):
            part = bias[half] if bias is not None and bias.ndim == 4 and len(bias) > 1 else bias
            halves.append(attention(q[half], k[half], v[half], causal, None, part, window, scale, dropout))
        return layout.concat(halves)

    own = queries - keys  # i − j for a query's own key
    reach = queries + keys if window is None else integer("attention", "window", window, 1) - 1
    nearest, farthest = max(own if causal else own - reach, 1 - keys), min(own + reach, queries - 1)
    form = Attention(width**-0.5 if scale is None else float(scale), nearest, farthest, bias is not None, False)
    operands = {"q": q, "k": k, "v": v} | ({} if bias is None else {"bias": expand(bias, scores)})
    plain = results_of(apply(ATTENTION, form.ordered(**operands), form))[0]
    if dropout == 0:
        return plain
    keep, factor = random.kept("attention", scores, dropout)
    form = form._replace(dropped=True)
    dropped = apply(ATTENTION, form.ordered(**operands, keep=elementwise.where(keep, factor, 0.0)), form)
    return if_training(results_of(dropped)[0], plain)


def _repeated(x: Tensor, heads: int) -> Tensor:
    batch, own, time, width = x.shape
    return expand(x[:, :, None], (batch, own, heads // own, time, width)).reshape(batch, heads, time, width)


def _spelled_out(*arguments: Any) -> list[Tensor]:
    """The gradients of q, k, v and the bias, made of primitives. They give that last one and all second derivatives."""
    form: Attention = arguments[-1]
    given = form.named(arguments[:-1])
    q, k, v, gradient, stats = (given[role] for role in ("q", "k", "v", "gradient", "stats"))
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    all_k, all_v = _repeated(k, heads), _repeated(v, heads)
    seen = unfilled = apply(BAND, (), (queries, keys), form.nearest, form.farthest)
    scores = linalg.matmul(q, all_k.swapaxes(2, 3)) * form.scale
    if form.biased:
        seen, scores = seen & (given["bias"] != -math.inf), scores + given["bias"]
    if form.fill is not None:
        unfilled = unfilled & (given["bias"] != math.inf) if form.biased else unfilled
        seen, scores = seen | ~unfilled, elementwise.where(unfilled, scores, form.fill)
    p = elementwise.exp(elementwise.where(seen, scores - stats[0] - stats[1], -math.inf))
    keep = given.get("keep", 1.0)
    ds = p * (linalg.matmul(gradient, all_v.swapaxes(2, 3)) * keep - stats[2])
    ds = ds if form.fill is None else elementwise.where(unfilled, ds, 0.0)

    def over_groups(x: Tensor) -> Tensor:
        return x.reshape(k.shape[0], k.shape[1], -1, keys, x.shape[3]).sum(2)

    dk, dv = linalg.matmul(ds.swapaxes(2, 3), q), linalg.matmul((p * keep).swapaxes(2, 3), gradient)
    return [linalg.matmul(ds, all_k) * form.scale, over_groups(dk) * form.scale, over_groups(dv), ds]


def rope(x: Operand, positions: Operand = None, base: float = 10000.0) -> Tensor:
    """Rotary position embedding of (…, time, width): rotates elements i and i + width/2 by position · base^(−2i/width).

    `positions` is (time,), or (batch, time) for the first axis of `x`; by default 0, 1, 2, ….
    """
    x = floats(x)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise shape_error("rope", "needs (…, time, width) with an even width", x)
    time, width = x.shape[-2:]
    given = floats(arange(time) if positions is None else positions)
    places = given.reshape(given.shape[0], *[1] * (x.ndim - 3), -1) if given.ndim == 2 and x.ndim > 2 else given
    if not broadcasts_to(places.shape, x.shape[:-1]):
        raise shape_error("rope", "positions must be (time,) or (batch, time)", x, given)
    angles = places[..., None, None] * float(base) ** (-np.arange(0, width, 2) / width)
    halves = x.reshape(*x.shape[:-1], 2, width // 2)
    sine = elementwise.sin(angles) * (arange(2)[:, None] * 2 - 1)
    return (halves * elementwise.cos(angles) + layout.flip(halves, -2) * sine).reshape(x.shape)
