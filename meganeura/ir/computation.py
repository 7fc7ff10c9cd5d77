"""A whole call as a graph: what it returns and what it leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .node import Node, rebuild
from .variable import Variable


@dataclass(frozen=True)
class Computation:
    inputs: tuple[Node, ...]
    outputs: Mapping[str, Node]
    # New values, which take effect when the call ends. A group has up to four of one size, and one kernel.
    updates: tuple[Mapping[Variable, Node], ...] = ()
    names: Mapping[Variable, str] = field(default_factory=dict)
    on_cpu: frozenset[Variable] = frozenset()  # updated on the CPU, whatever the program's device
    host_parts: frozenset[str] = frozenset()  # whose ops run there

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs.values(), *(node for group in self.updates for node in group.values())]

    def with_roots(self, roots: Sequence[Node]) -> Computation:
        remaining = iter(roots)
        outputs = {name: next(remaining) for name in self.outputs}
        updates = tuple({variable: next(remaining) for variable in group} for group in self.updates)
        return replace(self, outputs=outputs, updates=updates)

    def rebuild(self, visit: Callable[[Node], Node]) -> Computation:
        return self.with_roots(rebuild(self.roots, visit))
