"""Attention and rotary positions.

`attention` gives the result, and each row's logsumexp of scores as its top and the rest. `attention_grad` gives the
gradients of q, k and v. They are lowered to the passes of ir/attention.py, which also lists their operands.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..ir import Node, Op, Shape, Target, make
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


def _for_shaders(operands: Sequence[Tensor], form: Attention, backward: bool) -> list[Tensor]:
    parts = ["queries", "keys"] if backward else ["forward"]
    return [x for part in parts for x in results_of(apply(PASS, operands, form, part))]


def _for_tensor_cores(operands: Sequence[Tensor], form: Attention, backward: bool, rounded: bool) -> list[Tensor]:
    q, k, v = operands[:3]
    found = results_of(apply(TOKEN_PASS, operands, form, "backward" if backward else "forward", rounded))

    def by_heads(rows: Tensor, start: int, shape: Shape) -> Tensor:
        batch, heads, time, width = shape
        return layout.narrow(rows, 1, start, heads * width).reshape(batch, time, heads, width).swapaxes(1, 2)

    if not backward:
        return [by_heads(found[0], 0, (*q.shape[:3], v.shape[3])), reduce(Tensor.__add__, found[1])]
    start = q.shape[1] * q.shape[3] * (len(found) == 1)
    dk, dv = by_heads(found[-1], start, k.shape), by_heads(found[-1], start + k.shape[1] * k.shape[3], v.shape)
    return [by_heads(found[0], 0, q.shape), dk, dv]


def _lower(*arguments: Any, target: Target) -> list[Tensor]:
    *operands, form = arguments
    backward = "gradient" in form.named(operands)
    if not target.tensor_cores:
        return _for_shaders(operands, form, backward)
    if max(x.shape[3] for x in operands[:3]) * (2 if target.rounds else 4) > _WIDEST_TILE:
        return _spelled_out(*arguments)[:3] if backward else spelled_forward(*arguments)
    return _for_tensor_cores(operands, form, backward, target.rounds)


def _scaled(node: Node, scale: Tensor) -> Node:
    q, *others = node.inputs
    return make(ATTENTION, [(Tensor(q) * scale)._node, *others], node.attrs[0]._replace(scale=1.0))


def _pass(q: Any, k: Any, v: Any, form: Attention, part: str, rounded: bool = False) -> AttentionPass:
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = q.shape, v.shape
    return AttentionPass(part, batch, heads, kv_heads, queries, keys, width, value_width, form, rounded)


def _token_reference(*arguments: Any) -> list[np.ndarray]:
    *operands, form, part, rounded = arguments
    found = _reference(*operands, form)
    rows = [x.swapaxes(1, 2).reshape(len(x) * x.shape[2], -1) for x in found[: 1 if part == "forward" else 3]]
    if part == "forward":
        return [rows[0], np.stack([found[1], *[np.zeros_like(found[1])] * 2 * rounded])]
    return [np.hstack(rows)] if len(rows[0]) == len(rows[1]) else [rows[0], np.hstack(rows[1:])]


_WIDEST_TILE = 512  # bytes of a head's row. Tiles of wider ones do not fit in a multiprocessor's memory
_KERNEL: dict[str, Any] = {
    "archetype": "attention",
    "writes_itself": True,
    "flat": lambda node: (_pass(*node.inputs[:3], *node.attrs),),
    "text": lambda operands, x: [f"attention_{x.part}", *operands],
}
_RESULTS = {"forward": slice(2), "queries": slice(1), "keys": slice(1, 3)}  # of each pass
ATTENTION = with_results(
    "attention",
    _shapes,
    _reference,
    _gradients,
    _lower,
    targeted=True,
    carries=batched,
    tunable=(lambda form: (form.scale, form._replace(scale=1.0)), _scaled),
)
ATTENTION_GRAD = with_results(
    "attention_grad",
    _shapes,
    _reference,
    None,
    _lower,
    targeted=True,
    decomposition=lambda *x: _spelled_out(*x)[:3],
)
PASS = with_results(
    "attention_pass",
    lambda *arguments: _shapes(*arguments[:-1])[_RESULTS[arguments[-1]]],
    lambda *arguments: _reference(*arguments[:-1])[_RESULTS[arguments[-1]]],
    **_KERNEL,
)
TOKEN_PASS = with_results(
    "attention_token_pass", lambda *x: _pass(*x[:3], *x[-3:]).token_results, _token_reference, **_KERNEL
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
    """Scaled dot-product attention: `softmax(q @ kᵀ · scale + bias) @ v`.

    It runs as flash attention, which does not store the scores. A query that sees no key gives zeros.

    Args:
        q, k, v: Queries, keys and values, of shape (batch, heads, time, width). `k` and `v` may have another length
            than `q`, and fewer heads (grouped-query attention).
        causal: Lets no query see a later key. If there are more keys than queries, the last query is aligned with the
            last key. PyTorch aligns the first ones.
        mask: Bools that broadcast to (batch, heads, queries, keys). True means that the query sees the key.
        bias: Floats that broadcast to the same shape, and are added to the scores.
        window: A sliding window: how many keys a query sees, its own included. Without `causal` it sees as far ahead
            too.
        scale: By default 1 / √width.
        dropout: The probability of dropping an attention weight, in training.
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


def repeated(x: Tensor, heads: int) -> Tensor:
    batch, own, time, width = x.shape
    return expand(x[:, :, None], (batch, own, heads // own, time, width)).reshape(batch, heads, time, width)


def scores_of(given: dict[str, Tensor], form: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, where they count, and where they are not the fill."""
    q, k = given["q"], given["k"]
    seen = unfilled = apply(BAND, (), (q.shape[2], k.shape[2]), form.nearest, form.farthest)
    scores = linalg.matmul(q, repeated(k, q.shape[1]).swapaxes(2, 3)) * form.scale
    if form.biased:
        seen, scores = seen & (given["bias"] != -math.inf), scores + given["bias"]
    if form.fill is not None:
        unfilled = unfilled & (given["bias"] != math.inf) if form.biased else unfilled
        seen, scores = seen | ~unfilled, elementwise.where(unfilled, scores, form.fill)
    return scores, seen, unfilled


def spelled_forward(*arguments: Any) -> list[Tensor]:
    given = arguments[-1].named(arguments[:-1])
    scores, seen, _ = scores_of(given, arguments[-1])
    scores = elementwise.where(seen, scores, -math.inf)
    top = scores.max(-1, keepdims=True)
    top = elementwise.where(top == -math.inf, 0.0, top)
    total = elementwise.exp(scores - top).sum(-1, keepdims=True)
    rest = elementwise.log(elementwise.where(total == 0, 1.0, total))
    p = elementwise.exp(scores - top - rest) * given.get("keep", 1.0)
    return [linalg.matmul(p, repeated(given["v"], p.shape[1])), layout.stack([top, rest])]


def _spelled_out(*arguments: Any) -> list[Tensor]:
    """The gradients of q, k, v and the bias, made of primitives. They give that last one and all second derivatives."""
    form: Attention = arguments[-1]
    given = form.named(arguments[:-1])
    q, k, v, gradient, stats = (given[role] for role in ("q", "k", "v", "gradient", "stats"))
    all_k, all_v, keys = repeated(k, q.shape[1]), repeated(v, q.shape[1]), k.shape[2]
    scores, seen, unfilled = scores_of(given, form)
    p = elementwise.exp(elementwise.where(seen, scores - stats[0] - stats[1], -math.inf))
    keep = given.get("keep", 1.0)
    ds = p * (linalg.matmul(gradient, all_v.swapaxes(2, 3)) * keep - stats[2])
    ds = ds if form.fill is None else elementwise.where(unfilled, ds, 0.0)

    def over_groups(x: Tensor) -> Tensor:
        return x.reshape(k.shape[0], k.shape[1], -1, keys, x.shape[3]).sum(2)

    dk, dv = linalg.matmul(ds.swapaxes(2, 3), q), linalg.matmul((p * keep).swapaxes(2, 3), gradient)
    return [linalg.matmul(ds, all_k) * form.scale, over_groups(dk) * form.scale, over_groups(dv), ds]


def rope(x: Operand, positions: Operand = None, base: float = 10000.0) -> Tensor:
    """Rotary position embedding (RoPE) of (…, time, width), as in Llama.

    It rotates each pair of elements i and i + width/2 by the angle `position · base^(−2i/width)`. `positions` has the
    shape (time,) or (batch, time), and is 0, 1, 2, … by default.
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
