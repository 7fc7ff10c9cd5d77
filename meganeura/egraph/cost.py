"""What each choice in fusion costs, in picoseconds, from shapes and the device's constants."""

from __future__ import annotations

from typing import Any

from ..ir import Node, Target
from ..ir.shapes import ELEMENTWISE

_INDEXING = {"view": 1, "pad": 3, "concat": 4, "gather": 4, "iota": 1}  # instructions an element


def _picoseconds(seconds: float) -> int:
    return round(seconds * 1e12)


def store_cost(nbytes: int, launches: int, target: Target) -> int:
    return _picoseconds(launches * target.launch_seconds + nbytes / target.bytes_per_second)


def load_cost(node: Node, reads: int, target: Target) -> int:
    """An element that is read again comes from the cache."""
    return 1 + _picoseconds(node.nbytes * min(1, reads / node.size) / target.bytes_per_second)


def compute_cost(op: str, attrs: tuple[Any, ...], elements: int, target: Target) -> int:
    """Structured ops are never recomputed, so their cost is no part of any choice."""
    if op == "matmul":
        batch, m, n, k = attrs[0][:4]
        # Even a tiny product has the latency of its loop over k.
        return _picoseconds(target.launch_seconds + 2 * batch * m * n * k / target.matmul_flops)
    if op == "reduce":
        return _picoseconds(target.launch_seconds / 4 + 2 * elements * attrs[0].length / target.ops_per_second)
    return _picoseconds(elements * ELEMENTWISE.get(op, _INDEXING.get(op, 0)) / target.ops_per_second)
