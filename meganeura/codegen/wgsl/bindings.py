"""The ranges of memory that a pack binds.

WebGPU forbids writable bindings that overlap, and lets a write to one lane of a vector touch the whole vector. So
memory is cut wherever tensors that are read or written as vectors meet those that are not.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from .. import round_up
from .emit import VECTOR, WgslKernel

_FEW = 8  # bindings, which every adapter has
Slot = tuple[Any, int, int]  # memory, offset and length


class ShaderLaunch(NamedTuple):
    number: int
    kernel: WgslKernel
    slots: Sequence[Slot]

    @property
    def memories(self) -> set[Any]:
        return {memory for memory, _, _ in self.slots}


class Binding(NamedTuple):
    memory: Any
    offset: int
    nbytes: int
    wide: bool  # as vectors of four


def bindings(launches: Sequence[ShaderLaunch]) -> dict[Slot, Binding]:
    """The binding of each slot."""
    plain = _cut(launches, fewest=False)
    return plain if len(set(plain.values())) <= _FEW else _cut(launches, fewest=True)


def _cut(launches: Sequence[ShaderLaunch], fewest: bool) -> dict[Slot, Binding]:
    """For the `fewest` bindings, scalars that are only read may come out of vectors, at the price of a longer index."""
    memories: dict[Any, dict[Slot, bool | None]] = {}  # whether each slot is wide; None if it may be either
    for _, kernel, slots in launches:
        for i, (slot, type) in enumerate(zip(slots, kernel.types)):
            own = memories.setdefault(slot[0], {})
            if not own.get(slot):
                own[slot] = type == VECTOR or (None if fewest and i not in kernel.scalar_stores else False)
    found: dict[Slot, Binding] = {}
    for memory, own in memories.items():
        wide = next((own[slot] for slot in sorted(own) if own[slot] is not None), False)
        widths = {slot: (wide := wide if own[slot] is None else own[slot]) for slot in sorted(own)}
        for wide, run in groupby(widths, widths.get):
            slots = list(run)
            start, end = slots[0][1], max(offset + nbytes for _, offset, nbytes in slots)
            found |= dict.fromkeys(slots, Binding(memory, start, round_up(end - start, 16), bool(wide)))
    return found
