"""Attention and rotary positions.

The ops `attention` and `attention_lse` (each row's logsumexp of scores, as its top and the rest) take the forward
operands of ir/flash.py, and `attention_dq`, `_dk` and `_dv` all of them. They are lowered to three `flash` passes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..ir.flash import Attention
from ..ir.types import INT_MAX
from . import elementwise, layout, linalg, random
from .core import (
    Operand,
    apply,
    arange,
    argument_error,
    broadcasts_to,
    expand,
    floats,
    integer,
    shape_error,
    tensor,
    type_error,
)
from .modes import if_training
from .tensor import Tensor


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
        if mask.dtype == "float32":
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
    plain = apply("attention", form.ordered(**operands), form)
    if dropout == 0:
        return plain
    keep, factor = random.kept("attention", scores, dropout)
    form = form._replace(dropped=True)
    dropped = apply("attention", form.ordered(**operands, keep=elementwise.where(keep, factor, 0.0)), form)
    return if_training(dropped, plain)


def _repeated(x: Tensor, heads: int) -> Tensor:
    batch, own, time, width = x.shape
    return expand(x[:, :, None], (batch, own, heads // own, time, width)).reshape(batch, heads, time, width)


def spelled_out(operands: Sequence[Tensor], form: Attention) -> dict[str, Tensor]:
    """The gradients of attention made of primitives. They give the bias's gradient and all second derivatives."""
    given = form.named(operands)
    q, k, v, gradient, stats = (given[role] for role in ("q", "k", "v", "gradient", "stats"))
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    all_k, all_v = _repeated(k, heads), _repeated(v, heads)
    seen = unfilled = apply("band", (), (queries, keys), form.nearest, form.farthest)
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

    return {
        "bias": ds,
        "attention_dq": linalg.matmul(ds, all_k) * form.scale,
        "attention_dk": over_groups(linalg.matmul(ds.swapaxes(2, 3), q)) * form.scale,
        "attention_dv": over_groups(linalg.matmul((p * keep).swapaxes(2, 3), gradient)),
    }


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
