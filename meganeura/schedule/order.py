"""The order in which kernels run."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..egraph import KernelGraph
from ..ir import Node
from ..ir.kernel import Fused

_SMALL = 4096  # bytes


def order_kernels(graph: KernelGraph) -> list[Fused]:
    """Each kernel when it is first needed, or sooner if that takes no memory; updates of variables last.

    Running early frees activations as the backward pass goes, and reads them while they are in the cache.
    """
    kernels = graph.kernels
    readers: dict[Node, list[int]] = defaultdict(list)
    for i, kernel in enumerate(kernels):
        for node in kernel.reads:
            readers[node].append(i)
    written = {node for kernel in kernels for node in kernel.writes}
    unread = Counter({node: len(readers[node]) for node in written})
    missing = [sum(node in written for node in kernel.reads) for kernel in kernels]
    homes = {node: variable for variable, node in graph.updates.items()}
    commits = {i for i, kernel in enumerate(kernels) if all(x in homes and not readers[x] for x in kernel.writes)}

    def is_free(i: int) -> bool:
        freed = sum(node.nbytes for node in kernels[i].reads if unread[node] == 1)
        return sum(node.nbytes for node in kernels[i].writes) <= max(freed, _SMALL)

    order: dict[int, None] = {}
    for needed in range(len(kernels)):
        pending = [needed]
        while pending:
            i = pending.pop()
            if i in order or i in commits or missing[i] or not (i == needed or is_free(i)):
                continue
            order[i] = None
            for node in kernels[i].reads:
                unread[node] -= 1
                if unread[node] == 1:
                    pending += readers[node]
            for node in kernels[i].writes:
                for reader in readers[node]:
                    missing[reader] -= 1
                pending += reversed(readers[node])

    # A variable that other updates read, such as the step count, is overwritten after them.
    uses = Counter(node.attrs[0] for i in commits for node in kernels[i].reads if node.op == "state")
    last = sorted(commits, key=lambda i: (max(uses[homes[node]] for node in kernels[i].writes), i))
    return [kernels[i] for i in (*order, *last)]
