"""A kernel as WGSL."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ...ir.kernel import Kernel
from ..codegen import ceil_div, describe, render
from .tiling import THREADS, TILINGS
from .writer import WgslWriter


class WgslKernel(NamedTuple):
    code: str  # without its bindings and the prelude
    types: tuple[str, ...]  # of each slot's elements
    groups: int
    threads: int
    shared_bytes: int
    longest_loop: int  # iterations of one thread, where only the shapes bound them


def _shared_bytes(code: str) -> int:
    """What the code declares. Attention's `Own` is a vector."""
    lanes = {"vec4<f32>": 4, "Own": int(own[1]) if (own := re.search(r"alias Own = vec(\d)", code)) else 1}
    arrays = re.findall(r"^var<workgroup> \w+: array<(\S+), (\d+)>", code, re.MULTILINE)
    return sum(ceil_div(int(length) * lanes.get(type, 1), 4) * 16 for type, length in arrays)


@lru_cache(maxsize=1024)
def emit(kernel: Kernel, shared_bytes: int, variant: int = 0) -> WgslKernel | None:
    """None past the last variant."""
    writer = WgslWriter(kernel)
    context = describe(writer) | {name: getattr(writer, name) for name in ("assign_four", "assign_fours", "store_four")}
    ways = TILINGS[kernel.archetype](writer, context, shared_bytes)
    if variant >= len(ways):
        return None
    context |= {"threads": THREADS} | ways[variant]
    code = render(f"wgsl/{kernel.archetype}.wgsl", context)
    types = tuple(
        "vec4<f32>" if slot in writer.wide else "f32" if dtype == "float32" else "i32"
        for slot, dtype in enumerate(kernel.slots)
    )
    sizes = context["groups"], context["threads"], _shared_bytes(code), context.get("longest_loop", 0)
    return WgslKernel(code, types, *sizes)
