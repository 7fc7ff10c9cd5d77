"""The passes that attention is made of: what each reads. ops/attention.py puts them together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from .types import Shape

T = TypeVar("T")
MATRICES = ("q", "k", "v", "gradient")  # the operands that are multiplied
SCORED = ("bias", "keep")  # the operands that are as large as the scores


class Attention(NamedTuple):
    """Query i sees key j where `nearest` ≤ i − j ≤ `farthest`.

    With a `fill`, that number is the score of every other position, and of those whose bias is +∞.
    """

    scale: float
    nearest: int
    farthest: int
    biased: bool
    dropped: bool
    fill: float | None = None

    @property
    def operands(self) -> list[str]:
        """`keep` is dropout's multiplier. Only the backward passes take the result's gradient, and `stats`: each row's
        top score, the log of its Σ exp(score − top), and its Σ gradient · result. The first two stay apart because a
        top of −10⁹ would swallow the log."""
        return ["q", "k", "v", *["bias"][: self.biased], *["keep"][: self.dropped], "gradient", "stats"]

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        """A pass's operands by their roles."""
        return dict(zip(self.operands, operands))

    def ordered(self, **given: T) -> list[T]:
        """The reverse. It leaves out a bias or a multiplier that this attention has no place for."""
        return [given[role] for role in self.operands if role in given]


class AttentionPass(NamedTuple):
    part: (
        str  # "forward" stores the result and the first two statistics; "queries" dq; "keys" dk and dv; "backward" all
    )
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    value_width: int
    form: Attention
    rounded: bool = False  # its matrices and its results are in bfloat16

    @property
    def token_results(self) -> list[Shape]:
        """For tensor cores, results have a row for each token, as the products around attention want them.

        In bfloat16 a statistic is stored as three parts, whose sum is its float32 value.
        """
        queries, keys = self.batch * self.queries, self.batch * self.keys
        if self.part == "forward":
            stats = (3 if self.rounded else 1, 2, self.batch, self.heads, self.queries, 1)
            return [(queries, self.heads * self.value_width), stats]
        dq, dkv = self.heads * self.width, self.kv_heads * (self.width + self.value_width)
        return [(queries, dq + dkv)] if queries == keys else [(queries, dq), (keys, dkv)]
