"""Random draws. Each is a pure hash of the call's key, its place in the code, its step and the element's index."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..ir import Op
from ..ir.types import FLOAT32, INT32
from . import arguments, core, elementwise, layout, reductions
from .advice import numpy_keywords
from .arguments import argument_error, axis_of, broadcasts_to, integer, shape_error
from .core import Operand, apply, arange, cast, expand, floats
from .identity import may_be_identity
from .marks import if_training
from .tensor import Tensor

__all__ = ["categorical", "integers", "normal", "uniform"]

# Only the order of the numbers counts: a program numbers its own draws from 0.
_serials = itertools.count()
enclosing = ContextVar[tuple[Tensor, ...]]("enclosing", default=())  # the steps of the loops that are being traced


def hash_bits(key: Any, index: Any) -> np.ndarray:
    """Two rounds of multiply and shift, keyed before each. kernels/*/prelude do the same."""
    secret = np.asarray(key).astype(np.uint32)
    x: np.ndarray = np.asarray(index).astype(np.uint32)
    with np.errstate(over="ignore"):
        for salt in (secret, secret * np.uint32(0x9E3779B9) + np.uint32(1)):
            x = x ^ salt
            x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
            x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
            x = x ^ (x >> 16)
    return x.astype(np.int32)


HASH = core.elementwise("hash", hash_bits, takes=((INT32,), (INT32,)), cost=20)
RANDOM_KEY = Op("random_key", lambda serial: ((), INT32), shown=0)  # a program puts its own in its place


def __dir__() -> list[str]:
    return __all__


def _bits(op: str, shape: int | Iterable[int], count: int = 24) -> Tensor:
    """Random bits for each element: by default as many as a float32 holds exactly."""
    sizes = arguments.integers(op, "a size", shape, 0)
    n = math.prod(sizes)
    key = apply(RANDOM_KEY, (), next(_serials))
    for step in enclosing.get():
        key = apply(HASH, [key, step])
    return (apply(HASH, [expand(key, (n,)), arange(n)]) & (2**count - 1)).reshape(sizes)


def uniform(shape: int | Iterable[int] = ()) -> Tensor:
    """Draws numbers evenly from 0 up to, but not including, 1."""
    return cast(_bits("random.uniform", shape), FLOAT32) * 2.0**-24


def normal(shape: int | Iterable[int] = ()) -> Tensor:
    """Draws numbers from the standard normal distribution."""
    radius = elementwise.sqrt(-2 * elementwise.log(1 - uniform(shape)))
    return radius * elementwise.cos(2 * math.pi * uniform(radius.shape))


def integers(low: int, high: int | None = None, shape: int | Iterable[int] = ()) -> Tensor:
    """Draws integers from `low` up to, but not including, `high`. Without `high`, it draws from 0 up to `low`.

    There may be at most 2²⁴ to choose from. Each is then as likely as any other, to within one part in 128.
    """
    op = "random.integers"
    low, high = (0, low) if high is None else (low, high)
    low, high = integer(op, "low", low), integer(op, "high", high)
    if not 0 < high - low <= 2**24 or low < -(2**31) or high > 2**31:
        raise argument_error(op, f"from low={low} up to high={high} there must be 1 to 2**24 values of int32")
    return _bits(op, shape, 31) % (high - low) + low


@numpy_keywords
def categorical(logits: Operand, axis: int = -1, shape: int | Iterable[int] | None = None) -> Tensor:
    """Draws positions along `axis`, with the probabilities `softmax(logits)`. It stands for PyTorch's `multinomial`.

    By default there is one draw for each distribution. For more, give a `shape` to which the other axes broadcast. If a
    logit is NaN, or all are −inf, the position is a valid one but means nothing.
    """
    op, logits = "random.categorical", floats(logits)
    logits = layout.moveaxis(logits, axis_of(op, logits, axis), -1)
    sizes = logits.shape[:-1] if shape is None else arguments.integers(op, "a size", shape, 0)
    if not broadcasts_to(logits.shape[:-1], sizes):
        raise shape_error(op, f"the distributions, of shape {logits.shape[:-1]}, do not broadcast to {sizes}", logits)
    # Each class waits an exponential time at its rate, and the first wins. Short waits decide, so they get all 31 bits.
    u = (cast(_bits(op, (*sizes, logits.shape[-1]), 31), FLOAT32) + 0.5) * (2.0**-31 - 2.0**-54)
    return reductions.argmax(logits - logits.max(-1, keepdims=True) - elementwise.log(-elementwise.log1p(-u)), -1)


def kept(op: str, shape: Iterable[int], p: float) -> tuple[Tensor, float]:
    """Which elements dropout keeps, and by what it scales them."""
    if not 0 <= p <= 1:
        raise argument_error(op, f"the dropout probability must be from 0 to 1, not {p}")
    return _bits(op, shape) >= round(p * 2**24), 1 / (1 - p) if p < 1 else 0.0


@may_be_identity
def dropout(x: Operand, p: float = 0.5) -> Tensor:
    """In training, sets each element to 0 with probability `p`, and multiplies the others by 1 / (1 − p).

    In evaluation it returns `x`.
    """
    x = floats(x)
    if p == 0:
        return x
    keep, scale = kept("dropout", x.shape, p)
    return if_training(x * elementwise.where(keep, scale, 0.0), x)
