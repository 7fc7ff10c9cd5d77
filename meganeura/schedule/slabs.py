"""Finishes with one slab of large logits before the next is made. rewrites/slabs.egg has cut them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir import Node, toposort
from ..ir.kernel import Fused
from ..ops.linalg import MATMUL


def _slab_size(fused: Fused) -> int:
    """The elements of the slab that the kernel's product makes, or 0."""
    return max((x.size for x in fused.members if x.op is MATMUL and "slab-of-product" in x.rules), default=0)


def _slabs(kernels: Sequence[Fused]) -> tuple[list[set[int]], set[Node]]:
    """For each slab the kernels that make or read it, and the tensors of a slab's size that pass between those."""
    groups: dict[int, set[int]] = {}
    makers: dict[Node, int] = {}
    for i, fused in enumerate(kernels):
        taken = [x for x in fused.reads if x in makers]
        if (made := _slab_size(fused)) or taken:
            group = {i}.union(*(groups[makers[x]] for x in taken))
            groups |= dict.fromkeys(group, group)
            if made or fused.kernel.archetype != "matmul":
                makers |= {x: i for x in fused.writes if 2 * x.size > (made or taken[0].size)}
    return [group for i, group in sorted(groups.items()) if i == min(group)], set(makers)


def slab_by_slab(kernels: Sequence[Fused]) -> tuple[Fused, ...]:
    """The kernels in another order. A slab whose gradient must wait for the others' losses is made again for it."""
    while any(map(_slab_size, kernels)):
        groups, tensors = _slabs(kernels)
        writers = {x: i for i, fused in enumerate(kernels) for x in fused.writes}
        before = [[writers[x] for x in fused.reads if x in writers] for fused in kernels]
        numbers = {i: number for number, group in enumerate(groups) for i in group}
        needs: list[set[int]] = []  # the slabs that each kernel belongs to or comes after
        for i, earlier in enumerate(before):
            needs.append(set().union([numbers[i]] if i in numbers else [], *(needs[j] for j in earlier)))

        order: dict[int, None] = {}
        waiting = list(range(len(groups)))
        while free := [n for n in waiting if all(needs[i].intersection(waiting) == {n} for i in groups[n])]:
            waiting.remove(free[0])
            order |= dict.fromkeys(sorted(toposort(groups[free[0]], before.__getitem__)))
        if not waiting:
            return tuple(kernels[i] for i in order | dict.fromkeys(range(len(kernels))))

        # The first kernel whose result others wait for has waited for no other slab itself.
        used = {writers[x] for fused in kernels for x in fused.reads if x in writers and x not in tensors}
        first = numbers[min(i for i in used if numbers.get(i) in waiting)]
        late = {i for i in groups[first] if needs[i].intersection(waiting) != {first}}
        kernels = _with_own_slab(kernels, late, tensors, writers)
    return tuple(kernels)


def _with_own_slab(
    kernels: Sequence[Fused], late: set[int], tensors: set[Node], writers: dict[Node, int]
) -> list[Fused]:
    """The `late` kernels read a slab that is made anew."""
    again = set(toposort(late, lambda i: [writers[x] for x in kernels[i].reads if x in tensors])) - late
    copies = {x: replace(x) for i in again for x in kernels[i].writes}
    changed = []
    for i, fused in enumerate(kernels):
        reading = replace(fused, reads=tuple(copies.get(x, x) if x in tensors else x for x in fused.reads))
        changed.append(reading if i in late else fused)
        if i in again:
            changed.append(replace(reading, writes=tuple(map(copies.__getitem__, fused.writes))))
    return changed
