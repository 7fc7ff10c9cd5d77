"""A kernel as WGSL."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ...cost import kernel_seconds
from ...ir import Target
from ...ir.kernel import Kernel
from ...ir.types import INT32
from .. import render, round_up, tiled
from .tiling import THREADS, TILINGS
from .writer import WgslWriter

# Workgroup memory is one array for each type, which the kernels of a pack share: its name and its elements' bytes.
POOLS = {"f32": ("floats", 4), "i32": ("ints", 4), "vec2<f32>": ("vec2s", 8), "vec4<f32>": ("vec4s", 16)}
VECTOR = "vec4<f32>"


class WgslKernel(NamedTuple):
    code: str  # without its bindings and the prelude
    types: tuple[str, ...]  # of each slot's elements
    scalar_stores: tuple[int, ...]  # the slots that it writes an element at a time
    groups: int
    threads: int
    shared: tuple[tuple[str, int], ...]  # how much it uses of each of the arrays in POOLS
    longest_loop: int  # iterations of one thread, where only the shapes bound them
    seconds: float  # as the cost model predicts


def _pooled(code: str) -> tuple[str, dict[str, int]]:
    """Moves the arrays that a template declares in workgroup memory into the pools."""
    used: dict[str, int] = {}
    for line, name, type, length in re.findall(r"^(var<workgroup> (\w+): array<(\S+), (\d+)>.*\n)", code, re.MULTILINE):
        start = used.get(type, 0)
        code = re.sub(rf"\b{name}\[", f"{POOLS[type][0]}[{f'{start} + ' * bool(start)}", code.replace(line, ""))
        used[type] = start + round_up(int(length), 4)
    return code, used


@lru_cache(maxsize=1024)
def emit(kernel: Kernel, target: Target, variant: int = 0) -> WgslKernel | None:
    """None past the last variant."""
    writer = WgslWriter(kernel)
    if not (context := tiled(writer, TILINGS, target, variant)):
        return None
    context.setdefault("threads", THREADS)
    code, shared = _pooled(render(f"wgsl/{context['template']}.wgsl", context))
    words = [(INT32 if dtype.is_narrow else dtype.stored).suffix for dtype in kernel.slots]
    types = tuple(VECTOR if slot in writer.wide else word for slot, word in enumerate(words))
    sizes = context["groups"], context["threads"], tuple(shared.items()), context.get("longest_loop", 0)
    return WgslKernel(code, types, tuple(sorted(writer.scalar_stores)), *sizes, kernel_seconds(kernel, target))
