"""Trades time for memory: a tensor that waits across the peak is dropped, and made again when it is next needed.

The same kernel makes it from the same values, so results keep their bits.
"""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..cost import kernel_seconds
from ..egraph import KernelGraph, body_of
from ..ir import Node, Target

_LONGEST_CHAIN = 24  # kernels run again for one tensor
_MOST_GROWTH = 4  # of the number of kernels
_FALL, _KEPT_FALLS = 0.99, 3  # the orders are kept that last took the peak below this share of the one before


class _Repeat(NamedTuple):
    merit: float  # bytes freed, times the steps that they are free for, over seconds
    at: int  # the step before which the kernels run again
    steps: list[int]


class _Timeline:
    """Which tensors are alive at each step of an order."""

    def __init__(self, graph: KernelGraph, originals: dict[Node, Node]) -> None:
        self.graph, self.originals = graph, originals
        self.kernels = kernels = graph.kernels
        self.lasting = {*graph.outputs.values(), *graph.updates.values()}
        self.born = {node: i for i, fused in enumerate(kernels) for node in fused.writes}
        self.uses: dict[Node, list[int]] = {node: [i] for node, i in self.born.items()}  # its write, then its reads
        self.versions: dict[Node, list[Node]] = defaultdict(list)
        for i, fused in enumerate(kernels):
            for node in fused.reads:
                if node in self.uses:
                    self.uses[node].append(i)
        changes, outputs = [0] * (len(kernels) + 1), set(graph.outputs.values())
        for node, uses in self.uses.items():
            self.versions[originals.get(node, node)].append(node)
            if node in outputs or node not in self.lasting:  # an update goes into its variable
                changes[uses[0]] += node.nbytes
                changes[len(kernels) if node in outputs else uses[-1] + 1] -= node.nbytes
        self.held = np.cumsum(changes[:-1])
        self.peak = int(self.held.max())

    def latest(self, node: Node, before: int) -> Node:
        """The last copy of a tensor to be made before a step."""
        copies = self.versions.get(self.originals.get(node, node), ())
        return next((copy for copy in reversed(copies) if self.born[copy] < before), node)

    def _chain(self, node: Node, peak: int, at: int) -> tuple[list[int], int] | None:
        """The steps that make the tensor again from what is there at the peak, and the bytes to keep for them."""
        steps, kept = [self.born[node]], set()
        for step in steps:
            for operand in (self.latest(x, at) for x in self.kernels[step].reads):
                if operand not in self.uses or operand in self.lasting or self.uses[operand][-1] >= peak:
                    continue
                if 8 * operand.nbytes <= node.nbytes:
                    kept.add(operand)
                elif self.born[operand] not in steps:
                    steps.append(self.born[operand])
            if len(steps) > _LONGEST_CHAIN or body_of(self.kernels[step]):
                return None
        return sorted(steps), sum(x.nbytes for x in kept)

    def best_repeat(self, target: Target) -> _Repeat | None:
        peak = int(self.held.argmax())
        idle = {}  # the uses on either side of the peak
        for node, uses in self.uses.items():
            if uses[0] < peak < uses[-1] and node not in self.lasting and peak not in uses:
                after = bisect.bisect(uses, peak)
                idle[node] = uses[after - 1], uses[after]
        repeats = []
        for node, (since, at) in idle.items():
            if not (chain := self._chain(node, peak, at)):
                continue
            steps, kept = chain
            made = [x for step in steps for x in self.kernels[step].writes]
            freed = sum(x.nbytes for x in made if x in idle and idle[x][1] >= at) - kept
            # What the chain makes on the way must not become a higher peak.
            if freed > 0 and self.held[at] + sum(x.nbytes for x in made) - freed <= self.peak + node.nbytes:
                seconds = sum(kernel_seconds(self.kernels[step].kernel, target) for step in steps)
                repeats.append(_Repeat(freed * (at - 1 - since) / seconds, at, steps))
        return max(repeats, default=None)

    def repeated(self, repeat: _Repeat) -> KernelGraph:
        """The order with the steps run again, and without the kernels whose results nothing reads any more."""
        copies: dict[Node, Node] = {}
        again = []
        for fused in (self.kernels[step] for step in repeat.steps):
            reads = tuple(copies.get(x, x) for x in (self.latest(x, repeat.at) for x in fused.reads))
            for node in fused.writes:
                copies[node] = replace(node)
                self.originals[copies[node]] = self.originals.get(node, node)
            again.append(replace(fused, reads=reads, writes=tuple(copies[node] for node in fused.writes)))
        later = [
            fused
            if copies.keys().isdisjoint(fused.reads)
            else replace(fused, reads=tuple(copies.get(x, x) for x in fused.reads))
            for fused in self.kernels[repeat.at :]
        ]
        needed, kept = set(self.lasting), []
        for fused in reversed([*self.kernels[: repeat.at], *again, *later]):
            if not needed.isdisjoint(fused.writes):
                needed.update(fused.reads)
                kept.append(fused)
        return replace(self.graph, kernels=tuple(kept[::-1]))


class Recomputation:
    """An order of kernels whose peak can be lowered step by step.

    The steps do not depend on how much is asked for. Some raise the peak for a while, so the last need not be the best.
    """

    def __init__(self, graph: KernelGraph, target: Target) -> None:
        self._target, self._timeline = target, _Timeline(graph, {})
        self._most_kernels, self._patience = _MOST_GROWTH * len(graph.kernels), max(32, len(graph.kernels) // 8)
        self._lowest, self._in_vain = self._timeline, 0  # repeats since the peak last fell
        self._falls = deque([(self._lowest.peak, graph)], _KEPT_FALLS)

    @property
    def graph(self) -> KernelGraph:
        return self._timeline.graph

    def best_orders(self) -> list[KernelGraph]:
        """The fewest repeats first. Gaps in the arena decide among them, which the peak here does not count."""
        orders = [*(graph for _, graph in self._falls), self._lowest.graph, self.graph]
        return list({id(graph): graph for graph in orders}.values())

    def lower_by(self, nbytes: int) -> bool:
        """Takes that much off the peak, or as much as it can. False if it could change nothing."""
        before = timeline = self._timeline
        while timeline.peak > before.peak - nbytes:
            hopeless = self._in_vain >= self._patience or len(timeline.kernels) > self._most_kernels
            if hopeless or not (repeat := timeline.best_repeat(self._target)):
                break
            timeline = _Timeline(timeline.repeated(repeat), timeline.originals)
            self._in_vain += 1
            if timeline.peak < self._lowest.peak:
                self._lowest, self._in_vain = timeline, 0
            if timeline.peak < _FALL * self._falls[-1][0]:
                self._falls.append((timeline.peak, timeline.graph))
        self._timeline = timeline
        return timeline is not before
