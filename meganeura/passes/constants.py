"""Constant arrays that are functions of the index: counts, and causal or windowed masks.

Users build them in NumPy. As ops they take no memory, and rules can see what they are.
"""

from __future__ import annotations

import numpy as np

from ..ir import Node
from ..ir.types import INT32, as_dtype
from ..ops.attention import BAND
from ..ops.core import apply, arange, expand, full
from ..ops.elementwise import where
from ..ops.tensor import Tensor


def _band(array: np.ndarray) -> Tensor | None:
    """The array, if each of its matrices has one value on a run of diagonals and another elsewhere."""
    matrices = array.reshape(-1, *array.shape[-2:])
    bits = matrices.view(f"u{array.itemsize}")  # so that −0 is not 0, and NaN equals itself
    rows, columns = bits.shape[1:]
    edge = np.concatenate([bits[0, 0, :0:-1], bits[0, :, 0]])  # by row − column, from 1 − columns
    changes = np.flatnonzero(edge[1:] != edge[:-1]) + 1
    if not 1 <= len(changes) <= 2 or len(np.unique(edge)) > 2:
        return None
    if (bits != np.lib.stride_tricks.sliding_window_view(edge, columns)[:, ::-1]).any():
        return None
    low, high = (*changes, len(edge))[:2]
    if len(changes) == 1 and low > columns - 1:  # the band is the side with the main diagonal
        low, high = 0, low
    inside, outside = edge[[low, low - 1 if low else high]].view(array.dtype)
    band = apply(BAND, (), (rows, columns), int(low) + 1 - columns, int(high) - columns)
    if array.dtype == bool:
        return expand(band if inside else ~band, array.shape)
    return expand(where(band, *(full(band.shape, x, as_dtype(array.dtype)) for x in (inside, outside))), array.shape)


def generated(node: Node, array: np.ndarray) -> Node:
    """A constant as ops, if its contiguous `array` is of such a kind."""
    if node.dtype is INT32 and array.flat[-1] == array.size - 1 and (array.ravel() == np.arange(array.size)).all():
        return arange(array.size).reshape(array.shape)._node
    band = _band(array) if array.ndim >= 2 and min(array.shape[-2:]) > 1 else None
    return node if band is None else band._node
