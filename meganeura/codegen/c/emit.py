"""A kernel as C."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from ...ir.kernel import Kernel
from .. import describe, render
from .tiling import CACHE_BLOCKS, TILINGS, Machine
from .writer import CWriter


class CKernel(NamedTuple):
    source: str  # with NAME for its name
    tasks: int
    scratch_bytes: int


@lru_cache(maxsize=1024)
def emit(kernel: Kernel, machine: Machine, variant: int = 0) -> CKernel | None:
    """None past the last variant."""
    if variant >= (len(CACHE_BLOCKS) if kernel.archetype == "matmul" else 1):
        return None
    writer = CWriter(kernel, machine.width)
    context = describe(writer)
    context |= {
        "variant": variant,
        "W": machine.width,
        "lanes": writer.lanes,
        "rows_in_memory": writer.rows_in_memory,
        "point": writer.point,
    }
    context |= TILINGS[kernel.archetype](writer, context, machine)
    source = render(f"c/{context['template']}.c", context)
    return CKernel(source, context["tasks"], context.get("scratch", 0) * machine.width * 4)


def _transpose_steps(width: int) -> Iterator[tuple[int, int, list[int], list[int]]]:
    """Pairs of rows, and the two shuffles of each pair that replace it."""
    lanes = range(width)
    # Interleaving twice transposes each square of four.
    low = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * width for lane in lanes]
    for first, second in ((0, 2), (1, 3), (0, 1), (2, 3)):
        for row in range(0, width, 4):
            yield row + first, row + second, low, [lane + 2 for lane in low]
    # Then squares change places across the diagonal.
    for size in (size for size in (4, 8) if size < width):
        low = [width + lane - size if lane & size else lane for lane in lanes]
        for row in (row for row in lanes if not row & size):
            yield row, row + size, low, [lane + size for lane in low]


@cache
def prelude(width: int) -> str:
    return render("c/prelude.c", {"W": width, "transpose_steps": _transpose_steps(width)})
