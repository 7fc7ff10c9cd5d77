"""The passes that attention is made of: what each reads. ops/attention.py puts them together."""

from __future__ import annotations

from typing import NamedTuple

SCORED = ("bias", "keep")  # the operands that are as large as the scores


class Attention(NamedTuple):
    """Query i sees key j where `nearest` ≤ i − j ≤ `farthest`."""

    scale: float
    nearest: int
    farthest: int
    biased: bool
    dropped: bool

    @property
    def operands(self) -> list[str]:
        """`keep` is dropout's multiplier. Only the backward passes take the result's gradient, and `stats`: each row's
        top score, the log of its Σ exp(score − top), and its Σ gradient · result. The first two stay apart because a
        top of −10⁹ would swallow the log."""
        return ["q", "k", "v", *["bias"][: self.biased], *["keep"][: self.dropped], "gradient", "stats"]


class Flash(NamedTuple):
    part: str  # "forward" stores the result and the first two statistics; "queries" dq; "keys" dk and dv
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    form: Attention
